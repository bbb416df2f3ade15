"""Convolutions, pools and resizing, as OpenVINO's own nodes."""

import math
from typing import Any

import numpy as np

from opforge import ops
from opforge.backends.common.extremes import extreme
from opforge.backends.common.lowering import Refusal, Rule, Translation, shape_of
from opforge.backends.common.resizing import Scales, grid_sampling, resizing
from opforge.backends.common.rules import vector
from opforge.backends.common.windows import only_padding, pooling, zeros_if_empty
from opforge.core import dims
from opforge.core.graph import Value
from opforge.core.types import Tensor, replace_axis
from opforge.ops.windows import Pads

_CHANNEL_BLOCK = 16
# For a spatial axis of size 1.
_NEUTRAL = {"strides": 1, "dilations": 1, "pads": (0, 0), "output_padding": 0}


def _window(pads: Pads, **geometry: Any) -> dict[str, Any]:
    before, after = zip(*pads, strict=True)
    lists = {key: list(sizes) for key, sizes in (geometry | {"pads_begin": before, "pads_end": after}).items()}
    return lists | {"auto_pad": "explicit"}


def _spoils_zeros(t: Translation, x: Value) -> bool:
    """Whether arithmetic since the last layer can turn a zero into an infinity or NaN."""
    pending, seen = [x], {x}
    while pending:
        call = t.call_behind(pending.pop())
        if call is None or "Convolution" in call.op_type or call.op_type == "MatMul":
            continue
        if call.op_type in ("Divide", "Log", "Power", "Select", "Sqrt"):
            return True
        new = {each for each in call.inputs if each is not None and each.dtype == x.dtype} - seen
        pending, seen = [*pending, *new], seen | new
    return False


def _convolution(op_type: str) -> Rule:
    def rule(t: Translation, x: Value, w: Value, bias: Value | None = None, *, groups: int, **geometry: Any) -> Tensor:
        if dims.symbols_of(w.shape):
            raise Refusal(f"the shape of w must be known, got {w.type}")
        # The kernels need the number of channels, which only `w` may tell.
        channels = shape_of(w)[1] * groups if op_type == "Convolution" else shape_of(w)[0]
        x = x if shape_of(x)[1] == channels else ops.reshape(x, replace_axis(shape_of(x), 1, channels), allowzero=True)
        kernel = shape_of(w)[2:]
        if op_type != "Convolution" and len(kernel) == 1 and channels % _CHANNEL_BLOCK and _spoils_zeros(t, x):
            # With one spatial axis, OpenVINO 2026.5 also multiplies the entries that fill the last block of channels,
            # so an infinity there makes every result NaN.
            flat = {key: (_NEUTRAL[key], *sizes) for key, sizes in geometry.items()}
            y = ops.conv_transpose(ops.expand_dims(x, 2), ops.expand_dims(w, 2), bias, groups=groups, **flat)
            return ops.squeeze(y, 2)
        if groups > 1:
            w = ops.reshape(w, replace_axis(shape_of(w), 0, groups, shape_of(w)[0] // groups))
        y = t.call(op_type if groups == 1 else f"Group{op_type}", x, w, **_window(**geometry))
        if op_type == "Convolution":
            y = zeros_if_empty(y, only_padding(t, x, kernel, geometry["dilations"], geometry["pads"]))
        return y if bias is None else y + ops.expand_dims(bias, (0, *range(2, len(shape_of(x)))))

    return rule


def _max_pool(t: Translation, x: Value, **geometry: Any) -> Tensor:
    shape = t.node.outputs[0].shape
    attributes = _window(**geometry) | {"rounding_type": "floor", "index_element_type": np.dtype(np.int64), "axis": 0}
    return extreme(x, lambda image: t.emit("MaxPool", [image], attributes, [(x.dtype, shape), (np.int64, shape)])[0])


def _avg_pool(t: Translation, x: Value, *, count_pads: bool, **geometry: Any) -> Tensor:
    return t.call("AvgPool", x, rounding_type="floor", **_window(**geometry), **{"exclude-pad": not count_pads})


def _resize(t: Translation, x: Value, scales: Scales, *, mode: str, coordinates: str, **how: Any) -> Any:
    # With other scales, a position can fall a last bit to either side of the border between two nearest elements.
    is_exact = scales is not None and coordinates != "align_corners" and all(math.frexp(s)[0] == 0.5 for s in scales)
    if coordinates == "half_pixel_symmetric" or how["exclude_outside"] or (mode == "nearest" and not is_exact):
        return NotImplemented
    shape = shape_of(t.node.outputs[0])
    return t.call(
        "Interpolate",
        x,
        vector(shape[2:]) if scales is None else np.array(scales[2:], np.float32),
        vector(range(2, len(shape))),
        mode="linear_onnx" if mode == "linear" else mode,
        shape_calculation_mode="sizes" if scales is None else "scales",
        coordinate_transformation_mode=coordinates,
        nearest_mode=how["nearest"],
        cube_coeff=how["cubic_a"],
        antialias=False,
        pads_begin=[0] * len(shape),
        pads_end=[0] * len(shape),
    )


def _grid_sample(t: Translation, x: Value, grid: Tensor, padding: str, align_corners: bool) -> Tensor:
    return t.call("GridSample", x, grid, mode="bilinear", padding_mode=padding, align_corners=align_corners)


RULES: dict[str, Rule] = {
    "conv": _convolution("Convolution"),
    "conv_transpose": _convolution("ConvolutionBackpropData"),
    "max_pool": pooling(_max_pool),
    "avg_pool": pooling(_avg_pool),
    "grid_sample": grid_sampling(_grid_sample),
    "resize": resizing(_resize),
}
