"""Choosing how an operator runs: on the host, or as JAX's own operations, and who differentiates it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from opforge.arrays.jax import composed, devices, gradients, host, kernels, meshes
from opforge.arrays.jax.calls import OperatorCall
from opforge.arrays.jax.linear import Tensors
from opforge.arrays.jax.native import TABLE
from opforge.arrays.places import host_only
from opforge.core.dims import holds_jax_size
from opforge.core.errors import OpforgeError
from opforge.core.operator import Operator
from opforge.core.types import Tensor, TensorType
from opforge.ops.cross import CROSS
from opforge.ops.loops.timed import LOOPS
from opforge.ops.recurrent.layer import LayerOperator
from opforge.ops.reverse import REVERSE
from opforge.ops.reverse_sequence import REVERSE_SEQUENCE


class Threshold(NamedTuple):
    """The size of result, in bytes, from which the CPU kernel runs."""

    eager: float
    traced: float


# A kernel costs a call back into Python, and XLA cannot fuse it with its neighbours. The `jax_steps` benchmark times
# both routes. Other operators that have a kernel always use it.
KERNEL_FROM = {
    REVERSE: Threshold(math.inf, math.inf),
    REVERSE_SEQUENCE: Threshold(2**18, 2**20),
    CROSS: Threshold(2**20, 2**20),
}


class _Route(NamedTuple):
    run: Callable[..., Tensors]
    # Whether `run` is a few of JAX's own operations, which say themselves how their results are split over a mesh.
    is_plain: bool = False


def run(call: OperatorCall, inputs: Tensors, outputs: Sequence[TensorType], kernel: bool | None) -> Tensors:
    route = _choose(call, inputs, outputs, kernel)
    if not meshes.mesh_of(inputs).explicit_axes:
        return route.run(*inputs)
    if route.is_plain or not all(map(devices.is_sized, outputs)):
        try:
            return route.run(*inputs)
        except OpforgeError:
            raise
        except Exception:
            # JAX refuses, with errors of many types, to guess a result's sharding. Any other error comes again below.
            if not all(map(devices.is_sized, outputs)):
                raise
    return meshes.run_automatically(route.run, inputs, _result_specs(call, inputs, outputs))


def _choose(call: OperatorCall, inputs: Tensors, outputs: Sequence[TensorType], kernel: bool | None) -> _Route:
    op, traced = call.op, not all(map(devices.is_concrete, inputs))
    if op.kernel is None and op.key in TABLE:
        return _Route(functools.partial(composed.run, call), is_plain=True)
    # Another decomposition may read values or check lengths, which compiling it as a whole would hide.
    compiles = isinstance(op, LayerOperator) or op in LOOPS or op in KERNEL_FROM
    if kernel is None:
        kernel = op.kernel is not None and _wants_kernel(op, inputs, outputs[0], traced)
    if kernel and devices.on_cpu(inputs):
        return _Route(functools.partial(kernels.run if traced or compiles else host.run_now, call))
    own_operations = functools.partial(composed.compiled if compiles else _composed, call)
    if traced and needs_rule(op):
        return _Route(functools.partial(gradients.differentiable, call, own_operations))
    return _Route(own_operations, is_plain=not compiles and not needs_rule(op))


def _wants_kernel(op: Operator, inputs: Tensors, result: TensorType, traced: bool) -> bool:
    if meshes.spread_out(inputs) or (traced and any(holds_jax_size(x.shape) for x in inputs)):
        return False
    if op in KERNEL_FROM:
        return math.prod(map(int, result.shape or ())) * result.dtype.itemsize >= KERNEL_FROM[op][traced]
    return not traced or op.gradient is not None or op.decompose is None


def needs_rule(op: Operator) -> bool:
    """Whether the operator's rule gives its derivative. If not, JAX differentiates the decomposition."""
    # JAX keeps what a scan needs for its gradient. Our rule would run the scan again, having no saved values.
    if op.gradient is None or isinstance(op, LayerOperator) or op in LOOPS:
        return False
    # A rule that reads no data is that of a linear operator, which has no kink for JAX to see differently.
    return not (op.built_in and op.decompose and op.gradient.inputs == () and op.gradient.outputs == ())


def _composed(call: OperatorCall, *inputs: Tensor) -> Tensors:
    results: Tensors = composed.run(call, *inputs)
    if results is not NotImplemented:
        return results
    if not devices.on_cpu(inputs):
        raise host_only(call.op, " and ".join(sorted(set(map(devices.platform_of, inputs)))))
    return (host.run_now if all(map(devices.is_concrete, inputs)) else kernels.run)(call, *inputs)


def _result_specs(call: OperatorCall, inputs: Tensors, outputs: Sequence[TensorType]) -> list[meshes.Spec]:
    if not isinstance(call.op, LayerOperator) or call.op.role == "backward":
        return [meshes.inherited_spec(result, inputs) for result in outputs]
    leading = meshes.spec_of(inputs[0])[:2]
    state = None, leading[1 - call.attrs["seq_axis"]], None
    return [(*leading, None), *[state if result.ndim == 3 else (None,) for result in outputs[1:]]]
