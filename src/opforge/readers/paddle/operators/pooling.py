"""Pooling."""

from typing import Any, Literal

import numpy as np

from opforge import ops
from opforge.core import dims
from opforge.core.errors import ModelError
from opforge.core.types import Tensor
from opforge.ops import windows
from opforge.readers.paddle.arguments import Data, Ints
from opforge.readers.paddle.operators.layouts import Layout, PaddingAlgorithm, channels_first, pads_of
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
        pads, ceil = pads_of(paddings, padding_algorithm, len(kernel_size)), ceil_mode
        if ceil and padding_algorithm == "SAME":
            if any(size < stride for size, stride in zip(kernel_size, strides, strict=True)):
                raise ModelError("ceil_mode with SAME padding is not supported where the stride exceeds the window")
            ceil = False
        window = {"strides": strides, "pads": pads, "ceil_mode": ceil, "keep_outside": True}
        if pooling_type == "max":
            largest = ops.max_pool(x, kernel_size, **window)
            if padding_algorithm == "SAME" or not _may_miss_data(pads, kernel_size, strides, ceil):
                return largest
            return ops.maximum(largest, float(np.finfo(x.dtype).min))
        if exclusive or (padding_algorithm != "SAME" and all(before == after for before, after in pads)):
            return ops.avg_pool(x, kernel_size, count_pads=not exclusive, **window)
        return _uneven_inclusive_average(x, kernel_size, strides, pads, ceil)

    return channels_first(pooled, x, data_format)


def _may_miss_data(pads: Any, kernel: Ints, strides: Ints, ceil_mode: bool) -> bool:
    """Whether a window can lie wholly outside the data. Paddle's maximum of it is the lowest finite number."""
    return any(
        max(before, after + (step - 1) * ceil_mode) >= size
        for (before, after), size, step in zip(pads, kernel, strides, strict=True)
    )


def _uneven_inclusive_average(x: Tensor, kernel: Ints, strides: Ints, pads: Any, ceil_mode: bool) -> Tensor:
    """Paddle's divisor counts only as much padding after the data as there is before it, however much is asked for."""
    sizes = windows.spatial_shape("pool", "x", x)
    if windows.is_same(pads):
        pads = windows.same_pads(pads, sizes, kernel, strides)
    reach = [(before, after + (step - 1) * ceil_mode) for (before, after), step in zip(pads, strides, strict=True)]
    counted = [dims.minimum(before, after) for before, after in reach]
    shape = [before + size + more for size, (before, _), more in zip(sizes, reach, counted, strict=True)]
    rest = [(0, after - more) for (_, after), more in zip(reach, counted, strict=True)]
    mask = windows.pad_spatial(ops.ones((1, 1, *shape), dtype=x.dtype, like=x), rest)
    total, count = (ops.avg_pool(part, kernel, strides=strides) for part in (windows.pad_spatial(x, reach), mask))
    return total / count
