"""Sigmoid and tanh on vectors, to a few units in the last place. Both saturate exactly and keep NaN."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opforge.kernels.cpu.source.vectors import at_least, at_most, exponent_from_low_bits, inline

_LN2 = math.log(2)
_TANH_SATURATES = 20.0


@functools.cache
def activations(element: str) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    info = np.finfo(element)
    # Adding this rounds to an integer and leaves it, biased as an exponent, in the lowest bits.
    rounder = 1.5 * 2.0**info.nmant + (info.maxexp - 1)
    smallest, infinite = info.minexp * _LN2, info.maxexp * _LN2
    last, *series = (1 / math.factorial(power) for power in range(6 if element == "float32" else 13, 0, -1))
    coefficients = tuple(series)

    @inline
    def exponential(x: Any, factor: float) -> tuple[Any, Any, Any]:
        """exp(factor * x) = scale * (1 + rest * ratio), with scale a power of two and |rest| at most ln(2) / 2."""
        shifted = x * (factor / _LN2) + rounder
        rest = x * factor - (shifted - rounder) * _LN2
        ratio = rest * last + coefficients[0]
        for index in range(1, len(coefficients)):
            ratio = ratio * rest + coefficients[index]
        return exponent_from_low_bits(shifted), rest, ratio

    @inline
    def sigmoid(x: Any) -> Any:
        scale, rest, ratio = exponential(at_most(at_least(x, -infinite), -smallest), -1.0)
        return 1.0 / (scale * (rest * ratio + 1.0) + 1.0)

    @inline
    def tanh(x: Any) -> Any:
        scale, rest, ratio = exponential(at_most(at_least(x, -_TANH_SATURATES), _TANH_SATURATES), 2.0)
        less_one = scale * (rest * ratio) + (scale - 1.0)
        return less_one / (less_one + 2.0)

    return sigmoid, tanh
