"""The table that tells a resident kernel its sizes, its share of the tiles, and the strides of the caller's arrays."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opforge.compiler.analysis.axes import Axis
from opforge.compiler.analysis.sweeps import Role
from opforge.compiler.ir.nodes import CHUNK, Phase, Transfer
from opforge.compiler.ir.tiles import MOST_TILED_AXES, open_symbol
from opforge.compiler.llvm.moves import MOST_DIMS, Mode, Move
from opforge.compiler.llvm.resident import Table
from opforge.compiler.schedule.arena import LINE
from opforge.compiler.schedule.resident import Schedule
from opforge.core import dims
from opforge.core.types import Array
from opforge.kernels.sweep_calls import Layout
from opforge.ops.loops.bodies import replayed_chunk

# A thread is worth waking for this many cycles.
_CYCLES_PER_PART = 40_000
# Threads take whole groups of tiles unless that leaves them idle for more than this share of the time.
_IDLE_SHARE = 0.15
# A chunk's slots should fit the first cache, but a short chunk reads the caller's arrays in short runs.
_CHUNK_BYTES, _MOST_CHUNK_BYTES = 16 << 10, 256 << 10
# The table and the workspace come first among a kernel's arrays.
_FIRST_ARRAY = 2


class Launch(NamedTuple):
    """Each part adds into a copy of its own of the `shared` arrays, so that sums have a fixed order."""

    schedule: Schedule
    table: Array
    parts: int
    part_bytes: int
    shared: tuple[int, ...]


class _Dim(NamedTuple):
    """`kind` marks the steps and the lanes, whose counts depend on the chunk and the tile."""

    size: int
    outside: int
    inside: int
    kind: Move | None = None


def launch_for(
    schedules: Sequence[Schedule],
    layouts: Mapping[Any, Layout],
    symbols: Mapping[str, int],
    steps: int,
    threads: int,
    mover: int,
) -> Launch:
    """With the schedule that should end first."""
    options = [_Sharing(schedule, symbols, steps, threads) for schedule in schedules]
    sharing = min(options, key=lambda option: option.cycles)
    schedule, tiling = sharing.schedule, sharing.schedule.tiling
    open_sizes = tiling.open_sizes(symbols)
    sizes = {str(open_symbol(position)): size for position, size in enumerate(open_sizes)}
    is_saved = any(port.role in (Role.SAVE, Role.RESTORE) for port in schedule.sweep.ports)
    sizes[str(CHUNK)] = replayed_chunk(steps) if is_saved else _chunk(schedule, sizes, steps)
    part_bytes = -(-dims.substitute(schedule.workspace, sizes) // LINE) * LINE
    head = {
        Table.STEPS: steps,
        Table.CHUNK: sizes[str(CHUNK)],
        Table.GROUPS: math.prod(sharing.tiles[: sharing.split]),
        Table.GROUP_TILES: math.prod(sharing.tiles[sharing.split :]),
        Table.PART_BYTES: part_bytes,
        Table.MOVER: mover,
        Table.LANE_AXIS: sharing.size(tiling.lanes) if tiling.lanes else 0,
    }
    words, shared = [*map(head.__getitem__, sorted(head)), *_padded(sharing.tiles, MOST_TILED_AXES)], []
    for transfer in schedule.program.transfers:
        layout = layouts[transfer.port.group, transfer.port.position]
        words += (move := _move(transfer, layout, sharing, sizes))
        shared += [layout.position] if move[Move.MODE] == Mode.ADD else []
    return Launch(schedule, np.array(words + open_sizes, np.int64), sharing.parts, part_bytes, tuple(shared))


class _Sharing:
    """Threads divide the first `split` tiled axes among them."""

    def __init__(self, schedule: Schedule, symbols: Mapping[str, int], steps: int, threads: int) -> None:
        self.schedule, self.symbols, tiling = schedule, symbols, schedule.tiling
        self.tiles = [-(-self.size(axis) // (tiling.width if axis is tiling.lanes else 1)) for axis in tiling.axes]
        total = math.prod(self.tiles) * schedule.cycles(steps)
        self.parts = max(min(threads, math.prod(self.tiles), int(total / _CYCLES_PER_PART)), 1)
        for self.split in range(len(self.tiles) + 1):  # noqa: B020
            groups = math.prod(self.tiles[: self.split])
            share = math.ceil(groups / self.parts) / groups
            if share * self.parts <= 1 + _IDLE_SHARE:
                break
        self.cycles = total * share

    def size(self, axis: Axis) -> int:
        return int(dims.substitute(axis.size, self.symbols))


def _chunk(schedule: Schedule, sizes: Mapping[str, int], steps: int) -> int:
    stepped = [buffer for buffer in schedule.offsets if buffer.slots is not None]
    step_bytes = max(sum(dims.substitute(buffer.size, sizes) * buffer.itemsize for buffer in stepped), 1)
    # A sum over a chunk's steps is stored once for each chunk.
    shortest = 64 if any(nest.phase is Phase.AFTER for nest, _ in schedule.nests) else 32
    most = _MOST_CHUNK_BYTES * (8 if shortest > 32 else 1)
    longest = min(max(_CHUNK_BYTES // step_bytes, shortest), 512, most // step_bytes)
    even = math.ceil(steps / math.ceil(steps / max(longest, 4)))
    return int(-(-even // 4) * 4)


def _move(transfer: Transfer, layout: Layout, sharing: _Sharing, sizes: Mapping[str, int]) -> list[int]:
    (role, value, group, _), buffer, tiling = transfer.port, transfer.buffer, sharing.schedule.tiling
    timed = int(role in (Role.READ, Role.WRITE, Role.SAVE, Role.RESTORE))
    # Each dimension falls apart into the tiled axes that lie in it, and what is between them.
    found, tile_strides = list[_Dim](), dict[Axis, int]()
    inside = buffer.itemsize * (tiling.width if tiling.has_lanes(value) else 1)
    for dim in reversed(range(len(layout.shape) - timed)):
        stride, done = layout.strides[dim + timed], 1
        own = [(axis, axis.places[value]) for axis in tiling.axes if value in axis.places]
        cuts = [(dims.substitute(place.inner, sharing.symbols), axis) for axis, place in own if place.dim == dim]
        for inner, axis in [
            *sorted(cuts, key=lambda cut: (cut[0], sharing.size(cut[1]))),
            (layout.shape[dim + timed], None),
        ]:
            if found and found[-1].outside * found[-1].size == stride * done:
                found[-1] = found[-1]._replace(size=found[-1].size * (inner // done))
            elif inner > done:
                found.append(_Dim(inner // done, stride * done, inside))
            inside *= inner // done
            if axis is not None:
                tile_strides[axis], done = stride * inner, inner * sharing.size(axis)
    if tiling.lanes in tile_strides:
        found.append(_Dim(tiling.width, tile_strides[tiling.lanes], buffer.itemsize, Move.LANE_DIM))
        tile_strides[tiling.lanes] *= tiling.width
    if role in (Role.READ, Role.WRITE):
        pitch = dims.substitute(buffer.pitch, sizes) * buffer.itemsize
        steps = _Dim(1, layout.strides[0], pitch, Move.STEP_DIM)
        # Where a short dim runs on into the next step on both sides, the two are one long dim.
        for short in [short for short in found if short.kind is None]:
            if (short.size * short.outside, short.size * short.inside) == (steps.outside, steps.inside):
                found.remove(short)
                steps = short._replace(kind=Move.STEP_DIM)
                break
        found.append(steps)
    ordered = _ordered(found, buffer.itemsize, role.is_input, sizes[str(CHUNK)])

    lacks = [position for position, axis in enumerate(tiling.axes) if axis not in tile_strides]
    if role.is_input:
        mode = Mode.LOAD_COTANGENT if group == "cotangent" else Mode.LOAD
    elif group != "gradient":
        mode = Mode.STORE
    else:
        is_split = any(position < sharing.split and sharing.tiles[position] > 1 for position in lacks)
        mode = Mode.ADD if is_split else Mode.STORE_OR_ADD
    kinds = [dim.kind for dim in ordered]
    return [
        _FIRST_ARRAY + layout.position,
        layout.offset,
        buffer.itemsize,
        mode,
        sum(1 << position for position in lacks),
        len(ordered),
        *[kinds.index(kind) if kind in kinds else -1 for kind in (Move.STEP_DIM, Move.LANE_DIM)],
        math.prod(layout.shape) * buffer.itemsize if mode is Mode.ADD else 0,
        layout.strides[0] if role in (Role.READ, Role.WRITE) else 0,
        layout.strides[0] if role in (Role.SAVE, Role.RESTORE) else 0,
        *_padded([tile_strides.get(axis, 0) for axis in tiling.axes], MOST_TILED_AXES),
        *_padded([word for dim in ordered for word in dim[:3]], 3 * MOST_DIMS),
    ]


def _ordered(found: list[_Dim], itemsize: int, loads: bool, chunk: int) -> list[_Dim]:
    """The last dim is where the copy's target is contiguous, and the one before it where its source is."""

    def length(dim: _Dim) -> int:
        return dim.size * (chunk if dim.kind is Move.STEP_DIM else 1)

    rest = sorted([*found, *[_Dim(1, 0, 0)] * (2 - len(found))], key=lambda dim: -abs(dim.outside))
    target, source = ("inside", "outside") if loads else ("outside", "inside")
    last = max(rest, key=lambda dim: (getattr(dim, target) == itemsize, length(dim)))
    rest.remove(last)
    before = max(rest, key=lambda dim: (getattr(dim, source) == itemsize, length(dim)))
    rest.remove(before)
    return [*rest, before, last]


def _padded(words: Sequence[int], count: int) -> list[int]:
    assert len(words) <= count
    return [*words, *[0] * (count - len(words))]
