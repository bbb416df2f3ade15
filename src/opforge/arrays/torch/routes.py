"""The one place that decides how a call runs on tensors. Whatever it chooses may still decline the call's shapes.

A primitive is one of PyTorch's own calls. An operator with a kernel or a gradient rule of its own is one opaque step:
a direct call where the tensors are plain, and a custom operator where PyTorch is tracing or transforming.
"""

import enum
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from opforge.arrays.torch import device_layers, internals, modes, native
from opforge.core.operator import Attrs, Operator
from opforge.kernels import gpu
from opforge.ops.annotating import WITH_GRADIENT
from opforge.ops.lengths import BOUND_LENGTHS
from opforge.ops.recurrent.layer import LayerOperator, has_role

Tensors = Sequence[torch.Tensor]


class Route(enum.Enum):
    """A way to run a call. It may decline, and the next one is tried."""

    # One step to PyTorch, differentiated by the operator's own rule.
    DIRECT_STEP = enum.auto()
    CUSTOM_OPERATOR = enum.auto()
    # What such a step runs.
    CPU_KERNEL = enum.auto()
    GPU_KERNEL = enum.auto()
    VENDOR_BACKWARD = enum.auto()
    # Calls that PyTorch sees, and differentiates.
    ONNX_NODE = enum.auto()
    JIT_TRACE = enum.auto()
    VENDOR_LAYER = enum.auto()
    BY_STEPS = enum.auto()
    ASSERTION = enum.auto()
    GIVEN_GRADIENT = enum.auto()
    NATIVE = enum.auto()
    DECOMPOSITION = enum.auto()


def is_direct_on_cpu(op: Operator, inputs: Sequence[Any]) -> bool:
    """The usual call, which `choose` would send through `DIRECT_STEP` to `CPU_KERNEL`. It is the quick test."""
    return op.kernel is not None and op.gradient is not None and modes.is_eager_on_host(inputs)


def is_direct_on_gpu(x: torch.Tensor) -> bool:
    """Whether a layer with the input `x` may go straight to the GPU's kernels."""
    return not modes.is_host(x.device) and modes.is_eager((x,)) and gpu.runs_loops(x.device)


def has_loop_kernels(device: torch.device) -> bool:
    return modes.is_host(device) or gpu.runs_loops(device)


def is_for_torch_nn(layer: torch.nn.RNNBase, data: torch.Tensor, packed: bool, tracing: bool) -> bool:
    """Whether `torch.nn`'s own `forward` should take a layer's call that has neither lengths nor resets."""
    if tracing:
        # An ONNX file also needs our guards against an empty batch.
        return packed or not modes.in_onnx_export()
    # `call_for_per_sample_grads` passes weights that only PyTorch's own layers can read.
    return data.is_complex() or type(layer._parameters.get("weight_hh_l0")).__name__ == "ExpandedWeight"


def kernel_into(tensors: Tensors, out: torch.Tensor, device: torch.device) -> Route | None:
    """The kernel that may write straight into `out`. Without one, the result is computed first and then copied."""
    everything = [*tensors, out]
    if not modes.is_eager(everything) or modes.wants_gradient(everything) or out.is_conj() or out.is_neg():
        return None
    if not modes.is_host(device):
        return Route.GPU_KERNEL
    return None if internals.in_any_autocast() else Route.CPU_KERNEL


def choose(op: Operator, tensors: Tensors, attrs: Attrs, on_host: bool, eager: bool) -> Iterator[Route]:
    """The routes for a caller's call, best first. The last never declines."""
    if not eager and (internals.jit_state() or modes.in_onnx_export()):
        yield Route.JIT_TRACE if internals.jit_state() else Route.ONNX_NODE
        yield from _visible(op, tensors, on_host)
    elif _should_be_visible(op, tensors, attrs, on_host, eager):
        yield from _visible(op, tensors, on_host)
    yield Route.DIRECT_STEP if eager else Route.CUSTOM_OPERATOR


def choose_within_step(op: Operator, tensors: Tensors, on_host: bool) -> Iterator[Route]:
    """The routes for the plain data inside a step, best first."""
    if not on_host:
        yield Route.GPU_KERNEL
        if has_role(op, "backward"):
            yield Route.VENDOR_BACKWARD
    if not on_host or (op.kernel is None and op.decompose is not None):
        yield from _visible(op, tensors, on_host)
    if on_host:
        yield Route.CPU_KERNEL


def _should_be_visible(op: Operator, tensors: Tensors, attrs: Attrs, on_host: bool, eager: bool) -> bool:
    if op.kernel is None and native.covers(op):
        return True
    if not eager and modes.needs_own_operators(tensors):
        return True
    if op.gradient is None:
        return op.decompose is not None and (op.kernel is None or not eager or modes.wants_gradient(tensors))
    if on_host or not eager or not (isinstance(op, LayerOperator) and op.role == "forward"):
        return False
    # The vendor's layer brings its own gradient. Traced, it would be unrolled over a fixed length.
    return device_layers.fused_route(op, tensors, attrs, training=modes.wants_gradient(tensors)) is None


def _is_differentiated(tensors: Tensors) -> bool:
    return not modes.in_onnx_export() and (internals.in_forward_mode() or modes.wants_gradient(tensors))


def _visible(op: Operator, tensors: Tensors, on_host: bool) -> Iterator[Route]:
    if isinstance(op, LayerOperator):
        by_steps = on_host or op.role == "backward" or modes.needs_own_operators(tensors)
        yield Route.BY_STEPS if by_steps else Route.VENDOR_LAYER
    elif op is BOUND_LENGTHS:
        yield Route.ASSERTION
    elif op is WITH_GRADIENT and _is_differentiated(tensors):
        yield Route.GIVEN_GRADIENT
    elif native.covers(op):
        yield Route.NATIVE
    elif op.decompose is not None:
        yield Route.DECOMPOSITION
