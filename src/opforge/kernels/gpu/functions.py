# mypy: disable-error-code="untyped-decorator"
"""The elementwise functions that emitted source calls. Those on floats take float32 and float64, and keep NaN.

These are formulas, because Triton's interpreter has no libdevice.
"""

import math

import triton
import triton.language as tl

LN2, PI = tl.constexpr(math.log(2)), tl.constexpr(math.pi)
# Beyond this, 1 is nothing beside a square.
LARGE = tl.constexpr(1e8)


@triton.jit
def truth(condition: tl.tensor) -> tl.tensor:
    return condition.to(tl.float32)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((a > b) | (a != a), a, b)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((a < b) | (a != a), a, b)


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    """Triton's plain one is exact only in float64."""
    if x.dtype == tl.float64:  # noqa: SIM108
        root = tl.sqrt(x)
    else:
        root = tl.sqrt_rn(x)
    return root


@triton.jit
def has_minus(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32).to(tl.int32, bitcast=True) < 0


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-x))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Near 0 the quotient would cancel, so its series stands in."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    if x.dtype == tl.float64:
        # Lambert's continued fraction.
        rest = square * 0.0 + 15.0
        for k in tl.static_range(6, -1, -1):
            rest = (2.0 * k + 1.0) + square / rest
        series = x / rest
    return tl.where(square < 0.0625, series, 1.0 - 2.0 / (1.0 + tl.exp(x + x)))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    total = small + 1.0
    # The last term restores what adding 1 rounded away.
    return tl.where(x < 0.0, 0.0, x) + (tl.log(total) + (small - (total - 1.0)) / total)


@triton.jit
def sign(x: tl.tensor) -> tl.tensor:
    return tl.where(x == x, truth(x > 0.0) - truth(x < 0.0), x)


@triton.jit
def nearest(x: tl.tensor) -> tl.tensor:
    """Halves go to even."""
    low = tl.floor(x)
    is_odd = tl.floor(low * 0.5) * 2.0 != low
    return tl.where((x - low > 0.5) | ((x - low == 0.5) & is_odd), low + 1.0, low)


@triton.jit
def remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    rest = a % b
    return tl.where((rest != 0.0) & ((b < 0.0) != (rest < 0.0)), rest + b, rest)


@triton.jit
def floor_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(b == 0.0, a / b, nearest((a - remainder(a, b)) / b))


@triton.jit
def power(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    size = tl.where((b == 0.0) | (tl.abs(a) == 1.0), 1.0, tl.exp(b * tl.log(tl.abs(a))))
    of_whole = tl.where(tl.floor(b * 0.5) * 2.0 == b, size, with_sign(size, a))
    return tl.where(tl.floor(b) == b, of_whole, tl.where((a < 0.0) & (a > float("-inf")), float("nan"), size))


@triton.jit
def half_power(x: tl.tensor) -> tl.tensor:
    return tl.where(x == float("-inf"), float("inf"), tl.abs(sqrt(x)))


@triton.jit
def with_sign(size: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where(has_minus(x), size * -1.0, size)


@triton.jit
def log2(x: tl.tensor) -> tl.tensor:
    return tl.log(x) * 1.4426950408889634


@triton.jit
def log10(x: tl.tensor) -> tl.tensor:
    return tl.log(x) * 0.4342944819032518


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """The last term restores what adding 1 rounded away."""
    total = x + 1.0
    return tl.log(total) + tl.where(tl.abs(x) < 1.0, (x - (total - 1.0)) / total, 0.0)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    half = tanh(x * 0.5)
    return tl.where(tl.abs(x) < 1.0, 2.0 * half / (1.0 - half), tl.exp(x) - 1.0)


@triton.jit
def cosh(x: tl.tensor) -> tl.tensor:
    """The exponential itself would overflow too soon."""
    root = tl.exp(tl.abs(x) * 0.5)
    half = 0.5 * root * root
    return half + 0.25 / half


@triton.jit
def sinh(x: tl.tensor) -> tl.tensor:
    return tanh(x) * cosh(x)


@triton.jit
def asinh(x: tl.tensor) -> tl.tensor:
    size = tl.abs(x)
    usual = log1p(size + x * x / (sqrt(x * x + 1.0) + 1.0))
    return with_sign(tl.where(size > LARGE, tl.log(size) + LN2, usual), x)


@triton.jit
def acosh(x: tl.tensor) -> tl.tensor:
    return tl.where(x > LARGE, tl.log(x) + LN2, log1p(x - 1.0 + sqrt(x - 1.0) * sqrt(x + 1.0)))


@triton.jit
def atanh(x: tl.tensor) -> tl.tensor:
    size = tl.abs(x)
    return with_sign(0.5 * log1p(2.0 * size / (1.0 - size)), x)


@triton.jit
def tan(x: tl.tensor) -> tl.tensor:
    return tl.sin(x) / tl.cos(x)


@triton.jit
def atan2(y: tl.tensor, x: tl.tensor) -> tl.tensor:
    rise, run = tl.abs(y), tl.abs(x)
    # Two zeros, or two infinities, have no quotient.
    ratio = tl.where(rise == run, truth(rise > 0.0), minimum(rise, run) / maximum(rise, run))
    # Halving the angle leaves a tangent below 0.42, for which the series is short.
    half = ratio / (sqrt(ratio * ratio + 1.0) + 1.0)
    series = half * 0.0
    for k in tl.static_range(20 if x.dtype == tl.float64 else 8, -1, -1):
        series = 2.0 / (2 * k + 1) - series * (half * half)
    angle = tl.where(rise > run, PI / 2 - half * series, half * series)
    return with_sign(tl.where(has_minus(x), PI - angle, angle), y)


@triton.jit
def atan(x: tl.tensor) -> tl.tensor:
    return atan2(x, tl.full(x.shape, 1.0, x.dtype))


@triton.jit
def asin(x: tl.tensor) -> tl.tensor:
    return atan2(x, sqrt((1.0 - x) * (1.0 + x)))


@triton.jit
def acos(x: tl.tensor) -> tl.tensor:
    return atan2(sqrt((1.0 - x) * (1.0 + x)), x)


@triton.jit
def integer_floor_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """0 where `b` is. Triton's own rounds towards 0."""
    divisor = tl.where(b == 0, 1, b)
    quotient = a // divisor
    rest = a - quotient * divisor
    return tl.where(b == 0, 0, quotient - ((rest != 0) & ((rest < 0) != (divisor < 0))).to(quotient.dtype))


@triton.jit
def integer_remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(b == 0, 0, a - integer_floor_divide(a, b) * b)


@triton.jit
def integer_pow(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """A negative power is truncated."""
    count, square = tl.where(b < 0, b & 1, b), a
    result = (a | b) * 0 + 1
    for _ in range(a.dtype.primitive_bitwidth):
        result = tl.where((count & 1) != 0, result * square, result)
        count, square = count >> 1, square * square
    return tl.where((b < 0) & (tl.abs(a) != 1), 0, result)


@triton.jit
def left_shift(x: tl.tensor, count: tl.tensor) -> tl.tensor:
    is_inside = (count >= 0) & (count < x.dtype.primitive_bitwidth)
    return tl.where(is_inside, x << tl.where(is_inside, count, 0), 0)


@triton.jit
def right_shift(x: tl.tensor, count: tl.tensor) -> tl.tensor:
    is_inside = (count >= 0) & (count < x.dtype.primitive_bitwidth)
    return tl.where(is_inside, x >> tl.where(is_inside, count, 0), x * 0 - (x < 0).to(x.dtype))
