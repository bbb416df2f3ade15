"""Recurrent layers from PyTorch's fused one-way layer, which is cuDNN's on an NVIDIA card, with no packing.

It runs on any device, and autograd differentiates it piece by piece.
"""

import functools
from typing import Any

import torch

from opforge.core.types import Tensor
from opforge.ops.recurrent.cells import Cell
from opforge.ops.recurrent.composed import from_one_way_layers, step_by_step
from opforge.ops.recurrent.signature import Operands


def run(cell: Cell, operands: Operands, *, seq_axis: int, reverse: bool, **options: Any) -> tuple[Tensor, ...]:
    """The results of a call that inference has accepted, in float32 or float64 and with autocast off.

    In float16 the weights that freeze LSTM's cell state would overflow.
    """
    # The fused layers refuse empty input, and have no GRU that resets before the product.
    if 0 in operands.x.shape or not options.get("reset_after", True):
        return step_by_step(cell, operands, seq_axis=seq_axis, reverse=reverse, **options)
    one_way = functools.partial(_one_way, cell, seq_axis)
    return from_one_way_layers(cell, operands, one_way, seq_axis=seq_axis, reverse=reverse)


def _one_way(cell: Cell, seq_axis: int, layer: Operands) -> tuple[Tensor, ...]:
    x, (_, width, hidden) = layer.x, layer.w_hh.shape
    given = [getattr(layer, name) for name in cell.states]
    states = [x.new_zeros((1, x.shape[1 - seq_axis], hidden)) if s is None else s.contiguous() for s in given]
    weights = _in_one_buffer(
        [layer.w_ih[0], layer.w_hh[0], *[x.new_zeros(width) if b is None else b[0] for b in (layer.b_ih, layer.b_hh)]]
    )
    # cuDNN keeps what its backward pass needs only in training mode.
    training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *states, *weights))
    results: tuple[Tensor, ...] = getattr(torch, cell.name)(
        x,
        states if len(states) > 1 else states[0],
        weights,
        has_biases=True,
        num_layers=1,
        dropout=0.0,
        train=training,
        bidirectional=False,
        batch_first=seq_axis == 1,
    )
    return results


def _in_one_buffer(weights: list[Tensor]) -> list[Tensor]:
    """cuDNN reads a layer's weights and both biases from one buffer; otherwise PyTorch warns, and makes one."""
    parts = torch.split(torch.cat([weight.reshape(-1) for weight in weights]), [weight.numel() for weight in weights])
    return [part.view(weight.shape) for part, weight in zip(parts, weights, strict=True)]
