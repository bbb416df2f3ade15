"""Nodes whose shape is computed at run time, which OpenVINO checks too little and gets wrong at size 0."""

from typing import Any

import numpy as np

from opforge import ops
from opforge.backends.common.lowering import Translation, shape_of
from opforge.backends.common.rules import vector
from opforge.backends.common.sizes import fitted_shape
from opforge.core import dims
from opforge.core.graph import Value
from opforge.core.types import Shape, Tensor

# OpenVINO counts in int32. An estimate in float32 below this proves that a product has not wrapped.
_MOST_ELEMENTS = 2.0**31 - 2.0**12


def broadcast_to(t: Translation, x: Value, *, shape: Shape) -> Tensor:
    if not shape:
        return x
    if not t.may_be_empty(*shape):
        return t.call("Broadcast", x, vector(shape), mode="numpy")
    # OpenVINO 2026.5 moves arithmetic ahead of a broadcast in NumPy's mode, and takes the larger of 0 and 1 for a size.
    x = x if x.shape else ops.reshape(x, (1,))
    axes = range(len(shape) - len(shape_of(x)), len(shape))
    return t.call("Broadcast", x, vector(shape), vector(axes), mode="explicit")


def reshape_dynamic(t: Translation, x: Value, shape: Value, *, allowzero: bool, sizes: Any) -> Tensor:
    """Reshape is given only shapes that fit.

    In OpenVINO 2026.5 it accepts some others, such as (2, 3) to [0, 9], and reads past its input. The rest it refuses
    only once: given the same shape again, it keeps that of the call before.
    """
    rank = len(shape_of(t.node.outputs[0]))
    if not rank:
        return ops.reshape(x, ())
    with t.trusting():
        wanted, fits = fitted_shape(x, shape, allowzero, _MOST_ELEMENTS)
        safe = ops.where(fits, wanted, vector([*[1] * (rank - 1), dims.product(shape_of(x))]))
        if t.reports:
            t.require(fits, "the shape does not fit the elements of x")
        else:
            safe = safe + _zero_or_error(t, fits)
    return t.call("Reshape", x, safe, special_zero=False)


def _zero_or_error(t: Translation, holds: Tensor) -> Tensor:
    """How a file fails a call: by comparing vectors of lengths 2 and 3, which OpenVINO refuses every time."""
    length = ops.reshape(ops.where(holds, np.int64(2), np.int64(3)), (1,))
    zeros, axis = np.zeros(3, np.int64), np.zeros(1, np.int64)
    (part,) = t.emit("Slice", [zeros, axis, length, axis + 1, axis], {}, [(np.int64, (2,))])
    (total,) = t.emit("Maximum", [part, np.array([-1, -2], np.int64)], {}, [(np.int64, (2,))])
    return ops.sum(total)
