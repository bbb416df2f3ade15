"""Places in one block of memory for buffers that are in use at different times."""

from collections.abc import Iterable

from opforge.compiler.ir.nodes import Buffer
from opforge.core.dims import Size

LINE = 64


def in_lines(size: Size) -> Size:
    return (size + LINE - 1) // LINE * LINE


def first_fit(lives: Iterable[tuple[Buffer, int, int]], start: int) -> tuple[dict[Buffer, int], int]:
    """The offsets from `start` on, and their end. `lives` has each buffer's first and last use, sorted by the first."""
    offsets, taken, end = {}, list[tuple[int, int, int]](), start
    for buffer, first, last in lives:
        taken, place, size = sorted(own for own in taken if own[2] >= first), start, int(in_lines(buffer.nbytes))
        for low, high, _ in taken:
            place = high if place + size > low and place < high else place
        taken.append((place, place + size, last))
        offsets[buffer], end = place, max(end, place + size)
    return offsets, end
