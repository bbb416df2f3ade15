"""What a variable of a Paddle program holds while the program is read."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from opforge import ops
from opforge.core import dims
from opforge.core.errors import ModelError, ShapeError
from opforge.core.graph import Value
from opforge.core.tracing import Trace
from opforge.core.types import Tensor, TensorType
from opforge.readers.nodes import traced
from opforge.readers.paddle.arrays import Tail, TensorArray
from opforge.readers.paddle.program import Operation
from opforge.readers.paddle.ragged import Ragged


class Missing(NamedTuple):
    """No value, for this `reason`. A variable that is merely `unset` may still get one from a loop or a branch."""

    reason: str = "is read before anything writes it"
    unset: bool = True


Item: TypeAlias = Value | Ragged | TensorArray | Tail | Missing
# `(operations, variables set beforehand, names)` to what those names hold afterwards. Outer variables stay as they are.
RunBlock: TypeAlias = Callable[[Sequence[Operation], Mapping[str, Item], Sequence[str]], list[Item]]


def as_dense(name: str, item: Item) -> Value:
    if isinstance(item, Value):
        return item
    if isinstance(item, Missing):
        raise ModelError(f"the variable {name!r} {item.reason}")
    kind = "ragged" if isinstance(item, Ragged) else "a tensor array"
    raise ModelError(f"the variable {name!r} is {kind}, but only a dense tensor is supported here")


def is_array(item: Item) -> bool:
    return isinstance(item, TensorArray | Tail)


def handed_on(name: str, item: Item) -> Tensor | None:
    """The tensor in which a loop or a branch passes a variable on, or None while it has no type."""
    if isinstance(item, TensorArray | Tail):
        array = item.whole()
        return array.stacked() if array.parts else None
    return None if isinstance(item, Missing) and item.unset else as_dense(name, item)


def stand_in(type: TensorType, *, is_stack: bool = False) -> Tensor:
    """Zeros for a variable that has no value on some path, of the type that a nested trace gave it on another."""
    sizes = [dims.maximum(size, 0) if _is_known(size) else 0 for size in type.shape or ()]
    return ops.zeros([0, *sizes[1:]] if is_stack else sizes, dtype=type.dtype, like=traced())


def _is_known(size: dims.Size) -> bool:
    try:
        for name in sorted(dims.symbols_of(size)):
            Trace.active().source_of(name)
    except ShapeError:
        return False
    return True
