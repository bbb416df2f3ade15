"""Every ONNX operator that is read, by name."""

from collections.abc import Mapping
from types import MappingProxyType

from opforge.readers.onnx import (
    control,
    elementwise,
    indexing,
    layers,
    loops,
    recurrent,
    reductions,
    sequences,
    shapes,
    sorting,
)
from opforge.readers.onnx.site import Converter

OPERATORS: Mapping[str, Converter] = MappingProxyType(
    {
        name: converter
        for family in (control, elementwise, indexing, layers, loops, recurrent, reductions, sequences, shapes, sorting)
        for name, converter in family.CONVERTERS.items()
    }
)
