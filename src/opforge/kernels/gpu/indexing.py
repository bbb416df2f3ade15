# mypy: disable-error-code="untyped-decorator"
"""From a position in a contiguous result to offsets in strided inputs, on the host and in a kernel.

Triton compiles a variant of a kernel for each integer argument that is 1, is a multiple of 16, or needs 64 bits, and
cannot be told otherwise for those inside a tuple. Sizes therefore travel packed into a form that is none of the first
two and always the third, so that no size is a reason to recompile.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

_BIAS = tl.constexpr(2**62)
# Division by multiplication is exact for positions below 2 ** _POSITION_BITS.
_POSITION_BITS = tl.constexpr(56)


class Axis(NamedTuple):
    """An axis of the result, with each operand's stride along it. One that has a `role` is never merged away."""

    size: int
    strides: tuple[int, ...]
    role: str = ""


def merged(axes: Sequence[Axis]) -> list[Axis]:
    """The fewest axes that walk the operands in the same order, innermost first."""
    result: list[Axis] = []
    for axis in reversed(axes):
        if axis.size == 1 and not axis.role:
            continue
        inner = result[-1] if result else None
        if inner and not (axis.role or inner.role) and axis.strides == tuple([s * inner.size for s in inner.strides]):
            result[-1] = inner._replace(size=inner.size * axis.size)
        else:
            result.append(axis)
    return result


def in_groups(axes: Sequence[Axis], group: int) -> list[Axis]:
    """The same walk, counted in groups of neighbouring elements of the innermost axis."""
    first, *others = axes
    grouped = [axis._replace(strides=tuple([stride // group for stride in axis.strides])) for axis in others]
    return [first._replace(size=first.size // group), *grouped]


def largest_group(axes: Sequence[Axis], limit: int, *offsets: int) -> int:
    """The most elements, a power of 2 up to `limit`, that lie together and aligned in every operand at every step."""
    first, *others = axes
    if first.role or set(first.strides) != {1}:
        return 1
    bits = limit | first.size
    for count in (*offsets, *(stride for axis in others for stride in axis.strides)):
        bits |= count
    return bits & -bits


def pack(*numbers: int) -> tuple[int, ...]:
    return tuple([_BIAS.value + 2 * number + 1 for number in numbers])


def pack_axes(axes: Sequence[Axis]) -> tuple[tuple[int, ...], ...]:
    """Each axis as its size, the multiplier and shift that divide by it, and its strides."""
    packed = []
    for size, strides, _ in axes:
        shift = (size - 1).bit_length()
        packed.append(pack(size, -(-(1 << (_POSITION_BITS.value + shift)) // size), shift, *strides))
    return tuple(packed)


@triton.jit
def unpack(number: tl.tensor) -> tl.tensor:
    return (number - _BIAS) >> 1


@triton.jit
def size_of(axis: tl.tuple) -> tl.tensor:
    return unpack(axis[0])


@triton.jit
def stride_of(axis: tl.tuple, OPERAND: tl.constexpr) -> tl.tensor:
    return unpack(axis[3 + OPERAND])


@triton.jit
def peel(position: tl.tensor, axis: tl.tuple, OUTERMOST: tl.constexpr) -> tl.tuple:
    """The coordinate along `axis`, and the position among the axes outside it. A GPU has no divide instruction."""
    if OUTERMOST:
        outer = position * 0
    else:
        high = tl.umulhi((position << (64 - _POSITION_BITS)).to(tl.uint64), unpack(axis[1]).to(tl.uint64))
        outer = high.to(tl.int64) >> unpack(axis[2])
    return position - outer * size_of(axis), outer


@triton.jit
def block_positions(block: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return block.to(tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def assert_lengths(lengths: tl.tensor, steps: tl.tensor) -> None:
    """A device-side assertion, for a launch with `ASSERTING`. It is on a scalar, which the interpreter tests too."""
    # The cast makes the largest unsigned values negative.
    wide = lengths.to(tl.int64)
    assert tl.max(((wide < 0) | (wide > steps)).to(tl.int32)) == 0, "opforge: a length is outside its sequence axis"
