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
from opforge.core.operator import Attrs, Operator, Trait
from opforge.core.recipes import Recipe, Step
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
_LEAST_RECIPE_BYTES = 1024
_MAX_RECIPE_DEPTH = 64
# Every runtime computes exactly with integers up to here.
_EXACT_INTEGERS = 2**24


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


def recipes_for(op: Operator, inputs: Sequence[Value], attrs: Attrs, results: Sequence[Array]) -> list[Recipe | None]:
    """A recipe for each result of a folded call, or None where it would save nothing or be unsafe to repeat."""
    size = sum(result.nbytes for result in results)
    if size < _LEAST_RECIPE_BYTES:
        return [None] * len(results)
    # Another runtime may round a float otherwise, so such a call must be given the very same ones.
    jumps = bool(op.traits & (Trait.JUMPS | Trait.RANKS)) or any(result.dtype.kind in "biu" for result in results)
    operands: list[Any] = [
        x.constant if x.recipe is None or (jumps and x.dtype.kind not in "biu") else x.recipe for x in inputs
    ]
    arrays = [x for x in operands if not isinstance(x, Recipe)]
    depth = 1 + max([x.step.depth for x in operands if isinstance(x, Recipe)], default=0)
    is_large = 2 * sum(x.nbytes for x in arrays) > size
    if is_large or depth > _MAX_RECIPE_DEPTH or not all(map(_is_exact, [*arrays, *results])):
        return [None] * len(results)
    step = Step(op, tuple(operands), dict(attrs), depth)
    return [Recipe(step, position) for position in range(len(results))]


def _is_exact(x: Array) -> bool:
    if x.dtype.kind not in "iu" or x.itemsize < 4:
        return True
    return max(-int(x.min(initial=0)), int(x.max(initial=0))) <= _EXACT_INTEGERS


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
