"""Recognising arrays of other libraries without importing them, and turning plain data into NumPy arrays."""

import itertools
import sys
import traceback
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, cast

import numpy as np

from opforge.core import first_use
from opforge.core.dtypes import DType, as_dtype
from opforge.core.errors import DTypeError, OpforgeError, ShapeError, TracingError
from opforge.core.operator import Attrs, Operator
from opforge.core.tracer import Tracer
from opforge.core.types import MAX_RANK, Array, Tensor, TensorType


class Kind(Protocol):
    """What a module of `opforge.arrays` provides."""

    # Whether loops and branches should be traced, and handed to the library whole.
    HAS_CONTROL_FLOW: bool

    def dtype_of(self, x: Tensor) -> DType: ...

    def constant(self, data: Array, like: Tensor) -> Tensor:
        """`data` in the library of `like`, on its device."""

    def to_host(self, x: Tensor) -> Array:
        """`x` as a NumPy array; an error where it lives on another device."""

    def call(self, op: Operator, inputs: Sequence[Tensor], attrs: Attrs, like: Tensor) -> Any:
        """Apply an operator. Inputs are of this kind, except that those at `op.host_positions` may be NumPy arrays."""

    def call_into(self, op: Operator, inputs: Sequence[Tensor], attrs: Attrs, out: Tensor) -> Tensor: ...


_ADAPTERS = {"torch": "torch", "jax": "jax", "jaxlib": "jax"}
_OWN_TYPES = (np.ndarray, Tracer, np.generic, list, tuple, int, float, complex)
_NESTING = (list, tuple, deque)
_MASKLESS = {bool, int, float, complex, np.ndarray, *np.sctypeDict.values()}
_kinds: dict[type, Kind] = {}


def kind_of(x: Any) -> Kind | None:
    """The adapter for an array of another library; None for NumPy arrays, tracers and plain data."""
    if isinstance(x, _OWN_TYPES):
        return None
    cls = type(x)
    if cls not in _kinds:
        if _wraps_jax_array(cls):
            # It stays out of `_kinds`, so that a call takes the way on which `as_tensor` unwraps it.
            return cast(Kind, first_use.module("opforge.arrays.jax"))
        libraries = [base.__module__.partition(".")[0] for base in cls.__mro__]
        adapter = next((_ADAPTERS[library] for library in libraries if library in _ADAPTERS), None)
        if adapter is None and not ("cupy" in libraries or hasattr(cls, "__array_namespace__")):
            return None
        _kinds[cls] = cast(Kind, first_use.module(f"opforge.arrays.{adapter or 'array_api'}"))
    return _kinds[cls]


def _wraps_jax_array(cls: type) -> bool:
    """Whether values of this type, such as `nnx.Param`, stand for a JAX array without being one."""
    libraries = (base.__module__.partition(".")[0] for base in cls.__mro__)
    return hasattr(cls, "__jax_array__") and _ADAPTERS.keys().isdisjoint(libraries)


def shared_kind(inputs: Sequence[Any]) -> Kind | None:
    """The adapter of all these arrays, where `kind_of` has met their types before. It is the quick test."""
    kind = _kinds.get(type(inputs[0]))
    for x in inputs:
        if _kinds.get(type(x)) is not kind:
            return None
    return kind


def as_host_array(x: Any) -> Array:
    """Plain data, a NumPy array or a host array of another library, as a base-class NumPy array."""
    if type(x) is np.ndarray:
        return x
    kind = kind_of(x)
    if kind is not None:
        return kind.to_host(x)
    # NumPy drops the masks of an array's parts. There can be none until its module is loaded.
    if isinstance(x, _NESTING) and "numpy.ma" in sys.modules:
        _refuse_masks(x, MAX_RANK)
    try:
        array = np.asanyarray(x)
    except ValueError as error:
        raise ShapeError(f"nested sequences must be rectangular: {error}") from None
    if type(array) is np.ndarray:
        return array
    _refuse_masks([array], 1)
    return np.asarray(array)


def _refuse_masks(parts: Iterable[Any], depth: int) -> None:
    if not depth:
        raise ShapeError(f"sequences are nested more than {MAX_RANK} deep")
    for cls in set(map(type, parts)) - _MASKLESS:
        for part in [part for part in parts if type(part) is cls]:
            if isinstance(part, _NESTING):
                _refuse_masks(part, depth - 1)
            elif hasattr(cls, "__array__") and hasattr(np.asanyarray(part), "mask"):
                raise DTypeError("a masked array would lose its mask; pass `.filled()` or `.data`")


def as_tensor(x: Any) -> Tensor:
    """`x` itself where it is an array of any library or a tracer, else a NumPy array."""
    if type(x) is np.ndarray or isinstance(x, Tracer):
        return x
    if (kind := kind_of(x)) is None:
        return as_host_array(x)
    return x if type(x) in _kinds else cast(Any, kind).unwrap(x)


def explain_misuse(error: object) -> None:
    """Where JAX failed because it was handed one of our traced values, raise an error that says so.

    It offers no hook for a foreign index or argument, and its own message does not show the cause.
    """
    if not isinstance(error, IndexError | TypeError | ValueError) or isinstance(error, OpforgeError):
        return
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    in_jax = itertools.takewhile(lambda frame: frame.f_globals.get("__name__", "").startswith("jax."), frames[::-1])
    holds_tracer = any(isinstance(value, Tracer) for frame in in_jax for value in frame.f_locals.values())
    # A jitted function, as most of `jax.numpy` are, removes its frames, but names the argument's class.
    if holds_tracer or ("opforge.core." in str(error) and "JAX" in str(error)):
        raise TracingError(
            "JAX was given a value that opforge is tracing; use opforge.ops in place of jax.numpy, and "
            "ops.take(array, index, axis=0) in place of array[index]"
        ) from error


def dtype_of(x: Tensor) -> DType:
    """The NumPy dtype of any tensor, or of a stand-in that has `.dtype`."""
    kind = None if type(x) is np.ndarray else kind_of(x)
    return as_dtype(x.dtype) if kind is None else kind.dtype_of(x)


def type_of(x: Tensor) -> TensorType:
    return x.type if isinstance(x, Tracer) else TensorType(dtype_of(x), x.shape)
