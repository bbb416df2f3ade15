"""Built-in layers from PyTorch's fused one-way layer, which is cuDNN's on an NVIDIA card, with no packing.

It runs on any device, and autograd differentiates it piece by piece.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from opforge.core.types import Tensor
from opforge.ops.recurrent.built_in import BuiltInLayer
from opforge.ops.recurrent.cells import BuiltIn
from opforge.ops.recurrent.fused import from_one_way_layers
from opforge.ops.recurrent.layer import Layer
from opforge.ops.recurrent.signature import Operands

# cuDNN's limit for one call.
MOST_STEPS = 65_535


def run(layer: Layer, inputs: Sequence[Tensor], **attrs: Any) -> Sequence[Tensor]:
    """The results of a call that inference has accepted, with autocast off."""
    # The fused layers refuse empty input, and have no GRU that resets before the product.
    if not isinstance(layer, BuiltInLayer) or 0 in inputs[0].shape or not attrs.get("reset_after", True):
        return layer.by_steps(*inputs, **attrs)
    if not (layer.has_runtime_node(attrs) and layer.is_trainable_on_padding(attrs)):
        results: Sequence[Tensor] = layer.decompose(*inputs, **attrs)
        return results
    function = getattr(torch, f"rnn_{attrs['activation']}" if "activation" in attrs else layer.name)
    dtype, operands = inputs[0].dtype, Operands.of(inputs, attrs["given"])
    if "products" in attrs:
        half = getattr(torch, attrs["products"])
        operands = Operands(*[x.to(half) if x is not None and x.is_floating_point() else x for x in operands])
    one_way, how = (
        functools.partial(_one_way, layer.built_in, function),
        {name: attrs[name] for name in ("seq_axis", "reverse")},
    )
    return [result.to(dtype) for result in from_one_way_layers(layer.built_in, operands, one_way, **how)]


def _one_way(cell: BuiltIn, function: Any, layer: Operands) -> tuple[Tensor, ...]:
    x, (_, width, hidden) = layer.x, layer.w_hh.shape
    given = [getattr(layer, name) for name in cell.states]
    states = [x.new_zeros((1, x.shape[1], hidden)) if s is None else s.contiguous() for s in given]
    weights = _in_one_buffer(
        [layer.w_ih[0], layer.w_hh[0], *[x.new_zeros(width) if b is None else b[0] for b in (layer.b_ih, layer.b_hh)]]
    )
    # cuDNN keeps what its backward pass needs only in training mode.
    training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *states, *weights))
    options = {"has_biases": True, "num_layers": 1, "dropout": 0.0, "bidirectional": False, "batch_first": False}
    outputs = []
    for part in x.split(MOST_STEPS):
        y, *states = function(part, states if len(states) > 1 else states[0], weights, train=training, **options)
        outputs.append(y)
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0], *states


def _in_one_buffer(weights: list[Tensor]) -> list[Tensor]:
    """cuDNN reads a layer's weights and both biases from one buffer; otherwise PyTorch warns, and makes one."""
    parts = torch.split(torch.cat([weight.reshape(-1) for weight in weights]), [weight.numel() for weight in weights])
    return [part.view(weight.shape) for part, weight in zip(parts, weights, strict=True)]
