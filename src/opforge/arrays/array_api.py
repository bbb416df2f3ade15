"""Arrays of any array-API library, CuPy among them: primitives by the library's own functions, the rest decomposed."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from array_api_compat import array_namespace, device, is_cupy_namespace, is_writeable_array

from opforge.arrays.places import NARROWED, Place, check_call, find_lengths, gather_on_device, host_only, not_on_host
from opforge.arrays.primitives import PRIMITIVES
from opforge.core import dtypes
from opforge.core.dispatch import apply
from opforge.core.dtypes import DType
from opforge.core.errors import ArgumentError, DTypeError
from opforge.core.operator import Attrs, Operator
from opforge.core.plans import PlanCache, check_out
from opforge.core.types import Array, Tensor, TensorType
from opforge.ops.lengths import BOUND_LENGTHS
from opforge.ops.recurrent.layer import LayerOperator

HAS_CONTROL_FLOW = False
_DLPACK_CPU = 1

_places = PlanCache(64)


def dtype_of(x: Tensor) -> DType:
    if isinstance(x.dtype, np.dtype):
        return dtypes.as_dtype(x.dtype)
    xp = array_namespace(x)
    names = (name for name in dtypes.ALL if hasattr(xp, name) and getattr(xp, name) == x.dtype)
    return dtypes.as_dtype(next(names, str(x.dtype)))


def constant(data: Array, like: Tensor) -> Tensor:
    return _place_of(like).constant(data)


def to_host(x: Tensor) -> Array:
    data = _peek(x)
    if data is None:
        raise not_on_host("an array", device(x))
    return data


def hides_values(x: Tensor) -> bool:
    return _peek(x) is None


def call(op: Operator, inputs: Sequence[Tensor], attrs: Attrs, like: Tensor) -> Any:
    place = _place_of(like)
    inputs = [_of_library(op, inputs, attrs, position, place) for position in range(len(inputs))]
    check_call(op, inputs, attrs, _peek)
    given, inputs = inputs, gather_on_device(op, inputs, attrs, place, device, _peek)
    if op is not BOUND_LENGTHS and op.built_in and (use := find_lengths(op, given, attrs)) is not None:
        # Our decompositions move host lengths themselves, and then spare the results a pass for bad rows.
        seen = given[use[0]] if type(given[use[0]]) is np.ndarray else _peek(given[use[0]])
        inputs[use[0]] = inputs[use[0]] if seen is None else seen
    # CuPy computes on its current device, wherever the arrays are. A library built on NumPy would warn of overflow.
    with place.device if is_cupy_namespace(place.xp) else contextlib.nullcontext(), np.errstate(all="ignore"):
        if isinstance(op, LayerOperator):
            return op.by_steps(*inputs, **attrs)
        primitive = PRIMITIVES.get(op.key)
        if primitive is not None:
            return primitive(place, *inputs, **attrs)
        result = NotImplemented if op.decompose is None else op.decompose(*inputs, **attrs)
    if result is not NotImplemented:
        return result
    arrays = [_peek(x) for x in inputs]
    if any(data is None for data in arrays):
        raise host_only(op, place.device)
    return op.pack([place.constant(y) for y in op.unpack(apply(op, arrays, attrs))])


def call_into(op: Operator, inputs: Sequence[Tensor], attrs: Attrs, out: Tensor) -> Tensor:
    result = call(op, inputs, attrs, inputs[0])
    if array_namespace(out) is not array_namespace(result):
        raise DTypeError(f"{op.label}: out must be an array of the same library as the inputs, got {_library(out)}")
    check_out(op, TensorType(dtype_of(result), result.shape), TensorType(dtype_of(out), out.shape))
    if device(out) != device(result):
        raise ArgumentError(f"{op.label}: out must be on {device(result)}, as the inputs are, got {device(out)}")
    if not is_writeable_array(out):
        raise ArgumentError(f"{op.label}: out must be writable, got a read-only array")
    out[...] = result
    return out


def _place_of(x: Tensor) -> Place:
    xp, where = array_namespace(x), device(x)
    # The standard does not promise that devices can be hashed.
    key = (xp, repr(where))
    if key not in _places:
        present = xp.__array_namespace_info__().dtypes(device=where)
        _places.keep(key, {wide: narrow for wide, narrow in NARROWED.items() if wide not in present})
    return Place(xp, where, _places[key])


def _peek(x: Tensor) -> Array | None:
    if hasattr(x, "__dlpack_device__") and x.__dlpack_device__()[0] != _DLPACK_CPU:
        return None
    try:
        data = np.asarray(x)
        return np.from_dlpack(x) if data.dtype == object else data
    except (RuntimeError, TypeError, BufferError):
        # How libraries refuse an implicit transfer.
        return None


def _of_library(op: Operator, inputs: Sequence[Tensor], attrs: Attrs, position: int, place: Place) -> Tensor:
    """Dispatch tells adapters apart, but all the libraries here share one."""
    x = inputs[position]
    if type(x) is np.ndarray or array_namespace(x) is place.xp:
        return x
    if position in op.host_positions(attrs, len(inputs)):
        return to_host(x)
    raise DTypeError(
        f"{op.label}: inputs must come from one array library, but {op.input_names(attrs, len(inputs))[position]} "
        f"is from {_library(x)} and others are from {place.xp.__name__}"
    )


def _library(x: Tensor) -> str:
    return str(array_namespace(x).__name__)
