"""Quantised operators in float32, on weights that stay 8-bit in the file."""

import functools
from typing import Any

import numpy as np

from opforge import ops
from opforge.backends.accuracy import exact_quotient
from opforge.backends.lowering import Rule, Translation, shape_of
from opforge.backends.rules import vector
from opforge.core import dims
from opforge.core.graph import Value
from opforge.core.types import Tensor
from opforge.ops.quantized.linear import Divide, quantize_by, quantize_range


def _widen(t: Translation, x: Value) -> Tensor:
    # Given weights in one Convert, the CPU plugin would round the other operand of a product to 8 bits too.
    if x.constant is not None:
        (x,) = t.emit("Convert", [x], {"destination_type": np.dtype(np.int32)}, [(np.int32, x.shape)])
    return t.call("Convert", x, destination_type=np.dtype(np.float32))


def _divide(t: Translation) -> Divide:
    return functools.partial(exact_quotient, functools.partial(t.target.divide, t))


def _quantize(t: Translation, *inputs: Value, **layout: int) -> Tensor:
    with t.trusting():
        return quantize_by(_divide(t), *inputs, **layout)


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
        return quantize_range(_divide(t), x, *limits)


def _product(t: Translation, *inputs: Value, **attrs: Any) -> Any:
    """The decomposition keeps its own integers in range."""
    assert t.node.operator.decompose is not None
    with t.trusting():
        return t.node.operator.decompose(*inputs, **attrs)


RULES: dict[str, Rule] = {
    "widen": _widen,
    "quantize": _quantize,
    "dynamic_quantize": _dynamic_quantize,
    "matmul_integer": _product,
    "conv_integer": _product,
}
