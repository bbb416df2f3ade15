"""Quantised operators in float32, on weights that stay 8-bit in the file."""

import functools
import math

import numpy as np

from opforge import ops
from opforge.backends.common.accuracy import exact_quotient
from opforge.backends.common.lowering import Rule, Translation, shape_of
from opforge.backends.common.rules import decomposed_without_checks, vector
from opforge.core import dims
from opforge.core.dtypes import DType
from opforge.core.graph import Value
from opforge.core.types import Tensor
from opforge.ops.quantized.linear import Divide, fitted_to_range, unbounded_levels

_COMPUTED_IN_FLOAT32 = ("quantize", "dynamic_quantize", "matmul_integer", "conv_integer")


def as_computed(t: Translation, x: Value) -> Value | None:
    """The float32 values that a quantised result was cast from, if any. Reading them spares two slow casts."""
    call = t.call_behind(x) if x.producer is not None and x.producer.op in _COMPUTED_IN_FLOAT32 else None
    source = call.inputs[0] if call is not None and call.op_type == "Convert" else None
    return source if source is not None and source.dtype == np.float32 else None


def _widen(t: Translation, x: Value) -> Tensor:
    if (floats := as_computed(t, x)) is not None:
        return floats
    # Given weights in one Convert, the CPU plugin would round the other operand of a product to 8 bits too.
    if x.constant is not None:
        (x,) = t.emit("Convert", [x], {"destination_type": np.dtype(np.int32)}, [(np.int32, x.shape)])
    return t.call("Convert", x, destination_type=np.dtype(np.float32))


def _exact_divide(t: Translation) -> Divide:
    return functools.partial(exact_quotient, functools.partial(t.target.divide, t))


def _divide_exactly_at_ties(a: Tensor, b: Tensor) -> Tensor:
    """All that a quotient needs before it is rounded. A file's exact division takes three times the passes."""
    quotient = a / b
    half = ops.round(quotient * 2) * 0.5
    return ops.where(half * b == a, half, quotient)


def _levels(t: Translation, *inputs: Tensor, **layout: int) -> Tensor:
    return unbounded_levels(_exact_divide(t) if t.reports else _divide_exactly_at_ties, *inputs, **layout)


def _saturated(t: Translation, levels: Tensor, dtype: DType) -> Tensor:
    """By a Clamp, which fuses with the arithmetic before it. What it makes of NaN depends on the processor."""
    bounds = {"min": float(np.iinfo(dtype).min), "max": float(np.iinfo(dtype).max)}
    return ops.astype(t.emit("Clamp", [levels], bounds, [(np.float32, levels.shape)])[0], dtype)


def _quantize(t: Translation, x: Value, scale: Value, zero_point: Value, **layout: int) -> Tensor:
    with t.trusting():
        levels = _levels(t, x, scale, zero_point, **layout)
        return _saturated(t, ops.where(ops.isnan(levels), -math.inf, levels), zero_point.dtype)


def _dynamic_quantize(t: Translation, x: Value) -> tuple[Tensor, ...]:
    """With bare reductions, which spare the passes over `x` that NaN would need."""
    shape, limits = shape_of(x), []
    for op_type, is_past in (("ReduceMin", ops.less), ("ReduceMax", ops.greater)):
        inputs = [x, vector(range(len(shape)))]
        limit = t.emit(op_type, inputs, {"keep_dims": False}, [(x.dtype, ())])[0] if shape else x
        counts = is_past(limit, 0)
        counts = counts & (ops.from_dims(dims.product(shape)) > 0) if t.may_be_empty(*shape) else counts
        limits.append(ops.where(counts, limit, 0))
    with t.trusting():
        scale, zero_point = fitted_to_range(_exact_divide(t), *limits)
        return (
            _saturated(t, _levels(t, x, scale, zero_point, axis=0, block_size=0), zero_point.dtype),
            scale,
            zero_point,
        )


RULES: dict[str, Rule] = {
    "widen": _widen,
    "quantize": _quantize,
    "dynamic_quantize": _dynamic_quantize,
    "matmul_integer": decomposed_without_checks,
    "conv_integer": decomposed_without_checks,
}
