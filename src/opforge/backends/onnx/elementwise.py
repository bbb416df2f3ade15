"""Activations, trigonometry and bits. Each is ONNX's own node where the opset and ONNX Runtime have one."""

import math
from typing import Any

import numpy as np

from opforge import ops
from opforge.backends.common import rules
from opforge.backends.common.lowering import Refusal, Rule, Translation
from opforge.backends.common.rules import direct
from opforge.backends.onnx.kernels import FLOAT32, ORDERED, Limited
from opforge.core import dtypes
from opforge.core.graph import Value
from opforge.core.types import Tensor


def _float32_only(op_type: str, *, since: int = 0, **spellings: str) -> Rule:
    """Anything else is decomposed. `spellings` gives ONNX's name for each of our attributes."""

    def rule(t: Translation, x: Value, **attrs: float) -> Any:
        if x.dtype != np.float32 or t.target.opset < since:
            return NotImplemented
        return t.call(op_type, x, **{spellings[name]: number for name, number in attrs.items()})

    return rule


def _gelu(t: Translation, x: Value) -> Tensor:
    if t.target.opset >= 20:
        return t.call("Gelu", x)
    # ONNX Runtime fuses this form, and no other, into a node of its own.
    return x * (ops.erf(x / math.sqrt(2)) + 1) * 0.5


def _gelu_tanh(t: Translation, x: Value) -> Any:
    if x.dtype != np.float32:
        return NotImplemented
    if t.target.opset >= 20:
        return t.call("Gelu", x, approximate="tanh")
    # As above.
    return x * 0.5 * (ops.tanh((x + x**3.0 * 0.044715) * math.sqrt(2 / math.pi)) + 1)


def _elu(t: Translation, x: Value, *, alpha: float, scale: float) -> Any:
    if x.dtype != np.float32:
        return NotImplemented
    return t.call("Elu", x, alpha=alpha) if scale == 1 else t.call("Selu", x, alpha=alpha, gamma=scale)


def _bitwise(op_type: str) -> Rule:
    def rule(t: Translation, *operands: Value) -> Any:
        if t.target.opset < 18 and t.node.operator.decompose is None:
            raise Refusal("it needs opset 18 or later")
        return t.call(op_type, *operands) if t.target.opset >= 18 else NotImplemented

    return rule


def _shift(direction: str) -> Rule:
    def rule(t: Translation, x: Value, count: Value) -> Any:
        if x.dtype.kind != "u":
            return NotImplemented
        # The specification leaves a shift by the whole width open.
        inside = t.lift(count < 8 * x.dtype.itemsize)
        y = t.call("BitShift", x, count, direction=direction)
        return y if inside.constant is not None and inside.constant.all() else y * ops.astype(inside, x.dtype)

    return rule


RULES: dict[str, Rule] = {
    **{name: Limited(FLOAT32, direct(name.capitalize())) for name in ("erf", *rules.TRIGONOMETRY)},
    "tan": _float32_only("Tan"),
    "relu": Limited(ORDERED, lambda t, x: t.call("Relu", x) if dtypes.is_inexact(x.dtype) else ops.maximum(x, 0)),
    "leaky_relu": _float32_only("LeakyRelu", slope="alpha"),
    "prelu": rules.prelu("PRelu"),
    "elu": _elu,
    "gelu": Limited(FLOAT32, _gelu),
    "gelu_tanh": _gelu_tanh,
    "hard_sigmoid": _float32_only("HardSigmoid", slope="alpha", offset="beta"),
    "hard_swish": _float32_only("HardSwish"),
    "mish": _float32_only("Mish", since=18),
    "softplus": _float32_only("Softplus"),
    "softsign": _float32_only("Softsign"),
    "bitwise_and": _bitwise("BitwiseAnd"),
    "bitwise_or": _bitwise("BitwiseOr"),
    "bitwise_xor": _bitwise("BitwiseXor"),
    "bitwise_invert": _bitwise("BitwiseNot"),
    "bitwise_left_shift": _shift("LEFT"),
    "bitwise_right_shift": _shift("RIGHT"),
}
