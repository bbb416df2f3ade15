"""What a rule is told of its equation, and the form of the values that it works on.

A value need only broadcast to the shape that JAX gives it, so a broadcast costs nothing until a rule needs it whole.
Half precision is held as float32, and an array of random keys as a `Key`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opforge import ops
from opforge.core.dims import Size
from opforge.core.dtypes import DType, is_half
from opforge.core.graph import Value
from opforge.core.types import Array, Tensor
from opforge.jax.programs import is_key
from opforge.transforms.refusals import Unfusable


class Site(NamedTuple):
    params: Mapping[str, Any]
    # JAX's types.
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    # Whether the step will be differentiated.
    trains: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.outputs[0].shape)

    @property
    def dtype(self) -> DType:
        return held_dtype(self.outputs[0])


class Key(NamedTuple):
    """The two uint32 words of each key."""

    high: Tensor
    low: Tensor


Rule: TypeAlias = Callable[..., Any]


def held_dtype(aval: Any) -> DType:
    if is_key(aval):
        if str(aval.dtype) != "key<fry>":
            raise Unfusable(f"it uses random keys of the type {aval.dtype}", "use JAX's default keys, threefry2x32")
        return np.dtype(np.uint32)
    dtype = aval.dtype
    if isinstance(dtype, np.dtype) and is_half(dtype):
        return np.dtype(np.float32)
    if not isinstance(dtype, np.dtype) or dtype.kind not in "biuf" or dtype.isbuiltin != 1:
        remedy = "keep real and imaginary parts apart" if str(dtype).startswith("complex") else "cast it beforehand"
        raise Unfusable(f"it computes in {dtype}", remedy)
    return dtype


def known(x: Tensor) -> Array | None:
    """The data of a value that is the same in every call."""
    return x.constant if isinstance(x, Value) else np.asarray(x)


def whole(x: Tensor, shape: Sequence[Size]) -> Tensor:
    if isinstance(x, Key):
        return Key(whole(x.high, shape), whole(x.low, shape))
    return x if tuple(x.shape) == tuple(shape) else ops.broadcast_to(x, tuple(shape))


def shaped(x: Tensor, shape: Sequence[Size]) -> Tensor:
    return x if tuple(x.shape) == tuple(shape) else ops.reshape(x, tuple(shape), allowzero=True)


def arranged(x: Tensor, names: Sequence[Any], wanted: Sequence[Any]) -> Tensor:
    """`x`, whose axes have these names, with the `wanted` axes. Those that are dropped or added have size 1."""
    sizes = dict(zip(names, x.shape, strict=True))
    kept = [name for name in names if name in wanted]
    order = [kept.index(name) for name in wanted if name in kept]
    if order != sorted(order):
        x = ops.transpose(shaped(x, [sizes[name] for name in kept]), order)
    return shaped(x, [sizes.get(name, 1) for name in wanted])


def cut(x: Tensor, axis: int, start: int, stop: int, step: int = 1) -> Tensor:
    return x if (start, stop, step) == (0, x.shape[axis], 1) else ops.slice(x, start, stop, step, axis=axis)


def flipped(x: Tensor, axis: int) -> Tensor:
    """`ops.reverse` would compile a kernel for a NumPy array."""
    return np.flip(x, axis) if isinstance(x, np.ndarray) else ops.reverse(x, axis)


def joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    parts = [part for part in parts if part.shape[axis]] or parts[:1]
    return parts[0] if len(parts) == 1 else ops.concat(parts, axis)


def counting(size: int, axis: int, rank: int, dtype: Any) -> Array:
    """0, 1, 2 and so on, along one of `rank` axes."""
    return np.arange(size).astype(dtype).reshape([size if other == axis else 1 for other in range(rank)])


def unsupported(what: str) -> Unfusable:
    return Unfusable(f"it uses {what}", "write that with other operations, or apply it before or after the loop")
