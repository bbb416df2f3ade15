"""MindIR's messages, and the Python values that they stand for. It resembles ONNX, but the field numbers differ."""

from typing import Any

from opforge.core.dtypes import DType, as_dtype
from opforge.core.errors import ModelError
from opforge.core.types import Array, TensorType
from opforge.readers import limits
from opforge.readers.files import ExternalData
from opforge.readers.schemas import message_classes

MESSAGES = message_classes(
    "mindir",
    {
        "Model": {
            "graph": (7, "Graph"),
            "functions": (8, "Graph*"),
            "little_endian": (10, "bool"),
            "primitives": (12, "Primitive*"),
        },
        "Graph": {
            "nodes": (1, "Node*"),
            "name": (2, "string"),
            "parameters": (3, "Tensor*"),
            "inputs": (5, "ValueInfo*"),
            "outputs": (6, "ValueInfo*"),
        },
        "Node": {
            "inputs": (1, "string*"),
            "outputs": (2, "string*"),
            "op_type": (4, "string"),
            "attributes": (5, "Attribute*"),
        },
        "Primitive": {"name": (1, "string"), "op": (2, "string"), "attributes": (3, "Attribute*")},
        "ValueInfo": {"name": (1, "string"), "tensors": (2, "Tensor*")},
        "Tensor": {
            "dims": (1, "int64*"),
            "dtype": (2, "int32"),
            "name": (7, "string"),
            "data": (9, "bytes"),
            "external": (12, "External"),
            "compression": (16, "int32"),
            "quantization": (17, "bytes*"),
        },
        "External": {"location": (1, "string"), "offset": (2, "int64"), "length": (3, "int64")},
        "Attribute": {
            "name": (1, "string"),
            "float": (2, "float"),
            "int": (3, "int64"),
            "double": (4, "double"),
            "string": (5, "bytes"),
            "floats": (8, "float*"),
            "doubles": (9, "double*"),
            "ints": (10, "int64*"),
            "strings": (11, "bytes*"),
            "tensors": (12, "Tensor*"),
            "kind": (16, "int32"),
            "items": (17, "Attribute*"),
        },
    },
)

_STORED_DTYPES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
    14: "complex64",
    15: "complex128",
    16: "bfloat16",
}
# A dtype that is an operator's argument has another numbering. The complex types' numbers change between releases.
_ARGUMENT_DTYPES = {
    30: "bool",
    32: "int8",
    33: "int16",
    34: "int32",
    35: "int64",
    37: "uint8",
    38: "uint16",
    39: "uint32",
    40: "uint64",
    42: "float16",
    43: "float32",
    44: "float64",
    45: "bfloat16",
}

_FLOAT, _STRING, _BOOL, _DOUBLE, _TENSORS = 1, 8, 9, 11, 19
_INTEGERS = (2, 3, 4, 5, 6, 7, 12, 13)
_SEQUENCES = (20, 21)
# None itself, and the two tokens that only put side effects in order.
_NOTHING = (23, 24, 25)
_UNKNOWN_RANK = [-2]


def argument_dtype(argument: Any) -> DType:
    """The dtype that an operator's argument names: by number, or in files of MindSpore 2.2 as a tensor's type."""
    return _dtype(_ARGUMENT_DTYPES, argument) if isinstance(argument, int) else as_dtype(argument)


def declared_dtype(node: Any) -> DType | None:
    """The dtype of a node's result according to MindSpore, where that is one tensor."""
    for attribute in node.attributes:
        if attribute.name == "shape" and attribute.kind == _TENSORS and len(attribute.tensors) == 1:
            return _dtype(_STORED_DTYPES, attribute.tensors[0].dtype)
    return None


def input_type(info: Any) -> TensorType:
    if len(info.tensors) != 1:
        raise ModelError("only a tensor can be an input")
    shape, dtype = list(info.tensors[0].dims), _dtype(_STORED_DTYPES, info.tensors[0].dtype)
    limits.check_shape("it", shape)
    return TensorType(dtype, None if shape == _UNKNOWN_RANK else [None if size == -1 else size for size in shape])


def tensor_data(tensor: Any, external: ExternalData) -> Array:
    if tensor.compression or tensor.quantization:
        raise ModelError("compressed and quantised tensors are not supported")
    dtype, shape, data = _dtype(_STORED_DTYPES, tensor.dtype), list(tensor.dims), tensor.data
    if tensor.HasField("external"):
        size = limits.stored_bytes("the tensor", dtype, shape)
        if size != tensor.external.length:
            raise ModelError(f"the tensor takes {size} bytes, but {tensor.external.length} are stored for it")
        data = external.read(tensor.external.location, tensor.external.offset, size)
    return limits.stored_tensor("the tensor", data, dtype, shape)


def attribute_value(attribute: Any, external: ExternalData, depth: int = 0) -> Any:
    """A number, a string, an array, a dtype, None, or a tuple of these."""
    limits.check_nesting(depth)
    kind = attribute.kind
    if kind in _SEQUENCES:
        return tuple([attribute_value(item, external, depth + 1) for item in attribute.items])
    if kind in _INTEGERS or kind == _BOOL:
        number = _scalar(attribute, "int")
        return bool(number) if kind == _BOOL else number
    if kind in (_FLOAT, _DOUBLE):
        return _scalar(attribute, "float" if kind == _FLOAT else "double")
    if kind == _STRING:
        return _scalar(attribute, "string").decode(errors="replace")
    if kind == _TENSORS:
        (tensor,) = attribute.tensors
        is_type = not (tensor.dims or tensor.HasField("data"))
        return _dtype(_STORED_DTYPES, tensor.dtype) if is_type else tensor_data(tensor, external)
    if kind in _NOTHING:
        return None
    raise ModelError(f"{attribute.name} has kind {kind}, which is not supported")


def _scalar(attribute: Any, field: str) -> Any:
    """A scalar has a field of its own, but within a tuple it is the one entry of the repeated field."""
    if attribute.HasField(field):
        return getattr(attribute, field)
    (value,) = getattr(attribute, f"{field}s")
    return value


def _dtype(table: dict[int, str], number: int) -> DType:
    if number not in table:
        raise ModelError(f"dtype number {number} is not supported")
    return as_dtype(table[number])
