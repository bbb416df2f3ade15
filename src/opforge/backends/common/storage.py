"""What the writers share: weights in half precision, names and metadata."""

import numpy as np

from opforge.backends.common.calls import Lowered, TargetCall
from opforge.core import dims
from opforge.core.dims import Dim, Size
from opforge.core.errors import ModelError
from opforge.core.graph import Graph, Value
from opforge.core.types import Array, TensorType, printable
from opforge.ops.recurrent.fused import SATURATING, SATURATING_FLOAT16

# A smaller tensor saves less than its extra node costs.
_FEWEST_ELEMENTS = 64
# Twice float16's rounding error, as a share of a tensor's largest magnitude.
_MOST_ERROR = 2.0**-10


def with_half_weights(lowered: Lowered, cast: str, dtype_attribute: str) -> Lowered:
    """Float32 weights as float16 constants, each widened by a node of the operator `cast`."""
    calls: list[TargetCall] = []
    widened: dict[Value | None, Value | None] = {}

    def stored(x: Value | None, reader: str) -> Value | None:
        if x not in widened:
            widened[x] = x
            if x is not None and x.constant is not None and (half := _halved(x.constant, reader)) is not None:
                narrow, wide = (
                    Value(x.trace, x.name, TensorType(half.dtype, x.shape), half),
                    Value(x.trace, x.name, x.type),
                )
                calls.append(TargetCall(cast, (narrow,), {dtype_attribute: x.dtype}, (wide,)))
                widened[x] = wide
        return widened[x]

    for call in lowered.calls:
        inputs = tuple([stored(x, call.op_type) for x in call.inputs])
        attributes = {
            key: with_half_weights(setting, cast, dtype_attribute) if isinstance(setting, Lowered) else setting
            for key, setting in call.attributes.items()
        }
        calls.append(call._replace(inputs=inputs, attributes=attributes))
    return lowered._replace(calls=calls)


def _halved(data: Array, reader: str) -> Array | None:
    """None for what float16 would damage, and for vectors, such as variances and scales, which take little room."""
    if data.dtype != np.float32 or data.size < _FEWEST_ELEMENTS or data.size in data.shape:
        return None
    if reader.startswith("LSTM"):
        data = np.where(np.abs(data) == np.float32(SATURATING), np.sign(data) * np.float32(SATURATING_FLOAT16), data)
    with np.errstate(all="ignore"):
        half, finite = data.astype(np.float16), np.isfinite(data)
        error = np.abs(half - data).max(where=finite, initial=0)
    return half if error <= _MOST_ERROR * np.abs(data).max(where=finite, initial=0) else None


def dim_name(size: Size) -> str | None:
    """What a file calls a symbolic size; None where it is made of sizes that have no name."""
    return str(size) if isinstance(size, Dim) and not any(map(dims.is_anonymous, size.symbols)) else None


def require_names(graph: Graph, lowered: Lowered, format: str) -> None:
    """In a file, inputs and outputs share one set of names."""
    inputs = {value.name: value for value in lowered.inputs}
    for value, result in zip((*graph.inputs, *graph.outputs), (*lowered.inputs, *lowered.outputs), strict=True):
        if not value.name or not value.name.isprintable():
            raise ModelError(f"{format} cannot hold the name '{printable(value.name)}'")
        if inputs.get(value.name, result) is not result:
            raise ModelError(f"{format} cannot give the name '{printable(value.name)}' to both an input and an output")


def require_metadata(graph: Graph, format: str, *, forbidden: str = "") -> None:
    """Both formats hold text as UTF-8, which has no lone surrogates."""
    for key, text in graph.metadata.items():
        if (both := key + text) != both.encode(errors="replace").decode() or any(bad in both for bad in forbidden):
            raise ModelError(f"{format} cannot hold a character of the metadata entry '{printable(key)}'")
