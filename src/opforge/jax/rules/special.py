"""Special functions that `ops` lacks, as polynomials that are fitted to Python's own on first use."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opforge import ops
from opforge.core.types import Tensor

# From here on, erfc is 0 in float64.
_ERFC_LIMIT = 26.5
# Where erf_inv changes polynomials, in -log(1 - x * x).
_TAIL = 5.0
# The Bernoulli numbers B2, B4 and so on, for Stirling's series, which is summed from this argument on.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
_STIRLING_FROM = 10


def erfc(x: Tensor) -> Tensor:
    """`1 - erf(x)` would lose the tail."""
    size = ops.abs(x)
    t = 2 / (2 + ops.minimum(size, _ERFC_LIMIT))
    tail = t * ops.exp(-size * size) * _fitted(_scaled_erfc, t, 2 / (2 + _ERFC_LIMIT), 1, (11, 26))
    return ops.where(x < 0, 2 - tail, tail)


def _scaled_erfc(t: float) -> float:
    x = 2 / t - 2
    return math.erfc(x) * math.exp(x * x) / t


def erf_inv(x: Tensor) -> Tensor:
    w = -ops.log((1 - x) * (1 + x))
    largest = math.sqrt(-math.log(np.finfo(x.dtype).eps / 2))
    centre = _fitted(_inverse_ratio, w, 0, _TAIL, (9, 22))
    tail = _fitted(_tail_ratio, ops.sqrt(w), math.sqrt(_TAIL), largest, (9, 30))
    return x * ops.where(ops.abs(x) == 1, math.inf, ops.where(w < _TAIL, centre, tail))


def _inverse_ratio(w: float) -> float:
    x = math.sqrt(-math.expm1(-w))
    return -statistics.NormalDist().inv_cdf(math.exp(-w) / (1 + x) / 2) / math.sqrt(2) / x


def _tail_ratio(root: float) -> float:
    return _inverse_ratio(root * root)


def sinpi(x: Tensor) -> Tensor:
    """The argument is reduced before it is multiplied, which is exact."""
    turns = ops.round(x)
    sine = ops.sin(math.pi * (x - turns))
    return ops.where(turns == 2 * ops.round(turns / 2), sine, -sine)


def lgamma(x: Tensor) -> Tensor:
    """It is computed in float64, because the terms cancel near 1 and 2."""
    x = ops.astype(x, "float64")
    factors, z = _shifted(x)
    series = horner(1 / (z * z), [b / ((2 * n + 2) * (2 * n + 1)) for n, b in enumerate(_BERNOULLI)]) / z
    shifted = (z - 0.5) * ops.log(z) - z + math.log(2 * math.pi) / 2 + series
    y = shifted - ops.where(factors[0] < _STIRLING_FROM, ops.log(functools.reduce(ops.multiply, factors)), 0)
    reflected = math.log(math.pi) - ops.log(ops.abs(sinpi(x))) - y
    return ops.where(ops.isinf(x), math.inf, ops.where(x < 0.5, reflected, y))


def digamma(x: Tensor) -> Tensor:
    x = ops.astype(x, "float64")
    factors, z = _shifted(x)
    series = horner(1 / (z * z), [b / (2 * n + 2) for n, b in enumerate(_BERNOULLI)]) / (z * z)
    steps = functools.reduce(ops.add, [1 / factor for factor in factors])
    y = ops.log(z) - 0.5 / z - series - ops.where(factors[0] < _STIRLING_FROM, steps, 0)
    fraction = ops.where(x < 0.5, x - ops.round(x), 0.5)
    reflected = ops.where(fraction == 0, math.nan, y - math.pi / ops.tan(math.pi * fraction))
    return ops.where(x < 0.5, reflected, y)


def _shifted(x: Tensor) -> tuple[list[Tensor], Tensor]:
    """The arguments on the way up from `x`, or from its reflection, and one at which Stirling's series is exact."""
    z = ops.where(x < 0.5, 1 - x, x)
    return [z + k for k in range(_STIRLING_FROM)], ops.where(z < _STIRLING_FROM, z + _STIRLING_FROM, z)


def _fitted(function: Callable[[float], float], x: Tensor, low: float, high: float, degrees: Sequence[int]) -> Tensor:
    """`degrees` are those for float32 and for float64."""
    coefficients = _coefficients(function, low, high, degrees[x.dtype.itemsize == 8])
    return horner(x * (2 / (high - low)) - (high + low) / (high - low), coefficients)


@functools.cache
def _coefficients(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return [float(coefficient) for coefficient in np.polynomial.chebyshev.cheb2poly(series.coef)]


def horner(x: Tensor, coefficients: Sequence[Any]) -> Tensor:
    return functools.reduce(lambda total, coefficient: x * total + coefficient, reversed(coefficients))
