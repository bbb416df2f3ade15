"""Convolution and its transpose. With SAME padding Paddle ignores the dilation."""

import functools

from opforge import ops
from opforge.core import dims
from opforge.core.errors import ModelError
from opforge.core.types import Tensor
from opforge.ops import windows
from opforge.readers.paddle.arguments import Data, Ints
from opforge.readers.paddle.operators.layouts import (
    Layout,
    PaddingAlgorithm,
    channels_first,
    pads_of,
    windows_of,
    without_spare_windows,
)
from opforge.readers.paddle.table import reads


@reads("conv2d depthwise_conv2d conv3d", results="Output", x="Input")
def conv(
    x: Data,
    filter: Data,
    *,
    strides: Ints,
    paddings: Ints,
    padding_algorithm: PaddingAlgorithm = "EXPLICIT",
    dilations: Ints = (),
    groups: int = 1,
    data_format: Layout = "NCHW",
) -> Tensor:
    kernel = windows.spatial_shape("conv", "filter", filter)
    pads = pads_of(paddings, padding_algorithm, len(kernel))
    spread = dilations if dilations and padding_algorithm != "SAME" else (1,) * len(kernel)
    convolve = functools.partial(ops.conv, strides=strides, dilations=spread, groups=groups)

    def convolved(x: Tensor) -> Tensor:
        if padding_algorithm == "SAME" or dims.symbols_of(kernel):
            return convolve(x, filter, pads=pads)
        found = windows_of(windows.spatial_shape("conv", "x", x), windows.spans_of(kernel, spread), strides, pads)
        return without_spare_windows(convolve(x, filter, pads=[axis.pads for axis in found]), found)

    return channels_first(convolved, x, data_format)


@reads("conv2d_transpose depthwise_conv2d_transpose", results="Output", x="Input")
def conv_transpose(
    x: Data,
    filter: Data,
    output_size: Ints = (),
    *,
    strides: Ints,
    paddings: Ints,
    output_padding: Ints = (),
    padding_algorithm: PaddingAlgorithm = "EXPLICIT",
    dilations: Ints = (1, 1),
    groups: int = 1,
    data_format: Layout = "NCHW",
) -> Tensor:
    def transposed(x: Tensor) -> Tensor:
        sizes, kernel = (windows.spatial_shape("conv2d_transpose", "an operand", t) for t in (x, filter))
        pads, spread = pads_of(paddings, padding_algorithm, len(kernel)), dilations
        if padding_algorithm == "SAME":
            # This is the padding that a convolution of `x` would have, so the result is not `size * stride`.
            pads, spread = windows.same_pads(pads, sizes, kernel, strides), (1,) * len(kernel)
        extra: tuple[dims.Size, ...] = output_padding
        if output_size:
            parts = zip(output_size, sizes, strides, windows.spans_of(kernel, spread), pads, strict=True)
            extra = tuple([want - (size - 1) * stride - span + sum(pair) for want, size, stride, span, pair in parts])
        if dims.symbols_of((extra, tuple(pads))):
            raise ModelError("output_size, and SAME padding with a stride, need an input of known height and width")
        return ops.conv_transpose(
            x, filter, strides=strides, pads=pads, dilations=spread, groups=groups, output_padding=extra or 0
        )

    return channels_first(transposed, x, data_format)
