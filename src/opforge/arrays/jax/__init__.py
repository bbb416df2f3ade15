"""JAX arrays and tracers, under all of JAX's transformations."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opforge.arrays.jax import narrowing, routes
from opforge.arrays.jax.calls import OperatorCall
from opforge.arrays.jax.control import is_staging
from opforge.arrays.jax.devices import device_of, is_sized, peek, place_of
from opforge.arrays.jax.host import depends_on_data
from opforge.arrays.places import check_call, find_lengths, gather_on_device, not_on_host
from opforge.core.dims import holds_jax_size
from opforge.core.dtypes import DType, as_dtype
from opforge.core.errors import DTypeError, TracingError, UndecidableError
from opforge.core.kinds import as_tensor, type_of
from opforge.core.lengths import check_lengths
from opforge.core.operator import Attrs, Operator, Trait
from opforge.core.types import Array, Tensor, TensorType
from opforge.ops.cross import CROSS
from opforge.ops.loops.timed import LOOPS

__all__ = ["is_staging"]

HAS_CONTROL_FLOW = True
# It fuses a step that is written in the library's own functions.
FRONT_END = "opforge.jax.scanning"


def dtype_of(x: Tensor) -> DType:
    return as_dtype(x.dtype)


def unwrap(x: Any) -> Tensor:
    """The array in a value such as `nnx.Param`. One that was restored from a file may hold a NumPy array."""
    return jnp.asarray(x.__jax_array__())


def constant(data: Array, like: Tensor) -> Tensor:
    return place_of(like).constant(data)


def to_host(x: Tensor) -> Array:
    x = as_tensor(x)
    if isinstance(x, jax.core.Tracer):
        raise TracingError(
            f"the values of a {x.dtype}{list(x.shape)} that JAX is tracing are needed now; pass shapes as Python ints"
        )
    data = peek(x)
    if data is None:
        raise not_on_host("an array", x.device)
    return data


def hides_values(x: Tensor) -> bool:
    return peek(x) is None


def call(op: Operator, inputs: Sequence[Tensor], attrs: Attrs, like: Tensor, *, kernel: bool | None = None) -> Any:
    """`kernel` overrides the choice between a CPU kernel and JAX's own operations, for benchmarks."""
    if op in LOOPS:
        attrs = {**attrs, "body": narrowing.as_stored(attrs["body"], place_of())}
    outputs = _checked(op, inputs, attrs)
    if Trait.RANDOM in op.traits and (is_staging() or any(isinstance(x, jax.core.Tracer) for x in inputs)):
        raise TracingError(f"{op.label}: JAX would repeat one draw, since it keeps no random state; use jax.random")
    on_host = op.host_positions(attrs, len(inputs))
    place = place_of(like, *[x for position, x in enumerate(inputs) if position not in on_host])
    inputs = gather_on_device(op, inputs, attrs, place, device_of, peek)
    try:
        return op.pack(routes.run(OperatorCall(op, attrs), inputs, outputs, kernel))
    except (jax.errors.ConcretizationTypeError, jax.errors.NonConcreteBooleanIndexError):
        if all(map(is_sized, outputs)):
            raise
        raise depends_on_data(op, outputs) from None


def _checked(op: Operator, inputs: Sequence[Tensor], attrs: Attrs) -> Sequence[TensorType]:
    """Lengths and indices cannot be compared with a symbolic size. They are then treated as traced ones are."""
    if op is CROSS and attrs["axis"] is None:
        for sizes in zip(*[x.shape for x in inputs], strict=False):
            if sizes == (3, 3):
                break
            if holds_jax_size(sizes):
                raise UndecidableError(f"cross: the symbolic size {sizes[0]} may be the first that is 3; pass axis=")
    if op.check_values is not None and holds_jax_size((*attrs.values(), *[x.shape for x in inputs])):
        outputs = op.output_types([type_of(x) for x in inputs], attrs)
        position, steps = find_lengths(op, inputs, attrs) or (0, None)
        if isinstance(steps, int) and type(inputs[position]) is np.ndarray:
            check_lengths(op.label, inputs[position], steps)
        return outputs
    return check_call(op, inputs, attrs, peek)


def call_into(op: Operator, inputs: Sequence[Tensor], attrs: Attrs, out: Tensor) -> Tensor:
    raise DTypeError(f"{op.label}: out= cannot be used with JAX arrays, which are immutable")
