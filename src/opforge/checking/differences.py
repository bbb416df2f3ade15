"""How far one program's outputs are from another's, and how far they may be."""

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from opforge.core import dtypes
from opforge.core.types import Array, format_shape
from opforge.testing.comparison import TOLERANCES

# A whole model gathers more rounding than the single operators that `TOLERANCES` is for.
_MODEL_TOLERANCE = 1e-4
_ROUNDINGS = 4
_BFLOAT16_RESOLUTION = 2.0**-7


def mismatch(actual: Array, expected: Array) -> str:
    """A difference that no number measures, in words; empty if there is none."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        have, want = (f"{x.dtype}{format_shape(x.shape)}" for x in (actual, expected))
        return f"is {have} in place of {want}"
    return "" if np.isfinite(_gaps(actual, expected)).all() else "has infinities or NaNs in other places"


def without_added_axes(actual: Array, expected: Array) -> Array:
    """An output whose rank varies, without the axes of size 1 that IR puts in front of it."""
    is_padded = actual.shape == (1,) * (actual.ndim - expected.ndim) + expected.shape
    return actual.reshape(expected.shape) if is_padded else actual


def largest_gap(actual: Array, expected: Array) -> float:
    """The largest absolute difference; infinite for a `mismatch`."""
    if mismatch(actual, expected):
        return math.inf
    gaps = _gaps(actual, expected)
    # Large integers that differ may round to one float.
    return float(gaps.max(initial=gaps.size > 0 and not dtypes.is_inexact(expected.dtype)))


def distance(pairs: Iterable[tuple[Array, Array]]) -> float:
    """Over several samples of one output: the largest gap, or for integers the share of them that differ."""
    largest, differing, count = 0.0, 0, 0
    for actual, expected in pairs:
        if dtypes.is_inexact(expected.dtype) or mismatch(actual, expected):
            largest = max(largest, largest_gap(actual, expected))
        else:
            differing, count = differing + int(np.count_nonzero(actual != expected)), count + expected.size
    return max(largest, differing / max(count, 1))


def response(groups: Iterable[Sequence[Array]]) -> float:
    """The `distance` by which an output moves between inputs of the same sizes, counting finite numbers only."""
    moves = [0.0]
    for first, second in itertools.chain.from_iterable(map(itertools.pairwise, groups)):
        if first.shape != second.shape:
            moves.append(magnitude([first, second]) if dtypes.is_inexact(first.dtype) else 1)
        else:
            finite = np.isfinite(first) & np.isfinite(second)
            moves.append(distance([(first[finite], second[finite])]))
    return max(moves)


def magnitude(arrays: Iterable[Array]) -> float:
    return max(float(np.abs(_wide(x[np.isfinite(x)])).max(initial=0)) for x in arrays)


def rounding_allowance(precision: str, size: float, spread: float) -> float:
    """What a model that computes in the dtype `precision` may lose in an output of this size.

    `spread` is how much the output varies. An offset does not widen the allowance, beyond the roundings of it.
    """
    share = max(TOLERANCES[precision], _MODEL_TOLERANCE)
    return max(share * min(size, spread or size), _ROUNDINGS * resolution(precision) * size)


def resolution(dtype: str) -> float:
    return _BFLOAT16_RESOLUTION if dtype == "bfloat16" else float(np.finfo(dtypes.as_dtype(dtype)).eps)


def _gaps(actual: Array, expected: Array) -> Array:
    with np.errstate(all="ignore"):
        differs = (actual != expected) & ~(np.isnan(actual) & np.isnan(expected))
        return np.asarray(np.abs(_wide(actual[differs]) - _wide(expected[differs])))


def _wide(x: Array) -> Array:
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)
