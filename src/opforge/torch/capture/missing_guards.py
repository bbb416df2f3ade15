"""Guards that Dynamo leaves out, because models seldom change what they would watch. A proof needs them all."""

import inspect
import os
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import torch

import opforge
from opforge.arrays.torch import internals

_TABLES = ("__dict__", "_buffers", "_modules", "_parameters")
_OWN_FOLDERS = tuple([os.path.join(folder, "") for folder in (*torch.__path__, *opforge.__path__)])


def add_missing_guards(output: Any) -> None:
    """Add those guards for everything that the trace of the graph `output` has read so far."""
    install_guard, builder = internals.install_guard, internals.GuardBuilder
    guarded = {guard.originating_source for guard in output.guards}
    followed = set(output.tracing_context.traced_code)
    # Dynamo does not guard that a key or an attribute is absent, where the step catches the error.
    catches = any(code.co_exceptiontable for code in users_code(output))
    for source, variable in list(output.variable_tracker_cache.items()):
        if not variable.is_realized() or not _can_guard(source):
            continue
        value = vars(variable.realize()).get("value")
        if inspect.ismethoddescriptor(value) and source not in guarded:
            # Such as an activation that is `torch.Tensor.tanh`.
            install_guard(source.make_guard(builder.ID_MATCH))
        elif isinstance(variable.realize(), internals.UserDefinedObjectVariable):
            for method in _methods(internals.TypeSource(source), type(value), followed):
                install_guard(method.make_guard(builder.ID_MATCH))
            for table in [name for name in _TABLES if catches and type(getattr(value, name, None)) is dict]:
                install_guard(internals.AttrSource(source, table).make_guard(builder.SEQUENCE_LENGTH))
        elif catches and type(variable.realize()) is internals.DictVariable:
            install_guard(source.make_guard(builder.SEQUENCE_LENGTH))


def users_code(output: Any) -> list[CodeType]:
    """The code that Dynamo has followed, without PyTorch's and ours."""
    return [code for code in output.tracing_context.traced_code if not code.co_filename.startswith(_OWN_FOLDERS)]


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
