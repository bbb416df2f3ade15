"""Telling that two jaxprs compute the same, so that a step which is defined anew for each call is translated once."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from opforge.core.operator import exact_key
from opforge.jax.programs import Program, library_function

# The parameters that hold the rules of a custom derivative. They are new objects in each trace.
_RULES = ("bwd", "fwd_jaxpr_thunk", "jvp_jaxpr_fun", "out_trees")
# Functions of JAX's own whose rules follow from their names.
_FIXED_RULES = ("nn/functions.py:relu", "nn/functions.py:relu6", "lax/other.py:logaddexp")


def fingerprint(program: Program, with_rules: bool) -> Hashable:
    """It may hold ids, so whoever keeps it must keep the program. Without rules, it says nothing of derivatives."""
    numbers = {variable: number for number, variable in enumerate(program.inputs)}

    def references(atoms: Sequence[Any]) -> Hashable:
        return tuple([(x.aval, _data(x.val)) if isinstance(x, Literal) else numbers[x] for x in atoms])

    parts: list[Hashable] = [variable.aval for variable in program.inputs]
    for equation in program.equations:
        is_custom = equation.primitive.name.startswith("custom_")
        name = library_function(equation)
        skipped = _RULES if is_custom and (not with_rules or name in _FIXED_RULES) else ()
        params = [(key, _of(param, with_rules)) for key, param in equation.params.items() if key not in skipped]
        parts.append((equation.primitive, name, references(equation.invars), *params))
        for variable in equation.outvars:
            numbers[variable] = len(numbers)
    return *parts, references(program.outputs)


def _of(param: Any, with_rules: bool) -> Hashable:
    if isinstance(param, ClosedJaxpr | Jaxpr):
        program, closed = Program.of(param)
        return fingerprint(program, with_rules), *map(_data, closed)
    if isinstance(param, tuple | list):
        return type(param), *[_of(part, with_rules) for part in param]
    try:
        hash(param)
    except TypeError:
        return "object", id(param)
    key: Hashable = exact_key(param)
    return key


def _data(x: Any) -> Hashable:
    """JAX's arrays never change, and reading one may wait for a device."""
    if isinstance(x, jax.Array):
        return id(x)
    data = np.asarray(x)
    return data.dtype, data.shape, data.tobytes()
