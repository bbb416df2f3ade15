"""JAX's random keys, bit for bit: Threefry-2x32 of Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"."""

import math
from collections.abc import Sequence

import jax
import numpy as np

from opforge import ops
from opforge.core.types import Tensor
from opforge.jax.rules.sites import Key, Rule, Site, cut, joined, shaped, whole
from opforge.transforms.refusals import Unfusable

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA
_ZERO = np.zeros((), np.uint32)


def from_words(words: Tensor) -> Key:
    """Keys from an array whose last axis holds their two words."""
    return Key(*[shaped(cut(words, words.ndim - 1, k, k + 1), words.shape[:-1]) for k in (0, 1)])


def as_words(key: Key, shape: Sequence[int]) -> Tensor:
    return joined([shaped(word, (*shape, 1)) for word in whole(key, shape)], len(shape))


def _threefry(key: Key, a: Tensor, b: Tensor) -> Key:
    words = key.high, key.low, ops.bitwise_xor(ops.bitwise_xor(key.high, key.low), _PARITY)
    a, b = ops.add(a, words[0]), ops.add(b, words[1])
    for group in range(1, 6):
        for count in _ROTATIONS[(group - 1) % 2]:
            a = ops.add(a, b)
            rotated = ops.bitwise_or(ops.bitwise_left_shift(b, count), ops.bitwise_right_shift(b, 32 - count))
            b = ops.bitwise_xor(a, rotated)
        a, b = ops.add(a, words[group % 3]), ops.add(b, ops.add(words[(group + 1) % 3], group))
    return Key(a, b)


def _counted(key: Key, shape: Sequence[int]) -> Key:
    """For each key, the hashes of the positions in an array of this shape."""
    if not jax.threefry_partitionable.value:
        raise Unfusable("it draws with jax_threefry_partitionable off", "leave that option on, as it is by default")
    spread = Key(*[shaped(word, (*word.shape, *[1] * len(shape))) for word in key])
    return _threefry(spread, _ZERO, np.arange(math.prod(shape), dtype=np.uint32).reshape(shape))


def _bits(site: Site, key: Key) -> Tensor:
    high, low = _counted(key, site.params["shape"])
    if site.params["bit_width"] < 64:
        return ops.bitwise_xor(high, low)
    return ops.bitwise_or(ops.bitwise_left_shift(ops.astype(high, "uint64"), 32), ops.astype(low, "uint64"))


def _seed(site: Site, seed: Tensor) -> Key:
    high = ops.astype(ops.bitwise_right_shift(seed, 32), "uint32") if seed.dtype.itemsize == 8 else _ZERO
    return Key(high, ops.astype(seed, "uint32"))


RULES: dict[str, Rule] = {
    "random_wrap": lambda site, words: from_words(whole(words, site.inputs[0].shape)),
    "random_unwrap": lambda site, key: as_words(key, site.inputs[0].shape),
    "random_seed": _seed,
    "random_split": lambda site, key: _counted(key, site.params["shape"]),
    "random_fold_in": lambda site, key, data: _threefry(key, _ZERO, ops.astype(data, "uint32")),
    "random_bits": _bits,
    "threefry2x32": lambda site, high, low, a, b: list(_threefry(Key(high, low), a, b)),
}
