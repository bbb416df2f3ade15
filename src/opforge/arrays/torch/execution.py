"""Computing an operator: by a kernel, or from other calls on the same device."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from opforge.arrays.torch import buffers, checks, device_layers, internals, modes, native, onnx_export, portable, routes
from opforge.arrays.torch.given_gradient import GivenGradient
from opforge.arrays.torch.routes import Route
from opforge.arrays.torch.torchscript import tracing
from opforge.core.dispatch import apply
from opforge.core.errors import ArgumentError, DTypeError
from opforge.core.operator import Attrs, Operator
from opforge.core.threads import using_threads
from opforge.core.types import TensorType
from opforge.kernels import gpu
from opforge.ops.lengths import bad_as_full
from opforge.ops.recurrent.layer import LayerOperator

Tensors = Sequence[torch.Tensor]
Compute = Callable[[Operator, Tensors, Attrs], tuple[torch.Tensor, ...]]


def compute(op: Operator, tensors: Tensors, attrs: Attrs) -> tuple[torch.Tensor, ...]:
    """The outputs for tensors that hold plain data, with no regard for autograd."""
    device, types = leading_device(op, tensors, attrs), None
    for route in routes.choose_within_step(op, tensors, modes.is_host(device)):
        if route is Route.CPU_KERNEL:
            return on_cpu(op, tensors, attrs)
        types = types or checks.infer_cached(op, tensors, attrs)
        if (result := run(route, op, tensors, attrs, types, device)) is not NotImplemented:
            return tuple([_unshared(y, tensors) for y in op.unpack(result)])
    raise no_implementation(op, tensors, attrs, device)


def run(
    route: Route, op: Any, tensors: Tensors, attrs: Attrs, types: Sequence[TensorType], device: torch.device
) -> Any:
    """The result of a call that inference has accepted, or NotImplemented where the route declines it."""
    if op.host_inputs:
        tensors = upload(op, tensors, attrs, device)
    elif op.check_values is not None and modes.is_host(device):
        checks.check_host_values(op, tensors, attrs, range(len(tensors)))
    match route:
        case Route.NATIVE:
            return native.run(op, tensors, attrs, types[0], device)
        case Route.DECOMPOSITION:
            return op.decompose(*tensors, **attrs)
        case Route.GIVEN_GRADIENT:
            return GivenGradient.apply(attrs["backward"], attrs["outputs"], *tensors)  # type: ignore[no-untyped-call]
        case Route.ASSERTION:
            return _asserted_lengths(*tensors, **attrs)
        case Route.GPU_KERNEL:
            return (device_layers.fused if isinstance(op, LayerOperator) else gpu.run)(op, tensors, attrs)
        case Route.VENDOR_LAYER:
            return device_layers.vendor_forward(op, tensors, attrs)
        case Route.VENDOR_BACKWARD:
            return device_layers.vendor_backward(op.layer, tensors, attrs)
        case Route.BY_STEPS:
            return op.by_steps(*tensors, **attrs)
        case Route.JIT_TRACE:
            return tracing.run(op, tensors, attrs, types[0], device)
        case Route.ONNX_NODE:
            return onnx_export.lower(op, tensors, attrs)
    raise AssertionError(f"{route} is a step of its own")


def _asserted_lengths(lengths: torch.Tensor, *, steps: Any, owner: str) -> Any:
    """`bound_lengths` for values that cannot be read here. The device reports a bad one, and nothing waits for it."""
    if modes.hides_values(lengths):
        return bad_as_full(lengths, steps=steps, owner=owner)
    if not modes.is_eager([lengths]):
        return portable.checked_lengths(lengths, steps)
    wide = lengths.long()
    bounded = wide.clamp(0, steps)
    internals.assert_on_device((bounded == wide).all(), f"{owner}: a length is outside [0, {steps}], its sequence axis")
    return bounded


def on_cpu(op: Operator, tensors: Tensors, attrs: Attrs) -> tuple[torch.Tensor, ...]:
    """Run the CPU kernel, or else the reference, on the tensors' own memory."""
    try:
        arrays = [buffers.view_of(x) for x in tensors]
    except DTypeError:
        checks.infer(op, tensors, attrs)
        raise
    with using_threads(torch.get_num_threads()):
        results = op.unpack(apply(op, arrays, attrs))
    if op.view or op.kernel is None:
        # Autograd must see every alias, and cannot see one made by NumPy.
        results = tuple([y.copy() if any(np.may_share_memory(x, y) for x in arrays) else y for y in results])
    return tuple([buffers.adopt(y) for y in results])


def upload(op: Operator, tensors: Tensors, attrs: Attrs, device: torch.device) -> Tensors:
    """The inputs with host lengths and indices checked, then moved to `device`."""
    on_host = [position for position in op.host_positions(attrs, len(tensors)) if tensors[position].is_cpu]
    if not on_host:
        return tensors
    checks.check_host_values(op, tensors, attrs, on_host)
    if modes.is_host(device):
        return tensors
    return [moved(x, device) if position in on_host else x for position, x in enumerate(tensors)]


def moved(x: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`x` on `device`. A single index becomes a fill, since a CUDA graph cannot copy from ordinary host memory.

    The driver stages ordinary memory before the call returns, so that copy need not wait. A copy from pinned memory
    must, since the caller may refill it.
    """
    if not modes.is_eager([x]):
        return x.to(device)
    if x.ndim == 0:
        return torch.full((), x.item(), dtype=x.dtype, device=device)
    return x.to(device, non_blocking=device.type == "cuda" and not x.is_pinned())


def leading_device(op: Operator, tensors: Tensors, attrs: Attrs) -> torch.device:
    return buffers.device_of(tensors[op.leading_position(attrs, len(tensors))] if tensors else None)


def no_implementation(op: Operator, tensors: Tensors, attrs: Attrs, device: torch.device) -> ArgumentError:
    problem = f"there is no implementation for these inputs on {device}; move them to the CPU"
    return ArgumentError(op.explain(problem, [buffers.type_of(x) for x in tensors], attrs))


def _unshared(y: torch.Tensor, tensors: Tensors) -> torch.Tensor:
    """A decomposition may hand back a view, which neither autograd nor the compiler expects of an opaque call."""
    shared = internals.is_view(y) or any(_shares(x, y) for x in tensors)
    return y.clone(memory_format=torch.contiguous_format) if shared else y


def _shares(x: torch.Tensor, y: torch.Tensor) -> bool:
    return x.untyped_storage() is y.untyped_storage()
