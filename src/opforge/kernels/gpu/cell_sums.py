# mypy: disable-error-code="untyped-decorator"
"""What the emitted source for a pass's sums and results calls. A position is a step of a row, in the order of `x`.

Tables may hold anything at the positions that are padding.
"""

import triton
import triton.language as tl

_BLOCK = tl.constexpr(32)


@triton.jit
def is_real(
    start: tl.tensor, offset: tl.tensor, lengths: tl.tensor, rows: tl.tensor, steps: tl.tensor, batch_major: tl.tensor
) -> tl.tensor:
    """Of the positions `start + offset`. Only `start` has 64 bits, since dividing many such numbers is slow."""
    inner = tl.where(batch_major != 0, steps, rows)
    within = (start % inner).to(tl.int32) + offset
    outer, within = (start // inner).to(tl.int32) + within // inner, within % inner
    row, time = tl.where(batch_major != 0, outer, within), tl.where(batch_major != 0, within, outer)
    return time < tl.load(lengths + row, row < rows, 0)


@triton.jit
def sum_of_outer_products(
    target: tl.tensor,
    tile: tl.tensor,
    lengths: tl.tensor,
    rows: tl.tensor,
    steps: tl.tensor,
    batch_major: tl.tensor,
    turn: tl.constexpr,
    left: tl.tensor,
    left_pitch: tl.tensor,
    height: tl.constexpr,
    tile_height: tl.constexpr,
    right: tl.tensor,
    right_pitch: tl.tensor,
    width: tl.constexpr,
    tile_width: tl.constexpr,
    dot: tl.constexpr,
) -> None:
    across = (width + tile_width - 1) // tile_width
    down = tile // across * tile_height + tl.arange(0, tile_height)
    along = (tile % across * tile_width + tl.arange(0, tile_width))[None, :]
    total = tl.full((tile_height, tile_width), 0.0, tl.float32)
    start, count = tl.program_id(1).to(tl.int64) * turn, rows.to(tl.int64) * steps
    while start < count:
        lefts, rights = left + start * left_pitch, right + start * right_pitch
        remaining = tl.minimum(count - start, turn).to(tl.int32)
        for block in tl.range(turn // _BLOCK, num_stages=1):
            offset = block * _BLOCK + tl.arange(0, _BLOCK)[:, None]
            # Masking with the lengths would make one load wait for another.
            a = tl.load(
                lefts + offset * left_pitch + down[None, :], (offset < remaining) & (down[None, :] < height), 0.0
            )
            b = tl.load(rights + offset * right_pitch + along, (offset < remaining) & (along < width), 0.0)
            real = is_real(start, offset, lengths, rows, steps, batch_major)
            a, b = tl.trans(tl.where(real, a, 0.0)), tl.where(real, b, 0.0)
            if dot == "float16":
                total = tl.dot(a.to(tl.float16), b.to(tl.float16), total)
            elif dot == "bfloat16":
                total = tl.dot(a.to(tl.bfloat16), b.to(tl.bfloat16), total)
            else:
                total = tl.dot(a, b, total, input_precision=dot)
        start += tl.num_programs(1) * turn
    tl.store(target + down[:, None].to(tl.int64) * width + along, total, (down[:, None] < height) & (along < width))


@triton.jit
def sum_of_steps(
    target: tl.tensor,
    tile: tl.tensor,
    lengths: tl.tensor,
    rows: tl.tensor,
    steps: tl.tensor,
    batch_major: tl.tensor,
    turn: tl.constexpr,
    source: tl.tensor,
    pitch: tl.tensor,
    width: tl.constexpr,
    tile_width: tl.constexpr,
) -> None:
    along = tile * tile_width + tl.arange(0, tile_width)
    total = tl.full((_BLOCK, tile_width), 0.0, tl.float32)
    start, count = tl.program_id(1).to(tl.int64) * turn, rows.to(tl.int64) * steps
    while start < count:
        lines, remaining = source + start * pitch, tl.minimum(count - start, turn).to(tl.int32)
        for block in tl.range(turn // _BLOCK, num_stages=1):
            offset = block * _BLOCK + tl.arange(0, _BLOCK)[:, None]
            line = tl.load(
                lines + offset * pitch + along[None, :], (offset < remaining) & (along[None, :] < width), 0.0
            )
            total += tl.where(is_real(start, offset, lengths, rows, steps, batch_major), line, 0.0)
        start += tl.num_programs(1) * turn
    tl.store(target + along, tl.sum(total, 0), along < width)


@triton.jit
def sum_of_splits(first: tl.tensor, wanted: tl.tensor, splits: tl.tensor, pitch: tl.tensor) -> tl.tensor:
    """Always in the same order, so that results repeat."""
    total, split = tl.load(first, wanted, 0.0), 1
    while split < splits:
        for k in tl.static_range(4):
            total += tl.load(first + (split + k) * pitch, split + k < tl.where(wanted, splits, 0), 0.0)
        split += 4
    return total
