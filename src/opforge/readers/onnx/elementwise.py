"""Arithmetic, logic, casts and activations."""

import functools
import math
from collections.abc import Callable
from typing import Any

from opforge import ops
from opforge.core import dims, dtypes
from opforge.core.errors import ModelError
from opforge.core.folding import entries_of
from opforge.core.graph import Value
from opforge.core.types import Tensor
from opforge.readers.formulas import integer_power
from opforge.readers.onnx.site import Converter, Site, as_scalar, plain
from opforge.readers.onnx.tensors import element_type


def _never_negative(x: Tensor) -> bool:
    known = entries_of(x)
    return x.dtype.kind == "u" or (known is not None and all(dims.bounds(size)[0] >= 0 for size in known.flat))


def divide(a: Tensor, b: Tensor) -> Tensor:
    """ONNX's division, which rounds integers towards zero."""
    if not dtypes.is_integer(a.dtype):
        return ops.divide(a, b)
    if _never_negative(b):
        if _never_negative(a):
            return ops.floor_divide(a, b)
        if a.entries is not None:
            # Comparisons would stop this from folding into a dim.
            return ops.maximum(a, 0) // b - ops.maximum(-a, 0) // b
    return ops.floor_divide(a, b) + ops.astype(_rounds_apart(a, b), a.dtype)


def _rounds_apart(a: Tensor, b: Tensor) -> Tensor:
    """Where rounding `a / b` down and rounding it towards zero differ."""
    return (ops.remainder(a, b) != 0) & ((a < 0) ^ (b < 0))


def _mod(site: Site, a: Value, b: Value) -> Tensor:
    if not site.attrs.choice("fmod", 0, 1) or (_never_negative(a) and _never_negative(b)):
        return ops.remainder(a, b)
    if dtypes.is_integer(a.dtype):
        return ops.remainder(a, b) - ops.where(_rounds_apart(a, b), b, 0)
    magnitude = ops.remainder(abs(a), abs(b))
    return ops.where(a < 0, -magnitude, magnitude)


def _pow(base: Value, exponent: Value) -> Tensor:
    known = exponent.constant
    if known is not None and known.shape == () and known == 2:
        return base * base
    if not dtypes.is_integer(base.dtype):
        # Half precision would round a large odd exponent to an even one.
        wide = "float32" if dtypes.is_half(base.dtype) and exponent.dtype != base.dtype else base.dtype
        return ops.astype(ops.pow(ops.astype(base, wide), ops.astype(exponent, wide)), base.dtype)
    if not dtypes.is_integer(exponent.dtype):
        return ops.astype(ops.pow(ops.astype(base, "float64"), ops.astype(exponent, "float64")), base.dtype)
    return integer_power(base, exponent)


def _mean(*inputs: Value) -> Tensor:
    """A sum in half precision could overflow where the mean does not."""
    dtype = inputs[0].dtype
    terms = [ops.astype(x, "float32") if dtypes.is_half(dtype) else x for x in inputs]
    return ops.astype(functools.reduce(ops.add, terms) / len(terms), dtype)


def _chain(function: Callable[[Tensor, Tensor], Tensor]) -> Converter:
    return lambda site, *inputs: functools.reduce(function, inputs)


def _cast(site: Site, x: Value, like: Value | None = None) -> Tensor:
    # These two concern only 8-bit floats.
    site.attrs.ignore("saturate", "round_mode")
    return ops.astype(x, element_type("the result", site.attrs["to"]) if like is None else like.dtype)


def _clip(site: Site, x: Value, low: Value | None = None, high: Value | None = None) -> Tensor:
    if site.opset < 11:
        return ops.clip(x, site.attrs["min"], site.attrs["max"])
    x = x if low is None else ops.maximum(x, as_scalar(low))
    return x if high is None else ops.minimum(x, as_scalar(high))


def _is_inf(site: Site, x: Value) -> Tensor:
    found = ops.zeros_like(x, dtype="bool")
    for attribute, infinity in (("detect_negative", -math.inf), ("detect_positive", math.inf)):
        found = found | (x == infinity) if site.attrs[attribute] else found
    return found


def _gelu(site: Site, x: Value) -> Tensor:
    return ops.gelu(x, approximate=site.attrs.choice("approximate", "none", "tanh") == "tanh")


def _swish(site: Site, x: Value) -> Tensor:
    alpha = site.attrs["alpha"]
    return ops.silu(x) if alpha == 1 else x * ops.sigmoid(x * alpha)


def _gated(activation: Converter) -> Converter:
    return lambda site, gate, x: activation(site, gate) * x


def _bit_shift(site: Site, x: Value, count: Value) -> Tensor:
    left = site.attrs.choice("direction", "LEFT", "RIGHT") == "LEFT"
    return (ops.bitwise_left_shift if left else ops.bitwise_right_shift)(x, count)


def _shrink(site: Site, x: Value) -> Tensor:
    limit, bias = site.attrs["lambd"], site.attrs["bias"]
    return ops.astype(ops.where(x < -limit, x + bias, ops.where(x > limit, x - bias, 0)), x.dtype)


def _dropout(site: Site, x: Value, ratio: Value | None = None, training: Value | None = None) -> Any:
    site.attrs.ignore("ratio", "seed")
    if training is not None and (training.constant is None or training.constant.any()):
        raise ModelError("training_mode must be a constant false")
    return [x, ops.ones_like(x, dtype="bool" if site.opset >= 10 else x.dtype)] if any(site.wanted[1:]) else x


# Each takes x, then alpha and beta where it has them. Recurrent layers name these too.
ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "Elu": lambda x, alpha: ops.elu(x, alpha=alpha),
    "HardSigmoid": lambda x, alpha, beta: ops.hard_sigmoid(x, slope=alpha, offset=beta),
    "LeakyRelu": lambda x, alpha: ops.leaky_relu(x, slope=alpha),
    "Relu": ops.relu,
    "Sigmoid": ops.sigmoid,
    "Softplus": ops.softplus,
    "Softsign": ops.softsign,
    "Tanh": ops.tanh,
    "ThresholdedRelu": lambda x, alpha: ops.where(x > alpha, x, 0),
}


def _activation(function: Callable[..., Tensor]) -> Converter:
    return lambda site, x: function(x, *[site.attrs[name] for name in ("alpha", "beta") if name in site.attrs])


_PLAIN: dict[str, Callable[..., Tensor]] = {
    "Abs": ops.abs,
    "Acos": ops.acos,
    "Acosh": ops.acosh,
    "Add": ops.add,
    "And": ops.logical_and,
    "Asin": ops.asin,
    "Asinh": ops.asinh,
    "Atan": ops.atan,
    "Atanh": ops.atanh,
    "BitwiseAnd": ops.bitwise_and,
    "BitwiseNot": ops.bitwise_invert,
    "BitwiseOr": ops.bitwise_or,
    "BitwiseXor": ops.bitwise_xor,
    "Ceil": ops.ceil,
    "Cos": ops.cos,
    "Cosh": ops.cosh,
    "Div": divide,
    "Equal": ops.equal,
    "Erf": lambda x: ops.astype(ops.erf(x), x.dtype),
    "Exp": ops.exp,
    "Expm1": ops.expm1,
    "Floor": ops.floor,
    "Greater": ops.greater,
    "GreaterOrEqual": ops.greater_equal,
    "HardSwish": ops.hard_swish,
    "Identity": lambda x: x,
    "IsNaN": ops.isnan,
    "Less": ops.less,
    "LessOrEqual": ops.less_equal,
    "Log": ops.log,
    "Log1p": ops.log1p,
    "Mean": _mean,
    "Mish": ops.mish,
    "Mul": ops.multiply,
    "Neg": ops.negative,
    "Not": ops.logical_not,
    "Or": ops.logical_or,
    "Pow": _pow,
    "PRelu": lambda x, slope: ops.leaky_relu(x, slope=slope),
    "Reciprocal": ops.reciprocal,
    "Round": ops.round,
    "Sign": ops.sign,
    "Sin": ops.sin,
    "Sinh": ops.sinh,
    "Sqrt": ops.sqrt,
    "Sub": ops.subtract,
    "Tan": ops.tan,
    "Where": ops.where,
    "Xor": ops.logical_xor,
}

CONVERTERS: dict[str, Converter] = {
    **{name: plain(function) for name, function in _PLAIN.items()},
    **{name: _activation(function) for name, function in ACTIVATIONS.items()},
    "BitShift": _bit_shift,
    "Cast": _cast,
    "CastLike": _cast,
    "Celu": _activation(lambda x, alpha: ops.where(x > 0, x, (ops.exp(ops.minimum(x, 0) / alpha) - 1) * alpha)),
    "Clip": _clip,
    "Dropout": _dropout,
    "GeGLU": _gated(_gelu),
    "Gelu": _gelu,
    "IsInf": _is_inf,
    "Max": _chain(ops.maximum),
    "Min": _chain(ops.minimum),
    "Mod": _mod,
    "Selu": lambda site, x: ops.elu(x, alpha=site.attrs["alpha"], scale=site.attrs["gamma"]),
    "Shrink": _shrink,
    "Sum": _chain(ops.add),
    "SwiGLU": _gated(_swish),
    "Swish": _swish,
}
