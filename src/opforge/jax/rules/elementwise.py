"""Elementwise primitives, with XLA's results where ours differ. Their inputs need not be whole."""

import math
from collections.abc import Callable

import numpy as np
from jax import lax

from opforge import ops
from opforge.core.subgraphs import Subgraph
from opforge.core.tracing import trace
from opforge.core.types import Tensor
from opforge.jax.rules import special
from opforge.jax.rules.sites import Rule, Site, known
from opforge.ops.annotating import with_gradient

_ERF_SLOPE = 2 / math.sqrt(math.pi)
_SAME_NAME = "acos acosh asin asinh atan atan2 atanh ceil cos cosh erf exp expm1 floor log log1p sign sin sinh sqrt"
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(ops, name) for name in (*_SAME_NAME.split(), "square", "tan", "tanh")},
    "add": ops.add,
    "add_any": ops.add,
    "sub": ops.subtract,
    "neg": ops.negative,
    "logistic": ops.sigmoid,
    "is_finite": ops.isfinite,
    "stop_gradient": ops.stop_gradient,
    "and": ops.bitwise_and,
    "or": ops.bitwise_or,
    "xor": ops.bitwise_xor,
    "not": ops.bitwise_invert,
    "shift_left": ops.bitwise_left_shift,
    "eq": ops.equal,
    "ne": ops.not_equal,
    # `searchsorted` compares with these, and puts NaN last.
    "lt_to": lambda x, y: ops.less(x, y) | (ops.equal(x, x) & ops.not_equal(y, y)),
    "le_to": lambda x, y: ops.less_equal(x, y) | ops.not_equal(y, y),
    "digamma": special.digamma,
    "rsqrt": lambda x: 1 / ops.sqrt(x),
    "exp2": lambda x: ops.exp(x * math.log(2)),
    "log2": ops.log2,
    "exp2m1": lambda x: ops.expm1(x * math.log(2)),
    "log2p1": lambda x: ops.log1p(x) / math.log(2),
    "fma": lambda a, b, c: a * b + c,
    "fmuladd": lambda a, b, c: a * b + c,
    "polynomial": lambda x, *coefficients: special.horner(x, coefficients),
    "sinpi": special.sinpi,
    "cospi": lambda x: special.sinpi(0.5 - ops.abs(x - 2 * ops.round(x / 2))),
    "one_minus_square": lambda x: (1 - x) * (1 + x),
}
_ORDERS = {
    "lt": ops.less,
    "le": ops.less_equal,
    "gt": ops.greater,
    "ge": ops.greater_equal,
    "max": ops.maximum,
    "min": ops.minimum,
}
# They name a value, or place it on devices.
_IDENTITIES = ("copy", "copy_p", "name", "pvary", "sharding_constraint", "reshard", "random_clone", "stage")


def as_number(x: Tensor) -> Tensor:
    return ops.astype(x, "int32") if x.dtype.kind == "b" else x


def _plain(function: Callable[..., Tensor]) -> Rule:
    return lambda site, *inputs: function(*inputs)


def _ordering(function: Callable[..., Tensor]) -> Rule:
    return lambda site, *inputs: function(*map(as_number, inputs))


def _with_slope(function: Callable[[Tensor], Tensor], slope: Callable[[Tensor, Tensor], Tensor]) -> Rule:
    """For a formula whose own gradient would be costly or inexact. `slope` takes the argument and the result."""

    def rule(site: Site, x: Tensor) -> Tensor:
        y = ops.astype(function(x), site.dtype)
        if not site.trains or known(x) is not None:
            return y
        backward = trace(lambda x, y, g: g * ops.astype(slope(x, y), site.dtype), x.type, x.type, x.type)
        return with_gradient([y], [x], [x, y], Subgraph(backward))[0]

    return rule


def _abs(site: Site, x: Tensor) -> Tensor:
    """JAX's slope at 0 is 1."""
    return ops.abs(x) + ops.where(x == 0, x, 0) if site.trains and x.dtype.kind == "f" else ops.abs(x)


def _convert(site: Site, x: Tensor) -> Tensor:
    if x.dtype.kind != "f" or site.dtype.kind not in "iu":
        return ops.astype(x, site.dtype)
    # XLA saturates, and turns NaN into 0.
    limits = np.iinfo(site.dtype)
    is_low, is_high = x <= float(limits.min), x >= float(limits.max)
    inside = ops.astype(ops.where(is_low | is_high | ops.isnan(x), 0, x), site.dtype)
    return ops.where(is_low, limits.min, ops.where(is_high, limits.max, inside))


def _divide(site: Site, x: Tensor, y: Tensor) -> Tensor:
    """Integers round towards 0, and a quotient by 0 has all bits set."""
    if site.dtype.kind == "f":
        return ops.divide(x, y)
    quotient = ops.floor_divide(x - _remainder(site, x, y), ops.where(y == 0, 1, y))
    return ops.where(y == 0, ~np.zeros((), site.dtype), quotient)


def _remainder(site: Site, x: Tensor, y: Tensor) -> Tensor:
    """It has the sign of `x`. That of an integer by 0 is `x`."""
    if site.dtype.kind == "f":
        size = ops.remainder(ops.where(x < 0, -x, x), ops.abs(y))
        return ops.where(x < 0, -size, size)
    floored = ops.remainder(x, ops.where(y == 0, 1, y))
    return ops.where(y == 0, x, ops.where((floored != 0) & ((x < 0) ^ (y < 0)), floored - y, floored))


def _power(site: Site, x: Tensor, y: Tensor) -> Tensor:
    return ops.pow(x, ops.astype(y, site.dtype))


def _integer_power(site: Site, x: Tensor) -> Tensor:
    def power(exponent: int) -> Tensor:
        if exponent < 2:
            return x if exponent else np.ones((), site.dtype)
        square = ops.square(power(exponent // 2))
        return square * x if exponent % 2 else square

    exponent = int(site.params["y"])
    return power(exponent) if exponent >= 0 else 1 / power(-exponent)


def _round(site: Site, x: Tensor) -> Tensor:
    if site.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        return ops.round(x)
    towards_zero = ops.trunc(x)
    return ops.where(ops.abs(x - towards_zero) >= 0.5, towards_zero + ops.sign(x), towards_zero)


def select(which: Tensor, *cases: Tensor) -> Tensor:
    data = known(which)
    if data is not None and data.size == 1:
        return cases[min(max(int(data.item()), 0), len(cases) - 1)]
    if which.dtype.kind == "b":
        return ops.where(which, cases[-1], cases[0])
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        result = ops.where(which >= number, case, result)
    return result


RULES: dict[str, Rule] = {
    **{name: _plain(function) for name, function in _FUNCTIONS.items()},
    **{name: _ordering(function) for name, function in _ORDERS.items()},
    **dict.fromkeys(_IDENTITIES, lambda site, x: x),
    "optimization_barrier": lambda site, *inputs: inputs,
    "device_put": lambda site, *inputs: inputs,
    "mul": lambda site, x, y: ops.multiply(ops.astype(x, site.dtype), ops.astype(y, site.dtype)),
    "abs": _abs,
    "cbrt": _with_slope(lambda x: ops.sign(x) * ops.pow(ops.abs(x), 1 / 3), lambda x, y: 1 / (3 * y * y)),
    "erfc": _with_slope(special.erfc, lambda x, y: -_ERF_SLOPE * ops.exp(-x * x)),
    "erf_inv": _with_slope(special.erf_inv, lambda x, y: ops.exp(y * y) / _ERF_SLOPE),
    "lgamma": _with_slope(special.lgamma, lambda x, y: special.digamma(x)),
    "convert_element_type": _convert,
    "div": _divide,
    "rem": _remainder,
    "pow": _power,
    "integer_pow": _integer_power,
    "round": _round,
    "select_n": _plain(select),
    "clamp": lambda site, low, x, high: ops.minimum(ops.maximum(x, low), high),
}
