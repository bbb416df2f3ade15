"""Planning `reverse` and `reverse_sequence`: any rank and strides become planes of rows by lines of blocks."""

import functools
import math
from collections.abc import Callable

import numpy as np

from opforge.core import threads
from opforge.core.plans import Call, Runner
from opforge.core.types import Array
from opforge.kernels.cpu import layouts, processor
from opforge.kernels.cpu.launch import CACHE_LINE, kernel, workspace
from opforge.kernels.cpu.layouts import SHUFFLE_BYTES, Axis, Movement, merge_axes
from opforge.kernels.cpu.results import allocator, contiguous_strides

# Below this many bytes per thread, waking a thread costs more than it saves.
_BYTES_PER_PART = 128 << 10
LONG_BLOCK = 64
_STAGE_BYTES = 192 << 10
_STAGE_LIMIT = 2 << 20
_WIDEST_STAGE = 512
_ONCE = Axis(1, 0, 0, 0)
_NOTHING = np.zeros(1, np.int64)


def plan_reverse(call: Call) -> Runner | str:
    (x,) = call.inputs
    if x.size == 0:
        return "there is nothing to move"
    flipped = {axis % x.ndim for axis in call.attrs["axes"]}
    axes, start = _axes(call), 0
    for axis in flipped:
        size, source, target, _ = axes[axis]
        axes[axis], start = Axis(size, -source, target, 0), start + (size - 1) * source
    outer, block = _split_block(merge_axes(axes), x.itemsize, strided=False)
    *outer, rows, line = [_ONCE, _ONCE, *outer]
    method, lengths = layouts.PLAIN, _NOTHING
    if line.first < 0 and _fits_a_shuffle(rows, forwards := line._replace(first=-line.first), block):
        method, lengths = layouts.SHUFFLED, np.array([line.size], np.int64)
        start, line = start + (line.size - 1) * line.first, forwards
    move, allocate = _mover(x, method, outer, rows, line, block, start), allocator(x.shape, x.dtype)
    if call.out is not None:
        return "it cannot reverse in place" if call.in_place else lambda x, out: move(x, lengths, out)
    return lambda x: move(x, lengths, allocate())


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
    narrow = block.first == 0 and batch.first == batch.second == block.size < LONG_BLOCK
    if seq_axis < batch_axis and narrow and _stage_columns(steps.size, batch):
        method, outer, rows, line = layouts.STAGED, before + between + after, steps, batch
    elif seq_axis < batch_axis and batch.size > 1 and not call.in_place:
        method, outer, rows, line = layouts.ACROSS_LINES, before + between + after, steps, batch
    else:
        outer, line = [*before, *after, batch, *between], steps
        rows = outer.pop()
        method = layouts.SHUFFLED if _fits_a_shuffle(rows, line, block) else layouts.ALONG_LINES
        method = layouts.SWAPPED if call.in_place else method
    move = _mover(x, method, outer, rows, line, block)
    if lengths.dtype != np.int64 or not lengths.flags.c_contiguous:
        move = functools.partial(_with_plain_lengths, move)
    if call.out is not None:
        return move
    allocate = allocator(x.shape, x.dtype)
    return lambda x, lengths: move(x, lengths, allocate())


def _with_plain_lengths(move: Callable[..., Array], x: Array, lengths: Array, out: Array) -> Array:
    return move(x, lengths.astype(np.int64, order="C"), out)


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


def _fits_a_shuffle(rows: Axis, line: Axis, block: Axis) -> bool:
    dense = block.first == 0 and line.first == line.second == block.size
    return dense and rows.first == rows.second == line.size * block.size <= SHUFFLE_BYTES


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


def block_variant(width: int) -> tuple[str, int]:
    """The kind and unit of the kernel for solid blocks of this many bytes."""
    unit = 1 << (width.bit_length() - 1)
    return ("long", 1) if width >= LONG_BLOCK else ("exact" if unit == width else "pair", unit)


def _mover(
    x: Array, method: int, outer: list[Axis], rows: Axis, line: Axis, block: Axis, start: int = 0
) -> Callable[[Array, Array, Array], Array]:
    outer = [axis for axis in outer if axis.size != 1]
    kind, unit = ("strided", x.itemsize) if block.first else block_variant(block.size)
    batch, stage_pitch, extra = 0, 0, _NOTHING
    if method == layouts.SHUFFLED:
        kind, unit, batch = "exact", 1, 1 if rows.third else SHUFFLE_BYTES // rows.first
        extra = _shuffle_orders(line.size, block.size, batch)
    elif method == layouts.STAGED:
        batch = _stage_columns(rows.size, line)
        # An odd number of cache lines spreads a column over all cache sets.
        stage_pitch = (-(-batch * block.size // CACHE_LINE) | 1) * CACHE_LINE
    planes = math.prod(axis.size for axis in outer)
    sizes = Movement(len(outer), planes, start, *rows, *line[:3], block.size, *block[2:], batch, stage_pitch)
    plan = layouts.as_array(sizes, *outer)
    code = kernel("reverse.reversal", method, kind, unit, processor.vector_unit().register_bytes)
    most_parts, serial = max(x.nbytes // _BYTES_PER_PART, 1), code.serial

    def small(x: Array, lengths: Array, out: Array) -> Array:
        serial((plan, x, out, lengths, extra))
        return out

    def large(x: Array, lengths: Array, out: Array) -> Array:
        code.spread((plan, x, out, lengths, extra), most_parts)
        return out

    def staged(x: Array, lengths: Array, out: Array) -> Array:
        team = threads.get_num_threads()
        parts = min(team, most_parts, line.size // (4 * batch))
        code.run((plan, x, out, lengths, workspace("scratch", parts * rows.size * stage_pitch)), parts, team)
        return out

    return staged if method == layouts.STAGED else small if most_parts == 1 else large
