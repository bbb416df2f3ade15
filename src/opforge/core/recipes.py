"""How a folded constant was made, where that takes much less room than the constant.

Tracing folds `astype(bytes) * scales` and `cos(t * f)` like anything else. Their recipes let a writer store the
operands in place of the result, and let the native backend find int8 weights again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from opforge.core.operator import Attrs, Operator, Trait
from opforge.core.types import Array

if TYPE_CHECKING:
    from opforge.core.graph import Value

_LEAST_BYTES = 1024
_MAX_DEPTH = 64
# Every runtime computes exactly with integers up to here.
_EXACT_INTEGERS = 2**24


@dataclass(frozen=True, eq=False, slots=True)
class Step:
    """One folded call. It keeps no result, so a recipe holds on only to the arrays that it starts from."""

    operator: Operator
    operands: tuple[Recipe | Array, ...]
    attrs: Attrs
    depth: int


@dataclass(frozen=True, eq=False, slots=True)
class Recipe:
    """The result of `step` at this position."""

    step: Step
    position: int

    def steps(self) -> Iterator[Step]:
        """Each step once, in an order in which they can run."""
        return _ordered(self.step, set())

    def follow(self, call: Callable[[Step, list[Any]], Any], done: dict[Step, Any]) -> Any:
        """The result, where `call(step, operands)` runs a step. `done` keeps what it returned."""

        def operand(x: Recipe | Array) -> Any:
            return x.step.operator.unpack(done[x.step])[x.position] if isinstance(x, Recipe) else x

        for step in self.steps():
            if step not in done:
                done[step] = call(step, list(map(operand, step.operands)))
        return operand(self)


def recipes_for(op: Operator, inputs: Sequence[Value], attrs: Attrs, results: Sequence[Array]) -> list[Recipe | None]:
    """A recipe for each result of a folded call, or None where it would save nothing or be unsafe to repeat."""
    size = sum(result.nbytes for result in results)
    if size < _LEAST_BYTES:
        return [None] * len(results)
    # Another runtime may round a float otherwise, so such a call must be given the very same ones.
    jumps = bool(op.traits & (Trait.JUMPS | Trait.RANKS)) or any(result.dtype.kind in "biu" for result in results)
    operands: list[Any] = [
        x.constant if x.recipe is None or (jumps and x.dtype.kind not in "biu") else x.recipe for x in inputs
    ]
    arrays = [x for x in operands if not isinstance(x, Recipe)]
    depth = 1 + max([x.step.depth for x in operands if isinstance(x, Recipe)], default=0)
    if 2 * sum(x.nbytes for x in arrays) > size or depth > _MAX_DEPTH or not all(map(_is_exact, [*arrays, *results])):
        return [None] * len(results)
    step = Step(op, tuple(operands), dict(attrs), depth)
    return [Recipe(step, position) for position in range(len(results))]


def _is_exact(x: Array) -> bool:
    if x.dtype.kind not in "iu" or x.itemsize < 4:
        return True
    return max(-int(x.min(initial=0)), int(x.max(initial=0))) <= _EXACT_INTEGERS


def _ordered(step: Step, seen: set[Step]) -> Iterator[Step]:
    if step not in seen:
        seen.add(step)
        for operand in step.operands:
            if isinstance(operand, Recipe):
                yield from _ordered(operand.step, seen)
        yield step
