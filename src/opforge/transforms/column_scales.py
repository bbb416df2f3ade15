"""Moving the scales of an int8 matrix's columns to the other side of its products, where they cost one multiplication.

x @ (w * columns).T    becomes    (x * columns) @ w.T
x @ (w * columns)      becomes    (x @ w) * columns
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from opforge.core.dispatch import apply
from opforge.core.graph import Value
from opforge.core.operator import Attrs, Operator
from opforge.core.replay import replay
from opforge.core.types import Tensor, TensorType, known_shape
from opforge.ops.recurrent.cell import Cell, States
from opforge.ops.recurrent.quantized import column_scales_name


@functools.lru_cache(maxsize=256)
def with_column_scales(cell: Cell, matrices: tuple[str, ...]) -> Cell:
    """The cell with a further weight for each of `matrices`, which are among its `multiplied_weights`."""

    def step(x: Tensor, states: States, weights: Mapping[str, Tensor]) -> tuple[Tensor, States]:
        # For each matrix and each view of one: its scales, and the axis that they lie along.
        scaled = {weights[name]: (weights[column_scales_name(name)], 1) for name in matrices}

        def rewrite(op: Operator, inputs: Sequence[Value], attrs: Attrs) -> Any:
            if not inputs or inputs[-1] not in scaled:
                return apply(op, inputs, attrs)
            scales, axis = scaled[inputs[-1]]
            if op.key == "matmul":
                left, matrix = inputs
                return apply(op, inputs, attrs) * scales if axis else apply(op, [left * scales, matrix], attrs)
            if op.key == "transpose":
                axis = [each % 2 for each in attrs["axes"]].index(axis)
            elif attrs["axis"] % 2 == axis:
                scales = apply(op, [scales], {**attrs, "axis": 0})
            view = apply(op, inputs, attrs)
            scaled[view] = scales, axis
            return view

        y, *after = replay(cell.graph, [x, *states, *[weights[name] for name in cell.weights]], rewrite)
        return y, tuple(after)

    types = {value.name: value.type for value in cell.graph.inputs}
    weights = {name: types[name] for name in cell.weights}
    for name in matrices:
        weights[column_scales_name(name)] = TensorType(types[name].dtype, known_shape(name, types[name])[1:])
    return Cell.trace(step, cell.graph.inputs[0].type, {name: types[name] for name in cell.states}, weights)
