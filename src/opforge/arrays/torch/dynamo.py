"""opforge's calls inside `torch.compile`. Dynamo traces this module's plain functions, and records the marked ones."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from opforge import ops
from opforge.arrays.torch import internals, library
from opforge.core.operator import Operator

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


def call_function(name: str, arguments: Arguments, keywords: Keywords) -> Any:
    if name == "cond" and _is_for_torch(arguments, keywords):
        return _cond(*arguments, **keywords)
    if name in ("scan", "to_dim", "while_loop") or not _is_for_torch(arguments, keywords):
        return uncompiled(name, arguments, keywords)
    return _recorded_function(name, arguments, keywords)


def call_operator(op: Operator, inputs: Arguments, attrs: Keywords) -> Any:
    if not _is_for_torch(inputs, {}):
        return uncompiled(op, inputs, attrs)
    # Taking the id makes Dynamo guard on which operator this is.
    return _recorded_operator(_key_of(id(op)), inputs, attrs)


def _is_for_torch(arguments: Arguments, keywords: Keywords) -> bool:
    """Whether the result is a tensor. Dynamo would pass NumPy arrays as tensors, and so change the kind of a result."""
    if arguments and isinstance(arguments[0], np.ndarray):
        return False
    return _holds_tensor(arguments) or _holds_tensor(list(keywords.values()))


def _holds_tensor(item: Any) -> bool:
    if isinstance(item, (tuple, list)):
        return any([_holds_tensor(part) for part in item])  # noqa: C419
    return isinstance(item, torch.Tensor)


def _cond(predicate: torch.Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    def flat(result: Any) -> tuple[torch.Tensor, ...]:
        # A branch of `torch.cond` may not return a view of what it captured.
        return (
            tuple([y for part in result for y in flat(part)])
            if isinstance(result, (tuple, list))
            else (result.clone(),)
        )

    return torch.cond(predicate, lambda: flat(if_true()), lambda: flat(if_false()))


def _with_plain_numbers(arguments: Arguments, keywords: Keywords) -> tuple[Arguments, Keywords]:
    """Only sizes stay symbolic. Dynamo guards on the values of the other numbers."""
    both: tuple[Arguments, Keywords] = internals.tree_map_only(torch.SymFloat, float, (arguments, keywords))
    return both


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _recorded_function(name: str, arguments: Arguments, keywords: Keywords) -> Any:
    if torch.compiler.is_dynamo_compiling():
        # Dynamo could not record the call, broke the graph there, and now tries to compile this frame.
        return uncompiled(name, arguments, keywords)
    arguments, keywords = _with_plain_numbers(arguments, keywords)
    return getattr(ops, name)(*arguments, **keywords)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _recorded_operator(key: str, inputs: Arguments, attrs: Keywords) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return uncompiled(library.operator_named(key), inputs, attrs)
    inputs, attrs = _with_plain_numbers(inputs, attrs)
    return library.operator_named(key)(*inputs, **attrs)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _key_of(identity: int) -> str:
    # PyTorch 2.11 cannot pass a frozen dataclass to this function. The frame being traced keeps the operator alive.
    return library.key_of(ctypes.cast(identity, ctypes.py_object).value)


_WHY_UNCOMPILED = "opforge runs on NumPy arrays, reads sizes from tensors and traces a step outside the graph"


@torch.compiler.disable(reason=_WHY_UNCOMPILED)  # type: ignore[untyped-decorator, no-untyped-call]
def uncompiled(callee: str | Callable[..., Any], arguments: Arguments, keywords: Keywords) -> Any:
    return (getattr(ops, callee) if isinstance(callee, str) else callee)(*arguments, **keywords)
