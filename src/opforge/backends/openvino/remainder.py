"""C's `fmod` in float32 arithmetic.

OpenVINO's Mod starts from the rounded quotient, so it finds nothing left when 1.0 is divided by the float32 0.1, which
is a little more than a tenth. Long division takes 12 bits of the quotient at a time, and then every step is exact.
"""

import numpy as np

from opforge import ops
from opforge.backends.common.lowering import Translation
from opforge.core.graph import Value
from opforge.core.types import Tensor

# Enough for quotients below 2**32.
_STEPS = 3


def fmod(t: Translation, a: Value, b: Value) -> Tensor:
    if b.constant is not None and (np.abs(np.frexp(b.constant)[0]) == 0.5).all():
        return _rounded_fmod(t, a, b)  # A power of two divides exactly.
    high, rest = _leading_half(b), a
    for _ in range(_STEPS):
        digit = ops.round(_leading_half(rest / b))
        rest = (rest - digit * high) - digit * (b - high)
    # An operand that is huge, infinite or 0 has spoilt the steps. A larger quotient has outlasted them.
    rest = _rounded_fmod(t, ops.where(ops.abs(rest) < np.inf, rest, a), b)
    # A digit may have been rounded up.
    return ops.where(ops.sign(rest) * ops.sign(a) < 0, rest + ops.sign(a) * ops.abs(b), rest)


def _leading_half(x: Tensor) -> Tensor:
    """`x` rounded to 12 bits. The product is exact, so fusing it with a sum changes nothing."""
    shifted = x * 4096
    return (shifted + x) - shifted


def _rounded_fmod(t: Translation, a: Tensor, b: Value) -> Tensor:
    return ops.where(ops.abs(a) < ops.abs(b), a, t.call("Mod", a, b))
