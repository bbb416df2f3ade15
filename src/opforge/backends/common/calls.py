"""A model in a target's own operators, as translation leaves it and the writers take it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from opforge.core.graph import Value


class TargetCall(NamedTuple):
    """A node of the target. Each input is a constant, an input of the model, an earlier call's output, or None."""

    op_type: str
    inputs: tuple[Value | None, ...]
    attributes: dict[str, Any]
    outputs: tuple[Value, ...]


class Lowered(NamedTuple):
    """A model, or a branch. With `checks`, one more output is 0, or 1 plus the position of a check that failed."""

    inputs: list[Value]
    outputs: list[Value]
    calls: list[TargetCall]
    checks: Sequence[str] = ()

    def walk(self) -> Iterator[TargetCall]:
        """Every call, those of nested models included."""
        for call in self.calls:
            yield call
            for setting in call.attributes.values():
                if isinstance(setting, Lowered):
                    yield from setting.walk()

    def with_calls(self, calls: Sequence[TargetCall]) -> Lowered:
        """The model with other calls, of which it keeps those that its outputs need."""
        live: set[Value | None] = set(self.outputs)
        kept = []
        for call in reversed(calls):
            if not live.isdisjoint(call.outputs):
                live.update(call.inputs)
                kept.append(call)
        return self._replace(calls=kept[::-1])
