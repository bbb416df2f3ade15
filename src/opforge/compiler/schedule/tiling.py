"""Cutting a sweep into tiles. A tile runs all steps by itself, so its state stays in registers or the nearest cache.

A tile has one entry of each tiled axis, except that it has several of one: those are its *lanes*, and they lie side by
side in memory. For `h: [B, D, N]`, a tile may be one row, 32 lanes of D, and all of N.

No choice here depends on the number of rows, so that a new batch size needs no new code.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from opforge.compiler.analysis.axes import Axis, quotient, shape_of
from opforge.compiler.analysis.canonical import POINTWISE, REDUCTIONS
from opforge.compiler.analysis.independence import independence
from opforge.compiler.llvm.moves import MOST_TILED_AXES
from opforge.compiler.sweeps import Role, Sweep
from opforge.core import dims
from opforge.core.dims import Dim, Size
from opforge.core.graph import Node, Value
from opforge.core.types import Shape
from opforge.ops.loops.bodies import usual_size

# A tile's state: the size to aim for, and the most that lanes may make it.
_STATE_BYTES, _MOST_STATE_BYTES = 2 << 10, 32 << 10
# In vectors. Fewer do not cover an instruction's latency, and more read no longer runs of memory.
_FEWEST_VECTORS, _MOST_VECTORS = 4, 16
# A step of up to this many operations waits for its own results, so a second vector of rows is nearly free.
_NARROW_STEP = 200
# Tiles repeat the work that lacks their axis. This is the share of their work that they may spend on that.
_REPEATED_SHARE = 0.25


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


def fixed_symbols(sweep: Sweep) -> list[str]:
    """Those whose values shape the code."""
    found = independence(sweep)
    free = (*found.open_symbols, *dims.symbols_of(found.rows.size if found.rows else ()))
    return [name for name in sweep.sources if name not in free]


def tilings(sweep: Sweep, fixed: Mapping[str, int], vector_bytes: int, opens_axes: bool = True) -> list[Tiling]:
    """One tiling, or one for many rows and one for few. `fixed` has the values of the `fixed_symbols`."""
    found = independence(sweep) if opens_axes else independence(sweep)._replace(open=())
    sizes: dict[str, Size] = {**fixed, **{name: open_symbol(i) for i, name in enumerate(found.open_symbols)}}
    opened = tuple([(axis, open_symbol(i)) for i, axis in enumerate(found.open, len(found.open_symbols))])
    rows = () if found.rows is None else (found.rows,)
    sizes |= {name: open_symbol(len(opened) + len(found.open_symbols)) for name in sweep.sources if name not in sizes}
    choice = _Choice(sweep, vector_bytes, [axis for axis in found.others if not _has_symbol_of(axis, found.rows)])
    by_row = Tiling(rows, None, 1, sizes, opened)
    if (tiling := choice.with_inner_lanes(by_row)) is not None:
        return [tiling]
    alone = choice.with_outer_axes(by_row)
    if found.rows is None:
        return [alone]
    is_narrow = choice.work(by_row) <= _NARROW_STEP
    together = choice.with_outer_axes(replace(by_row, lanes=found.rows, width=choice.vector * (1 + is_narrow)))
    if choice.state_bytes(together) > _MOST_STATE_BYTES:
        return [alone]
    return [together] if choice.work(by_row) <= choice.vector * 2 else [together, alone]


def _has_symbol_of(axis: Axis, rows: Axis | None) -> bool:
    return rows is not None and not dims.symbols_of(axis.size).isdisjoint(dims.symbols_of(rows.size))


class _Choice:
    def __init__(self, sweep: Sweep, vector_bytes: int, axes: list[Axis]) -> None:
        self.axes = axes
        self.nodes = [node for node in sweep.nodes if node.outputs[0] in sweep.varying]
        self.states = [state.value for state in sweep.states if not state.is_replayed] or sweep.values(Role.READ)[:1]
        widths = [node.outputs[0].dtype.itemsize for node in self.nodes if node.outputs[0].dtype.kind == "f"]
        self.vector = max(vector_bytes // max(widths, default=4), 1)

    def work(self, tiling: Tiling) -> int:
        return sum(map(tiling.work, self.nodes))

    def state_bytes(self, tiling: Tiling) -> int:
        return sum(tiling.elements(state) * state.dtype.itemsize for state in self.states)

    def repeats_little(self, tiling: Tiling, axis: Axis) -> bool:
        own = [node for node in self.nodes if node in axis.sums or node.outputs[0] in axis.places]
        return sum(map(tiling.work, own)) >= (1 - _REPEATED_SHARE) * self.work(tiling)

    def with_inner_lanes(self, by_row: Tiling) -> Tiling | None:
        """Lanes along an axis of a row's own state. The longest leaves least state to a lane."""
        sized = [(axis, int(dims.substitute(axis.size, by_row.sizes))) for axis in self.axes]
        for axis, size in sorted(sized, key=lambda pair: pair[1])[::-1]:
            if size < self.vector:
                break
            narrowest = replace(by_row, axes=(*by_row.axes, axis), lanes=axis, width=self.vector * _FEWEST_VECTORS)
            narrowest = self.with_outer_axes(narrowest)
            vectors = _FEWEST_VECTORS * _STATE_BYTES // max(self.state_bytes(narrowest), 1)
            most = self.vector * min(max(vectors, _FEWEST_VECTORS), _MOST_VECTORS)
            even = math.ceil(size / math.ceil(size / most) / self.vector) * self.vector
            tiling = replace(narrowest, width=min(even, size))
            if self.state_bytes(tiling) <= _MOST_STATE_BYTES and self.repeats_little(tiling, axis):
                return tiling
        return None

    def with_outer_axes(self, tiling: Tiling) -> Tiling:
        """Further tiled axes, for as long as the state is large. Lanes stay innermost unless they are the rows."""
        for axis in self.axes:
            if (
                axis not in tiling.axes
                and len(tiling.axes) < MOST_TILED_AXES
                and self.state_bytes(tiling) > _STATE_BYTES
            ):
                at = len(tiling.axes) - (tiling.lanes is not None and tiling.lanes in self.axes)
                finer = replace(tiling, axes=(*tiling.axes[:at], axis, *tiling.axes[at:]))
                keeps_vectors = tiling.lanes is not None or self.state_bytes(finer) >= _STATE_BYTES // 8
                tiling = finer if keeps_vectors and self.repeats_little(finer, axis) else tiling
        return tiling
