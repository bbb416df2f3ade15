"""ONNX's element types, declared types and stored tensors."""

from pathlib import Path

from onnx import TensorProto, ValueInfoProto, numpy_helper

from opforge.core import dims
from opforge.core.dims import Dim, Size
from opforge.core.dtypes import ALL, DType, as_dtype, name_of
from opforge.core.errors import ModelError
from opforge.core.types import Array, TensorType
from opforge.readers import files, limits

_SPELLINGS = {name: {"float32": "float", "float64": "double"}.get(name, name) for name in ALL}
_NAMES = {TensorProto.DataType.Value(spelling.upper()): name for name, spelling in _SPELLINGS.items()}
# What exporters write for a size that has no name. Two such sizes need not be equal.
_PLACEHOLDERS = ("", "?", "None", "-1")


def element_type(what: str, code: int) -> DType:
    if code not in _NAMES:
        name = TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else code
        raise ModelError(f"{what} has the element type {name}, which is not supported")
    return as_dtype(_NAMES[code])


def type_string(dtype: DType) -> str:
    """A dtype as operator schemas spell it."""
    return f"tensor({_SPELLINGS[name_of(dtype)]})"


def text(name: str | bytes) -> str:
    """Protobuf hands out bytes in place of a string that is not UTF-8."""
    if not isinstance(name, str):
        raise ModelError(f"the name {name!r} is not UTF-8")
    return name


def input_type(info: ValueInfoProto, symbols: dict[str, Dim]) -> TensorType:
    """The declared type of a graph input. `symbols` collects the named sizes of one model."""
    what = f"input {info.name!r}"
    if not info.type.HasField("tensor_type"):
        raise ModelError(f"{what} is not a dense tensor")
    declared = info.type.tensor_type
    dtype = element_type(what, declared.elem_type)
    if not declared.HasField("shape"):
        return TensorType(dtype, None)
    shape: list[Size | None] = []
    for dim in declared.shape.dim:
        name = text(dim.dim_param)
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            shape.append(dim.dim_value)
        elif name in _PLACEHOLDERS:
            shape.append(None)
        else:
            # A name such as "?3" could be one that this process gives to another size.
            shape.append(
                symbols.setdefault(name, dims.fresh_symbol() if dims.is_anonymous(name) else dims.symbol(name))
            )
    limits.check_shape(what, shape)
    return TensorType(dtype, shape)


class Storage:
    """The stored tensors of one model, in its own file or beside it."""

    def __init__(self, model: Path) -> None:
        self._data = files.ExternalData(model)

    def array(self, tensor: TensorProto) -> Array:
        what, shape = f"tensor {tensor.name!r}", list(tensor.dims)
        dtype = element_type(what, tensor.data_type)
        size = limits.stored_bytes(what, dtype, shape)
        if tensor.data_location == TensorProto.EXTERNAL:
            return limits.stored_tensor(what, self._external(what, tensor, size), dtype, shape)
        if tensor.HasField("raw_data"):
            return limits.stored_tensor(what, tensor.raw_data, dtype, shape)
        try:
            listed = numpy_helper.to_array(tensor)
        except ValueError:
            raise ModelError(f"{what} does not hold the values that its shape {shape} needs") from None
        return limits.stored_tensor(what, listed.tobytes(), dtype, shape)

    def _external(self, what: str, tensor: TensorProto, size: int) -> bytes:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        if int(fields.get("length") or size) != size:
            raise ModelError(f"{what} takes {size} bytes, but its external data has {fields['length']}")
        return self._data.read(text(fields.get("location", "")), int(fields.get("offset") or 0), size)
