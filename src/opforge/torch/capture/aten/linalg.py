"""Small solves and factorisations, cross products and convolutions along one axis.

The `_ex` operators also return factors and an error code, which only PyTorch's own check reads. Here the result itself
is checked.
"""

from typing import Any

from opforge import ops
from opforge.compiler.formulas import linalg
from opforge.compiler.formulas.convolution import conv1d
from opforge.core.types import Tensor
from opforge.ops.annotating import checked
from opforge.torch.capture.aten.common import Rule, positions, with_gradient_of
from opforge.transforms.refusals import unknown_operator

_transposed = ops.matrix_transpose


def _checked(x: Tensor, holds: Tensor, problem: str = "a matrix is singular") -> Tensor:
    return checked(x, ops.expand_dims(holds, (-2, -1)), problem)


def _solve(a: Tensor, b: Tensor, left: bool = True, check_errors: bool = False) -> Any:
    if not left:
        return _transposed(_solve(_transposed(a), _transposed(b))[0]), None, None, None
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    x = _checked(*linalg.solve(a, ops.expand_dims(b, -1) if is_vector else b))
    return ops.squeeze(x, -1) if is_vector else x, None, None, None


def _cholesky(a: Tensor, upper: bool = False, check_errors: bool = False) -> Any:
    lower = _checked(*linalg.cholesky(_transposed(a) if upper else a), "a matrix is not positive definite")
    return _transposed(lower) if upper else lower, None


def _solve_triangular(a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    if left:
        return linalg.solve_triangular(a, b, upper=upper, unit=unitriangular)
    return _transposed(linalg.solve_triangular(_transposed(a), _transposed(b), upper=not upper, unit=unitriangular))


def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    """PyTorch reads one triangle of the factor, but gives the other a gradient as if it were read and were zero."""
    lower = _transposed(factor) if upper else factor
    lower = ops.where(positions(lower.shape, -1) > positions(lower.shape, -2), lower - ops.stop_gradient(lower), lower)
    held = ops.stop_gradient(lower)

    def solved(sides: Tensor) -> Tensor:
        half = linalg.solve_triangular(held, sides, upper=False, unit=False)
        return linalg.solve_triangular(_transposed(held), half, upper=True, unit=False)

    # The product squares the factor's condition number, so it gives only the derivatives.
    through_product = linalg.solve(lower @ _transposed(lower), b)[0]
    return with_gradient_of(through_product, solved(b))


def _cross(a: Tensor, b: Tensor, dim: int = -1) -> Tensor:
    (a0, a1, a2), (b0, b1, b2) = ops.split(a, 3, dim), ops.split(b, 3, dim)
    return ops.concat([a1 * b2 - a2 * b1, a2 * b0 - a0 * b2, a0 * b1 - a1 * b0], dim)


def _convolution(x: Tensor, w: Tensor, bias: Tensor, *settings: Any) -> Tensor:
    stride, padding, dilation, is_transposed, _, groups = settings
    if x.ndim != 3 or is_transposed:
        raise unknown_operator("a convolution that is transposed, or along several axes")
    y = conv1d(x, w, stride=stride[0], padding=padding[0], dilation=dilation[0], groups=groups)
    return y if bias is None else y + ops.expand_dims(bias, -1)


RULES: dict[str, Rule] = {
    "_linalg_det": lambda a: (linalg.determinant(a), None, None),
    "_linalg_slogdet": lambda a: (*linalg.slogdet(a), None, None),
    "_linalg_solve_ex": _solve,
    "cholesky_solve": _cholesky_solve,
    "convolution": _convolution,
    "linalg_cholesky_ex": _cholesky,
    "linalg_cross": _cross,
    "linalg_inv_ex": lambda a, check_errors=False: (_checked(*linalg.inverse(a)), None),
    "linalg_solve_triangular": _solve_triangular,
}
