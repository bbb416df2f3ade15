"""Checking what a caller passes for one input of a graph."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opforge.core.errors import DTypeError, OpforgeError, ShapeError
from opforge.core.graph import Value
from opforge.core.kinds import as_host_array
from opforge.core.types import Array, format_shape


def require_input_rank(
    value: Value, shape: tuple[int, ...], name: Callable[[Value], str] = "input {.name!r}".format
) -> None:
    if value.shape is not None and len(shape) != len(value.shape):
        raise ShapeError(f"{name(value)} must be {value.type}, got shape {format_shape(shape)}")


def as_input(value: Value, x: Any) -> Array:
    try:
        array = as_host_array(x)
    except OpforgeError as error:
        raise type(error)(f"input {value.name!r}: {error}") from None
    if (array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")) == value.dtype:
        return array.astype(value.dtype, copy=False)
    # Python numbers have no dtype of their own, so they take the input's where that keeps their meaning.
    if isinstance(x, list | tuple | int | float) and array.dtype.kind in "biufc":
        with np.errstate(all="ignore"):
            converted = (array if value.dtype.kind == "c" else array.real).astype(value.dtype)
        if np.array_equal(converted, array) or (value.dtype.kind not in "biu" and array.dtype.kind != "c"):
            return converted
    raise DTypeError(f"input {value.name!r} must be {value.type}, got dtype {array.dtype}")
