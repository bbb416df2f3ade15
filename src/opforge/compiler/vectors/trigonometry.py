"""Trigonometric functions and their inverses, to a few units in the last place."""

import math
from fractions import Fraction

from opforge.compiler.vectors import coefficients
from opforge.compiler.vectors.builder import Register
from opforge.compiler.vectors.floats import (
    FORMATS,
    absolute,
    bits,
    copy_sign,
    flipped,
    fused,
    polynomial,
    select,
    square_root,
    unless,
)

_HALF_PI = Fraction("1.57079632679489661923132169163975144209858469968755291048747229615")
# Larger angles go to the C library, which knows more digits of pi.
_LARGEST_ANGLE = {"float32": 2.0**17, "float64": 2.0**40}


def _parts_of_half_pi(dtype: str) -> list[float]:
    """Three floats with that sum. All are positive, so that taking none of each from -0 leaves -0."""
    parts, left = [], _HALF_PI
    for _ in range(3):
        unit = Fraction(2) ** (math.frexp(left)[1] - 1 - FORMATS[dtype].mantissa_bits)
        parts.append(float(left // unit * unit))
        left %= unit
    return parts


def _quadrant(x: Register) -> tuple[Register, Register, Register]:
    """The nearest number of quarter turns, in the lowest bits of an integer, and the sine and cosine of the rest."""
    rounder = FORMATS[x.dtype].rounder
    shifted = x * (2 / math.pi) + rounder
    turns, rest = shifted - rounder, x
    for part in _parts_of_half_pi(x.dtype):
        rest = fused(turns, -part, rest)
    square = rest * rest
    return bits(shifted), rest * polynomial(square, coefficients.SIN), polynomial(square, coefficients.COS)


def _at_any_size(name: str, x: Register, usual: Register) -> Register:
    def from_library(angle: Register) -> Register:
        return x.builder.call(name + "f" * (x.dtype == "float32"), [angle], x.dtype)

    return unless(absolute(x) > _LARGEST_ANGLE[x.dtype], usual, from_library, x)


def sin(x: Register) -> Register:
    turns, sine, cosine = _quadrant(x)
    return _at_any_size("sin", x, flipped(select((turns & 1).equals(0), sine, cosine), turns >> 1))


def cos(x: Register) -> Register:
    turns, sine, cosine = _quadrant(x)
    return _at_any_size("cos", x, flipped(select((turns & 1).equals(0), cosine, sine), turns + 1 >> 1))


def tan(x: Register) -> Register:
    turns, sine, cosine = _quadrant(x)
    is_even = (turns & 1).equals(0)
    return _at_any_size("tan", x, flipped(select(is_even, sine, cosine) / select(is_even, cosine, sine), turns))


def _small_asin(x: Register) -> tuple[Register, Register]:
    """Whether |x| is below 1/2. There asin(|x|), and elsewhere acos(|x|) / 2."""
    size = absolute(x)
    is_small = size < 0.5
    square = select(is_small, x * x, 0.5 - size * 0.5)
    return is_small, select(is_small, size, square_root(square)) * polynomial(square, coefficients.ASIN)


def asin(x: Register) -> Register:
    is_small, angle = _small_asin(x)
    return copy_sign(select(is_small, angle, math.pi / 2 - angle * 2.0), x)


def acos(x: Register) -> Register:
    is_small, angle = _small_asin(x)
    return select(is_small, math.pi / 2 - copy_sign(angle, x), select(x < 0.0, math.pi - angle * 2.0, angle * 2.0))


def _angle(ratio: Register, is_steep: Register) -> Register:
    """The angle whose tangent, or where it is steep whose cotangent, is `ratio`, from 0 to 1."""
    angle = ratio * polynomial(ratio * ratio, coefficients.ATAN)
    return select(is_steep, math.pi / 2 - angle, angle)


def atan(x: Register) -> Register:
    size = absolute(x)
    is_steep = size > 1.0
    return copy_sign(_angle(select(is_steep, 1.0 / size, size), is_steep), x)


def atan2(y: Register, x: Register) -> Register:
    rise, run = absolute(y), absolute(x)
    is_steep = rise > run
    ratio = select(is_steep, run, rise) / select(is_steep, rise, run)
    # Two zeros, or two infinities, have no quotient.
    angle = _angle(select(rise.equals(run), (rise > 0.0).astype(x.dtype), ratio), is_steep)
    return copy_sign(select(bits(x) < 0, math.pi - angle, angle), y)
