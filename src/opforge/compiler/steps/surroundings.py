"""Finding out whether a step function has an effect, from all that it can reach.

A step in `opforge.ops` is traced on every call, so it needs no guards. But one trace stands for all steps only if a
step leaves the world as it found it. A `Survey` lists the part of the world that the step's code can name: what it
closes over, its globals, their attributes and contents, and the same for each function found on the way. If a step
changes nothing on that list, and uses nothing whose state is hidden, then the next step meets all that this one met.
The numerical libraries are trusted to have no effect of their own but on their generators.
"""

import builtins
import contextlib
import dis
import functools
import inspect
import math
import pickle
import sys
import traceback
import types
import weakref
from collections import deque
from collections.abc import Iterator
from enum import Enum
from typing import Any

import numpy as np

from opforge.core.dispatch import apply
from opforge.core.kinds import as_host_array, kind_of
from opforge.core.tracer import Tracer
from opforge.transforms.refusals import AS_A_STATE, DRAW_BEFORE, MOVE_OUT, Unfusable, is_of_library, users_place

MAX_OBJECTS = 5000
# The data of arrays up to this size is always read.
_SMALL = 16
_VALUES = (bool, bytes, complex, float, int, range, slice, str, type(None), type(...), np.dtype, np.generic)
# Their functions have no effect, but on their arguments and on the global generators, which are surveyed.
_TRUSTED = frozenset(
    """
    abc array_api_compat bisect builtins cmath collections contextlib copy cupy dataclasses einops enum equinox flax
    fractions functools itertools jax jaxlib math ml_dtypes numbers numpy operator opforge re scipy statistics torch
    types typing _bisect _collections _functools _operator
    """.split()  # noqa: SIM905
)
# The rest of Python's own library reaches the whole process. It is not surveyed, and to call it is an effect.
_HIDDEN = sys.stdlib_module_names - _TRUSTED
_HIDDEN_BUILTINS = ("breakpoint", "eval", "exec", "globals", "input", "open", "print", "__import__")
# With one of these, code can read an attribute that it does not name.
_REFLECTION = frozenset({"__dict__", "asdict", "attrgetter", "getattr", "methodcaller", "setattr", "vars"})
_FILLING = ("append", "appendleft", "extend", "setdefault", "update")
_STATISTICS = ("amax", "amin", "batch_norm", "max", "mean", "median", "min", "std", "sum", "var")
_IMPORT = dis.opmap["IMPORT_NAME"]
_WEIGHTS = "its weights"
_GENERATORS = ("BitGenerator", "Generator", "Random", "RandomState")
_ROUTINES = (
    *(types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType),
    *(functools.partial, functools._lru_cache_wrapper, property, staticmethod, classmethod),
)
_WRAPPED = ("__func__", "__self__", "__wrapped__", "args", "fget", "fset", "func", "keywords")
# Where a module of PyTorch's keeps attributes.
_TABLES = ("_buffers", "_modules")


class Survey:
    """`outline` is equal for two steps that must take the same way through their code.

    `doubt` says why the list may be incomplete. Only a survey that `reads_data` sees every write to a large array.
    """

    def __init__(self, step: Any, weights: Any, *, reads_data: bool) -> None:
        self.reads_data, self._outline = reads_data, list[Any]()
        # Whether the outline has the data of every array that the step closes over.
        self.is_outline_whole = True
        # What each object or attribute holds, and the name that led to it.
        self._contents: dict[Any, tuple[Any, str]] = {}
        # They are kept, so that no `id` is used twice.
        self._objects: dict[int, Any] = {}
        self._contained, self._hidden = set[int](), dict[int, str]()
        self._arrays, self._codes = list[tuple[Any, str]](), list[types.CodeType]()
        self._names, self._packages = set[str](), set[str]()
        self.doubt: Unfusable | None = None
        # Each object that has attributes, with those that have been taken.
        self._owners: list[tuple[Any, set[str]]] = []
        self._pending = deque([("step", step), (_WEIGHTS, weights)])
        self._walk()
        self.outline = tuple(self._outline)

    def change_in(self, later: "Survey") -> Unfusable | None:
        # Two lists that were cut short may end at different objects.
        for key in (
            [*self._contents, *later._contents] if self.doubt is None else self._contents.keys() & later._contents
        ):
            before, after = self._contents.get(key), later._contents.get(key)
            if before is None or after is None or before[0] != after[0]:
                name = (before or after or (None, ""))[1]
                draws = Unfusable("it draws random numbers", DRAW_BEFORE)
                return Unfusable(f"each step changes {name!r}", AS_A_STATE) if name else draws
        return None

    @contextlib.contextmanager
    def watching(self, found: list[Unfusable]) -> Iterator[None]:
        """Add to `found` what this block does with objects whose state is hidden, such as files and clocks."""
        # By value, as `_with_inner` keeps them: a function that is defined again has equal code.
        surveyed = {inner for code in self._codes for inner in _with_inner(code)}

        def on_event(frame: types.FrameType, event: str, function: Any) -> None:
            caller, code = frame.f_back if event == "call" else frame, frame.f_code
            used = {"call": [frame], "c_call": [function, getattr(function, "__self__", None)]}.get(event, [])
            names = [self._hidden[id(item)] for item in used if id(item) in self._hidden]
            if event == "call" and code not in surveyed and not code.co_filename.startswith("<"):
                # It is of Python's own library and the step calls it, or is the user's and the survey has missed it.
                is_hidden = _package_of_frame(frame) in _HIDDEN and caller is not None and caller.f_code in surveyed
                is_missed = "-packages" not in code.co_filename and not is_of_library(code.co_filename)
                if (is_hidden or is_missed) and not _is_beside_the_step(frame, surveyed):
                    names.append(code.co_qualname)
            for name in names:
                place = users_place([(caller.f_code.co_filename, caller.f_lineno)] if caller else [])
                found.append(Unfusable(f"it uses {name}, whose effects cannot be seen", MOVE_OUT, place))
                sys.setprofile(None)

        if (self.reads_data or self._hidden) and sys.getprofile() is None:
            sys.setprofile(on_event)
            try:
                yield
            finally:
                sys.setprofile(None)
        else:
            for name in self._hidden.values():
                self.doubt = Unfusable(f"it may use {name}, which cannot be watched under a profiler", MOVE_OUT)
            yield

    @property
    def switches(self) -> tuple[Any, ...]:
        """The part of the outline that stays while a step counts or logs: its code and its bools."""
        return *self._codes, *[part for part in self._outline if type(part) is tuple and part[0] is bool]

    @property
    def has_callbacks(self) -> bool:
        """Whether it may use JAX's own effects, which belong inside JAX's own loop."""
        return "jax" in self._packages and not self._names.isdisjoint(("debug", "io_callback"))

    def reads_rows(self, rows: Any) -> bool:
        """A guess whether the step reads an array with an entry for each row. It does not read its own logs."""
        candidates = [(array, name) for array, name in self._arrays if rows in tuple(array.shape or ())[:-1]]
        codes = [inner for code in self._codes for inner in _with_inner(code)] if candidates else []
        steps = [step for code in codes for step in dis.get_instructions(code)]
        loaded = {step.argval for step in steps if step.opname.startswith("LOAD_") and isinstance(step.argval, str)}
        fills = not loaded.isdisjoint(_FILLING) or any(step.opname == "STORE_SUBSCR" for step in steps)
        if not loaded.isdisjoint(_STATISTICS):
            # With too few rows it fails, which is better than a statistic that has seen padding.
            return False
        return any(name in loaded and not (fills and id(array) in self._contained) for array, name in candidates)

    def _walk(self) -> None:
        while self._pending:
            while self._pending and len(self._objects) < MAX_OBJECTS:
                self._visit(*self._pending.popleft())
            if self._pending:
                self.doubt = Unfusable(f"it can reach over {MAX_OBJECTS} Python objects", "keep data in arrays")
                return
            # Code that was found late may name attributes of objects that were found early.
            for owner, taken in self._owners:
                self._take_attributes(owner, taken)
        # Other threads may draw too, so a generator that the step does not name is watched only on a first use.
        if "torch" in self._packages or (self.reads_data and "torch" in sys.modules):
            self._contents["torch"] = _torch_generators(), ""
        is_named = "numpy.random" in self._packages or ("numpy" in self._packages and "random" in self._names)
        if is_named or (self.reads_data and "numpy.random" in sys.modules):
            self._contents["numpy"] = pickle.dumps(np.random.get_state(legacy=False)), ""

    def _hold(self, owner: Any, name: str, item: Any) -> None:
        self._contents[id(owner), name] = _identity(item), name
        self._outline.append(name)
        self._pending.append((name, item))

    def _visit(self, name: str, item: Any) -> None:
        kind = type(item)
        if isinstance(item, _VALUES) and not isinstance(item, Enum):
            self._outline.append((kind, repr(item)))
            return
        if id(item) in self._objects:
            return
        self._objects[id(item)], package = item, _package_of(item)
        self._packages |= {package, _module_of(item)}
        self._outline.append(kind)
        if kind is types.FunctionType and package not in _TRUSTED and package not in _HIDDEN:
            self._visit_function(item)
        elif isinstance(item, np.ndarray | Tracer) or (hasattr(kind, "dtype") and _is_array(item)):
            self._visit_array(name, item)
        elif isinstance(item, _ROUTINES):
            self._visit_routine(name, item, package)
        elif isinstance(item, type | types.ModuleType):
            self._outline.append(id(item))
            self._visit_namespace(name, item, package)
        else:
            self._visit_object(name, item, package)

    def _visit_function(self, function: types.FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        self._outline.append(code)
        self._codes.append(code)
        self._names.update(names := dict.fromkeys([name for inner in _with_inner(code) for name in inner.co_names]))
        held = {name: scope[name] for name in names if name in scope}
        if any(_IMPORT in inner.co_code[::2] for inner in _with_inner(code)):
            held |= {name: sys.modules[name] for name in names if name in sys.modules and name not in scope}
        held |= {name: getattr(builtins, name) for name in _HIDDEN_BUILTINS if name in names and name not in scope}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                held[name] = cell.cell_contents
        held |= {"a default": function.__defaults__, "a keyword's default": function.__kwdefaults__, **vars(function)}
        for name, item in held.items():
            self._hold(function, name, item)

    def _visit_array(self, name: str, array: Any) -> None:
        self._arrays.append((array, name))
        self._outline.append((str(array.shape), array.dtype))
        data = version = None
        is_concrete = not isinstance(array, Tracer) and all(type(size) is int for size in array.shape)
        size = math.prod(array.shape) if is_concrete else math.inf
        if is_concrete and (self.reads_data or size <= _SMALL):
            # The data may be traced, on a device, or of a kind that NumPy does not have.
            with contextlib.suppress(Exception):
                data = as_host_array(array).tobytes()
        # The step may branch on an array that it closes over. Its weights are traced, so it cannot branch on them.
        is_flag = size == 1 or (size <= _SMALL and "float" not in str(array.dtype))
        if name != _WEIGHTS and is_flag and data is not None and not getattr(array, "requires_grad", False):
            self._outline.append(data)
        elif name != _WEIGHTS:
            self.is_outline_whole = False
        if count_writes := getattr(kind_of(array), "count_writes", None):
            version = count_writes(array)
        self._contents[id(array)] = (data, version), name

    def _visit_routine(self, name: str, routine: Any, package: str) -> None:
        """One that is written in C, is a library's, or wraps another."""
        self._outline.append(getattr(routine, "__qualname__", None))
        is_builtin = isinstance(getattr(routine, "__self__", None), types.ModuleType)
        if package in _HIDDEN or (is_builtin and (package not in _TRUSTED or routine.__name__ in _HIDDEN_BUILTINS)):
            self._hidden[id(routine)] = name
        if not is_builtin:
            self._pending += [(name, getattr(routine, part, None)) for part in _WRAPPED]
            # A library's decorator may wrap a function of the user's.
            cells = routine.__closure__ or () if type(routine) is types.FunctionType else ()
            self._pending += [(name, cell.cell_contents) for cell in cells if _holds_users_function(cell)]

    def _visit_namespace(self, name: str, item: Any, package: str) -> None:
        if package in _HIDDEN and isinstance(item, type):
            self._hidden[id(item)] = name
        elif package not in _TRUSTED:
            self._owners.append((item, set()))
            self._pending += [(name, base) for base in getattr(item, "__bases__", ())]

    def _visit_object(self, name: str, item: Any, package: str) -> None:
        kind = type(item)
        if isinstance(item, dict | list | tuple | set | frozenset | deque) and package not in _HIDDEN:
            parts = [*item, *item.values()] if isinstance(item, dict) else list(item)
            self._outline.append(len(parts))
            self._contents[id(item)] = list(map(_identity, parts)), name
            if name in _TABLES and isinstance(item, dict):
                self._pending += item.items()
            else:
                self._pending += [(name, part) for part in parts]
                self._contained.update(map(id, parts))
        elif kind.__name__ in _GENERATORS and not isinstance(item, types.GeneratorType):
            self._contents[id(item)] = item.get_state().tolist() if package == "torch" else pickle.dumps(item), ""
            return
        elif package in ("jax", "jaxlib") or isinstance(item, weakref.ref):
            # JAX's own objects change as it traces. They matter only for the user's functions in them.
            inner = item() if isinstance(item, weakref.ref) else inspect.getattr_static(item, "__wrapped__", None)
            self._pending.append((name, inner))
            return
        elif package in _HIDDEN or not _has_attributes(item):
            self._visit_opaque(name, item, package)
            return
        if _has_attributes(item) and not isinstance(item, np.ufunc):
            self._owners.append((item, set()))
            self._pending.append((name, kind))

    def _visit_opaque(self, name: str, item: Any, package: str) -> None:
        """An object that is written in C, or is of Python's own library."""
        if (state := _state_of(item, package)) is not None:
            self._contents[id(item)] = state, name
        if package not in _TRUSTED or isinstance(item, types.GeneratorType):
            self._hidden[id(getattr(item, "gi_frame", item))] = name
            if callable(item):
                self.doubt = Unfusable(f"it may call {name}, whose effects cannot be seen", MOVE_OUT)

    def _take_attributes(self, owner: Any, taken: set[str]) -> None:
        attributes, is_module = dict(getattr(owner, "__dict__", ())), isinstance(owner, types.ModuleType)
        kind = owner if isinstance(owner, type) else type(owner)
        slots, is_managed = _facts_of(kind)
        if kind is not owner:
            attributes |= {name: getattr(owner, name) for name in slots if hasattr(owner, name)}
        takes_all = not is_module and (is_managed or not _REFLECTION.isdisjoint(self._names))
        for name, item in attributes.items():
            is_special = name.startswith("__")
            is_read = type(item) is types.FunctionType and not is_module if is_special else takes_all
            if name not in taken and (is_read or name in self._names):
                taken.add(name)
                self._hold(owner, name, item)


@functools.lru_cache(maxsize=256)
def _facts_of(kind: type) -> tuple[list[str], bool]:
    """Its slots, and whether a library's base class reads its attributes and calls its methods, under any names."""
    slots = [name for base in kind.__mro__ for name, part in vars(base).items() if inspect.ismemberdescriptor(part)]
    libraries = {_package_of(base) for base in kind.__mro__} & (_TRUSTED - sys.stdlib_module_names)
    return [name for name in slots if not name.startswith("__")], bool(libraries)


@functools.lru_cache(maxsize=1024)
def _with_inner(code: types.CodeType) -> tuple[types.CodeType, ...]:
    return code, *[inner for part in code.co_consts if isinstance(part, types.CodeType) for inner in _with_inner(part)]


def _module_of(item: Any) -> str:
    """A function belongs where its code is, whatever `functools.wraps` says."""
    if isinstance(item, types.FunctionType):
        name = item.__globals__.get("__name__")
    elif isinstance(item, types.ModuleType):
        name = item.__name__
    else:
        name = getattr(item if isinstance(item, type | types.BuiltinFunctionType) else type(item), "__module__", None)
    return name if isinstance(name, str) else type(item).__module__


def _package_of(item: Any) -> str:
    return _module_of(item).partition(".")[0]


def _package_of_frame(frame: types.FrameType | None) -> str:
    return str(frame.f_globals.get("__name__") if frame else "").partition(".")[0]


def _is_beside_the_step(frame: types.FrameType, surveyed: set[types.CodeType]) -> bool:
    """Whether it is part of an operator, which has no effects whoever wrote it, or cleans up after a freed object."""
    for caller, _ in traceback.walk_stack(frame):
        if (code := caller.f_code) in surveyed:
            break
        if code is apply.__code__ or code.co_name == "__del__":
            return True
        # The callback of a weak reference is given that reference, which is dead.
        arguments: Any = map(caller.f_locals.get, code.co_varnames[: code.co_argcount])
        if any(issubclass(type(item), weakref.ref) and item() is None for item in arguments):
            return True
    return False


def _holds_users_function(cell: types.CellType) -> bool:
    with contextlib.suppress(ValueError):
        return isinstance(cell.cell_contents, types.FunctionType) and _package_of(cell.cell_contents) not in _TRUSTED
    return False


def _is_array(item: Any) -> bool:
    """A Flax variable does not count, since a step can replace the array that it holds."""
    return kind_of(item) is not None and _package_of(item) != "flax"


def _has_attributes(item: Any) -> bool:
    return bool(type(item).__dictoffset__) or hasattr(type(item), "__slots__")


def _identity(item: Any) -> Any:
    return (type(item), repr(item)) if isinstance(item, _VALUES) else id(item)


def _state_of(item: Any, package: str) -> Any:
    """None where it is hidden."""
    if type(item).__name__ == "count":
        return repr(item)
    if hasattr(type(item), "__length_hint__"):
        return item.__length_hint__()
    if hasattr(type(item), "__next__"):
        # An iterator that can be neither read nor watched must count as used.
        return None if isinstance(item, types.GeneratorType) or hasattr(item, "write") else object()
    if isinstance(item, bytearray | memoryview) or package == "array":
        return bytes(item)
    return list(map(_identity, vars(item).values())) if type(item).__dictoffset__ else None


def _torch_generators() -> list[bytes]:
    torch = sys.modules["torch"]
    cards = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    with torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch(), torch._C.DisableTorchFunction():
        return [generator.get_state().numpy().tobytes() for generator in (torch.default_generator, *cards)]
