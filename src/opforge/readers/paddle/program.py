"""A Paddle program in a form that both generations of file share."""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from opforge.core.dtypes import DType, as_dtype
from opforge.core.errors import ModelError
from opforge.core.types import TensorType
from opforge.readers.limits import check_shape

LEGACY, PIR = "legacy", "PIR"
# The name of an operand that is left out, or of a result that nobody wants.
ABSENT = "@EMPTY@"
# An operation of our own: each variable of its one output slot gets what its input held before any of them changed.
MOVE = "yield"
WHILE, STATIC_RNN = "while", "recurrent"
# Operators that steer the program, and have no rule in the tables.
CONTROL = {LEGACY: (WHILE, STATIC_RNN, "conditional_block", "select_input"), PIR: (WHILE, "if")}

# Variable names by slot. A legacy slot has a name, and a PIR slot a position.
Slots: TypeAlias = Mapping[Any, Sequence[str]]

# The major and minor version of the Paddle that wrote a file. Operators mean what they meant in that release.
Release: TypeAlias = tuple[int, int]

_DTYPE_CODES = {
    0: "bool",
    1: "int16",
    2: "int32",
    3: "int64",
    4: "float16",
    5: "float32",
    6: "float64",
    20: "uint8",
    21: "int8",
    22: "bfloat16",
    23: "complex64",
    24: "complex128",
}


class Operation(NamedTuple):
    """An operator in place writes the variable that it reads. One with `blocks` is made by `with_blocks`."""

    type: str
    inputs: Slots
    outputs: Slots
    attrs: Mapping[str, Any]
    blocks: Sequence[Sequence["Operation"]] = ()

    @property
    def reads(self) -> list[str]:
        return [name for names in self.inputs.values() for name in names if name != ABSENT]

    @property
    def writes(self) -> list[str]:
        return [name for names in self.outputs.values() for name in names if name != ABSENT]


class Program(NamedTuple):
    """A variable may be written more than once, and then stands for its latest value."""

    generation: str
    release: Release
    operations: Sequence[Operation]
    inputs: Mapping[str, TensorType]
    parameters: Mapping[str, TensorType]
    outputs: Sequence[str]
    # The variable for each name that can be an output.
    names: Mapping[str, str]
    # The variables that are declared with shape [1], which is how Paddle wrote a scalar before version 2.5.
    singletons: frozenset[str] = frozenset()
    # The variables that are declared with LoD. Such an input is padded in `inputs`, and followed by its lengths.
    ragged: frozenset[str] = frozenset()


def with_blocks(operation: Operation, blocks: Sequence[Sequence[Operation]], local: Container[str]) -> Operation:
    """The operation, reading and writing those variables of its blocks that are not `local` to them."""
    reads, writes = dict[str, None](), dict.fromkeys(operation.writes)
    for block in blocks:
        written: set[str] = set()
        for inner in block:
            reads |= {name: None for name in inner.reads if name not in written and name not in local}
            writes |= {name: None for name in inner.writes if name not in local}
            # An inner block may not run.
            written.update(() if inner.blocks else inner.writes)
    inputs = {**operation.inputs, "Read": list(reads)}
    return operation._replace(inputs=inputs, outputs={"Out": list(writes)}, blocks=blocks)


def walk(operations: Sequence[Operation]) -> Iterator[Operation]:
    """The operations, and those in their blocks."""
    for operation in operations:
        yield operation
        for block in operation.blocks:
            yield from walk(block)


def lengths_name(name: str) -> str:
    return f"{name}_lengths"


def dtype_of_code(code: int) -> DType:
    if code not in _DTYPE_CODES:
        raise ModelError(f"the dtype with code {code} is not supported")
    return as_dtype(_DTYPE_CODES[code])


def declared_type(name: str, dtype: DType, shape: Sequence[int]) -> TensorType:
    """Paddle does not name a dynamic dim, so each one is a size of its own."""
    check_shape(repr(name), shape)
    return TensorType(dtype, [None if size < 0 else size for size in shape])


def ragged_error(what: str, names: Sequence[str]) -> ModelError:
    shown = ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
    return ModelError(f"ragged (LoD) {what} are not supported: {shown}")
