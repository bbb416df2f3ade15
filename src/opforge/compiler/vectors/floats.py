"""Steps that the formulas of elementwise functions share."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opforge.compiler.vectors.builder import Operand, Register, bits_of


class Format(NamedTuple):
    """A floating-point dtype. `integer` is the signed dtype of its width."""

    integer: str
    mantissa_bits: int
    bias: int

    @property
    def tiny(self) -> float:
        """The smallest normal number."""
        return 2.0 ** (1 - self.bias)

    @property
    def rounder(self) -> float:
        """Adding this rounds a number to an integer, and leaves that integer in the lowest bits."""
        return 1.5 * 2.0**self.mantissa_bits


FORMATS = {"float32": Format("int32", 23, 127), "float64": Format("int64", 52, 1023)}


def rounded(value: float, dtype: str) -> float:
    return float(np.dtype(dtype).type(value))


def is_literal(x: Register) -> bool:
    return x.text[0] != "%"


def select(condition: Register, if_true: Operand, if_false: Operand) -> Register:
    return condition.builder.select(condition, if_true, if_false)


def filled(like: Register, value: float) -> Register:
    return like.builder.number(value, like.dtype, like.lanes)


def at_most(x: Register, limit: Operand) -> Register:
    """One instruction on x86. NaN stays NaN."""
    return select(x > limit, limit, x)


def at_least(x: Register, limit: Operand) -> Register:
    return select(x < limit, limit, x)


def absolute(x: Register) -> Register:
    return x.builder.intrinsic("fabs", x)


def square_root(x: Register) -> Register:
    return x.builder.intrinsic("sqrt", x)


def copy_sign(size: Register, sign: Register) -> Register:
    return size.builder.intrinsic("copysign", size, sign)


def fused(a: Register, b: Operand, c: Operand) -> Register:
    """`a * b + c` with one rounding, on any processor."""
    return a.builder.intrinsic("fma", a, b, c)


def bits(x: Register) -> Register:
    return x.view(FORMATS[x.dtype].integer)


def flipped(x: Register, odd: Register) -> Register:
    """`-x` where the lowest bit of the integer `odd` is set."""
    return (bits(x) ^ (odd << bits_of(x.dtype) - 1)).view(x.dtype)


def polynomial(
    x: Register, coefficients: Mapping[str, Sequence[float]], factor: float = 1.0, skip: int = 0
) -> Register:
    """`factor` times a polynomial of `coefficients.py`, less its first `skip` terms and divided by `x ** skip`."""
    *lower, highest = [term * factor for term in coefficients[x.dtype][skip:]]
    total = filled(x, highest)
    for term in reversed(lower):
        total = total * x + term
    return total


def any_bits(x: Register) -> Register:
    """The bits that are set in any lane."""
    if x.lanes == 1:
        return x
    return x.builder.call(f"llvm.vector.reduce.or.v{x.lanes}i{bits_of(x.dtype)}", [x], x.dtype)


def unless(is_hard: Register, usual: Register, exact: Callable[..., Register], *operands: Register) -> Register:
    """`usual`, but `exact(*operands)` in the rare lanes that are hard. `exact` takes scalars, and may be slow."""
    builder, dtype = usual.builder, usual.dtype
    result = builder.variable(usual)
    is_needed = any_bits(builder.assign(f"freeze {is_hard.typed}", "bool", is_hard.lanes))
    with builder.when(is_needed, rarely=True):
        places = [builder.local(x.type) for x in operands]
        for place, x in zip(places, operands, strict=True):
            builder.store(place, x)
        with builder.loop(0, usual.lanes) as lane:
            addresses = [builder.at(place, lane, dtype) for place in places]
            builder.store(addresses[0], exact(*[builder.load(address, dtype) for address in addresses]))
        result.value = select(is_hard, builder.load(places[0], dtype, usual.lanes), usual)
    merged: Register = result.value
    return merged
