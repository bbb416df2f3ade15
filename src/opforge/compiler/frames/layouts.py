"""Tensors whose axes lie in memory in any order, and joins that are not copied until something computes on them.

    cache = concat(cache[1:], x)      ->      out[:-1] = cache[1:];  out[-1] = x

A stored value keeps the order of what it was computed from, so a product that leaves its channels innermost costs no
transposition.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from opforge.compiler.frames.program import FrameProgram
from opforge.compiler.ir.nodes import Element, Index, Position, parts
from opforge.compiler.ir.tensors import At, Reduction, Tensor, TensorWriter, in_buffer, named_axes, window
from opforge.core.types import Array, replace_axis
from opforge.ops.gathering import box_of
from opforge.ops.slicing import slice_span

Sizes: TypeAlias = tuple[Any, ...]

# Each piece is a statement wherever the join is copied.
_MOST_PIECES, _MOST_RUNS = 48, 4


@dataclass(eq=False)
class Joined:
    """`pieces` side by side along `axis`. Once it has been stored, `whole` takes their place."""

    shape: Sizes
    dtype: str
    axis: int
    pieces: list["Tensor | Joined"]
    whole: Tensor | None = None

    def leaves(self) -> list[Tensor]:
        return [leaf for x in self.pieces for leaf in (x.leaves() if isinstance(x, Joined) else [x])]


Lazy: TypeAlias = Tensor | Joined


def _current(x: Lazy) -> Lazy:
    return x.whole if isinstance(x, Joined) and x.whole is not None else x


class LayoutWriter(TensorWriter):
    program: FrameProgram

    def laid_out(self, shape: Sizes, dtype: str, order: Sequence[int]) -> Tensor:
        """A new tensor whose axes lie in this order, from the outermost."""
        memory = self.new(tuple([shape[dim] for dim in order]), 1, dtype)
        return self.transpose(shape, 1, memory, axes=[order.index(dim) for dim in range(len(shape))])

    def order_of(self, x: Lazy) -> list[int]:
        """That of the largest value that `x` is computed from, if this has all its axes."""
        if isinstance(x, Joined):
            return self.order_of(max(x.leaves(), key=lambda leaf: (bool(self._loads(leaf)), math.prod(leaf.shape))))
        dims = range(len(x.shape))
        for load in self._loads(x):
            strides = [abs(int(load.at.stride(f"i{dim}"))) for dim in dims]
            if all(stride or size == 1 for stride, size in zip(strides, x.shape, strict=True)):
                return sorted(dims, key=lambda dim: -strides[dim] or -math.inf)
        return list(dims)

    def _loads(self, x: Tensor) -> list[Element]:
        found = parts(x.at(named_axes(x.shape)[0]))
        return [own for own in found if isinstance(own, Element) and own.buffer not in self.program.weights]

    def whole(self, x: Lazy) -> Tensor:
        if isinstance(x, Tensor):
            return x
        if x.whole is None:
            x.whole = self.arranged(x, self.order_of(x))
        return x.whole

    def arranged(self, x: Lazy, order: Sequence[int]) -> Tensor:
        return self.put(self.laid_out(x.shape, x.dtype, order), x)

    def put(self, target: Tensor, x: Lazy) -> Tensor:
        if isinstance(x := _current(x), Tensor):
            return self.assign(target, x)
        first = 0
        for piece in x.pieces:
            self.put(window(target, piece.shape, {x.axis: first}), piece)
            first += int(piece.shape[x.axis])
        return target

    def computed(self, x: Tensor) -> Tensor:
        """Work on weights alone stays where it is used: it is the widening of bytes, which saves memory."""
        return self.arranged(x, self.order_of(x)) if x.cost and not self.is_widened(x) else x

    def finished(self, x: Tensor | Reduction) -> Tensor:
        """No factor leaves a sum, since it may be what keeps the terms from overflowing."""
        return super().finished(x) if isinstance(x, Tensor) else self.reduce_into(self.new(x.shape, 1, x.dtype), x)

    def is_widened(self, x: Tensor) -> bool:
        found = list(parts(x.at(named_axes(x.shape)[0])))
        is_scaled = all(getattr(own, "op", "astype") in ("astype", "multiply") for own in found)
        return is_scaled and any(own.dtype == "int8" for own in found) and not self._loads(x)

    def shared(self, x: Lazy) -> Lazy:
        """`x` for several readers."""
        x = _current(x)
        return self.computed(x) if isinstance(x, Tensor) else self._each(x, x.axis, self.shared)

    def joined(self, pieces: Sequence[Lazy], axis: int) -> Lazy:
        flat: list[Lazy] = []
        for piece in map(_current, pieces):
            flat += piece.pieces if isinstance(piece, Joined) and piece.axis == axis else [piece]
        flat = [piece for piece in flat if piece.shape[axis]] or flat[:1]
        if len(flat) == 1:
            return flat[0]
        shape = replace_axis(flat[0].shape, axis, sum([int(piece.shape[axis]) for piece in flat]))
        result = Joined(shape, flat[0].dtype, axis, flat)
        return self.whole(result) if len(result.leaves()) > _MOST_PIECES else result

    def _each(self, x: Joined, axis: int, change: Callable[[Lazy], Lazy]) -> Lazy:
        return self.joined([change(_current(piece)) for piece in x.pieces], axis)

    def sliced(self, x: Lazy, axis: int, first: int, count: int, step: int = 1) -> Lazy:
        shape = replace_axis(x.shape, axis, count)
        if isinstance(x := _current(x), Joined) and x.axis != axis:
            return self._each(x, x.axis, lambda piece: self.sliced(piece, axis, first, count, step))
        if isinstance(x, Tensor) or step != 1 or not count:
            return self.whole(x).view(shape, lambda at: (*at[:axis], at[axis].times(step, first), *at[axis + 1 :]))
        ends = list(itertools.accumulate([int(piece.shape[axis]) for piece in x.pieces], initial=0))
        spans = [(max(first, low) - low, min(first + count, high) - low) for low, high in itertools.pairwise(ends)]
        own = [self.sliced(piece, axis, a, b - a) for piece, (a, b) in zip(x.pieces, spans, strict=True) if a < b]
        return self.joined(own, axis)

    def padded(self, x: Lazy, widths: Sequence[Sequence[int]], value: Tensor) -> Lazy:
        for axis, pair in reversed(list(enumerate(widths))):
            before, after = (self.broadcast_to(replace_axis(x.shape, axis, count), 1, value) for count in pair)
            x = self.joined([before, x, after], axis)
        return x

    def moved(self, op: str, shape: Sizes, operands: Sequence[Lazy], constant: Array | None, attrs: Any) -> Lazy | None:
        """The result of an operator that only moves elements, if it needs no copy. `constant` is its second operand."""
        x = _current(operands[0])
        if op == "concat":
            return self.joined(operands, attrs["axis"])
        if op == "pad":
            return self.padded(x, attrs["widths"], self.computed(self.whole(operands[1])))
        if op == "slice":
            first, count = slice_span(x.shape[attrs["axis"]], attrs["start"], attrs["stop"], attrs["step"])
            return self.sliced(x, attrs["axis"], int(first), int(count), attrs["step"])
        if op in ("identity", "stop_gradient"):
            return x
        if op == "reshape":
            return self.reshaped(x, shape)
        if op == "transpose":
            return self._transposed(x, attrs["axes"])
        if op == "scatter_nd" and constant is not None and (box := box_of(constant, x.shape)) is not None:
            extent = (*[span.stop - span.start for span in box], *x.shape[len(box) :])
            return self._replaced(self.shared(x), box, self.reshaped(operands[2], extent), 0)
        return self._taken(x, shape, constant, attrs["axis"]) if op == "take" and constant is not None else None

    def _transposed(self, x: Lazy, axes: Sequence[int]) -> Lazy:
        shape = tuple([x.shape[axis] for axis in axes])
        if isinstance(x, Tensor):
            return self.transpose(shape, 1, x, axes=axes)
        return self._each(x, axes.index(x.axis), lambda piece: self._transposed(piece, axes))

    def _replaced(self, x: Lazy, box: Sequence[slice], updates: Lazy, axis: int) -> Lazy:
        if axis == len(box):
            return updates
        ends = (0, box[axis].start, box[axis].stop, int(x.shape[axis]))
        own = [self.sliced(x, axis, a, b - a) if a < b else None for a, b in itertools.pairwise(ends)]
        assert own[1] is not None
        own[1] = self._replaced(own[1], box, updates, axis + 1)
        return self.joined([piece for piece in own if piece is not None], axis)

    def _taken(self, x: Lazy, shape: Sizes, indices: Array, axis: int) -> Lazy | None:
        """Constant indices that are evenly spaced along each of their axes are strides, and so are a few runs."""
        size = int(x.shape[axis])
        if not -size <= int(indices.min()) <= int(indices.max()) < size:
            return None
        found = indices.astype(np.int64) % size
        first, rank = int(found.flat[0]), found.ndim
        steps = [int(np.diff(found, axis=dim).flat[0]) if count > 1 else 0 for dim, count in enumerate(found.shape)]
        if np.array_equal(found, first + np.tensordot(steps, np.indices(found.shape), 1)):
            if found.size in (1, *found.shape) and 0 not in np.diff(found.reshape(-1)):
                return self.reshaped(self.sliced(x, axis, first, found.size, sum(steps) or 1), shape)

            def source(at: At) -> At:
                position = Index((), first)
                for own, step in zip(at[axis : axis + rank], steps, strict=True):
                    position = position.plus(own.times(step))
                return (*at[:axis], position, *at[axis + rank :])

            return self.computed(self.whole(x)).view(shape, source)
        if rank != 1:
            return None
        starts = [0]
        for position in (np.flatnonzero(np.diff(found, 2)) + 2)[: 2 * _MOST_RUNS + 1].tolist():
            starts += [position] * (position > starts[-1] + 1)
        if len(starts) > _MOST_RUNS:
            return None
        x, runs = self.shared(x), np.split(found, starts[1:])
        pieces = [self._taken(x, replace_axis(shape, axis, len(run)), run, axis) for run in runs]
        return self.joined([piece for piece in pieces if piece is not None], axis)

    def reshaped(self, x: Lazy, shape: Sizes) -> Lazy:
        x = _current(x)
        if isinstance(x, Joined):
            for old, (axis, *others) in _blocks(x.shape, shape):
                if old == [x.axis] and not others:
                    return self.joined(
                        [self.reshaped(y, replace_axis(shape, axis, y.shape[x.axis])) for y in x.pieces], axis
                    )
        return self._merged(x, shape)

    def reshape(self, shape: Sizes, lanes: int, x: Tensor, /, **unused: Any) -> Tensor:
        return self._merged(x, shape)

    def _merged(self, x: Lazy, shape: Sizes) -> Tensor:
        """Axes merge without a copy where everything that `x` reads runs through them as through one."""
        if isinstance(x, Tensor) and x.start is not None:
            return in_buffer(x.start, shape, 1)
        blocks, rank = _blocks(x.shape, shape), len(x.shape)
        pairs = [pair for old, _ in blocks for pair in itertools.pairwise(old)]
        if isinstance(x, Joined) or not all(_runs_on(x, *pair) for pair in pairs):
            order = self.order_of(x)
            kept = [dim for old, _ in sorted(blocks, key=lambda own: max(map(order.index, own[0]))) for dim in old]
            x = self.arranged(x, [dim for dim in range(rank) if dim not in kept] + kept)

        def source(at: At) -> list[Index]:
            found = [Index()] * rank
            for old, new in blocks:
                for dim in new:
                    found[old[-1]] = found[old[-1]].times(shape[dim]).plus(at[dim])
            return found

        return x.view(shape, source)

    def scatter(self, shape: Sizes, lanes: int, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
        self.assign(self._indexed(table := self.copied(x), indices, 0), updates)
        return table

    def required(self, shape: Sizes, lanes: int, x: Tensor, holds: Tensor, *, problem: str) -> Tensor:
        self._require(holds, problem)
        return x

    def widen(self, shape: Sizes, lanes: int, x: Tensor) -> Tensor:
        return self.pointwise("astype", shape, 1, "float32", x)


def _runs_on(x: Tensor, outer: int, inner: int) -> bool:
    indexed = [own for own in parts(x.at(named_axes(x.shape)[0])) if isinstance(own, Element | Position)]
    return all(own.at.stride(f"i{outer}") == own.at.stride(f"i{inner}") * x.shape[inner] for own in indexed)


def _blocks(old: Sizes, new: Sizes) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of old and new axes that hold the same elements. Axes of size 1 are in none."""
    rests = [[dim for dim, size in enumerate(shape) if size != 1] for shape in (old, new)]
    blocks = []
    while rests[0]:
        own: tuple[list[int], list[int]] = [rests[0].pop(0)], []
        while (excess := math.prod(old[dim] for dim in own[0]) - math.prod(new[dim] for dim in own[1])) != 0:
            own[excess > 0].append(rests[excess > 0].pop(0))
        blocks.append(own)
    return blocks
