"""Finding the outcome for a step among those whose guards hold, and deciding when to trace it again."""

import contextvars
import functools
import importlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import CodeType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from opforge.arrays.torch import internals
from opforge.core import first_use
from opforge.torch.capture.outcomes import SIZES_SOURCE, Captured, Refusal, Signature
from opforge.transforms.refusals import Unfusable

if TYPE_CHECKING:
    from opforge.torch.capture.guards import Guarded

T = TypeVar("T")

# Loaded on first use, because it imports Dynamo, which takes a second or more.
_TRACING = "opforge.torch.capture.own_trace"
# The most outcomes that one site keeps, and the most signatures that one owner keeps.
_KEPT = 16
_SIGNATURES = 32
# Once a target has had this many traces with one signature, further ones may take this share of the time.
_FREE_TRACES, _SHARE_OF_TIME = 16, 0.05
# The site of a `for` statement gets this many times as many outcomes and free traces. It serves all models of a class,
# and has guards on its inputs too.
_FOR_STATEMENTS = 3
_KEEPS_CHANGING = Unfusable(
    "a Python value that it depends on keeps changing, and each change needs a new trace",
    "keep that value in a tensor",
)


class _Site:
    """What is known of one target with one signature. `changing` is for `own_trace.capture`."""

    def __init__(self, room: int) -> None:
        self.room = room
        self.kept: tuple[Guarded, ...] = ()
        self.changing: dict[str, Any] = {}
        self.traces, self.rests_until = 0, 0.0
        self.failure: Refusal | None = None

    def note(self, changes: Mapping[str, Any]) -> None:
        for name, change in changes.items():
            known = self.changing.get(name)
            self.changing[name] = change | known if isinstance(change, set) and isinstance(known, set) else change

    def put_first(self, guarded: "Guarded") -> None:
        self.kept = (guarded, *[other for other in self.kept if other is not guarded])[: _KEPT * self.room]


# By the `id` of a module, a class or a code object, until it is collected.
_sites: dict[int, dict[Signature, _Site]] = {}


def _site_of(owner: Any, signature: Signature) -> _Site:
    sites = _sites.get(id(owner))
    if sites is None:
        sites = _sites[id(owner)] = {}
        weakref.finalize(owner, _sites.pop, id(owner), None)
    site = sites.get(signature)
    if site is None:
        if len(sites) >= _SIGNATURES:
            sites.clear()
        site = sites[signature] = _Site(_FOR_STATEMENTS if signature.purpose.is_written else 1)
    return site


def kind_of(target: Any) -> CodeType | type:
    """What outlives a step that is made anew for each call: the code of a function, or the class of an object."""
    while type(target) is not FunctionType:
        if type(target) not in (MethodType, functools.partial):
            return type(target)
        target = target.__func__ if type(target) is MethodType else target.func
    return target.__code__


def owner_of(target: Any) -> Any:
    """What the outcomes and the warnings for a target are kept under."""
    return target if isinstance(target, torch.nn.Module) else kind_of(target)


def callees_of(target: Any) -> tuple[int, ...]:
    """What tells closures of one code object apart: their globals, and the kinds of the callables that they hold."""
    if type(target) is not FunctionType:
        return ()
    try:
        held = [cell.cell_contents for cell in target.__closure__ or ()]
    except ValueError:
        # One of its variables has not been assigned yet.
        held = []
    return id(target.__globals__), *[id(kind_of(item)) for item in held if callable(item)]


def signatures_of(owner: Any) -> list[Signature]:
    """The signatures that a target, or any target of a class, has been called with, the latest first."""
    return list(_sites.get(id(owner), ()))[::-1]


def known(target: Any, signature: Signature, sizes: Sequence[int]) -> tuple["Guarded", Captured | Refusal] | None:
    """The outcome of an earlier trace, of this target or of another of its kind, if its guards hold."""
    site = _site_of(owner := owner_of(target), signature)
    for position, guarded in enumerate(site.kept):
        if (outcome := guarded.outcome_for(target, sizes)) is not None:
            if position:
                site.put_first(guarded)
            return guarded, outcome
    for guarded in _site_of(type(target), signature).kept if owner is target else ():
        if (outcome := guarded.outcome_for(target, sizes)) is not None:
            site.put_first(guarded)
            return guarded, outcome
    return None


def traced(target: Any, signature: Signature, sizes: Sequence[int]) -> tuple["Guarded | None", Captured | Refusal]:
    """The outcome of a new trace, which is kept."""
    site, shared = _site_of(owner_of(target), signature), _site_of(kind_of(target), signature)
    names = {"target": target, "sizes": sizes}
    if site.failure is not None:
        return None, site.failure
    if site.traces >= _FREE_TRACES * site.room and time.monotonic() < site.rests_until:
        return None, Refusal(_KEEPS_CHANGING)
    if site.kept:
        site.note(site.kept[0].changes(names))
    elif shared.kept:
        # An int that differs between two objects is more likely a size than a schedule.
        shared.note({name: old for name, old in shared.kept[0].changes(names).items() if type(old) is float})
        site.note(shared.changing)
    try:
        guarded = trace(target, signature, sizes, site)
    except Exception as error:
        site.failure = _without_dynamo(error)
        return None, site.failure
    if site.traces == 1 and isinstance(guarded.outcome, Refusal) and guarded.outcome.mixes_rows is None:
        # Dynamo stopped, perhaps at something that only a first step does, such as filling a `cached_property`.
        return None, guarded.outcome._replace(settles=True)
    site.put_first(guarded)
    # A refusal is not shared: it may rest on few guards, and then says nothing of another object.
    if type(guarded.outcome) is not Refusal:
        shared.put_first(guarded)
    # The guards fail at once if another thread has changed the target meanwhile.
    return guarded, guarded.outcome_for(target, sizes) or Refusal(None)


def once(target: Any, signature: Signature, sizes: Sequence[Any]) -> Captured | Refusal:
    """The outcome of a trace that is not kept. The caller's tracer gets what it assumes of symbolic sizes."""
    names = {"target": target, "sizes": sizes}
    try:
        guarded = trace(target, signature, sizes)
    except Exception as error:
        return _without_dynamo(error)
    for sources, condition in guarded.conditions:
        values = {symbol: guarded.value(source, names) for symbol, source in sources.items()}
        if all(value is not ... for value in values.values()):
            bool(eval(condition, internals.sympy_globals, values))
    return guarded.unchecked(names)


def _without_dynamo(error: Exception) -> Refusal:
    """The refusal after a capture has failed, as it may on a new PyTorch. The plain loop is still right."""
    cause = f"its capture fails on PyTorch {torch.__version__} ({type(error).__name__}: {error})"
    return Refusal(Unfusable(cause, "upgrade opforge, or use an earlier PyTorch"))


def trace(target: Any, signature: Signature, sizes: Sequence[Any], site: _Site | None = None) -> "Guarded":
    """Have Dynamo trace the step, in a thread of its own. Without a site, the outcome gets no guards."""
    internals.set_up_absent_cuda()
    if _TRACING not in sys.modules or _importing.locked():
        with _importing:
            _in_clean_thread(importlib.import_module, _TRACING)
    capture, start = sys.modules[_TRACING].capture, time.monotonic()
    symbolic = {f"{SIZES_SOURCE}[{place}]": None for place, size in enumerate(sizes) if not isinstance(size, int)}
    changing, examples = site.changing if site else symbolic, tuple(map(internals.hint_of, sizes))
    # The modes of `torch.export` are not kept per thread.
    with internals.compile_lock, internals.without_dispatch_modes():
        guarded: Guarded = _in_clean_thread(capture, target, signature, examples, changing, bool(site))
    if site is not None:
        site.traces, site.rests_until = site.traces + 1, start + (time.monotonic() - start) / _SHARE_OF_TIME
    return guarded


def _in_clean_thread(work: Callable[..., T], *arguments: Any) -> T:
    """A new thread has none of PyTorch's modes, leaves none behind, and gets no signal in the middle of the work."""
    # A new thread would otherwise use the first card, and take memory there.
    card = torch.cuda.current_device() if torch.cuda.is_initialized() else -1  # type: ignore[no-untyped-call]

    def run() -> T:
        with torch.cuda.device(card):
            return first_use.with_room(work, *arguments)

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(contextvars.copy_context().run, run).result()


_importing = threading.Lock()
_held_for_fork: list[Any] = []


def _wait_for_traces() -> None:
    """Before a fork. The child would inherit these locks while they are held by a thread that it does not have."""
    _importing.acquire()
    locks = [internals.compile_lock] if _TRACING in sys.modules else []
    for lock in locks:
        lock.acquire()
    _held_for_fork[:] = [*locks, _importing]


def _allow_traces() -> None:
    for lock in _held_for_fork[:]:
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait_for_traces, after_in_parent=_allow_traces, after_in_child=_allow_traces)
