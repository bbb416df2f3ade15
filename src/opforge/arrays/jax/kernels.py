"""A primitive for a call that runs on the host, with the rules that JAX's transformations ask of one.

Whether a kernel runs is settled when the program is lowered. For another platform, for several devices and for
`jax.export`, which cannot store a call back into Python, the primitive becomes JAX's own operations.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from opforge.arrays.jax import composed, devices, gradients, host, merging, meshes
from opforge.arrays.jax.calls import OperatorCall
from opforge.arrays.jax.linear import Tensors, partial_jvp, without_zeros
from opforge.arrays.places import host_only
from opforge.compiler.staged.program import saved_size
from opforge.core.errors import ArgumentError
from opforge.core.types import Tensor
from opforge.ops.loops.timed import TIME_LOOP, TIME_LOOP_BACKWARD, TIME_LOOP_TRAINING
from opforge.ops.recurrent.layer import LayerOperator, has_role


def run(call: OperatorCall, *inputs: Tensor, for_weights: bool = True) -> Tensors:
    """`for_weights=False` tells a layer's backward pass that the weights' gradients will not be read."""
    if has_role(call.op, "training"):
        if jax.debug_nans.value or jax.debug_infs.value:
            # JAX would inspect the saved values, whose unused part holds whatever was in memory.
            return meshes.varying_alike(composed.compiled(call, *inputs), inputs)
        # XLA needs every size beforehand, that of the saved values too.
        call = OperatorCall(call.op, {**call.attrs, "padded": saved_size})
    results: Tensors = _primitive.bind(*meshes.varying_alike(inputs), call=call, for_weights=for_weights)
    return results


def _types(*avals: Any, call: OperatorCall, for_weights: bool) -> list[Any]:
    place, whole = devices.place_of(), avals[0].sharding.update(spec=jax.P())
    types = host.result_types(call, avals)
    return [avals[0].update(shape=t.shape, dtype=place.stored(t.dtype), sharding=whole, weak_type=False) for t in types]


def can_run(context: Any) -> bool:
    """Whether the program that is being lowered can hold a kernel."""
    return _can_call_back(context) and meshes.holds_whole_arrays(context.module_context.axis_context)


def _can_call_back(context: Any) -> bool:
    return _platforms(context) == ("cpu",) and not context.module_context.lowering_parameters.for_export


def _platforms(context: Any) -> tuple[str, ...]:
    return tuple(context.platforms or context.module_context.platforms)


def _lower(context: Any, *operands: Any, call: OperatorCall, for_weights: bool) -> Any:
    platforms = _platforms(context)
    on_host = functools.partial(host.run_in_xla, call)
    if meshes.device_count(context.module_context.axis_context) > 1:
        on_host = functools.partial(on_host, among_devices=True)

    def function(*inputs: Tensor) -> Any:
        if can_run(context):
            return on_host(*inputs)
        if (results := composed.run(call, *inputs)) is not NotImplemented:
            return results
        if _can_call_back(context):
            return on_host(*inputs)
        if platforms != ("cpu",):
            raise host_only(call.op, " and ".join(platforms))
        raise ArgumentError(
            f"{call.op.label}: jax.export cannot store Python code; give the operator a `decompose` rule"
        )

    return mlir.lower_fun(function)(context, *operands)


def _jvp(primals: Tensors, tangents: Sequence[Any], *, call: OperatorCall, for_weights: bool) -> Any:
    op = call.op
    if op in (TIME_LOOP, TIME_LOOP_TRAINING):
        return gradients.jvp_of_loop(call, run, primals, tangents)
    if not isinstance(op, LayerOperator) and op is not TIME_LOOP_BACKWARD:
        return gradients.jvp_by_rule(call, functools.partial(run, call), primals, tangents)
    moving = without_zeros(tangents)
    if not isinstance(op, LayerOperator) or op.role == "backward":
        # As a scan, the backward pass depends on the operands alone, and not on the saved values.
        return partial_jvp(functools.partial(composed.compiled, call), primals, moving)
    attrs = merging.layer_attrs(call)
    rows = merging.row_axes(attrs)
    for_weights = any(t is not None and name not in rows for name, t in zip(attrs["given"], moving, strict=True))
    training = functools.partial(run, OperatorCall(op.layer.training, attrs))
    backward = functools.partial(run, OperatorCall(op.layer.backward, attrs), for_weights=for_weights)
    outputs, saved, found = gradients.jvp_of_layer(
        OperatorCall(op.layer.forward, attrs), training, backward, primals, tangents
    )
    if op.role == "forward":
        return outputs, found
    return [*outputs, saved], [*found, ad.Zero(jax.typeof(saved).to_tangent_aval())]


def _batch(inputs: Tensors, axes: Sequence[int | None], *, call: OperatorCall, for_weights: bool) -> Any:
    return merging.run_mapped(call, inputs, axes, functools.partial(run, for_weights=for_weights), for_weights)


def define_primitive(name: str, types: Any, lower: Any, jvp: Any, batch: Any) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(types)
    # A call back is numbered within its module, so each use is lowered by itself.
    mlir.register_lowering(primitive, lower, cacheable=False)
    ad.primitive_jvps[primitive] = jvp
    batching.primitive_batchers[primitive] = batch
    return primitive


_primitive = define_primitive("opforge", _types, _lower, _jvp, _batch)
