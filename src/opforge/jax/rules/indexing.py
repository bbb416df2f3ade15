"""Reading and writing at indices. None is ever out of range: JAX moves a window inside, or fills or drops it."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode

from opforge import ops
from opforge.compiler.formulas.indexing import add_along, pick, put_along
from opforge.core.types import Tensor
from opforge.jax.rules.elementwise import select
from opforge.jax.rules.sites import Rule, Site, arranged, counting, cut, joined, known, shaped, unsupported, whole
from opforge.transforms.refusals import Unfusable

# XLA writes in place, and we write a new array. From this many elements, a small write is quicker in XLA.
_LARGE_BUFFER, _SMALL_SHARE = 2**16, 64


def _as_index(index: Tensor) -> Tensor:
    return ops.astype(index, "int64" if index.dtype in (np.int64, np.uint32, np.uint64) else "int32")


def _clamped(start: Tensor, room: int) -> Tensor:
    return ops.minimum(ops.maximum(_as_index(start), 0), room) if room else np.zeros((), np.int32)


def _read_window(x: Tensor, starts: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    for axis, size in enumerate(sizes):
        start = _clamped(starts[axis], x.shape[axis] - size)
        if (first := known(start)) is not None:
            x = cut(x, axis, int(first), int(first) + size)
        else:
            x = ops.gather(x, start + np.arange(size, dtype=start.dtype), axis)
    return x


def _write_window(x: Tensor, update: Tensor, starts: Sequence[Tensor]) -> Tensor:
    _require_worthwhile(x, update)
    axes = [axis for axis in range(x.ndim) if update.shape[axis] != x.shape[axis]]
    firsts = {axis: _clamped(starts[axis], x.shape[axis] - update.shape[axis]) for axis in axes}

    def written(x: Tensor, axes: Sequence[int]) -> Tensor:
        if not axes:
            return update
        axis, size, first = axes[0], update.shape[axes[0]], known(firsts[axes[0]])
        if first is not None:
            start, stop = int(first), int(first) + size
            middle = written(cut(x, axis, start, stop), axes[1:])
            return joined([cut(x, axis, 0, start), middle, cut(x, axis, stop, x.shape[axis])], axis)
        start = firsts[axis]
        inner = written(ops.gather(x, start + np.arange(size, dtype=start.dtype), axis), axes[1:])
        offsets = counting(x.shape[axis], axis, x.ndim, start.dtype) - start
        spread = inner if size == 1 else ops.gather(inner, _clamped(shaped(offsets, (x.shape[axis],)), size - 1), axis)
        return ops.where((offsets >= 0) & (offsets < size), spread, x)

    return written(x, axes)


def _require_worthwhile(x: Tensor, update: Tensor) -> None:
    size, written = math.prod(x.shape), math.prod(update.shape)
    if size >= _LARGE_BUFFER and written * _SMALL_SHARE <= size:
        cause = f"it writes {written} elements into an array of {size}, which XLA does in place"
        raise Unfusable(cause, "return them as y, which is stacked")


class _Windows:
    """The windows of an array that a gather reads or a scatter writes.

    Axes are named ("x", axis of the array) and ("at", axis of the indices). An axis of the array is *paired* with one
    of the indices, is *indexed*, or is among the *rest*. The indexed ones are merged into one.
    """

    def __init__(
        self,
        shape: Sequence[int],
        indices: Tensor,
        axes: Sequence[int],
        paired: Mapping[int, int],
        sizes: Sequence[int],
    ) -> None:
        self.shape, self.sizes, self.counts = shape, sizes, indices.shape[:-1]
        self.paired, self.starts = dict(paired), dict[int, Tensor]()
        self.is_inside: Tensor = np.ones((1,) * len(self.counts), bool)
        for axis, start in zip(map(int, axes), _components(indices), strict=True):
            if (partner := self._counted_along(start, axis)) is not None:
                self.paired[axis] = partner
                continue
            room = shape[axis] - sizes[axis]
            self.is_inside = ops.logical_and(self.is_inside, (start >= 0) & (start <= room))
            if room:
                self.starts[axis] = _clamped(start, room)
        self.at = [("at", axis) for axis in range(len(self.counts))]
        self.rest = [axis for axis in range(len(shape)) if axis not in self.paired and axis not in self.starts]
        self.order = [*self.paired, *self.starts, *self.rest]
        leading = [("at", axis) for axis in self.paired.values()]
        wide = [("x", axis) for axis in self.starts if sizes[axis] > 1]
        self.own = [*leading, *[name for name in self.at if name not in leading], *wide]
        self.names = [*self.own, *[("x", axis) for axis in self.rest]]

    def _counted_along(self, start: Tensor, axis: int) -> int | None:
        """The axis of the indices along which `start` is 0, 1, 2 and so on, as in `x[jnp.arange(rows), columns]`."""
        data, size = known(start), self.shape[axis]
        if data is None or self.sizes[axis] != 1:
            return None
        free = [own for own, count in enumerate(self.counts) if count == size and own not in self.paired.values()]
        return next((own for own in free if (data == counting(size, own, data.ndim, np.int64)).all()), None)

    @property
    def only_starts(self) -> list[Tensor] | None:
        """Where the window starts on each axis, if there is just one."""
        if math.prod(self.counts) != 1:
            return None
        return [shaped(self.starts.get(axis, np.zeros((), np.int32)), ()) for axis in range(len(self.shape))]

    def sizes_of(self, names: Sequence[Any]) -> list[int]:
        return [(self.counts if kind == "at" else self.sizes)[axis] for kind, axis in names]

    def merged(self, x: Tensor) -> Tensor:
        x = arranged(x, range(x.ndim), self.order)
        size = math.prod(self.shape[axis] for axis in self.starts)
        return shaped(x, (*x.shape[: len(self.paired)], size, *[self.shape[axis] for axis in self.rest]))

    def unmerged(self, x: Tensor) -> Tensor:
        return arranged(shaped(x, [self.shape[axis] for axis in self.order]), self.order, range(len(self.shape)))

    def positions(self) -> Tensor:
        """For each element of the axes `own`, its position along the merged axis."""
        total = None
        for axis, start in self.starts.items():
            start = arranged(start, self.at, self.own)
            if ("x", axis) in self.own:
                start = start + counting(self.sizes[axis], self.own.index(("x", axis)), len(self.own), start.dtype)
            total = start if total is None else total * self.shape[axis] + start
        return whole(np.zeros((), np.int32) if total is None else total, self.sizes_of(self.own))

    def in_line(self, x: Tensor) -> Tensor:
        """A value that starts with the axes `own`, with those that are not paired merged, and with the `rest`."""
        paired, own = len(self.paired), len(self.own)
        trailing = x.shape[own:] or (1,) * len(self.rest)
        return shaped(x, (*x.shape[:paired], math.prod(x.shape[paired:own]), *trailing))

    def names_of(self, rank: int, window_axes: Sequence[int], dropped: Sequence[int]) -> list[Any]:
        """The axes of a gather's result, or of a scatter's updates."""
        window, at = iter([("x", axis) for axis in range(len(self.shape)) if axis not in dropped]), iter(self.at)
        return [next(window if axis in window_axes else at) for axis in range(rank)]


def _components(indices: Tensor) -> list[Tensor]:
    """The indices along their last axis. JAX joins them there, and some of the parts may be known."""
    node = getattr(indices, "producer", None)
    is_joined = node is not None and node.op == "concat" and node.attrs["axis"] == indices.ndim - 1
    parts = node.inputs if node is not None and is_joined else [indices]
    parts = [part if known(part) is None else known(part) for part in parts]
    last = indices.ndim - 1
    return [_as_index(shaped(cut(x, last, k, k + 1), x.shape[:-1])) for x in parts for k in range(x.shape[-1])]


def _gather(site: Site, x: Tensor, indices: Tensor) -> Tensor:
    numbers, sizes, mode = site.params["dimension_numbers"], site.params["slice_sizes"], site.params["mode"]
    paired = dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True))
    windows = _Windows(x.shape, indices, numbers.start_index_map, paired, sizes)
    names = windows.names_of(len(site.shape), numbers.offset_dims, (*numbers.collapsed_slice_dims, *paired))
    if (starts := windows.only_starts) is not None:
        y = shaped(_read_window(x, starts, sizes), site.shape)
    else:
        x, positions = windows.merged(x), windows.positions()
        for position, axis in enumerate(windows.rest, len(windows.paired) + 1):
            x = cut(x, position, 0, sizes[axis])
        y = pick(x, windows.in_line(positions), len(windows.paired)) if windows.paired else ops.gather(x, positions)
        y = arranged(shaped(y, windows.sizes_of(windows.names)), windows.names, names)
    is_inside = arranged(windows.is_inside, windows.at, names)
    if (data := known(is_inside)) is not None and data.all():
        return y
    if mode == GatherScatterMode.FILL_OR_DROP:
        if site.outputs[0].dtype != site.dtype and site.dtype.kind == "u":
            raise unsupported("a gather of random keys that fills in missing ones")
        return ops.where(is_inside, y, np.asarray(site.params["fill_value"], site.dtype))
    # The gradient is a scatter in the same mode, which drops what the gather has moved inside.
    drops = site.trains and mode == GatherScatterMode.PROMISE_IN_BOUNDS and site.dtype.kind == "f"
    return ops.where(is_inside, y, ops.stop_gradient(y)) if drops else y


def _scatter(combine: Callable[[Tensor, Tensor], Tensor] | None, site: Site, x: Tensor, *others: Tensor) -> Tensor:
    """`combine` takes the old elements and the updates. None stores the updates."""
    (indices, updates), numbers = others, site.params["dimension_numbers"]
    if combine is None and site.params["update_jaxpr"] is not None:
        raise unsupported("`.at[].apply`")
    paired = dict(zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True))
    dropped, window = (*numbers.inserted_window_dims, *paired), iter(numbers.update_window_dims)
    sizes = [1 if axis in dropped else updates.shape[next(window)] for axis in range(x.ndim)]
    windows = _Windows(x.shape, indices, numbers.scatter_dims_to_operand_dims, paired, sizes)
    is_kept = windows.is_inside
    if site.params["mode"] == GatherScatterMode.CLIP:
        is_kept = np.ones((1,) * is_kept.ndim, bool)
    if (starts := windows.only_starts) is not None:
        old, new = _read_window(x, starts, sizes), shaped(updates, sizes)
        new = select(shaped(is_kept, ()), old, new if combine is None else combine(old, new))
        return _write_window(x, new, starts)
    _require_worthwhile(x, updates)
    if any(sizes[axis] != x.shape[axis] for axis in windows.rest):
        corner = [sizes[axis] if axis in windows.rest else size for axis, size in enumerate(x.shape)]
        origin = [np.zeros((), np.int32)] * x.ndim
        return _write_window(x, _scatter(combine, site, _read_window(x, origin, corner), indices, updates), origin)
    updates = arranged(updates, windows.names_of(updates.ndim, numbers.update_window_dims, dropped), windows.names)
    merged, axis, positions = windows.merged(x), len(windows.paired), windows.positions()
    if combine in (ops.add, ops.subtract):
        zero = np.zeros((), site.dtype)
        updates = select(
            arranged(is_kept, windows.at, windows.names), zero, updates if combine is ops.add else -updates
        )
        updates = whole(updates, windows.sizes_of(windows.names))
        if not windows.paired:
            return windows.unmerged(ops.scatter_add(merged, positions, updates))
        return windows.unmerged(add_along(merged, windows.in_line(positions), windows.in_line(updates), axis))
    # A position beyond the axis names no element.
    positions = windows.in_line(ops.where(arranged(is_kept, windows.at, windows.own), positions, merged.shape[axis]))
    updates = windows.in_line(updates)
    if combine is not None:
        if updates.shape[axis] > 1 and not site.params["unique_indices"]:
            raise Unfusable("it multiplies or compares at indices that may repeat", "pass unique_indices=True")
        updates = combine(pick(merged, positions, axis), updates)
    return windows.unmerged(put_along(merged, positions, updates, axis))


_COMBINATIONS = {"add": ops.add, "sub": ops.subtract, "mul": ops.multiply, "min": ops.minimum, "max": ops.maximum}

RULES: dict[str, Rule] = {
    "dynamic_slice": lambda site, x, *starts: _read_window(x, starts, site.shape),
    "dynamic_update_slice": lambda site, x, update, *starts: _write_window(x, update, starts),
    "gather": _gather,
    "scatter": functools.partial(_scatter, None),
    **{
        f"scatter{joint}{name}": functools.partial(_scatter, combine)
        for name, combine in _COMBINATIONS.items()
        for joint in "-_"
    },
}
