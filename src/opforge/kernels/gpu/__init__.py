"""Triton kernels for PyTorch tensors on a GPU. This module itself imports neither library."""

import contextvars
import functools
import importlib
import importlib.util
import os
from collections.abc import Sequence
from typing import Any

from opforge.core.errors import ArgumentError
from opforge.core.operator import Attrs, Operator
from opforge.core.types import Tensor
from opforge.ops.cross import CROSS
from opforge.ops.loops.timed import LOOPS
from opforge.ops.reverse import REVERSE
from opforge.ops.reverse_sequence import REVERSE_SEQUENCE

# The module that has a function of each operator's name.
_MODULES = {REVERSE: "reverse", REVERSE_SEQUENCE: "reverse", CROSS: "cross"}
_PIN, _PINS = "OPFORGE_GPU_ROUTE", ("auto", "fused", "stepwise", "unfused")
# While this is set, bad data in a loop raises an error on the host, and fails no device-side assertion. It is for a
# caller that must survive such data, and waits for the card anyway.
raising = contextvars.ContextVar("raising", default=False)


def run(op: Operator, inputs: Sequence[Tensor], attrs: Attrs, out: Tensor = None) -> Any:
    """Run a call that inference has accepted, outside autograd, or return NotImplemented.

    All tensors are on one device, the lengths too, which the kernel asserts to be within their axis. `out` has the type
    of the result, and may overlap the inputs.
    """
    if op in LOOPS:
        return NotImplemented if (loops := module("resident")) is None else loops.run(op, inputs, attrs)
    if op not in _MODULES or (launch := module("launch")) is None or not launch.accepts(inputs[0]):
        return NotImplemented
    return launch.run(getattr(module(_MODULES[op]), op.name), inputs, attrs, out)


def runs_loops(device: Any) -> bool:
    return (launch := module("launch")) is not None and launch.supports(device) and pinned_route() != "unfused"


def pinned_route() -> str:
    pin = os.environ.get(_PIN) or "auto"
    if pin not in _PINS:
        raise ArgumentError(f"{_PIN} must be one of {', '.join(_PINS)}, got {pin!r}")
    return pin


@functools.cache
def module(name: str) -> Any:
    """A module of this package, or None without Triton."""
    return importlib.import_module(f"{__name__}.{name}") if importlib.util.find_spec("triton") else None
