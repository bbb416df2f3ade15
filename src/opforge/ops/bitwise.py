"""Operators on the bits of integers. On bools, the first four are the logical ones."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from opforge import ops
from opforge.core.dispatch import constant
from opforge.core.dtypes import INTEGER
from opforge.core.kinds import dtype_of
from opforge.core.operator import Trait
from opforge.core.types import Tensor
from opforge.ops.elementwise import Binary, Unary, elementwise
from opforge.ops.operands import promote


def _bitwise(name: str, doc: str, reference: Any, logical: str, arity: int = 2, **more: Any) -> Callable[..., Tensor]:
    on_integers = elementwise(name, doc, reference, INTEGER, arity=arity, **more)

    @functools.wraps(on_integers)
    def function(*operands: Tensor) -> Tensor:
        tensors = promote(name, *operands)
        return (getattr(ops, logical) if dtype_of(tensors[0]).kind == "b" else on_integers)(*tensors)

    return function


def _invert_decompose(x: Tensor) -> Tensor:
    return (-1 if dtype_of(x).kind == "i" else int(np.iinfo(dtype_of(x)).max)) - x


def _power_of_two(count: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """Whether `count` is from 0 to below `limit`, and there `2 ** count`, wrapped to its dtype."""
    inside = (count >= 0) & (count < limit)
    powers = constant(np.left_shift(1, np.arange(limit, dtype=dtype_of(count))), count)
    return inside, ops.gather(powers, ops.astype(ops.where(inside, count, 0), "int32"))


def _left_decompose(x: Tensor, count: Tensor) -> Tensor:
    inside, factor = _power_of_two(count, 8 * dtype_of(x).itemsize)
    return ops.where(inside, x * factor, 0)


def _right_decompose(x: Tensor, count: Tensor) -> Tensor:
    dtype = dtype_of(x)
    inside, divisor = _power_of_two(count, 8 * dtype.itemsize - (dtype.kind == "i"))
    return ops.where(inside, x // divisor, -ops.astype(x < 0, dtype) if dtype.kind == "i" else 0)


bitwise_and: Binary = _bitwise("bitwise_and", "The bits that are set in both.", np.bitwise_and, "logical_and")
bitwise_or: Binary = _bitwise("bitwise_or", "The bits that are set in either.", np.bitwise_or, "logical_or")
bitwise_xor: Binary = _bitwise("bitwise_xor", "The bits that differ.", np.bitwise_xor, "logical_xor")
bitwise_invert: Unary = _bitwise(
    "bitwise_invert", "Every bit flipped.", np.invert, "logical_not", arity=1, decompose=_invert_decompose
)
bitwise_left_shift: Binary = elementwise(
    "bitwise_left_shift",
    "`x1 << x2`. A count that is negative, or the width of the dtype or more, gives 0.",
    np.left_shift,
    INTEGER,
    arity=2,
    decompose=_left_decompose,
)
bitwise_right_shift: Binary = elementwise(
    "bitwise_right_shift",
    "`x1 >> x2`, keeping the sign. A count that is negative, or the width of the dtype or more, leaves only the sign.",
    np.right_shift,
    INTEGER,
    arity=2,
    decompose=_right_decompose,
    traits=Trait.READS_SIGN,
)
