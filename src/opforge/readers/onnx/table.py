"""Every ONNX operator that is read, by name."""

from collections.abc import Mapping
from types import MappingProxyType

from opforge.readers.onnx import (
    causal,
    contrib,  # noqa: F401  (declares its operators)
    control,
    declarations,
    elementwise,
    grids,
    indexing,
    layers,
    linear_attention,
    loops,
    quantized,
    random,
    recurrent,
    reductions,
    resizing,
    sequences,
    shapes,
    signals,
    sorting,
)
from opforge.readers.onnx.site import Converter

OPERATORS: Mapping[str, Converter] = MappingProxyType(
    {
        name: converter
        for family in (
            causal,
            control,
            declarations,
            elementwise,
            grids,
            indexing,
            layers,
            linear_attention,
            loops,
            quantized,
            random,
            recurrent,
            reductions,
            resizing,
            sequences,
            shapes,
            signals,
            sorting,
        )
        for name, converter in family.CONVERTERS.items()
    }
)
