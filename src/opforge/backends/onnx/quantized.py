"""Quantised operators as the nodes that they were read from. A form that ONNX Runtime lacks is decomposed."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opforge import ops
from opforge.backends.common.lowering import Rule, Translation, shape_of
from opforge.backends.onnx.images import flat_pads
from opforge.core import dims
from opforge.core.graph import Value
from opforge.core.types import Tensor
from opforge.ops.lengths import bounded_lengths
from opforge.ops.recurrent.signature import named
from opforge.ops.windows import Pads

_LSTM_INPUTS = ("x", "w", "r", "bias", "lengths", "h0", "c0", "P", "w_scale", "w_zero_point", "r_scale", "r_zero_point")


def _linear(op_type: str) -> Rule:
    def rule(t: Translation, x: Value, scale: Value, zero_point: Value, *, axis: int, block_size: int) -> Any:
        if t.target.opset < 21 and (block_size or zero_point.dtype.itemsize == 2):
            return NotImplemented
        if zero_point.dtype == np.int32 and (zero_point.constant is None or zero_point.constant.any()):
            return NotImplemented
        layout = {"axis": axis % len(shape_of(x))} if scale.shape else {}
        layout |= {"block_size": block_size} if block_size else {}
        dtype = t.node.outputs[0].dtype
        result = (np.float32 if dtype == scale.dtype else dtype, x.shape)
        return ops.astype(t.emit(op_type, [x, ops.astype(scale, "float32"), zero_point], layout, [result])[0], dtype)

    return rule


def _dynamic_quantize(t: Translation, x: Value) -> Sequence[Tensor]:
    return t.emit("DynamicQuantizeLinear", [x], {}, [(y.dtype, y.shape) for y in t.node.outputs])


def _matmul(t: Translation, a: Value, b: Value, a_zero_point: Value, b_zero_point: Value) -> Any:
    per_column = b.ndim == 2 and b_zero_point.shape == shape_of(b)[1:]
    if a_zero_point.shape or (b_zero_point.shape and not per_column):
        return NotImplemented
    # ONNX Runtime leaves a sum of no terms unwritten.
    if t.may_be_empty(shape_of(b)[-2:][0]):
        return NotImplemented
    return t.call("MatMulInteger", a, b, a_zero_point, b_zero_point)


def _conv(t: Translation, x: Value, w: Value, *zero_points: Value, groups: int, pads: Pads, **geometry: Any) -> Any:
    if any(zero_point.shape for zero_point in zero_points):
        return NotImplemented
    return t.call("ConvInteger", x, w, *zero_points, group=groups, pads=flat_pads(pads), **geometry)


def _has_one_zero_point(zero_point: Value) -> bool:
    """With a scale for each column, ONNX Runtime takes one zero point for all, which for int8 is 0."""
    known = zero_point.constant
    if zero_point.ndim == 1 or known is None:
        return zero_point.ndim == 1
    return bool((known == (known.flat[0] if known.dtype.kind == "u" else 0)).all())


def _lstm(t: Translation, *inputs: Value, given: Sequence[str], direction: str) -> Any:
    operands = named(inputs, given)
    (steps, count, rows, hidden), x = shape_of(t.node.outputs[0]), operands["x"]
    if dims.symbols_of(hidden) or not all(_has_one_zero_point(operands[f"{name}_zero_point"]) for name in "wr"):
        return NotImplemented
    # ONNX Runtime aborts the process on an empty batch, and zeroes the state of an empty row.
    more_steps, more_rows = (dims.maximum(1 - n, 0) if t.known.may_arrive_empty(n) else 0 for n in (steps, rows))
    ran, padded = ops.from_dims(steps) > 0, dict(operands)
    with t.trusting():
        if "lengths" in operands:
            lengths = ops.astype(bounded_lengths("lstm", operands["lengths"], steps, x), "int32")
            ran, padded["lengths"] = ops.expand_dims(lengths > 0, 1), ops.pad(lengths, [(0, more_rows)])
    for name in filter(operands.__contains__, ("x", "h0", "c0")):
        padded[name] = ops.pad(operands[name], [(0, more_steps if name == "x" else 0), (0, more_rows), (0, 0)])
    state = (count, rows + more_rows, hidden)
    y, *finals = t.emit(
        "com.microsoft.DynamicQuantizeLSTM",
        [padded.get(name) for name in _LSTM_INPUTS],
        {"direction": direction, "hidden_size": hidden},
        [(np.float32, (steps + more_steps, *state)), *[(np.float32, state)] * 2],
    )
    y = y if more_steps == 0 else y[:steps]
    y, *finals = (part if more_rows == 0 else ops.slice(part, 0, rows, axis=-2) for part in (y, *finals))
    return y, *[ops.where(ran, final, operands.get(name, 0)) for final, name in zip(finals, ("h0", "c0"), strict=True)]


RULES: dict[str, Rule] = {
    "widen": lambda t, x: t.call("Cast", x, to=np.dtype(np.float32)),
    "quantize": _linear("QuantizeLinear"),
    "dequantize": _linear("DequantizeLinear"),
    "dynamic_quantize": _dynamic_quantize,
    "matmul_integer": _matmul,
    "conv_integer": _conv,
    "quantized_lstm": _lstm,
}
