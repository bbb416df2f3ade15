"""What the rules of several families are written with."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opforge import ops
from opforge.core.dims import Size
from opforge.core.subgraphs import Subgraph
from opforge.core.tracing import Trace, trace
from opforge.core.types import Tensor
from opforge.ops.annotating import checked, with_gradient
from opforge.ops.reshape import with_shape

Rule = Callable[..., Any]


def required(x: Tensor, holds: Tensor, problem: str) -> Tensor:
    """`checked` for any dtype."""
    if x.dtype.kind == "f":
        return checked(x, holds, problem)
    return ops.where(checked(np.zeros((), np.float32), holds, problem) == 0, x, np.array(-1).astype(x.dtype))


def with_gradient_of(source: Tensor, value: Tensor) -> Tensor:
    """`value`, whose gradient goes to `source` unchanged."""
    return with_gradient([value], [source], [], Subgraph(trace(lambda cotangent: cotangent, value.type)))[0]


def positions(shape: Sequence[Size], axis: int) -> Tensor:
    """Those along an axis, in a form that broadcasts to `shape`."""
    counted = Trace.active().lift(ops.arange(shape[axis], dtype="int64"))
    return with_shape(counted, (shape[axis], *[1] * (len(shape) - 1 - axis % len(shape))))
