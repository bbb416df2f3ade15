"""Recurrent layers off the host: our fused kernels, or the vendor's layer."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from opforge.arrays.torch import modes, vendor_recurrent
from opforge.core.operator import Attrs
from opforge.kernels import gpu
from opforge.ops.recurrent.layer import Layer, LayerOperator, without_padded

Tensors = Sequence[torch.Tensor]


def fused_route(op: LayerOperator, tensors: Tensors, attrs: Attrs, *, training: bool) -> Any:
    """What `gpu.recurrent.run` needs, or None where the layer does not run fused. All tensors are on one device."""
    kernels = gpu.module("recurrent")
    if kernels is None:
        return None
    # The first use of a cell differentiates the other routes, whatever mode the caller is in.
    with torch.inference_mode(False), modes.with_autograd():
        return kernels.route(op, tensors, attrs, functools.partial(_unfused, op.layer), training)


def fused(op: LayerOperator, tensors: Tensors, attrs: Attrs) -> Any:
    """The outputs from our kernels, with no regard for autograd, or NotImplemented."""
    route = fused_route(op, tensors, attrs, training=op.role != "forward")
    return NotImplemented if route is None else gpu.module("recurrent").run(op, tensors, attrs, *route)


def vendor_forward(op: LayerOperator, tensors: Tensors, attrs: Attrs) -> Any:
    """The outputs from the vendor's layer, which PyTorch can differentiate."""
    results = vendor_recurrent.run(op.layer, tensors, **without_padded(attrs))
    return results if op.role == "forward" else (*results, op.unfilled_saved(tensors, attrs))


def _unfused(layer: Layer, tensors: Tensors, attrs: Attrs, portable: bool) -> Tensors:
    return layer.by_steps(*tensors, **attrs) if portable else vendor_recurrent.run(layer, tensors, **attrs)


def vendor_backward(layer: Layer, tensors: Tensors, attrs: Attrs) -> Any:
    """A layer's backward operator, by running the vendor's layer again under autograd."""
    count = len(attrs["given"])
    with modes.with_autograd():
        operands = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors[:count]]
        results = vendor_forward(layer.forward, operands, attrs)
        # With no steps at all, some results depend on nothing.
        pairs = [(y, g) for y, g in zip(results, tensors[count + 1 :], strict=True) if y.requires_grad]
        leaves = [x for x in operands if x.requires_grad]
        if not pairs:
            return [torch.zeros_like(x) for x in leaves]
        return torch.autograd.grad([y for y, _ in pairs], leaves, [g for _, g in pairs], materialize_grads=True)
