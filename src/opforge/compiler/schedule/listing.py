"""A resident schedule as text, for reading."""

import itertools
from collections.abc import Iterator

from opforge.compiler.ir.nodes import Phase
from opforge.compiler.ir.printing import assignment_text, axes_text
from opforge.compiler.schedule.resident import Schedule

_TITLES = {
    Phase.ONCE: "once for each thread",
    Phase.START: "at the start of a tile",
    Phase.BEFORE: "before a chunk of steps",
    Phase.REPLAY: "each step, to find the chunk's states again",
    Phase.STEP: "each step",
    Phase.AFTER: "after a chunk of steps",
    Phase.END: "at the end of a tile",
}


def summary(schedule: Schedule) -> str:
    tiling = schedule.tiling
    axes = [f"{tiling.width} of {axis.size}" if axis is tiling.lanes else f"1 of {axis.size}" for axis in tiling.axes]
    return f"in tiles of {', '.join(axes)}" if axes else "in one tile"


def schedule_lines(schedule: Schedule) -> Iterator[str]:
    for phase, title in _TITLES.items():
        moves = [transfer for transfer in schedule.program.transfers if transfer.phase is phase]
        loads = [f"{buffer.name} <- {port.group} {port.position}" for port, buffer, *_ in moves if port.role.is_input]
        stores = [f"{port.group} {port.position} <- {own.name}" for port, own, *_ in moves if not port.role.is_input]
        lines = list(itertools.chain(loads, _nest_lines(schedule, phase), stores))
        yield from [f"{title}:", *[f"  {line}" for line in lines]] if lines else []


def _nest_lines(schedule: Schedule, phase: Phase) -> Iterator[str]:
    for nest, blocking in schedule.nests:
        if nest.phase is phase:
            blocks = [f"{blocking.stride(axis)} of {axis}" for axis in blocking.order if blocking.stride(axis) > 1]
            vectors = [f"vectors along {blocking.vector}"] if blocking.vector and blocking.width > 1 else []
            notes = vectors + ([f"{' by '.join(blocks)} at a time"] if blocks else [])
            yield axes_text(nest.axes) + (f"  # {', '.join(notes)}" if notes else "")
            yield from (f"  {assignment_text(statement)}" for statement in nest.statements)
