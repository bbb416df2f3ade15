"""ATen's operators in ours, with PyTorch's values and gradients, at kinks too. Arguments are as in ATen's schemas."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from opforge import ops
from opforge.arrays.torch import modes
from opforge.compiler.staged.hoisting import BY_ROWS
from opforge.core import dims
from opforge.core.types import Tensor
from opforge.transforms.refusals import Unfusable, unknown_operator

Rule = Callable[..., Any]
Dims = Sequence[int] | None


def _scaled(x: Any, factor: Any) -> Any:
    return x if isinstance(factor, int | float) and factor == 1 else x * factor


def _divide(a: Tensor, b: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return a / b
    return a // b if rounding_mode == "floor" else _truncate(a / b)


def _truncate(x: Tensor) -> Tensor:
    return ops.where(x < 0, ops.ceil(x), ops.floor(x))


def _fmod(a: Tensor, b: Any) -> Tensor:
    """The remainder with the sign of `a`."""
    sign = ops.where(a < 0, -ops.ones_like(a), 1)
    return sign * ((sign * a) % abs(b))


def _within(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """A clamp whose gradient passes at a bound."""
    x = x if min is None else ops.where(x < min, min, x)
    return x if max is None else ops.where(x > max, max, x)


@functools.cache
def _clamp_passes_at_bounds() -> bool:
    """It does before PyTorch 2.14. Since then a number as the bound stops the gradient, and a tensor gets half."""
    with modes.unwatched():
        x = torch.zeros((), device="cpu", requires_grad=True)
        return bool(torch.autograd.grad(x.clamp(min=0), x)[0])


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
    return ops.where(ops.isnan(shared), shared, _within(x, min, max))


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
    return ops.where(ops.isnan(x), 0, ops.sign(x))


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


def _assign_where(x: Tensor, indices: Sequence[Any], value: Tensor, accumulate: bool = False) -> Tensor:
    """`x[mask] = number`."""
    mask = indices[0]
    if len(indices) != 1 or mask.dtype.kind != "b" or mask.shape != x.shape or value.ndim or accumulate:
        raise Unfusable("it assigns through an index", "pick units with slices and where")
    return ops.where(mask, value, x)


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


def _axes(dim: Dims) -> tuple[int, ...] | None:
    return tuple(dim) if dim else None


def _reduction(function: Rule) -> Rule:
    return lambda x, dim=None, keepdim=False, dtype=None: function(x, _axes(dim), keepdims=keepdim)


def _extreme(function: Rule) -> Rule:
    """Along an axis, the first of several ties gets the whole gradient. The indices are not translated."""

    def rule(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is None:
            return function(x)
        count = x.shape[dim]
        places = np.arange(count, dtype=x.dtype).reshape(-1, *[1] * (x.ndim - 1 - dim % x.ndim))
        is_extreme = ops.logical_or(x == function(x, dim, keepdims=True), ops.isnan(x))
        first = ops.min(ops.where(is_extreme, places, count), dim, keepdims=True)
        return ops.sum(ops.where(first == places, x, 0), dim, keepdims=keepdim), None

    return rule


def _variance(x: Tensor, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False) -> Any:
    mean = ops.mean(x, _axes(dim), keepdims=True)
    squares = ops.sum(ops.square(x - mean), _axes(dim), keepdims=keepdim)
    count = dims.product([x.shape[axis] for axis in _axes(dim) or range(x.ndim)])
    if not isinstance(count, int):
        raise Unfusable("its variance works across the rows of the batch", BY_ROWS)
    freedom = max(count - (1 if correction is None else correction), 0)
    return squares * (1 / freedom if freedom else math.nan), ops.reshape(mean, squares.shape, allowzero=True)


def _root(x: Tensor) -> Tensor:
    """A square root whose gradient at 0 is 0, as in PyTorch's norms."""
    return ops.where(x == 0, 0, ops.sqrt(ops.where(x == 0, 1, x)))


def _deviation(variance: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    return _root(variance), mean


def _norm(x: Tensor, order: float = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    if order not in (1, 2, math.inf):
        raise unknown_operator(f"a norm of order {order}")
    if order == 2:
        return _root(ops.sum(x * x, _axes(dim), keepdims=keepdim))
    return (ops.sum if order == 1 else ops.max)(ops.abs(x), _axes(dim), keepdims=keepdim)


def _logsumexp(x: Tensor, dim: Sequence[int], keepdim: bool = False) -> Tensor:
    top = ops.max(x, tuple(dim), keepdims=True)
    top = ops.where(ops.abs(top) == math.inf, 0, top)
    total = ops.log(ops.sum(ops.exp(x - top), tuple(dim), keepdims=True)) + top
    return total if keepdim else ops.squeeze(total, tuple(dim))


def _affine(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Tensor, bias: Tensor, epsilon: float) -> Any:
    return ops.layer_norm(x, weight, bias, axis=-len(shape), epsilon=epsilon), None, None


def _group_norm(x: Tensor, weight: Tensor, bias: Tensor, *sizes: Any) -> Any:
    rows, channels, _, groups, epsilon = sizes
    if x.ndim != 2:
        raise unknown_operator("group_norm on a tensor that is not a matrix")
    grouped = ops.layer_norm(x.reshape(rows, groups, channels // groups), epsilon=epsilon)
    return _affine(grouped.reshape(x.shape), weight, bias), None, None


def _batch_norm(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *settings: Any) -> Any:
    epsilon = settings[-1]
    if x.ndim != 2:
        raise unknown_operator("batch_norm on a tensor that is not a matrix")
    return _affine((x - mean) * (1 / ops.sqrt(variance + epsilon)), weight, bias), None, None


def _add_product(start: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return _scaled(a @ b, alpha) + _scaled(start, beta) if beta else _scaled(a @ b, alpha)


def _roll(x: Tensor, shifts: Sequence[int], axes: Sequence[int] = ()) -> Tensor:
    if not axes or not all(isinstance(x.shape[axis], int) for axis in axes):
        raise Unfusable("it rolls a tensor across the rows of the batch", BY_ROWS)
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
    abs atanh ceil cos cosh erf exp expm1 floor floor_divide log log10 log1p log2 maximum minimum relu remainder
    round sigmoid silu sin sinh sqrt tan tanh
"""

# Their tensor arguments are first cast to the dtype of the result. A rule for an overload comes before the others.
ARITHMETIC: dict[str, Rule] = {
    **{name: getattr(ops, name) for name in _SAME_NAME.split()},
    "_log_softmax": lambda x, dim, half_to_float: ops.log_softmax(x, dim),
    "_native_batch_norm_legit_no_training": _batch_norm,
    "_prelu_kernel": lambda x, slope: ops.leaky_relu(x, slope=slope),
    "_softmax": lambda x, dim, half_to_float: ops.softmax(x, dim),
    "_to_copy": lambda x, **options: x,
    "add": lambda a, b, alpha=1: ops.add(a, _scaled(b, alpha)),
    "addcdiv": lambda x, a, b, value=1: x + _scaled(a / b, value),
    "addcmul": lambda x, a, b, value=1: x + _scaled(a * b, value),
    "addmm": _add_product,
    "amax": _reduction(ops.max),
    "amin": _reduction(ops.min),
    "baddbmm": _add_product,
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
    "div": _divide,
    "elu": _elu,
    "exp2": lambda x: ops.pow(2.0, x),
    "fill": _fill,
    "flip": lambda x, axes: ops.reverse(x, tuple(axes)),
    "fmod": _fmod,
    "frac": lambda x: x - _truncate(x),
    "gelu": _gelu,
    "glu": _glu,
    "hardshrink": lambda x, bound=0.5: _shrink(x, bound, 0),
    "hardsigmoid": lambda x: _hardtanh(x / 6 + 0.5, 0, 1),
    "hardswish": lambda x: x * _hardtanh(x / 6 + 0.5, 0, 1),
    "hardtanh": _hardtanh,
    "heaviside": lambda x, at_zero: ops.where(x == 0, at_zero, ops.astype(x > 0, x.dtype)),
    "leaky_relu": lambda x, slope=0.01: ops.leaky_relu(x, slope=slope),
    "lerp": _lerp,
    "linalg_vector_norm": _norm,
    "log_sigmoid_forward": lambda x: (-ops.softplus(-x), None),
    "logaddexp": lambda a, b: ops.maximum(a, b) + ops.softplus(-ops.abs(ops.where(a == b, 0, a - b))),
    "logit": _logit,
    "logsumexp": _logsumexp,
    "max": _extreme(ops.max),
    "mean": _reduction(ops.mean),
    "min": _extreme(ops.min),
    "mish": lambda x: x * ops.tanh(ops.softplus(x)),
    "mm": ops.matmul,
    "mul": ops.multiply,
    "mv": ops.matmul,
    "nan_to_num": _nan_to_num,
    "native_group_norm": _group_norm,
    "native_layer_norm": _layer_norm,
    "neg": ops.negative,
    "pow": _power,
    "reciprocal": lambda x: 1 / x,
    "repeat": _repeat,
    "roll": _roll,
    "rsqrt": lambda x: 1 / ops.sqrt(x),
    "rsub": lambda a, b, alpha=1: ops.subtract(b, _scaled(a, alpha)),
    "sgn": _sign,
    "sign": _sign,
    "softplus": _softplus,
    "softshrink": lambda x, bound=0.5: _shrink(x, bound, bound),
    "stack": lambda parts, dim=0: ops.stack(parts, dim),
    "std": lambda *arguments, **keywords: _root(_variance(*arguments, **keywords)[0]),
    "std_mean": lambda *arguments, **keywords: _deviation(*_variance(*arguments, **keywords)),
    "sub": lambda a, b, alpha=1: ops.subtract(a, _scaled(b, alpha)),
    "sum": _reduction(ops.sum),
    "threshold": lambda x, threshold, value: ops.where(x <= threshold, value, x),
    "trunc": _truncate,
    "var": lambda *arguments, **keywords: _variance(*arguments, **keywords)[0],
    "var_mean": _variance,
    "zero": lambda x: ops.zeros_like(x),
}

_COMPARISONS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}

# These take masks, or give them. Their floating-point arguments are first cast to the dtype of the step.
LOGIC: dict[str, Rule] = {
    **{name: getattr(ops, ours) for name, ours in _COMPARISONS.items()},
    **{f"bitwise_{name}": getattr(ops, f"logical_{name}") for name in ("and", "or", "xor", "not")},
    **{f"logical_{name}": _logical(getattr(ops, f"logical_{name}")) for name in ("and", "or", "xor", "not")},
    "index_put": _assign_where,
    "isinf": lambda x: ops.abs(x) == math.inf,
    "isnan": ops.isnan,
    "masked_fill": lambda x, mask, value: ops.where(mask, value, x),
    "where": ops.where,
}

# The number that each fills its result with. None stands for its last argument.
FACTORIES: dict[str, float | None] = {
    **dict.fromkeys(("empty", "empty_like", "new_empty", "new_zeros", "zeros", "zeros_like"), 0),
    **dict.fromkeys(("new_ones", "ones", "ones_like"), 1),
    **dict.fromkeys(("full", "full_like", "new_full", "scalar_tensor"), None),
}
