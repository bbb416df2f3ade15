"""What a tile has of a sweep's values. `schedule/tiling.py` chooses the tiles.

A tile has one entry of each tiled axis, except that it has several of one: those are its *lanes*, and they lie side by
side in memory. For `h: [B, D, N]`, a tile may be one row, 32 lanes of D, and all of N.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from opforge.compiler.analysis.axes import Axis, quotient, shape_of
from opforge.compiler.analysis.canonical import POINTWISE, REDUCTIONS
from opforge.core import dims
from opforge.core.dims import Dim, Size
from opforge.core.graph import Node, Value
from opforge.core.types import Shape
from opforge.ops.loops.bodies import usual_size

MOST_TILED_AXES = 4


@dataclass(frozen=True, eq=False)
class Tiling:
    """`axes` are in the order of the loops over tiles. `lanes` is one of them, with `width` entries in a tile.

    `sizes` replaces the sweep's symbols. Each of the `open` axes gets a symbol in place of its size.
    """

    axes: tuple[Axis, ...]
    lanes: Axis | None
    width: int
    sizes: Mapping[str, Size]
    open: tuple[tuple[Axis, Dim], ...]

    def has_lanes(self, value: Value) -> bool:
        return self.lanes is not None and value in self.lanes.places

    def shape(self, value: Value) -> Shape:
        """What one lane of a tile has of the value."""
        shape = list(shape_of(value))
        resized: list[tuple[Axis, Size]] = [*[(axis, 1) for axis in self.axes], *self.open]
        for axis, size in resized:
            if (place := axis.places.get(value)) is not None:
                rest = quotient(shape[place.dim], axis.size)
                # Sizes that meet under different names are fixed before a kernel is made, but not for an estimate.
                shape[place.dim] = size if rest is None else rest * size
        result: Shape = dims.substitute(tuple(shape), self.sizes)
        return result

    def whole_shape(self, value: Value) -> Shape:
        """What all tiles together have of the value."""
        return replace(self, axes=()).shape(value)

    def open_sizes(self, symbols: Mapping[str, int]) -> list[int]:
        """The value of each `open_symbol`, in order, from those of the sweep's symbols."""
        values = {size: symbols[name] for name, size in self.sizes.items() if isinstance(size, Dim)}
        values |= {size: int(axis.size) for axis, size in self.open}
        return [values[open_symbol(position)] for position in range(len(values))]

    def elements(self, value: Value) -> int:
        return math.prod(map(usual_size, self.shape(value))) * (self.width if self.has_lanes(value) else 1)

    def work(self, node: Node) -> int:
        """About how many operations on single numbers a tile spends on the node."""
        if node.op == "matmul":
            return self.elements(node.outputs[0]) * usual_size(self.shape(node.inputs[0])[-1])
        computes = node.op in POINTWISE or node.op in REDUCTIONS
        return max(map(self.elements, (*node.inputs, *node.outputs))) if computes else 0


def open_symbol(position: int) -> Dim:
    return dims.symbol(f"size{position}")
