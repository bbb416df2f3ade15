"""Tensor arrays. They exist only while a program is read: the graph has their elements, or a stack of those."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from opforge import ops
from opforge.core import dims, dtypes
from opforge.core.conditions import require_equal
from opforge.core.dims import Size
from opforge.core.errors import ModelError
from opforge.core.folding import entries_of
from opforge.core.graph import Value
from opforge.core.types import Tensor, known_shape
from opforge.readers.limits import check_shape
from opforge.readers.nodes import traced


class Position(NamedTuple):
    """An index as an `offset` from a value that only the data tell, or from 0 where `root` is None."""

    root: Value | None
    offset: Size

    @classmethod
    def of(cls, index: Tensor) -> "Position":
        offset: Size = 0
        while (known := entries_of(index)) is None:
            node = index.producer
            if node is None or not node.inputs or node.inputs[0].size != 1:
                return cls(index, offset)
            amount = entries_of(node.inputs[-1])
            if node.op in ("add", "subtract") and amount is not None:
                offset += amount.item() if node.op == "add" else -amount.item()
            elif not is_rewrapping(index):
                return cls(index, offset)
            index = node.inputs[0]
        return cls(None, offset + known.item())

    # Values compare element by element, so a tuple's own test would not do.
    def is_at(self, other: "Position") -> bool:
        return self.root is other.root and self.offset == other.offset


def is_rewrapping(x: Value) -> bool:
    """Whether an integer of one element is its node's only input in another shape or a wider type."""
    node = x.producer
    if node is None or len(node.inputs) != 1 or len(node.outputs) != 1 or node.inputs[0].shape is None:
        return False
    (source,) = node.inputs
    if node.op == "astype":
        return dtypes.is_integer(source.dtype) and x.dtype.itemsize >= max(source.dtype.itemsize, 4)
    return node.op in ("reshape", "squeeze", "expand_dims", "concat", "split", "identity") and source.size == 1


class Part(NamedTuple):
    """One element, or a stack of any number of them."""

    data: Tensor
    is_stack: bool = False


@dataclass(frozen=True, eq=False)
class TensorArray:
    parts: tuple[Part, ...] = ()
    # The last element where a loop has it at hand, and positions that are known to be its own.
    last: Tensor = None
    last_at: tuple[Position, ...] = ()

    @property
    def count(self) -> Size:
        return sum(part.data.shape[0] if part.is_stack else 1 for part in self.parts)

    def whole(self) -> "TensorArray":
        return self

    def length(self) -> Tensor:
        return ops.from_dims(self.count, like=traced())

    def read(self, index: Tensor) -> Tensor:
        if not self.parts:
            raise ModelError("the array is read before anything writes it")
        position = Position.of(index)
        ends = Position(None, -1), Position(None, self.count - 1), *self.last_at
        last = self.last if self.parts[-1].is_stack else self.parts[-1].data
        if last is not None and any(map(position.is_at, ends)):
            return last
        found = self._single(position)
        return ops.gather(self.stacked(), index) if found is None else self.parts[found].data

    def write(self, index: Tensor, x: Tensor) -> "TensorArray | Tail":
        position = Position.of(index)
        if position.is_at(Position(None, self.count)):
            return TensorArray((*self.parts, Part(x)))
        found = self._single(position)
        if found is not None:
            return TensorArray((*self.parts[:found], Part(x), *self.parts[found + 1 :]))
        # The array grows to hold the element. Paddle leaves those that are passed over without a value.
        index = ops.astype(index, "int64")
        more = ops.to_dim(ops.maximum(index + 1 - self.count, 0))
        check_shape("the array", (more, *known_shape("an element", x)))
        grown = TensorArray((*self.parts, Part(ops.zeros((more, *x.shape), dtype=x.dtype, like=x), True)))
        return TensorArray((Part(ops.scatter_nd(grown.stacked(), ops.reshape(index, (1,)), x), True),))

    def between(self, start: Size | None, stop: Size | None) -> "TensorArray":
        if not self.parts or not (any(part.is_stack for part in self.parts) or dims.symbols_of((start, stop))):
            return TensorArray(self.parts[start:stop])
        return TensorArray((Part(ops.slice(self.stacked(), start, stop), True),))

    def stacked(self) -> Tensor:
        """The elements along a new axis 0. They must have one shape, which an empty stack need not share."""
        if not self.parts:
            raise ModelError("the array is read before anything writes it")
        stacks = [part.data if part.is_stack else ops.expand_dims(part.data, 0) for part in self.parts]
        element = known_shape("an element", stacks[-1])[1:]
        for position, stack in enumerate(stacks[:-1]):
            count, *sizes = known_shape("an element", stack)
            if tuple(sizes) != element and self.parts[position].is_stack:
                for have, want in zip(sizes, element, strict=True):
                    require_equal(count * have, count * want, lambda: "the elements of an array differ in shape")
                stacks[position] = ops.reshape(stack, (count, *element), allowzero=True)
        return stacks[0] if len(stacks) == 1 else ops.concat(stacks)

    def _single(self, position: Position) -> int | None:
        """The part that is the element at a constant position."""
        at = position.offset
        if position.root is not None or not isinstance(at, int) or not -len(self.parts) <= at < len(self.parts):
            return None
        passed = self.parts[: at + 1] if at >= 0 else self.parts[at:]
        return None if any(part.is_stack for part in passed) else at % len(self.parts)


@dataclass(eq=False)
class Uses:
    """What a loop's step does with an array."""

    # Whether it only appends, and reads nothing older than the element before the step.
    is_at_end: bool = True
    reads_previous: bool = False
    reads_length: bool = False
    # The variables that it takes to keep pace with the array, each with its distance from the array's length.
    counters: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Tail:
    """An array as a loop's step sees it, if it works at the end alone. Then no step has to copy the earlier elements.

    `before` is the array before the loop. `start` is its length and `previous` its last element when the step begins.
    `counters` has the loop's integer variables as the step gets them, each with its name and its first value.
    """

    before: TensorArray
    start: Tensor
    previous: Tensor
    counters: Mapping[int, tuple[str, Size]]
    uses: Uses
    appended: tuple[Tensor, ...] = ()

    def whole(self) -> TensorArray:
        """Right in its types alone. `uses` tells the loop to trace its step again, with the whole array."""
        self.uses.is_at_end = False
        return TensorArray((*self.before.parts, *map(Part, self.appended)))

    def length(self) -> Tensor:
        self.uses.reads_length = True
        return self.start + len(self.appended) if self.appended else self.start

    def read(self, index: Tensor) -> Tensor:
        at = self._after_start(index)
        if at == -1 and self.previous is not None:
            self.uses.reads_previous = True
            return self.previous
        if at is not None and 0 <= at < len(self.appended):
            return self.appended[at]
        return self.whole().read(index)

    def write(self, index: Tensor, x: Tensor) -> "TensorArray | Tail":
        if self._after_start(index) == len(self.appended):
            return replace(self, appended=(*self.appended, x))
        return self.whole().write(index, x)

    def _after_start(self, index: Tensor) -> int | None:
        root, offset = Position.of(index)
        if not isinstance(offset, int):
            return None
        if root is None:
            return len(self.appended) + offset if offset < 0 else None
        if root is self.start:
            return offset
        if id(root) in self.counters:
            name, first = self.counters[id(root)]
            if isinstance(distance := first - self.before.count, int):
                self.uses.counters[name] = distance
                return distance + offset
        return None
