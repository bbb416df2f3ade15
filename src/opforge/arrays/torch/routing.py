"""Choosing how an operator runs on tensors.

A primitive is one of PyTorch's own calls. An operator with a kernel or a gradient rule of its own is one opaque step:
a direct call where the tensors are plain, and a custom operator where PyTorch is tracing or transforming.
"""

from collections.abc import Sequence
from typing import Any

import torch

from opforge.arrays.torch import buffers, checks, device_layers, execution, library, modes, native, onnx_export
from opforge.arrays.torch.execution import Compute, Tensors
from opforge.arrays.torch.gradients import EagerStep, Task
from opforge.core import plans
from opforge.core.errors import DTypeError
from opforge.core.operator import Attrs, Operator
from opforge.core.threads import using_threads
from opforge.core.types import Tensor
from opforge.kernels import gpu
from opforge.ops.recurrent.layer import LayerOperator, has_role

_HALVES = (torch.float16, torch.bfloat16)


def call(op: Operator, inputs: Sequence[Tensor], attrs: Attrs, like: Tensor) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return _outside_dynamo(call, op, inputs, attrs, like)
    if op.kernel is not None and op.gradient is not None and modes.is_eager_on_host(inputs):
        # The usual call. The NumPy plan runs inference and the value check.
        return _eager_step(op, inputs, attrs, execution.on_cpu)
    tensors = _as_tensors(op, inputs, attrs)
    device = checks.common_device(op, tensors, attrs, like)
    if modes.in_any_autocast() and _is_autocasting(device):
        # An operator's dtypes are what its inference says. Half-precision activations may meet float32 weights.
        if any(x.dtype == torch.float32 for x in tensors):
            tensors = [x.float() if x.dtype in _HALVES else x for x in tensors]
        if has_role(op, "forward") and has_half_products(like) and like.dtype != torch.float64:
            attrs = {**attrs, "products": str(torch.get_autocast_dtype(device.type)).removeprefix("torch.")}
        with torch.autocast(device.type, enabled=False):
            return _route(op, tensors, attrs, device)
    return _route(op, tensors, attrs, device)


def has_half_products(x: torch.Tensor) -> bool:
    """Whether a layer that is computed in float32 should round the operands of its products to half precision."""
    return not modes.is_host(x.device) and not x.is_meta


def call_into(op: Operator, inputs: Sequence[Tensor], attrs: Attrs, out: Tensor) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        return _outside_dynamo(call_into, op, inputs, attrs, out)
    tensors = _as_tensors(op, inputs, attrs)
    device = checks.common_device(op, tensors, attrs, out)
    everything = [*tensors, out]
    direct = modes.is_eager(everything) and not (modes.wants_gradient(everything) or out.is_conj() or out.is_neg())
    if direct and modes.is_host(device) and not modes.in_any_autocast():
        checks.infer_cached(op, tensors, attrs)
        with using_threads(torch.get_num_threads()):
            plans.run_into(op, [buffers.view_of(x) for x in tensors], attrs, buffers.view_of(out))
    elif not (direct and not modes.is_host(device) and _ran_into_on_gpu(op, tensors, attrs, out)):
        # Autograd may save an input that `out` is about to overwrite.
        result = call(
            op, [x.clone() if x is out and modes.wants_gradient(everything) else x for x in tensors], attrs, out
        )
        plans.check_out(op, buffers.type_of(result), buffers.type_of(out))
        return out.copy_(result)
    # Autograd finds a saved tensor that was overwritten by its version.
    torch.autograd.graph.increment_version(out)
    return out


def _ran_into_on_gpu(op: Operator, tensors: Tensors, attrs: Attrs, out: torch.Tensor) -> bool:
    plans.check_out(op, checks.infer_cached(op, tensors, attrs)[0], buffers.type_of(out))
    return gpu.run(op, execution.upload(op, tensors, attrs, out.device), attrs, out) is not NotImplemented


def _route(op: Operator, tensors: Tensors, attrs: Attrs, device: torch.device) -> Any:
    eager, on_host = modes.is_eager(tensors), modes.is_host(device)
    types = checks.infer_cached(op, tensors, attrs) if eager else checks.infer(op, tensors, attrs)
    exporting_onnx = not eager and modes.is_exporting_onnx()
    if exporting_onnx and (result := onnx_export.lower(op, tensors, attrs)) is not NotImplemented:
        return result
    if eager and not on_host and isinstance(op, LayerOperator) and op.role == "forward":
        tensors = execution.upload(op, tensors, attrs, device)
        if device_layers.fused_route(op, tensors, attrs, training=modes.wants_gradient(tensors)) is not None:
            return _eager_step(op, tensors, attrs, execution.compute)
    if exporting_onnx or _is_composed(op, tensors, eager, on_host):
        if op.host_inputs:
            tensors = execution.upload(op, tensors, attrs, device)
        elif on_host and op.check_values is not None:
            checks.check_host_values(op, tensors, attrs, range(len(tensors)))
        result = execution.compose(op, tensors, attrs, types, device)
        if result is not NotImplemented:
            return result
    if eager:
        return _eager_step(op, tensors, attrs, execution.compute)
    # Without a reserve, a backward pass makes one. That suits an exported graph, which is mostly for inference, and
    # vmap, which can then merge its calls.
    keeps = on_host and modes.wants_gradient(tensors) and not (modes.is_exporting() or modes.is_batching())
    task = Task.for_gradient(op, attrs) if keeps else Task(op, attrs)
    return op.pack(_visible(task, (library.run_transformed if modes.in_functorch() else library.run)(task, tensors)))


def _is_composed(op: Operator, tensors: Tensors, eager: bool, on_host: bool) -> bool:
    """Whether PyTorch should see the calls that make up the operator, and differentiate them."""
    if op.kernel is None and native.covers(op):
        return True
    if not eager and modes.needs_own_operators(tensors):
        return True
    if op.gradient is not None:
        # Off the host, the vendor's layer brings its own gradient. Traced, it would be unrolled over a fixed length.
        return eager and not on_host and has_role(op, "forward")
    return op.decompose is not None and (op.kernel is None or not eager or modes.wants_gradient(tensors))


def _eager_step(op: Operator, tensors: Tensors, attrs: Attrs, compute: Compute) -> Any:
    if not modes.wants_gradient(tensors):
        return op.pack(compute(op, tensors, attrs))
    if op.host_inputs:
        # Lengths are small, and a loader may refill their buffer before the backward pass.
        tensors = list(tensors)
        for position in op.host_positions(attrs, len(tensors)):
            tensors[position] = tensors[position].clone()
    task = Task.for_gradient(op, attrs)
    return op.pack(_visible(task, EagerStep.apply(task, compute, *tensors)))  # type: ignore[no-untyped-call]


def _visible(task: Task, outputs: Tensors) -> Tensors:
    return outputs[:-1] if task.reserve else outputs


def _as_tensors(op: Operator, inputs: Sequence[Tensor], attrs: Attrs) -> list[torch.Tensor]:
    """NumPy lengths and indices become host tensors."""
    tensors: list[torch.Tensor] = []
    try:
        for x in inputs:
            tensors.append(x if isinstance(x, torch.Tensor) else buffers.host_tensor(x))
    except DTypeError as error:
        raise DTypeError(f"{op.label}: {op.input_names(attrs, len(inputs))[len(tensors)]}: {error}") from None
    return tensors


def _is_autocasting(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


def _outside_dynamo(function: Any, *arguments: Any) -> Any:
    """Dynamo reached this frame by itself, after a graph break. It must not trace the kernels' NumPy code."""
    return torch.compiler.disable(function)(*arguments)  # type: ignore[no-untyped-call]
