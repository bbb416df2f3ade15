"""Matrix products, convolution, pooling and normalisation."""

from collections.abc import Callable
from typing import Any

from opforge import ops
from opforge.core import dims, dtypes
from opforge.core.conditions import require_equal
from opforge.core.errors import ModelError, ShapeError
from opforge.core.graph import Value
from opforge.core.types import Shape, Tensor, check_axis, known_shape, require_rank
from opforge.ops import windows
from opforge.ops.broadcasting import BROADCAST_TO
from opforge.ops.operands import widened_tensor
from opforge.readers.onnx.site import Converter, Site, plain


def _gemm(site: Site, a: Value, b: Value, c: Value | None) -> Tensor:
    alpha, beta, dtype = site.attrs["alpha"], site.attrs["beta"], a.dtype
    require_rank("B", b.type, 2)
    a = ops.matrix_transpose(a) if site.attrs["transA"] and a.ndim != 1 else a
    y = ops.matmul(a, ops.transpose(b, (1, 0)) if site.attrs["transB"] else b)
    y = y if alpha == 1 else y * alpha
    if c is not None and beta != 0:
        if y.shape is not None:
            BROADCAST_TO.output_types([c.type], {"shape": y.shape})  # C may not enlarge the result.
        y = y + (c if beta == 1 else c * beta)
    return ops.astype(y, dtype)


def _window(site: Site, rank: int) -> dict[str, Any]:
    """The attributes that convolution and pooling share."""
    mode = site.attrs.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "")
    flat = site.attrs.get("pads") or [0] * (2 * rank)
    if len(flat) != 2 * rank:
        raise ModelError(f"pads has {len(flat)} entries for {rank} spatial axes")
    if mode not in ("NOTSET", "") and any(flat):
        raise ModelError(f"pads cannot be combined with auto_pad={mode}")
    pads = mode.lower() if mode.startswith("SAME") else list(zip(flat[:rank], flat[rank:], strict=True))
    return {"pads": pads, "strides": site.attrs.get("strides") or 1, "dilations": site.attrs.get("dilations") or 1}


def filter_arguments(site: Site, w: Value) -> dict[str, Any]:
    kernel = windows.spatial_shape("conv", "W", w)
    declared = site.attrs.get("kernel_shape") or kernel
    message = f"kernel_shape={declared} does not match W, which is {w.type}"
    require_equal(len(declared), len(kernel), message)
    for stated, actual in zip(declared, kernel, strict=True):
        require_equal(stated, actual, message)
    return _window(site, len(kernel)) | {"groups": site.attrs["group"]}


def _conv_transpose(site: Site, x: Value, w: Value, bias: Value | None) -> Tensor:
    arguments = filter_arguments(site, w) | {"output_padding": site.attrs.get("output_padding") or 0}
    wanted = site.attrs.get("output_shape")
    if wanted:
        arguments |= _padding_for(wanted, x, w, arguments)
    return ops.conv_transpose(x, w, bias, **arguments)


def _padding_for(wanted: list[int], x: Value, w: Value, arguments: dict[str, Any]) -> dict[str, Any]:
    """The padding at which a transposed convolution has these spatial sizes."""
    full: Shape = ops.conv_transpose(x, w, **arguments | {"pads": 0}).shape[2:]
    if dims.symbols_of(full) or len(wanted) not in (len(full), len(full) + 2):
        raise ModelError(f"output_shape={wanted} needs an input of that many known spatial sizes, got {x.type}")
    totals = [int(size) - target for size, target in zip(full, wanted[-len(full) :], strict=True)]
    extra = windows.per_axis("conv_transpose", "output_padding", arguments["output_padding"], len(full), least=0)
    mode = "same_upper" if arguments["pads"] == "same_upper" else "same_lower"
    return {
        "pads": [windows.split_padding(max(total, 0), mode) for total in totals],
        "output_padding": [more - min(total, 0) for more, total in zip(extra, totals, strict=True)],
    }


def _pool_arguments(site: Site) -> dict[str, Any]:
    kernel = site.attrs["kernel_shape"]
    # With auto_pad, the specification's formulas give the same size in either mode.
    ceil_mode = bool(site.attrs.get("ceil_mode")) and site.attrs["auto_pad"] != "VALID"
    return _window(site, len(kernel)) | {"kernel": kernel, "ceil_mode": ceil_mode}


def _max_pool(site: Site, x: Value) -> Tensor:
    # It orders only the second output, the indices, which is refused.
    site.attrs.ignore("storage_order")
    return ops.max_pool(x, **_pool_arguments(site))


def _average_pool(site: Site, x: Value) -> Tensor:
    arguments, count_pads = _pool_arguments(site), bool(site.attrs["count_include_pad"])
    # Does what a last window overhangs count? PyTorch, which the specification cites, says no but has no dilations.
    # With them, ONNX Runtime 1.32 says no and the node tests of ONNX 1.24 say yes.
    if count_pads and arguments["ceil_mode"] and any(step != 1 for step in site.attrs.get("dilations", ())):
        raise ModelError("dilations cannot be combined with both ceil_mode and count_include_pad: runtimes disagree")
    return ops.avg_pool(x, count_pads=count_pads, **arguments)


def _global_pool(function: Callable[..., Tensor]) -> Converter:
    def convert(site: Site, x: Value) -> Tensor:
        axes = range(2, len(known_shape("global pooling", x)))
        return function(x, axes, keepdims=True) if axes else x

    return convert


def _batch_norm(site: Site, x: Value, scale: Value, bias: Value, mean: Value, variance: Value) -> Tensor:
    site.attrs.ignore("momentum")
    # A vector is a batch of one channel.
    operands = (ops.expand_dims(x, 1) if x.ndim == 1 else x, mean, variance, scale, bias)
    dtype = x.dtype
    if any(operand.dtype != dtype for operand in operands):
        dtype = dtypes.as_dtype("float64" if any(operand.dtype.itemsize == 8 for operand in operands) else "float32")
    y = ops.batch_norm(*[ops.astype(operand, dtype) for operand in operands], epsilon=site.attrs["epsilon"])
    return ops.astype(ops.squeeze(y, 1) if x.ndim == 1 else y, x.dtype)


def _trailing_mean(x: Tensor, axis: int) -> Tensor:
    rank = len(known_shape("normalisation", x))
    return ops.mean(x, range(check_axis("axis", axis, rank), rank), keepdims=True)


def layer_statistics(x: Tensor, axis: int, epsilon: float) -> list[Tensor]:
    """The mean and the inverse of the deviation over the axes from `axis` on, as float32."""
    wide = ops.astype(x, "float32")
    mean = _trailing_mean(wide, axis)
    return [mean, 1 / ops.sqrt(_trailing_mean(ops.square(wide - mean), axis) + epsilon)]


def _layer_norm(site: Site, x: Value, scale: Value, bias: Value | None) -> list[Tensor]:
    axis, epsilon = site.attrs["axis"], site.attrs["epsilon"]
    y = ops.layer_norm(x, scale, bias, axis=axis, epsilon=epsilon)
    return [y, *layer_statistics(x, axis, epsilon)] if any(site.wanted[1:]) else [y]


def rms_norm(x: Tensor, scale: Value, axis: int, epsilon: float) -> tuple[Tensor, Tensor]:
    """The result, in the dtype of `scale`, and the inverse of the root mean square."""
    wide = widened_tensor(x)
    inverse = 1 / ops.sqrt(_trailing_mean(ops.square(wide), axis) + epsilon)
    BROADCAST_TO.output_types([scale.type], {"shape": x.shape})  # The scale may not enlarge the result.
    return ops.astype(wide * inverse * widened_tensor(scale), scale.dtype), inverse


def _instance_norm(site: Site, x: Value, scale: Value, bias: Value) -> Tensor:
    shape = known_shape("instance normalisation", x)
    if len(shape) < 3:
        raise ShapeError(f"the input must have rank 3 or more, got {x.type}")
    per_channel = (shape[1], *[1] * (len(shape) - 2))
    scale, bias = (ops.reshape(part, per_channel, allowzero=True) for part in (scale, bias))
    return ops.layer_norm(x, scale, bias, axis=2, epsilon=site.attrs["epsilon"])


CONVERTERS: dict[str, Converter] = {
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Conv": lambda site, x, w, bias: ops.conv(x, w, bias, **filter_arguments(site, w)),
    "ConvTranspose": _conv_transpose,
    "Gemm": _gemm,
    "GlobalAveragePool": _global_pool(ops.mean),
    "GlobalMaxPool": _global_pool(ops.max),
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    "MatMul": plain(ops.matmul),
    "MaxPool": _max_pool,
    "RMSNormalization": lambda site, x, scale: rms_norm(x, scale, site.attrs["axis"], site.attrs["epsilon"])[0],
}
