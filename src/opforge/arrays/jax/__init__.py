"""JAX arrays and tracers, under `jit`, `grad` and `vmap`."""

from collections.abc import Sequence
from typing import Any

import jax

from opforge.arrays.jax import gradients, routes
from opforge.arrays.jax.devices import device_of, peek, place_of
from opforge.arrays.jax.native import TABLE
from opforge.arrays.places import check_call, gather_on_device, not_on_host
from opforge.arrays.primitives import find_primitive
from opforge.core.dtypes import DType, as_dtype
from opforge.core.errors import DTypeError, TracingError
from opforge.core.operator import Attrs, Operator
from opforge.core.types import Array, Tensor

HAS_CONTROL_FLOW = True


def dtype_of(x: Tensor) -> DType:
    return as_dtype(x.dtype)


def constant(data: Array, like: Tensor) -> Tensor:
    return place_of(like).constant(data)


def to_host(x: Tensor) -> Array:
    if isinstance(x, jax.core.Tracer):
        raise TracingError(
            f"the values of a {x.dtype}{list(x.shape)} that JAX is tracing are needed now; pass shapes as Python ints"
        )
    data = peek(x)
    if data is None:
        raise not_on_host("an array", x.device)
    return data


def call(op: Operator, inputs: Sequence[Tensor], attrs: Attrs, like: Tensor, *, kernel: bool | None = None) -> Any:
    """`kernel` overrides the choice between a CPU kernel and JAX's own operations, for benchmarks."""
    outputs = check_call(op, inputs, attrs, peek)
    on_host = op.host_positions(attrs, len(inputs))
    place = place_of(like, *[x for position, x in enumerate(inputs) if position not in on_host])
    inputs = gather_on_device(op, inputs, attrs, place, device_of, peek)
    primitive = find_primitive(TABLE, op)
    if primitive is not None and op.kernel is None:
        return primitive(place, *inputs, **attrs)
    route = routes.choose(op, inputs, attrs, outputs, kernel)
    if any(isinstance(x, jax.core.Tracer) for x in inputs) and route.needs_rule:
        return gradients.differentiable(op, inputs, attrs, route.run)
    return route.run(*inputs)


def call_into(op: Operator, inputs: Sequence[Tensor], attrs: Attrs, out: Tensor) -> Tensor:
    raise DTypeError(f"{op.label}: out= cannot be used with JAX arrays, which are immutable")
