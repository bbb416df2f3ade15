"""Finding a loop's counters, and its number of steps where sizes decide it.

Exporters write `for i in range(T)` as a counter and a comparison. Here such scalars are read as polynomials in the
sizes and in `STEP`, the number of steps done.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from opforge.core import dims
from opforge.core.conditions import require_at_least
from opforge.core.dims import Dim, Size
from opforge.core.dispatch import innermost
from opforge.core.folding import entries_of
from opforge.core.graph import Graph, Value
from opforge.core.types import Tensor

STEP = dims.symbol("?step")
# Floating-point counters are exact up to here.
EXACT_STEPS = 2**24
# Exporters write this, or more, for "no limit".
_UNLIMITED = 2**31 - 1
_MAX_DEPTH = 32
_NEUTRAL = ("identity", "astype", "reshape", "squeeze", "expand_dims")
_ARITHMETIC: dict[str, Callable[..., Size]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
}
# The sign of `b - a` where the comparison holds, and 1 if it allows equality.
_COMPARISONS = {"less": (1, 0), "less_equal": (1, 1), "greater": (-1, 0), "greater_equal": (-1, 1)}


class Scalars:
    """Reads tensors of one element as sizes. `meanings` gives a size or an outer tensor for the inputs of a body."""

    def __init__(self, meanings: Mapping[Value, Size | Tensor]) -> None:
        self._meanings = meanings
        self._found: dict[int, Size | None] = {}
        self.has_floats = False

    def number(self, x: Tensor, depth: int = _MAX_DEPTH) -> Size | None:
        if x is None or isinstance(x, int | Dim):
            return x
        if id(x) not in self._found:
            is_number = _has_one_element(x) and (x := innermost(x)).dtype.kind in "if" and x.dtype.itemsize >= 4
            self._found[id(x)] = self._number(x, depth - 1) if is_number and depth else None
        return self._found[id(x)]

    def margins(self, x: Tensor, depth: int = _MAX_DEPTH) -> set[Size] | None:
        """Sizes that are all positive exactly when the bool `x` is true."""
        if (known := entries_of(x)) is not None and not isinstance(known.item(), Dim):
            return set() if known.item() else {0}
        if not isinstance(x, Value) or not depth or x.dtype != bool:
            return None
        if (node := x.producer) is None:
            meaning = self._meanings.get(x)
            return self.margins(meaning, depth - 1) if isinstance(meaning, Value) else None
        if node.op in _COMPARISONS:
            (a, b), (sign, slack) = map(self.number, node.inputs), _COMPARISONS[node.op]
            return None if a is None or b is None else {sign * (b - a) + slack}
        if node.op not in (*_NEUTRAL, "logical_and", "logical_not"):
            return None
        # Halving bounds the work on a tree whose branches meet again.
        parts = [self.margins(operand, (depth - 1) // len(node.inputs)) for operand in node.inputs]
        found = [part for part in parts if part is not None]
        if len(found) < len(parts):
            return None
        if node.op == "logical_not":
            return {1 - margin for margin in found[0]} if len(found[0]) == 1 else None
        return set().union(*found)

    def _number(self, x: Tensor, depth: int) -> Size | None:
        self.has_floats |= x.dtype.kind == "f"
        if (known := entries_of(x)) is not None:
            size: Size = known.item()
            return size
        data = x.constant if isinstance(x, Value) else x
        if data is not None:
            return int(data.item()) if data.item().is_integer() and abs(data.item()) <= EXACT_STEPS else None
        if (node := x.producer) is None:
            return self.number(self._meanings.get(x), depth)
        if node.op not in (*_NEUTRAL, *_ARITHMETIC):
            return None
        operands = [self.number(operand, depth) for operand in node.inputs]
        if any(operand is None for operand in operands):
            return None
        if node.op == "multiply" and all(isinstance(operand, Dim) for operand in operands):
            return None
        return _ARITHMETIC[node.op](*operands) if node.op in _ARITHMETIC else operands[0]


def counters(
    before: Sequence[Value], after: Sequence[Value], initial: Sequence[Tensor], closed: Mapping[Value, Tensor]
) -> tuple[dict[Value, Size], bool]:
    """Each carry that grows by a constant from a known start, in terms of `STEP`, and whether floats are involved."""
    symbols = {x: dims.fresh_symbol() for x in before}
    found, has_floats = {}, False
    for x, new, first in zip(before, after, initial, strict=True):
        scalars = Scalars({**closed, x: symbols[x]})
        start = scalars.number(first)
        following = None if start is None else scalars.number(new)
        if start is not None and following is not None and isinstance(stride := following - symbols[x], int):
            found[x] = start + stride * STEP
            has_floats |= scalars.has_floats
    return found, has_floats


def stride_of(size: Size) -> tuple[Size, int] | None:
    """`(start, stride)` for a size that is `start + stride * STEP`."""
    start = dims.substitute(size, {str(STEP): 0})
    stride = dims.substitute(size, {str(STEP): 1}) - start
    return (start, stride) if isinstance(stride, int) and size == start + stride * STEP else None


def step_count(proceed: Tensor, operands: Sequence[Tensor], body: Graph, carries: int) -> Size | None:
    """The number of steps of a `loop` node, where it follows from sizes alone."""
    closed = dict(zip(body.inputs[carries:], operands[carries:], strict=True))
    counted, has_floats = counters(body.inputs[:carries], body.outputs[1 : 1 + carries], operands[:carries], closed)
    scalars = Scalars({**closed, **counted})
    first, later = scalars.margins(proceed), scalars.margins(body.outputs[0])
    if first is None or later is None:
        return None
    inner = {name for name, (value, _) in body.sources.items() if value.producer is not None}
    limits, unmet = [], set(first)
    for margin in sorted(later, key=str):
        if (line := stride_of(margin)) is None or line[1] > 0 or not inner.isdisjoint(dims.symbols_of(margin)):
            return None
        start, drop = line[0], -line[1]
        if not drop:
            if start not in first and dims.bounds(start)[0] < 1:
                return None
        elif start + drop in first:
            # The same test comes before the first step.
            limits.append(dims.maximum((start + 2 * drop - 1) // drop, 0))
            unmet.discard(start + drop)
        else:
            limits.append(dims.maximum((start + drop - 1) // drop, 0) + 1)
    near = [limit for limit in limits if isinstance(limit, Dim) or limit < _UNLIMITED]
    if not near:
        return None
    count = functools.reduce(dims.minimum, near)
    for margin in sorted(unmet, key=str):
        count = count * dims.minimum(dims.maximum(margin, 0), 1)
    if not isinstance(count, Dim):
        return count if count <= EXACT_STEPS else None
    if has_floats or scalars.has_floats or len(near) < len(limits):
        most = EXACT_STEPS if has_floats or scalars.has_floats else _UNLIMITED
        require_at_least(most, count, lambda: f"loop: its counter is exact for {most} steps at most")
    return count


def most_steps(operands: Sequence[Tensor], body: Graph, carries: int) -> int | None:
    """A bound on the steps of a `loop` node, where a counter is one of the things that can end it."""
    closed = dict(zip(body.inputs[carries:], operands[carries:], strict=True))
    counted, _ = counters(body.inputs[:carries], body.outputs[1 : 1 + carries], operands[:carries], closed)
    scalars, tests, limits = Scalars({**closed, **counted}), [body.outputs[0]], []
    for test in tests:
        tests += [x for x in _implied_by(test) if not any(x is own for own in tests)]
        for start, stride in filter(None, map(stride_of, scalars.margins(test) or ())):
            if isinstance(start, int) and stride < 0:
                limits.append(max(-(start // stride), 0) + 1)
    return min([limit for limit in limits if limit <= EXACT_STEPS], default=None)


def _implied_by(test: Value) -> Sequence[Value]:
    """Bools that are true if `test` is. TorchScript writes `a and b` as a branch on `a` that is otherwise false."""
    if (node := test.producer) is None or test.dtype != bool:
        return ()
    if node.op == "cond":
        otherwise = node.attrs["if_false"].outputs[list(map(id, node.outputs)).index(id(test))].producer
        value = otherwise.inputs[0].constant if otherwise.op == "identity" else None
        return node.inputs[:1] if value is not None and not value.any() else ()
    return node.inputs if node.op in (*_NEUTRAL, "logical_and") else ()


def _has_one_element(x: Tensor) -> bool:
    inner = innermost(x)
    is_readable = isinstance(inner, Value | np.ndarray)
    return is_readable and inner.shape is not None and all(size == 1 for size in inner.shape)
