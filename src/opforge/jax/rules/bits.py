"""Primitives on the bits of numbers. `ops` cannot reinterpret a float, so its fields are found by arithmetic.

That loses subnormal numbers, which XLA's threads flush to 0, and the bits of a NaN. JAX's own functions need neither.
"""

import math
from typing import Any

import numpy as np

from opforge import ops
from opforge.core.dtypes import DType
from opforge.core.types import Array, Tensor
from opforge.jax.rules.sites import Rule, Site, known, unsupported


def _shift_right(kind: str) -> Rule:
    """The dtype's `kind` says whether the sign is kept."""

    def rule(site: Site, x: Tensor, count: Tensor) -> Tensor:
        dtype = f"{kind}{site.dtype.itemsize}"
        return ops.bitwise_right_shift(ops.astype(x, np.dtype(dtype)), ops.astype(count, np.dtype(dtype)))

    return rule


def _population_count(site: Site, x: Tensor) -> Tensor:
    """Neighbouring groups of bits are summed, until one group is left."""
    width = 8 * x.dtype.itemsize
    x = ops.astype(x, f"uint{width}")
    for group in (2**level for level in range(width.bit_length() - 1)):
        mask = (2**width - 1) // (2**group + 1)
        x = ops.bitwise_and(x, mask) + ops.bitwise_and(ops.bitwise_right_shift(x, group), mask)
    return x


def _leading_zeros(site: Site, x: Tensor) -> Tensor:
    width = 8 * x.dtype.itemsize
    x = ops.astype(x, f"uint{width}")
    for level in range(width.bit_length() - 1):
        x = ops.bitwise_or(x, ops.bitwise_right_shift(x, 2**level))
    return width - _population_count(site, x)


def _bitcast(site: Site, x: Tensor) -> Tensor:
    source, target = site.inputs[0].dtype, site.outputs[0].dtype
    if source.itemsize == target.itemsize:
        if source.kind in "iu" and target.kind in "iu":
            return x
        if source.kind == "u" and (fraction := _random_fraction(x, target, site.dtype)) is not None:
            return fraction
        if source.kind in "iu" and target == site.dtype:
            return _from_bits(ops.astype(x, f"int{8 * source.itemsize}"), target)
        if target.kind in "iu" and source == x.dtype:
            return _as_bits(ops.stop_gradient(x))
    raise unsupported(f"a bitcast from {source} to {target}")


def _random_fraction(bits: Tensor, target: Any, held: DType) -> Tensor | None:
    """The float from 1 up to 2 that `jax.random` makes, by putting random bits below the exponent of 1."""
    one = np.ones((), target).view(bits.dtype)
    digits = (int(one) & -int(one)).bit_length() - 1
    fraction = _operand_beside(bits, "bitwise_or", one)
    shifts = [_operand_beside(fraction, "bitwise_right_shift", width - digits) for width in (8 * one.itemsize, 8)]
    # For bfloat16, JAX widens one random byte.
    widened = getattr(shifts[1], "producer", None)
    if shifts[0] is None and not (widened and widened.op == "astype" and widened.inputs[0].dtype == np.uint8):
        return None
    # Signed integers are quicker to convert.
    return ops.astype(ops.astype(fraction, "int64" if held.itemsize == 8 else "int32"), held) * 2.0**-digits + 1


def _powers(dtype: DType) -> Array:
    """For each exponent field, the power of 2 that it stands for. The last is infinite."""
    digits, fields = np.finfo(dtype).nmant, 2 ** np.finfo(dtype).nexp
    return np.asarray(np.arange(fields, dtype=f"i{dtype.itemsize}").clip(1) << digits).view(dtype)


def _from_bits(bits: Tensor, dtype: DType) -> Tensor:
    digits, powers = np.finfo(dtype).nmant, _powers(dtype)
    field = ops.bitwise_and(ops.bitwise_right_shift(bits, digits), len(powers) - 1)
    fraction = ops.astype(ops.bitwise_and(bits, 2**digits - 1), dtype) * 2.0**-digits
    size = ops.where(field == 0, fraction, fraction + 1) * ops.gather(powers, field)
    return ops.where((field == len(powers) - 1) & (fraction > 0), math.nan, ops.where(bits < 0, -size, size))


def _as_bits(x: Tensor) -> Tensor:
    """The logarithm finds the exponent to within 1. Every NaN becomes the usual one."""
    digits, powers, dtype = np.finfo(x.dtype).nmant, _powers(x.dtype), np.dtype(f"i{x.dtype.itemsize}")
    size = ops.where(ops.isfinite(x), ops.abs(x), 1)
    field = ops.astype(ops.clip(ops.log2(size) + (len(powers) // 2 - 1), 1, len(powers) - 2), dtype)
    near = ops.gather(powers, field)
    field = ops.maximum(field + ops.astype(size >= 2 * near, dtype) - ops.astype(size < near, dtype), 1)
    # The leading 1, which a subnormal number lacks, adds 1 to the field.
    significand = ops.astype(size / ops.gather(powers, field) * 2.0**digits, dtype)
    others = ops.where(ops.isnan(x), *[np.asarray(number, x.dtype).view(dtype) for number in (math.nan, math.inf)])
    bits = ops.where(ops.isfinite(x), ops.bitwise_left_shift(field - 1, digits) + significand, others)
    return ops.where((x < 0) | (1 / x < 0), ops.bitwise_or(bits, int(np.iinfo(dtype).min)), bits)


def _operand_beside(x: Tensor, op: str, number: Tensor) -> Tensor | None:
    """The `y` for which `x` is `op(y, number)`."""
    node = getattr(x, "producer", None)
    data = known(node.inputs[1]) if node is not None and node.op == op else None
    return (
        node.inputs[0] if node is not None and data is not None and (data.astype(object) == int(number)).all() else None
    )


RULES: dict[str, Rule] = {
    "shift_right_logical": _shift_right("u"),
    "shift_right_arithmetic": _shift_right("i"),
    "population_count": _population_count,
    "clz": _leading_zeros,
    "bitcast_convert_type": _bitcast,
}
