"""Single LLVM operations on floating-point vectors. A number stands for a vector of it."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from opforge.kernels.cpu.source.vectors import I32, Vector, as_vector, builtin, call_intrinsic, shuffle, splat

Function = Callable[..., Any]
# LLVM turns a few of these operations into calls to the C library, which the process has loaded.
C_FUNCTIONS = ("erf",)


def _on_vectors(arity: int, emit: Function) -> Function:
    """`emit(builder, *vectors)` as a function that Numba can call."""

    def definition(typing: Any, *arguments: Any) -> Any:
        vector = next(argument for argument in arguments if isinstance(argument, Vector))

        def lower(context: Any, builder: Any, sig: Any, args: Any) -> Any:
            return emit(
                builder, *(as_vector(context, builder, *pair, vector) for pair in zip(args, sig.args, strict=True))
            )

        return vector(*arguments), lower

    # Numba reads the number of arguments from the signature.
    names = ("typing", "a", "b", "c")[: 1 + arity]
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    definition.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return builtin(definition)


def filled(like: Any, value: float) -> Any:
    return ir.Constant(like.type, [ir.Constant(like.type.element, value)] * like.type.count)


def type_suffix(type: Any) -> str:
    return f"v{type.count}{type.element.intrinsic_name}"


def _intrinsic(name: str, arity: int = 1) -> Function:
    def emit(builder: Any, *vectors: Any) -> Any:
        return call_intrinsic(builder, f"llvm.{name}.{type_suffix(vectors[0].type)}", vectors[0].type, *vectors)

    return _on_vectors(arity, emit)


def _comparison(relation: str) -> Function:
    def emit(builder: Any, a: Any, b: Any) -> Any:
        compare = builder.fcmp_unordered if relation == "!=" else builder.fcmp_ordered
        return builder.select(compare(relation, a, b), filled(a, 1), filled(a, 0))

    return _on_vectors(2, emit)


def _extreme(relation: str, builder: Any, a: Any, b: Any) -> Any:
    """NaN if either is."""
    return builder.select(
        builder.fcmp_unordered("uno", a, a), a, builder.select(builder.fcmp_ordered(relation, a, b), a, b)
    )


def _across_lanes(combine: Function) -> Function:
    def emit(builder: Any, x: Any) -> Any:
        lanes = x.type.count
        while (half := x.type.count // 2) > 0:
            x = combine(builder, shuffle(builder, x, x, range(half)), shuffle(builder, x, x, range(half, 2 * half)))
        return shuffle(builder, x, x, [0] * lanes)

    return _on_vectors(1, emit)


def _on_bits(emit: Function) -> Function:
    """`emit(builder, bits, integers, mantissa_bits, bias)`, where `integers(n)` is a vector of `n`."""

    def on_floats(builder: Any, x: Any) -> Any:
        width, mantissa_bits, bias = (32, 23, 127) if isinstance(x.type.element, ir.FloatType) else (64, 52, 1023)
        bits = builder.bitcast(x, ir.VectorType(ir.IntType(width), x.type.count))
        return builder.bitcast(emit(builder, bits, functools.partial(filled, bits), mantissa_bits, bias), x.type)

    return _on_vectors(1, on_floats)


def _mantissa(builder: Any, bits: Any, integers: Function, mantissa_bits: int, bias: int) -> Any:
    return builder.or_(builder.and_(bits, integers(2**mantissa_bits - 1)), integers(bias << mantissa_bits))


def _exponent(builder: Any, bits: Any, integers: Function, mantissa_bits: int, bias: int) -> Any:
    power = builder.sub(builder.lshr(bits, integers(mantissa_bits)), integers(bias))
    element = ir.FloatType() if mantissa_bits == 23 else ir.DoubleType()
    narrow = builder.trunc(power, ir.VectorType(I32, bits.type.count)) if mantissa_bits > 23 else power
    return builder.sitofp(narrow, ir.VectorType(element, bits.type.count))


def _library_erf(builder: Any, x: Any) -> Any:
    erf = cgutils.get_or_insert_function(builder.module, ir.FunctionType(ir.DoubleType(), [ir.DoubleType()]), "erf")
    for lane in map(I32, range(x.type.count)):
        x = builder.insert_element(x, builder.call(erf, [builder.extract_element(x, lane)]), lane)
    return x


def first_lanes(builder: Any, count: Any, lanes: int) -> Any:
    """A mask of the lanes below `count`, a positive 64-bit integer."""
    bounded = builder.select(builder.icmp_signed("<", count, count.type(lanes)), count, count.type(lanes))
    positions: Sequence[int] = list(range(lanes))
    return builder.icmp_signed(
        "<", ir.Constant(ir.VectorType(I32, lanes), positions), splat(builder, builder.trunc(bounded, I32), lanes)
    )


@builtin
def first_of(typing: Any, value: Any, count: Any) -> Any:
    """The first `count` lanes, then zeros."""

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        return builder.select(first_lanes(builder, args[1], value.lanes), args[0], filled(args[0], 0))

    return value(value, types.int64), emit


@builtin
def first_lane(typing: Any, value: Any) -> Any:
    return value.scalar(value), lambda context, builder, sig, args: builder.extract_element(args[0], I32(0))


absolute, nearest, copy_sign = _intrinsic("fabs"), _intrinsic("roundeven"), _intrinsic("copysign", 2)
equal, not_equal, less = map(_comparison, ("==", "!=", "<"))
where = _on_vectors(3, lambda builder, c, a, b: builder.select(builder.fcmp_unordered("!=", c, filled(c, 0)), a, b))
truncated_remainder = _on_vectors(2, lambda builder, a, b: builder.frem(a, b))
library_erf = _on_vectors(1, _library_erf)
# For positive, normal numbers: x = mantissa * 2**exponent, with the mantissa in [1, 2).
mantissa_of, exponent_of = _on_bits(_mantissa), _on_bits(_exponent)
# The power of two whose biased exponent is the lowest bits of each lane.
exponent_from_low_bits = _on_bits(lambda builder, bits, integers, shift, bias: builder.shl(bits, integers(shift)))

FUNCTIONS: dict[str, Function] = {
    **{name: _intrinsic(name) for name in ("ceil", "cos", "floor", "sin", "sqrt")},
    "absolute": absolute,
    "equal": equal,
    "less": less,
    "less_equal": _comparison("<="),
    "max_of_lanes": _across_lanes(functools.partial(_extreme, ">")),
    "maximum": _on_vectors(2, functools.partial(_extreme, ">")),
    "minimum": _on_vectors(2, functools.partial(_extreme, "<")),
    "nearest": nearest,
    "negative": _on_vectors(1, lambda builder, x: builder.fneg(x)),
    "not_equal": not_equal,
    "power": _intrinsic("pow", 2),
    "sum_of_lanes": _across_lanes(lambda builder, a, b: builder.fadd(a, b)),
    "where": where,
}
