"""Symbolic sizes as nodes that compute them at run time."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from opforge import ops
from opforge.backends.common.lowering import Translation, shape_of
from opforge.core import dims
from opforge.core.dtypes import DType
from opforge.core.graph import Value
from opforge.core.types import Shape, Tensor


@dataclass(frozen=True, eq=False)
class _Shifted:
    """`base + offset`. With the constant held back, the dim `max(T - 1, 0) + 1` becomes one node, `max(T, 1)`."""

    t: Translation
    base: Tensor
    offset: int = 0

    @property
    def tensor(self) -> Tensor:
        return self.base + self.offset if self.offset else self.base

    def __add__(self, other: _Shifted | int) -> _Shifted:
        if isinstance(other, int):
            return _Shifted(self.t, self.base, self.offset + other)
        return _Shifted(self.t, self.base + other.base, self.offset + other.offset)

    def __mul__(self, other: _Shifted | int) -> _Shifted:
        if isinstance(other, int):
            return _Shifted(self.t, self.base * other, self.offset * other)
        return _Shifted(self.t, self.tensor * other.tensor)

    __rmul__ = __mul__

    def __floordiv__(self, other: _Shifted | int) -> _Shifted:
        if isinstance(other, int):
            return _Shifted(self.t, self.t.target.divide_size(self.t, self.tensor, other))
        return _Shifted(self.t, self.tensor // other.tensor)

    def __rfloordiv__(self, other: int) -> _Shifted:
        # Exporters write "is it empty" as `1 // (size + 1)`. A divisor is positive, and this form reads back as a size.
        return _at_least(self * -1 + 2, 0) if other == 1 else _Shifted(self.t, other // self.tensor)


def _tensor(size: _Shifted | int) -> Tensor:
    return size if isinstance(size, int) else size.tensor


def _at_least(size: _Shifted, least: int) -> _Shifted:
    return _Shifted(size.t, ops.maximum(size.base, least - size.offset), size.offset)


def _unless_one(a: _Shifted, b: _Shifted) -> _Shifted:
    return _Shifted(a.t, ops.where(a.tensor == 1, b.tensor, a.tensor))


def from_dims(t: Translation, *, sizes: Shape, shape: Shape, dtype: DType) -> Tensor:
    each = (1,) if shape else ()

    def lookup(name: str) -> _Shifted:
        if name in t.sizes:
            return _Shifted(t, ops.reshape(t.sizes[name], each))
        source = t.source_of(name)
        return _Shifted(t, t.measure(source, np.full(each, shape_of(source).index(dims.symbol(name)), np.int64)))

    # PyTorch's decoders take `min(T, 1)` steps at a time, inside a loop that runs only if T is positive.
    sizes = tuple([1 if dims.bounds(size)[1] == 1 and not t.known.may_arrive_empty(size) else size for size in sizes])
    with t.trusting():
        parts = [_tensor(dims.evaluate(size, lookup, _at_least, _unless_one)) for size in sizes]
        parts = [np.full(each, part, np.int64) if isinstance(part, int) else part for part in parts]
        return ops.astype(ops.reshape(ops.concat(parts), shape) if shape else parts[0], dtype)


def size_carrier(t: Translation, size: Value) -> Tensor:
    count = shape_of(t.node.outputs[0])[0]
    size = ops.astype(size, "int64")
    if t.checking:
        t.require(size >= 0, "a size cannot be negative")
    t.sizes[str(count)] = ops.maximum(size, 0)
    return ops.zeros((count, 0), dtype="float32", like=size)


def fitted_shape(x: Value, shape: Value, allowzero: bool, most_elements: float) -> tuple[Tensor, Tensor]:
    """A computed shape for `x` with its 0 and -1 resolved, and whether it is valid. It has one entry or more."""
    source, rank = shape_of(x), int(shape_of(shape)[0])
    count, wanted = ops.from_dims(dims.product(source)), ops.astype(shape, "int64")
    if not allowzero:
        # Past the rank of `x` there is no size to copy, and -2 is never valid.
        wanted = ops.where(wanted == 0, ops.from_dims([*source, *[-2] * rank][:rank]), wanted)
    entries = [ops.gather(wanted, axis) for axis in range(rank)]
    factors = [ops.where(entry == -1, 1, entry) for entry in entries]
    known, open_sizes = math.prod(factors), sum(ops.astype(entry == -1, "int64") for entry in entries)
    rest = count // ops.maximum(known, 1)
    fits = ops.where(open_sizes == 1, (known > 0) & (rest * known == count), (open_sizes == 0) & (known == count))
    has_not_wrapped = math.prod(ops.astype(factor, "float32") for factor in factors) < most_elements
    return ops.where(wanted == -1, rest, wanted), fits & has_not_wrapped & ops.all(wanted >= -1)
