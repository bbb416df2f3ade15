"""Exponentials, logarithms and the functions that are made of them, to a few units in the last place.

Results below the smallest normal number may be 0.
"""

import math
from fractions import Fraction

from opforge.compiler.vectors import coefficients
from opforge.compiler.vectors.builder import Register
from opforge.compiler.vectors.floats import (
    FORMATS,
    absolute,
    at_least,
    at_most,
    bits,
    copy_sign,
    filled,
    fused,
    polynomial,
    rounded,
    select,
    square_root,
)

_LN2 = math.log(2)
# ln(2) in two parts, of which the first has few enough bits to be multiplied exactly.
_LN2_HIGH, _LN2_LOW = 0.693145751953125, 1.4286068203094173e-06
_TWO_OVER_LN2 = 2 / Fraction("0.693147180559945309417232121458176568")
# Beyond these sizes the functions round to 1, or to -1.
_TANH_SATURATES, _EXPM1_SATURATES, _ERF_SATURATES = 20.0, 40.0, 6.0


def _rounder(x: Register, less: int = 0) -> float:
    """Adding this rounds to an integer n, and leaves the biased exponent of 2**(n - less) in the lowest bits."""
    return FORMATS[x.dtype].rounder + FORMATS[x.dtype].bias - less


def _power_of_two(shifted: Register) -> Register:
    """The power whose biased exponent is the lowest bits."""
    return (bits(shifted) << FORMATS[shifted.dtype].mantissa_bits).view(shifted.dtype)


def _limits(x: Register) -> tuple[float, float]:
    """The logarithms of the smallest normal number, and of the first power of two that overflows."""
    bias = FORMATS[x.dtype].bias
    return (1 - bias) * _LN2, (1 + bias) * _LN2


def _reduced(x: Register, less: int) -> tuple[Register, Register]:
    """`scale` and a small `rest` with exp(x) = 2**less * scale * exp(rest). `less` keeps `scale` from overflowing."""
    shifted = x * (1 / _LN2) + _rounder(x, less)
    power = shifted - _rounder(x, less)
    return _power_of_two(shifted), x - power * _LN2_HIGH - power * _LN2_LOW


def _exp_of_bounded(x: Register, less: int = 1, factor: float = 1.0) -> Register:
    scale, rest = _reduced(x, less)
    return scale * polynomial(rest, coefficients.EXP, factor * 2**less)


def _scaled_expm1(x: Register, less: int) -> Register:
    """expm1(x) / 2**less, for a bounded `x`."""
    scale, rest = _reduced(x, less)
    return scale * (rest * polynomial(rest, coefficients.EXPM1)) - (0.5**less - scale)


def exp(x: Register) -> Register:
    smallest, infinite = _limits(x)
    return _exp_of_bounded(at_most(at_least(x, smallest), infinite + 0.25))


def expm1(x: Register) -> Register:
    return _scaled_expm1(at_most(at_least(x, -_EXPM1_SATURATES), _limits(x)[1] + 0.25), 1) * 2.0


def sinh(x: Register) -> Register:
    quarter = _scaled_expm1(at_most(absolute(x), _limits(x)[1] + _LN2 + 0.25), 2)
    return copy_sign(quarter * 2.0 + quarter / (quarter + 0.25) * 0.5, x)


def cosh(x: Register) -> Register:
    half = _exp_of_bounded(at_most(absolute(x), _limits(x)[1] + _LN2 + 0.25), 2, 0.5)
    return half + 0.25 / half


def sigmoid(x: Register) -> Register:
    """In its lower tail the error is that of rounding `x`."""
    smallest, infinite = _limits(x)
    rounder, x = _rounder(x), at_most(at_least(x, -infinite), -smallest)
    shifted = x * (-1 / _LN2) + rounder
    if x.dtype == "float64":
        rest = x * (-1 / _LN2) - (shifted - rounder)
        return 1.0 / (_power_of_two(shifted) * polynomial(rest, coefficients.EXP2) + 1.0)
    # 2**(8 * rest) = (even + odd) / (even - odd), Pade's approximant of order 3, which shares the one division.
    # The 8 keeps both below 1, so that the last product overflows no sooner than the power does.
    rest = x * (-1 / (8 * _LN2)) - (shifted * 0.125 - rounder / 8)
    even = rest * rest + 10 / (8 * _LN2) ** 2
    slope = even * (8 * _LN2 / 12) + 25 / (48 * _LN2)
    below = even - rest * slope
    return below / (_power_of_two(shifted) * (even + rest * slope) + below)


def tanh(x: Register) -> Register:
    """exp(2 * x) - 1 is formed without adding and taking away the 1, which would lose a small x."""
    x = at_most(at_least(x, -_TANH_SATURATES), _TANH_SATURATES)
    shifted = x * (2 / _LN2) + _rounder(x)
    scale, half_rest = _power_of_two(shifted), x - (shifted - _rounder(x)) * (_LN2 / 2)
    if x.dtype == "float64":
        rest = half_rest + half_rest
        less_one = scale * (rest * polynomial(rest, coefficients.EXPM1)) - (1.0 - scale)
        return less_one / (less_one + 2.0)
    # The approximant of `sigmoid`, as above / (above - gap).
    even = half_rest * half_rest + 2.5
    gap = half_rest * (even * (1 / 3) + 25 / 6)
    above = gap * 0.5 + even
    return (gap - (1.0 - scale) * above) / (scale * above + (above - gap))


def softplus(x: Register) -> Register:
    """log(1 + u) is twice the inverse tanh of u / (u + 2)."""
    small = _exp_of_bounded(at_least(-absolute(x), _limits(x)[0]))
    inverse = 1.0 / (small + 2.0)
    ratio = small * inverse
    return small * (inverse * polynomial(ratio * ratio, coefficients.ATANH_FAR, 2.0)) + at_least(x, 0.0)


def erf(x: Register) -> Register:
    size = at_most(absolute(x), _ERF_SATURATES)
    square = size * size
    tail = _exp_of_bounded(-square) * polynomial(1.0 / (size + 2.0) - 0.25, coefficients.ERF_TAIL)
    return copy_sign(select(size < 1.0, size * polynomial(square, coefficients.ERF), 1.0 - tail), x)


def _normalised(x: Register) -> tuple[Register, Register]:
    """`m` from sqrt(1/2) to sqrt(2), and the whole number `shift` with m = x * 2**shift, for a positive, normal `x`."""
    width = FORMATS[x.dtype].mantissa_bits
    distance = bits(filled(x, math.sqrt(2))) - bits(x)
    # Few processors convert vectors of 64-bit integers.
    shift = distance >> width if x.dtype == "float32" else (distance >> 32).astype("int32") >> width - 32
    return (bits(x) + (distance & -1 << width)).view(x.dtype), shift.astype(x.dtype)


def _normalised_from_any(x: Register) -> tuple[Register, Register]:
    """The same for a denormal `x` too."""
    form = FORMATS[x.dtype]
    is_denormal = x < form.tiny
    m, shift = _normalised(select(is_denormal, x * 2.0**form.mantissa_bits, x))
    return m, select(is_denormal, shift + float(form.mantissa_bits), shift)


def _in_domain(x: Register, logarithm: Register) -> Register:
    """`logarithm` where `x` is positive and finite, and elsewhere the true one."""
    below = select(x < 0.0, filled(x, math.nan), -math.inf)
    return select(x <= 0.0, below, select(x < math.inf, logarithm, x))


def _logarithm(ratio: Register, shift: Register, base: float) -> Register:
    """log(m) is twice the inverse tanh of `ratio`, which is (m - 1) / (m + 1)."""
    unit = math.log(base)
    return ratio * polynomial(ratio * ratio, coefficients.ATANH_NEAR, 2 / unit) - shift * (_LN2 / unit)


def log(x: Register, base: float = math.e) -> Register:
    m, shift = _normalised_from_any(x)
    return _in_domain(x, _logarithm((m - 1.0) / (m + 1.0), shift, base))


def log1p(x: Register) -> Register:
    total = x + 1.0
    m, shift = _normalised(total)
    excess = select(shift.equals(0.0), x, m - 1.0)
    return _in_domain(total, _logarithm(excess / (excess + 2.0), shift, math.e))


def _log1p_or_doubled(size: Register, usual: Register) -> Register:
    """log1p(usual), or log(2 * size) where that is the same and the square of `size` may have overflowed."""
    is_large = size > 2.0 ** (FORMATS[size.dtype].mantissa_bits + 2)
    return log1p(select(is_large, size, usual)) + select(is_large, filled(size, _LN2), 0.0)


def asinh(x: Register) -> Register:
    size, square = absolute(x), x * x
    return copy_sign(_log1p_or_doubled(size, size + square / (square_root(square + 1.0) + 1.0)), x)


def acosh(x: Register) -> Register:
    excess = x - 1.0
    return select(x < 1.0, math.nan, _log1p_or_doubled(x, excess + square_root(excess * (x + 1.0))))


def atanh(x: Register) -> Register:
    size = absolute(x)
    return copy_sign(log1p((size + size) / (1.0 - size)) * 0.5, x)


def _log2_in_two_parts(x: Register) -> tuple[Register, Register]:
    """Their sum has some six more bits than a float. Each `low` is what rounding took from the value before it."""
    m, shift = _normalised_from_any(x)
    excess, inverse = m - 1.0, 1.0 / (m + 1.0)
    ratio = excess * inverse
    ratio_low = fused(-ratio, excess, fused(ratio, -2.0, excess)) * inverse
    factor = rounded(float(_TWO_OVER_LN2), x.dtype)
    factor_low = float(_TWO_OVER_LN2 - Fraction(factor))
    first = fused(ratio, factor, -shift)
    first_low = fused(ratio, factor, -shift - first)
    square = ratio * ratio
    series = square * polynomial(square, coefficients.ATANH_FINE, float(_TWO_OVER_LN2), skip=1) + factor_low
    others = fused(ratio, series, ratio_low * (square * factor + factor) + first_low)
    total = first + others
    return total, others - (total - first)


def power(x: Register, y: Register) -> Register:
    """As C's `pow`. The error grows by one unit in the last place for every 100 of `y`."""
    builder, form, size = x.builder, FORMATS[x.dtype], absolute(x)
    high, low = _log2_in_two_parts(size)
    high = select(size.equals(0.0), -math.inf, select(size < math.inf, high, size))
    exponent = y * high
    bounded = at_most(at_least(exponent, 1.0 - form.bias), form.bias + 1.25)
    shifted = bounded + _rounder(x, 1)
    whole = shifted - _rounder(x, 1)
    rest = select(bounded.equals(exponent), fused(y, low, fused(y, high, -whole)), bounded - whole)
    result = _power_of_two(shifted) * polynomial(rest, coefficients.EXP2, 2.0)
    result = select(y.equals(0.0) | size.equals(1.0), 1.0, result)

    is_whole, half = builder.intrinsic("floor", y).equals(y), y * 0.5
    result = select(is_whole & (builder.intrinsic("floor", half) < half), copy_sign(result, x), result)
    return select(~is_whole & (x < 0.0) & (x > -math.inf), math.nan, result)
