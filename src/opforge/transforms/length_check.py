"""`bound_lengths` for a saved file, which has no node that only raises an error.

ONNX Runtime and OpenVINO both refuse a ReverseSequence that is longer than its data, in words that name the sequence
lengths. So a file reverses one zero, by a length that is too long just if one of its own is bad. All shapes stay fixed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opforge import ops
from opforge.core.dims import Size
from opforge.core.graph import Value
from opforge.core.kinds import dtype_of
from opforge.core.lengths import source_of_lengths
from opforge.core.types import Tensor


def is_bounded(lengths: Value, steps: Size) -> bool:
    """Whether these lengths have already been checked against `steps`."""
    node = source_of_lengths(lengths).producer
    return node is not None and node.op == "bound_lengths" and node.attrs["steps"] == steps


def clamped(lengths: Tensor, steps: Size, zero: Any = 0) -> Tensor:
    """For a call that fails on a bad length: it keeps what runs until then inside its tensors."""
    return ops.minimum(ops.maximum(ops.astype(lengths, "int64"), zero), steps)


def checked_in_file(
    emit: Callable[..., Sequence[Tensor]], lengths: Tensor, steps: Size, given: Tensor | None, *, time_axis: str
) -> Tensor:
    """`given` is the model's input that the lengths stand for, if any. `time_axis` is the target's word for it."""
    wide = ops.astype(lengths, "int64")
    if given is not None and dtype_of(given).itemsize == 8:
        # OpenVINO cuts an input to 32 bits for every node but a cast.
        rough = ops.reshape(ops.astype(given, "float32"), tuple(wide.shape), allowzero=True)
        fits = ops.logical_and(ops.greater_equal(rough, 0), ops.less(rough, 2.0**31))
    else:
        fits = ops.greater_equal(wide, 0)
    fits = ops.logical_and(fits, ops.less_equal(wide, steps))
    excess = ops.sum(ops.where(fits, 0, ops.full((), 2, dtype="int64", like=wide)), keepdims=True)
    inputs = [ops.zeros((1, 1), dtype="int64", like=wide), excess]
    (zero,) = emit("ReverseSequence", inputs, {"batch_axis": 0, time_axis: 1}, [(np.dtype(np.int64), (1, 1))])
    # A runtime drops a node whose result is not used.
    return clamped(wide, steps, ops.reshape(zero, (1,)))
