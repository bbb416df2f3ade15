"""Planning `cross`: any rank, strides and broadcasting become lines of three-vectors."""

import math

from opforge.core import dtypes
from opforge.core.plans import Call, Runner
from opforge.core.types import Array, contiguous_strides
from opforge.kernels.cpu import layouts
from opforge.kernels.cpu.layouts import Axis, Crossing, merge_axes
from opforge.kernels.cpu.runtime import processor
from opforge.kernels.cpu.runtime.launch import kernel
from opforge.kernels.cpu.runtime.memory import allocator
from opforge.ops.cross import axis_from_end

_BYTES_PER_PART = 96 << 10
# Shorter lines never reach a vectorised loop, so they share the general kernel.
_SHORT_LINE = 8
# Strides along a line of a, b and the result that have a kernel of their own; 0 is a broadcast input.
INTERLEAVED = ((3, 3, 3), (3, 0, 3), (0, 3, 3))
PLANAR = ((1, 1, 1), (1, 0, 1), (0, 1, 1))


def element_name(dtype: dtypes.DType) -> str:
    """Signed and unsigned integers wrap to the same bits, so they share kernels."""
    return f"uint{8 * dtype.itemsize}" if dtype.kind == "i" else dtypes.name_of(dtype)


def can_convert(element: str) -> bool:
    return element != "float16" or not processor.host().is_x86 or processor.host().has("f16c")


def plan_cross(call: Call) -> Runner | str:
    a, b = call.inputs
    shape = tuple([int(size) for size in call.outputs[0].shape or ()])
    element = element_name(a.dtype)
    if 0 in shape:
        return "there is nothing to compute"
    if not can_convert(element):
        return "this processor cannot convert float16"
    if call.in_place:
        return "vectorised loops would fall back to one element at a time"
    out_strides = contiguous_strides(shape, a.itemsize) if call.out is None else call.out.strides
    strides = [*(_broadcast_strides(x, len(shape)) for x in (a, b)), out_strides]
    if any(stride % a.itemsize for each in strides for stride in each):
        return "a stride is not a whole number of elements"
    axes = [Axis(size, *(stride // a.itemsize for stride in each)) for size, *each in zip(shape, *strides, strict=True)]
    components = axes.pop(axis_from_end(a.shape, b.shape, call.attrs["axis"]))[1:]
    *outer, line = merge_axes(axes) or [Axis(1, 0, 0, 0)]
    interleaved = line.size >= _SHORT_LINE and components == (1, 1, 1) and line[1:] in INTERLEAVED
    steps = line[1:] if interleaved or (line.size >= _SHORT_LINE and line[1:] in PLANAR) else None
    code = kernel("cross.cross", element, steps, interleaved)
    plan = layouts.as_array(Crossing(len(outer), math.prod(axis.size for axis in outer), *line, *components), *outer)
    most_parts, serial = math.prod(shape) * a.itemsize // _BYTES_PER_PART, code.serial
    allocate = allocator(shape, a.dtype)

    def run(a: Array, b: Array, out: Array | None = None) -> Array:
        if out is None:
            out = allocate()
        if most_parts > 1:
            code.spread((plan, a, b, out), most_parts)
        else:
            serial((plan, a, b, out))
        return out

    return run


def _broadcast_strides(x: Array, rank: int) -> tuple[int, ...]:
    return (0,) * (rank - x.ndim) + tuple([s if size > 1 else 0 for size, s in zip(x.shape, x.strides, strict=True)])
