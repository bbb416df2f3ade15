"""What the backends share in turning a built-in recurrent layer into their own fused node."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from opforge import ops
from opforge.core.dims import Dim
from opforge.core.dtypes import DType
from opforge.core.errors import ShapeError
from opforge.core.kinds import dtype_of
from opforge.core.types import Tensor
from opforge.ops.recurrent.signature import Operands

# `emit(op_type, inputs, attributes, outputs)` makes one node of the target format and returns a sequence of its
# results. An input may be None, for an optional one left out. `outputs` holds a (dtype, shape) per result.
Emit: TypeAlias = Callable[
    [str, Sequence[Tensor | None], dict[str, Any], list[tuple[DType, tuple[Any, ...]]]], Sequence[Tensor]
]


def hidden_size(operands: Operands) -> int:
    if isinstance(operands.w_hh.shape[2], Dim):
        raise ShapeError(f"the hidden size must be known, got {operands.w_hh.shape[2]}")
    return int(operands.w_hh.shape[2])


def reorder_gates(weights: Tensor, order: Sequence[int]) -> Tensor:
    """Weights or biases with their blocks along axis 1 in another order."""
    hidden = weights.shape[1] // len(order)
    return ops.concat([ops.slice(weights, gate * hidden, (gate + 1) * hidden, axis=1) for gate in order], 1)


def biases(operands: Operands) -> list[Tensor]:
    """`b_ih` and `b_hh`, with zeros for an absent one."""
    w_hh = operands.w_hh
    return [
        ops.zeros(tuple(w_hh.shape[:2]), dtype=dtype_of(w_hh), like=w_hh) if bias is None else bias
        for bias in (operands.b_ih, operands.b_hh)
    ]
