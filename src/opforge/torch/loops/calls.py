"""Reaching the loops of whatever a rewritten function calls. No function, class or module is changed for that."""

import ast
import dis
import functools
import inspect
import threading
import weakref
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch.nn import Module
from torch.utils.checkpoint import checkpoint

from opforge.arrays.torch import internals
from opforge.torch.loops import driving
from opforge.torch.loops.deferred import Deferred
from opforge.torch.loops.flattening import UNSET, assumed
from opforge.torch.loops.frames import Frame
from opforge.torch.loops.iterables import Endless, Steps, real
from opforge.torch.loops.laziness import RUNTIME
from opforge.torch.loops.reports import Report, reports
from opforge.torch.loops.rewriting import SITES, Rewritten, rewritten
from opforge.torch.loops.sources import definition_of
from opforge.transforms.refusals import Unfusable, is_of_library, warn_once

# Of the functions of PyTorch and Python, those that call a function of the user's.
_PASSING_ON = (*internals.CALLERS_OF_FORWARD, "decorate_autocast", "forward", "inner")
# So does the wrapper that `no_grad` and its kin put around a function. PyTorch 2.16 renames it for each use.
_WRAPPER = torch.no_grad()(lambda: None).__code__
_SUSPENDING = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
# These see the variables of the function that calls them.
_PRYING = ("eval", "exec", "locals")
_NO_SOURCE = Unfusable("its source code is missing, or has changed since it was imported", "define it in a file")

# By the `id` of a code object, until it is collected. None for code that is called as it is.
_known: dict[int, Rewritten | Unfusable | None] = {}
_rewriting = threading.RLock()


def reached(callee: Any) -> Any:
    """What to call in place of `callee`, so that its loops are reached."""
    kind = type(callee)
    if kind is FunctionType:
        return _checkpoint if callee is checkpoint else _function(callee)
    if kind is MethodType:
        function, owner = callee.__func__, callee.__self__
        if function is Module.__call__:
            return _module(owner, callee)
        return callee if (found := reached(function)) is function else MethodType(found, owner)
    if kind is functools.partial:
        found = reached(callee.func)
        if found is _checkpoint or found is not callee.func:
            return functools.partial(found, *callee.args, **callee.keywords)
    elif callee is len:
        return _length if torch.compiler.is_exporting() else len
    elif type(call := getattr(kind, "__call__", None)) is FunctionType and not isinstance(callee, type):  # noqa: B004
        bound = callee.__call__ if "__call__" not in getattr(callee, "__dict__", ()) else MethodType(call, callee)
        return callee if (found := reached(bound)) is bound else found
    return callee


def _module(module: Module, call: Any) -> Any:
    forward = getattr(module.forward, "__func__", None)
    is_plain = type(forward) is FunctionType and not module._modules and is_of_library(forward.__code__.co_filename)
    if is_plain or internals.is_compiled_in_place(module):
        return call
    return MethodType(_function(internals.call_with_hooks()), module)


def _checkpoint(function: Any, *arguments: Any, **keywords: Any) -> Any:
    return checkpoint(reached(function), *arguments, **keywords)


def _length(x: Any) -> Any:
    """`len` would fix a size that an export leaves free."""
    return (
        x.count if isinstance(x, Steps) else x.shape[0] if isinstance(x, torch.Tensor | Deferred) and x.ndim else len(x)
    )


# All that rewritten code uses.
_runtime = ModuleType(RUNTIME)
vars(_runtime).update(
    Frame=functools.partial(Frame, reached),
    assumed=assumed,
    Endless=Endless,
    loop_over=driving.loop_over,
    UNSET=UNSET,
    reached=reached,
    real=real,
)
_RUNTIME_CELL = CellType(_runtime)


def _function(function: FunctionType) -> Callable[..., Any]:
    code = function.__code__
    found = _known[id(code)] if id(code) in _known else _rewrite(function)
    if found is None:
        return function
    if isinstance(found, Unfusable):
        return functools.partial(_without_source, found, function)
    if found.sites and found.sites[0].step.__globals__ is not function.__globals__:
        return function
    cells = {RUNTIME: _RUNTIME_CELL, SITES: CellType(found.sites)}
    cells.update(zip(code.co_freevars, function.__closure__ or (), strict=True))
    closure = tuple([cells[name] for name in found.code.co_freevars])
    result = FunctionType(found.code, function.__globals__, function.__name__, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def _rewrite(function: FunctionType) -> Rewritten | Unfusable | None:
    code = function.__code__
    with _rewriting:
        if id(code) not in _known:
            _known[id(code)] = _rewritten(function)
            weakref.finalize(code, _known.pop, id(code), None)
        return _known[id(code)]


def _rewritten(function: FunctionType) -> Rewritten | Unfusable | None:
    code, is_library = function.__code__, is_of_library(function.__code__.co_filename)
    is_wrapper = (code.co_filename, code.co_firstlineno) == (_WRAPPER.co_filename, _WRAPPER.co_firstlineno)
    passes_on = is_wrapper or code.co_name in _PASSING_ON
    if code.co_flags & _SUSPENDING or RUNTIME in code.co_freevars or (is_library and not passes_on):
        return None
    if (definition := definition_of(function)) is None:
        return _NO_SOURCE.at(f"{code.co_filename}:{line}") if (line := _first_loop(code)) and not is_library else None
    calls = [node for node in ast.walk(definition) if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)]
    if any(node.func.id in (_PRYING if node.args else (*_PRYING, "dir", "vars")) for node in calls):  # type: ignore[attr-defined]
        return None
    return rewritten(function, definition, _RUNTIME_CELL)


def _first_loop(code: CodeType) -> int | None:
    return next(
        (own.positions and own.positions.lineno for own in dis.get_instructions(code) if own.opname == "FOR_ITER"), None
    )


def _without_source(reason: Unfusable, function: FunctionType, /, *arguments: Any, **keywords: Any) -> Any:
    if any(isinstance(x, torch.Tensor) for x in (*arguments, *keywords.values())):
        if (found := reports.get()) is not None:
            found.append(Report(reason.place, reason))
        else:
            warn_once(reason, f"fuse: the loop at {reason.place}", reason)
    return function(*arguments, **keywords)
