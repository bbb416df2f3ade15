"""A sweep as one Triton kernel: the loops over tiles, chunks and steps, around its statements.

The grid has a program for each tile along all tiled axes but the first, times a number of *groups*. A group walks the
tiles of the first axis in turns, so neither the workspace nor a weight's shares grow with the batch.
"""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from opforge.compiler.analysis.independence import independence
from opforge.compiler.analysis.sweeps import Sweep
from opforge.compiler.ir.lowering import lower
from opforge.compiler.ir.nodes import CHUNK, IN_CHUNK, REAL_LANES, Buffer, Element, Index, Number, Phase, Statement
from opforge.compiler.ir.tiles import Tiling
from opforge.compiler.ir.verifying import verify_program, verify_sweep
from opforge.compiler.schedule.phases import with_phases
from opforge.compiler.schedule.tiling import tilings
from opforge.compiler.triton.resident.arrays import TIMED, Array, Strides, in_place
from opforge.compiler.triton.resident.blocks import WARP, blocks_of, warps_for
from opforge.compiler.triton.resident.lines import Lines
from opforge.compiler.triton.resident.memory import AHEAD, Memory, StepLoop, View
from opforge.compiler.triton.resident.statements import StatementWriter
from opforge.compiler.triton.spellings import type_text
from opforge.compiler.triton.text import BARRIER, function
from opforge.core import dims
from opforge.core.dims import Size

# Places in the workspace are counted in lines of this many bytes.
LINE = 64
SHARES_BLOCK = 128
# Tiles are cut as for vectors of this size: 32 lanes of a row's own state, or 8 to 16 rows.
_VECTOR_BYTES = 32
# A row whose largest operation has this many elements keeps a program busy by itself.
_WIDE_ROW = 128
# The kernel computes these itself.
_OWN_SYMBOLS = {"first", "number", "steps", str(REAL_LANES), "tile0", "tile1", "tile2", "tile3"}


@dataclass(frozen=True, eq=False)
class Source:
    """The kernel takes the workspace, a flag for faults, a pointer for each of the `arrays`, and the `numbers`.

    Those are named sizes: the tiling's open ones, strides, and what `kernels.gpu.resident` says of a launch. An array
    with shares, or among the saved bytes, lies `offset<its number>` lines behind its pointer. `counts` has the tiles
    along each tiled axis but the first. `workspace` is in lines, for one program.
    """

    text: str
    tiling: Tiling
    warps: int
    arrays: tuple[Array, ...]
    numbers: tuple[Size, ...]
    counts: tuple[int, ...]
    workspace: Size
    has_chunks: bool
    problems: tuple[str | None, ...]
    statements: tuple[Statement, ...]

    def shares(self, array: Array, groups: int) -> int:
        return math.prod((groups, *self.counts)[position] for position in array.lacks)


def tiling_for(sweep: Sweep, fixed: Mapping[str, int]) -> Tiling:
    together, *alone = tilings(sweep, fixed, _VECTOR_BYTES, opens_axes=False)
    nodes = [node for node in sweep.nodes if node.outputs[0] in sweep.varying]
    return alone[0] if alone and max(map(alone[0].work, nodes)) >= _WIDE_ROW else together


@functools.lru_cache(maxsize=256)
def sweep_source(sweep: Sweep, fixed: tuple[tuple[str, int], ...], descends: bool, strides: Strides) -> Source:
    """`strides` are for the sweep's ports."""
    verify_sweep(sweep)
    tiling = tiling_for(sweep, dict(fixed))
    program = with_phases(*lower(sweep, tiling, descends, in_registers=True), recomputes=True)
    verify_program(program)
    statements, fault = in_place(program, sweep.ports, tiling, strides), Element(program.fault, Index())
    if program.problems:
        statements.insert(0, Statement(fault, Number.of(0, "int32"), (), phase=Phase.ONCE))
    # The first try finds which buffers are ever loaded. Only those have to be stored.
    stored: Collection[Buffer] = ()
    for _ in range(2):
        writer = _KernelWriter(sweep, tiling, descends, statements, stored)
        writer.write(program.fault if program.problems else None)
        stored = writer.memory.loaded
    return replace(writer.source(), problems=tuple(program.problems))


def shares_source(source: Source) -> str:
    """`add_shares` has a row of programs for each array with shares, and takes its count, size and offset."""
    shared, body = [array for array in source.arrays if array.has_shares], []
    for k, array in enumerate(shared):
        first = f"(WORKSPACE + offset{k} * {LINE}).to(tl.pointer_type({type_text(array.dtype)}))"
        body += [
            f"if tl.program_id(1) == {k}:",
            f"    sum_of_shares(SUM{k}, {first}, count{k}, size{k}, {SHARES_BLOCK})",
        ]
    numbers = [f"{name}{k}: tl.int64" for k in range(len(shared)) for name in ("count", "size", "offset")]
    return function("add_shares", ["WORKSPACE", *[f"SUM{k}" for k in range(len(shared))]], numbers, body)


class _KernelWriter:
    def __init__(
        self, sweep: Sweep, tiling: Tiling, descends: bool, statements: Sequence[Statement], stored: Collection[Buffer]
    ) -> None:
        self.sweep, self.tiling, self.descends, self.statements = sweep, tiling, descends, statements
        self.lines, self.warps = Lines(), warps_for(statements)
        self.memory = Memory(self.lines, self.warps * WARP, stored)
        self.sizes = [dims.substitute(axis.size, tiling.sizes) for axis in tiling.axes]
        if independence(sweep).rows is not None:
            self.sizes[0] = dims.symbol("rows")
        self.widths = [tiling.width if axis is tiling.lanes else 1 for axis in tiling.axes]
        self.counts = [-(-int(size) // width) for size, width in zip(self.sizes[1:], self.widths[1:], strict=True)]
        lanes = self.sizes[tiling.axes.index(tiling.lanes)] if tiling.lanes else 1
        real_lanes = tiling.width if isinstance(lanes, int) and lanes % tiling.width == 0 else REAL_LANES
        self.writers = [StatementWriter(s, blocks_of(s, self.warps), self.memory, real_lanes) for s in statements]
        buffers = dict.fromkeys(x.buffer for statement in statements for x in (statement.target, *statement.loads))
        self.arrays = [buffer for buffer in buffers if isinstance(buffer, Array)]
        self.scratch = [buffer for buffer in buffers if buffer in stored and not isinstance(buffer, Array)]

    def write(self, fault: Buffer | None) -> None:
        lines = self.lines
        self._pointers()
        self._tile_origins(is_tiled=False)
        self._phase(Phase.ONCE)
        self.memory.settle()
        lines.add("tile0 = group")
        with lines.under("while tile0 < tiles:"), self.memory.loop(self._writes(Phase.START, *IN_CHUNK, Phase.END)):
            lines.add("adds = tile0 != group")
            if self.tiling.lanes is not None:
                at, width = self.tiling.axes.index(self.tiling.lanes), self.tiling.width
                rest = f"{lines.size(self.sizes[at])} - tile{at} * {width}"
                lines.add(f"{REAL_LANES} = tl.minimum({rest}, {width}).to(tl.int32)")
            self._tile_origins(is_tiled=True)
            self._phase(Phase.START)
            self._chunks()
            self._phase(Phase.END)
            lines.add(BARRIER, "tile0 += tl.num_programs(1)")
        if fault is not None:
            lines.add(f"report(FAULT, {self.memory.read(fault, Index(), {}, {})}, waits)")
            lines.symbols["waits"] = None

    def _pointers(self) -> None:
        lines, end = self.lines, list[Size]([0])
        lines.add("group, part = tl.program_id(1).to(tl.int64), tl.program_id(0).to(tl.int64)")
        for position in range(1, len(self.sizes)):
            lines.add(f"tile{position} = part // {math.prod(self.counts[position:])} % {self.counts[position - 1]}")
        # Those of known size come first, so that their offsets are numbers.
        self.scratch.sort(key=lambda buffer: not isinstance(buffer.nbytes, int))
        for buffer in self.scratch:
            end.append(end[-1] + (buffer.nbytes + LINE - 1) // LINE)
        self.workspace = end[-1]
        lines.add(f"workspace = WORKSPACE + (group * tl.num_programs(0) + part) * {lines.size(end[-1] * LINE)}")
        for buffer, offset in zip(self.scratch, end, strict=False):
            lines.add(f"{buffer.name} = {_typed(f'workspace + {lines.size(offset * LINE)}', buffer)}")
        if saved := next((array for array in self.arrays if array.port.group == "saved"), None):
            lines.add(f"{'require' if self.sweep.is_backward else 'mark'}_saved(ARRAY{saved.number})")

    def _tile_origins(self, is_tiled: bool) -> None:
        for array in self.arrays:
            if ("tile0" in dims.symbols_of(array.origin)) != is_tiled:
                continue
            pointer, origin = f"ARRAY{array.number}", array.origin
            if array.has_shares or array.port.group == "saved":
                pointer = _typed(f"{pointer} + {self.lines.size(dims.symbol(f'offset{array.number}') * LINE)}", array)
            share: Size = 0
            for position in array.lacks if array.has_shares else ():
                own = dims.symbol(f"tile{position}" if position else "group")
                share = share * self.counts[position - 1] + own if position else own
            origin += share * dims.symbol(f"elements{array.number}")
            self.lines.add(f"{array.name} = {pointer} + {self.lines.size(origin)}")

    def _chunks(self) -> None:
        lines, goes_back = self.lines, self.descends != self.sweep.is_backward
        self.memory.settle()
        lines.add(f"chunks, done = (total + {CHUNK} - 1) // {CHUNK}, 0")
        with lines.under("while done < chunks:"), self.memory.loop(self._writes(*IN_CHUNK)):
            lines.add(f"number = {'chunks - 1 - done' if goes_back else 'done'}", f"first = number * {CHUNK}")
            lines.add(f"steps = tl.minimum(total - first, {CHUNK}).to(tl.int32)")
            self._phase(Phase.BEFORE)
            self._steps(Phase.REPLAY, self.descends)
            self._steps(Phase.STEP, goes_back)
            self._phase(Phase.AFTER)
            self.memory.settle()
            lines.add("done += 1")

    def _steps(self, phase: Phase, is_reversed: bool) -> None:
        if not (writes := self._writes(phase)):
            return
        lines, loop = self.lines, StepLoop({buffer for buffer, _ in writes})
        self.memory.settle()
        lines.add("step = steps - 1" if is_reversed else "step = steps * 0")
        start = len(lines.body)
        with lines.under("while step >= 0:" if is_reversed else "while step < steps:"), self.memory.loop(writes, loop):
            self._phase(phase)
            # The next step has slots of its own.
            self.memory.settle([buffer for buffer in loop.written if buffer.slots is None])
            lines.add("step -= 1" if is_reversed else "step += 1")
        following = "tl.maximum(step - 1, 0)" if is_reversed else "tl.minimum(step + 1, steps - 1)"
        lines.insert(start + 1, [f"{AHEAD} = {following}", *loop.top], deeper=1)
        lines.insert(start, loop.before)
        self.memory.settle()

    def _phase(self, phase: Phase) -> None:
        for writer in self.writers:
            if writer.statement.phase is phase:
                writer.write()

    def _writes(self, *phases: Phase) -> list[tuple[Buffer, View | None]]:
        return [writer.writes for writer in self.writers if writer.statement.phase in phases]

    def source(self) -> Source:
        lines = self.lines
        derived = {name: size for size, name in lines.derived.items()}
        names = [
            name for name in ("tiles", "total", str(CHUNK), *lines.symbols) if name not in (*_OWN_SYMBOLS, "group")
        ]
        numbers = {name: derived.get(name, dims.symbol(name)) for name in names}
        pointers = [f"ARRAY{array.number}" for array in self.arrays]
        # Only weights gain from a known alignment. A slice of a sequence has another one for each batch size.
        moving = [array.port.role in TIMED or len(array.lacks) < len(self.sizes) for array in self.arrays]
        unaligned = [pointer for pointer, moves in zip(pointers, moving, strict=True) if moves]
        # Wide accesses would give a thread several lanes in some blocks and not in others.
        unaligned += ["WORKSPACE"] * (self.tiling.lanes is not None)
        body = [*[f"{name} = {text}" for text, name in lines.preamble.items()], *lines.body]
        text = function(
            "run_sweep", ["WORKSPACE", "FAULT", *pointers], [f"{n}: tl.int64" for n in numbers], body, unaligned
        )
        return Source(
            text=text,
            tiling=self.tiling,
            warps=self.warps,
            arrays=tuple(self.arrays),
            numbers=tuple(numbers.values()),
            counts=tuple(self.counts),
            workspace=self.workspace,
            has_chunks=any(buffer.slots is not None for buffer in self.scratch),
            problems=(),
            statements=tuple(self.statements),
        )


def _typed(address: str, buffer: Buffer) -> str:
    return f"({address}).to(tl.pointer_type({type_text(buffer.dtype)}))"
