"""Running a kernel, or an operator's reference, on the memory of CPU arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from opforge.arrays.jax import devices
from opforge.arrays.jax.calls import OperatorCall
from opforge.arrays.places import Place
from opforge.core import first_use, plans
from opforge.core.dispatch import apply
from opforge.core.errors import LengthError, TracingError
from opforge.core.operator import Operator
from opforge.core.types import Array, Tensor, TensorType
from opforge.ops.lengths import implausible
from opforge.ops.loops.timed import LOOPS
from opforge.ops.recurrent.layer import LayerOperator


def run_now(call: OperatorCall, *inputs: Tensor) -> list[Tensor]:
    """With no compilation in between, errors keep their type and sizes may depend on the data."""
    place = devices.place_of(*inputs)
    return [place.constant(y) for y in call.op.unpack(apply(call.op, [np.asarray(x) for x in inputs], call.attrs))]


def result_types(call: OperatorCall, inputs: Sequence[Any]) -> Sequence[TensorType]:
    """XLA needs every size beforehand. Only the dtypes and shapes of `inputs` are read."""
    types = call.op.output_types([TensorType(x.dtype, x.shape) for x in inputs], call.attrs)
    if not all(map(devices.is_sized, types)):
        raise depends_on_data(call.op, types)
    return types


def depends_on_data(op: Operator, types: Sequence[TensorType]) -> TracingError:
    return TracingError(f"{op.label}: JAX cannot trace it, because its sizes depend on the data: {list(types)}")


def run_in_xla(call: OperatorCall, *inputs: Tensor, among_devices: bool = False) -> list[Tensor]:
    """A call back into Python, on XLA's own buffers. `among_devices` is for a program that runs on several."""
    place, types = devices.place_of(), result_types(call, inputs)
    write = _writer(call, place, all(place.stored(t.dtype) == t.dtype for t in types))

    def callback(context: Any, outputs: Sequence[Any], *buffers: Any) -> None:
        # `np.asarray` takes twice as long, which shows on a short loop.
        arrays = [buffer.__array__() for buffer in outputs]
        try:
            write([buffer.__array__() for buffer in buffers], arrays)
        except LengthError:
            if not among_devices:
                raise
            # The other devices would wait for this one at their next collective, until XLA aborts the process.
            for array in arrays:
                array.fill(implausible(array.dtype))

    results = [jax.ShapeDtypeStruct(t.shape, place.stored(t.dtype)) for t in types]
    return list(buffer_callback(callback, results)(*inputs))


def _writer(call: OperatorCall, place: Place, same_dtypes: bool) -> Callable[[list[Array], list[Array]], Any]:
    """A function that stores the results for some inputs in given arrays, directly where a kernel can."""
    op, attrs = call.op, call.attrs
    if isinstance(op, LayerOperator) or op in LOOPS:
        planner = "resident" if op in LOOPS else "recurrent.planning"
        run_into = first_use.module(f"opforge.kernels.cpu.{planner}").run_into
        return lambda inputs, outputs: run_into(op, inputs, attrs, outputs)
    if same_dtypes and not op.multiple:
        return lambda inputs, outputs: plans.run_into(op, inputs, attrs, outputs[0])

    def copy(inputs: list[Array], outputs: list[Array]) -> None:
        for out, result in zip(outputs, op.unpack(apply(op, inputs, attrs)), strict=True):
            np.copyto(out, place.fitted(result))

    return copy
