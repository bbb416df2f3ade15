"""The resident schedule: tiles outermost, time inside, and every buffer at its place in a thread's workspace."""

import functools
from collections import defaultdict
from dataclasses import dataclass

from opforge.compiler.ir.lowering import lower
from opforge.compiler.ir.nodes import CHUNK, SMALL_BUFFER, Buffer, Phase, TileProgram
from opforge.compiler.ir.verifying import verify_nests, verify_program, verify_sweep
from opforge.compiler.schedule.blocking import Blocking, Machine, blocking
from opforge.compiler.schedule.fusion import Nest, fused
from opforge.compiler.schedule.phases import with_phases
from opforge.compiler.schedule.tiling import Tiling, tilings
from opforge.compiler.sweeps import Sweep
from opforge.core.dims import Size
from opforge.ops.loops.bodies import usual_size

LINE = 64
# Small buffers lie on the stack, where LLVM can turn them into registers, up to this many bytes in all.
_STACK_BYTES = 128 << 10


@dataclass(frozen=True, eq=False)
class Schedule:
    """`offsets` and `workspace` are in bytes. A buffer that has no offset is on the stack, or private to a nest."""

    sweep: Sweep
    tiling: Tiling
    descends: bool
    program: TileProgram
    nests: tuple[tuple[Nest, Blocking], ...]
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
    return Schedule(sweep, tiling, descends, program, blocked, *_placed(program, nests))


def _placed(program: TileProgram, nests: list[Nest]) -> tuple[tuple[Buffer, ...], dict[Buffer, Size], Size]:
    """The first line of a workspace holds the fault. Buffers that live within one phase share their places."""
    uses: dict[Buffer, list[int]] = defaultdict(list)
    for position, nest in enumerate(nests):
        for element in [x for statement in nest.statements for x in (statement.target, *statement.loads)]:
            uses[element.buffer] += [] if element.buffer in nest.private else [position]
    moved = dict.fromkeys(transfer.buffer for transfer in program.transfers)
    stack, stack_bytes, brief, lasting = [], 0, list[Buffer](), list(moved)
    for buffer, own in uses.items():
        size = buffer.nbytes
        if not own or buffer in moved or buffer is program.fault:
            continue
        if isinstance(size, int) and size <= SMALL_BUFFER * buffer.itemsize and stack_bytes + size <= _STACK_BYTES:
            stack.append(buffer)
            stack_bytes += _in_lines(size)  # type: ignore[assignment]
        else:
            (brief if isinstance(size, int) and nests[own[0]].phase is nests[own[-1]].phase else lasting).append(buffer)

    offsets: dict[Buffer, Size] = {program.fault: 0}
    taken: list[tuple[int, int, int]] = []
    end: Size = LINE
    for buffer in brief:
        taken, start, size = sorted(t for t in taken if t[2] >= uses[buffer][0]), LINE, int(_in_lines(buffer.nbytes))
        for first, stop, _ in taken:
            start = stop if start + size > first and start < stop else start
        taken.append((start, start + size, uses[buffer][-1]))
        offsets[buffer], end = start, max(int(end), start + size)
    # Those of known size come first, so that their offsets are numbers. A spare line keeps equal sizes from aliasing.
    for buffer in sorted(lasting, key=lambda buffer: not isinstance(buffer.nbytes, int)):
        offsets[buffer], end = end, end + _in_lines(buffer.nbytes) + LINE
    return tuple(stack), offsets, end


def _in_lines(size: Size) -> Size:
    return (size + LINE - 1) // LINE * LINE
