"""Cutting a sweep into tiles. A tile runs all steps by itself, so its state stays in registers or the nearest cache.

No choice here depends on the number of rows, so that a new batch size needs no new code.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from opforge.compiler.analysis.axes import Axis
from opforge.compiler.analysis.independence import independence
from opforge.compiler.analysis.sweeps import Role, Sweep
from opforge.compiler.ir.tiles import MOST_TILED_AXES, Tiling, open_symbol
from opforge.core import dims
from opforge.core.dims import Size

# A tile's state: the size to aim for, and the most that lanes may make it.
_STATE_BYTES, _MOST_STATE_BYTES = 2 << 10, 32 << 10
# A tile's width in vectors. Fewer leave the core waiting for results, and more gain nothing in reading memory.
_FEWEST_VECTORS, _MOST_VECTORS = 4, 16
# A step of up to this many operations waits for its own results, so a second vector of rows is nearly free.
_NARROW_STEP = 200
# Tiles repeat the work that lacks their axis. This is the share of their work that they may spend on that.
_REPEATED_SHARE = 0.25


def fixed_symbols(sweep: Sweep) -> list[str]:
    """The sweep's symbols whose values are compiled into the code."""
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
