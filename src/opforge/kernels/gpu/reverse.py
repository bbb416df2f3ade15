# mypy: disable-error-code="untyped-decorator"
"""`reverse` and `reverse_sequence`: each position of the result is copied from a position computed on the spot.

A reversed axis is a negative stride, and a sequence axis is mirrored up to each row's length. The kernels see only
words of 1 to 8 bytes, so one variant serves every dtype of a width.
"""

from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl

from opforge.core.types import Tensor
from opforge.kernels.gpu.indexing import (
    Axis,
    assert_lengths,
    block_positions,
    in_groups,
    largest_group,
    merged,
    pack,
    pack_axes,
    peel,
    size_of,
    stride_of,
    unpack,
)
from opforge.kernels.gpu.launch import ASSERTING, INTEGERS, OPTIONS, VECTOR, pointer

# Accesses per program: four for each of its 128 threads, which keeps enough loads in flight.
_BLOCK = 512
# Rows shorter than this many vectors have too few whole ones to be worth telling apart from their edges.
_SHORT_ROW = 4


def reverse(allocate: Callable[..., Tensor], x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    walk, start = _walk(x), 0
    for axis in axes:
        size, (stride,), _ = walk[axis]
        walk[axis], start = Axis(size, (-stride,), "reversed"), start + (size - 1) * stride
    return _move(x, None, allocate(x.shape), walk, start)


def reverse_sequence(
    allocate: Callable[..., Tensor], x: Tensor, lengths: Tensor, *, seq_axis: int, batch_axis: int
) -> Tensor:
    if len(lengths) and not x.numel():
        sizes = pack(lengths.stride(0), len(lengths), x.shape[seq_axis])
        _check[(triton.cdiv(len(lengths), _BLOCK),)](lengths, *sizes, BLOCK=_BLOCK, **OPTIONS, **ASSERTING)
    walk = _walk(x)
    walk[seq_axis], walk[batch_axis] = walk[seq_axis]._replace(role="steps"), walk[batch_axis]._replace(role="rows")
    return _move(x, lengths, allocate(x.shape), walk, 0)


def _walk(x: Tensor) -> list[Axis]:
    return [Axis(size, (stride,)) for size, stride in zip(x.shape, x.stride(), strict=True)]


def _move(x: Tensor, lengths: Tensor, out: Tensor, walk: Sequence[Axis], start: int) -> Tensor:
    count, width = x.numel(), x.element_size()
    if not count:
        return out
    axes = merged(walk) or [Axis(1, (1,))]
    roles = [axis.role for axis in axes]
    sequence = {"STEPS": -1, "ROWS": -1} if lengths is None else {r.upper(): roles.index(r) for r in ("steps", "rows")}
    options = OPTIONS if lengths is None else OPTIONS | ASSERTING
    lengths_stride = 0 if lengths is None else lengths.stride(0)
    if roles[0] in ("steps", "reversed") and width < VECTOR and x.is_contiguous() and x.data_ptr() % VECTOR == 0:
        lanes, steps = VECTOR // width, axes[0].size
        vectors, short = triton.cdiv(count, lanes), steps < _SHORT_ROW * lanes
        edges = vectors if short else 2 * (count // steps) + 2
        edge_blocks = triton.cdiv(edges * lanes, _BLOCK)
        # Where the last row of x goes.
        last_row = sum((axis.size - 1) * max(axis.strides[0], 0) for axis in axes[1:])
        _mirror[(edge_blocks + (0 if short else triton.cdiv(vectors, _BLOCK)),)](
            *[pointer(tensor, dtype) for dtype in (INTEGERS[width], torch.int64) for tensor in (x, out)],
            lengths,
            pack(count, start, lengths_stride, edge_blocks, last_row, short),
            pack_axes(axes),
            LANES=lanes,
            BLOCK=_BLOCK,
            **sequence,
            **options,
        )
        return out
    group = largest_group(axes, VECTOR // width, start, x.data_ptr() // width)
    word = min(group * width, 8)
    _gather[(triton.cdiv(count // group, _BLOCK),)](
        pointer(x, INTEGERS[word]),
        pointer(out, INTEGERS[word]),
        lengths,
        pack(count // group, start // group, lengths_stride),
        pack_axes(in_groups(axes, group)),
        WORDS=group * width // word,
        BLOCK=_BLOCK,
        **sequence,
        **options,
    )
    return out


@triton.jit
def _locate(
    position: tl.tensor,
    mask: tl.tensor,
    lengths: tl.tensor,
    numbers: tl.tuple,
    axes: tl.tuple,
    STEPS: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """Where a position of the result comes from, its step, and how many steps of its row are reversed.

    `STEPS` and `ROWS` index `axes`. Without lengths they are -1, and the steps are those of the innermost axis.
    """
    source, step, row = position * 0 + unpack(numbers[1]), position, position
    for k in tl.static_range(len(axes)):
        coordinate, position = peel(position, axes[k], k == len(axes) - 1)
        source += coordinate * stride_of(axes[k], 0)
        if k == STEPS or k == 0:
            step = coordinate
        if k == ROWS:
            row = coordinate
    if STEPS < 0:
        length = step * 0 + size_of(axes[0])
    else:
        length = tl.load(lengths + row * unpack(numbers[2]), mask, other=0).to(tl.int64)
        # Another program may be the one to report a bad length, and meanwhile this one must stay inside x.
        length = tl.minimum(tl.maximum(length, 0), size_of(axes[STEPS]))
        source += tl.where(step < length, length - 1 - 2 * step, 0) * stride_of(axes[STEPS], 0)
    return source, step, length


@triton.jit
def _check(lengths: tl.tensor, stride: tl.tensor, rows: tl.tensor, steps: tl.tensor, BLOCK: tl.constexpr) -> None:
    """The first programs check a block of lengths each. The numbers are packed.

    A launch that moves data has a position for every row, and so enough programs.
    """
    if tl.program_id(0).to(tl.int64) * BLOCK < unpack(rows):
        row = block_positions(tl.program_id(0), BLOCK)
        assert_lengths(tl.load(lengths + row * unpack(stride), row < unpack(rows), other=0), unpack(steps))


@triton.jit
def _gather(
    x: tl.tensor,
    out: tl.tensor,
    lengths: tl.tensor,
    numbers: tl.tuple,
    axes: tl.tuple,
    STEPS: tl.constexpr,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Any layout, in groups of `WORDS` words that stay together."""
    position = block_positions(tl.program_id(0), BLOCK)
    mask = position < unpack(numbers[0])
    source, _, _ = _locate(position, mask, lengths, numbers, axes, STEPS, ROWS)
    word = tl.arange(0, WORDS)[None, :]
    data = tl.load(x + source[:, None] * WORDS + word, mask[:, None])
    tl.store(out + position[:, None] * WORDS + word, data, mask[:, None])
    if STEPS >= 0:
        _check(lengths, numbers[2], axes[ROWS][0], axes[STEPS][0], BLOCK)


@triton.jit
def _mirror(
    x: tl.tensor,
    out: tl.tensor,
    x_words: tl.tensor,
    out_words: tl.tensor,
    lengths: tl.tensor,
    numbers: tl.tuple,
    axes: tl.tuple,
    STEPS: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The innermost axis of a contiguous tensor, in aligned vectors of 16 bytes and `LANES` elements.

    The first programs take the edges element by element: the vectors where a row starts or its reversed part ends, and
    the two that touch the tensor's incomplete last vector. The others take every remaining vector whole.
    """
    count, edge_blocks = unpack(numbers[0]), unpack(numbers[3])
    if tl.program_id(0) < edge_blocks:
        _move_edges(x, out, lengths, numbers, axes, STEPS, ROWS, LANES, BLOCK)
        if STEPS >= 0:
            _check(lengths, numbers[2], axes[ROWS][0], axes[STEPS][0], BLOCK)
    else:
        vector = block_positions(tl.program_id(0) - edge_blocks, BLOCK)
        vectors = count // LANES
        first, step, length = _locate(vector * LANES, vector < vectors, lengths, numbers, axes, STEPS, ROWS)
        backwards = step < length
        lowest = tl.where(backwards, first - (LANES - 1), first)
        whole = (vector < vectors) & (step + LANES <= tl.where(backwards, length, size_of(axes[0])))
        whole &= lowest + LANES <= vectors * LANES
        low, high = _load_unaligned(x_words, lowest * (16 // LANES), whole)
        data = tl.join(
            tl.where(backwards, _reverse_lanes(high, LANES), low), tl.where(backwards, _reverse_lanes(low, LANES), high)
        )
        tl.store(out_words + vector[:, None] * 2 + tl.arange(0, 2)[None, :], data.to(tl.int64), whole[:, None])


@triton.jit
def _move_edges(
    x: tl.tensor,
    out: tl.tensor,
    lengths: tl.tensor,
    numbers: tl.tuple,
    axes: tl.tuple,
    STEPS: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Some elements are written twice, with the same value."""
    count, last_row, short = unpack(numbers[0]), unpack(numbers[4]), unpack(numbers[5])
    position = block_positions(tl.program_id(0), BLOCK)
    if short == 0:
        edge = position // LANES
        row_start = ((edge >> 1) - 1) * size_of(axes[0])
        _, _, length = _locate(row_start, (edge >= 2) & (row_start < count), lengths, numbers, axes, STEPS, ROWS)
        point = tl.where(edge == 0, count - 1, tl.where(edge == 1, last_row + LANES, row_start + (edge & 1) * length))
        position = (point & -LANES) + (position & (LANES - 1))
    mask = position < count
    source, _, _ = _locate(position, mask, lengths, numbers, axes, STEPS, ROWS)
    tl.store(out + position, tl.load(x + source, mask), mask)


@triton.jit
def _load_unaligned(words: tl.tensor, byte: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """The 16 bytes from each offset, as two words, cut from the one or two aligned vectors that hold them."""
    pair = words + (byte >> 4)[:, None] * 2 + tl.arange(0, 2)[None, :]
    a, b = tl.split(tl.load(pair, mask[:, None], other=0).to(tl.uint64))
    c, d = tl.split(tl.load(pair + 2, (mask & (byte & 15 != 0))[:, None], other=0).to(tl.uint64))
    later = byte & 8 != 0
    a, b, c = tl.where(later, b, a), tl.where(later, c, b), tl.where(later, d, c)
    bits = ((byte & 7) * 8).to(tl.uint64)
    # Two shifts, because one of all 64 bits is undefined.
    return (a >> bits) | ((b << 1) << (63 - bits)), (b >> bits) | ((c << 1) << (63 - bits))


@triton.jit
def _reverse_lanes(word: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """A word holds half of a vector's lanes."""
    if LANES >= 4:
        word = (word >> 32) | (word << 32)
    if LANES >= 8:
        word = ((word >> 16) & 0x0000FFFF0000FFFF) | ((word & 0x0000FFFF0000FFFF) << 16)
    if LANES >= 16:
        word = ((word >> 8) & 0x00FF00FF00FF00FF) | ((word & 0x00FF00FF00FF00FF) << 8)
    return word
