"""Convolutions, pools and resizing, as ONNX's own nodes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opforge import ops
from opforge.backends.common.extremes import extreme
from opforge.backends.common.lowering import Refusal, Rule, Translation, shape_of
from opforge.backends.common.resizing import Scales, grid_sampling, resizing
from opforge.backends.common.rules import vector
from opforge.backends.common.windows import only_padding, pooling, zeros_if_empty
from opforge.backends.onnx.kernels import FLOAT32, FLOATS, Limited
from opforge.core.dims import Size
from opforge.core.graph import Value
from opforge.core.types import Tensor
from opforge.ops.windows import Ints, Pads


def flat_pads(pads: Sequence[Sequence[Size]]) -> list[Size]:
    """ONNX's order: the width before each axis, then the width after each."""
    return [pair[side] for side in (0, 1) for pair in pads]


def _convolution(op_type: str) -> Rule:
    def rule(t: Translation, *inputs: Value, groups: int, pads: Pads, **geometry: Any) -> Tensor:
        more = geometry.get("output_padding", ())
        if any(extra >= stride for extra, stride in zip(more, geometry["strides"], strict=False)):
            return _extended_transpose(*inputs, groups=groups, pads=pads, **geometry)
        x, w, *bias = inputs
        empty = only_padding(t, x, shape_of(w)[2:], geometry["dilations"], pads) if op_type == "Conv" else []
        if t.reports or not empty:
            return t.call(op_type, *inputs, group=groups, pads=flat_pads(pads), **geometry)
        y = zeros_if_empty(t.call(op_type, x, w, group=groups, pads=flat_pads(pads), **geometry), empty)
        return y + ops.expand_dims(bias[0], (0, *range(2, len(shape_of(x))))) if bias else y

    return rule


def _extended_transpose(
    x: Value, w: Value, *bias: Value, pads: Pads, strides: Ints, output_padding: Ints, **attrs: Any
) -> Tensor:
    """ONNX Runtime needs `output_padding` below the stride, so whole strides of it become zeros after `x`."""
    whole, rest = zip(*map(divmod, output_padding, strides), strict=True)
    x = ops.pad(x, [(0, 0), (0, 0), *((0, count) for count in whole)])
    return ops.conv_transpose(x, w, *bias, pads=pads, strides=strides, output_padding=rest, **attrs)


def _max_pool(t: Translation, x: Value, *, kernel: Ints, pads: Pads, **geometry: Ints) -> Tensor:
    return extreme(x, lambda image: t.call("MaxPool", image, kernel_shape=kernel, pads=flat_pads(pads), **geometry))


def _avg_pool(t: Translation, x: Value, *, kernel: Ints, pads: Pads, count_pads: bool, **geometry: Ints) -> Tensor:
    if t.target.opset < 19 and max(geometry.pop("dilations")) > 1:
        raise Refusal("dilations need opset 19 or later")
    return t.call(
        "AveragePool", x, kernel_shape=kernel, pads=flat_pads(pads), count_include_pad=int(count_pads), **geometry
    )


def _resize(t: Translation, x: Value, scales: Scales, *, mode: str, coordinates: str, **how: Any) -> Any:
    if coordinates == "half_pixel_symmetric" and t.target.opset < 19:
        return NotImplemented
    attributes: dict[str, Any] = {"mode": mode, "coordinate_transformation_mode": coordinates}
    if mode == "nearest":
        attributes["nearest_mode"] = how["nearest"]
    elif mode == "cubic":
        attributes |= {"cubic_coeff_a": how["cubic_a"], "exclude_outside": int(how["exclude_outside"])}
    if scales is not None:
        return t.call("Resize", x, None, np.array(scales, np.float32), **attributes)
    sizes = shape_of(t.node.outputs[0])
    if t.target.opset < 18:
        return t.call("Resize", x, None, None, vector(sizes), **attributes)
    return t.call("Resize", x, None, None, vector(sizes[2:]), axes=list(range(2, len(sizes))), **attributes)


def _grid_sample(t: Translation, x: Value, grid: Tensor, padding: str, align_corners: bool) -> Tensor:
    mode = "linear" if t.target.opset >= 20 else "bilinear"
    return t.call("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=int(align_corners))


RULES: dict[str, Rule] = {
    "conv": Limited(FLOAT32, _convolution("Conv")),
    "conv_transpose": Limited(FLOAT32, _convolution("ConvTranspose")),
    "max_pool": Limited((*FLOATS, "int8", "uint8"), pooling(_max_pool)),
    "avg_pool": Limited(FLOAT32, pooling(_avg_pool)),
    "grid_sample": grid_sampling(_grid_sample),
    "resize": resizing(_resize),
}
