"""Sequence lengths as an operand: their type rule, and the operator that carries their check through passes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from opforge import ops
from opforge.core import dtypes
from opforge.core.conditions import require_equal
from opforge.core.dims import Dim, Size, is_foreign
from opforge.core.dispatch import apply, constant, innermost
from opforge.core.errors import DTypeError, LengthError
from opforge.core.kinds import dtype_of, kind_of
from opforge.core.lengths import check_lengths
from opforge.core.operator import Operator, Sample, register
from opforge.core.tracer import Tracer
from opforge.core.types import Array, Tensor, TensorType, require_rank
from opforge.ops.sampling import ints


def as_lengths(op: str, lengths: Any) -> Tensor:
    """A Python sequence of ints as an int64 array. Anything else is left for inference to judge."""
    if not isinstance(lengths, list | tuple | range):
        return lengths
    if not all(isinstance(length, int | np.integer) and not isinstance(length, bool) for length in lengths):
        # `torch.compile` makes the entries of a list symbolic once they have changed.
        if any(is_foreign(length) or isinstance(length, Dim) for length in lengths):
            return ops.from_dims(lengths)
        # `jax.jit` turns a list argument into a list of traced scalars.
        traced = any(isinstance(length, Tracer) for length in lengths)
        return ops.stack(lengths) if traced or all(map(kind_of, lengths)) else lengths
    for row, length in enumerate(lengths):
        if not -(2**63) <= int(length) < 2**63:
            raise LengthError(f"{op}: lengths[{row}] is {length}, but the length of row {row} must fit its axis")
    return np.array(lengths, np.int64)


def infer_rows(lengths: TensorType, rows: Size | None, axis: str) -> Size:
    """Check the type of `lengths` against the `rows` that x has along `axis`, and return the number of rows."""
    dtypes.require_dtype("lengths", lengths.dtype, dtypes.INTEGER)
    (count,) = require_rank("lengths", lengths, 1)
    if rows is None:
        return count
    return require_equal(rows, count, lambda: f"lengths has {count} entries, but x has {rows} along {axis}")


def bounded_lengths(owner: str, lengths: Tensor, steps: Size, like: Tensor) -> Tensor:
    """`lengths` as int64 in the library of `like`: checked against `steps` where they can be seen, else clamped."""
    checked = apply(BOUND_LENGTHS, (lengths,), {"steps": steps, "owner": owner})
    return constant(checked, like) if type(checked) is np.ndarray and innermost(like) is not None else checked


def _infer(lengths: TensorType, *, steps: Size, owner: str) -> TensorType:
    return TensorType(np.int64, (infer_rows(lengths, None, ""),))


def _check_values(lengths: Array, *, steps: int, owner: str) -> None:
    check_lengths(owner, lengths, steps)


def clamp(lengths: Tensor, *, steps: Size, owner: str) -> Tensor:
    """What `bound_lengths` means for a backend or device that cannot raise an error."""
    wide = ops.astype(lengths, "int64")
    # The cast wraps the largest unsigned values. Where a library has no 64-bit types, it gives int32.
    if dtype_of(lengths) == f"uint{8 * dtype_of(wide).itemsize}":
        wide = ops.where(ops.less(wide, 0), steps, wide)
    return ops.minimum(ops.maximum(wide, 0), steps)


def _samples() -> Iterator[Sample]:
    for dtype in ("int64", "int32", "uint8"):
        yield Sample(ints([0, 5, 2], dtype), steps=5, owner="gru")
    yield Sample(ints([1, 6]), steps=5, owner="gru", error=LengthError, match="row 1")
    yield Sample(np.ones(2, np.float32), steps=5, owner="gru", error=DTypeError, match="integer")


# It has no decomposition on purpose: a decomposed graph still raises LengthError. Backends lower it with `clamp`.
BOUND_LENGTHS = register(
    Operator(
        "bound_lengths",
        _infer,
        lambda lengths, steps, owner: np.clip(lengths.astype(np.int64), 0, steps),
        inputs=("lengths",),
        check_values=_check_values,
        samples=_samples,
        lengths=lambda inputs, attrs: (inputs[0], attrs["steps"]),
    )
)
