"""What a step would change besides tensors, as Dynamo sees it.

Dynamo changes no real object while it traces. It keeps changes in a table, and asks before each one whether the object
belongs to the scope being traced, which is how `torch.cond` and `scan` refuse effects. Here a step is such a scope, and
the answer is noted.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from opforge.arrays.torch import internals
from opforge.transforms.refusals import AS_A_FUNCTION, AS_A_STATE, Unfusable, users_place

# The steps from an object to its parts in one of Dynamo's sources, such as `L['cell']._modules['norm'].log`.
_PART = re.compile(r"\.([^\W\d]\w*)|\['([^\W\d]\w*)'\]")
_OF_EVERY_MODULE = ("_buffers", "_modules", "_parameters", "cell_contents")
FOREIGN_DRAW = Unfusable("it draws random numbers that torch.manual_seed does not govern", "draw them with torch.rand")


class Store(NamedTuple):
    """An assignment of a tensor or a constant to an attribute. Repeating it may change nothing."""

    owner: Any
    name: str
    value: Any
    reason: Unfusable


class Effects:
    def __init__(self) -> None:
        self.stores: list[Store] = []
        self.others: list[Unfusable] = []
        # The objects that the effects in `others` change as a whole, such as lists and dicts.
        self.containers: list[Any] = []
        # Whether Dynamo has replaced its table of changes, as it does around a function that it keeps whole.
        self.lost_track = False
        # True while a loop's states are put in their places. Whatever changes then is a place, which the step may
        # change too.
        self.is_placing = False
        self._attributes: set[tuple[int, str]] = set()
        self._holders: dict[int, tuple[Any, list[Any]]] = {}

    def is_place(self, item: Any, name: str | None = None) -> bool:
        if self.is_placing and name is None:
            self._holders[id(item)] = item, []
        elif self.is_placing and name is not None:
            self._attributes.add((id(item), name))
        return id(item) in self._holders if name is None else (id(item), name) in self._attributes

    def end_placing(self) -> None:
        self.is_placing = False
        self._holders = {key: (item, _contents(item)) for key, (item, _) in self._holders.items()}

    def check_places(self) -> None:
        """Once the states have been put back, their containers must be as they were."""
        for item, before in self._holders.values():
            if len(now := _contents(item)) != len(before) or not all(map(_is_same, now, before)):
                self.others.append(_change_of(item))

    def __bool__(self) -> bool:
        return bool(self.stores or self.others)

    def kept(self) -> list[Any] | None:
        """The tensors that have been put into attributes and dicts. None if anything else has happened."""
        dicts = [item for item in self.containers if isinstance(item, internals.DictVariable)]
        if self.lost_track or len(dicts) < len(self.others):
            return None
        values = [value for item in dicts for value in item.items.values() if value.is_realized()]
        values += [store.value for store in self.stores]
        if not all(value.is_tensor() or value.is_python_constant() for value in values):
            return None
        return [value for value in values if value.is_tensor()]


@contextlib.contextmanager
def watching(output: Any) -> Iterator[Effects]:
    """The effects of what Dynamo traces into its graph `output` during this block."""
    effects, table, draws = Effects(), output.side_effects, len(output.random_calls)
    store_attr, register_hook, storing = table.store_attr, table.register_hook, list[str]()

    def is_outer(item: Any) -> bool:
        is_context = "AutogradFunctionContext" in type(item).__name__
        return not (is_context or internals.is_side_effect_safe(item.mutation_type))

    def on_change(item: Any) -> bool:
        if is_outer(item) and not storing and not effects.is_place(item):
            effects.others.append(_change_of(item))
            effects.containers.append(item)
        return False

    def on_store(item: Any, name: str, value: Any, *others: Any, **keywords: Any) -> None:
        if (is_outer(item) or item.is_tensor()) and not effects.is_place(item, name):
            reason = _change_of(item, name)
            if item.is_tensor() or not output.is_root_tracer() or not (value.is_tensor() or _is_constant(value)):
                effects.others.append(reason)
            else:
                effects.stores.append(Store(item, name, value, reason))
        storing.append(name)
        store_attr(item, name, value, *others, **keywords)
        storing.pop()

    def on_hook(*arguments: Any, **keywords: Any) -> None:
        effects.others.append(Unfusable("it registers a hook on a tensor", AS_A_FUNCTION, _current_place()))
        register_hook(*arguments, **keywords)

    before = dict(vars(table))
    hooks = {"check_allowed_side_effect": on_change, "store_attr": on_store, "register_hook": on_hook}
    vars(table).update(hooks)
    try:
        with internals.enter_new_scope():
            yield effects
    finally:
        for name in hooks:
            del vars(table)[name]
        vars(table).update({name: before[name] for name in hooks.keys() & before.keys()})
        if len(output.random_calls) > draws:
            effects.others.insert(0, FOREIGN_DRAW)
        effects.lost_track = output.side_effects is not table


def _contents(container: Any) -> list[Any]:
    items = getattr(container, "items", ())
    return [x for key, value in items.items() for x in (key.vt, value)] if isinstance(items, dict) else list(items)


def _is_same(a: Any, b: Any) -> bool:
    if a is b or (a := a.realize()) is (b := b.realize()):
        return True
    return _is_constant(a) and _is_constant(b) and repr(a.as_python_constant()) == repr(b.as_python_constant())


def _is_constant(value: Any) -> bool:
    return bool(value.is_python_constant()) and type(value.as_python_constant()) in (bool, int, float, str, type(None))


def _change_of(item: Any, attribute: str = "") -> Unfusable:
    source = "" if item.source is None else item.source.name
    parts = [name for pair in _PART.findall(source) for name in pair if name and not name.startswith("__")]
    names = [name for name in (*parts[1:], attribute) if name and name not in _OF_EVERY_MODULE]
    if internals.HOOKS_SUFFIX in source:
        what = "a Python object, in a forward hook"
    elif source.startswith("G["):
        what = f"the global {(*parts, attribute)[-1] or parts[-1]!r}"
    elif names and "__closure__" not in source:
        what = f"its attribute {'.'.join(names)!r}"
    else:
        what = "one of its buffers" if "_buffers" in parts else "a Python object outside it"
    return Unfusable(f"each step changes {what}", AS_A_STATE, _current_place())


def _current_place() -> str:
    return users_place([(frame.filename, frame.lineno) for frame in internals.TracingContext.extract_stack()])
