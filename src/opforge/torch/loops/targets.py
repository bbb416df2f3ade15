"""`fuse` and `explain`."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.nn import Module

from opforge.arrays.torch import internals
from opforge.core import first_use
from opforge.core.errors import DTypeError

Target = TypeVar("Target", bound=Callable[..., Any])

_originals: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def fuse(target: Target) -> Target:
    """Runs the loops over time in `target`, and in all that it calls, fused. Their results and gradients stay the same.

    A function or a method gives a new function. A module is changed in place and returned; `revert` undoes that. A loop
    is fused only for those steps that are proved to be alike. Any other runs as written, with a warning that names the
    cause. Loops that are not over time, such as those over layers, run as written with no warning.

    >>> @fuse
    ... def smooth(xs):
    ...     level, levels = 0.0, []
    ...     for x in xs:
    ...         level = 0.5 * level + x
    ...         levels.append(level)
    ...     return torch.stack(levels)
    >>> smooth(torch.ones(4))
    tensor([1.0000, 1.5000, 1.7500, 1.8750])
    """
    if isinstance(target, staticmethod | classmethod):
        return type(target)(fuse(target.__func__))
    if isinstance(target, type) or not callable(target):
        kind = f"the class {target.__name__}" if isinstance(target, type) else type(target).__name__
        raise DTypeError(f"fuse: needs a function, a method or a torch.nn.Module, got {kind}")
    if isinstance(target, Module):
        _fuse_module(target)
        return target
    return _fused_function(target)  # type: ignore[no-any-return]


def explain(target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """Calls `target` as `fuse` would, and gives a line for each loop that ran: its schedule, or why it is not fused."""
    if isinstance(target, type) or not callable(target):
        raise DTypeError(f"explain: needs a function, a method or a torch.nn.Module, got {type(target).__name__}")
    module = first_use.module("opforge.torch.loops.reports")
    found: list[Any] = []
    token = module.reports.set(found)
    try:
        _reached(target)(*args, **kwargs)
    finally:
        module.reports.reset(token)
    return str(module.text_of(found))


def _reached(target: Any) -> Any:
    """TorchScript's tracer records calls, and has no use for a loop."""
    return target if internals.jit_state() else first_use.module("opforge.torch.loops.calls").reached(target)


def _run(target: Any, arguments: Any, keywords: Any) -> Any:
    return _reached(target)(*arguments, **keywords)


def _fused_function(target: Any) -> Any:
    @functools.wraps(target, updated=())
    def fused(*arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            from opforge.torch.loops import compiling

            return compiling.call(_run, target, arguments, keywords)
        return _reached(target)(*arguments, **keywords)

    return fused


def _fuse_module(module: Module) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise DTypeError("fuse: needs the module itself, not its TorchScript")
    if (inner := internals.wrapped_by_compile(module)) is not None:
        return _fuse_module(inner)
    if type(module).forward is Module.forward and "forward" not in vars(module):
        # Such as a ModuleList.
        for child in module.children():
            _fuse_module(child)
    elif not any(kind in _originals for kind in type(module).__mro__):
        module.__class__ = _fused_class(type(module))
    if "forward" in vars(module) and module.forward not in _originals:
        own = module.forward
        module.forward = _fused_function(own)
        _originals[module.forward] = own


def _fused_class(original: Any) -> type:
    """A subclass under the same name. A copy or a pickle of its instance is fused too."""

    def __reduce_ex__(self: Module, protocol: Any) -> Any:
        make, arguments, *rest = original.__reduce_ex__(self, protocol)
        return _remade, (make, tuple([original if item is kind else item for item in arguments])), *rest

    members = {name: getattr(original, name) for name in ("__doc__", "__module__", "__qualname__")}
    members |= {"forward": _fused_function(original.forward), "__reduce_ex__": __reduce_ex__}
    kind = type(original)(original.__name__, (original,), members)
    _originals[kind] = original
    return kind  # type: ignore[no-any-return]


def _remade(make: Any, arguments: Any) -> Any:
    """Pickles name this function."""
    module = make(*arguments) if getattr(make, "__name__", "") != "__newobj__" else arguments[0].__new__(*arguments)
    module.__class__ = _fused_class(type(module))
    return module


def unfuse(module: Module) -> None:
    if vars(module).get("forward", unfuse) in _originals:
        module.forward = _originals[module.forward]
    module.__class__ = _without_fusing(type(module))


def _without_fusing(kind: type) -> type:
    """FSDP and parametrizations put classes of their own on top."""
    if kind in _originals:
        return _originals[kind]  # type: ignore[no-any-return]
    bases = tuple(map(_without_fusing, kind.__bases__))
    return kind if bases == kind.__bases__ else type(kind)(kind.__name__, bases, dict(vars(kind)))
