"""Lists in which one `Run` stands for all that a fused loop has appended, so that stacking them costs nothing."""

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opforge.arrays.torch import internals, modes
from opforge.core.errors import GradientError
from opforge.torch.loops.deferred import is_plain, recording
from opforge.torch.loops.iterables import Counted

# The calls that may take such a list as it is.
JOINS = ("cat", "concat", "concatenate", "hstack", "len", "stack", "sum", "vstack")
METHODS = ("insert", "reverse")
_CATS = (torch.cat, torch.concat, torch.concatenate)


class Output:
    """All that the steps have left in one place, along the first axis of `stacked`. Several lists may hold it.

    `axes[key]` tells the loop's next call along which axis to stack. With `is_view`, `stacked` is a part of a tensor
    that the loop has read. With `feeds`, the loop itself went on to use the items, so autograd sees only a part of each
    item's gradient.
    """

    def __init__(self, stacked: Tensor, axes: dict[Any, int], key: Any, *, is_view: bool, feeds: bool) -> None:
        self.stacked, self.axes, self.key, self.is_view, self.feeds = stacked, axes, key, is_view, feeds
        self.is_shared = is_view
        # The items that are tensors of their own by now, which the function may change in place, and their versions.
        self._made: dict[int, tuple[Tensor, int | None]] = {}

    def set_item(self, place: int, item: Tensor) -> None:
        self._made[self._key(place)] = item, None if item.is_inference() else internals.version_of(item)

    def item(self, place: Any) -> Tensor:
        if self._key(place) not in self._made:
            with self.as_made():
                self._add(
                    place,
                    self.stacked[place]
                    if self.is_view
                    else self.stacked[place].clone(memory_format=torch.contiguous_format),
                )
        return self._made[self._key(place)][0]

    def items(self) -> list[Tensor]:
        count = int(self.stacked.shape[0])
        with self.as_made():
            if not self.is_view and len(self._made) < count:
                for place, item in enumerate(torch.ops.aten.unbind_copy(self.stacked.contiguous())):
                    self._add(place, item) if place not in self._made else None
        return list(map(self.item, range(count)))

    def tensors(self) -> list[Tensor]:
        return [self.stacked, *[item for item, _ in self._made.values()]]

    def whole(self) -> Tensor:
        """`stacked`, updated with any writes to its items."""
        changed = {
            at: x for at, (x, version) in self._made.items() if version is None or internals.version_of(x) != version
        }
        if self.is_view or not changed:
            return self.stacked
        whole = (
            self.stacked if self.stacked.is_inference() and torch.is_inference_mode_enabled() else self.stacked.clone()
        )
        for at, item in changed.items():
            whole[at] = item
        return whole

    def as_made(self) -> Any:
        """A context for making items. The function may first read them under `no_grad`, and need gradients later."""
        return recording(True) if self.stacked.requires_grad else contextlib.nullcontext()

    def _key(self, place: Any) -> int:
        """Under an export with a free length, places near the end are counted from there."""
        count = self.stacked.shape[0]
        if isinstance(count, int):
            return int(place % count)
        return int(place if 2 * internals.hint_of(place) < internals.hint_of(count) else place - count)

    def _add(self, place: Any, item: Tensor) -> None:
        if self.feeds and item.requires_grad and not self.is_view and modes.is_eager([item]):
            item.register_hook(_Watcher(item, self.stacked.grad_fn))  # type: ignore[no-untyped-call]
        self.set_item(place, item)


class _Watcher:
    """A hook that refuses to show one item's gradient, which lacks what flows through the loop's later steps."""

    __torch_unserializable__ = True

    def __init__(self, item: Tensor, source: Any) -> None:
        self._item, self._source = weakref.ref(item), source

    def __call__(self, gradient: Tensor) -> None:
        item: Any = self._item()
        if item is not None and (
            item.retains_grad or internals.count_gradient_hooks(item) > 1 or not internals.will_run(self._source)
        ):
            raise GradientError("fuse: a fused loop keeps no gradient for one step's state; run that loop without fuse")


class Run:
    """The items of `output` at `places`."""

    def __init__(self, output: Output, places: Counted) -> None:
        self.output, self.places = output, places

    def cut(self, key: slice) -> "Run":
        return Run(self.output, self.places.cut(key))

    def tensor(self) -> Tensor:
        whole, places = self.output.whole(), self.places
        if internals.hint_of(places.count) != internals.hint_of(whole.shape[0]):
            whole = whole.narrow(0, places.first if places.stride > 0 else places.at(places.count - 1), places.count)
        return whole if places.stride > 0 else whole.flip(0)

    def items(self) -> list[Tensor]:
        return list(map(self.output.items().__getitem__, self.places.real()))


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
    rest = -1 - position if is_from_end else position
    for entry in entries[::-1] if is_from_end else entries:
        if rest < _count(entry):
            place = _count(entry) - 1 - rest if is_from_end else rest
            return entry.output.item(entry.places.at(place)) if type(entry) is Run else entry
        rest -= _count(entry)
    raise IndexError("list index out of range")


def cut(entries: Sequence[Any], key: slice) -> list[Any] | None:
    """`entries[key]` without expanding any run, or None for a stride other than 1 or -1."""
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
    """The items stacked along `axis`, or None if they are not alike. The result may share memory with a run."""
    parts = [entry.tensor() if type(entry) is Run else entry for entry in entries]
    if not all(isinstance(part, Tensor) and is_plain(part) for part in parts):
        return None
    parts = [part if type(entry) is Run else part[None] for entry, part in zip(entries, parts, strict=True)]
    kinds = [(part.shape[1:], part.dtype, part.device) for part in parts]
    if not -parts[0].ndim <= axis < parts[0].ndim or any(kind != kinds[0] for kind in kinds[1:]):
        return None
    for entry in entries:
        if type(entry) is Run:
            entry.output.axes[entry.output.key] = axis % parts[0].ndim
    parts = [part.movedim(0, axis) if axis else part for part in parts]
    return torch.cat(parts, axis) if len(parts) > 1 else parts[0]


def joined(function: Any, entries: Sequence[Any], is_last_use: bool, *others: Any, **keywords: Any) -> Any:
    """`function(entries, ...)`, or None if the items have to be made first."""
    runs = [entry for entry in entries if type(entry) is Run]
    axis, rank = (*others, *keywords.values(), 0)[0], runs[0].output.stacked.ndim - 1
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
    output = runs[0].output
    if len(entries) > 1:
        return result.contiguous()
    is_shared, output.is_shared = output.is_shared or not is_last_use, True
    return result.clone(memory_format=torch.contiguous_format) if is_shared else result.contiguous()
