"""What a model's file declares, which can be shown even if the model cannot be converted."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from opforge.core.types import TensorType


class Port(NamedTuple):
    """An input or output. `type` is None where the file gives none that we can express."""

    name: str
    type: TensorType | None = None


class Step(NamedTuple):
    """A node of the main graph. `operators` are its own, then those of the graphs within it."""

    operators: Sequence[str]
    reads: Sequence[str]
    writes: Sequence[str]


class Outline(NamedTuple):
    """Values have the names that `of.load(path, outputs=...)` takes, and operators those of the format."""

    inputs: Sequence[Port]
    outputs: Sequence[Port]
    steps: Sequence[Step]
    unsupported: frozenset[str]
    # Values that the file gives no name.
    hidden: frozenset[str] = frozenset({""})

    def operator_counts(self) -> Counter[str]:
        return Counter(name for step in self.steps for name in step.operators)

    def selectable(self) -> dict[str, str]:
        """The values that need no unsupported operator, each with the operator that writes it."""
        found: dict[str, str] = {}
        blocked: set[str] = set()
        for step in self.steps:
            if self.unsupported.isdisjoint(step.operators) and blocked.isdisjoint(step.reads):
                found |= dict.fromkeys(step.writes, step.operators[0])
                blocked.difference_update(step.writes)
            else:
                blocked.update(step.writes)
        return {name: operator for name, operator in found.items() if name not in blocked and name not in self.hidden}

    def frontier(self) -> dict[str, str]:
        """The selectable values that an unsupported node reads."""
        read = {name for step in self.steps if not self.unsupported.isdisjoint(step.operators) for name in step.reads}
        return {name: operator for name, operator in self.selectable().items() if name in read}
