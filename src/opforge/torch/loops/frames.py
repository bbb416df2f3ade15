"""What one call of a rewritten function has not computed or built yet. `laziness` writes the calls of these methods."""

import operator
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opforge.arrays.torch import internals
from opforge.torch.loops import lists
from opforge.torch.loops.deferred import Copies, Deferred, deferred_call, pointwise
from opforge.torch.loops.iterables import Counted, Slices, Steps, has_slices, real, steps_of_call

# A shorter list of tensors is more likely one of heads, scales or layers than of steps.
_SHORTEST_LIST = 8


class Frame:
    """The frame owns each container that the function makes, until other code sees it.

    Only a list that the frame owns may hold a `Run`.
    """

    def __init__(self, reached: Any) -> None:
        self._reached, self._copies = reached, Copies()
        self._owned: dict[int, Any] = {}
        self._pending: set[int] = set()

    def __getitem__(self, key: Any) -> Any:
        """Rewritten code says `frame[1:]` where it needs a slice as a value."""
        return key

    def own(self, container: Any) -> Any:
        if self._pending:
            self._forget_unused()
        self._owned[id(container)] = container
        return container

    def _forget_unused(self) -> None:
        """Drop containers that only the frame refers to, or each layer's outputs would stay until the function ends."""
        self._owned[0] = []
        counts = {key: sys.getrefcount(self._owned[key]) for key in self._owned}
        self._owned = {key: container for key, container in self._owned.items() if counts[key] > counts[0]}
        self._pending.intersection_update(self._owned)

    def add(self, entries: list[Any], run: lists.Run, at_start: bool) -> None:
        entries.insert(0 if at_start else len(entries), run)
        self._pending.add(id(entries))
        if id(entries) not in self._owned:
            self.each(entries)

    def real(self, value: Any) -> Any:
        """The value of the plain function, for code that is not rewritten."""
        value = real(value)
        if self._owned.pop(id(value), None) is not None:
            for part in self.each(value).values() if type(value) is dict else self.each(value):
                if id(part) in self._owned:
                    self.real(part)
        return value

    def each(self, value: Any) -> Any:
        """The container with its own runs expanded."""
        if id(value) in self._pending:
            self._pending.remove(id(value))
            lists.expand(value)
        return value

    def expand_all(self, value: Any, but: set[int]) -> None:
        if id(value) in self._owned and id(value) not in but and self._pending - but:
            for part in value.values() if type(value) is dict else self.each(value):
                self.expand_all(part, but)

    def item(self, container: Any, key: Any) -> Any:
        is_cut = type(key) is slice
        if isinstance(container, Steps):
            return (
                container.copied().cut(key)
                if is_cut
                else container[key]
                if isinstance(container, Slices)
                else container.real()[key]
            )
        if id(container) in self._pending:
            if isinstance(key, int | torch.SymInt):
                return lists.item(container, key)
            if is_cut and (found := lists.cut(container, key)) is not None:
                self.own(found)
                self._pending.update([id(found)] if lists.Run in map(type, found) else ())
                return found
        found = self.each(container)[key]
        return self.own(found) if is_cut and id(container) in self._owned else found

    def length(self, items: Any) -> Any:
        return lists.length(items) if id(items) in self._pending else len(items)

    def changed(self, container: Any, name: str, /, *arguments: Any, **keywords: Any) -> Any:
        if type(container) is list and name == "reverse" and id(container) in self._pending and not arguments:
            return lists.reverse(container)
        is_safe = type(container) is list and (name == "reverse" or (arguments and arguments[0] == 0))
        return self._call(getattr(container if is_safe else self.real(container), name), arguments, keywords)

    def joined(self, function: Any, is_last_use: bool, items: Any, /, *others: Any, **keywords: Any) -> Any:
        if id(items) in self._pending:
            with internals.unguarded(lists.length(items)):
                result = lists.joined(function, items, is_last_use, *others, **keywords)
            if result is not None:
                return result
        elif function in (len, torch.cat, torch.stack):
            return self._reached(function)(items, *others, **keywords)
        return self._call(function, (items, *others), keywords)

    def as_steps(self, items: Any) -> Steps | None:
        if isinstance(items, Steps):
            return items
        if has_slices(items):
            return Slices.of(items)
        if type(items) is range:
            return Counted(items.start, items.step, len(items))
        if type(items) not in (list, tuple):
            return None
        is_long = id(items) in self._pending or (len(items) >= _SHORTEST_LIST and type(items[0]) is Tensor)
        return Listed(self, items) if is_long else None

    def iterable(self, items: Any) -> Any:
        """What a `for` statement runs over in place of `items`."""
        steps = self.as_steps(items)
        return steps if steps is not None else items if type(items) is dict else self.real(items)

    def steps(self, owner: Any, name: str | None, /, *arguments: Any, **keywords: Any) -> Any:
        function, given = self._callee(owner, name, arguments)
        found = steps_of_call(function, given, keywords, self.as_steps)
        return self._call(function, given, keywords) if found is None else found

    def defer(self, owner: Any, name: str | None, /, *arguments: Any, **keywords: Any) -> Any:
        function, given = self._callee(owner, name, arguments)
        found = deferred_call(function, given, keywords, self._copies)
        return self._call(function, given, keywords) if found is None else found

    def operate(self, name: str, *operands: Any) -> Any:
        found = pointwise(getattr(operator, name), operands, {}, self._copies)
        return getattr(operator, name)(*map(self.real, operands)) if found is None else found

    def viewed(self, value: Any, key: Any) -> Any:
        items = key if type(key) is tuple else (key,)
        only_widens = all(x is None or x is ... or (type(x) is slice and x == slice(None)) for x in items)
        if isinstance(value, Deferred) and only_widens and value.settled() is value:
            return value.viewed(operator.itemgetter(key))
        return value[key]

    def _callee(self, owner: Any, name: str | None, arguments: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
        if name is None:
            return owner, arguments
        if has_slices(owner) and hasattr(Tensor, name):
            return getattr(Tensor, name), (owner, *arguments)
        return getattr(self.real(owner), name), arguments

    def _call(self, function: Any, arguments: Any, keywords: Any) -> Any:
        return self._reached(function)(*map(self.real, arguments), **keywords)


class Listed(Steps):
    """A list of tensors, or its entries at `places`. It may hold runs, and the loop's body may change it."""

    def __init__(self, frame: Frame, items: Any, places: Counted | None = None) -> None:
        self.frame, self.items, self.places = frame, items, places

    @property
    def count(self) -> Any:
        return self.frame.length(self.items) if self.places is None else self.places.count

    def at(self, position: Any) -> Any:
        return self.frame.item(self.items, self._places().at(position))

    def real(self) -> Any:
        items = self.frame.real(self.items)
        return items if self.places is None else [items[place] for place in self.places.real()]

    def __iter__(self) -> Iterator[Any]:
        items = self.frame.real(self.items)
        return iter(items) if self.places is None else map(items.__getitem__, self.places.real())

    def cut(self, key: slice) -> "Listed":
        return Listed(self.frame, self.items, self._places().cut(key))

    def copied(self) -> "Listed":
        return Listed(self.frame, self.frame.item(self.items, slice(None)), self.places)

    def traced(self) -> Slices | None:
        with internals.unguarded(self.count):
            whole = lists.stacked(self.items)
        return None if whole is None else Slices(whole, 0, self._places(), is_copy=True)

    def _places(self) -> Counted:
        return Counted(0, 1, self.count) if self.places is None else self.places
