"""Solves, inverses, determinants and Cholesky factors of small matrices, by LAPACK's algorithms.

`a` is [..., n, n] and `b` is [..., n, r], and their leading axes broadcast. A flag such as `is_regular` has the leading
axes of `a` alone. Each column costs a few operators on whole rows or submatrices. The factors depend on `a` alone, so
they are shared among the functions of one matrix, and leave the loop if it is a weight.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from opforge import ops
from opforge.core.errors import ShapeError
from opforge.core.kinds import dtype_of
from opforge.core.subgraphs import Subgraph
from opforge.core.tracing import trace
from opforge.core.types import Tensor, TensorType
from opforge.ops.annotating import with_gradient
from opforge.ops.broadcasting import sum_like
from opforge.transforms.refusals import Unfusable

# The work grows with the cube of the order, and beyond this LAPACK's blocked routines win.
LARGEST_ORDER = 16


class _Elimination(NamedTuple):
    """The clearing of the first column of the m rows that are left."""

    # [..., 1, 1]: the row to swap with the first. Of two rows, it is a bool.
    choice: Tensor
    # [..., m - 1, 1]: the multiple of that row that each other row loses.
    factors: Tensor


class _Factors(NamedTuple):
    """An LU decomposition. Row k of U is `pivots[k]`, [..., 1, 1], then `tails[k]`; the last has no tail."""

    eliminations: list[_Elimination]
    pivots: list[Tensor]
    tails: list[Tensor]


def solve(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The x with `a @ x == b`, and whether `a` is regular. Where it is not, x is not finite."""
    _require_rows(a, b)
    x, is_regular = _solve(a, b)
    return _differentiated(_solve_backward, x, [a, b], [a, b, x]), is_regular


def inverse(a: Tensor) -> tuple[Tensor, Tensor]:
    """The inverse, and whether `a` is regular. Where it is not, the inverse is not finite."""
    x, is_regular = _solve(a, _identity(a))
    return _differentiated(_inverse_backward, x, [a], [x]), is_regular


def determinant(a: Tensor) -> Tensor:
    """Its gradient is the matrix of cofactors. That and the next two derivatives hold where `a` is singular too."""
    factors = _factor(a)
    return _scalar(_differentiated(_determinant_backward, _signed(factors, _product(factors.pivots)), [a], [a]))


def slogdet(a: Tensor) -> tuple[Tensor, Tensor]:
    """The determinant's sign, and the logarithm of its magnitude. Those of a singular matrix are 0 and -inf."""
    factors = _factor(a)
    sign = _signed(factors, _product([ops.sign(ops.stop_gradient(pivot)) for pivot in factors.pivots]))
    log = functools.reduce(operator.add, [ops.log(ops.abs(pivot)) for pivot in factors.pivots])
    return _scalar(sign), _scalar(_differentiated(_log_determinant_backward, log, [a], [a]))


def cholesky(a: Tensor) -> tuple[Tensor, Tensor]:
    """The lower factor, and whether `a` is positive definite. Only the lower triangle of `a` is read.

    The gradient is symmetric, as in PyTorch and JAX.
    """
    order = _order(a)
    rest = _differentiated(_symmetric_part, a, [a], [])
    columns, is_positive = [], []
    for done in range(order):
        pivot = _columns(_rows(rest, 0, 1), 0, 1)
        column = root = ops.sqrt(pivot)
        if done < order - 1:
            below = _columns(_rows(rest, 1), 0, 1) / root
            rest = _columns(_rows(rest, 1), 1) - below * ops.matrix_transpose(below)
            column = ops.concat([root, below], -2)
        columns.append(ops.pad(column, [*[(0, 0)] * (a.ndim - 2), (done, 0), (0, 0)]) if done else column)
        is_positive.append(pivot > 0)
    return ops.concat(columns, -1), _scalar(functools.reduce(ops.logical_and, is_positive))


def solve_triangular(a: Tensor, b: Tensor, *, upper: bool, unit: bool) -> Tensor:
    """The x with `a @ x == b`. Only one triangle of `a` is read, and if `unit`, its diagonal is taken to be ones."""
    order = _require_rows(a, b)
    if not upper:
        mirrored = ops.reverse(ops.reverse(a, -1), -2)
        return ops.reverse(solve_triangular(mirrored, ops.reverse(b, -2), upper=True, unit=unit), -2)
    rows = [_rows(a, k, k + 1) for k in range(order)]
    pivots = [_columns(row, k, k + 1) for k, row in enumerate(rows)]
    tails = [_columns(row, k + 1) for k, row in enumerate(rows[:-1])]
    sides = [_rows(b, k, k + 1) for k in range(order)]
    return _substitute([ops.ones_like(pivot) for pivot in pivots] if unit else pivots, tails, sides)


def _order(a: Tensor) -> int:
    if a.ndim < 2:
        raise ShapeError(f"a must be square matrices, got the shape {tuple(a.shape)}")
    rows, order = a.shape[-2:]
    if not isinstance(rows, int) or not isinstance(order, int) or not 1 <= order <= LARGEST_ORDER:
        cause = f"it factors or solves with a matrix of order {order}"
        raise Unfusable(cause, f"keep such a matrix to a fixed order from 1 to {LARGEST_ORDER}")
    if rows != order:
        raise ShapeError(f"a must be square matrices, got the shape {tuple(a.shape)}")
    return order


def _require_rows(a: Tensor, b: Tensor) -> int:
    order = _order(a)
    if b.ndim < 2 or (isinstance(b.shape[-2], int) and b.shape[-2] != order):
        raise ShapeError(f"b must be matrices of {order} rows, got the shape {tuple(b.shape)}")
    return order


def _factor(a: Tensor) -> _Factors:
    factors, rest = _Factors([], [], []), a
    for left in range(_order(a), 1, -1):
        sizes = ops.abs(_columns(rest, 0, 1))
        choice = _rows(sizes, 1) > _rows(sizes, 0, 1) if left == 2 else ops.argmax(sizes, -2, keepdims=True)
        first, others = _swapped(rest, choice)
        pivot, tail = _columns(first, 0, 1), _columns(first, 1)
        # Below a pivot of zero there are only zeros, which need no clearing.
        multiples = _columns(others, 0, 1) / ops.where(pivot == 0, 1, pivot)
        rest = _columns(others, 1) - multiples * tail
        factors.eliminations.append(_Elimination(choice, multiples))
        factors.pivots.append(pivot)
        factors.tails.append(tail)
    factors.pivots.append(rest)
    return factors


def _swapped(x: Tensor, choice: Tensor) -> tuple[Tensor, Tensor]:
    """The chosen row of `x`, and the others, among which the first takes its place."""
    first, others = _rows(x, 0, 1), _rows(x, 1)
    if dtype_of(choice).kind == "b":
        return ops.where(choice, others, first), ops.where(choice, first, others)
    is_chosen = choice == ops.expand_dims(ops.arange(x.shape[-2], like=x), -1)
    return ops.sum(ops.where(is_chosen, x, 0), -2, keepdims=True), ops.where(_rows(is_chosen, 1), first, others)


def _eliminated(factors: _Factors, b: Tensor) -> list[Tensor]:
    """The rows of `b` after the swaps and subtractions that made U."""
    rows = []
    for elimination in factors.eliminations:
        first, others = _swapped(b, elimination.choice)
        rows.append(first)
        b = others - elimination.factors * first
    return [*rows, b]


def _substitute(pivots: Sequence[Tensor], tails: Sequence[Tensor], sides: Sequence[Tensor]) -> Tensor:
    """Solve with an upper triangle, from its last row up."""
    x = sides[-1] / pivots[-1]
    for k in reversed(range(len(tails))):
        x = ops.concat([(sides[k] - _times(tails[k], x)) / pivots[k], x], -2)
    return x


def _solve(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    factors = _factor(a)
    is_regular = functools.reduce(ops.logical_and, [pivot != 0 for pivot in factors.pivots])
    return _substitute(factors.pivots, factors.tails, _eliminated(factors, b)), _scalar(is_regular)


def _cofactors(a: Tensor) -> tuple[Tensor, Tensor]:
    """The cofactors, and the determinant as [..., 1, 1], in a form whose own derivatives hold at singular matrices.

    A division by a pivot near zero would spoil them. So the pivot is the largest entry that is left, which is small
    only if all are, and the last three rows need no division. Only from the fourth derivative on can they be wrong.
    """
    if (order := _order(a)) <= 3:
        cofactors = _small_cofactors(a, order)
        return cofactors, ops.sum(_rows(a, 0, 1) * _rows(cofactors, 0, 1), -1, keepdims=True)
    column = ops.argmax(ops.max(ops.abs(a), -2, keepdims=True), -1, keepdims=True)
    a = _with_column_first(a, column)
    row = ops.argmax(ops.abs(_columns(a, 0, 1)), -2, keepdims=True)
    first, others = _swapped(a, row)
    pivot, tail, below = _columns(first, 0, 1), _columns(first, 1), _columns(others, 0, 1)
    multiples = below / ops.where(pivot == 0, 1, pivot)
    inner, minor = _cofactors(_columns(others, 1) - multiples * tail)
    left = -ops.sum(inner * tail, -1, keepdims=True)
    top = [minor - ops.sum(multiples * left, -2, keepdims=True), -ops.sum(below * inner, -2, keepdims=True)]
    cofactors = ops.concat([ops.concat(top, -1), ops.concat([left, pivot * inner], -1)], -2)
    cofactors, is_odd = (
        _with_column_first(ops.concat(_swapped(cofactors, row), -2), column),
        (row == 0) != (column == 0),
    )
    return ops.where(is_odd, 0 - cofactors, cofactors), ops.where(is_odd, 0 - pivot, pivot) * minor


def _small_cofactors(a: Tensor, order: int) -> Tensor:
    def rolled(rows: int, columns: int) -> Tensor:
        x = ops.concat([_rows(a, rows), _rows(a, 0, rows)], -2)
        return ops.concat([_columns(x, columns), _columns(x, 0, columns)], -1)

    if order == 3:
        return rolled(1, 1) * rolled(2, 2) - rolled(1, 2) * rolled(2, 1)
    return rolled(1, 1) * (2 * _identity(a) - 1) if order == 2 else ops.ones_like(a)


def _with_column_first(x: Tensor, choice: Tensor) -> Tensor:
    return ops.matrix_transpose(ops.concat(_swapped(ops.matrix_transpose(x), choice), -2))


def _signed(factors: _Factors, x: Tensor) -> Tensor:
    """`x`, negated once for each swap of rows."""
    swaps = [choice if dtype_of(choice).kind == "b" else choice != 0 for choice, _ in factors.eliminations]
    return ops.where(functools.reduce(ops.logical_xor, swaps), 0 - x, x) if swaps else x


def _solve_backward(a: Tensor, b: Tensor, x: Tensor, cotangent: Tensor) -> tuple[Tensor, Tensor]:
    of_b, _ = _solve(ops.matrix_transpose(a), cotangent)
    return sum_like(-ops.matmul(of_b, ops.matrix_transpose(x)), a), sum_like(of_b, b)


def _inverse_backward(x: Tensor, cotangent: Tensor) -> Tensor:
    transposed = ops.matrix_transpose(x)
    return -ops.matmul(ops.matmul(transposed, cotangent), transposed)


def _determinant_backward(a: Tensor, cotangent: Tensor) -> Tensor:
    return cotangent * _cofactors(a)[0]


def _log_determinant_backward(a: Tensor, cotangent: Tensor) -> Tensor:
    return cotangent * ops.matrix_transpose(_solve(a, _identity(a))[0])


def _symmetric_part(cotangent: Tensor) -> Tensor:
    return (cotangent + ops.matrix_transpose(cotangent)) / 2


def _differentiated(
    backward: Callable[..., Tensor], y: Tensor, inputs: list[Tensor], residuals: list[Tensor]
) -> Tensor:
    """`y`, with `backward(*residuals, cotangent)` as its gradient. That graph takes leading axes of any size."""
    whole = tuple(y.shape)

    def general(x: Tensor) -> TensorType:
        axes = range(-x.ndim, -2)
        leading = [1 if x.shape[axis] == 1 and whole[axis] != 1 else f"leading{-axis}" for axis in axes]
        return TensorType(dtype_of(x), (*leading, *[n if isinstance(n, int) else "columns" for n in x.shape[-2:]]))

    return with_gradient([y], inputs, residuals, _traced(backward, *map(general, [*residuals, y])))[0]


@functools.lru_cache(maxsize=64)
def _traced(function: Callable[..., Tensor], *types: TensorType) -> Subgraph:
    return Subgraph(trace(function, *types))


def _identity(a: Tensor) -> Tensor:
    positions = ops.arange(_order(a), like=a)
    return ops.astype(ops.expand_dims(positions, -1) == positions, dtype_of(a))


def _times(row: Tensor, x: Tensor) -> Tensor:
    return ops.sum(ops.matrix_transpose(row) * x, -2, keepdims=True)


def _product(terms: Sequence[Tensor]) -> Tensor:
    return functools.reduce(operator.mul, terms)


def _rows(x: Tensor, start: int, stop: int | None = None) -> Tensor:
    return ops.slice(x, start, stop, axis=-2)


def _columns(x: Tensor, start: int, stop: int | None = None) -> Tensor:
    return ops.slice(x, start, stop, axis=-1)


def _scalar(x: Tensor) -> Tensor:
    return ops.squeeze(x, (-2, -1))
