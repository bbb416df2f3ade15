"""Proving that a step function has no effect, from all that it can reach.

A step in `opforge.ops` is traced on every call, so it needs no guards. But one trace stands for all steps only if a
step leaves the world as it found it. A `Survey` lists the part of the world that the step's code can name: what it
closes over, its globals, their attributes and contents, and the same for each function found on the way. If a step
changes nothing on that list, and uses nothing whose state is hidden, then the next step meets all that this one met.
"""

import builtins
import contextlib
import functools
import pickle
import sys
import types
from collections import deque
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any

import numpy as np

from opforge.core.kinds import kind_of
from opforge.core.tracer import Tracer
from opforge.transforms.refusals import AS_A_STATE, DRAW_BEFORE, Unfusable, users_place

MAX_OBJECTS = 20_000
# Arrays up to this size may be flags, so their values count as the step's Python numbers do.
_SMALL = 16
_VALUES = (bool, bytes, complex, float, int, range, slice, str, type(None), type(...), np.dtype, np.generic)
# Their functions have no effect, but on their arguments and on the global generators, which are surveyed.
_TRUSTED = frozenset(
    """
    abc array_api_compat builtins cmath collections contextlib copy cupy dataclasses einops enum equinox flax functools
    itertools jax jaxlib math ml_dtypes numbers numpy operator opforge scipy torch typing _functools _operator
    """.split()  # noqa: SIM905
)
_UNTRUSTED_BUILTINS = ("breakpoint", "eval", "exec", "globals", "input", "open", "print", "__import__")
# With one of these, code can read an attribute that it does not name.
_REFLECTION = frozenset({"__dict__", "asdict", "attrgetter", "getattr", "methodcaller", "setattr", "vars"})
_WRAPPED = ("__func__", "__self__", "__wrapped__", "args", "fget", "fset", "func", "keywords")
_GENERATORS = ("BitGenerator", "Generator", "Random", "RandomState")


class Survey:
    """`outline` is equal for two steps that must take the same way through their code. `arrays` are those in reach."""

    def __init__(self, step: Any, weights: Sequence[Any], *, reads_data: bool) -> None:
        self.arrays: list[Any] = []
        self._outline: list[Any] = []
        # For each object: the name that led to it, and what it holds. Objects are kept, so that no `id` is reused.
        self._contents: dict[int, tuple[str, Any]] = {}
        self._objects: dict[int, Any] = {}
        self._hidden: dict[int, str] = {}
        self._obstacle: Unfusable | None = None
        self.reads_data, self._names, self._packages = reads_data, set[str](), set[str]()
        self._owners: list[tuple[Any, dict[str, Any]]] = []
        self._pending: deque[tuple[str, Any]] = deque([("step", step), *[("weights", weight) for weight in weights]])
        self._walk()
        self.outline = tuple(self._outline)

    def change_in(self, later: "Survey") -> Unfusable | None:
        for key, (name, content) in self._contents.items():
            if later._contents.get(key, ("", None))[1] != content:
                if name == "random" or type(self._objects[key]).__name__ in _GENERATORS:
                    return Unfusable("it draws random numbers", DRAW_BEFORE)
                return Unfusable(f"each step changes {name!r}", AS_A_STATE)
        return self._obstacle

    @contextlib.contextmanager
    def watching(self, found: list[Unfusable]) -> Iterator[None]:
        """Add to `found` what this block does with objects whose state is hidden, such as files and clocks."""

        def on_event(frame: types.FrameType, event: str, function: Any) -> None:
            used = (frame,) if event == "call" else (function, getattr(function, "__self__", None))
            for name in [self._hidden[id(item)] for item in used if id(item) in self._hidden]:
                place = users_place([(frame.f_code.co_filename, frame.f_lineno)])
                found.append(Unfusable(f"it uses {name}, whose effects cannot be seen", _MOVE_OUT, place))

        if self._hidden and sys.getprofile() is None:
            sys.setprofile(on_event)
            try:
                yield
            finally:
                sys.setprofile(None)
        else:
            found += [Unfusable(f"it may use {name}", _MOVE_OUT) for name in self._hidden.values()]
            yield

    def _walk(self) -> None:
        while self._pending:
            while self._pending and len(self._objects) < MAX_OBJECTS:
                self._visit(*self._pending.popleft())
            if self._pending:
                self._obstacle = Unfusable(f"it can reach over {MAX_OBJECTS} Python objects", "keep data in arrays")
                return
            # Code that was found late may name attributes of objects that were found early.
            for owner, taken in self._owners:
                self._take_attributes(owner, taken)
        if "torch" in self._packages or any(type(array).__module__.startswith("torch") for array in self.arrays):
            self._note("random", sys.modules["torch"], _torch_generators())
        if "numpy.random" in self._packages or ("numpy" in self._packages and "random" in self._names):
            self._note("random", np.random, pickle.dumps(np.random.get_state(legacy=False)))

    def _note(self, name: str, item: Any, content: Any) -> None:
        self._contents[id(item)], self._objects[id(item)] = (name, content), item

    def _visit(self, name: str, item: Any) -> None:
        kind = type(item)
        if isinstance(item, _VALUES) and not isinstance(item, Enum):
            self._outline.append((kind, repr(item)))
            return
        if id(item) in self._objects:
            return
        self._objects[id(item)] = item
        self._outline.append(kind)
        if kind is types.FunctionType and _package_of(item) not in _TRUSTED:
            self._visit_function(item)
        elif isinstance(item, np.ndarray | Tracer) or (hasattr(kind, "dtype") and _is_array(item)):
            self._visit_array(name, item)
        elif isinstance(item, type | types.ModuleType):
            self._outline.append(id(item))
            self._packages.add(item.__name__ if isinstance(item, types.ModuleType) else "")
            self._packages.add(package := _package_of(item))
            if package not in _TRUSTED:
                self._owners.append((item, {}))
                self._pending += [(name, base) for base in getattr(item, "__bases__", ())]
        else:
            self._visit_object(name, item)

    def _visit_function(self, function: types.FunctionType) -> None:
        names = _names_in(function.__code__)
        self._outline.append(function.__code__)
        self._names |= names
        held = {name: function.__globals__.get(name, vars(builtins).get(name)) for name in sorted(names)}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                held[name] = cell.cell_contents
        held |= {"a default": function.__defaults__, "a keyword's default": function.__kwdefaults__, **vars(function)}
        for name, item in held.items():
            self._hold(function, name, item)

    def _hold(self, owner: Any, name: str, item: Any) -> None:
        self._contents[hash((id(owner), name))], self._objects[hash((id(owner), name))] = (name, _identity(item)), item
        if item is not None:
            self._outline.append(name)
            self._pending.append((name, item))

    def _visit_array(self, name: str, array: Any) -> None:
        self.arrays.append(array)
        self._outline.append((str(array.shape), str(array.dtype)))
        if isinstance(array, np.ndarray):
            if array.size <= _SMALL:
                self._outline.append(array.tobytes())
            self._note(name, array, array.tobytes() if self.reads_data or array.size <= _SMALL else None)
        elif hasattr(array, "is_inference") and not array.is_inference():
            self._note(name, array, array._version)

    def _visit_object(self, name: str, item: Any) -> None:
        kind = type(item)
        if isinstance(item, dict | list | tuple | set | frozenset | deque):
            parts = [*item, *item.values()] if isinstance(item, dict) else list(item)
            self._outline.append(len(parts))
            self._note(name, item, list(map(_identity, parts)))
            self._pending += [(name, part) for part in parts]
        elif isinstance(item, _ROUTINES):
            self._visit_routine(name, item)
            return
        elif kind.__name__ in _GENERATORS or hasattr(kind, "__next__") or not _has_attributes(item):
            self._visit_opaque(name, item)
        if _has_attributes(item) and not isinstance(item, np.ufunc):
            self._owners.append((item, {}))
            self._pending.append((name, kind))

    def _visit_routine(self, name: str, routine: Any) -> None:
        """One that is written in C, is a library's, or wraps another."""
        package = _package_of(routine)
        self._packages |= {package, getattr(routine, "__module__", None) or ""}
        self._outline.append(getattr(routine, "__qualname__", None))
        if not isinstance(getattr(routine, "__self__", None), types.ModuleType):
            self._pending += [(name, getattr(routine, part, None)) for part in _WRAPPED]
            # A library's decorator may wrap a function of the user's.
            cells = routine.__closure__ or () if type(routine) is types.FunctionType else ()
            self._pending += [(name, cell.cell_contents) for cell in cells if _is_users(cell)]
        elif package not in _TRUSTED or (package == "builtins" and routine.__name__ in _UNTRUSTED_BUILTINS):
            self._hidden[id(routine)] = routine.__name__

    def _visit_opaque(self, name: str, item: Any) -> None:
        if (state := _state_of(item)) is not None:
            self._note(name, item, state)
        elif _package_of(item) not in _TRUSTED or hasattr(item, "__next__"):
            self._hidden[id(getattr(item, "gi_frame", item))] = name
            if callable(item):
                self._obstacle = Unfusable(f"it may call {name}, whose effects cannot be seen", _MOVE_OUT)

    def _take_attributes(self, owner: Any, taken: dict[str, Any]) -> None:
        attributes = dict(getattr(owner, "__dict__", ()))
        if not isinstance(owner, type | types.ModuleType):
            slots = [name for base in type(owner).__mro__ for name, part in vars(base).items() if type(part) is _SLOT]
            attributes |= {name: getattr(owner, name, None) for name in slots if not name.startswith("__")}
        # A library's class reads the attributes of its objects, and calls their methods, under names of its own.
        kind = owner if isinstance(owner, type) else type(owner)
        is_managed = any(_package_of(base) in _TRUSTED and _package_of(base) not in _PLAIN for base in kind.__mro__)
        takes_all = not isinstance(owner, types.ModuleType) and (is_managed or not _REFLECTION.isdisjoint(self._names))
        for name in [*attributes, *sorted(self._names - attributes.keys())]:
            is_special = name.startswith("__") and isinstance(attributes.get(name), types.FunctionType)
            if name not in taken and (name in self._names or is_special or (takes_all and not name.startswith("__"))):
                taken[name] = None
                self._hold(owner, name, attributes.get(name))
        if takes_all:
            self._note("an attribute", owner, list(attributes))


_MOVE_OUT = "move that out of the step"
_PLAIN = ("abc", "builtins", "typing")
_SLOT = types.MemberDescriptorType
_ROUTINES = (
    types.FunctionType,
    types.MethodType,
    types.BuiltinFunctionType,
    types.MethodWrapperType,
    functools.partial,
    functools._lru_cache_wrapper,
    property,
    staticmethod,
    classmethod,
)


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> frozenset[str]:
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return frozenset(code.co_names).union(*inner)


def _package_of(item: Any) -> str:
    """A function belongs where its code is, whatever `functools.wraps` says."""
    if isinstance(item, types.FunctionType):
        name = item.__globals__.get("__name__")
    else:
        name = item.__name__ if isinstance(item, types.ModuleType) else getattr(item, "__module__", None)
    return (name if isinstance(name, str) else type(item).__module__).partition(".")[0]


def _is_users(cell: types.CellType) -> bool:
    with contextlib.suppress(ValueError):
        return isinstance(cell.cell_contents, types.FunctionType) and _package_of(cell.cell_contents) not in _TRUSTED
    return False


def _is_array(item: Any) -> bool:
    """A variable of Flax's stands for an array, but can be given another."""
    return kind_of(item) is not None and _package_of(type(item)) != "flax"


def _has_attributes(item: Any) -> bool:
    return hasattr(item, "__dict__") or hasattr(item, "__slots__")


def _identity(item: Any) -> Any:
    return (type(item), repr(item)) if isinstance(item, _VALUES) else id(item)


def _state_of(item: Any) -> Any:
    """That of an object written in C, such as a generator of random numbers. None where it is hidden."""
    if type(item).__name__ == "count":
        return repr(item)
    if hasattr(item, "__length_hint__"):
        return item.__length_hint__()
    if hasattr(item, "get_state") and _package_of(item) == "torch":
        return item.get_state().tolist()
    if hasattr(item, "__next__"):
        # An iterator that wraps another, and cannot be watched, must count as used.
        return None if isinstance(item, types.GeneratorType) or hasattr(item, "write") else object()
    try:
        return pickle.dumps(item)
    except Exception:
        return None


def _torch_generators() -> list[bytes]:
    torch = sys.modules["torch"]
    cards = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    with torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch(), torch._C.DisableTorchFunction():
        return [generator.get_state().numpy().tobytes() for generator in (torch.default_generator, *cards)]
