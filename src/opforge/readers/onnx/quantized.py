"""Quantised models: ONNX's operators, and ONNX Runtime's LSTM."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opforge import ops
from opforge.core.conditions import require_equal
from opforge.core.dtypes import DType
from opforge.core.errors import ModelError
from opforge.core.graph import Value
from opforge.core.types import Tensor, known_shape, require_rank
from opforge.ops.quantized.linear import dequantize, dynamic_quantize, quantize
from opforge.ops.quantized.lstm import QUANTIZED_LSTM, quantized_lstm, real_weights
from opforge.ops.quantized.products import conv_integer, matmul_integer
from opforge.readers.nodes import traced
from opforge.readers.onnx import recurrent
from opforge.readers.onnx.declarations import declared
from opforge.readers.onnx.layers import filter_arguments
from opforge.readers.onnx.site import Converter, Site, as_scalar, plain
from opforge.readers.onnx.tensors import element_type

# Our name for each input of ONNX Runtime's LSTM.
_LSTM_INPUTS = ("x", "w", "r", "bias", "lengths", "h0", "c0", "P", "w_scale", "w_zero_point", "r_scale", "r_zero_point")


def _per_tensor(parameter: Value) -> Tensor:
    """Exporters often write a scalar as a vector of one element."""
    return as_scalar(parameter) if parameter.shape == (1,) else parameter


def _named_dtype(site: Site, attribute: str, default: DType) -> DType:
    code = site.attrs.get(attribute)
    return element_type(attribute, code) if code else default


def _parameters(site: Site, scale: Tensor, zero_point: Value | None, stored: DType) -> dict[str, Any]:
    zero_point = ops.zeros_like(scale, dtype=stored) if zero_point is None else zero_point
    block_size = site.attrs.get("block_size", 0)
    scale, zero_point = (part if block_size else _per_tensor(part) for part in (scale, zero_point))
    return {"scale": scale, "zero_point": zero_point, "axis": site.attrs.get("axis", 1), "block_size": block_size}


def _quantize(site: Site, x: Value, scale: Value, zero_point: Value | None) -> Tensor:
    # It concerns only 8-bit floats.
    site.attrs.ignore("saturate")
    stored = _named_dtype(site, "output_dtype", np.dtype(np.uint8) if zero_point is None else zero_point.dtype)
    if zero_point is not None and zero_point.dtype != stored:
        raise ModelError(f"output_dtype is {stored}, but the zero point is {zero_point.dtype}")
    precision = _named_dtype(site, "precision", np.dtype(np.float32) if scale.dtype.kind == "i" else scale.dtype)
    return quantize(ops.astype(x, precision), **_parameters(site, ops.astype(scale, precision), zero_point, stored))


def _dequantize(site: Site, x: Value, scale: Value, zero_point: Value | None) -> Tensor:
    scale = ops.astype(scale, _named_dtype(site, "output_dtype", scale.dtype))
    return dequantize(x, **_parameters(site, scale, zero_point, x.dtype))


def _along(parameter: Value | None, x: Value, trailing: int) -> Tensor:
    """A scale or zero point that broadcasts against `x`. A vector lies along the axis before the last `trailing`."""
    if parameter is None:
        return ops.zeros((), dtype=x.dtype, like=traced())
    parameter = _per_tensor(parameter)
    return ops.expand_dims(parameter, range(1, trailing + 1)) if parameter.ndim == 1 and trailing else parameter


def _matmul_integer(site: Site, a: Value, b: Value, a_zero_point: Value | None, b_zero_point: Value | None) -> Tensor:
    return matmul_integer(a, b, _along(a_zero_point, a, 1), _along(b_zero_point, b, 0))


def _conv_integer(site: Site, x: Value, w: Value, x_zero_point: Value | None, w_zero_point: Value | None) -> Tensor:
    zero_points = as_scalar(_along(x_zero_point, x, 0)), _along(w_zero_point, w, len(known_shape("w", w)) - 1)
    return conv_integer(x, w, *zero_points, **filter_arguments(site, w))


def requantized(totals: Tensor, scales: Sequence[Tensor], zero_point: Value) -> Tensor:
    """`scales` are those of the two operands and of the result."""
    left, right, result = (ops.astype(scale, "float32") for scale in scales)
    real = ops.astype(totals, "float32") * (left * right / result)
    return quantize(real, ops.ones((), dtype="float32", like=real), as_scalar(zero_point))


def _linear_matmul(site: Site, *inputs: Value) -> Tensor:
    a, a_scale, a_zero_point, b, b_scale, b_zero_point, y_scale, y_zero_point = inputs
    scales = _along(a_scale, a, 1), _along(b_scale, b, 0), as_scalar(y_scale)
    return requantized(_matmul_integer(site, a, b, a_zero_point, b_zero_point), scales, y_zero_point)


def _linear_conv(site: Site, *inputs: Any) -> Tensor:
    x, x_scale, x_zero_point, w, w_scale, w_zero_point, y_scale, y_zero_point, bias = inputs
    totals, spatial = _conv_integer(site, x, w, x_zero_point, w_zero_point), w.ndim - 2
    totals = totals if bias is None else totals + _along(bias, totals, spatial)
    return requantized(totals, (as_scalar(x_scale), _along(w_scale, w, spatial), as_scalar(y_scale)), y_zero_point)


@declared(
    "DynamicQuantizeLSTM",
    "X:F W:Q R:Q B?:F sequence_lens?:I initial_h?:F initial_c?:F P?:F W_scale:F W_zero_point:Q R_scale:F R_zero_point:Q"
    " -> Y?:F Y_h?:F Y_c?:F",
    activation_alpha=list[float],
    activation_beta=list[float],
    activations=list[str],
    clip=float,
    direction="forward",
    hidden_size=int,
    input_forget=0,
)
def _lstm(site: Site, *inputs: Value | None) -> Sequence[Tensor]:
    given = {name: x for name, x in zip(_LSTM_INPUTS, inputs, strict=True) if x is not None}
    peepholes = given.pop("P", None)
    direction = site.attrs.choice("direction", "forward", "reverse", "bidirectional")
    hidden = require_rank("R", given["r"].type, 3)[1]
    require_equal(site.attrs.get("hidden_size", hidden), hidden, lambda: "hidden_size does not match R")
    is_usual = tuple(site.attrs.get("activations", ())) in [("Sigmoid", "Tanh", "Tanh") * count for count in (0, 1, 2)]
    if is_usual and peepholes is None and "clip" not in site.attrs and not site.attrs["input_forget"]:
        site.attrs.ignore("activation_alpha", "activation_beta")
        return quantized_lstm(given, direction)
    QUANTIZED_LSTM.output_types([x.type for x in given.values()], {"given": tuple(given), "direction": direction})
    weights, others = [real_weights(given, name) for name in "wr"], map(given.get, ("bias", "lengths", "h0", "c0"))
    results: Sequence[Tensor] = recurrent.CONVERTERS["LSTM"](site, given["x"], *weights, *others, peepholes)
    return results


CONVERTERS: dict[str, Converter] = {
    "ConvInteger": _conv_integer,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": plain(dynamic_quantize),
    "MatMulInteger": _matmul_integer,
    "QLinearConv": _linear_conv,
    "QLinearMatMul": _linear_matmul,
    "QuantizeLinear": _quantize,
}
