"""Products, short convolutions, and the linear algebra of small matrices."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opforge import ops
from opforge.compiler.formulas import linalg
from opforge.compiler.formulas.convolution import conv1d
from opforge.compiler.formulas.indexing import add_along
from opforge.core.types import Tensor
from opforge.jax.rules.elementwise import as_number
from opforge.jax.rules.sites import Rule, Site, arranged, counting, cut, joined, shaped, unsupported, whole
from opforge.transforms.refusals import Unfusable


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


def _lu(site: Site, a: Tensor) -> list[Tensor]:
    """LAPACK's results: both factors in one matrix, the row that each row was swapped with, and the rows' order."""
    order = a.shape[-1]
    if a.shape[-2] != order or order > linalg.LARGEST_ORDER:
        cause = f"it factors or solves with a matrix of {a.shape[-2]} by {order}"
        raise Unfusable(cause, f"keep such a matrix square, and to an order of at most {linalg.LARGEST_ORDER}")
    rows, columns = counting(order, 0, 2, np.int32), counting(order, 1, 2, np.int32)
    places, swaps = whole(rows, (*a.shape[:-1], 1)), []

    def swapped(x: Tensor, k: int, choice: Tensor) -> Tensor:
        chosen = ops.sum(ops.where(choice == rows, x, 0), -2, keepdims=True, dtype=x.dtype)
        return ops.where(rows == k, chosen, ops.where(choice == rows, cut(x, -2, k, k + 1), x))

    for k in range(order - 1):
        sizes = ops.abs(cut(cut(a, -2, k, order), -1, k, k + 1))
        swaps.append(ops.astype(ops.argmax(sizes, -2, keepdims=True), "int32") + k)
        a, places = swapped(a, k, swaps[-1]), swapped(places, k, swaps[-1])
        row = cut(a, -2, k, k + 1)
        pivot = cut(row, -1, k, k + 1)
        # Below a pivot of zero there are only zeros, which need no clearing.
        multiples = cut(a, -1, k, k + 1) / ops.where(pivot == 0, 1, pivot)
        a = ops.where((rows > k) & (columns >= k), ops.where(columns == k, multiples, a - multiples * row), a)
    last = whole(np.asarray(order - 1, np.int32), (*a.shape[:-2], 1, 1))
    return [a, shaped(joined([*swaps, last], -2), a.shape[:-1]), shaped(places, a.shape[:-1])]


def _sort(site: Site, keys: Tensor, *others: Tensor) -> list[Tensor]:
    """Of a few integers, as JAX inverts the order of an LU factorisation's rows. Each key is compared with all."""
    axis = site.params["dimension"]
    if keys.dtype.kind != "i" or keys.shape[axis] > linalg.LARGEST_ORDER or site.params["num_keys"] != 1:
        raise unsupported("JAX's primitive sort")
    own, other = ops.expand_dims(keys, axis + 1), ops.expand_dims(keys, axis)
    places = [counting(keys.shape[axis], k, own.ndim, np.int32) for k in (axis, axis + 1)]
    ranks = ops.sum((other < own) | ((other == own) & (places[1] < places[0])), axis + 1, dtype="int32")
    return [add_along(whole(np.zeros((), x.dtype), x.shape), ranks, x, axis) for x in (keys, *others)]


RULES: dict[str, Rule] = {
    "dot_general": _dot_general,
    "conv_general_dilated": _convolution,
    "cholesky": _cholesky,
    "triangular_solve": _triangular_solve,
    "lu": _lu,
    "sort": _sort,
}
