"""Every kernel that a planner can ask for, so that they can be compiled ahead of time."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from opforge.core import dtypes
from opforge.kernels.cpu import cache, cross, layouts, processor, reverse
from opforge.kernels.cpu.launch import CACHE_LINE


def variants() -> Iterator[tuple[Any, ...]]:
    """The arguments of `launch.kernel`."""
    unit = processor.vector_unit()
    for element in ("float32", "float64"):
        for name in ("recurrent_forward.pack", "recurrent_backward.pack", "recurrent_backward.finish"):
            yield name, element, unit
        for cell in ("gru", "gru_reset_before", "lstm"):
            yield "recurrent_forward.forward", cell, element, unit
            yield "recurrent_backward.backward", cell, element, unit
    solid = sorted({reverse.block_variant(width) for width in range(1, reverse.LONG_BLOCK + 1)})
    strided = [("strided", size) for size in (1, 2, 4, 8, 16)]
    for method, blocks in (
        (layouts.PLAIN, solid),
        (layouts.ALONG_LINES, solid + strided),
        (layouts.ACROSS_LINES, solid + strided),
        (layouts.SWAPPED, solid + strided),
        (layouts.STAGED, sorted(set(map(reverse.block_variant, range(1, CACHE_LINE))))),
        (layouts.SHUFFLED, [("exact", 1)]),
    ):
        for block in blocks:
            yield "reverse.reversal", method, *block, unit.register_bytes
    for size in reverse.MIRRORED_UNITS:
        for register in sorted({layouts.SHUFFLE_BYTES, unit.register_bytes}):
            yield "reverse.reversal", layouts.BLENDED, "exact", size, register
    elements = {cross.element_name(dtypes.as_dtype(name)) for name in dtypes.NUMERIC}
    for element in sorted(filter(cross.can_convert, elements)):
        for steps in (None, *cross.PLANAR, *cross.INTERLEAVED):
            yield "cross.cross", element, steps, steps in cross.INTERLEAVED


def tasks() -> list[tuple[str, Callable[[], object]]]:
    """A label and a function that compiles and stores it, for each kernel."""
    return [
        (" ".join(part for part in variant if isinstance(part, str)), functools.partial(cache.store, *variant))
        for variant in variants()
    ]
