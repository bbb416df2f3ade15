"""Without `jax_enable_x64`, JAX holds no 64-bit numbers. A loop's body may still compute with them."""

import functools
from collections.abc import Sequence

from opforge import ops
from opforge.arrays.places import NARROWED, Place
from opforge.core.dtypes import DType, as_dtype
from opforge.core.replay import replay
from opforge.core.types import Tensor, TensorType
from opforge.ops.loops import LoopBody


def as_stored(body: LoopBody, place: Place) -> LoopBody:
    """The body, taking and returning the dtypes that JAX holds."""
    is_stored = all(place.stored(x.dtype) == x.dtype for x in (*body.graph.inputs, *body.graph.outputs))
    return body if is_stored else _narrowed(body)


@functools.lru_cache(maxsize=64)
def _narrowed(body: LoopBody) -> LoopBody:
    def step(*groups: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip([x for group in groups for x in group], body.graph.inputs, strict=True)
        return [ops.astype(y, _narrow(y.dtype)) for y in replay(body.graph, [ops.astype(x, v.dtype) for x, v in pairs])]

    states, slices, constants = body.grouped([TensorType(_narrow(x.dtype), x.shape) for x in body.graph.inputs])
    return LoopBody.trace(step, states, slices, constants)


def _narrow(dtype: DType) -> DType:
    return as_dtype(NARROWED.get(dtype.name, dtype))
