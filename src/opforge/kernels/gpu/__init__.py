"""Triton kernels for PyTorch tensors on a GPU. This module itself imports neither library."""

import functools
import importlib
import importlib.util
from collections.abc import Sequence
from typing import Any

from opforge.core.operator import Attrs, Operator
from opforge.core.types import Tensor
from opforge.ops.cross import CROSS
from opforge.ops.reverse import REVERSE
from opforge.ops.reverse_sequence import REVERSE_SEQUENCE

# The module that has a function of each operator's name.
_MODULES = {REVERSE: "reverse", REVERSE_SEQUENCE: "reverse", CROSS: "cross"}


def run(op: Operator, inputs: Sequence[Tensor], attrs: Attrs, out: Tensor = None) -> Any:
    """Run a call that inference has accepted, outside autograd, or return NotImplemented.

    All tensors are on one device, the lengths too, which the kernel asserts to be within their axis. `out` has the type
    of the result, and may overlap the inputs.
    """
    if op not in _MODULES or (launch := module("launch")) is None or not launch.accepts(inputs[0]):
        return NotImplemented
    return launch.run(getattr(module(_MODULES[op]), op.name), inputs, attrs, out)


@functools.cache
def module(name: str) -> Any:
    """A module of this package, or None without Triton."""
    return importlib.import_module(f"{__name__}.{name}") if importlib.util.find_spec("triton") else None
