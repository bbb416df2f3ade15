"""Products, short convolutions, and the linear algebra of small matrices."""

import math
from collections.abc import Sequence
from typing import Any

from opforge import ops
from opforge.compiler.formulas import linalg
from opforge.compiler.formulas.convolution import conv1d
from opforge.core.types import Tensor
from opforge.jax.rules.elementwise import as_number
from opforge.jax.rules.sites import Rule, Site, arranged, shaped, unsupported, whole


def _dot_general(site: Site, a: Tensor, b: Tensor) -> Tensor:
    """Free axes are broadcast against each other, not merged, so that the compiler can follow each."""
    (a_summed, b_summed), (a_shared, b_shared) = site.params["dimension_numbers"]
    a, b = (as_number(ops.astype(x, site.dtype)) for x in (a, b))
    shared, summed = [("shared", k) for k in range(len(a_shared))], [("summed", k) for k in range(len(a_summed))]

    def names(x: Tensor, side: str, axes: Sequence[int]) -> list[Any]:
        paired = dict(zip(map(int, axes), (*shared, *summed), strict=True))
        return [paired.get(axis, (side, axis)) for axis in range(x.ndim)]

    a_names, b_names = names(a, "a", (*a_shared, *a_summed)), names(b, "b", (*b_shared, *b_summed))
    a_free, b_free = ([name for name in own if name[0] in "ab"] for own in (a_names, b_names))
    result = [*shared, *a_free, *b_free]
    if not summed or a.dtype.kind != "f" or not (a_free or b_free):
        product = arranged(a, a_names, [*result, *summed]) * arranged(b, b_names, [*result, *summed])
        return ops.sum(product, tuple(range(len(result), product.ndim)), dtype=a.dtype) if summed else product
    stacked, row, column = [*shared, *a_free[:-1], *b_free[:-1]], a_free[-1:] or ["row"], b_free[-1:] or ["column"]
    a = arranged(a, a_names, [*(stacked if shared or a_free[:-1] else ()), *row, *summed])
    b = arranged(b, b_names, [*(stacked if shared or b_free[:-1] else ()), *summed, *column])
    depth = math.prod(a.shape[-len(summed) :])
    a, b = shaped(a, (*a.shape[: -len(summed)], depth)), shaped(b, (*b.shape[: -len(summed) - 1], depth, b.shape[-1]))
    return arranged(ops.matmul(a, b), [*stacked, *row, *column], result)


def _convolution(site: Site, x: Tensor, w: Tensor) -> Tensor:
    params = site.params
    if x.ndim != 3:
        raise unsupported(f"a convolution over {x.ndim - 2} axes")
    if params["batch_group_count"] != 1 or tuple(params["lhs_dilation"]) != (1,):
        raise unsupported("a transposed convolution")
    x_order, w_order, y_order = params["dimension_numbers"]
    y = conv1d(
        arranged(ops.astype(x, site.dtype), range(3), x_order),
        arranged(ops.astype(w, site.dtype), range(3), w_order),
        stride=int(params["window_strides"][0]),
        padding=tuple(map(int, params["padding"][0])),
        dilation=int(params["rhs_dilation"][0]),
        groups=params["feature_group_count"],
    )
    return arranged(y, y_order, range(3))


def _cholesky(site: Site, a: Tensor) -> Tensor:
    lower, is_positive = linalg.cholesky(a)
    return ops.where(shaped(is_positive, (*a.shape[:-2], 1, 1)), lower, math.nan)


def _triangular_solve(site: Site, a: Tensor, b: Tensor) -> Tensor:
    is_left, is_upper = site.params["left_side"], not site.params["lower"]
    if site.params["transpose_a"] == is_left:
        a, is_upper = ops.matrix_transpose(a), not is_upper
    is_vector = b.ndim < a.ndim
    b = b[..., None] if is_vector else b if is_left else ops.matrix_transpose(b)
    x = linalg.solve_triangular(a, b, upper=is_upper, unit=site.params["unit_diagonal"])
    return shaped(x, site.shape) if is_vector else x if is_left else ops.matrix_transpose(x)


def _solve(site: Site, a: Tensor, b: Tensor) -> Tensor:
    a, b = (ops.astype(x, site.dtype) for x in (a, b))
    shape = (*site.shape, 1) if b.ndim == 1 else site.shape
    return shaped(linalg.solve(a, whole(b[:, None] if b.ndim == 1 else b, shape))[0], site.shape)


def _lu(site: Site, a: Tensor) -> Tensor:
    raise unsupported("an LU factorisation other than through jnp.linalg's solve, inv, det and slogdet")


RULES: dict[str, Rule] = {
    "dot_general": _dot_general,
    "conv_general_dilated": _convolution,
    "cholesky": _cholesky,
    "triangular_solve": _triangular_solve,
    "lu": _lu,
}
# Functions of `jax.numpy.linalg`, which JAX builds on LAPACK's LU factorisation.
FUNCTIONS: dict[str, Rule] = {
    "numpy/linalg.py:solve": _solve,
    "numpy/linalg.py:inv": lambda site, a: linalg.inverse(ops.astype(a, site.dtype))[0],
    "numpy/linalg.py:det": lambda site, a: linalg.determinant(ops.astype(a, site.dtype)),
    "numpy/linalg.py:slogdet": lambda site, a: linalg.slogdet(ops.astype(a, site.dtype)),
}
