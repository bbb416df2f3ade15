"""What a model file may declare. Each limit is far above any real model, and is checked before memory is spent."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opforge.core.dtypes import DType
from opforge.core.errors import ModelError
from opforge.core.types import MAX_RANK, Array, format_shape

# Graphs within graphs, and lists within lists.
MAX_NESTING = 32
# Nodes in a file, those of nested graphs included.
MAX_NODES = 1_000_000
# Results of one node, as of a split.
MAX_RESULTS = 1 << 16
# Elements of a declared tensor.
MAX_ELEMENTS = 1 << 40
# Bytes of a program, without weights that are stored beside it. This is protobuf's own limit.
MAX_PROGRAM_BYTES = (1 << 31) - 1
# How many times over a data file may be read, by tensors that overlap in it.
MAX_REREADS = 4


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise ModelError(f"nesting is deeper than the limit of {MAX_NESTING}")


def check_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise ModelError(f"{count} nodes are more than the limit of {MAX_NODES}")


def check_result_count(count: int) -> None:
    if count > MAX_RESULTS:
        raise ModelError(f"{count} results of one node are more than the limit of {MAX_RESULTS}")


def check_shape(what: str, shape: Sequence[Any]) -> None:
    """Check the rank and size of a declared shape. Entries that are negative or not ints are unknown sizes."""
    if len(shape) > MAX_RANK:
        raise ModelError(f"{what} has rank {len(shape)}, above the limit of {MAX_RANK}")
    if math.prod(size for size in shape if isinstance(size, int) and size > 0) > MAX_ELEMENTS:
        raise ModelError(f"{what} has shape {format_shape(shape)}, above the limit of {MAX_ELEMENTS} elements")


def stored_bytes(what: str, dtype: DType, shape: Sequence[int]) -> int:
    """The bytes that a stored tensor of this declared type takes."""
    check_shape(what, shape)
    if any(size < 0 for size in shape):
        raise ModelError(f"{what} is stored data, so its shape {format_shape(shape)} cannot have a negative size")
    return math.prod(shape) * dtype.itemsize


def stored_tensor(what: str, data: bytes | memoryview, dtype: DType, shape: Sequence[int]) -> Array:
    """Little-endian `data` as an aligned array, once it is known to be exactly what the file declares."""
    expected = stored_bytes(what, dtype, shape)
    if len(data) != expected:
        raise ModelError(f"{what} is {dtype}{format_shape(shape)}, which takes {expected} bytes, but has {len(data)}")
    if dtype.kind == "b":
        # A bool that is neither 0 nor 1 would mean different things to different backends.
        return np.frombuffer(data, np.uint8).reshape(shape).astype(bool)
    array = np.frombuffer(data, dtype.newbyteorder("<") if dtype.kind in "iufc" else dtype).reshape(shape)
    return np.require(array, dtype, "A")
