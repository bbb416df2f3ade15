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

from opforge.torch import trees
from opforge.torch.capture.outcomes import READS_ITS_LIST
from opforge.torch.loops.places import COLLECTING, Kind, Place, put, value_at

TENSOR, NUMBER, CONSTANT, OTHER, KEPT = "tensor", "number", "constant", "other", "kept"
# It stands for a variable that has no value.
UNSET = NotImplemented
CHECKS = Place(((True, "_opforge_checks"),), Kind.APPENDED)
_READS = READS_ITS_LIST.cause, READS_ITS_LIST.remedy
_CONSTANTS = (bool, str, type(None), torch.dtype, torch.device)


class Layout(NamedTuple):
    """For each place, the layout of its value. `numbers` are the leaves that are no tensors. A step of the fused loop
    covers `period` of the loop's own.
    """

    places: tuple[Place, ...]
    trees: tuple[Any, ...]
    numbers: tuple[Any, ...]
    period: int


class Taken(NamedTuple):
    """What a step has left in a place: the layout of its value and the leaves, then those of the items it has added."""

    layout: Any
    state: list[Any]
    items: Any
    added: list[Any]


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


def built(layout: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(layout, str):
        return next(leaves)
    if len(layout) == 2:
        return layout[1]
    kind, keys, parts = layout
    items = [built(part, leaves) for part in parts]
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
    """End the trace. The step's own `except` cannot catch that. Without a cause, this is the loop's last step."""
    from opforge.torch.capture import written

    written.refuse(cause, remedy)


def assumed(scope: Any, owner: Any, name: str, *arguments: Any) -> Any:
    """`owner.any(*arguments)` or `all`, with the usual answer. The flags that make it true go to the place `CHECKS`."""
    flags = arguments[0] if owner is torch and arguments else None if arguments else owner
    if scope._opforge_checks is None or not isinstance(flags, Tensor):
        return getattr(owner, name)(*arguments)
    scope._opforge_checks.append(flags.bool() if name == "all" else flags.logical_not())
    return name == "all"


class Collector:
    """Stands for a list that the step adds to. It has only the `tail` of that list, and with a tail its `length`."""

    def __init__(self, place: Place, tail: Sequence[Any], length: Any) -> None:
        self._place, self.tail, self._length, self.has_counted = place, tail, length, False
        self.added: list[Any] = []

    def append(self, item: Any) -> None:
        self._add(item, Kind.APPENDED)

    def insert(self, position: int, item: Any) -> None:
        self._add(item, Kind.PREPENDED if position == 0 else None)

    def __setitem__(self, key: Any, item: Any) -> None:
        self._add((key, item), Kind.FILLED if isinstance(key, int) else None)

    def extend(self, items: Any) -> None:
        for item in items:
            self.append(item)

    def __iadd__(self, items: Any) -> "Collector":
        self.extend(items)
        return self

    def __getitem__(self, position: Any) -> Any:
        known = [*self.tail, *self.added]
        if self._place.kind is not Kind.APPENDED or not isinstance(position, int):
            return self.__iter__()
        position = position if position < 0 else position - self.__len__()
        return known[position] if -len(known) <= position < 0 else self.__iter__()

    def __bool__(self) -> bool:
        return bool(self.tail or self.added or self.__iter__())

    def __len__(self) -> Any:
        if self._length is None:
            return self.__iter__()
        self.has_counted = True
        return self._length() + len(self.added)

    def __iter__(self) -> Any:
        return refuse(*_READS)

    def _add(self, item: Any, kind: Kind | None) -> None:
        if kind is not self._place.kind:
            refuse("it adds to a list at different places", "only append to it")
        self.added.append(item)


class Flat:
    """The scope has the loop's variables. Its other attributes are set by `driving.Loop`."""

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

    def can_build(self, layout: Any, items: Any) -> bool:
        return not any(map(has_others, (layout, *(() if items == KEPT else items))))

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
            own, new = tree, value_at(self.scope, place.path)
            if place.kind is Kind.COUNTER:
                own = tree if isinstance(new, int) and new == old + place.growth * self.layout.period else OTHER
            elif place.kind in (*COLLECTING, Kind.SAME) and new is not old:
                own = OTHER
            elif place.kind in COLLECTING:
                own = flatten([*old.tail, *old.added][len(old.added) :], state)
                own = OTHER if old.has_counted and len(old.added) != place.growth * self.layout.period else own
                items = tuple([flatten(item, added) for item in old.added])
            elif place.kind is not Kind.SAME:
                own = flatten(new, state)
                items = KEPT if isinstance(new, (list, dict)) and new is old else ()
            found.append(Taken(own, state, items, added))
        return found
