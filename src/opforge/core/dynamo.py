"""Keeping Dynamo, the front end of `torch.compile`, out of opforge's Python, without importing PyTorch.

Dynamo records a public function as a single call. The function later runs on fake tensors, like any eager code.
"""

import functools
import sys
from collections.abc import Callable, Container
from typing import Any


def in_dynamo() -> bool:
    """Whether Dynamo is tracing the caller."""
    return False


# Dynamo traces this attribute in place of the function. The public functions do not carry it themselves, because
# `functools.wraps` would copy it to their wrappers, and `torch.compile(function)` does not look for it.
in_dynamo._torchdynamo_inline = lambda: True  # type: ignore[attr-defined]


def record_function(name: str, /, *arguments: Any, **keywords: Any) -> Any:
    """Call `opforge.ops.<name>` from code that Dynamo is tracing."""
    # Dynamo carries out an import statement when it meets one, so this can be opforge's first contact with PyTorch.
    from opforge.arrays.torch.dynamo import call_function

    return call_function(name, arguments, keywords)


def record_operator(op: Any, inputs: tuple[Any, ...], attrs: dict[str, Any]) -> Any:
    """Apply an operator record from code that Dynamo is tracing."""
    from opforge.arrays.torch.dynamo import call_operator

    return call_operator(op, inputs, attrs)


def run_uncompiled(function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Call a function of ours outside the graph that Dynamo is tracing."""
    from opforge.arrays.torch.dynamo import uncompiled

    return uncompiled(function, arguments, keywords)


def add_tests_for_dynamo(namespace: dict[str, Any], *, but: Container[str]) -> None:
    """Put `in_dynamo` in front of a module's public functions, `but` those that test it themselves to save a call."""
    for name in namespace["__all__"]:
        function = namespace[name]
        home = vars(sys.modules[function.__module__])
        if name not in but and home[function.__name__] is function:  # An alias may have come first.
            # Also where it was defined, which is where pickle looks for it.
            home[function.__name__] = _with_test(function)
        namespace[name] = home[function.__name__]


def _with_test(function: Callable[..., Any]) -> Callable[..., Any]:
    name = function.__name__

    def public(*arguments: Any, **keywords: Any) -> Any:
        if in_dynamo():
            return record_function(name, *arguments, **keywords)
        return function(*arguments, **keywords)

    # Dynamo limits recompilation per code object, so each function gets its own.
    public.__code__ = public.__code__.replace(co_name=name)
    return functools.wraps(function)(public)
