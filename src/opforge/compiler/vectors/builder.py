"""A function in LLVM IR, written as text, with values that take Python's operators.

Text is several times quicker to write than llvmlite's objects, and it is the key under which machine code is cached.
"""

import contextlib
import struct
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

# NumPy's names, and "ptr". A bool is one bit in a register, and a byte in memory.
_TYPES = {
    "bool": "i1",
    "float32": "float",
    "float64": "double",
    "ptr": "ptr",
    **{f"{sign}int{bits}": f"i{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
_SUFFIXES = {"float": "f32", "double": "f64"}
_RELATIONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}

Number: TypeAlias = bool | int | float


def type_text(dtype: str, lanes: int = 1) -> str:
    return _TYPES[dtype] if lanes == 1 else f"<{lanes} x {_TYPES[dtype]}>"


def bits_of(dtype: str) -> int:
    return {"float32": 32, "float64": 64}.get(dtype) or int(_TYPES[dtype][1:])


class Register:
    """A scalar, or a vector of `lanes`. A scalar or a Python number beside a vector stands for a vector of it.

    Integers wrap, and `//` and `%` truncate as in C. A product and a sum may become one instruction; nothing else is
    reordered. `==` is identity, so compare with `equals`.
    """

    __slots__ = ("builder", "dtype", "lanes", "text")

    def __init__(self, builder: "Builder", text: str, dtype: str, lanes: int = 1) -> None:
        self.builder, self.text, self.dtype, self.lanes = builder, text, dtype, lanes

    @property
    def type(self) -> str:
        return type_text(self.dtype, self.lanes)

    @property
    def typed(self) -> str:
        return f"{self.type} {self.text}"

    @property
    def is_float(self) -> bool:
        return self.dtype[0] == "f"

    @property
    def is_signed(self) -> bool:
        return self.dtype[0] == "i"

    def _binary(self, other: "Operand", floats: str, signed: str, unsigned: str = "", swap: bool = False) -> "Register":
        a, b = self.builder.alike(other, self) if swap else self.builder.alike(self, other)
        name = floats if a.is_float else signed if a.is_signed else unsigned or signed
        return self.builder.assign(f"{name} {a.typed}, {b.text}", a.dtype, a.lanes)

    def compare(self, relation: str, other: "Operand") -> "Register":
        """With NaN only "!=" holds."""
        a, b = self.builder.alike(self, other)
        name = _RELATIONS[relation]
        if a.is_float:
            name = "fcmp une" if relation == "!=" else f"fcmp o{name}"
        else:
            name = f"icmp {'' if relation in ('==', '!=') else 's' if a.is_signed else 'u'}{name}"
        return self.builder.assign(f"{name} {a.typed}, {b.text}", "bool", a.lanes)

    def equals(self, other: "Operand") -> "Register":
        return self.compare("==", other)

    def __add__(self, other: "Operand") -> "Register":
        return self._binary(other, "fadd contract", "add")

    def __sub__(self, other: "Operand") -> "Register":
        return self._binary(other, "fsub contract", "sub")

    def __rsub__(self, other: "Operand") -> "Register":
        return self._binary(other, "fsub contract", "sub", swap=True)

    def __mul__(self, other: "Operand") -> "Register":
        return self._binary(other, "fmul contract", "mul")

    def __truediv__(self, other: "Operand") -> "Register":
        return self._binary(other, "fdiv", "")

    def __rtruediv__(self, other: "Operand") -> "Register":
        return self._binary(other, "fdiv", "", swap=True)

    def __floordiv__(self, other: "Operand") -> "Register":
        return self._binary(other, "", "sdiv", "udiv")

    def __rfloordiv__(self, other: "Operand") -> "Register":
        return self._binary(other, "", "sdiv", "udiv", swap=True)

    def __mod__(self, other: "Operand") -> "Register":
        return self._binary(other, "frem", "srem", "urem")

    def __and__(self, other: "Operand") -> "Register":
        return self._binary(other, "", "and")

    def __or__(self, other: "Operand") -> "Register":
        return self._binary(other, "", "or")

    def __xor__(self, other: "Operand") -> "Register":
        return self._binary(other, "", "xor")

    def __lshift__(self, other: "Operand") -> "Register":
        return self._binary(other, "", "shl")

    def __rshift__(self, other: "Operand") -> "Register":
        return self._binary(other, "", "ashr", "lshr")

    def __neg__(self) -> "Register":
        return self.builder.assign(f"fneg {self.typed}", self.dtype, self.lanes) if self.is_float else 0 - self

    def __invert__(self) -> "Register":
        return self ^ -1

    def __lt__(self, other: "Operand") -> "Register":
        return self.compare("<", other)

    def __le__(self, other: "Operand") -> "Register":
        return self.compare("<=", other)

    def __gt__(self, other: "Operand") -> "Register":
        return self.compare(">", other)

    def __ge__(self, other: "Operand") -> "Register":
        return self.compare(">=", other)

    __radd__, __rmul__ = __add__, __mul__

    def astype(self, dtype: str) -> "Register":
        """As NumPy converts. A float that no integer holds gives some integer."""
        if dtype == "bool" and self.dtype != dtype:
            return self.compare("!=", 0)
        if _TYPES[dtype] == _TYPES[self.dtype]:
            return Register(self.builder, self.text, dtype, self.lanes)
        grows = bits_of(dtype) > bits_of(self.dtype)
        if dtype[0] == "f":
            name = ("fpext" if grows else "fptrunc") if self.is_float else "sitofp" if self.is_signed else "uitofp"
        elif self.is_float:
            whole = self._truncated("int32" if dtype == "int32" else "int64").astype(dtype)
            return self.builder.select(self < 0.0, whole, self._truncated(dtype)) if dtype == "uint64" else whole
        else:
            name = ("sext" if self.is_signed else "zext") if grows else "trunc"
        return self.converted(name, dtype)

    def _truncated(self, dtype: str) -> "Register":
        whole = self.converted("fptoui" if dtype == "uint64" else "fptosi", dtype)
        return self.builder.assign(f"freeze {whole.typed}", dtype, self.lanes)

    def opaque(self) -> "Register":
        """The same scalar, of which LLVM knows nothing."""
        return self.builder.assign(f'call {self.type} asm "", "=r,0"({self.typed}) memory(none)', self.dtype)

    def view(self, dtype: str) -> "Register":
        """The same bits as another dtype of this width."""
        return self.converted("bitcast", dtype)

    def converted(self, instruction: str, dtype: str) -> "Register":
        return self.builder.assign(f"{instruction} {self.typed} to {type_text(dtype, self.lanes)}", dtype, self.lanes)

    def lane(self, position: int) -> "Register":
        if self.lanes == 1:
            return self
        return self.builder.assign(f"extractelement {self.typed}, i32 {position}", self.dtype)

    def shuffled(self, order: Sequence[int], other: "Register | None" = None) -> "Register":
        """These lanes of this vector followed by `other`."""
        if len(order) == 1:
            return (self if order[0] < self.lanes or other is None else other).lane(order[0] % self.lanes)
        mask = f"<{len(order)} x i32> <{', '.join(f'i32 {position}' for position in order)}>"
        return self.builder.assign(
            f"shufflevector {self.typed}, {(other or self).typed}, {mask}", self.dtype, len(order)
        )

    def spread(self, lanes: int) -> "Register":
        """A scalar in each of so many lanes."""
        if lanes == self.lanes:
            return self
        if self.text[0] != "%":
            return Register(self.builder, f"splat ({self.typed})", self.dtype, lanes)
        type = type_text(self.dtype, lanes)
        first = self.builder.assign(f"insertelement {type} poison, {self.typed}, i32 0", self.dtype, lanes)
        text = f"shufflevector {first.typed}, {type} poison, <{lanes} x i32> zeroinitializer"
        return self.builder.assign(text, self.dtype, lanes)


Operand: TypeAlias = Register | Number


class Builder:
    """One function that returns nothing. `declarations` is shared by the functions of a module."""

    def __init__(self, name: str, parameters: Sequence[str], declarations: set[str], attributes: str = "") -> None:
        self.parameters = [Register(self, f"%p{position}", dtype) for position, dtype in enumerate(parameters)]
        self.declarations = declarations
        signature = ", ".join(parameter.typed for parameter in self.parameters)
        self._head = [f"define void @{name}({signature}) nounwind noinline {attributes} {{"]
        self._lines: list[str] = []
        self._count = 0

    def finish(self) -> str:
        return "\n".join([*self._head, *self._lines, "ret void", "}"])

    def line(self, text: str) -> None:
        self._lines.append(text)

    def assign(self, instruction: str, dtype: str, lanes: int = 1) -> Register:
        self._count += 1
        self._lines.append(f"%v{self._count} = {instruction}")
        return Register(self, f"%v{self._count}", dtype, lanes)

    def number(self, value: Number, dtype: str, lanes: int = 1) -> Register:
        if dtype[0] == "f":
            with np.errstate(over="ignore"):
                text = "0x" + struct.pack(">d", float(np.dtype(dtype).type(value))).hex()
        elif dtype == "bool":
            text = "true" if value else "false"
        else:
            half = 1 << (bits_of(dtype) - 1)
            text = str((int(value) + half) % (2 * half) - half)
        return Register(self, text, dtype).spread(lanes)

    def vector(self, items: Sequence[Operand], dtype: str) -> Register:
        scalars = [item if isinstance(item, Register) else self.number(item, dtype) for item in items]
        if len(scalars) == 1:
            return scalars[0]
        if all(scalar.text[0] != "%" for scalar in scalars):
            return Register(self, f"<{', '.join(scalar.typed for scalar in scalars)}>", dtype, len(scalars))
        result = Register(self, "poison", dtype, len(scalars))
        for position, scalar in enumerate(scalars):
            result = self.assign(f"insertelement {result.typed}, {scalar.typed}, i32 {position}", dtype, len(scalars))
        return result

    def alike(self, *operands: Operand) -> list[Register]:
        """The operands with one number of lanes. Python's numbers take the dtype of the first register, else int64."""
        registers = [x for x in operands if isinstance(x, Register)]
        dtype, lanes = registers[0].dtype if registers else "int64", max([x.lanes for x in registers], default=1)
        return [x.spread(lanes) if isinstance(x, Register) else self.number(x, dtype, lanes) for x in operands]

    def select(self, condition: Register, if_true: Operand, if_false: Operand) -> Register:
        a, b = self.alike(if_true, if_false)
        a, b = (a.spread(condition.lanes), b.spread(condition.lanes)) if condition.lanes > 1 else (a, b)
        return self.assign(f"select {condition.typed}, {a.typed}, {b.typed}", a.dtype, a.lanes)

    def intrinsic(self, name: str, *operands: Operand) -> Register:
        """`llvm.NAME`, for one whose operands and result have one type, such as "fabs" or "smin"."""
        arguments = self.alike(*operands)
        first, element = arguments[0], _TYPES[arguments[0].dtype]
        suffix = (f"v{first.lanes}" if first.lanes > 1 else "") + _SUFFIXES.get(element, element)
        return self.call(f"llvm.{name}.{suffix}", arguments, first.dtype, first.lanes)

    def call(self, name: str, arguments: Sequence[Register], dtype: str, lanes: int = 1) -> Register:
        """A function that is defined outside the module."""
        result = type_text(dtype, lanes)
        self.declarations.add(f"declare {result} @{name}({', '.join(x.type for x in arguments)})")
        return self.assign(f"call {result} @{name}({', '.join(x.typed for x in arguments)})", dtype, lanes)

    def run(self, function: str | Register, *arguments: Operand) -> None:
        """Call a function of this module by its name, or any other by its address."""
        target = f"@{function}" if isinstance(function, str) else function.text
        self.line(f"call void {target}({', '.join(self.alike(x)[0].typed for x in arguments)})")

    def at(self, pointer: Register, count: Operand, dtype: str = "int8") -> Register:
        """The address `count` elements further on."""
        if isinstance(count, int) and not count:
            return pointer
        element = _TYPES["int8" if dtype == "bool" else dtype]
        return self.assign(f"getelementptr {element}, {pointer.typed}, {self.alike(count)[0].typed}", "ptr")

    def load(self, pointer: Register, dtype: str, lanes: int = 1) -> Register:
        if dtype == "bool":
            return self.load(pointer, "uint8", lanes).astype("bool")
        return self.assign(f"load {type_text(dtype, lanes)}, {pointer.typed}, align 1", dtype, lanes)

    def store(self, pointer: Register, value: Operand) -> None:
        (stored,) = self.alike(value)
        self.line(
            f"store {(stored.astype('uint8') if stored.dtype == 'bool' else stored).typed}, {pointer.typed}, align 1"
        )

    def prefetch(self, pointer: Register) -> None:
        """The address need not be valid."""
        self.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.line(f"call void @llvm.prefetch.p0({pointer.typed}, i32 0, i32 3, i32 1)")

    def local(self, type: str) -> Register:
        """Memory of an LLVM type until the function returns. It becomes registers if all offsets into it are known."""
        self._count += 1
        self._head.append(f"%v{self._count} = alloca {type}, align 64")
        return Register(self, f"%v{self._count}", "ptr")

    def zeroed(self, size: int) -> Register:
        """`local` bytes that may be accessed in pieces of any widths.

        Without the fill, LLVM 22's SROA joins two stores ahead of the second's value, which is not valid IR.
        """
        address = self.local(f"[{size} x i8]")
        self.declarations.add("declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)")
        self.line(f"call void @llvm.memset.p0.i64({address.typed}, i8 0, i64 {size}, i1 false)")
        return address

    def variable(self, initial: Register) -> "Variable":
        return Variable(initial)

    @contextlib.contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Register]:
        """`for index in range(start, stop, step)` on int64, with a positive step. It may run no times."""
        counter = self.variable(self.alike(start)[0])
        test, body, end = self._labels(3)
        self._lines += [f"br label %{test}", f"{test}:"]
        index = counter.value
        self._lines += [f"br {(index < stop).typed}, label %{body}, label %{end}", f"{body}:"]
        yield index
        counter.value = self.assign(f"add nsw {index.typed}, {self.alike(step)[0].text}", "int64")
        self._lines += [f"br label %{test}", f"{end}:"]

    @contextlib.contextmanager
    def when(self, condition: Register, rarely: bool = False) -> Iterator[None]:
        """A branch that is taken `rarely` is moved out of the way, and so is the spilling that it needs."""
        body, end = self._labels(2)
        weights = ', !prof !{!"branch_weights", i32 1, i32 10000}' if rarely else ""
        self._lines += [f"br {condition.typed}, label %{body}, label %{end}{weights}", f"{body}:"]
        yield
        self._lines += [f"br label %{end}", f"{end}:"]

    def _labels(self, count: int) -> list[str]:
        self._count += count
        return [f"b{self._count - back}" for back in range(count)]


class Variable:
    """A register that can be assigned again, inside a loop or a branch."""

    def __init__(self, initial: Register) -> None:
        self._like, self._address = initial, initial.builder.local(initial.type)
        self.value = initial

    @property
    def value(self) -> Register:
        like = self._like
        return like.builder.assign(f"load {like.type}, {self._address.typed}", like.dtype, like.lanes)

    @value.setter
    def value(self, new: Any) -> None:
        builder = self._like.builder
        builder.line(f"store {builder.alike(self._like, new)[1].typed}, {self._address.typed}")


def module_text(functions: Sequence[str], declarations: set[str]) -> str:
    return "\n\n".join([*functions, "\n".join(sorted(declarations))]) + "\n"
