"""Elementwise operators, products and moves."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from opforge import ops
from opforge.arrays.torch import modes
from opforge.core import dims
from opforge.core.types import Tensor
from opforge.ops.reshape import with_shape
from opforge.torch.capture.aten.common import Rule, required
from opforge.transforms.refusals import unknown_operator


def _scaled(x: Any, factor: Any) -> Any:
    return x if isinstance(factor, int | float) and factor == 1 else x * factor


def _divide(a: Tensor, b: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return a / b
    if rounding_mode == "floor":
        return _dividing(ops.floor_divide)(a, b)
    return _truncate(a / b) if a.dtype.kind == "f" else (a - _dividing(_fmod)(a, b)) // b


def _dividing(function: Rule) -> Rule:
    """PyTorch raises an error where an integer is divided by 0."""

    def rule(a: Any, b: Any) -> Tensor:
        result = function(a, b)
        if result.dtype.kind == "f" or (isinstance(b, int) and b):
            return result
        return required(result, ops.broadcast_to(b, result.shape) != 0, "it divides an integer by zero")

    return rule


def _truncate(x: Tensor) -> Tensor:
    return ops.where(x < 0, ops.ceil(x), ops.floor(x)) if x.dtype.kind == "f" else x


def _round(x: Tensor, decimals: int = 0) -> Tensor:
    return ops.round(x * 10.0**decimals) / 10.0**decimals if decimals else ops.round(x)


def _xlogy(a: Any, b: Any) -> Tensor:
    has_no_logarithm = ops.logical_or(ops.less_equal(b, 0), ops.equal(b, math.inf))
    return ops.multiply(a, ops.log(ops.where(ops.logical_and(ops.equal(a, 0), has_no_logarithm), 1, b)))


def _atan2(a: Tensor, b: Tensor) -> Tensor:
    """Its gradient at the origin is 0."""
    is_origin = ops.logical_and(a == 0, b == 0)
    held = [ops.where(is_origin, ops.stop_gradient(x), x) for x in (a, b)]
    return ops.atan2(*held)


def _ignoring_nan(is_chosen: Rule) -> Rule:
    def rule(a: Tensor, b: Tensor) -> Tensor:
        chosen = ops.where(ops.logical_or(b != b, is_chosen(a, b)), a, b)
        return chosen if _slope_at_zero(_larger_than_zero) == 1 else ops.where(a == b, ops.maximum(a, b), chosen)

    return rule


def _larger_than_zero(x: torch.Tensor) -> torch.Tensor:
    """At a tie, `fmax` gives its first operand the whole gradient in PyTorch 2.13, and half in 2.16."""
    return x.fmax(torch.zeros_like(x))


def _hypot(a: Tensor, b: Tensor) -> Tensor:
    """Scaled, so that the squares do not overflow."""
    largest = ops.stop_gradient(ops.maximum(ops.abs(a), ops.abs(b)))
    scale = ops.where(ops.logical_and(largest > 0, largest < math.inf), largest, 1)
    is_infinite = ops.logical_or(ops.abs(a) == math.inf, ops.abs(b) == math.inf)
    return ops.where(is_infinite, math.inf, scale * ops.sqrt(ops.square(a / scale) + ops.square(b / scale)))


def add_exponentials(a: Tensor, b: Tensor) -> Tensor:
    return ops.maximum(a, b) + ops.softplus(-ops.abs(ops.where(a == b, 0, a - b)))


def _fmod(a: Tensor, b: Any) -> Tensor:
    """The remainder with the sign of `a`."""
    sign = ops.where(a < 0, -ops.ones_like(a), 1)
    return sign * ((sign * a) % abs(b))


def _within(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """A clamp whose gradient passes at a bound."""
    x = x if min is None else ops.where(x < min, min, x)
    return x if max is None else ops.where(x > max, max, x)


@functools.cache
def _slope_at_zero(function: Rule) -> float:
    with modes.unwatched():
        x = torch.zeros((), device="cpu", requires_grad=True)
        return float(torch.autograd.grad(function(x), x)[0])


def _clamped_at_zero(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(min=0)


def _clamp_passes_at_bounds() -> bool:
    """It does before PyTorch 2.14. Since then a number as the bound stops the gradient, and a tensor gets half."""
    return bool(_slope_at_zero(_clamped_at_zero))


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    if _clamp_passes_at_bounds():
        return _within(x, min, max)
    x = x if min is None else ops.where(x <= min, min, x)
    return x if max is None else ops.where(x >= max, max, x)


def _clamp_by_tensors(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    shared = x if min is None else ops.maximum(x, min)
    shared = shared if max is None else ops.minimum(shared, max)
    has_both = min is not None and max is not None
    if not _clamp_passes_at_bounds():
        return ops.where(min == max, _passing(x, min, max, shared), shared) if has_both else shared
    # Below two equal bounds, PyTorch gives neither a gradient.
    return _passing(x, ops.where(min == max, ops.stop_gradient(min), min) if has_both else min, max, shared)


def _passing(x: Tensor, min: Any, max: Any, shared: Tensor) -> Tensor:
    """`_within`, which also passes on a bound that is NaN."""
    return ops.where(ops.isnan(shared), shared, _within(x, min, max)) if x.dtype.kind == "f" else shared


def _lerp(start: Tensor, end: Tensor, weight: Any) -> Tensor:
    """From the nearer end, so that a weight of 1 gives `end` however large `start` is."""
    if isinstance(weight, int | float):
        return start + (end - start) * weight if abs(weight) < 0.5 else end + (end - start) * (weight - 1)
    is_small = ops.abs(weight) < 0.5
    return ops.where(is_small, start, end) + (end - start) * ops.where(is_small, weight, weight - 1)


def _power(x: Any, exponent: Any) -> Tensor:
    if isinstance(exponent, float) and abs(exponent) == 0.5:
        return ops.sqrt(x) if exponent > 0 else 1 / ops.sqrt(x)
    return ops.pow(x, exponent)


def _sign(x: Tensor) -> Tensor:
    return ops.where(ops.isnan(x), 0, ops.sign(x)) if x.dtype.kind == "f" else ops.sign(x)


def _logical(function: Rule) -> Rule:
    return lambda *operands: function(*[x if x.dtype.kind == "b" else x != 0 for x in operands])


def _hardtanh(x: Tensor, low: float = -1, high: float = 1) -> Tensor:
    return ops.where(x <= low, low, ops.where(x >= high, high, x))


def _shrink(x: Tensor, bound: float, by: float) -> Tensor:
    return ops.where(ops.abs(x) <= bound, 0, x - ops.sign(x) * by if by else x)


def _nan_to_num(x: Tensor, nan: Any = None, posinf: Any = None, neginf: Any = None, *, largest: float) -> Tensor:
    high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
    return ops.where(ops.isnan(x), nan or 0, ops.where(x == math.inf, high, ops.where(x == -math.inf, low, x)))


def _logit(x: Tensor, eps: float | None = None) -> Tensor:
    x = x if eps is None else _within(x, eps, 1 - eps)
    return ops.log(x / (1 - x))


def _fill(x: Tensor, value: Any) -> Tensor:
    if isinstance(value, int | float):
        return ops.full(x.shape, value, dtype=x.dtype, like=x)
    return ops.broadcast_to(value, x.shape)


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return _scaled(ops.where(x > 0, x, _scaled(ops.expm1(_scaled(ops.where(x > 0, 0, x), input_scale)), alpha)), scale)


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return ops.where(_scaled(x, beta) > threshold, x, _scaled(ops.softplus(_scaled(x, beta)), 1 / beta))


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return ops.gelu(x)
    return x * 0.5 * (1 + ops.tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)))


def _glu(x: Tensor, dim: int = -1) -> Tensor:
    value, gate = ops.split(x, 2, dim)
    return value * ops.sigmoid(gate)


def _add_product(start: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return _scaled(a @ b, alpha) + _scaled(start, beta) if beta else _scaled(a @ b, alpha)


def _roll(x: Tensor, shifts: Sequence[int], axes: Sequence[int] = ()) -> Tensor:
    if not axes:
        return with_shape(_roll(with_shape(x, (dims.product(x.shape),)), shifts, [0]), x.shape)
    if not all(isinstance(x.shape[axis], int) for axis in axes):
        raise unknown_operator("roll across the rows of the batch, or along another axis whose size changes")
    for shift, axis in zip(shifts, axes, strict=True):
        cut = -shift % max(x.shape[axis], 1)
        x = ops.concat([ops.slice(x, cut, None, axis=axis), ops.slice(x, 0, cut, axis=axis)], axis)
    return x


def _pad(x: Tensor, widths: Sequence[int], value: float = 0) -> Tensor:
    pairs = [(0, 0)] * (x.ndim - len(widths) // 2) + list(zip(widths[-2::-2], widths[::-2], strict=True))
    for axis, (before, after) in enumerate(pairs):
        if min(before, after) < 0:
            x = ops.slice(x, max(-before, 0), x.shape[axis] - max(-after, 0), axis=axis)
    return ops.pad(x, [(max(before, 0), max(after, 0)) for before, after in pairs], value=value)


def _repeat(x: Tensor, counts: Sequence[int]) -> Tensor:
    x = x.reshape((1,) * (len(counts) - x.ndim) + x.shape)
    for axis, count in enumerate(counts):
        if x.shape[axis] == 1:
            x = ops.broadcast_to(x, (*x.shape[:axis], count, *x.shape[axis + 1 :]))
        elif count != 1:
            x = ops.concat([x] * count, axis)
    return x


_SAME_NAME = """
    abs acos acosh asin asinh atan atanh bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor
    ceil cos cosh erf exp expm1 floor log log10 log1p log2 maximum minimum relu sigmoid silu sin sinh sqrt tan tanh
"""

RULES: dict[str, Rule] = {
    **{name: getattr(ops, name) for name in _SAME_NAME.split()},
    **dict.fromkeys(("__lshift__", "__ilshift__"), ops.bitwise_left_shift),
    **dict.fromkeys(("__rshift__", "__irshift__"), ops.bitwise_right_shift),
    "_prelu_kernel": lambda x, slope: ops.leaky_relu(x, slope=slope),
    "_to_copy": lambda x, **options: x,
    "add": lambda a, b, alpha=1: ops.add(a, _scaled(b, alpha)),
    "addcdiv": lambda x, a, b, value=1: x + _scaled(a / b, value),
    "addcmul": lambda x, a, b, value=1: x + _scaled(a * b, value),
    "addmm": _add_product,
    "addmv": _add_product,
    "addr": lambda x, a, b, **factors: _add_product(x, a[:, None], b[None], **factors),
    "atan2": _atan2,
    "baddbmm": _add_product,
    "bitwise_not": ops.bitwise_invert,
    "bmm": ops.matmul,
    "cat": lambda parts, dim=0: ops.concat(parts, dim),
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "clamp": _clamp,
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "clamp_min": _clamp,
    "clamp.Tensor": _clamp_by_tensors,
    "clamp_max.Tensor": lambda x, max: _clamp_by_tensors(x, None, max),
    "clamp_min.Tensor": _clamp_by_tensors,
    "clone": lambda x, memory_format=None: x,
    "constant_pad_nd": _pad,
    "copy": lambda x, source, non_blocking=False: ops.broadcast_to(source, x.shape),
    "deg2rad": lambda x: x * (math.pi / 180),
    "div": _divide,
    "dot": ops.matmul,
    "elu": _elu,
    "exp2": lambda x: ops.pow(2.0, x),
    "fill": _fill,
    "flip": lambda x, axes: ops.reverse(x, tuple(axes)),
    "floor_divide": _dividing(ops.floor_divide),
    "fmax": _ignoring_nan(ops.greater_equal),
    "fmin": _ignoring_nan(ops.less_equal),
    "fmod": _dividing(_fmod),
    "frac": lambda x: x - _truncate(x),
    "gelu": _gelu,
    "glu": _glu,
    "hardshrink": lambda x, bound=0.5: _shrink(x, bound, 0),
    "hardsigmoid": lambda x: _hardtanh(x / 6 + 0.5, 0, 1),
    "hardswish": lambda x: x * _hardtanh(x / 6 + 0.5, 0, 1),
    "hardtanh": _hardtanh,
    "heaviside": lambda x, at_zero: ops.where(x == 0, at_zero, ops.astype(x > 0, x.dtype)),
    "hypot": _hypot,
    "leaky_relu": lambda x, slope=0.01: ops.leaky_relu(x, slope=slope),
    "lerp": _lerp,
    "lift_fresh": lambda x: x,
    "log_sigmoid_forward": lambda x: (-ops.softplus(-x), None),
    "logaddexp": add_exponentials,
    "logit": _logit,
    "masked_fill": lambda x, mask, value: ops.where(mask, value, x),
    "mish": lambda x: x * ops.tanh(ops.softplus(x)),
    "mm": ops.matmul,
    "mul": ops.multiply,
    "mv": ops.matmul,
    "nan_to_num": _nan_to_num,
    "neg": ops.negative,
    "pow": _power,
    "rad2deg": lambda x: x * (180 / math.pi),
    "reciprocal": lambda x: 1 / x,
    "remainder": _dividing(ops.remainder),
    "repeat": _repeat,
    "roll": _roll,
    "round": _round,
    "rsqrt": lambda x: 1 / ops.sqrt(x),
    "rsub": lambda a, b, alpha=1: ops.subtract(b, _scaled(a, alpha)),
    "sgn": _sign,
    "sign": _sign,
    "softplus": _softplus,
    "softshrink": lambda x, bound=0.5: _shrink(x, bound, bound),
    "stack": lambda parts, dim=0: ops.stack(parts, dim),
    "sub": lambda a, b, alpha=1: ops.subtract(a, _scaled(b, alpha)),
    "threshold": lambda x, threshold, value: ops.where(x <= threshold, value, x),
    "trunc": _truncate,
    "where": ops.where,
    "xlogy": _xlogy,
    "zero": lambda x: ops.zeros_like(x),
}


COMPARISONS: dict[str, Rule] = {
    "eq": ops.equal,
    "ne": ops.not_equal,
    "lt": ops.less,
    "le": ops.less_equal,
    "gt": ops.greater,
    "ge": ops.greater_equal,
}

UNCAST: dict[str, Rule] = {
    **{f"logical_{name}": _logical(getattr(ops, f"logical_{name}")) for name in ("and", "or", "xor", "not")},
    "isinf": lambda x: ops.abs(x) == math.inf,
    "isnan": lambda x: ops.isnan(x) if x.dtype.kind == "f" else x != x,
}

# The number that each fills its result with. None stands for its last argument.
FACTORIES: dict[str, float | None] = {
    **dict.fromkeys(("empty", "empty_like", "new_empty", "new_zeros", "zeros", "zeros_like"), 0),
    **dict.fromkeys(("empty_permuted", "empty_strided", "new_empty_strided"), 0),
    **dict.fromkeys(("new_ones", "ones", "ones_like"), 1),
    **dict.fromkeys(("full", "full_like", "new_full", "scalar_tensor"), None),
}
