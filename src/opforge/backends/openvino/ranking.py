"""`top_k`, `argmax` and `argmin`, all from OpenVINO's TopK."""

import math
from collections.abc import Sequence

import numpy as np

from opforge import ops
from opforge.backends.common import rules
from opforge.backends.common.extremes import may_lose_nan
from opforge.backends.common.lowering import Rule, Translation, shape_of
from opforge.core import dims
from opforge.core.dims import Size
from opforge.core.graph import Value
from opforge.core.types import Tensor, replace_axis


def _ranked(t: Translation, x: Tensor, k: Size, axis: int, largest: bool) -> Sequence[Tensor]:
    shape = replace_axis(x.shape, axis, k)
    order = {"axis": axis, "mode": "max" if largest else "min", "sort": "value", "stable": True}
    attributes = order | {"index_element_type": np.dtype(np.int64)}
    return t.emit("TopK", [x, ops.from_dims(k)], attributes, [(x.dtype, shape), (np.int64, shape)])


def _find(t: Translation, x: Tensor, axis: int, keepdims: bool, largest: bool) -> Tensor:
    _, index = _ranked(t, x, 1, axis, largest)
    return index if keepdims else ops.squeeze(index, axis)


def _top_k(t: Translation, x: Value, *, k: Size | None, axis: int, largest: bool) -> Sequence[Tensor]:
    axis %= len(shape_of(x))
    size, count = shape_of(x)[axis], shape_of(t.node.outputs[0])[axis]
    # TopK refuses k = 0, so it is asked for one more then, from an axis that has one.
    asked, loses_nan = dims.maximum(count, 1) if t.may_be_empty(count) else count, may_lose_nan(x)
    if asked != count and t.may_be_empty(size):
        x = ops.pad(x, [(0, dims.maximum(1 - size, 0) if index == axis else 0) for index in range(len(shape_of(x)))])
    found, indices = _ranked(t, _with_nan_on_top(x) if loses_nan else x, asked, axis, largest)
    if loses_nan:
        (found,) = t.emit("GatherElements", [x, indices], {"axis": axis}, [(x.dtype, found.shape)])
    return [y if asked == count else ops.slice(y, 0, count, axis=axis) for y in (found, indices)]


def _with_nan_on_top(x: Value) -> Tensor:
    """Numbers in the same order. Where there is a NaN, the others are halved to leave infinity free for it."""
    is_nan = ops.isnan(x)
    halved = ops.where(x == math.inf, np.finfo(x.dtype).max, x * 0.5)
    has_nan = ops.sum(ops.where(is_nan, np.float32(1), np.float32(0))) > 0
    return ops.where(is_nan, math.inf, ops.where(has_nan, halved, x))


RULES: dict[str, Rule] = {"top_k": _top_k, **dict.fromkeys(("argmax", "argmin"), rules.search(_find))}
