"""An operator as JAX's own operations, which run on any platform and can be exported."""

from typing import Any

import jax
import jax.numpy as jnp

from opforge.arrays.jax import devices
from opforge.arrays.jax.calls import OperatorCall
from opforge.arrays.jax.native import TABLE
from opforge.core.types import Tensor
from opforge.ops.recurrent.layer import LayerOperator
from opforge.ops.recurrent.signature import MARKS


def run(call: OperatorCall, *inputs: Tensor) -> Any:
    """The list of results, or NotImplemented for an operator that has only a reference."""
    op, attrs = call.op, call.attrs
    if isinstance(op, LayerOperator):
        return _backward_pass(op, inputs, attrs) if op.role == "backward" else list(op.by_steps(*inputs, **attrs))
    if (primitive := TABLE.get(op.key)) is not None:
        result = primitive(devices.place_of(*inputs), *inputs, **attrs)
    else:
        result = NotImplemented if op.decompose is None else op.decompose(*inputs, **attrs)
    return result if result is NotImplemented else [jnp.asarray(y) for y in op.unpack(result)]


compiled = jax.jit(run, static_argnums=0)


def _backward_pass(op: LayerOperator, inputs: tuple[Tensor, ...], attrs: Any) -> list[Tensor]:
    """JAX keeps what a scan needs for its gradient, where our tape would run the scan once more."""
    given = attrs["given"]
    operands, cotangents = inputs[: len(given)], inputs[len(given) + 1 :]
    _, pullback = jax.vjp(lambda *arrays: op.layer.by_steps(*arrays, **attrs), *operands)
    return [gradient for name, gradient in zip(given, pullback(cotangents), strict=True) if name not in MARKS]
