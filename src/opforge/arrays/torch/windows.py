"""Convolution and pooling as PyTorch's calls, which pad both ends of an axis alike and so need help with the rest."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opforge.ops.windows import Ints

Pads = Sequence[Sequence[int]]


def last_axis_first(pads: Pads) -> list[int]:
    """(before, after) pairs in the order of `functional.pad`."""
    return [width for pair in reversed(pads) for width in pair]


def conv(
    x: Tensor, w: Tensor, bias: Any = None, *, result: Any, strides: Ints, dilations: Ints, groups: int, pads: Pads
) -> Tensor:
    even = [before for before, _ in pads]
    if any(before != after for before, after in pads):
        x, even = functional.pad(x, last_axis_first(pads)), [0] * len(pads)
    return torch.convolution(x, w, bias, strides, even, dilations, False, [0] * len(pads), groups)


def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Any = None,
    *,
    result: Any,
    strides: Ints,
    dilations: Ints,
    groups: int,
    pads: Pads,
    output_padding: Ints,
) -> Tensor:
    zeros = [0] * len(pads)
    whole = torch.convolution(x, w, None, strides, zeros, dilations, True, zeros, groups)
    y = functional.pad(whole, last_axis_first([(0, more) for more in output_padding]))
    for axis, (before, _) in enumerate(pads, 2):
        y = y.narrow(axis, before, result.shape[axis])
    return y if bias is None else y + bias.reshape(-1, *[1] * len(pads))


def max_pool(x: Tensor, *, result: Any, kernel: Ints, strides: Ints, dilations: Ints, pads: Pads) -> Tensor:
    lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    image = _padded(x, pads, lowest)
    if x.is_floating_point() and len(kernel) <= 3 and x.shape[1] != 0:
        pooled: Tensor = getattr(functional, f"max_pool{len(kernel)}d")(image, kernel, strides, 0, dilations)
        return pooled
    return _taps(image, kernel, strides, dilations).amax(tuple(range(-len(kernel), 0)))


def avg_pool(
    x: Tensor, *, result: Any, kernel: Ints, strides: Ints, dilations: Ints, pads: Pads, count_pads: bool
) -> Tensor:
    def means(image: Tensor) -> Tensor:
        image = _padded(image, pads, 0)
        if len(kernel) <= 2 and max(dilations) == 1 and x.shape[1] != 0:
            pooled: Tensor = getattr(functional, f"avg_pool{len(kernel)}d")(image, kernel, strides)
            return pooled
        return _taps(image, kernel, strides, dilations).mean(tuple(range(-len(kernel), 0)))

    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    if count_pads or not any(map(any, pads)):
        return means(wide).to(x.dtype)
    return (means(wide) / means(wide.new_ones(1, 1, *x.shape[2:]))).to(x.dtype)


def _padded(x: Tensor, pads: Pads, value: float) -> Tensor:
    if not any(map(any, pads)):
        return x
    # Unlike `functional.pad`, this takes the value as a number of any type, and int64's lowest is no float.
    padded: Tensor = torch.constant_pad_nd(x, last_axis_first(pads), value)
    return padded


def _taps(x: Tensor, kernel: Ints, strides: Ints, dilations: Ints) -> Tensor:
    """The windows as a view [N, C, *counts, *kernel]."""
    for axis, (width, stride, dilation) in enumerate(zip(kernel, strides, dilations, strict=True), 2):
        x = x.unfold(axis, (width - 1) * dilation + 1, stride)[..., ::dilation]
    return x
