"""The resident schedule: tiles outermost, time inside, and every buffer at its place in a thread's workspace."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from opforge.compiler.analysis.sweeps import Sweep
from opforge.compiler.ir.lowering import lower
from opforge.compiler.ir.nodes import CHUNK, SMALL_BUFFER, Buffer, Nest, Phase, TileProgram
from opforge.compiler.ir.tiles import Tiling
from opforge.compiler.ir.verifying import verify_nests, verify_program, verify_sweep
from opforge.compiler.schedule.arena import LINE, first_fit, in_lines
from opforge.compiler.schedule.blocking import Blocking, Machine, blocking
from opforge.compiler.schedule.fusion import fused
from opforge.compiler.schedule.phases import with_phases
from opforge.compiler.schedule.tiling import tilings
from opforge.core.dims import Size
from opforge.ops.loops.bodies import usual_size

# About so many statements go into one function.
_SECTION_LENGTH = 200


@dataclass(frozen=True, eq=False)
class Schedule:
    """`offsets` and `workspace` are in bytes. A buffer that has no offset is private to a nest, or on the stack,
    where LLVM turns it into registers. `sections` numbers the function of each nest, in a program that has several.
    """

    sweep: Sweep
    tiling: Tiling
    descends: bool
    program: TileProgram
    nests: tuple[tuple[Nest, Blocking], ...]
    sections: dict[Nest, int]
    stack: tuple[Buffer, ...]
    offsets: dict[Buffer, Size]
    workspace: Size

    def cycles(self, steps: int) -> float:
        """An estimate for one tile."""
        per_tile = sum(own.cycles for nest, own in self.nests if nest.phase in (Phase.START, Phase.END))
        per_tile += sum(
            usual_size(t.buffer.size) / 4 for t in self.program.transfers if t.phase in (Phase.START, Phase.END)
        )
        per_chunk = sum(own.cycles for nest, own in self.nests if nest.phase in (Phase.BEFORE, Phase.AFTER))
        per_step = sum(own.cycles for nest, own in self.nests if nest.phase in (Phase.REPLAY, Phase.STEP))
        moved = sum(usual_size(t.buffer.size) for t in self.program.transfers if t.buffer.slots is CHUNK)
        return per_tile + steps * (per_step + per_chunk / usual_size(CHUNK) + moved / 4)


@functools.lru_cache(maxsize=128)
def schedules(sweep: Sweep, fixed: tuple[tuple[str, int], ...], descends: bool, machine: Machine) -> list[Schedule]:
    """One for each of the sweep's tilings."""
    verify_sweep(sweep)
    return [schedule(sweep, tiling, descends, machine) for tiling in tilings(sweep, dict(fixed), machine.vector_bytes)]


def schedule(sweep: Sweep, tiling: Tiling, descends: bool, machine: Machine) -> Schedule:
    program = with_phases(*lower(sweep, tiling, descends))
    verify_program(program)
    nests = fused(program)
    verify_nests(nests)
    blocked = tuple([(nest, blocking(nest, machine)) for nest in nests])
    sections = _sections(blocked)
    return Schedule(sweep, tiling, descends, program, blocked, sections, *_placed(program, blocked, sections))


def _sections(nests: Sequence[tuple[Nest, Blocking]]) -> dict[Nest, int]:
    """LLVM's time grows faster than a function's length, so a long program is cut into functions, within phases."""
    lengths = {nest: len(nest.statements) + 2 for nest, _ in nests}
    if sum(lengths.values()) <= 2 * _SECTION_LENGTH:
        return {}
    sections, room, phase = dict[Nest, int](), 0, None
    for nest, length in lengths.items():
        starts = room <= 0 or nest.phase is not phase
        sections[nest] = next(reversed(sections.values()), -1) + starts
        room, phase = (_SECTION_LENGTH if starts else room) - length, nest.phase
    return sections


def _placed(
    program: TileProgram, blocked: Sequence[tuple[Nest, Blocking]], sections: dict[Nest, int]
) -> tuple[tuple[Buffer, ...], dict[Buffer, Size], Size]:
    """The first line of a workspace holds the fault. Buffers that live within one phase share their places."""
    nests, is_straight = [nest for nest, _ in blocked], [not own.loops(nest.axes) for nest, own in blocked]
    uses: dict[Buffer, list[int]] = defaultdict(list)
    for position, nest in enumerate(nests):
        for element in [x for statement in nest.statements for x in (statement.target, *statement.loads)]:
            uses[element.buffer] += [] if element.buffer in nest.private else [position]
    moved = dict.fromkeys(transfer.buffer for transfer in program.transfers)
    stack, brief, lasting = [], list[Buffer](), list(moved)
    for buffer, own in uses.items():
        size = buffer.nbytes
        if not own or buffer in moved or buffer is program.fault:
            continue
        is_local = all(is_straight[at] for at in own) and sections.get(nests[own[0]]) == sections.get(nests[own[-1]])
        if isinstance(size, int) and size <= SMALL_BUFFER * buffer.itemsize and is_local:
            stack.append(buffer)
        else:
            (brief if isinstance(size, int) and nests[own[0]].phase is nests[own[-1]].phase else lasting).append(buffer)

    end: Size
    shared, end = first_fit([(buffer, uses[buffer][0], uses[buffer][-1]) for buffer in brief], LINE)
    offsets: dict[Buffer, Size] = {program.fault: 0, **shared}
    # Those of known size come first, so that their offsets are numbers. A spare line keeps equal sizes from aliasing.
    for buffer in sorted(lasting, key=lambda buffer: not isinstance(buffer.nbytes, int)):
        offsets[buffer], end = end, end + in_lines(buffer.nbytes) + LINE
    return tuple(stack), offsets, end
