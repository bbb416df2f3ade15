"""A loop's step as a function of flat tensors: they are put in their places, the body runs, and the places are read.

Dynamo follows all of this. The comparison with a real step runs it too, and then puts the loop's own values back.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opforge.torch.capture import trees
from opforge.torch.capture.outcomes import READS_ITS_LIST
from opforge.torch.loops.places import COLLECTING, Kind, Place, put, value_at

TENSOR, NUMBER, CONSTANT, OTHER = "tensor", "number", "constant", "other"
# It stands for a variable that has no value.
UNSET = NotImplemented
CHECKS = Place(((True, "_opforge_checks"),), Kind.APPENDED)
_READS = READS_ITS_LIST.cause, READS_ITS_LIST.remedy
_CONSTANTS = (bool, str, type(None), torch.dtype, torch.device)


class Layout(NamedTuple):
    """The `places` of a loop, and in `trees` the layout of each one's value.

    `numbers` are the leaves that are not tensors. One step of the fused loop covers `period` steps of the plain loop.
    """

    places: tuple[Place, ...]
    trees: tuple[Any, ...]
    numbers: tuple[Any, ...]
    period: int


class Taken(NamedTuple):
    """What a step has left in a place.

    `layout` and `state` describe the place's value. `items` and `added` are the layouts and the leaves of the items
    that the step has added. `kept` is True if the value is the very container that the step was given. For a new
    container, it says the same of each part.
    """

    layout: Any
    state: list[Any]
    items: Any
    added: list[Any]
    kept: Any


def flatten(value: Any, leaves: list[Any]) -> Any:
    """As `trees.flatten`, for values that may also hold constants, and objects that only have attributes."""
    if isinstance(value, Tensor) or (isinstance(value, (int, float)) and not isinstance(value, bool)):
        leaves.append(value)
        return TENSOR if isinstance(value, Tensor) else NUMBER
    if value is UNSET or isinstance(value, _CONSTANTS):
        return CONSTANT, value
    kind = type(value)
    if kind in (list, tuple, torch.Size) or (isinstance(value, tuple) and hasattr(kind, "_fields")):
        return kind, None, tuple([flatten(item, leaves) for item in value])
    if kind is not dict and not _is_record(value):
        return OTHER
    entries = value if kind is dict else vars(value)
    return kind, tuple(entries), tuple([flatten(item, leaves) for item in entries.values()])


def _is_record(value: Any) -> bool:
    return (
        hasattr(value, "__dict__")
        and (
            isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(value) or type(value).__bases__ == (object,)
        )
        and not callable(value)
    )


def has_others(layout: Any) -> bool:
    return layout == OTHER or (isinstance(layout, tuple) and len(layout) == 3 and any(map(has_others, layout[2])))


def _parts(value: Any, keys: Any) -> list[Any]:
    return (
        list(value)
        if keys is None
        else [value[key] if isinstance(value, dict) else getattr(value, key) for key in keys]
    )


def _kept(new: Any, old: Any, layout: Any) -> Any:
    if isinstance(layout, str) or len(layout) == 2:
        return None
    if not isinstance(new, tuple) and new is old:
        return True
    return tuple([_kept(*own) for own in zip(_parts(new, layout[1]), _parts(old, layout[1]), layout[2], strict=True)])


def built(layout: Any, leaves: Iterator[Any], old: Any = None, kept: Any = None) -> Any:
    """The inverse of `flatten`. The parts that are `kept` are taken from `old`."""
    if isinstance(layout, str):
        return next(leaves)
    if len(layout) == 2:
        return layout[1]
    kind, keys, parts = layout
    if kept is None or kept is True:
        items = [built(part, leaves) for part in parts]
    else:
        items = [built(part, leaves, *own) for part, *own in zip(parts, _parts(old, keys), kept, strict=True)]
    if kept is True:
        return old
    if keys is None or kind is dict:
        return trees.container(kind, keys, items)
    if kind is SimpleNamespace:
        return kind(**dict(zip(keys, items, strict=True)))
    record = object.__new__(kind)
    for key, item in zip(keys, items, strict=True):
        object.__setattr__(record, key, item)
    return record


def leaf_kinds(layout: Any) -> list[str]:
    if isinstance(layout, str):
        return [layout] if layout in (TENSOR, NUMBER) else []
    return [kind for part in (layout[2] if len(layout) == 3 else ()) for kind in leaf_kinds(part)]


def refuse(cause: str, remedy: str) -> Any:
    """End the trace, in a way that the step's own `except` cannot catch.

    An empty cause means that the loop ends here.
    """
    from opforge.torch.capture import written

    written.refuse(cause, remedy)


def assumed(scope: Any, owner: Any, name: str, *arguments: Any) -> Any:
    """In place of `owner.any(*arguments)` or `all`: assume False for `any` and True for `all`.

    The flags that must all be true for that to hold go to the place `CHECKS`.
    """
    flags = arguments[0] if owner is torch and arguments else None if arguments else owner
    if scope._opforge_checks is None or not isinstance(flags, Tensor):
        return getattr(owner, name)(*arguments)
    scope._opforge_checks.append(flags.bool() if name == "all" else flags.logical_not())
    return name == "all"


class Collector:
    """Stands for a list that the step adds to. It knows the list's `tail`, and its `length` only if there is a tail."""

    def __init__(self, place: Place, tail: Sequence[Any], length: Any) -> None:
        self._place, self.tail, self._length, self.has_counted = place, tail, length, False
        self.added: list[Any] = []
        self.keys: list[Any] = []

    def append(self, item: Any) -> None:
        self._add(item, Kind.APPENDED)

    def insert(self, position: int, item: Any) -> None:
        self._add(item, Kind.PREPENDED if position == 0 else None)

    def appendleft(self, item: Any) -> None:
        self.insert(0, item)

    def __setitem__(self, key: Any, item: Any) -> None:
        is_next = isinstance(key, int) and (not self.tail or key == self._next())
        self._add(item, Kind.FILLED if is_next else None)
        self.keys.append(key)

    def extend(self, items: Any) -> None:
        for item in items:
            self.append(item)

    def __iadd__(self, items: Any) -> "Collector":
        self.extend(items)
        return self

    def __getitem__(self, position: Any) -> Any:
        known = [*self.tail, *self.added]
        if self._place.kind is Kind.PREPENDED or not isinstance(position, int):
            return self.__iter__()
        if self._place.kind is Kind.FILLED:
            is_last = self.keys and position == self.keys[-1]
            position = -1 if is_last else (position - self._next()) * self._place.growth
        elif position >= 0:
            position = position - self._next()
        return known[position] if -len(known) <= position < 0 else self.__iter__()

    def __bool__(self) -> bool:
        return bool(self.tail or self.added or self.__iter__())

    def __len__(self) -> Any:
        return self._next() if self._place.kind is Kind.APPENDED else self.__iter__()

    def _next(self) -> Any:
        """The index of the next item to be added."""
        if self._length is None:
            return self.__iter__()
        self.has_counted = True
        return self._length() + len(self.added) * (self._place.growth if self._place.kind is Kind.FILLED else 1)

    def __iter__(self) -> Any:
        return refuse(*_READS)

    def _add(self, item: Any, kind: Kind | None) -> None:
        if kind is not self._place.kind:
            refuse("it adds to a list at different places", "only append to it")
        self.added.append(item)


class Flat:
    """A loop's step on flat tensors. `scope` has the loop's variables, and the `_opforge` attributes of `attempts`."""

    def __init__(self, scope: Any, layout: Layout) -> None:
        self.scope, self.layout = scope, layout

    def values(self, tensors: Sequence[Tensor]) -> tuple[list[Any], list[list[Any]]]:
        """The value for each place, and its leaves."""
        scope, given = self.scope, {TENSOR: iter(tensors), NUMBER: iter(self.layout.numbers)}
        leaves = [[next(given[kind]) for kind in leaf_kinds(tree)] for tree in self.layout.trees]
        values = [built(tree, iter(own)) for tree, own in zip(self.layout.trees, leaves, strict=True)]
        for position, place in enumerate(self.layout.places):
            if place.kind is Kind.COUNTER:
                values[position] = self._moved(position)
            elif place.kind is Kind.FLOAT:
                values[position], leaves[position] = scope._opforge_bases[position], [scope._opforge_bases[position]]
            elif place.kind is Kind.SAME:
                values[position] = value_at(scope, place.path)
        return values, leaves

    def _moved(self, position: int) -> Any:
        return self.scope._opforge_bases[position] + self.layout.places[position].growth * self.scope._opforge_position

    def float_sources(self) -> list[str]:
        """Dynamo's names for the floats that are to be symbols."""
        return [f"L['target']._opforge_bases[{at}]" for at, place in enumerate(self.layout.places) if place.is_float]

    def owner_sources(self) -> list[str]:
        """Python expressions for the objects that the steps change. Keys and names are quoted."""
        found = []
        for place in self.layout.places:
            text = "L['target']"
            for is_attribute, key in (path := place.path if place.kind in COLLECTING else place.path[:-1]):
                text = f"getattr({text}, {key!r})" if is_attribute else f"{text}[{key!r}]"
            found += [text] if path and place is not CHECKS else []
        return list(dict.fromkeys(found))

    def can_build(self, layout: Any, items: Any) -> bool:
        return not any(map(has_others, (layout, *items)))

    def originals(self) -> list[Any]:
        return [value_at(self.scope, place.path) for place in self.layout.places if place.kind in COLLECTING]

    def place(self, values: Sequence[Any]) -> list[Any]:
        placed = [
            Collector(place, values[at], functools.partial(self._moved, at) if place.tail else None)
            if place.kind in COLLECTING
            else values[at]
            for at, place in enumerate(self.layout.places)
        ]
        self.restore(placed)
        return placed

    def restore(self, placed: Sequence[Any]) -> None:
        for place, value in zip(self.layout.places, placed, strict=True):
            put(self.scope, place.path, value)

    def run(self) -> None:
        scope = self.scope
        for offset in range(self.layout.period):
            if not scope._opforge_step(scope, scope._opforge_items.at(scope._opforge_position + offset)):
                refuse("", "")

    def taken(self, placed: Sequence[Any]) -> list[Taken]:
        found = []
        for place, old, tree in zip(self.layout.places, placed, self.layout.trees, strict=True):
            state: list[Any] = []
            added: list[Any] = []
            items: Any = ()
            own, kept, new = tree, None, value_at(self.scope, place.path)
            if place.kind is Kind.COUNTER:
                own = tree if isinstance(new, int) and new == old + place.growth * self.layout.period else OTHER
            elif place.kind in (*COLLECTING, Kind.SAME) and new is not old:
                own = OTHER
            elif place.kind in COLLECTING:
                own = flatten([*old.tail, *old.added][len(old.added) :], state)
                own = OTHER if old.has_counted and len(old.added) != abs(place.growth) * self.layout.period else own
                items = tuple(
                    [
                        flatten(item, added)
                        for item in (zip(old.keys, old.added, strict=True) if old.keys else old.added)
                    ]
                )
            elif place.kind is not Kind.SAME:
                own = flatten(new, state)
                kept = _kept(new, old, own) if own == tree else None
            found.append(Taken(own, state, items, added, kept))
        return found
