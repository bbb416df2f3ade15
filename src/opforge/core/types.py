"""Tensor types, and the shape rules that many operators share."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias, cast

import numpy as np

from opforge.core import dims, first_use
from opforge.core.conditions import require_broadcast
from opforge.core.dims import Dim, Size
from opforge.core.dtypes import DType, as_dtype, name_of, require_dtype
from opforge.core.errors import DTypeError, ShapeError, UndecidableError

# An array of any supported library, or a traced value.
Tensor: TypeAlias = Any
Array: TypeAlias = np.ndarray[Any, Any]
Shape: TypeAlias = tuple[Size, ...]

MAX_RANK = 64  # NumPy's limit


class TensorType:
    """A dtype and a shape, with no data.

    A dim is an int, a name, or None for a size that is unknown and equal to no other. `shape=None` is unknown rank.

    >>> TensorType("float32", ("B", "T", 8))
    float32[B, T, 8]
    """

    __slots__ = ("dtype", "shape")
    dtype: DType
    shape: Shape | None

    def __init__(self, dtype: Any, shape: Iterable[Size | str | None] | None) -> None:
        self.dtype = as_dtype(dtype)
        if shape is not None and (isinstance(shape, str) or not isinstance(shape, Iterable)):
            raise DTypeError(f"TensorType: shape must be a sequence of dims or None, got {shape!r}")
        self.shape = None if shape is None else tuple([_as_type_dim(size) for size in shape])
        if self.shape is not None and len(self.shape) > MAX_RANK:
            raise ShapeError(f"rank {len(self.shape)} is above the limit of {MAX_RANK}")

    @property
    def ndim(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorType) and self.dtype == other.dtype and self.shape == other.shape

    def __hash__(self) -> int:
        return hash((self.dtype, self.shape))

    def __repr__(self) -> str:
        return name_of(self.dtype) + format_shape(self.shape)


def _as_type_dim(size: Any) -> Size:
    if type(size) is not int:
        if size is None:
            return dims.fresh_symbol()
        if isinstance(size, str):
            return dims.fresh_symbol() if size in ("", "?") else dims.symbol(size)
        if isinstance(size, Dim):
            return size
        size = as_size("TensorType", "a dim", size)
    if size < 0:
        raise ShapeError(f"a size cannot be negative, got {size}; use None or a name for an unknown size")
    return cast(Size, size)


def format_shape(shape: Sequence[Any] | None) -> str:
    return "[...]" if shape is None else f"[{', '.join(printable(str(size)) for size in shape)}]"


def printable(text: str) -> str:
    """`text` with control characters escaped, for names that come from files."""
    return text if text.isprintable() else repr(text)[1:-1]


def as_int(op: str, argument: str, value: Any) -> int:
    """An integer attribute as a plain int. Bools and floats are refused: they hash like ints but are mistakes."""
    if type(value) is int:
        return value
    if not isinstance(value, bool | np.bool_ | Dim):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise DTypeError(f"{op}: {argument} must be an integer, got {value!r}")


def as_ints(op: str, argument: str, value: Any) -> tuple[int, ...]:
    """One integer or several, as a tuple."""
    if isinstance(value, tuple | list | range) or (isinstance(value, np.ndarray) and value.ndim == 1):
        return tuple([as_int(op, argument, item) for item in value])
    return (as_int(op, argument, value),)


def as_float(op: str, argument: str, value: Any) -> float:
    """A real attribute as a plain float. A tensor is refused, because it would lose its gradient."""
    number = value.item() if isinstance(value, np.ndarray | np.generic) and value.ndim == 0 else value
    if not hasattr(number, "__float__") or hasattr(number, "shape"):
        raise DTypeError(f"{op}: {argument} must be a real number, got {value!r}")
    return float(number)


def as_size(op: str, argument: str, value: Any) -> Size:
    if isinstance(value, Dim) or dims.is_foreign(value):
        size: Size = value
        return size
    size = as_int(op, argument, value)
    # Under `torch.jit.trace` a size is a tensor, and must not become a constant.
    if type(value).__module__ == "torch":
        size = first_use.module("opforge.arrays.torch").as_size(value)
    return size


def as_sizes(op: str, argument: str, value: Any) -> Shape:
    if isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim == 1):
        return tuple([as_size(op, argument, item) for item in value])
    return (as_size(op, argument, value),)


def check_axis(argument: str, axis: int, rank: int) -> int:
    """`axis` counted from the front."""
    if not -rank <= axis < rank:
        allowed = f"in [{-rank}, {rank - 1}]" if rank else "an existing axis"
        raise ShapeError(f"{argument}={axis} is out of range: it must be {allowed} for rank {rank}")
    return axis % rank


def check_axes(argument: str, axes: Sequence[int], rank: int | None) -> tuple[int, ...]:
    """Distinct axes, counted from the front where the rank is known."""
    result = tuple(axes if rank is None else [check_axis(argument, axis, rank) for axis in axes])
    if len(set(result)) != len(result):
        raise ShapeError(f"{argument}={tuple(axes)} names an axis twice")
    return result


def require_rank(argument: str, tensor: TensorType, rank: int) -> Shape:
    """The shape of a tensor that must have this rank; unknown sizes where its rank is not known yet."""
    if tensor.shape is None:
        return tuple(dims.fresh_symbol() for _ in range(rank))
    if len(tensor.shape) != rank:
        raise ShapeError(f"{argument} must have rank {rank}, got rank {len(tensor.shape)}")
    return tensor.shape


def same_type_along(x: TensorType, axis: int, allowed: tuple[str, ...]) -> TensorType:
    """Inference for an operator that works along one axis, takes these dtypes and keeps the type of `x`."""
    require_dtype("x", x.dtype, allowed)
    if x.shape is not None:
        check_axis("axis", axis, len(x.shape))
    return x


def broadcast_shapes(*shapes: Shape | None) -> Shape | None:
    def mismatch() -> str:
        return f"shapes {' and '.join(map(format_shape, shapes))} do not broadcast"

    result: Shape = ()
    for shape in shapes:
        if shape is not None and not same_shape(shape, result):
            rank = max(len(result), len(shape))
            pairs = zip(pad_rank(result, rank), pad_rank(shape, rank), strict=True)
            result = tuple([require_broadcast(a, b, mismatch) for a, b in pairs])
    return None if None in shapes else result


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    """Ranks come first: `==` on tuples would compare unrelated sizes, and PyTorch would guard on the answer."""
    return len(a) == len(b) and tuple(a) == tuple(b)


def pad_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + tuple(shape)


def replace_axis(shape: Shape, axis: int, *sizes: Size) -> Shape:
    """`shape` with one axis replaced by any number of sizes."""
    axis %= len(shape)
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def known_size(op: str, what: str, size: Size) -> int:
    """A size as an int, for a rule that cannot work with a symbolic one."""
    if dims.is_symbolic(size):
        raise UndecidableError(f"{op}: {what} must have a known size, got the symbolic size {size}")
    return int(size)


def known_shape(op: str, tensor: Tensor) -> Shape:
    """The shape of a tensor, for a rule that cannot work with unknown rank."""
    if tensor.shape is None:
        raise ShapeError(f"{op}: this needs an input of known rank; give the traced input a shape")
    return tuple(tensor.shape)


def contiguous_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= size
    return tuple(reversed(strides))
