"""Guards that Dynamo leaves out, because models seldom change what they would watch. A proof needs them all."""

import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from opforge.arrays.torch import internals


def add_missing_guards(output: Any) -> None:
    """For all that has been read so far in the trace of the graph `output`."""
    guards, builder = output.guards, internals.GuardBuilder
    guarded = {guard.originating_source for guard in guards}
    followed = set(output.tracing_context.traced_code)
    for source, variable in list(output.variable_tracker_cache.items()):
        if not variable.is_realized() or not _can_guard(source):
            continue
        value = vars(variable.realize()).get("value")
        if inspect.ismethoddescriptor(value) and source not in guarded:
            # Such as an activation that is `torch.Tensor.tanh`.
            guards.add(source.make_guard(builder.ID_MATCH))
        elif isinstance(variable.realize(), internals.UserDefinedObjectVariable):
            for method in _methods(internals.TypeSource(source), type(value), followed):
                guards.add(method.make_guard(builder.ID_MATCH))


def _can_guard(source: Any) -> bool:
    """An object that the trace has made itself has a source too."""
    return source.guard_source.name not in ("CONSTANT", "SYNTHETIC_LOCAL", "TEMP_LOCAL", "RANDOM_VALUE")


def _methods(source: Any, kind: type, followed: set[Any]) -> Iterator[Any]:
    """Where the class and its bases hold the methods that Dynamo has followed. Any of them may be replaced."""
    for position, base in enumerate(kind.__mro__):
        for name, method in vars(base).items():
            if type(method) is FunctionType and method.__code__ in followed and name.isidentifier():
                owner = internals.GetItemSource(internals.AttrSource(source, "__mro__"), position)
                yield internals.AttrSource(source, name)
                if getattr(kind, name) is not method:
                    yield internals.AttrSource(owner, name)
