"""The functions of `fusing` inside `torch.compile`. Dynamo imports this when it first meets a loop of ours."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opforge.arrays.torch import routes
from opforge.arrays.torch.dynamo import never_compile, traced_object
from opforge.torch.capture import forms, in_graph
from opforge.torch.capture.outcomes import Captured, Refusal
from opforge.torch.steps import fusing
from opforge.torch.steps.entry_points import ENTRY_POINTS
from opforge.transforms.refusals import warn_once

# After a graph break the whole loop runs as it does in eager mode, since a capture cannot be resumed.
for _function in ENTRY_POINTS:
    never_compile(_function)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_loop_kernels(device: torch.device) -> bool:
    return routes.has_loop_kernels(device)


def outcome_of(cell: Any, kind: type | None, x: Tensor, states: Sequence[Tensor], seq_axis: int) -> Captured | Refusal:
    for tensor in (x, *states):
        for size in tensor.shape[2:]:
            operator.index(size)

    def examples() -> tuple[list[Tensor], list[Tensor]]:
        return [_like_a_step(x, seq_axis)], [state[0] for state in states]

    purpose = tuple(fusing.purpose_for(_has_loop_kernels(x.device), True, True))
    outcome: Captured | Refusal = in_graph.capture(forms.flat_cell(cell, kind), examples, purpose)
    return outcome


def outcome_of_step(
    step: Any,
    layouts: Any,
    xs: Sequence[Tensor],
    axes: Sequence[int],
    states: Sequence[Tensor],
    has_rows: bool,
    numbers: tuple[int, ...],
) -> Captured | Refusal:
    def examples() -> tuple[list[Tensor], list[Tensor]]:
        return [_like_a_step(x, axis) for x, axis in zip(xs, axes, strict=True)], list(states)

    purpose = tuple(fusing.purpose_for(_has_loop_kernels(xs[0].device), False, has_rows, numbers))
    outcome: Captured | Refusal = in_graph.capture(forms.flat_step(step, layouts), examples, purpose)
    return outcome


def _like_a_step(x: Tensor, axis: int) -> Tensor:
    """A sum over no steps has the type of a step, even where there is none."""
    return x.narrow(axis, 0, 0).sum(axis, dtype=x.dtype)


def warn(cell: Any, reason: Any, owner: Any) -> None:
    _warn(id(cell), reason, id(owner))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn(cell: int, reason: int, owner: int) -> int:
    fusing.warn(traced_object(cell), in_graph.reasons[reason], traced_object(owner))
    return 0


def warn_of_step(step: Any, reason: Any) -> None:
    """A closure that is made while Dynamo traces never exists, so the warning is kept under its place."""
    _warn_of_step(getattr(step, "__name__", type(step).__name__), reason)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn_of_step(name: str, position: int) -> int:
    if (reason := in_graph.reasons[position]) is not None:
        warn_once(_places.setdefault((name, reason.place), _Place()), f"scan: the step {name}", reason)
    return 0


class _Place:
    pass


_places: dict[tuple[str, str], _Place] = {}


def run_step(captured: Any, *arguments: Any) -> list[Tensor]:
    results: list[Tensor] = _run_step(captured.translation, captured.found, *arguments)
    return results


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _run_step(number: int, found: Sequence[Any], *arguments: Any) -> list[Tensor]:
    return fusing.run_step(Captured(in_graph.translations[number], found, None), *arguments)


def run_fused(cells: Sequence[Any], *arguments: Any) -> list[Tensor]:
    results: list[Tensor] = _run([cell.translation for cell in cells], [cell.found for cell in cells], *arguments)
    return results


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _run(numbers: Sequence[int], found: Sequence[Sequence[Any]], *arguments: Any) -> list[Tensor]:
    cells = [Captured(in_graph.translations[number], own, None) for number, own in zip(numbers, found, strict=True)]
    return fusing.run_fused(cells, *arguments)
