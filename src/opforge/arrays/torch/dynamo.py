"""opforge's calls inside `torch.compile`.

Its front end, Dynamo, traces Python, and cannot trace ours. So importing this module gives it a stand-in for each
public function, which puts a single call into the graph. That call later runs on fake tensors, like any eager code.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from opforge import ops
from opforge.arrays.torch import attributes, internals
from opforge.core.operator import Operator
from opforge.core.program import Program
from opforge.steps import recurrent

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

# A graph can hold a function's name, but not the function. An alias has the entry of its original.
_FUNCTIONS = {function.__name__: function for function in (recurrent, *[getattr(ops, name) for name in ops.__all__])}
# These trace a step of the caller's, or give a size and not a tensor.
_GRAPH_BREAKS = ("recurrent", "scan", "to_dim", "while_loop")


class _Marks(dict[str, Any]):
    """A function's attributes, hidden from `functools.wraps`. Dynamo would pass over a wrapper that had copied them."""

    def __iter__(self) -> Any:
        return iter(())

    keys = __iter__


def _register() -> None:
    # Not the public `substitute_in_graph`: after it, compiled code can neither `vmap` a function nor compare it.
    stand_ins: dict[Any, Any] = {function: _stand_in(name) for name, function in _FUNCTIONS.items()}
    stand_ins |= {Operator.__call__: _call_operator, Program.__call__: _call_program}
    for function, stand_in in stand_ins.items():
        function.__dict__ = _Marks(dict.items(vars(function)), **internals.marks_of_stand_in(function, stand_in))
        never_compile(function)


def never_compile(function: Callable[..., Any]) -> None:
    """Keep Dynamo from compiling `function` and all that it calls, as it would try to after a graph break."""
    never = internals.FrameStrategy(internals.FrameAction.SKIP, internals.FrameAction.SKIP)
    internals.set_frame_strategy(function.__code__, never)


def _stand_in(name: str) -> Callable[..., Any]:
    def stand_in(*arguments: Any, **keywords: Any) -> Any:
        if name in _GRAPH_BREAKS or not (torch.compiler.is_dynamo_compiling() and _is_for_torch(arguments, keywords)):
            return _uncompiled(name, arguments, keywords)
        return _cond(*arguments, **keywords) if name == "cond" else _recorded_function(name, arguments, keywords)

    # Dynamo limits recompilation per code object, so each function gets its own.
    stand_in.__code__ = stand_in.__code__.replace(co_name=name)
    return stand_in


def _call_operator(op: Operator, /, *inputs: Any, **attrs: Any) -> Any:
    if not _is_for_torch(inputs, {}):
        return _uncompiled(op, inputs, attrs)
    # Taking the id makes Dynamo guard on which operator this is.
    return _recorded_operator(_key_of(id(op)), inputs, attrs)


def _call_program(program: Program, /, *arrays: Any) -> Any:
    return _uncompiled(program, arrays, {})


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
        return _uncompiled(name, arguments, keywords)
    arguments, keywords = _with_plain_numbers(arguments, keywords)
    return _FUNCTIONS[name](*arguments, **keywords)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _recorded_operator(key: str, inputs: Arguments, attrs: Keywords) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return _uncompiled(attributes.operator_named(key), inputs, attrs)
    inputs, attrs = _with_plain_numbers(inputs, attrs)
    return attributes.operator_named(key)(*inputs, **attrs)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _key_of(identity: int) -> str:
    return attributes.key_of(traced_object(identity))


def traced_object(identity: int) -> Any:
    """The object with this `id`, which the frame being traced keeps alive.

    PyTorch 2.11 passes neither a module nor a frozen dataclass to a constant function, but it does pass their `id`.
    """
    return ctypes.cast(identity, ctypes.py_object).value


_WHY_UNCOMPILED = "opforge runs on NumPy arrays, reads sizes from tensors and traces a step outside the graph"


@torch.compiler.disable(reason=_WHY_UNCOMPILED)  # type: ignore[untyped-decorator, no-untyped-call]
def _uncompiled(callee: str | Callable[..., Any], arguments: Arguments, keywords: Keywords) -> Any:
    return (_FUNCTIONS[callee] if isinstance(callee, str) else callee)(*arguments, **keywords)


_register()
