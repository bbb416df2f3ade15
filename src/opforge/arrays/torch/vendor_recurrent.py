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


def run(layer: Layer, inputs: Sequence[Tensor], **attrs: Any) -> Sequence[Tensor]:
    """The results of a call that inference has accepted, in float32 or float64 and with autocast off.

    In float16 the weights that freeze LSTM's cell state would overflow.
    """
    # The fused layers refuse empty input, and have no GRU that resets before the product.
    if not isinstance(layer, BuiltInLayer) or 0 in inputs[0].shape or not attrs.get("reset_after", True):
        return layer.by_steps(*inputs, **attrs)
    if not (layer.has_runtime_node(attrs) and layer.is_trainable_on_padding(attrs)):
        results: Sequence[Tensor] = layer.decompose(*inputs, **attrs)
        return results
    function = getattr(torch, f"rnn_{attrs['activation']}" if "activation" in attrs else layer.name)
    one_way, operands = functools.partial(_one_way, layer.built_in, function), Operands.of(inputs, attrs["given"])
    return from_one_way_layers(layer.built_in, operands, one_way, seq_axis=attrs["seq_axis"], reverse=attrs["reverse"])


def _one_way(cell: BuiltIn, function: Any, layer: Operands) -> tuple[Tensor, ...]:
    x, (_, width, hidden) = layer.x, layer.w_hh.shape
    given = [getattr(layer, name) for name in cell.states]
    states = [x.new_zeros((1, x.shape[1], hidden)) if s is None else s.contiguous() for s in given]
    weights = _in_one_buffer(
        [layer.w_ih[0], layer.w_hh[0], *[x.new_zeros(width) if b is None else b[0] for b in (layer.b_ih, layer.b_hh)]]
    )
    # cuDNN keeps what its backward pass needs only in training mode.
    training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *states, *weights))
    results: tuple[Tensor, ...] = function(
        x,
        states if len(states) > 1 else states[0],
        weights,
        has_biases=True,
        num_layers=1,
        dropout=0.0,
        train=training,
        bidirectional=False,
        batch_first=False,
    )
    return results


def _in_one_buffer(weights: list[Tensor]) -> list[Tensor]:
    """cuDNN reads a layer's weights and both biases from one buffer; otherwise PyTorch warns, and makes one."""
    parts = torch.split(torch.cat([weight.reshape(-1) for weight in weights]), [weight.numel() for weight in weights])
    return [part.view(weight.shape) for part, weight in zip(parts, weights, strict=True)]
