"""Comparing results, with one tolerance per dtype."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opforge.core.dtypes import name_of

# As a share of the largest expected magnitude, or of 1 if that is larger.
TOLERANCES = {
    "float16": 4e-3,
    "bfloat16": 3e-2,
    "float32": 1e-5,
    "complex64": 1e-5,
    "float64": 1e-12,
    "complex128": 1e-12,
}


def assert_matches(actual: Any, expected: Any, *, exact: bool = False) -> None:
    """Assert equal dtypes, shapes and values, for two arrays or two sequences of arrays.

    Floating-point values may differ by `TOLERANCES`, unless `exact` asks for the same bits.
    """
    if isinstance(expected, Sequence):
        assert len(actual) == len(expected), f"got {len(actual)} results, expected {len(expected)}"
        for have, want in zip(actual, expected, strict=True):
            assert_matches(have, want, exact=exact)
        return
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.dtype == expected.dtype, f"got dtype {actual.dtype}, expected {expected.dtype}"
    assert actual.shape == expected.shape, f"got shape {actual.shape}, expected {expected.shape}"
    tolerance = TOLERANCES.get(name_of(expected.dtype))
    if tolerance is None:
        np.testing.assert_array_equal(actual, expected)
    elif exact:
        assert actual.tobytes() == expected.tobytes(), f"bits differ:\n{actual}\nexpected\n{expected}"
    else:
        wide = np.complex128 if expected.dtype.kind == "c" else np.float64
        actual, expected = actual.astype(wide), expected.astype(wide)
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)
