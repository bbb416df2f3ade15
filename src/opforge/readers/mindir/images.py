"""Convolution, batch normalisation and pooling. A window's sizes may or may not have entries for batch and channels."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from opforge import ops
from opforge.core.errors import ModelError
from opforge.core.types import Tensor, known_shape
from opforge.ops import windows
from opforge.readers.mindir.arguments import ANY, Unavailable, known, require_channels_first
from opforge.readers.mindir.schema import argument_dtype
from opforge.readers.windows import positions_of_maxima

# By name, or by number where they are inputs.
_PAD_MODES = {"pad": "pad", "calculated": "pad", "same": "same", "valid": "valid", 0: "pad", 1: "same", 2: "valid"}
_STATISTIC = Unavailable("a result of BatchNorm other than the first")
# The `argmax_type` of MaxPoolWithArgmaxV2, in ONNX's first numbering.
_INDEX_DTYPES = {3: "int32", 4: "int64"}


def _spatial(x: Tensor, sizes: Any) -> Any:
    rank = len(known_shape("a window", x)) - 2
    return sizes if isinstance(sizes, int) else sizes * rank if len(sizes) == 1 else sizes[-rank:]


def _pads(pad_mode: Any, amounts: Sequence[int]) -> Any:
    """`amounts` has the padding before and after each spatial axis."""
    mode = _PAD_MODES.get(pad_mode.lower() if isinstance(pad_mode, str) else pad_mode)
    if mode is None:
        raise ModelError(f"pad_mode={pad_mode!r} is not supported")
    return (
        list(zip(amounts[::2], amounts[1::2], strict=True)) if mode == "pad" else "same_upper" if mode == "same" else 0
    )


def _conv(
    x: Tensor,
    w: Tensor,
    *,
    pad_mode: Any,
    pad: Sequence[int],
    stride: Any,
    dilation: Any,
    group: int,
    format: Any = "NCHW",
) -> Tensor:
    require_channels_first(format)
    strides, dilations = _spatial(x, stride), _spatial(x, dilation)
    return ops.conv(x, w, strides=strides, pads=_pads(pad_mode, pad), dilations=dilations, groups=group)


def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    is_training: bool = False,
    epsilon: float = 1e-5,
    momentum: float = 0.1,
    format: Any = "NCHW",
) -> tuple[Any, ...]:
    """`momentum` only moves the stored statistics. They stay in float32 where `x` is float16."""
    require_channels_first(format)
    wide = ops.astype(x, scale.dtype)
    if is_training:
        axes = (0, *range(2, len(known_shape("BatchNorm", x))))
        centre = ops.mean(wide, axis=axes, keepdims=True)
        mean, variance = ops.reshape(centre, (-1,)), ops.mean(ops.square(wide - centre), axis=axes)
    return ops.astype(ops.batch_norm(wide, mean, variance, scale, bias, epsilon=epsilon), x.dtype), *[_STATISTIC] * 4


def _max_pool(
    x: Tensor,
    kernel_size: Any,
    strides: Any,
    pad_mode: Any,
    format: Any = "NCHW",
    *,
    pad_list: Sequence[int] = (),
    ceil_mode: bool = False,
) -> Tensor:
    require_channels_first(format)
    pads = _pads(pad_mode, pad_list)
    return ops.max_pool(x, _spatial(x, kernel_size), strides=_spatial(x, strides), pads=pads, ceil_mode=bool(ceil_mode))


def _avg_pool(
    x: Tensor,
    kernel_size: Any,
    strides: Any,
    pad_mode: Any,
    format: Any = "NCHW",
    *,
    pad: Sequence[int] = (),
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    divisor_override: int = 0,
) -> Tensor:
    require_channels_first(format)
    kernel, strides, pads = _spatial(x, kernel_size), _spatial(x, strides), _pads(pad_mode, pad)
    y = ops.avg_pool(x, kernel, strides=strides, pads=pads, ceil_mode=ceil_mode, count_pads=count_include_pad)
    if not divisor_override:
        return y
    # With zeros wherever a window reaches, each mean is a sum over the whole kernel.
    if windows.is_same(pads):
        sums = ops.avg_pool(x, kernel, strides=strides, pads=pads, count_pads=True)
    else:
        pairs = windows.explicit_pads("AvgPool3D", pads, len(kernel))
        reach = [(before, after + stride - 1) for (before, after), stride in zip(pairs, strides, strict=True)]
        sums = ops.avg_pool(windows.pad_spatial(x, reach), kernel, strides=strides)[tuple(map(slice, y.shape))]
    return sums * (math.prod(kernel) / divisor_override)


def _max_pool_with_indices(
    x: Tensor,
    *,
    strides: Any,
    pads: Any,
    dilation: Any,
    ceil_mode: bool,
    argmax_type: Any,
    kernel_size: Any = None,
    ksize: Any = None,
    format: Any = "NCHW",
) -> tuple[Tensor, Tensor]:
    require_channels_first(format)
    kernel, strides, pads, dilations = (_spatial(x, each) for each in (kernel_size or ksize, strides, pads, dilation))
    y = ops.max_pool(x, kernel, strides=strides, pads=pads, dilations=dilations, ceil_mode=ceil_mode)
    indices = positions_of_maxima(x, y, kernel, strides, pads, dilations)
    return y, ops.astype(indices, _INDEX_DTYPES.get(argmax_type) or argument_dtype(argmax_type))


def _adaptive_sizes(x: Tensor, output_size: Any) -> list[Any]:
    sizes = known(output_size)
    own = known_shape("an adaptive pool", x)[-len(sizes) :]
    return [n if size in (-1, None) else size for size, n in zip(sizes, own, strict=True)]


def _adaptive(pool: Callable[[Tensor, Any], Tensor], x: Tensor, output_size: Any) -> Tensor:
    """The batch axis may be missing."""
    sizes = _adaptive_sizes(x, output_size)
    return pool(x, sizes) if x.ndim == len(sizes) + 2 else pool(x[None], sizes)[0]


CONVERTERS: dict[str, Callable[..., Any]] = {
    "Conv2D": _conv,
    "Conv3D": _conv,
    "BatchNorm": _batch_norm,
    "MaxPool": _max_pool,
    "MaxPool3D": _max_pool,
    "MaxPoolWithArgmaxV2": _max_pool_with_indices,
    "MaxPool3DWithArgmax": _max_pool_with_indices,
    "AvgPool": _avg_pool,
    "AvgPool3D": _avg_pool,
    "AdaptiveAvgPool2D": lambda x, output_size: _adaptive(ops.adaptive_avg_pool, x, output_size),
    "AdaptiveMaxPool2D": lambda x, output_size: (
        _adaptive(ops.adaptive_max_pool, x, output_size),
        Unavailable("the indices of AdaptiveMaxPool2D"),
    ),
    "Pad": lambda x, paddings: ops.pad(x, known(paddings)),
}

_CONV = {"mode": 1, "offset_x": 0} | dict.fromkeys(
    ("kernel_size", "out_channel", "pad_list", "groups", "strides", "dilations"), ANY
)
FIXED_ATTRIBUTES: dict[str, dict[str, Any]] = {"Conv2D": _CONV, "Conv3D": _CONV, "AvgPool3D": {"pad_list": ANY}}
