# mypy: disable-error-code="untyped-decorator"
"""What the emitted source for the start of a pass calls. The programs of a row share each job, `block` by `block`."""

import triton
import triton.language as tl

from opforge.kernels.gpu.indexing import assert_lengths

_WIDEST = tl.constexpr(128)


@triton.jit
def copy_lines(
    target: tl.tensor,
    source: tl.tensor,
    is_given: tl.tensor,
    outer_stride: tl.tensor,
    inner_stride: tl.tensor,
    unit_stride: tl.tensor,
    lines: tl.tensor,
    outer: tl.tensor,
    inner: tl.tensor,
    parts: tl.tensor,
    pitch: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """From an array [outer, inner, parts * width], which repeats if there are more `lines`, or else from zeros."""
    across, start = (width + _WIDEST - 1) // _WIDEST, tl.program_id(0).to(tl.int64)
    while start // across * (block // _WIDEST) < lines:
        line = start // across * (block // _WIDEST) + tl.arange(0, block // _WIDEST)[:, None]
        unit = start % across * _WIDEST + tl.arange(0, _WIDEST)[None, :]
        first = line // parts // inner % outer * outer_stride + line // parts % inner * inner_stride
        at, inside = first + (line % parts * width + unit) * unit_stride, (line < lines) & (unit < width)
        tl.store(target + line * pitch + unit, tl.load(source + at, inside & (is_given != 0), 0.0), inside)
        start += tl.num_programs(0)


@triton.jit
def copy_flat(target: tl.tensor, source: tl.tensor, size: tl.constexpr, block: tl.constexpr) -> None:
    start = tl.program_id(0).to(tl.int64) * block
    while start < size:
        at = start + tl.arange(0, block)
        tl.store(target + at, tl.load(source + at, at < size), at < size)
        start += tl.num_programs(0) * block


@triton.jit
def clear_flags(flags: tl.tensor, count: tl.tensor, pitch: tl.constexpr) -> None:
    start = tl.program_id(0).to(tl.int64) * _WIDEST
    while start < count:
        at = start + tl.arange(0, _WIDEST)
        tl.store(flags + at * pitch, 0, at < count)
        start += tl.num_programs(0) * _WIDEST


@triton.jit
def take_lengths(
    target: tl.tensor, given: tl.tensor, stride: tl.tensor, rows: tl.tensor, steps: tl.tensor, block: tl.constexpr
) -> None:
    """A negative `stride` stands for full rows. A bad length fails an assertion, and is still kept within its axis."""
    start = tl.program_id(0).to(tl.int64) * block
    while start < rows:
        row = start + tl.arange(0, block)
        found = tl.load(given + row * stride, (row < rows) & (stride >= 0), 0).to(tl.int64)
        assert_lengths(found, steps)
        tl.store(target + row, tl.where(stride >= 0, tl.minimum(tl.maximum(found, 0), steps), steps), row < rows)
        start += tl.num_programs(0) * block
