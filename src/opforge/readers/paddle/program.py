"""A Paddle program in a form that both generations of file share."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from opforge.core.dtypes import DType, as_dtype
from opforge.core.errors import ModelError
from opforge.core.types import TensorType
from opforge.readers.limits import check_shape

LEGACY, PIR = "legacy", "PIR"
# The name of an operand that is left out, or of a result that nobody wants.
ABSENT = "@EMPTY@"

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
    """`overwrites` are the operands that an in-place operator changes. One with nested blocks may change anything."""

    type: str
    inputs: Slots
    outputs: Slots
    attrs: Mapping[str, Any]
    overwrites: Sequence[str] = ()
    has_blocks: bool = False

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


def dtype_of_code(code: int) -> DType:
    if code not in _DTYPE_CODES:
        raise ModelError(f"the dtype with code {code} is not supported")
    return as_dtype(_DTYPE_CODES[code])


def declared_type(name: str, dtype: DType, shape: Sequence[int]) -> TensorType:
    """Paddle does not name a dynamic dim, so each one is a size of its own."""
    check_shape(repr(name), shape)
    return TensorType(dtype, [None if size < 0 else size for size in shape])


def ragged_error(names: Sequence[str]) -> ModelError:
    shown = ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
    return ModelError(f"ragged (LoD) tensors are not supported: {shown}; export with padded inputs and lengths")
