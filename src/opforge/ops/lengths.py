"""Sequence lengths as an operand: their type rule, and the operator that carries their check through passes.

A length outside its axis is an error wherever one can be raised without a stall. An array library that cannot raise one
says so by `hides_values`. There the row runs to the end of the axis, and its results are then replaced.
"""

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
from opforge.ops.operands import scalar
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
    """`lengths` as int64 in the library of `like`, and within [0, steps]. Results also need `unchecked_bad_rows`."""
    checked = apply(BOUND_LENGTHS, (lengths,), {"steps": steps, "owner": owner})
    return constant(checked, like) if type(checked) is np.ndarray and innermost(like) is not None else checked


def _infer(lengths: TensorType, *, steps: Size, owner: str) -> TensorType:
    return TensorType(np.int64, (infer_rows(lengths, None, ""),))


def _check_values(lengths: Array, *, steps: int, owner: str) -> None:
    check_lengths(owner, lengths, steps)


def _is_outside(lengths: Tensor, steps: Size) -> Tensor:
    # The cast makes the largest unsigned values negative. Where a library has no 64-bit types, it gives int32.
    wide = ops.astype(lengths, "int64")
    return ops.logical_or(ops.less(wide, 0), ops.greater(wide, steps))


def bad_as_full(lengths: Tensor, *, steps: Size, owner: str) -> Tensor:
    """`bound_lengths` without an error. A bad row takes every step, so that NaN reaches all of its gradient."""
    return ops.where(_is_outside(lengths, steps), steps, ops.astype(lengths, "int64"))


def unchecked_bad_rows(lengths: Tensor, steps: Size) -> Tensor | None:
    """Whether each length is outside its axis. None where `bounded_lengths` raises an error for such a one."""
    hides_values = getattr(kind_of(innermost(lengths)), "hides_values", None)
    return _is_outside(lengths, steps) if hides_values and hides_values(innermost(lengths)) else None


def implausible(dtype: dtypes.DType) -> Any:
    """What the results of a bad row hold. It is what JAX reads outside an array."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if dtype.kind == "i" else np.iinfo(dtype).max
    return True if dtype.kind == "b" else np.nan


def spoiled(result: Tensor, bad: Tensor | None, axis: int) -> Tensor:
    """`result`, with the `unchecked_bad_rows` along `axis` made implausible."""
    if bad is None:
        return result
    rank, dtype = len(result.shape), dtype_of(result)
    bad = ops.expand_dims(bad, [other for other in range(rank) if other != axis % rank])
    return ops.where(bad, scalar("lengths", implausible(dtype), dtype, result), result)


def spoiled_with_gradient(result: Tensor, bad: Tensor | None, axis: int) -> Tensor:
    """`spoiled` as a product, which carries NaN into the gradients too. A selection would give them zeros."""
    if bad is None or not dtypes.is_inexact(dtype_of(result)):
        return spoiled(result, bad, axis)
    ones = ops.ones((1,) * len(result.shape), dtype=dtype_of(result), like=result)
    return ops.multiply(result, spoiled(ones, bad, axis))


def _samples() -> Iterator[Sample]:
    for dtype in ("int64", "int32", "uint8"):
        yield Sample(ints([0, 5, 2], dtype), steps=5, owner="gru")
    yield Sample(ints([1, 6]), steps=5, owner="gru", error=LengthError, match="row 1")
    yield Sample(np.ones(2, np.float32), steps=5, owner="gru", error=DTypeError, match="integer")


# It has no decomposition on purpose: a decomposed graph still raises LengthError. Each target has its own check.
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
