"""How a folded constant was made, where that takes much less room than the constant.

Tracing folds `astype(bytes) * scales` and `cos(t * f)` like anything else. Their recipes let a writer store the
operands in place of the result, and let the native backend find int8 weights again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from opforge.core.operator import Attrs, Operator
from opforge.core.types import Array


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


def _ordered(step: Step, seen: set[Step]) -> Iterator[Step]:
    if step not in seen:
        seen.add(step)
        for operand in step.operands:
            if isinstance(operand, Recipe):
                yield from _ordered(operand.step, seen)
        yield step
