# mypy: disable-error-code="untyped-decorator"
"""`cross`: one kernel for contiguous points, and one for any other layout."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from opforge.core.types import Tensor
from opforge.kernels.gpu.indexing import (
    Axis,
    block_positions,
    in_groups,
    largest_group,
    merged,
    pack,
    pack_axes,
    peel,
    stride_of,
    unpack,
)
from opforge.kernels.gpu.launch import INTEGERS, OPTIONS, VECTOR, pointer
from opforge.ops.cross import axis_from_end

# Groups per program of the strided kernel: one for each of its 128 threads, which has six loads in flight.
_BLOCK = 128
# Elements per program of the interleaved kernel, and how many of them make whole points and whole vectors.
_TILE = 1024
_USED = _TILE - _TILE % (3 * VECTOR)


def cross(allocate: Callable[..., Tensor], a: Tensor, b: Tensor, *, axis: int | None) -> Tensor:
    axis = axis_from_end(a.shape, b.shape, axis)
    if a.shape != b.shape:
        a, b = torch.broadcast_tensors(a, b)  # type: ignore[no-untyped-call]
    out = allocate(a.shape)
    count, width, parts = out.numel(), out.element_size(), 1 + out.is_complex()
    if not count:
        return out
    # Signed and unsigned integers wrap to the same bits.
    dtype = out.dtype.to_real() if out.is_complex() or out.is_floating_point() else INTEGERS[width]
    pointers = [pointer(x, dtype) for x in (a, b, out)]
    if parts == 1 and out.stride(axis) == 1 and a.is_contiguous() and b.is_contiguous():
        grid = (triton.cdiv(count, _USED),)
        _interleaved[grid](*pointers, pack(count), TILE=_TILE, USED=_USED, **OPTIONS)
        return out
    walk = [Axis(size, (a.stride(k), b.stride(k), out.stride(k))) for k, size in enumerate(out.shape)]
    components = walk.pop(axis)
    axes = merged(walk) or [Axis(1, (1, 1, 1))]
    group = largest_group(axes, VECTOR // width, *components.strides, a.data_ptr() // width, b.data_ptr() // width)
    groups = count // 3 // group
    _strided[(triton.cdiv(groups, _BLOCK),)](
        *pointers,
        pack(groups, *[stride // group for stride in components.strides]),
        pack_axes(in_groups(axes, group)),
        LANES=group * parts,
        COMPLEX=parts == 2,
        BLOCK=_BLOCK,
        **OPTIONS,
    )
    return out


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    data = tl.load(pointers, mask, other=0)
    if data.dtype == tl.float16 or data.dtype == tl.bfloat16:
        data = data.to(tl.float32)
    return data


@triton.jit
def _times(u: tl.tensor, v: tl.tensor, COMPLEX: tl.constexpr) -> tl.tensor:
    """Complex numbers are neighbouring lanes: real, then imaginary."""
    if COMPLEX:
        p, q = tl.split(tl.reshape(u, (u.shape[0], u.shape[1] // 2, 2)))
        r, s = tl.split(tl.reshape(v, (u.shape[0], u.shape[1] // 2, 2)))
        product = tl.reshape(tl.join(p * r - q * s, p * s + q * r), u.shape)
    else:
        product = u * v
    return product


@triton.jit
def _strided(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    numbers: tl.tuple,
    axes: tl.tuple,
    LANES: tl.constexpr,
    COMPLEX: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Any layout, broadcasting included, in groups of `LANES` numbers that are neighbours in all three tensors."""
    position = block_positions(tl.program_id(0), BLOCK)
    mask = (position < unpack(numbers[0]))[:, None]
    in_a, in_b, in_out = position * 0, position * 0, position * 0
    for k in tl.static_range(len(axes)):
        coordinate, position = peel(position, axes[k], k == len(axes) - 1)
        in_a += coordinate * stride_of(axes[k], 0)
        in_b += coordinate * stride_of(axes[k], 1)
        in_out += coordinate * stride_of(axes[k], 2)
    a0, a1, a2 = _components(a, in_a, unpack(numbers[1]), LANES)
    b0, b1, b2 = _components(b, in_b, unpack(numbers[2]), LANES)
    out0, out1, out2 = _components(out, in_out, unpack(numbers[3]), LANES)
    u0, u1, u2 = _load(a0, mask), _load(a1, mask), _load(a2, mask)
    v0, v1, v2 = _load(b0, mask), _load(b1, mask), _load(b2, mask)
    tl.store(out0, _times(u1, v2, COMPLEX) - _times(u2, v1, COMPLEX), mask)
    tl.store(out1, _times(u2, v0, COMPLEX) - _times(u0, v2, COMPLEX), mask)
    tl.store(out2, _times(u0, v1, COMPLEX) - _times(u1, v0, COMPLEX), mask)


@triton.jit
def _components(x: tl.tensor, group: tl.tensor, stride: tl.tensor, LANES: tl.constexpr) -> tl.tuple:
    first = x + group[:, None] * LANES + tl.arange(0, LANES)[None, :]
    return first, first + stride * LANES, first + stride * 2 * LANES


@triton.jit
def _interleaved(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, numbers: tl.tuple, TILE: tl.constexpr, USED: tl.constexpr
) -> None:
    """Contiguous points, x y z x y z. Memory is read and written in order, and components meet on the chip."""
    start, lane = tl.program_id(0).to(tl.int64) * USED, tl.arange(0, TILE)
    left = unpack(numbers[0]) - start
    # Accesses are wide only under a mask that is known to cut between vectors, which the last tile's may not.
    if left >= USED:
        _tile(a + start, b + start, out + start, lane, lane < USED, USED)
    else:
        _tile(a + start, b + start, out + start, lane, lane < left, USED)


@triton.jit
def _tile(a: tl.tensor, b: tl.tensor, out: tl.tensor, lane: tl.tensor, mask: tl.tensor, USED: tl.constexpr) -> None:
    u, v = _load(a + lane, mask), _load(b + lane, mask)
    following = tl.minimum(tl.where(lane % 3 == 2, lane - 2, lane + 1), USED)
    # Each lane computes the component before its own, and then takes its own from the lane that follows.
    before = u * tl.gather(v, following, 0) - tl.gather(u, following, 0) * v
    tl.store(out + lane, tl.gather(before, following, 0), mask)
