"""Every kernel that a planner can ask for, so that they can be compiled ahead of time."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from opforge.compiler.llvm.staged import loops_source
from opforge.compiler.staged.program import program_for
from opforge.core import dtypes
from opforge.core.types import TensorType
from opforge.kernels.cpu import layouts
from opforge.kernels.cpu.movement import cross, reverse
from opforge.kernels.cpu.recurrent import viterbi
from opforge.kernels.cpu.runtime import bindings, cache, processor
from opforge.kernels.cpu.runtime.memory import CACHE_LINE
from opforge.ops.recurrent.built_in import GRU, LSTM, RNN


def _built_in_loops(element: str, lanes: int) -> set[str]:
    """Neither sizes nor biases change a cell's source."""
    options: list[Any] = [(RNN, {"activation": name}, ()) for name in ("tanh", "relu")]
    options += [(GRU, {"reset_after": after}, ()) for after in (True, False)]
    options += [(LSTM, {}, ()), (LSTM, {}, ("w_hr",))]
    texts = set()
    for layer, attrs, more in options:
        given = ("x", "w_ih", "w_hh", *more)
        program = program_for(
            layer.cell(dict.fromkeys(given, TensorType(element, (1, 2, 3))), {"given": given, **attrs})
        )
        assert not isinstance(program, str)
        texts |= {loops_source(program, backward, element, lanes).text for backward in (False, True)}
    return texts


def variants() -> Iterator[tuple[Any, ...]]:
    """The arguments of `launch.kernel`."""
    unit = processor.vector_unit()
    for element in ("float32", "float64"):
        for name in ("forward.forward", "backward.backward", "weights.pack", "weights.finish"):
            yield name, element, unit
        yield "products.packed", element, unit
        yield "products.by_rows", element, unit
        yield "products.by_columns", element, element, unit
        for text in _built_in_loops(element, unit.panel_bytes // dtypes.as_dtype(element).itemsize):
            yield cache.GENERATED, text
    for element in viterbi.ELEMENTS:
        yield "viterbi.viterbi", element
    yield "products.by_columns", "float32", "int8", unit
    yield from [(name, unit, processor.byte_products(unit)) for name in ("products.packed_int8", "int8.pack")]
    if processor.multiplies_bfloat16(unit):
        yield from (("products.packed", "bfloat16", unit), ("bfloat16.pack", unit))
        yield from (("bfloat16.converter", "bfloat16", "float32"), ("bfloat16.converter", "float32", "bfloat16"))
        yield "products.by_columns", "float32", "bfloat16", unit
    yield ("pool.pool",)
    solid = sorted({reverse.block_variant(width) for width in range(1, reverse.LONG_BLOCK + 1)})
    strided = [("strided", size) for size in (1, 2, 4, 8, 16)]
    for method, blocks in (
        (layouts.PLAIN, solid),
        (layouts.ALONG_LINES, solid + strided),
        (layouts.ACROSS_LINES, solid + strided),
        (layouts.SWAPPED, solid + strided),
        (layouts.STAGED, sorted(set(map(reverse.block_variant, range(1, CACHE_LINE))))),
        (layouts.SHUFFLED, [("exact", 1)]),
        (layouts.PAIRED, [("exact", 1)] if reverse.can_pair() else []),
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
    kernels = [
        (
            " ".join(part for part in variant if isinstance(part, str) and "\n" not in part),
            functools.partial(cache.store, *variant),
        )
        for variant in variants()
    ]
    return [("bindings", bindings.object_code), *kernels]
