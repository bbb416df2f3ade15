"""Reading parameters. A weights file is records back to back, with no names: the program says what each must be."""

import struct
from collections.abc import Mapping
from pathlib import Path

from opforge.core.errors import ModelError
from opforge.core.types import Array, TensorType, format_shape
from opforge.readers import files
from opforge.readers.limits import stored_bytes, stored_tensor
from opforge.readers.nodes import converting
from opforge.readers.paddle.messages import TensorMessage
from opforge.readers.paddle.program import dtype_of_code, ragged_error
from opforge.readers.schemas import parse

# The record's version, its number of LoD levels, the tensor's version and the length of its description.
_HEADER = struct.Struct("<IQIi")
# What tools call the file of a fluid folder that holds all its parameters.
_COMBINED_NAMES = ("__params__", "params")


def read_weights(model: Path, parameters: Mapping[str, TensorType]) -> dict[str, Array]:
    if not parameters:
        return {}
    if model.suffix:
        return _read_records(files.sibling(model, ".pdiparams"), parameters)
    for name in _COMBINED_NAMES:
        if name not in parameters and (model.parent / name).exists():
            return _read_records(files.companion(model, name), parameters)
    return {name: _read_records(files.companion(model, name), {name: type})[name] for name, type in parameters.items()}


def _read_records(path: Path, parameters: Mapping[str, TensorType]) -> dict[str, Array]:
    arrays, offset = {}, 0
    # Code points sort as their UTF-8 bytes do, and that is the order of the records.
    for name in sorted(parameters):
        with converting(f"parameter {name!r} in {path.name}"):
            arrays[name], offset = _read_record(path, offset, name, parameters[name])
    extra = path.stat().st_size - offset
    if extra:
        raise ModelError(f"{path.name} has {extra} bytes after the last parameter; it may belong to another model")
    return arrays


def _read_record(path: Path, offset: int, name: str, declared: TensorType) -> tuple[Array, int]:
    """A parameter, and the offset of the next. Each is read by itself, which leaves it aligned without a copy."""
    version, levels, tensor_version, length = _HEADER.unpack(files.read_range(path, offset, _HEADER.size))
    if version == 0 and 0 < levels < 16:
        raise ragged_error("parameters", [name])
    if version or levels or tensor_version or length < 0:
        raise ModelError("this is not a stored Paddle tensor")
    offset += _HEADER.size
    description = parse(TensorMessage, files.read_range(path, offset, length), "a stored Paddle tensor")
    dtype, shape, expected = dtype_of_code(description.dtype), list(description.dims), declared.shape or ()
    size = stored_bytes("it", dtype, shape)
    fits = len(shape) == len(expected) and all(
        have == want for have, want in zip(shape, expected, strict=True) if isinstance(want, int)
    )
    if dtype != declared.dtype or not fits:
        raise ModelError(
            f"the program declares {declared}, but the file holds {dtype}{format_shape(shape)}; "
            "it may belong to another model"
        )
    return stored_tensor("it", files.read_range(path, offset + length, size), dtype, shape), offset + length + size
