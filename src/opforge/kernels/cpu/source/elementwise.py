"""Elementwise functions on vectors, to a few units in the last place. All keep NaN. A truth value is 0 or 1."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opforge.kernels.cpu.source import lanewise
from opforge.kernels.cpu.source.lanewise import (
    absolute,
    copy_sign,
    equal,
    exponent_from_low_bits,
    exponent_of,
    less,
    mantissa_of,
    nearest,
    not_equal,
    truncated_remainder,
    where,
)
from opforge.kernels.cpu.source.vectors import at_least, at_most, inline

_LN2 = math.log(2)
# ln(2) in two parts, of which the first has few enough bits to be multiplied exactly.
_LN2_HIGH, _LN2_LOW = 0.693145751953125, 1.4286068203094173e-06
_TANH_SATURATES = 20.0
# erf(x) = tanh(x * p(x * x)) within float32's rounding up to this size, beyond which it rounds to 1.
_ERF_SATURATES = 4.0
_ERF_FIT = (
    5.689216702e-09,
    2.21645491e-08,
    -4.754705245e-06,
    8.446214649e-05,
    -0.0006146257197,
    -0.0001954329274,
    0.1027698972,
    1.128379246,
)
# Its own series, for sizes below 0.5.
_ERF_SERIES = tuple([2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(5, -1, -1)])


@inline
def _polynomial(x: Any, coefficients: tuple[float, ...]) -> Any:
    """The highest power comes first."""
    total = x * coefficients[0] + coefficients[1]
    for index in range(2, len(coefficients)):
        total = total * x + coefficients[index]
    return total


@inline
def sign(x: Any) -> Any:
    return where(equal(x, x), less(0.0, x) - less(x, 0.0), x)


@inline
def remainder(a: Any, b: Any) -> Any:
    rest = truncated_remainder(a, b)
    return where(not_equal(rest, 0.0) * not_equal(less(b, 0.0), less(rest, 0.0)), rest + b, rest)


@inline
def floor_divide(a: Any, b: Any) -> Any:
    rest = truncated_remainder(a, b)
    below = not_equal(rest, 0.0) * not_equal(less(b, 0.0), less(rest, 0.0))
    return where(equal(b, 0.0), a / b, nearest((a - rest) / b) - below)


@functools.cache
def functions(element: str) -> dict[str, Callable[..., Any]]:
    """What emitted source may call, by name."""
    info, is_single = np.finfo(element), element == "float32"
    # Adding this rounds to an integer and leaves it, biased as an exponent, in the lowest bits.
    rounder = 1.5 * 2.0**info.nmant + (info.maxexp - 1)
    smallest, infinite, tiny = info.minexp * _LN2, info.maxexp * _LN2, float(info.smallest_normal)
    exp_series = tuple([1 / math.factorial(power) for power in range(6 if is_single else 13, 0, -1)])
    doubled_series = tuple([c * 2.0 ** (len(exp_series) - k) for k, c in enumerate(exp_series)])
    longer_series = (1 / math.factorial(len(exp_series) + 1), *exp_series)
    power_series = (*[c * _LN2 ** (len(exp_series) - k) for k, c in enumerate(exp_series)], 1.0)
    log_series = tuple([2 / power for power in range(9 if is_single else 21, 0, -2)])

    @inline
    def sigmoid(x: Any) -> Any:
        x = at_most(at_least(x, -infinite), -smallest)
        shifted = x * (-1 / _LN2) + rounder
        if not is_single:
            rest = x * (-1 / _LN2) - (shifted - rounder)
            return 1.0 / (exponent_from_low_bits(shifted) * _polynomial(rest, power_series) + 1.0)
        # 2**(8 * rest) = (even + odd) / (even - odd), Pade's approximant of order 3, which shares the one division.
        # The 8 keeps both below 1, so that the last product overflows no sooner than the power does.
        rest = x * (-1 / (8 * _LN2)) - (shifted * 0.125 - rounder / 8)
        even = rest * rest + 10 / (8 * _LN2) ** 2
        slope = even * (8 * _LN2 / 12) + 25 / (48 * _LN2)
        below = even - rest * slope
        return below / (exponent_from_low_bits(shifted) * (even + rest * slope) + below)

    @inline
    def tanh(x: Any) -> Any:
        """exp(2 * x) - 1 is formed without adding and taking away the 1, which would lose a small x."""
        x = at_most(at_least(x, -_TANH_SATURATES), _TANH_SATURATES)
        shifted = x * (2 / _LN2) + rounder
        scale, half_rest = exponent_from_low_bits(shifted), x - (shifted - rounder) * (_LN2 / 2)
        if not is_single:
            less_one = scale * (half_rest * _polynomial(half_rest, doubled_series)) + (scale - 1.0)
            return less_one / (less_one + 2.0)
        # The same approximant, as above / (above - gap).
        even = half_rest * half_rest + 2.5
        gap = half_rest * (even * (1 / 3) + 25 / 6)
        above = gap * 0.5 + even
        return ((scale - 1.0) * above + gap) / (scale * above + (above - gap))

    @inline
    def exp(x: Any) -> Any:
        """The scale is halved and the rest doubled, so that only the last product can overflow."""
        x = at_most(at_least(x, smallest), infinite + 0.25)
        shifted = x * (1 / _LN2) + (rounder - 1)
        power = shifted - (rounder - 1)
        rest = x - power * _LN2_HIGH - power * _LN2_LOW
        return exponent_from_low_bits(shifted) * ((rest * _polynomial(rest, longer_series) + 1.0) * 2.0)

    @inline
    def log(x: Any) -> Any:
        """With x = 2**power * m and m near 1, log(m) is twice the inverse tanh of (m - 1) / (m + 1)."""
        m = mantissa_of(x)
        is_high = less(math.sqrt(2), m)
        m, power = where(is_high, m * 0.5, m), exponent_of(x) + is_high
        ratio = (m - 1.0) / (m + 1.0)
        result = ratio * _polynomial(ratio * ratio, log_series) + power * _LN2_LOW + power * _LN2_HIGH
        return where(less(x, tiny), where(less(x, 0.0), math.nan, -math.inf), where(less(x, math.inf), result, x))

    @inline
    def softplus(x: Any) -> Any:
        small = exp(0.0 - absolute(x))
        total = small + 1.0
        # The last term restores what adding 1 rounded away.
        return at_least(x, 0.0) + (log(total) + (small - (total - 1.0)) / total)

    @inline
    def erf(x: Any) -> Any:
        size = at_most(absolute(x), _ERF_SATURATES)
        large = where(less(size, _ERF_SATURATES), tanh(size * _polynomial(size * size, _ERF_FIT)), size / size)
        return copy_sign(where(less(size, 0.5), size * _polynomial(size * size, _ERF_SERIES), large), x)

    derived = (sigmoid, tanh, exp, log, softplus, sign, remainder, floor_divide)
    return {
        **lanewise.FUNCTIONS,
        **{function.__name__: function for function in derived},
        "erf": erf if is_single else lanewise.library_erf,
        "at_least": at_least,
    }
