"""Single LLVM operations on vectors of floats, for the products. A number stands for a vector of it."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types

from opforge.kernels.cpu.runtime.source.vectors import (
    I32,
    Vector,
    as_vector,
    builtin,
    call_intrinsic,
    shuffle,
    splat,
    vector_of,
)

Function = Callable[..., Any]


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


def _intrinsic(name: str) -> Function:
    def emit(builder: Any, *vectors: Any) -> Any:
        return call_intrinsic(builder, f"llvm.{name}.{type_suffix(vectors[0].type)}", vectors[0].type, *vectors)

    return _on_vectors(1, emit)


def _comparison(relation: str) -> Function:
    def emit(builder: Any, a: Any, b: Any) -> Any:
        compare = builder.fcmp_unordered if relation == "!=" else builder.fcmp_ordered
        return builder.select(compare(relation, a, b), filled(a, 1), filled(a, 0))

    return _on_vectors(2, emit)


def _larger(builder: Any, a: Any, b: Any) -> Any:
    """NaN if either is."""
    return builder.select(builder.fcmp_unordered("uno", a, a), a, builder.select(builder.fcmp_ordered(">", a, b), a, b))


def _across_lanes(combine: Function) -> Function:
    def emit(builder: Any, x: Any) -> Any:
        lanes = x.type.count
        while (half := x.type.count // 2) > 0:
            x = combine(builder, shuffle(builder, x, x, range(half)), shuffle(builder, x, x, range(half, 2 * half)))
        return shuffle(builder, x, x, [0] * lanes)

    return _on_vectors(1, emit)


def first_lanes(builder: Any, count: Any, lanes: int) -> Any:
    """A mask of the lanes below `count`, a 64-bit integer that is not far below 0."""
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
def load_first(typing: Any, pointer: Any, count: Any) -> Any:
    """The first `count` elements, then zeros. The others are not read, and `count` may be 0 or less."""

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        type, mask = context.get_value_type(sig.return_type), first_lanes(builder, args[1], pointer.lanes)
        name = f"llvm.masked.load.{type_suffix(type)}.p0"
        return call_intrinsic(builder, name, type, args[0], I32(1), mask, type(None))

    return vector_of(pointer)(pointer, types.int64), emit


@builtin
def first_lane(typing: Any, value: Any) -> Any:
    return value.scalar(value), lambda context, builder, sig, args: builder.extract_element(args[0], I32(0))


absolute, nearest = _intrinsic("fabs"), _intrinsic("roundeven")
not_equal, less, less_equal = map(_comparison, ("!=", "<", "<="))
where = _on_vectors(3, lambda builder, c, a, b: builder.select(builder.fcmp_unordered("!=", c, filled(c, 0)), a, b))
max_of_lanes, sum_of_lanes = _across_lanes(_larger), _across_lanes(lambda builder, a, b: builder.fadd(a, b))
