"""Pointers and explicit vectors for Numba: all the LLVM plumbing that kernels rest on.

`p + n` moves a pointer by elements and `p[n]` is an element; `load(p)` and `store(p, v)` move as many elements as the
pointer's type has lanes. No access assumes alignment. LLVM splits a vector that is wider than the registers.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import intrinsic, lower_builtin, models, register_model

from opforge.kernels.cpu.runtime.processor import host
from opforge.kernels.cpu.runtime.source.pipeline import FrontEnd

F = TypeVar("F", bound=Callable[..., Any])
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
BYTES = I8.as_pointer()
_BYTE_MASK = ir.VectorType(ir.IntType(1), 64)

_OPTIONS = {
    "error_model": "numpy",
    "_nrt": False,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "pipeline_class": FrontEnd,
}


def inline(function: F) -> F:
    """Compile a small function into its callers."""
    return cast(F, numba.njit(forceinline=True, **_OPTIONS)(function))


def routine(function: F, signature: Any = None) -> F:
    """Compile a function that other kernel code calls."""
    return cast(F, numba.njit(signature, **_OPTIONS)(function))


def builtin(definition: Callable[..., Any]) -> Callable[..., Any]:
    """A Numba intrinsic. `definition` takes the argument types and returns the signature and a code generator."""
    return cast(Callable[..., Any], intrinsic(definition))


class Pointer(types.Type):  # type: ignore[misc]
    """Half-precision elements are read as float32, and rounded when written."""

    def __init__(self, element: str, lanes: int = 1) -> None:
        self.element, self.lanes = element, lanes
        self.scalar = getattr(types, "float32" if element in ("float16", "bfloat16") else element)
        self.itemsize = 2 if element in ("float16", "bfloat16") else self.scalar.bitwidth // 8
        super().__init__(f"Pointer({element}, {lanes})")


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, scalar: Any, lanes: int) -> None:
        self.scalar, self.lanes = scalar, lanes
        super().__init__(f"Vector({scalar}, {lanes})")


register_model(Pointer)(lambda manager, type: models.PrimitiveModel(manager, type, BYTES))
register_model(Vector)(
    lambda manager, type: models.PrimitiveModel(
        manager, type, ir.VectorType(manager.lookup(type.scalar).get_value_type(), type.lanes)
    )
)


def advance(builder: Any, pointer: Any, count: Any, itemsize: int) -> Any:
    return builder.gep(pointer, [builder.mul(count, I64(itemsize))])


def read(builder: Any, pointer: Any, type: Any) -> Any:
    return builder.load(builder.bitcast(pointer, type.as_pointer()), align=1, typ=type)


def write(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def shuffle(builder: Any, first: Any, second: Any, order: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(order)), list(order)))


def splat(builder: Any, scalar: Any, lanes: int) -> Any:
    single = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), ir.Undefined), scalar, I32(0))
    return shuffle(builder, single, single, [0] * lanes)


def call_intrinsic(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    type = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, type, name), arguments)


def emit_prefetch(builder: Any, pointer: Any, locality: int = 3) -> None:
    call_intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(locality), I32(1))


def _operation(function: Any, result: Callable[..., Any], *patterns: tuple[Any, ...]) -> Callable[[F], F]:
    """Give one of Python's operators a meaning for our types. `result` maps argument types to the result's type."""

    class Template(AbstractTemplate):  # type: ignore[misc]
        def generic(self, args: tuple[Any, ...], keywords: Any) -> Any:
            for pattern in patterns:
                if len(args) == len(pattern) and all(map(isinstance, args, pattern)):
                    return signature(result(*args), *map(types.unliteral, args))
            return None

    infer_global(function)(Template)

    def register(lowering: F) -> F:
        for pattern in patterns:
            lower_builtin(function, *pattern)(lowering)
        return lowering

    return register


def _element_address(context: Any, builder: Any, sig: Any, args: Any) -> Any:
    return advance(builder, args[0], context.cast(builder, args[1], sig.args[1], types.int64), sig.args[0].itemsize)


for _function in (operator.add, operator.iadd):
    _operation(_function, lambda pointer, count: pointer, (Pointer, types.Integer))(_element_address)


@_operation(operator.getitem, lambda pointer, index: pointer.scalar, (Pointer, types.Integer))
def _get_element(context: Any, builder: Any, sig: Any, args: Any) -> Any:
    address, pointer = _element_address(context, builder, sig, args), sig.args[0]
    if pointer.element == "float16":
        return builder.fpext(read(builder, address, ir.HalfType()), ir.FloatType())
    if pointer.element == "bfloat16":
        return builder.bitcast(builder.shl(builder.zext(read(builder, address, I16), I32), I32(16)), ir.FloatType())
    return read(builder, address, context.get_value_type(pointer.scalar))


@_operation(
    operator.setitem,
    lambda *_: types.none,
    (Pointer, types.Integer, types.Number),
    (Pointer, types.Integer, types.Boolean),
)
def _set_element(context: Any, builder: Any, sig: Any, args: Any) -> Any:
    pointer = sig.args[0]
    value = context.cast(builder, args[2], sig.args[2], pointer.scalar)
    if pointer.element == "float16":
        value = builder.fptrunc(value, ir.HalfType())
    elif pointer.element == "bfloat16":
        bits = builder.bitcast(value, I32)
        to_even = builder.add(builder.and_(builder.lshr(bits, I32(16)), I32(1)), I32(0x7FFF))
        rounded = builder.trunc(builder.lshr(builder.add(bits, to_even), I32(16)), I16)
        value = builder.select(builder.fcmp_unordered("uno", value, value), I16(0x7FC0), rounded)
    write(builder, _element_address(context, builder, sig, args), value)
    return context.get_dummy_value()


def as_vector(context: Any, builder: Any, value: Any, type: Any, vector: Vector) -> Any:
    if isinstance(type, Vector):
        return value
    return splat(builder, context.cast(builder, value, type, vector.scalar), vector.lanes)


def _define_arithmetic(function: Any, emit: Callable[[Any, Any, Any], Any]) -> None:
    """For floating-point vectors. A number on either side stands for a vector of it."""
    patterns = (Vector, Vector), (Vector, types.Number), (types.Number, Vector)

    @_operation(function, lambda a, b: a if isinstance(a, Vector) else b, *patterns)
    def lower(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        a, b = (as_vector(context, builder, *pair, sig.return_type) for pair in zip(args, sig.args, strict=True))
        return emit(builder, a, b)


def at_most(x: Any, limit: float) -> Any:
    """`min(x, limit)` for each lane; NaN stays NaN."""


def at_least(x: Any, limit: float) -> Any:
    """`max(x, limit)` for each lane; NaN stays NaN."""


# "contract" lets a product and a sum become one fused instruction, and allows no other reordering.
_define_arithmetic(operator.add, lambda builder, a, b: builder.fadd(a, b, flags=["contract"]))
_define_arithmetic(operator.sub, lambda builder, a, b: builder.fsub(a, b, flags=["contract"]))
_define_arithmetic(operator.mul, lambda builder, a, b: builder.fmul(a, b, flags=["contract"]))
_define_arithmetic(operator.truediv, lambda builder, a, b: builder.fdiv(a, b))
_define_arithmetic(at_most, lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), b, a))
_define_arithmetic(at_least, lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a))


def vector_of(pointer: Pointer) -> Vector:
    return Vector(pointer.scalar, pointer.lanes)


@builtin
def load(typing: Any, pointer: Any) -> Any:
    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        return read(builder, args[0], context.get_value_type(sig.return_type))

    return vector_of(pointer)(pointer), emit


@builtin
def store(typing: Any, pointer: Any, value: Any) -> Any:
    """Write a vector, or a number into every lane."""

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> None:
        write(builder, args[0], as_vector(context, builder, args[1], value, vector_of(pointer)))

    return types.none(pointer, value), emit


@builtin
def prefetch(typing: Any, pointer: Any) -> Any:
    """Start fetching a cache line. The address need not be valid."""
    return types.none(pointer), lambda context, builder, sig, args: emit_prefetch(builder, args[0])


@builtin
def keep_rolled(typing: Any) -> Any:
    """Stops LLVM from unrolling the enclosing loop, whose remainder would add branches that short runs mispredict."""

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> None:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True).attributes.add("convergent")

    return types.none(), emit


@builtin
def address(typing: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda context, builder, sig, args: builder.ptrtoint(args[0], I64)


@builtin
def call(typing: Any, function: Any, first: Any, second: Any, third: Any) -> Any:
    """Call what lies at an address: another kernel's `work`, or a C function of up to three integers or pointers."""

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> None:
        builder.call(builder.inttoptr(args[0], ir.FunctionType(ir.VoidType(), [I64] * 3).as_pointer()), args[1:])

    return types.none(*[types.int64] * 4), emit


@builtin
def words(typing: Any, values: Any) -> Any:
    """A tuple of integers in memory, until the calling function returns."""

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        return builder.bitcast(cgutils.alloca_once_value(builder, args[0]), BYTES)

    return Pointer("int64")(values), emit


def stack_floats(count: int, lanes: int) -> Callable[..., Any]:
    """A function that gives room for so many float32, until the calling function returns."""

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        with builder.goto_entry_block():
            room = builder.alloca(ir.ArrayType(ir.FloatType(), count))
        room.align = 64
        return builder.bitcast(room, BYTES)

    return builtin(lambda typing: (Pointer("float32", lanes)(), emit))


@builtin
def permute(typing: Any, x: Any, order: Any) -> Any:
    """`x[order]` for 16 bytes, or `widest_shuffle`: one instruction wherever the processor has a table look-up."""

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        if x.lanes == 64:
            return call_intrinsic(builder, "llvm.x86.avx512.permvar.qi.512", args[0].type, *args)
        if host().has("ssse3") or host().triple.startswith(("aarch64", "arm64")):
            name = "llvm.x86.ssse3.pshuf.b.128" if host().is_x86 else "llvm.aarch64.neon.tbl1.v16i8"
            return call_intrinsic(builder, name, args[0].type, *args)
        result = args[0]
        for lane in map(I32, range(x.lanes)):
            element = builder.extract_element(args[0], builder.extract_element(args[1], lane))
            result = builder.insert_element(result, element, lane)
        return result

    return x(x, order), emit


@builtin
def permute_pair(typing: Any, x: Any, y: Any, order: Any) -> Any:
    """`concatenate([x, y])[order]`, where `widest_shuffle` is 64."""

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        return call_intrinsic(builder, "llvm.x86.avx512.vpermi2var.qi.512", args[0].type, args[0], args[2], args[1])

    return x(x, y, order), emit


@builtin
def load_end(typing: Any, pointer: Any, count: Any) -> Any:
    """The last `count` of 64 bytes, from 1 to 64. The others are not read, and need not exist."""

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        type = ir.VectorType(I8, 64)
        mask = builder.bitcast(builder.shl(I64(-1), builder.sub(I64(64), args[1])), _BYTE_MASK)
        return call_intrinsic(builder, "llvm.masked.load.v64i8.p0", type, args[0], I32(1), mask, type(None))

    return vector_of(pointer)(pointer, types.int64), emit


@builtin
def store_start(typing: Any, pointer: Any, value: Any, count: Any) -> Any:
    """Write the first `count` of 64 bytes, from 1 to 64."""

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> None:
        mask = builder.bitcast(builder.lshr(I64(-1), builder.sub(I64(64), args[2])), _BYTE_MASK)
        call_intrinsic(builder, "llvm.masked.store.v64i8.p0", ir.VoidType(), args[1], args[0], I32(1), mask)

    return types.none(pointer, value, types.int64), emit


@builtin
def blend(typing: Any, mask: Any, x: Any, y: Any) -> Any:
    """Bytes of `x` where the byte of `mask` has its top bit set, else of `y`."""

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        return builder.select(builder.icmp_signed("<", args[0], ir.Constant(args[0].type, None)), args[1], args[2])

    return x(mask, x, y), emit


@builtin
def choose(typing: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """For integers, where the condition follows the data: LLVM must not turn the choice into a branch."""

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        result = builder.select(*args)
        result.set_metadata("unpredictable", builder.module.add_metadata([]))
        return result

    return types.int64(types.boolean, types.int64, types.int64), emit


def mirror(width: int) -> Callable[..., Any]:
    """A function that reverses the order of the `width`-byte blocks in a vector of bytes."""

    def definition(typing: Any, x: Any) -> Any:
        order = [start + byte for start in reversed(range(0, x.lanes, width)) for byte in range(width)]
        order = order if x.lanes % width == 0 else list(range(x.lanes))
        return x(x), lambda context, builder, sig, args: shuffle(builder, args[0], args[0], order)

    return builtin(definition)


def view(element: str, lanes: int = 1) -> Callable[..., Any]:
    """A function that gives any pointer this element type and number of lanes."""
    return builtin(lambda typing, pointer: (Pointer(element, lanes)(pointer), lambda c, b, sig, args: args[0]))


def at_address(element: str, lanes: int = 1) -> Callable[..., Any]:
    """The inverse of `address`."""
    sig = Pointer(element, lanes)(types.int64)
    return builtin(lambda typing, number: (sig, lambda context, builder, _, args: builder.inttoptr(args[0], BYTES)))


def _data_pointer(builder: Any, arrays: Any, position: Any) -> Any:
    return read(builder, advance(builder, arrays, position, 8), BYTES)


def argument(element: str, lanes: int = 1) -> Callable[..., Any]:
    """A function from a kernel's `arrays` and a position to that array's data."""

    def definition(typing: Any, arrays: Any, position: Any) -> Any:
        sig = Pointer(element, lanes)(arrays, types.int64)
        return sig, lambda context, builder, sig, args: _data_pointer(builder, *args)

    return builtin(definition)


def arguments(record: Any, element: str, lanes: int) -> Callable[..., Any]:
    """A function from a kernel's `arrays` and a position to a named tuple of the data from there on."""
    count = len(record._fields)

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        pointers = [_data_pointer(builder, args[0], builder.add(args[1], I64(offset))) for offset in range(count)]
        return context.make_tuple(builder, sig.return_type, pointers)

    result = types.NamedUniTuple(Pointer(element, lanes), count, record)
    return builtin(lambda typing, arrays, position: (result(arrays, types.int64), emit))


def fields(record: Any) -> Callable[..., Any]:
    """A function that reads a named tuple of integers from a pointer."""
    result = types.NamedUniTuple(types.int64, len(record._fields), record)

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        return read(builder, args[0], context.get_value_type(result))

    return builtin(lambda typing, pointer: (result(pointer), emit))


integers, as_integers, integers_at = argument("int64"), view("int64"), at_address("int64")
