"""The functions of `fusing` inside `torch.compile`. Dynamo imports this when it first meets a `Recurrent`."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opforge.arrays.torch.dynamo import never_compile, traced_object
from opforge.torch import cell_layer, fusing
from opforge.torch.capture import in_graph
from opforge.torch.capture.outcomes import Captured, Refusal

# After a graph break the whole layer runs as it does in eager mode, since a capture cannot be resumed.
never_compile(cell_layer._run)


def outcome_of(
    cell: Any, layout: type | None, x: Tensor, states: Sequence[Tensor], seq_axis: int
) -> Captured | Refusal:
    for tensor in (x, *states):
        for size in tensor.shape[2:]:
            operator.index(size)

    def examples() -> tuple[list[Tensor], list[Tensor]]:
        # A sum over no steps has the type of a step, even where there is none.
        return [x.narrow(seq_axis, 0, 0).sum(seq_axis, dtype=x.dtype)], [state[0] for state in states]

    outcome: Captured | Refusal = in_graph.capture(fusing.flat_step(cell, layout), examples)
    return outcome


def warn(cell: Any, reason: Any, owner: Any) -> None:
    _warn(id(cell), reason, id(owner))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn(cell: int, reason: int, owner: int) -> int:
    fusing.warn(traced_object(cell), in_graph.reasons[reason], traced_object(owner))
    return 0


def run_fused(cells: Sequence[Any], *arguments: Any) -> list[Tensor]:
    results: list[Tensor] = _run([cell.translation for cell in cells], [cell.found for cell in cells], *arguments)
    return results


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _run(numbers: Sequence[int], found: Sequence[Sequence[Any]], *arguments: Any) -> list[Tensor]:
    cells = [Captured(in_graph.translations[number], own) for number, own in zip(numbers, found, strict=True)]
    return fusing.run_fused(cells, *arguments)
