"""Lists in which one `Run` stands for all that a fused loop has appended, so that stacking them costs nothing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opforge.arrays.torch import internals
from opforge.torch.loops.iterables import Counted

# The calls that may take such a list as it is.
JOINS = ("cat", "concat", "concatenate", "hstack", "len", "stack", "sum", "vstack")
METHODS = ("insert", "reverse")
_CATS = (torch.cat, torch.concat, torch.concatenate)


class Origin:
    """What the parts of a run share. `axes[key]` tells the loop's next call along which axis to stack.

    The last item may also be a `state` of the loop, which the function can go on to change in place.
    """

    def __init__(self, axes: dict[Any, int], key: Any, state: Tensor | None, at: int) -> None:
        self.axes, self.key, self.state, self.at = axes, key, state, at
        self.version = None if state is None or state.is_inference() else state._version
        self.is_shared = False


class Run:
    """The items are the entries of `stacked` along its first axis, at `places`."""

    def __init__(self, stacked: Tensor, places: Counted, origin: Origin) -> None:
        self.stacked, self.places, self.origin = stacked, places, origin

    def cut(self, key: slice) -> "Run":
        return Run(self.stacked, self.places.cut(key), self.origin)

    def tensor(self) -> Tensor:
        stacked, places, origin = self.stacked, self.places, self.origin
        if origin.state is not None and (origin.version is None or origin.state._version != origin.version):
            stacked[origin.at] = origin.state
        low, stride = (
            (places.first, places.stride) if places.stride > 0 else (places.at(places.count - 1), -places.stride)
        )
        if stride > 1:
            stacked = stacked[low : low + stride * places.count : stride]
        elif internals.hint_of(places.count) != internals.hint_of(stacked.shape[0]):
            stacked = stacked.narrow(0, low, places.count)
        return stacked if places.stride > 0 else stacked.flip(0)

    def item(self, position: Any) -> Tensor:
        place, self.origin.is_shared = self.places.at(position), True
        is_state = self.origin.state is not None and place == self.origin.at % self.stacked.shape[0]
        return self.origin.state if is_state else self.stacked[place]  # type: ignore[return-value]

    def items(self) -> list[Tensor]:
        found = separate(self.tensor())
        if self.origin.state is not None and (last := self.origin.at % self.stacked.shape[0]) in self.places.real():
            found[self.places.real().index(last)] = self.origin.state
        return found


def separate(stacked: Tensor) -> list[Tensor]:
    """Each a tensor of its own, which may be changed in place."""
    return list(torch.ops.aten.unbind_copy(stacked))


def _count(entry: Any) -> Any:
    return entry.places.count if type(entry) is Run else 1


def length(entries: Sequence[Any]) -> Any:
    return sum(map(_count, entries))


def expand(entries: list[Any]) -> None:
    entries[:] = [item for entry in entries for item in (entry.items() if type(entry) is Run else (entry,))]


def reverse(entries: list[Any]) -> None:
    entries[:] = [entry.cut(slice(None, None, -1)) if type(entry) is Run else entry for entry in entries[::-1]]


def item(entries: Sequence[Any], position: Any) -> Any:
    is_from_end = position < 0
    rest = ~position if isinstance(position, int) and is_from_end else -1 - position if is_from_end else position
    for entry in entries[::-1] if is_from_end else entries:
        if rest < _count(entry):
            return entry.item(_count(entry) - 1 - rest if is_from_end else rest) if type(entry) is Run else entry
        rest -= _count(entry)
    raise IndexError("list index out of range")


def cut(entries: Sequence[Any], key: slice) -> list[Any] | None:
    """None for a stride other than 1 or -1."""
    if key.step not in (None, 1, -1):
        return None
    total, found = length(entries), list(entries)
    if key.step == -1:
        reverse(found)
    kept = Counted(0, 1, total).cut(key)
    before = total - 1 - kept.first if key.step == -1 else kept.first
    for surplus in (before, total - before - kept.count):
        while found and surplus >= _count(found[0]):
            surplus -= _count(found.pop(0))
        if found and surplus > 0:
            found[0] = found[0].cut(slice(surplus, None))
        reverse(found)
    return found


def stacked(entries: Sequence[Any], axis: int = 0) -> Tensor | None:
    """It may share memory with a run. None unless the items are alike."""
    parts = [entry.tensor() if type(entry) is Run else entry for entry in entries]
    if not all(isinstance(part, Tensor) for part in parts):
        return None
    parts = [part if type(entry) is Run else part[None] for entry, part in zip(entries, parts, strict=True)]
    kinds = [(part.shape[1:], part.dtype, part.device) for part in parts]
    if not -parts[0].ndim <= axis < parts[0].ndim or any(kind != kinds[0] for kind in kinds[1:]):
        return None
    for entry in entries:
        if type(entry) is Run:
            entry.origin.axes[entry.origin.key] = axis % parts[0].ndim
    parts = [part.movedim(0, axis) if axis else part for part in parts]
    return torch.cat(parts, axis) if len(parts) > 1 else parts[0]


def joined(function: Any, entries: Sequence[Any], is_last_use: bool, *others: Any, **keywords: Any) -> Any:
    """`function(entries, ...)`, or None if the items have to be made first."""
    runs = [entry for entry in entries if type(entry) is Run]
    axis, rank = (*others, *keywords.values(), 0)[0], runs[0].stacked.ndim - 1
    if len(others) + len(keywords) > 1 or keywords.keys() - {"axis", "dim"} or type(axis) is not int:
        return None
    is_bare = not (others or keywords)
    if is_bare and function is len:
        return length(entries)
    if is_bare and function is sum:
        whole = stacked(entries)
        return whole.sum(0) if whole is not None and whole.dtype in (torch.float32, torch.float64) else None
    if is_bare and rank and function in (torch.hstack, torch.vstack):
        function, axis = (
            torch.stack if function is torch.vstack and rank == 1 else torch.cat,
            int(function is torch.hstack and rank > 1),
        )
    if function in _CATS and -rank <= axis < rank:
        axis %= rank
        pieces = [stacked([entry], axis).flatten(axis, axis + 1) if type(entry) is Run else entry for entry in entries]  # type: ignore[union-attr]
        result = torch.cat(pieces, axis) if len(pieces) > 1 else pieces[0]
    elif function is not torch.stack or (result := stacked(entries, axis)) is None:
        return None
    origin = runs[0].origin
    if len(entries) > 1:
        return result.contiguous()
    is_shared, origin.is_shared = origin.is_shared or not is_last_use, True
    return result.clone(memory_format=torch.contiguous_format) if is_shared else result.contiguous()
