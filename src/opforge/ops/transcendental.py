"""Inverse and hyperbolic trigonometry, and further logarithms."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opforge import ops
from opforge.core.dtypes import FLOAT, is_half
from opforge.core.kinds import dtype_of
from opforge.core.types import Tensor
from opforge.ops.elementwise import Binary, Unary, elementwise

_INSIDE_ONE = (-0.9, 0.9)
# Nearer to 0 than this, `log1p` and `expm1` are summed as series, of so many terms for each width of float.
_SERIES_WITHIN = 0.25
_TERMS = {4: 7, 8: 13}


def _by_slope(name: str, doc: str, reference: Any, slope: Callable[[Tensor], Tensor], **more: Any) -> Unary:
    return elementwise(name, doc, reference, FLOAT, [lambda g, x, y: g * slope(x)], reads="x", **more)


def _in_float32(formula: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def decompose(*operands: Tensor) -> Tensor:
        dtype = dtype_of(operands[0])
        return ops.astype(formula(*[ops.astype(x, "float32") if is_half(dtype) else x for x in operands]), dtype)

    return decompose


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    total: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = x * total + coefficient
    return total


def _log1p_decompose(x: Tensor) -> Tensor:
    """A series, because runtimes may cancel the `(1 + x) - 1` on which the shorter formula rests."""
    s = x / (x + 2)
    series = _polynomial(s * s, [2 / (2 * n + 1) for n in range(_TERMS[dtype_of(x).itemsize])])
    return ops.where(ops.abs(x) < _SERIES_WITHIN, s * series, ops.log(x + 1))


def _expm1_decompose(x: Tensor) -> Tensor:
    series = _polynomial(x, [1 / math.factorial(n + 1) for n in range(_TERMS[dtype_of(x).itemsize])])
    return ops.where(ops.abs(x) < _SERIES_WITHIN, x * series, ops.exp(x) - 1)


def _has_minus_sign(x: Tensor) -> Tensor:
    return (x < 0) | (1 / x < 0)


def _atan2_decompose(y: Tensor, x: Tensor) -> Tensor:
    rise, run = ops.abs(y), ops.abs(x)
    # Two zeros, or two infinities, have no quotient.
    angle = atan(ops.where(rise == run, ops.sign(rise), rise / run))
    angle = ops.where(_has_minus_sign(x), math.pi - angle, angle)
    return ops.where(_has_minus_sign(y), -angle, angle)


tan: Unary = _by_slope(
    "tan",
    "The tangent.",
    np.tan,
    lambda x: 1 / ops.square(ops.cos(x)),
    decompose=_in_float32(lambda x: ops.sin(x) / ops.cos(x)),
    domain=(-1.2, 1.2),
)
asin: Unary = _by_slope(
    "asin", "The inverse sine.", np.arcsin, lambda x: 1 / ops.sqrt((1 - x) * (1 + x)), domain=_INSIDE_ONE
)
acos: Unary = _by_slope(
    "acos", "The inverse cosine.", np.arccos, lambda x: -1 / ops.sqrt((1 - x) * (1 + x)), domain=_INSIDE_ONE
)
atan: Unary = _by_slope("atan", "The inverse tangent.", np.arctan, lambda x: 1 / (1 + x * x))
sinh: Unary = _by_slope("sinh", "The hyperbolic sine.", np.sinh, lambda x: ops.cosh(x))
cosh: Unary = _by_slope("cosh", "The hyperbolic cosine.", np.cosh, sinh)
asinh: Unary = _by_slope("asinh", "The inverse hyperbolic sine.", np.arcsinh, lambda x: 1 / ops.sqrt(x * x + 1))
acosh: Unary = _by_slope(
    "acosh", "The inverse hyperbolic cosine.", np.arccosh, lambda x: 1 / ops.sqrt((x - 1) * (x + 1)), domain=(1.2, 4.0)
)
atanh: Unary = _by_slope(
    "atanh", "The inverse hyperbolic tangent.", np.arctanh, lambda x: 1 / ((1 - x) * (1 + x)), domain=_INSIDE_ONE
)
log1p: Unary = _by_slope(
    "log1p",
    "`log(1 + x)`, accurate near 0.",
    np.log1p,
    lambda x: 1 / (1 + x),
    decompose=_in_float32(_log1p_decompose),
    domain=_INSIDE_ONE,
)
expm1: Unary = _by_slope(
    "expm1", "`exp(x) - 1`, accurate near 0.", np.expm1, lambda x: ops.exp(x), decompose=_in_float32(_expm1_decompose)
)
log2, log10 = (
    _by_slope(
        f"log{base}",
        f"The logarithm to base {base}.",
        reference,
        lambda x, base=base: 1 / (x * math.log(base)),  # type: ignore[misc]
        decompose=_in_float32(lambda x, base=base: ops.log(x) / math.log(base)),
        domain=(0.5, 2.0),
    )
    for base, reference in ((2, np.log2), (10, np.log10))
)
atan2: Binary = elementwise(
    "atan2",
    "The angle of the point (`x2`, `x1`), from -pi to pi.",
    np.arctan2,
    FLOAT,
    [lambda g, a, b, y: g * b / (a * a + b * b), lambda g, a, b, y: -g * a / (a * a + b * b)],
    reads="x",
    arity=2,
    decompose=_in_float32(_atan2_decompose),
)
