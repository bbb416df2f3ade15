"""Where a loop keeps its states and collects its outputs, found by looking at its variables around one real step.

That is only a guess. The trace then proves that a step changes nothing else.
"""

import enum
import itertools
import operator
import re
from collections import deque
from collections.abc import Iterator, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opforge.arrays.torch import internals
from opforge.torch.loops.deferred import Deferred
from opforge.torch.loops.iterables import Steps
from opforge.torch.loops.lists import Run
from opforge.torch.loops.variables import Usage

# The way from a scope to a value. Each link is (True, an attribute's name) or (False, an item's key).
Path = tuple[tuple[bool, Any], ...]

# A longer list is taken to hold data, and no states.
_MOST_ITEMS, _MOST_SLOTS = 256, 100_000
_LONGEST_TAIL = 32
_OPAQUE = (Tensor, type, ModuleType, FunctionType, MethodType, Deferred, Steps, Run, enum.Enum)
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module())) - {"_modules", "training"}


class Kind(enum.IntEnum):
    STATE = enum.auto()
    # A variable that each step assigns before it reads it.
    RESULT = enum.auto()
    # A variable that is assigned the container which it holds already.
    SAME = enum.auto()
    # Python numbers: an int that grows evenly, and a float that is added to or multiplied.
    COUNTER = enum.auto()
    FLOAT = enum.auto()
    # Lists that grow at one end, and lists or dicts whose entries are assigned by the step's number.
    APPENDED = enum.auto()
    PREPENDED = enum.auto()
    FILLED = enum.auto()


COLLECTING = (Kind.APPENDED, Kind.PREPENDED, Kind.FILLED)
TYPES = {
    Kind.COUNTER: (int,),
    Kind.FLOAT: (float,),
    Kind.APPENDED: (list, deque),
    Kind.PREPENDED: (list, deque),
    Kind.FILLED: (list, dict),
}


class Place(NamedTuple):
    """A variable, item or attribute that steps change.

    A counter or a list grows by `growth` at each step. A step may read the last `tail` items of a list.
    """

    path: Path
    kind: Kind
    growth: int = 0
    tail: int = 0

    @property
    def is_result(self) -> bool:
        return self.kind is Kind.RESULT

    @property
    def is_float(self) -> bool:
        return self.kind is Kind.FLOAT

    @property
    def name(self) -> str:
        text = "".join([f".{key}" if is_attribute else f"[{key!r}]" for is_attribute, key in self.path])
        return re.sub(r"\._modules\['(\w+)'\]", r".\1", text)[1:]


def value_at(root: Any, path: Path) -> Any:
    for is_attribute, key in path:
        root = getattr(root, key) if is_attribute else root[key]
    return root


def put(root: Any, path: Path, value: Any) -> None:
    owner, (is_attribute, key) = value_at(root, path[:-1]), path[-1]
    if is_attribute:
        setattr(owner, key, value)
    else:
        owner[key] = value


def _parts(value: Any) -> dict[tuple[bool, Any], Any]:
    if isinstance(value, _OPAQUE):
        return {}
    if isinstance(value, list | tuple | deque):
        return {(False, key): item for key, item in enumerate(value)} if len(value) <= _MOST_ITEMS else {}
    if isinstance(value, dict):
        items = itertools.islice(dict.items(value), _MOST_SLOTS)
        return {(False, key): item for key, item in items if isinstance(key, int | str)}
    own = dict(getattr(value, "__dict__", {}))
    if isinstance(value, torch.nn.Module):
        own = {name: item for name, item in own.items() if name not in _OF_EVERY_MODULE} | own["_buffers"]
    return {(True, name): item for name, item in own.items()}


def _version(value: Any) -> int:
    return internals.version_of(value) if isinstance(value, Tensor) and not value.is_inference() else 0


class _Seen(NamedTuple):
    path: Path
    owner: Any
    parts: dict[tuple[bool, Any], tuple[Any, int]]
    items: Sequence[Any]


class Snapshot:
    """All that can be reached from the `names` of a scope, nearest first, before the step at `position`."""

    def __init__(self, scope: Any, names: Sequence[str], position: int, items: Steps) -> None:
        self._position, self._stride = position, getattr(items.leaves()[0], "stride", 0)
        self._seen: list[_Seen] = []
        queue, known, slots = deque[tuple[Path, Any]]([((), scope)]), {id(scope)}, 0
        while queue and slots < _MOST_SLOTS:
            path, owner = queue.popleft()
            parts = _parts(owner) if path else {(True, name): getattr(scope, name) for name in names}
            held = list(owner) if isinstance(owner, list | deque) else ()
            self._seen.append(_Seen(path, owner, {link: (x, _version(x)) for link, x in parts.items()}, held))
            slots += len(parts)
            for link, part in parts.items():
                if id(part) not in known and not isinstance(part, (*_OPAQUE, int, float, str, type(None))):
                    known.add(id(part))
                    queue.append(((*path, link), part))

    def changes(self, usage: Usage) -> list[Place]:
        """The places that differ now."""
        found: dict[Path, Place] = {}
        for seen in self._seen:
            if not any(seen.path[:length] in found for length in range(len(seen.path) + 1)):
                found |= {place.path: place for place in _changes_in(seen, usage, self._position, self._stride)}
        return list(found.values())

    def has_seen_a_new_state(self, places: Sequence[Place]) -> bool:
        """Whether the step has replaced a tensor or added to a list that it reads, as a recurrence does."""
        before = {
            (*seen.path, link): (seen.owner, link, old) for seen in self._seen for link, (old, _) in seen.parts.items()
        }
        slots = [before[place.path] for place in places if place.kind is Kind.STATE and place.path in before]
        return any(place.tail for place in places) or any(
            _parts(owner).get(link) is not old for owner, link, old in slots
        )

    def restore(self) -> None:
        """Undo the changes to all but the scope itself and the contents of tensors."""
        for _, owner, parts, items in self._seen[1:]:
            if isinstance(owner, list | deque):
                owner.clear()
                owner.extend(items)
                continue
            now = _parts(owner)
            for link in now.keys() - parts.keys():
                (delattr if link[0] else operator.delitem)(owner, link[1])
            for link, (old, _) in parts.items():
                if now.get(link, now) is not old:
                    put(owner, (link,), old)


def _changes_in(seen: _Seen, usage: Usage, position: int, stride: int) -> Iterator[Place]:
    path, owner, count = seen.path, seen.owner, len(seen.items)
    name = path[0][1] if path else ""
    if len(path) == 1 and name in usage.filled and type(owner) in (list, dict):
        tail = usage.filled[name][1] if abs(stride) == 1 else 0
        yield Place(path, Kind.FILLED, tail and stride, tail)
    elif (type(owner) is list or getattr(owner, "maxlen", 0) is None) and len(owner) > count:
        is_prepended = (
            owner[0] is not seen.items[0] if count else not usage.inserted.isdisjoint([key for _, key in path])
        )
        tail, first = usage.tail.get(name, 0), count - (len(owner) - count) * position
        # A step that indexes by its number, from 0, reads as far back as the list was long before the loop.
        tail = max(tail, first) if tail and name in usage.counted and first <= _LONGEST_TAIL else tail
        yield (
            Place(path, Kind.PREPENDED)
            if is_prepended
            else Place(path, Kind.APPENDED, tail and len(owner) - count, tail)
        )
    elif not isinstance(owner, deque) or len(owner) == count:
        parts = _parts(owner) if path else {link: getattr(owner, link[1]) for link in seen.parts}
        changed = [place for link, new in parts.items() if (place := _change((*path, link), seen.parts.get(link), new))]
        if changed and isinstance(owner, tuple):
            changed = [Place(path, Kind.STATE)]
        elif changed and isinstance(owner, list | deque):
            # The items of a queue may be the same tensor at first.
            changed += [Place((*path, link), Kind.STATE) for link, x in parts.items() if isinstance(x, Tensor)]
        yield from changed


def _change(path: Path, before: tuple[Any, int] | None, new: Any) -> Place | None:
    old, version = before or (None, -1)
    if type(new) is float and type(old) in (int, float):
        return Place(path, Kind.FLOAT) if new != old else None
    if type(old) is int and type(new) is int:
        return Place(path, Kind.COUNTER, new - old) if new != old else None
    return Place(path, Kind.STATE) if new is not old or _version(new) != version else None


def merged(old: Sequence[Place], new: Sequence[Place], usage: Usage) -> tuple[Place, ...]:
    """The old and the new places, since steps may differ in what they change. Where two overlap, the new one stays."""

    def overlap(a: Path, b: Path) -> bool:
        return a[: len(b)] == b[: len(a)]

    kept = [a for a in old if a.kind not in (Kind.RESULT, Kind.SAME) and not any(overlap(a.path, b.path) for b in new)]
    found = [*kept, *new]
    for name in usage.carried:
        own = [place.path for place in found if place.path[0] == (True, name)]
        if ((True, name),) not in own:
            found.append(Place(((True, name),), Kind.SAME if own else Kind.STATE))
    found.sort(key=lambda place: repr(place.path))
    return (*found, *[Place(((True, name),), Kind.RESULT) for name in usage.results])
