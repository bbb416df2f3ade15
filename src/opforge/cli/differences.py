"""How far one program's outputs are from another's."""

import math
from typing import NamedTuple

import numpy as np

from opforge.core.dtypes import name_of
from opforge.core.types import Array, format_shape
from opforge.testing.comparison import TOLERANCES

# A whole model gathers more rounding than the single operators that `TOLERANCES` is for.
_MODEL_TOLERANCE = 1e-4


class Difference(NamedTuple):
    """The largest absolute difference in one output. `mismatch` describes one that no number measures."""

    output: str
    largest: float
    allowed: float
    mismatch: str = ""

    @property
    def acceptable(self) -> bool:
        return not self.mismatch and self.largest <= self.allowed


def difference(name: str, actual: Array, expected: Array, tolerance: float | None = None) -> Difference:
    """`tolerance` is a share of the largest expected magnitude, or of 1. By default integers must be equal."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        have, want = (f"{x.dtype}{format_shape(x.shape)}" for x in (actual, expected))
        return Difference(name, math.inf, 0, f"is {have} in place of {want}")
    dtype = name_of(expected.dtype)
    if tolerance is None:
        tolerance = max(TOLERANCES[dtype], _MODEL_TOLERANCE) if dtype in TOLERANCES else 0
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    with np.errstate(all="ignore"):
        differs = (actual != expected) & ~(np.isnan(actual) & np.isnan(expected))
        gaps = np.abs(actual[differs].astype(wide) - expected[differs].astype(wide))
        allowed = tolerance * float(np.abs(expected[np.isfinite(expected)].astype(wide)).max(initial=1))
    if not np.isfinite(gaps).all():
        return Difference(name, math.inf, allowed, "has infinities or NaNs in other places")
    # Large integers that differ may round to one float.
    return Difference(name, float(gaps.max(initial=gaps.size > 0 and dtype not in TOLERANCES)), allowed)
