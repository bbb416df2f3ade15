"""Pooling."""

from typing import Any, Literal

import numpy as np

from opforge import ops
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


@reads("max_pool2d_with_index", results="Out Mask", kernel_size="ksize")
@reads("pool2d pool3d", kernel_size="ksize")
def pool(
    x: Data,
    kernel_size: Ints,
    *,
    strides: Ints,
    paddings: Ints,
    ceil_mode: bool = False,
    exclusive: bool = True,
    data_format: Layout = "NCHW",
    pooling_type: Literal["max", "avg"] = "max",
    global_pooling: bool = False,
    adaptive: bool = False,
    padding_algorithm: PaddingAlgorithm = "EXPLICIT",
) -> Tensor:
    def pooled(x: Tensor) -> Tensor:
        if global_pooling or adaptive:
            function = ops.adaptive_max_pool if pooling_type == "max" else ops.adaptive_avg_pool
            return function(x, 1 if global_pooling else kernel_size)
        if padding_algorithm == "SAME":
            if ceil_mode and any(size < stride for size, stride in zip(kernel_size, strides, strict=True)):
                raise ModelError("ceil_mode with SAME padding is not supported where the stride exceeds the window")
            return _pool_same(x, kernel_size, strides, pooling_type, exclusive)
        pads = pads_of(paddings, padding_algorithm, len(kernel_size))
        found = windows_of(windows.spatial_shape("pool", "x", x), kernel_size, strides, pads, ceil_mode)
        reach = [axis.pads for axis in found]
        may_miss_data = any(max(pair) >= size for pair, size in zip(reach, kernel_size, strict=True))
        if pooling_type == "max":
            y = ops.max_pool(x, kernel_size, strides=strides, pads=reach)
            # Paddle's maximum of a window without data is the lowest finite number.
            y = ops.maximum(y, float(np.finfo(x.dtype).min)) if may_miss_data else y
        elif (exclusive or not any(before for before, _ in pads)) and not may_miss_data:
            y = ops.avg_pool(x, kernel_size, strides=strides, pads=reach)
        elif not exclusive and all(after <= before for before, after in reach):
            y = ops.avg_pool(x, kernel_size, strides=strides, pads=reach, count_pads=True)
        else:
            y = _average(x, kernel_size, strides, reach, exclusive)
        return without_spare_windows(y, found)

    return channels_first(pooled, x, data_format)


def _pool_same(x: Tensor, kernel: Ints, strides: Ints, pooling_type: str, exclusive: bool) -> Tensor:
    if pooling_type == "avg" and not exclusive:
        pads = windows.same_pads("same_upper", windows.spatial_shape("pool", "x", x), kernel, strides)
        return _average(x, kernel, strides, pads, exclusive)
    return (ops.max_pool if pooling_type == "max" else ops.avg_pool)(x, kernel, strides=strides, pads="same_upper")


def _average(x: Tensor, kernel: Ints, strides: Ints, pads: Any, exclusive: bool) -> Tensor:
    """With Paddle's own divisor, which counts as much padding after the data as there is before it.

    It is negative for a window that starts past the end, whose average is therefore 0.
    """
    y = ops.avg_pool(windows.pad_spatial(x, pads), kernel, strides=strides)
    for axis, (width, stride, (before, _)) in enumerate(zip(kernel, strides, pads, strict=True), 2):
        counted = 0 if exclusive else before
        starts = ops.arange(y.shape[axis], like=x) * stride - before
        divisor = ops.minimum(starts + width, x.shape[axis] + counted) - ops.maximum(starts, -counted)
        y = y * ops.expand_dims(width / ops.astype(divisor, x.dtype), range(1, x.ndim - axis))
    return y
