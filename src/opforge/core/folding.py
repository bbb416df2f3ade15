"""What can be computed while tracing: nodes of constants, and arithmetic on shapes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opforge.core import dims, plans
from opforge.core.dims import Dim
from opforge.core.errors import ShapeError, UndecidableError
from opforge.core.graph import Value
from opforge.core.lengths import check_lengths
from opforge.core.operator import Attrs, Operator
from opforge.core.types import Array, TensorType

# The largest tensor whose entries are followed symbolically: pads for the highest rank.
MAX_ENTRIES = 128
# A result may outgrow its inputs by this many elements and still be folded.
MAX_GROWTH = 1 << 20
# Elements folded in one trace: a base, more for each element of the constants that it is given, and a cap. Past that,
# nodes are left for run time, so that a small file cannot fill the memory.
BASE_TOTAL = 1 << 24
TOTAL_PER_ELEMENT = 8
MAX_TOTAL = 1 << 28
# Extra traces of loop bodies in one trace. Each level of nested loops multiplies them.
MAX_RETRACES = 1000


class Budget:
    def __init__(self) -> None:
        self.given = self.spent = self._retraces = 0

    def spend_all(self) -> None:
        self.spent = MAX_TOTAL

    def retrace(self) -> None:
        self._retraces += 1
        if self._retraces > MAX_RETRACES:
            raise ShapeError(
                f"loop: the sizes of the carries have not settled within the limit of {MAX_RETRACES} passes"
            )

    @property
    def left(self) -> int:
        """Small results are always folded, because readers need their values."""
        return max(min(BASE_TOTAL + TOTAL_PER_ELEMENT * self.given, MAX_TOTAL) - self.spent, MAX_ENTRIES)


def entries_of(x: Any) -> Array | None:
    """The contents of a small integer or bool tensor as an object array of ints and dims, where they are known."""
    if isinstance(x, Value) and x.entries is not None:
        return x.entries
    data = x.constant if isinstance(x, Value) else x
    if isinstance(data, np.ndarray) and data.dtype.kind in "iub" and data.size <= MAX_ENTRIES:
        return data.astype(object)
    return None


def fold_constants(
    op: Operator, inputs: Sequence[Value], attrs: Attrs, types: Sequence[TensorType], budget: Budget
) -> tuple[Array, ...] | None:
    arrays = [value.constant for value in inputs if value.constant is not None]
    if op.costly or len(arrays) < len(inputs) or dims.is_symbolic(tuple(attrs.values())):
        return None
    counts = [_count(type) for type in types]
    if sum(counts) > min(budget.left, sum(array.size for array in arrays) + MAX_GROWTH):
        return None
    budget.spent += int(sum(counts))
    with np.errstate(all="ignore"):
        return op.unpack(plans.run_reference(op, arrays, attrs))


def fold_entries(op: Operator, inputs: Sequence[Value], attrs: Attrs, types: Sequence[TensorType]) -> Array | None:
    if op.fold is None or types[0].dtype.kind not in "iub" or _count(types[0]) > MAX_ENTRIES:
        return None
    if dims.holds_jax_size(tuple(attrs.values())):
        return None
    operands = [entries_of(value) for value in inputs]
    if any(operand is None for operand in operands) or (inputs and dims.symbols_of(tuple(attrs.values()))):
        return None
    try:
        result = op.fold(*operands, **attrs)
    except UndecidableError:
        return None
    if isinstance(result, Dim):
        result = np.array([result], dtype=object).reshape(())
    return np.asarray(result, dtype=object)


def check_constant_lengths(op: Operator, inputs: Sequence[Value], attrs: Attrs) -> None:
    """Report bad lengths while tracing, where both they and their axis are known."""
    found = op.lengths(inputs, attrs) if op.lengths is not None else None
    if found is not None and found[0].constant is not None and isinstance(found[1], int):
        check_lengths(op.label, found[0].constant, found[1])


def _count(type: TensorType) -> float:
    """The number of elements, counting empty axes as 1 so that no axis is huge; infinite where it is unknown."""
    if type.shape is None or dims.is_symbolic(type.shape):
        return math.inf
    return math.prod(max(int(size), 1) for size in type.shape)
