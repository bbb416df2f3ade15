"""Every elementwise operator on registers, with the meaning of its NumPy reference.

Operands have one number of lanes and the operator's dtype. No operand is undefined behaviour, so lanes may hold
anything. A function may branch, so it can end in another basic block than the one in which it began.
"""

import functools
import math
import operator
from collections.abc import Callable

from opforge.compiler.vectors import exponentials, trigonometry
from opforge.compiler.vectors.builder import Register, bits_of
from opforge.compiler.vectors.floats import (
    FORMATS,
    absolute,
    any_bits,
    at_least,
    copy_sign,
    filled,
    fused,
    is_literal,
    select,
    square_root,
    unless,
)


def _unsigned(x: Register) -> Register:
    return x.astype(f"uint{bits_of(x.dtype)}")


def _unfused(name: str, a: Register, b: Register) -> Register:
    """Add or subtract, never as a multiply-add. With one, `x * x - y * y` could be negative for x = y."""
    a, b = a.builder.alike(a, b)
    return a.builder.assign(f"{'f' * a.is_float}{name} {a.typed}, {b.text}", a.dtype, a.lanes)


def _isnan(x: Register) -> Register:
    return x.compare("!=", x)


def _extreme(relation: str, a: Register, b: Register) -> Register:
    """NaN if either is."""
    if is_literal(b):  # LLVM then folds the test for NaN.
        a, b = b, a
    chosen = select(a.compare(relation, b), a, b)
    return select(_isnan(a), a, chosen) if a.is_float else chosen


def _abs(x: Register) -> Register:
    return absolute(x) if x.is_float else select(x < 0, -x, x)


def _sign(x: Register) -> Register:
    sign = (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)
    return select(_isnan(x), x, sign) if x.is_float else sign


def _rounding(name: str) -> Callable[[Register], Register]:
    return lambda x: x.builder.intrinsic(name, x) if x.is_float else x


def _divide_floats(a: Register, b: Register) -> tuple[Register, Register]:
    """The quotient rounded down, and the remainder, which is exact."""
    builder, ratio = a.builder, a / b
    # Rounding can only carry the ratio up to the next whole number, which leaves a remainder of the wrong sign.
    whole = builder.intrinsic("trunc", absolute(ratio))
    rest = fused(-whole, absolute(b), absolute(a))
    rest = copy_sign(select(rest < 0.0, rest + absolute(b), rest), a)
    is_hard = (whole >= 2.0 ** FORMATS[a.dtype].mantissa_bits) | absolute(b).equals(math.inf)
    rest = unless(is_hard, rest, operator.mod, a, b)
    is_below = rest.compare("!=", 0.0) & ((b < 0.0) ^ (rest < 0.0))
    quotient = (a - rest) / b - is_below.astype(a.dtype)
    floor = builder.intrinsic("floor", quotient)
    quotient = copy_sign(floor + (quotient - floor > 0.5).astype(a.dtype), ratio)
    return select(b.equals(0.0), ratio, quotient), copy_sign(select(is_below, rest + b, rest), b)


def _divide_integers(a: Register, b: Register) -> tuple[Register, Register]:
    """Both are 0 where `b` is. The quotient of the lowest integer and -1 wraps."""
    is_zero = b.equals(0)
    negates = b.equals(-1) if a.is_signed else filled(is_zero, False)
    divisor = select(is_zero | negates, 1, b)
    if bits_of(a.dtype) < 64 and a.lanes > 1 and a.dtype != "uint32" and not is_literal(b):
        # No processor divides vectors of integers, and these floats hold the quotient closely enough.
        wide = "float64" if a.dtype == "int32" else "float32"
        quotient = a.builder.intrinsic("floor", a.astype(wide) / divisor.astype(wide)).astype("int32").astype(a.dtype)
    else:
        quotient = a // divisor
        if a.is_signed:
            rest = a - quotient * divisor
            quotient = quotient - (rest.compare("!=", 0) & ((rest ^ divisor) < 0)).astype(a.dtype)
    return select(is_zero, 0, select(negates, -a, quotient)), a - quotient * divisor


def _divmod(a: Register, b: Register) -> tuple[Register, Register]:
    return _divide_floats(a, b) if a.is_float else _divide_integers(a, b)


def _integer_power(x: Register, y: Register) -> Register:
    """A negative power is truncated, since nothing can be raised here."""
    builder = x.builder
    count = select(y < 0, y & 1, y)
    widest = any_bits(builder.assign(f"freeze {count.typed}", y.dtype, y.lanes)).astype("int64")
    result, square = builder.variable(filled(x, 1)), builder.variable(x)
    with builder.loop(0, 64 - builder.call("llvm.ctlz.i64", [widest, builder.number(False, "bool")], "int64")) as bit:
        result.value = select((count >> bit.astype(y.dtype) & 1).equals(0), result.value, result.value * square.value)
        square.value = square.value * square.value
    return select((y < 0) & _abs(x).compare("!=", 1), 0, result.value)


_WHOLE_POWERS: dict[int, Callable[[Register], Register]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (square := x * x) * square,
}
_FLOAT_POWERS: dict[float, Callable[[Register], Register]] = {
    0.5: lambda x: select(x.equals(-math.inf), math.inf, absolute(square_root(x))),
    -0.5: lambda x: 1.0 / _FLOAT_POWERS[0.5](x),
    -1.0: lambda x: 1.0 / x,
    -2.0: lambda x: (inverse := 1.0 / x) * inverse,
}


def _pow(x: Register, y: Register) -> Register:
    if is_literal(y):
        for exponent, formula in (*_WHOLE_POWERS.items(), *(_FLOAT_POWERS.items() if x.is_float else ())):
            if y.text == filled(y, exponent).text:
                return formula(x)
    return exponentials.power(x, y) if x.is_float else _integer_power(x, y)


def _left_shift(x: Register, count: Register) -> Register:
    width = bits_of(x.dtype)
    return select(_unsigned(count) < width, x << (count & width - 1), 0)


def _right_shift(x: Register, count: Register) -> Register:
    width = bits_of(x.dtype)
    is_inside = _unsigned(count) < width
    return x >> select(is_inside, count, width - 1) if x.is_signed else select(is_inside, x >> (count & width - 1), 0)


# Each function, and roughly how many vector instructions it takes in float32. A division or a square root counts as 5.
_TABLE: dict[str, tuple[Callable[..., Register], float]] = {
    "add": (functools.partial(_unfused, "add"), 1),
    "subtract": (functools.partial(_unfused, "sub"), 1),
    "multiply": (operator.mul, 1),
    "divide": (operator.truediv, 5),
    "floor_divide": (lambda a, b: _divmod(a, b)[0], 40),
    "remainder": (lambda a, b: _divmod(a, b)[1], 30),
    "pow": (_pow, 60),
    "maximum": (functools.partial(_extreme, ">"), 3),
    "minimum": (functools.partial(_extreme, "<"), 3),
    "negative": (operator.neg, 1),
    "abs": (_abs, 1),
    "sign": (_sign, 7),
    "floor": (_rounding("floor"), 1),
    "ceil": (_rounding("ceil"), 1),
    "round": (_rounding("roundeven"), 1),
    "sqrt": (square_root, 5),
    "relu": (lambda x: at_least(x, 0), 1),
    "equal": (Register.equals, 1),
    "not_equal": (lambda a, b: a.compare("!=", b), 1),
    "less": (operator.lt, 1),
    "less_equal": (operator.le, 1),
    "greater": (operator.gt, 1),
    "greater_equal": (operator.ge, 1),
    "logical_and": (operator.and_, 1),
    "logical_or": (operator.or_, 1),
    "logical_xor": (operator.xor, 1),
    "logical_not": (operator.invert, 1),
    "bitwise_and": (operator.and_, 1),
    "bitwise_or": (operator.or_, 1),
    "bitwise_xor": (operator.xor, 1),
    "bitwise_invert": (operator.invert, 1),
    "bitwise_left_shift": (_left_shift, 3),
    "bitwise_right_shift": (_right_shift, 3),
    "isnan": (_isnan, 1),
    "where": (select, 1),
    "exp": (exponentials.exp, 13),
    "expm1": (exponentials.expm1, 16),
    "log": (exponentials.log, 24),
    "log1p": (exponentials.log1p, 27),
    "log2": (functools.partial(exponentials.log, base=2), 24),
    "log10": (functools.partial(exponentials.log, base=10), 24),
    "sigmoid": (exponentials.sigmoid, 16),
    "softplus": (exponentials.softplus, 28),
    "tanh": (exponentials.tanh, 19),
    "sinh": (exponentials.sinh, 25),
    "cosh": (exponentials.cosh, 19),
    "asinh": (exponentials.asinh, 48),
    "acosh": (exponentials.acosh, 42),
    "atanh": (exponentials.atanh, 38),
    "erf": (exponentials.erf, 40),
    "sin": (trigonometry.sin, 24),
    "cos": (trigonometry.cos, 25),
    "tan": (trigonometry.tan, 30),
    "asin": (trigonometry.asin, 21),
    "acos": (trigonometry.acos, 25),
    "atan": (trigonometry.atan, 22),
    "atan2": (trigonometry.atan2, 31),
}
ELEMENTWISE: dict[str, Callable[..., Register]] = {name: function for name, (function, _) in _TABLE.items()}
# How a reduction takes in a term. The order of its terms is free anyway, so a sum may use multiply-adds.
COMBINING: dict[str, Callable[..., Register]] = ELEMENTWISE | {"add": operator.add}
COSTS: dict[str, float] = {name: cost for name, (_, cost) in _TABLE.items()}
