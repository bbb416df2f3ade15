"""What a loop runs over, in a form that gives the item of any step. A trace follows `at` with a symbol for the step."""

import contextlib
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opforge.arrays.torch import internals
from opforge.torch.loops.deferred import Deferred, is_plain, read_only, recording

CUTS = ("chunk", "split", "unbind")
# The calls that may give `Steps`.
NAMES = (*CUTS, "enumerate", "list", "range", "reversed", "tuple", "zip")
_INTEGERS = (int, torch.SymInt)


class Steps:
    """The items of a loop. Their `count` is symbolic under `torch.export`."""

    count: Any
    most_at_once: int | None = None

    def at(self, position: Any) -> Any:
        raise NotImplementedError

    def real(self) -> Any:
        """What the plain function has in its place."""
        raise NotImplementedError

    def traced(self) -> "Steps | None":
        """The same items in a form that a trace can follow, if they have one."""
        return self

    def cut(self, key: slice) -> "Steps":
        raise NotImplementedError

    def copied(self) -> "Steps":
        """The same items, safe from later changes to their container, as `list` would give them."""
        return self

    def leaves(self) -> Sequence["Steps"]:
        return (self,)

    @property
    def has_tensors(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        items: Iterator[Any] = iter(self.real())
        return items


class Counted(Steps):
    def __init__(self, first: Any, stride: int, count: Any) -> None:
        self.first, self.stride, self.count = first, stride, count

    @classmethod
    def of(cls, start: Any, stop: Any, stride: int = 1) -> "Counted":
        distance = stop - start if stride > 0 else start - stop
        count = distance if abs(stride) == 1 else (distance + abs(stride) - 1) // abs(stride)
        return cls(start, stride, count if internals.hint_of(count) > 0 else int(max(count, 0)))

    @property
    def has_tensors(self) -> bool:
        return False

    def at(self, position: Any) -> Any:
        return self.first + self.stride * position

    def real(self) -> range:
        return range(self.first, self.at(self.count), self.stride)

    def cut(self, key: slice) -> "Counted":
        start, stop, stride = (None if end is None else operator.index(end) for end in (key.start, key.stop, key.step))
        stride = stride or 1
        hint = internals.hint_of(self.count) if abs(stride) == 1 else int(self.count)
        kept, more = range(hint)[key], self.count - hint
        # Which ends are counted from the last item, and so move with a symbolic count.
        starts_late, stops_late = stride < 0 if start is None else start < 0, stride > 0 if stop is None else stop < 0
        first, count = kept.start + more * starts_late, len(kept) + more * (stops_late - starts_late) * stride
        return Counted(self.at(first), self.stride * stride, count)


class Endless(Counted):
    """For a `while` statement, whose test is the first thing in its step."""

    most_at_once = 1 << 16

    def __init__(self) -> None:
        super().__init__(0, 1, 1 << 62)


class Slices(Steps):
    """The entries of `base` along `axis`, or pieces of `width` entries.

    `is_copy` means that `base` is a stacked list.
    """

    def __init__(self, base: Any, axis: int, places: Counted, width: int | None = None, is_copy: bool = False) -> None:
        self.base, self.axis, self.places, self.width, self.is_copy = base, axis, places, width, is_copy
        self.count = places.count
        self._real: tuple[Tensor, ...] | None = None
        self._has_gradient = torch.is_grad_enabled()

    @classmethod
    def of(cls, base: Any, axis: int = 0, is_copy: bool = False) -> "Slices":
        return cls(base, axis % base.ndim, Counted(0, 1, base.shape[axis]), None, is_copy)

    def at(self, position: Any) -> Any:
        place = self.places.at(position)
        if self.width is not None:
            place = slice(place * self.width, (place + 1) * self.width)
        item = self.base[(*[slice(None)] * self.axis, place)]
        return read_only(item) if self.is_copy and torch.compiler.is_dynamo_compiling() else item

    def __len__(self) -> int:
        return self.count  # type: ignore[no-any-return]

    def __getitem__(self, key: Any) -> Any:
        is_lazy = (
            torch.compiler.is_dynamo_compiling() or self._real is None
        ) and self._has_gradient == torch.is_grad_enabled()
        if is_lazy and isinstance(key, _INTEGERS) and -self.count <= key < self.count:
            return self.at(key + self.count if key < 0 else key)
        return self.real()[key]

    def cut(self, key: slice) -> "Slices":
        return Slices(self.base, self.axis, self.places.cut(key), self.width, self.is_copy)

    def real(self) -> Any:
        if torch.compiler.is_dynamo_compiling():
            with torch.set_grad_enabled(self._has_gradient):
                return tuple([self.at(position) for position in range(self.count)])
        if self._real is None:
            base = real(self.base)
            with recording(self._has_gradient) if base.requires_grad else contextlib.nullcontext():
                pieces = base.unbind(self.axis) if self.width is None else base.split(self.width, self.axis)
            self._real = tuple(map(pieces.__getitem__, self.places.real()))
        return self._real

    def traced(self) -> "Slices":
        self.base = self.base.settled() if isinstance(self.base, Deferred) else self.base
        return self


class Zipped(Steps):
    def __init__(self, parts: Sequence[Steps], is_counted: bool = False) -> None:
        self.parts, self.is_counted = parts, is_counted

    @property
    def count(self) -> Any:
        return min([part.count for part in self.parts[self.is_counted :]])

    @property
    def has_tensors(self) -> bool:
        return any(part.has_tensors for part in self.parts)

    def at(self, position: Any) -> Any:
        return tuple([part.at(position) for part in self.parts])

    def real(self) -> Iterator[Any]:
        first = itertools.count(self.parts[0].at(0)) if self.is_counted else self.parts[0]
        return zip(first, *self.parts[1:], strict=False)

    def cut(self, key: slice) -> "Zipped":
        count, first = self.count, self.parts[0]
        parts = [Counted(first.at(0), 1, count) if self.is_counted else first, *self.parts[1:]]
        return Zipped([(part if part.count == count else part.cut(slice(count))).cut(key) for part in parts])

    def copied(self) -> "Zipped":
        return Zipped([part.copied() for part in self.parts], self.is_counted)

    def leaves(self) -> Sequence[Steps]:
        return [leaf for part in self.parts for leaf in part.leaves()]

    def traced(self) -> Steps | None:
        parts = [own for part in self.parts if (own := part.traced()) is not None]
        return Zipped(parts, self.is_counted) if len(parts) == len(self.parts) else None


def real(value: Any) -> Any:
    return value.real() if isinstance(value, (Deferred, Steps)) else value


def _flipped(x: Tensor) -> Tensor:
    return x.flip(0)


def has_slices(x: Any) -> bool:
    return (isinstance(x, Deferred) or (isinstance(x, Tensor) and is_plain(x))) and x.ndim > 0


def steps_of_call(function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any], as_steps: Any) -> Steps | None:
    """The call's result as `Steps`. None if the call must really be made, as any that would raise an error must."""
    name = getattr(function, "__name__", "")
    if name in CUTS and function in (getattr(torch, name), getattr(Tensor, name)):
        return _cut(name, arguments, keywords)
    if function is range and 0 < len(arguments) < 4 and not keywords:
        ends, stride = arguments[:2] if len(arguments) > 1 else (0, *arguments), (*arguments[2:], 1)[0]
        is_valid = all(isinstance(end, _INTEGERS) for end in ends) and isinstance(stride, int) and stride
        return Counted.of(ends[0], ends[1], stride) if is_valid else None
    if function is enumerate and arguments and len(arguments) + len(keywords) < 3:
        start, part = (*arguments[1:], keywords.get("start", None if keywords else 0))[0], as_steps(arguments[0])
        return Zipped([Counted(start, 1, 0), part], True) if part is not None and isinstance(start, int) else None
    if function not in (list, reversed, tuple, zip) or not arguments:
        return None
    parts = list(map(as_steps, arguments))
    if any(part is None for part in parts):
        return None
    if function is zip:
        is_uneven = keywords.get("strict") and any(part.count != parts[0].count for part in parts)
        return None if is_uneven or keywords.keys() - {"strict"} else Zipped(parts)
    if len(parts) > 1 or keywords:
        return None
    if function is reversed and has_slices(arguments[0]):
        # PyTorch's `reversed` gives a copy, not a view.
        return Slices.of(
            arguments[0].viewed(_flipped)
            if isinstance(arguments[0], Deferred) and arguments[0].settled() is arguments[0]
            else _flipped(real(arguments[0]))
        )
    return parts[0].cut(slice(None, None, -1)) if function is reversed else parts[0].copied()  # type: ignore[no-any-return]


def _cut(name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Slices | None:
    count = 1 if name == "unbind" else 2
    axis = (*arguments[count:], *keywords.values(), 0)[0]
    if not count <= len(arguments) <= count + 1 - len(keywords) or keywords.keys() - {"dim"}:
        return None
    if not (has_slices(base := arguments[0]) and isinstance(axis, int) and -base.ndim <= axis < base.ndim):
        return None
    if name == "unbind":
        return Slices.of(base, axis)
    size, length = arguments[1], base.shape[axis]
    if not isinstance(size, _INTEGERS) or internals.hint_of(size) < 1 or not internals.hint_of(length):
        return None
    width = int(size if name == "split" else 1 if size == length else -(-length // size))
    return Slices(base, axis % base.ndim, Counted(0, 1, length if width == 1 else (length + width - 1) // width), width)
