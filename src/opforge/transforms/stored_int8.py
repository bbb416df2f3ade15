"""Finding the int8 matrix that a constant was widened from.

    transpose(astype(bytes) * scales)    gives    Int8(transpose(bytes), ones, column_scales=scales)

Exporters and readers cut, join and transpose weights, so the same moves are made on the bytes and on each scale.
"""

from typing import Any, NamedTuple

import numpy as np

from opforge.core import plans
from opforge.core.graph import Value
from opforge.core.operator import Trait
from opforge.core.recipes import Step
from opforge.core.types import Array
from opforge.ops.recurrent.quantized import Int8

# A row's scale and a column's.
_FACTORS = 2


class _Product(NamedTuple):
    """Bytes times factors, all of one shape."""

    values: Array
    factors: tuple[Array, ...]

    def part(self, position: int) -> Array:
        parts = (self.values, *self.factors)
        return parts[position] if position < len(parts) else np.broadcast_to(np.float32(1), self.values.shape)


class _NotInt8(Exception):
    pass


def stored_int8(weight: Value) -> Int8 | None:
    """None unless this float32 constant is bytes times scales of its rows and columns. See `as_directions`."""
    if weight.recipe is None or not is_widened(weight):
        return None
    try:
        product = weight.recipe.follow(_call, {})
    except _NotInt8:
        return None
    if not isinstance(product, _Product):
        return None
    values, *factors = map(as_directions, (product.values, *product.factors))
    directions, rows, columns = values.shape
    of_rows, of_columns = np.ones((directions, rows), np.float32), np.ones((directions, columns), np.float32)
    for factor in factors:
        if (factor == factor[:, :, :1]).all():
            of_rows *= factor[:, :, 0]
        elif (factor == factor[:, :1]).all():
            of_columns *= factor[:, 0]
        else:
            return None
    if not (np.isfinite(of_rows).all() and np.isfinite(of_columns).all()):
        return None
    return Int8(np.ascontiguousarray(values), of_rows, None if (of_columns == 1).all() else of_columns)


def is_widened(x: Value) -> bool:
    return x.recipe is not None and any(map(_widens, x.recipe.steps()))


def as_directions(weight: Array) -> Array:
    """[D, rows, columns], as a layer's weights are. The matrix of a product is [columns, rows]."""
    return weight.T[None] if weight.ndim == 2 else weight


def _widens(step: Step) -> bool:
    is_cast = step.operator.key == "astype" and step.attrs["dtype"] == np.float32
    return is_cast and getattr(step.operands[0], "dtype", None) == np.int8


def _call(step: Step, operands: list[Any]) -> Any:
    op, products = step.operator, [x for x in operands if isinstance(x, _Product)]
    if _widens(step):
        return _Product(operands[0], ())
    if not products:
        return plans.run_reference(op, operands, step.attrs)
    if op.key == "multiply" and len(products) == 1 and len(products[0].factors) < _FACTORS:
        (product,), (scales,) = products, [x for x in operands if x is not products[0]]
        values, *factors = np.broadcast_arrays(product.values, *product.factors, scales)
        return _Product(values, tuple(factors))
    if Trait.MOVES not in op.traits or any(x.dtype.kind == "f" for x in operands if not isinstance(x, _Product)):
        raise _NotInt8
    parts = []
    for position in range(1 + max(len(product.factors) for product in products)):
        own = [x.part(position) if isinstance(x, _Product) else x for x in operands]
        parts.append(op.unpack(plans.run_reference(op, own, step.attrs)))
    return op.pack([_Product(values, tuple(factors)) for values, *factors in zip(*parts, strict=True)])
