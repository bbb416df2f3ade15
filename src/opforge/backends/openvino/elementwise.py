"""Activations, trigonometry and bits, as OpenVINO's own nodes."""

import itertools

import numpy as np

from opforge import ops
from opforge.backends.common import rules
from opforge.backends.common.accuracy import softplus_with_tail
from opforge.backends.common.extremes import may_lose_nan
from opforge.backends.common.lowering import Refusal, Rule, Translation
from opforge.backends.common.rules import direct
from opforge.core import dtypes
from opforge.core.graph import Value
from opforge.core.types import Tensor


def _restoring_nan(rule: Rule) -> Rule:
    def restored(t: Translation, x: Value, **attrs: float) -> Tensor:
        y = rule(t, x, **attrs)
        return ops.where(ops.isnan(x), x, y) if may_lose_nan(x) else y

    return restored


def _relu(t: Translation, x: Value) -> Tensor:
    return _restoring_nan(direct("Relu"))(t, x) if dtypes.is_inexact(x.dtype) else ops.maximum(x, 0)


def _elu(t: Translation, x: Value, *, alpha: float, scale: float) -> Tensor:
    y = t.call("Elu", x, alpha=alpha)
    return y if scale == 1 else y * scale


def _softplus(t: Translation, x: Value) -> Tensor:
    # In OpenVINO 2026.5 its error grows to 8e-6 as x falls, and can make it negative.
    return softplus_with_tail(x, t.call("SoftPlus", x))


def _operands(op: str, y: Value) -> tuple[Value, ...]:
    """What `op` computed `y` from. There is nothing if it was computed otherwise."""
    return y.producer.inputs if y.producer is not None and y.producer.op == op else ()


def _log(t: Translation, y: Value) -> Tensor:
    """OpenVINO would turn log(exp(x) + 1) into its SoftPlus."""
    for power, one in itertools.permutations(_operands("add", y), 2):
        if (exponents := _operands("exp", power)) and one.constant is not None and (one.constant == 1).all():
            return softplus_with_tail(exponents[0], t.call("Log", y))
    return t.call("Log", y)


def _multiply(t: Translation, a: Value, b: Value) -> Tensor:
    """OpenVINO would fuse x * tanh(softplus(x)), but cannot recognise our softplus."""
    for x, gate in ((a, b), (b, a)):
        if any(source is x for soft in _operands("tanh", gate) for source in _operands("softplus", soft)):
            return ops.mish(x)
    return t.call("Multiply", a, b)


def _invert(t: Translation, x: Value) -> Tensor:
    if x.dtype.kind == "u" and x.dtype.itemsize >= 4:
        raise Refusal(f"it would cut the {x.dtype} result to 32 bits")
    return t.call("BitwiseNot", x)


def _in_int32(t: Translation, op_type: str, x: Tensor, count: Tensor) -> Tensor:
    """A shift by a count that is held to 31."""
    operands = [ops.astype(x, "int32"), ops.clip(ops.astype(count, "int32"), 0, 31)]
    return t.emit(op_type, operands, {}, [(np.int32, t.node.outputs[0].shape)])[0]


def _left_shift(t: Translation, x: Value, count: Value) -> Tensor:
    limits = np.iinfo(x.dtype)
    with t.trusting():
        inside = (count >= 0) & (count < limits.bits)
        y = _in_int32(t, "BitwiseLeftShift", x, count)
        if limits.bits < 32:
            y = ops.bitwise_and(y - limits.min, 2**limits.bits - 1) + limits.min
        is_whole = (_in_int32(t, "BitwiseRightShift", y, count) == ops.astype(x, "int32")) & ((count < 32) | (x == 0))
        y = ops.astype(ops.where(inside, y, 0), x.dtype)
    if t.checking and limits.max > np.iinfo(np.int32).max:
        t.require(is_whole | ~inside, f"it would cut the {x.dtype} result to 32 bits")
    return y


def _right_shift(t: Translation, x: Value, count: Value) -> Tensor:
    with t.trusting():
        return ops.astype(_in_int32(t, "BitwiseRightShift", x, ops.where(count < 0, 31, count)), x.dtype)


# HardSigmoid is left out: unlike its decomposition, it is not fused into a convolution.
RULES: dict[str, Rule] = {
    **{name: direct(name.capitalize()) for name in ("tan", *rules.TRIGONOMETRY)},
    "exp": _restoring_nan(direct("Exp")),
    "relu": _relu,
    "leaky_relu": lambda t, x, slope: t.call("PRelu", x, np.full(1, slope, np.float32)) if x.shape else NotImplemented,
    "prelu": rules.prelu("PRelu"),
    "elu": _restoring_nan(_elu),
    "gelu": direct("Gelu", approximation_mode="erf"),
    "gelu_tanh": direct("Gelu", approximation_mode="tanh"),
    "hard_swish": direct("HSwish"),
    "mish": direct("Mish"),
    "silu": direct("Swish"),
    "softplus": _softplus,
    "log": _log,
    "multiply": _multiply,
    "softsign": direct("SoftSign"),
    "bitwise_and": direct("BitwiseAnd"),
    "bitwise_or": direct("BitwiseOr"),
    "bitwise_xor": direct("BitwiseXor"),
    "bitwise_invert": _invert,
    "bitwise_left_shift": _left_shift,
    "bitwise_right_shift": _right_shift,
}
