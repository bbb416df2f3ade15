"""`gather_nd` and its scatters, which readers make of GatherElements and the like, as formulas that a loop body holds.

    gather_nd(x, stack([arange(B), best], -1))      ->      pick(x, best, 1)

A coordinate that only counts along an axis of the indices *ties* that axis to one of `x`. The batch is such an axis,
and must stay visible. The other coordinates are *free*.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from opforge import ops
from opforge.compiler.formulas.indexing import add_along, pick, put_along
from opforge.compiler.loaded.parts import shape_of
from opforge.core import dims
from opforge.core.dims import Size
from opforge.core.dispatch import apply
from opforge.core.graph import Value
from opforge.core.operator import Attrs, Operator
from opforge.core.types import Tensor
from opforge.ops.loops.bodies import usual_size
from opforge.ops.reshape import with_shape

_SCATTERS = {"scatter_nd": put_along, "scatter_add_nd": add_along}
# Each index of a row costs a pass over the row.
_MOST_INDICES = 64


def without_coordinates(op: Operator, inputs: Sequence[Value], attrs: Attrs) -> Any:
    """A rewrite for `replay`. A call that has no formula stays."""
    found = _by_formula(op, *inputs) if op.key in ("gather_nd", *_SCATTERS) else None
    return apply(op, inputs, attrs) if found is None else found


def _by_formula(op: Operator, x: Value, indices: Value, *updates: Value) -> Tensor | None:
    shape, (*grid, count) = shape_of(x), shape_of(indices)
    if not isinstance(count, int):
        return None
    node = indices.producer
    is_stacked = node is not None and node.op == "concat" and node.attrs["axis"] in (-1, len(grid))
    if node is not None and is_stacked and all(shape_of(part)[-1] == 1 for part in node.inputs):
        parts = list(node.inputs)
    else:
        parts = [ops.slice(indices, k, k + 1, axis=-1) for k in range(count)]
    # From an axis of `x` to that of the grid.
    tied: dict[int, int] = {}
    for own, part in enumerate(parts):
        axes = [a for a, size in enumerate(grid) if size == shape[own] and a not in tied.values() and _counts(part, a)]
        tied |= {own: own if own in axes else axes[0]} if axes else {}
    free = [own for own in range(count) if own not in tied]
    per_row = dims.product(size for axis, size in enumerate(grid) if axis not in tied.values())
    if not free or ((tied or updates) and usual_size(per_row) > _MOST_INDICES):
        return None
    positions = [_in_range(with_shape(parts[own], grid), shape[own]) for own in free]
    if updates:
        is_along_an_axis = len(free) == 1 and len(grid) == count == len(shape) and all(a == b for a, b in tied.items())
        is_whole = is_along_an_axis and shape_of(updates[0]) == tuple(grid)
        return _SCATTERS[op.key](x, positions[0], updates[0], free[0]) if is_whole else None
    flat = functools.reduce(lambda total, k: total * shape[free[k]] + positions[k], range(1, len(free)), positions[0])
    moved = ops.transpose(x, [*sorted(tied, key=tied.__getitem__), *free, *range(count, len(shape))])
    choices, rest = dims.product(shape[own] for own in free), shape[count:]
    if not tied:
        return ops.take(with_shape(moved, (choices, *rest)), flat, 0)
    leading = [size if axis in tied.values() else 1 for axis, size in enumerate(grid)]
    flat = with_shape(flat, (*grid, *[1] * (1 + len(rest))))
    return with_shape(pick(with_shape(moved, (*leading, choices, *rest)), flat, len(grid)), (*grid, *rest))


def _in_range(indices: Tensor, size: Size) -> Tensor:
    """Counted from the front. `take` raises for an index that is outside the axis."""
    return ops.take(ops.arange(size, like=indices), indices, 0)


def _counts(x: Value, axis: int) -> bool:
    """Whether each element is its own position along `axis`."""
    shape, node = shape_of(x), x.producer
    if x.constant is not None:
        return bool((np.moveaxis(x.constant, axis, -1) == np.arange(x.constant.shape[axis])).all())
    if node is None or node.op == "arange" or shape[axis] == 1:
        return _is_zero(x) if shape[axis] == 1 else node is not None
    if node.op == "add":
        sources = [a for a, b in (node.inputs, node.inputs[::-1]) if _is_zero(b)]
    elif node.op in ("broadcast_to", "identity") or (node.op == "astype" and x.dtype == "int64"):
        sources = [node.inputs[0]]
    elif node.op in ("expand_dims", "reshape", "squeeze"):
        source, later = shape_of(node.inputs[0]), dims.product(shape[axis + 1 :])
        same = [a for a, size in enumerate(source) if size == shape[axis] and dims.product(source[a + 1 :]) == later]
        return bool(same) and _counts(node.inputs[0], same[0])
    else:
        return False
    own = axis - len(shape)
    return any(len(s := shape_of(a)) >= -own and s[own] == shape[axis] and _counts(a, len(s) + own) for a in sources)


def _is_zero(x: Value) -> bool:
    if x.constant is not None or x.producer is None:
        return x.constant is not None and not x.constant.any()
    passes_zeros = x.producer.op in ("add", "broadcast_to", "expand_dims", "full", "reshape", "squeeze")
    return passes_zeros and all(map(_is_zero, x.producer.inputs))
