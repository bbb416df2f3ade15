"""The supported element types. A dtype is always a NumPy dtype in native byte order."""

from typing import Any, TypeAlias

import numpy as np

from opforge.core.errors import DTypeError

DType: TypeAlias = np.dtype[Any]

BOOL = ("bool",)
SIGNED = ("int8", "int16", "int32", "int64")
INTEGER = (*SIGNED, "uint8", "uint16", "uint32", "uint64")
HALF = ("float16", "bfloat16")
FLOAT = (*HALF, "float32", "float64")
COMPLEX = ("complex64", "complex128")
INEXACT = FLOAT + COMPLEX
REAL = INTEGER + FLOAT
NUMERIC = INTEGER + INEXACT
ALL = BOOL + NUMERIC

_DESCRIPTIONS: dict[tuple[str, ...], str] = {
    BOOL: "bool",
    INTEGER: "an integer type",
    FLOAT: "a real floating-point type",
    INEXACT: "a floating-point or complex type",
    REAL: "an integer or real floating-point type",
    NUMERIC: "a numeric type",
}

# `np.dtype.name` is computed in Python on every read, which is too slow for the eager path.
_names: dict[DType, str] = {np.dtype(name): name for name in ALL if name != "bfloat16"}
_dtypes: dict[str, DType] = {name: dtype for dtype, name in _names.items()}


def as_dtype(spec: Any) -> DType:
    """The supported dtype that `spec` names, in native byte order."""
    if isinstance(spec, np.dtype) and spec in _names:
        return _dtypes[_names[spec]]
    if isinstance(spec, str) and spec == "bfloat16":
        import ml_dtypes

        spec = ml_dtypes.bfloat16
    try:
        dtype: DType | None = None if spec is None else np.dtype(spec)
    except (TypeError, ValueError):
        dtype = None
    if dtype is None or dtype.name not in ALL:
        raise DTypeError(f"dtype {spec if dtype is None else str(dtype)!r} is not supported; use {', '.join(ALL)}")
    dtype = dtype if dtype.isnative else dtype.newbyteorder("=")
    _names[dtype] = dtype.name
    return _dtypes.setdefault(dtype.name, dtype)


def name_of(dtype: DType) -> str:
    return _names.get(dtype) or dtype.name


def is_inexact(dtype: DType) -> bool:
    return name_of(dtype) in INEXACT


def is_integer(dtype: DType) -> bool:
    return name_of(dtype) in INTEGER


def is_half(dtype: DType) -> bool:
    return name_of(dtype) in HALF


def require_dtype(argument: str, dtype: DType, allowed: tuple[str, ...]) -> None:
    if name_of(dtype) not in allowed:
        wanted = _DESCRIPTIONS.get(allowed) or "one of " + ", ".join(allowed)
        raise DTypeError(f"{argument} must be {wanted}, got {dtype}")


def require_same_dtype(**dtypes: DType) -> DType:
    (first, dtype), *others = dtypes.items()
    for argument, other in others:
        if other != dtype:
            raise DTypeError(f"{first} and {argument} must have the same dtype, got {dtype} and {other}")
    return dtype
