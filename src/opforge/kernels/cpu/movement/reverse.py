"""Planning `reverse` and `reverse_sequence`: any rank and strides become planes of rows by lines of blocks."""

import math

import numpy as np

from opforge.core import threads
from opforge.core.plans import Call, Runner
from opforge.core.types import Array, contiguous_strides
from opforge.kernels.cpu import layouts
from opforge.kernels.cpu.layouts import SHUFFLE_BYTES, Axis, Movement, merge_axes
from opforge.kernels.cpu.runtime import processor
from opforge.kernels.cpu.runtime.launch import kernel
from opforge.kernels.cpu.runtime.memory import CACHE_LINE, aligned_bytes, allocator, workspace

# Below this many bytes per thread, waking a thread costs more than it saves.
_BYTES_PER_PART = 128 << 10
LONG_BLOCK = 256
_TILE_BYTES = 128 << 10
MIRRORED_UNITS = (1, 2, 4, 8, 16)
# Up to this many bytes, a mispredicted branch on a row's length costs more than loading the row both ways.
_SHORT_LINE = 1024
_WIDE_SHUFFLE = 64
_STAGE_BYTES = 192 << 10
_STAGE_LIMIT = 2 << 20
_WIDEST_STAGE = 512
_ONCE = Axis(1, 0, 0, 0)
_NOTHING = np.zeros(1, np.int64)


def plan_reverse(call: Call) -> Runner | str:
    (x,) = call.inputs
    if x.size == 0:
        return "there is nothing to move"
    if call.in_place:
        return "it cannot reverse in place"
    flipped = {axis % x.ndim for axis in call.attrs["axes"]}
    axes, start = _axes(call), 0
    for axis in flipped:
        size, source, target, _ = axes[axis]
        axes[axis], start = Axis(size, -source, target, 0), start + (size - 1) * source
    outer, block = _split_block(merge_axes(axes), x.itemsize, strided=False)
    *outer, rows, line = [_ONCE, _ONCE, *outer]
    method, lengths = layouts.PLAIN, _NOTHING
    if line.first < 0 and (short := _short_method(rows, forwards := line._replace(first=-line.first), block)):
        method, lengths = short, np.array([line.size], np.int64)
        start, line = start + (line.size - 1) * line.first, forwards
    move = _mover(x, method, outer, rows, line, block, start)
    return lambda x, out=None: move(x, lengths, out)


def plan_reverse_sequence(call: Call) -> Runner | str:
    x, lengths = call.inputs
    if x.size == 0:
        return "there is nothing to move"
    axes = _axes(call)
    seq_axis, batch_axis = (call.attrs[name] % x.ndim for name in ("seq_axis", "batch_axis"))
    steps, batch = axes[seq_axis], axes[batch_axis]._replace(third=1)
    first, last = sorted((seq_axis, batch_axis))
    before, between = merge_axes(axes[:first]), merge_axes(axes[first + 1 : last])
    after, block = _split_block(merge_axes(axes[last + 1 :]), x.itemsize, strided=True)
    narrow = block.first == 0 and batch.first == batch.second == block.size < CACHE_LINE
    if seq_axis < batch_axis and narrow and _stage_columns(steps.size, batch):
        method, outer, rows, line = layouts.STAGED, before + between + after, steps, batch
    elif seq_axis < batch_axis and batch.size > 1 and not call.in_place:
        method, outer, rows, line = layouts.ACROSS_LINES, before + between + after, steps, batch
    else:
        outer, line = [*before, *after, batch, *between], steps
        rows = outer.pop()
        method = layouts.SWAPPED if call.in_place else _short_method(rows, line, block) or layouts.ALONG_LINES
    move = _mover(x, method, outer, rows, line, block)
    if lengths.dtype == np.int64 and lengths.flags.c_contiguous:
        return move
    return lambda x, lengths, out=None: move(x, lengths.astype(np.int64, order="C"), out)


def _axes(call: Call) -> list[Axis]:
    x = call.inputs[0]
    targets = contiguous_strides(x.shape, x.itemsize) if call.out is None else call.out.strides
    return [Axis(*sizes, 0) for sizes in zip(x.shape, x.strides, targets, strict=True)]


def _split_block(axes: list[Axis], itemsize: int, strided: bool) -> tuple[list[Axis], Axis]:
    """Take the innermost axis as the block where it can be. A block is (bytes, 0, 0, 0), or (count, 1, its strides)."""
    if axes and axes[-1].first == axes[-1].second == itemsize:
        return axes[:-1], Axis(axes[-1].size * itemsize, 0, 0, 0)
    if axes and strided:
        return axes[:-1], Axis(axes[-1].size, 1, axes[-1].first, axes[-1].second)
    return axes, Axis(itemsize, 0, 0, 0)


def _short_method(rows: Axis, line: Axis, block: Axis) -> int | None:
    """The method for a contiguous plane of short lines, if this is one."""
    size = line.size * block.size
    if block.first or not (line.first == line.second == block.size and rows.first == rows.second == size):
        return None
    if size <= SHUFFLE_BYTES:
        return layouts.SHUFFLED
    if size <= 2 * _WIDE_SHUFFLE and can_pair():
        return layouts.PAIRED
    return layouts.BLENDED if size <= _SHORT_LINE and block.size in MIRRORED_UNITS and rows.size > 1 else None


def can_pair() -> bool:
    return processor.widest_shuffle(processor.vector_unit().register_bytes) == _WIDE_SHUFFLE


def _stage_columns(steps: int, batch: Axis) -> int:
    """How many columns to stage at a time; 0 where the stage would be large, or a large part of the input."""
    size = min(max(_STAGE_BYTES // steps // CACHE_LINE, 1) * CACHE_LINE, _WIDEST_STAGE, batch.size * batch.first // 8)
    return size // batch.first if size >= CACHE_LINE and size * steps <= _STAGE_LIMIT else 0


def _shuffle_orders(steps: int, width: int, lines: int) -> Array:
    """For each length, the byte order that reverses that many steps of each of `lines` lines."""
    orders = np.tile(np.arange(SHUFFLE_BYTES, dtype=np.uint8), (steps + 1, 1))
    for length, order in enumerate(orders):
        blocks = order[: lines * steps * width].reshape(lines, steps, width)
        blocks[:, :length] = blocks[:, :length][:, ::-1]
    return orders


def _pair_orders(steps: int, width: int) -> Array:
    """For each length, where the first and the last register of a reversed line find their bytes in those two.

    A line of up to one register lies at the end of the first, and goes to its start.
    """
    size, lengths, step = steps * width, np.arange(steps + 1)[:, None], np.arange(steps)
    sources = np.where(step < lengths, lengths - 1 - step, step)
    places = (sources[..., None] * width + np.arange(width)).reshape(-1, size)
    orders = aligned_bytes(len(places) * 2 * _WIDE_SHUFFLE, np.zeros).reshape(-1, 2, _WIDE_SHUFFLE)
    if size <= _WIDE_SHUFFLE:
        orders[:, 0, :size] = places + (_WIDE_SHUFFLE - size)
    else:
        places[places >= _WIDE_SHUFFLE] += 2 * _WIDE_SHUFFLE - size
        orders[:, 0], orders[:, 1] = places[:, :_WIDE_SHUFFLE], places[:, -_WIDE_SHUFFLE:]
    return orders


def _mirror_order(width: int, shuffle: int) -> Array:
    """The byte order that brings the last whole blocks of a shuffle to its front, reversed; then their bytes in all."""
    order = [shuffle - (index + 1) * width + byte for index in range(shuffle // width) for byte in range(width)]
    return np.array([*order, *[0] * (shuffle - len(order)), len(order)], np.uint8)


def block_variant(width: int) -> tuple[str, int]:
    """The kind and unit of the kernel for solid blocks of this many bytes."""
    unit = 1 << (width.bit_length() - 1)
    return ("long", 1) if width >= LONG_BLOCK else ("exact" if unit == width else "pair", unit)


def _mover(x: Array, method: int, outer: list[Axis], rows: Axis, line: Axis, block: Axis, start: int = 0) -> Runner:
    outer = [axis for axis in outer if axis.size != 1]
    kind, unit = ("strided", x.itemsize) if block.first else block_variant(block.size)
    batch, stage_pitch, extra, register = 0, 0, _NOTHING, processor.vector_unit().register_bytes
    if method == layouts.SHUFFLED:
        kind, unit, batch = "exact", 1, 1 if rows.third else SHUFFLE_BYTES // rows.first
        extra = _shuffle_orders(line.size, block.size, batch)
    elif method == layouts.PAIRED:
        kind, unit, extra = "exact", 1, _pair_orders(line.size, block.size)
    elif method == layouts.BLENDED:
        extra = np.repeat(np.array([0xFF, 0], np.uint8), rows.first)
        register = register if rows.first >= register else SHUFFLE_BYTES
    elif method == layouts.ACROSS_LINES:
        dense = kind != "strided" and line.first == block.size < _WIDEST_STAGE
        batch = max(_TILE_BYTES // rows.size, _WIDEST_STAGE) // block.size if dense else line.size
    elif method == layouts.STAGED:
        batch = _stage_columns(rows.size, line)
        # An odd number of cache lines spreads a column over all cache sets.
        stage_pitch = (-(-batch * block.size // CACHE_LINE) | 1) * CACHE_LINE
    elif kind == "pair":
        extra = _mirror_order(block.size, processor.widest_shuffle(register))
    planes = math.prod(axis.size for axis in outer)
    sizes = Movement(len(outer), planes, start, *rows, *line[:3], block.size, *block[2:], batch, stage_pitch)
    plan = layouts.as_array(sizes, *outer)
    code = kernel("reverse.reversal", method, kind, unit, register)
    most_parts, serial = max(x.nbytes // _BYTES_PER_PART, 1), code.serial

    allocate = allocator(x.shape, x.dtype)
    stage_bytes = rows.size * stage_pitch
    if stage_bytes:
        most_parts = min(most_parts, line.size // (4 * batch))

    def move(x: Array, lengths: Array, out: Array | None = None) -> Array:
        if out is None:
            out = allocate()
        if most_parts == 1 and not stage_bytes:
            serial((plan, x, out, lengths, extra))
        else:
            pool = threads.get_num_threads()
            parts = min(pool, most_parts)
            space = workspace("scratch", parts * stage_bytes) if stage_bytes else extra
            code.run((plan, x, out, lengths, space), parts, pool)
        return out

    return move
