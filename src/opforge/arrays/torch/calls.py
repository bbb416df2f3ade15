"""The adapter's entry points: checking a call, and following the route that `routes` chooses for it."""

from collections.abc import Sequence
from typing import Any

import torch

from opforge.arrays.torch import buffers, checks, execution, internals, library, modes, routes
from opforge.arrays.torch.execution import Compute, Tensors
from opforge.arrays.torch.gradients import Task, apply_eager_step
from opforge.arrays.torch.routes import Route
from opforge.arrays.torch.torchscript.sizes import as_sizes
from opforge.core import plans
from opforge.core.errors import DTypeError
from opforge.core.operator import Attrs, Operator
from opforge.core.threads import using_threads
from opforge.core.types import Tensor
from opforge.kernels import gpu
from opforge.ops.recurrent.layer import has_role


def call(op: Operator, inputs: Sequence[Tensor], attrs: Attrs, like: Tensor) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return _outside_dynamo(call, op, inputs, attrs, like)
    if routes.is_direct_on_cpu(op, inputs):
        # The NumPy plan runs inference and the value check.
        return _direct_step(op, inputs, attrs, execution.on_cpu)
    tensors = _as_tensors(op, inputs, attrs)
    device = checks.common_device(op, tensors, attrs, like)
    if internals.jit_state():
        attrs = {name: as_sizes(attr) for name, attr in attrs.items()}
    if internals.in_any_autocast() and modes.is_autocasting(device):
        tensors = modes.widened_to_meet(tensors)
        half = str(torch.get_autocast_dtype(device.type)).removeprefix("torch.")
        if has_role(op, "forward") and has_half_products(like, half) and like.dtype != torch.float64:
            attrs = {**attrs, "products": half}
        # An operator's dtypes are what its inference says.
        with torch.autocast(device.type, enabled=False):
            return _follow(op, tensors, attrs, device)
    return _follow(op, tensors, attrs, device)


def has_half_products(x: torch.Tensor, half: str) -> bool:
    """Whether a layer that is computed in float32 should round the operands of its products to this dtype."""
    return (half == "bfloat16" or not modes.is_host(x.device)) and not x.is_meta


def call_into(op: Operator, inputs: Sequence[Tensor], attrs: Attrs, out: Tensor) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        return _outside_dynamo(call_into, op, inputs, attrs, out)
    tensors = _as_tensors(op, inputs, attrs)
    device = checks.common_device(op, tensors, attrs, out)
    route = routes.kernel_into(tensors, out, device)
    if route is Route.CPU_KERNEL:
        checks.infer_cached(op, tensors, attrs)
        with using_threads(torch.get_num_threads()):
            plans.run_into(op, [buffers.view_of(x) for x in tensors], attrs, buffers.view_of(out))
    elif route is None or not _ran_into_on_gpu(op, tensors, attrs, out):
        # Autograd may save an input that `out` is about to overwrite.
        may_save = modes.wants_gradient([*tensors, out])
        result = call(op, [x.clone() if x is out and may_save else x for x in tensors], attrs, out)
        plans.check_out(op, buffers.type_of(result), buffers.type_of(out))
        return out.copy_(result)
    # Autograd finds a saved tensor that was overwritten by its version.
    torch.autograd.graph.increment_version(out)
    return out


def _ran_into_on_gpu(op: Operator, tensors: Tensors, attrs: Attrs, out: torch.Tensor) -> bool:
    plans.check_out(op, checks.infer_cached(op, tensors, attrs)[0], buffers.type_of(out))
    return gpu.run(op, execution.upload(op, tensors, attrs, out.device), attrs, out) is not NotImplemented


def _follow(op: Operator, tensors: Tensors, attrs: Attrs, device: torch.device) -> Any:
    eager, on_host = modes.is_eager(tensors), modes.is_host(device)
    types = checks.infer_cached(op, tensors, attrs) if eager else checks.infer(op, tensors, attrs)
    if eager and not on_host and has_role(op, "forward"):
        # Whether a fused kernel wins is found by running it.
        tensors = execution.upload(op, tensors, attrs, device)
    for route in routes.choose(op, tensors, attrs, on_host, eager):
        if route is Route.DIRECT_STEP:
            return _direct_step(op, tensors, attrs, execution.compute)
        if route is Route.CUSTOM_OPERATOR:
            break
        if (result := execution.run(route, op, tensors, attrs, types, device)) is not NotImplemented:
            return result
    if has_role(op, "training"):
        # It comes from opforge's own tape. A compiler needs saved values whose size does not depend on the lengths.
        attrs = {**attrs, "padded": True}
    # Without saved values, a backward pass computes them. That suits an exported graph, which is mostly for inference,
    # and vmap, which can then merge its calls.
    keeps = modes.wants_gradient(tensors) and not (modes.is_exporting() or modes.is_batching())
    task = Task.for_gradient(op, attrs) if keeps else Task(op, attrs)
    run = library.run_transformed if internals.in_functorch() else library.run
    return op.pack(_visible(task, run(task, tensors)))


def _direct_step(op: Operator, tensors: Tensors, attrs: Attrs, compute: Compute) -> Any:
    if not modes.wants_gradient(tensors):
        return op.pack(compute(op, tensors, attrs))
    if op.host_inputs:
        # Lengths are small, and a loader may refill their buffer before the backward pass.
        tensors = list(tensors)
        for position in op.host_positions(attrs, len(tensors)):
            tensors[position] = tensors[position].clone()
    task = Task.for_gradient(op, attrs)
    return op.pack(_visible(task, apply_eager_step(task, compute, *tensors)))


def _visible(task: Task, outputs: Tensors) -> Tensors:
    return outputs[:-1] if task.saves else outputs


def _as_tensors(op: Operator, inputs: Sequence[Tensor], attrs: Attrs) -> list[torch.Tensor]:
    """NumPy lengths and indices become host tensors."""
    tensors: list[torch.Tensor] = []
    try:
        for x in inputs:
            tensors.append(x if isinstance(x, torch.Tensor) else buffers.host_tensor(x))
    except DTypeError as error:
        raise DTypeError(f"{op.label}: {op.input_names(attrs, len(inputs))[len(tensors)]}: {error}") from None
    return tensors


def _outside_dynamo(function: Any, *arguments: Any) -> Any:
    """Dynamo reached this frame by itself, after a graph break. It must not trace the kernels' NumPy code."""
    return torch.compiler.disable(function)(*arguments)  # type: ignore[no-untyped-call]
