"""What is known about which sizes can be 0. Runtimes mishandle empty tensors, and each guard against one takes time."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from opforge.core import dims
from opforge.core.conditions import Condition
from opforge.core.dims import Dim, Size


@dataclass
class KnownSizes:
    """The facts about one graph's sizes. A nested graph also asks the graph around it."""

    # A live view of what the graph requires of its sizes.
    conditions: Collection[Condition]
    outer: KnownSizes | None = None
    # Each symbol of a nested graph, as a size of the graph around it.
    binding: Mapping[str, Size] = field(default_factory=dict)
    # The sizes of the model's inputs.
    given: set[Size] = field(default_factory=set)
    # Sizes that are positive if the inputs are valid, and those that are positive whatever the inputs.
    positive: set[Size] = field(default_factory=set)
    filled: set[Size] = field(default_factory=set)

    def assuming(self, filled: Iterable[Size]) -> KnownSizes:
        """The facts in a branch that is taken only if these sizes are positive."""
        return replace(self, filled=self.filled.union(filled))

    def may_be_empty(self, size: Size) -> bool:
        """Whether a size can be 0 for inputs that the graph accepts."""
        if _is_positive(size, self.positive | self.filled, [condition.size for condition in self.conditions]):
            return False
        return self.outer is None or (outside := self._outside(size)) is None or self.outer.may_be_empty(outside)

    def may_arrive_empty(self, size: Size) -> bool:
        """Whether a size can be 0 for any inputs at all, those that the graph would refuse included."""
        if _is_positive(size, self.filled, ()):
            return False
        return self.outer is None or (outside := self._outside(size)) is None or self.outer.may_arrive_empty(outside)

    def is_given(self, size: Size) -> bool:
        """Whether a size is that of one of the whole model's inputs."""
        if self.outer is None:
            return size in self.given
        return (outside := self._outside(size)) is not None and self.outer.is_given(outside)

    def _outside(self, size: Size) -> Size | None:
        return dims.substitute(size, self.binding) if dims.symbols_of(size) <= self.binding.keys() else None


def _is_positive(size: Size, positive: Collection[Size], not_negative: Collection[Size]) -> bool:
    if not isinstance(size, Dim):
        return size > 0
    slacks = [0, *(other - 1 for other in positive), *not_negative]
    if any(dims.bounds(size - slack)[0] >= 1 for slack in slacks if dims.symbols_of(slack) <= size.symbols):
        return True
    # Bounds take each symbol to start at 0, so one that starts at 1 is written as a symbol plus 1.
    raised = {name: dims.symbol(name) + 1 for name in size.symbols if dims.symbol(name) in positive}
    return bool(raised) and dims.bounds(dims.substitute(size, raised))[0] >= 1
