"""Random numbers as a function of a key and of each element's flat position.

`key` is int32[2], drawn anew for each step and each site in the step. With no state to carry, the numbers are the same
however rows are shared among threads, and when the backward pass computes a step again. The arithmetic wraps around.
"""

import math
from collections.abc import Sequence
from typing import Any

from opforge import ops
from opforge.core import dims, dtypes
from opforge.core.dims import Size
from opforge.core.types import Tensor
from opforge.ops.reshape import with_shape

# Shifts and multipliers of "lowbias32", which Chris Wellons found by search and put in the public domain.
_SHIFTS, _MULTIPLIERS = (16, 15, 16), (0x7FEB352D, 0x846CA68B)
# 2**32 over the golden ratio. It sets apart the words that one element draws.
_WORD_STEP = 0x9E3779B9


def uniform(key: Tensor, shape: Sequence[Size], dtype: Any) -> Tensor:
    """In [0, 1): multiples of 2**-24 for float32, and of 2**-53 for float64."""
    return _fraction(_seeds(key, shape), 0, dtype)


def normal(key: Tensor, shape: Sequence[Size], dtype: Any) -> Tensor:
    """Standard normal numbers, by the Box-Muller transform."""
    seeds = _seeds(key, shape)
    radius = ops.sqrt(-2 * ops.log(1 - _fraction(seeds, 0, dtype)))
    return radius * ops.cos(2 * math.pi * _fraction(seeds, 2, dtype))


def _seeds(key: Tensor, shape: Sequence[Size]) -> Tensor:
    positions = with_shape(ops.arange(dims.product(tuple(shape)), dtype="int32", like=key), shape)
    first, second = (with_shape(ops.slice(key, word, word + 1, axis=0), ()) for word in range(2))
    return ops.bitwise_xor(_mixed(ops.add(positions, first)), second)


def _fraction(seeds: Tensor, first_word: int, dtype: Any) -> Tensor:
    dtype = dtypes.as_dtype(dtype)
    dtypes.require_dtype("dtype", dtype, ("float32", "float64"))

    def digits(word: int, bits: int) -> Tensor:
        mixed = _mixed(ops.add(seeds, _signed(word * _WORD_STEP)) if word else seeds)
        return ops.astype(ops.bitwise_and(mixed, 2**bits - 1), dtype)

    if dtype == "float64":
        return digits(first_word, 24) * 2.0**-24 + digits(first_word + 1, 29) * 2.0**-53
    return digits(first_word, 24) * 2.0**-24


def _mixed(x: Tensor) -> Tensor:
    for shift, multiplier in zip(_SHIFTS, _MULTIPLIERS, strict=False):
        x = ops.multiply(_folded(x, shift), _signed(multiplier))
    return _folded(x, _SHIFTS[-1])


def _folded(x: Tensor, shift: int) -> Tensor:
    # The mask clears the copies of the sign that the shift brings in.
    return ops.bitwise_xor(x, ops.bitwise_and(ops.bitwise_right_shift(x, shift), 2 ** (32 - shift) - 1))


def _signed(word: int) -> int:
    return (word + 2**31) % 2**32 - 2**31
