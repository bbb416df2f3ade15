"""Deterministic arrays for operators' samples."""

from typing import Any

import numpy as np

from opforge.core import dtypes
from opforge.core.types import Array


def values(*shape: int, dtype: Any = "float32", seed: int = 0, low: float = -2.0, high: float = 2.0) -> Array:
    """Random data. Floats are uniform in [low, high]; integers are small, and positive where `low` is."""
    dtype = dtypes.as_dtype(dtype)
    rng = np.random.default_rng([seed, *shape])
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind in "iu":
        return np.asarray(rng.integers(1 if low > 0 or dtype.kind == "u" else -9, 10, shape)).astype(dtype)
    data = rng.uniform(low, high, shape)
    return np.asarray(data + 1j * rng.uniform(low, high, shape) if dtype.kind == "c" else data).astype(dtype)


def ints(data: Any, dtype: str = "int64") -> Array:
    return np.array(data, dtype)


def strided(x: Array) -> Array:
    """The same values in a read-only array with gaps, Fortran order and negative strides."""
    backing = np.zeros([2 * size for size in x.shape], x.dtype, order="F")
    every_other: tuple[Any, ...] = (..., *[slice(None, None, -2)] * x.ndim)
    view: Array = backing[every_other]
    view[...] = x
    view.flags.writeable = False
    return view
