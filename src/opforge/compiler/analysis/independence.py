"""The axes along which a sweep can be cut into tiles that run by themselves, and the sizes that can be left open.

A backward sweep may sum over such an axis, as a weight's gradient does over the rows. Each tile then holds a *share* of
the sum, and the shares add up to the right result as long as everything that follows is linear in them.
"""

import functools
from typing import NamedTuple

from opforge.compiler.analysis.axes import Axis, Place, overlap, shape_of
from opforge.compiler.analysis.sweeps import Role, Sweep
from opforge.core import dims
from opforge.core.dims import Dim
from opforge.core.graph import Node, Value
from opforge.ops.loops.bodies import usual_bytes

# Linear in all of their floating-point operands together.
LINEAR = frozenset(
    """
    add astype broadcast_to checked concat cumulative_sum filled_as_zero negative pad reshape reverse scatter_add slice
    subtract sum take transpose where
    """.split()  # noqa: SIM905
)
# A state's axis up to this size is more likely that of a small matrix than one that changes between calls.
_SMALL_MATRIX = 8


class Independence(NamedTuple):
    """`rows` is the batch, if there is one, and `others` are the further independent axes.

    The `open` axes, and the `open_symbols`, are those of a row's constants that no weight or sequence has.
    """

    rows: Axis | None
    others: tuple[Axis, ...]
    open: tuple[Axis, ...]
    open_symbols: tuple[str, ...]


@functools.lru_cache(maxsize=128)
def independence(sweep: Sweep) -> Independence:
    seeds = [state.value for state in sweep.states] or sweep.values(Role.READ)
    # A state that is stored flat shows its axes only inside the step.
    seeds += sorted([y for node in sweep.nodes for y in node.outputs if y in sweep.varying], key=_bulk)[-2:]
    found: list[Axis] = []
    rows = None
    for value, dim in sorted([(x, dim) for x in seeds for dim in range(len(shape_of(x)))], key=lambda at: at[1] > 0):
        axis = axis_at(sweep, value, dim)
        if axis and is_independent(sweep, axis) and not any(overlap(axis, other) for other in found):
            rows = axis if not found and dim == 0 and _leads(sweep, axis) else rows
            found.append(axis)
    return Independence(rows, tuple(found[rows is not None :]), *_open_sizes(sweep, rows, found))


def axis_at(sweep: Sweep, value: Value, dim: int) -> Axis | None:
    size = shape_of(value)[dim]
    is_plain = size.name is not None if isinstance(size, Dim) else size > 1
    return sweep.links.follow(value, Place(dim), size) if is_plain else None


def _bulk(value: Value) -> tuple[int, int]:
    return usual_bytes([value]), len(shape_of(value))


def _leads(sweep: Sweep, axis: Axis) -> bool:
    return all(axis.places[state.value].dim == 0 for state in sweep.states if state.value in axis.places)


def is_independent(sweep: Sweep, axis: Axis) -> bool:
    if not sweep.is_backward:
        return not axis.sums
    cotangents = [port.value for port in sweep.ports if port.group == "cotangent"]
    carried = [state for state in sweep.states if not state.is_replayed and state.value.dtype.kind == "f"]
    cotangents += [state.value for state in carried]
    shares, zeros = {x for x in cotangents if x not in axis.places}, set[Value]()

    def is_zero(x: Value) -> bool:
        return x in zeros or (x.constant is not None and not x.constant.any())

    for node in sweep.nodes:
        floats, y = [x for x in node.inputs if x.dtype.kind == "f"], node.outputs[0]
        if node.op in LINEAR and floats and all(map(is_zero, floats)):
            zeros.add(y)
        elif node in axis.sums and node.op in ("max", "min", "prod"):
            return False
        elif node in axis.sums or (node.op != "count" and not shares.isdisjoint(node.inputs)):
            summands = [x in shares or is_zero(x) or (node in axis.sums and x in axis.places) for x in floats]
            if y in axis.places or y.dtype.kind != "f" or not _is_linear(node, summands, node in axis.sums):
                return False
            shares.add(y)
    gradients = sweep.values(Role.WRITE, Role.SUM) + [state.following for state in carried]
    is_whole = shares.isdisjoint([state.following for state in sweep.states if state.is_replayed])
    return is_whole and all(x in axis.places or x in shares or is_zero(x) for x in gradients)


def _is_linear(node: Node, summands: list[bool], sums: bool) -> bool:
    if node.op in ("matmul", "multiply"):
        return sums or sum(summands) == 1
    return summands == [True, False] if node.op == "divide" else node.op in LINEAR and all(summands)


def _open_sizes(sweep: Sweep, rows: Axis | None, tiled: list[Axis]) -> tuple[tuple[Axis, ...], tuple[str, ...]]:
    constants = [port.value for port in sweep.ports if port.role is Role.CONSTANT and port.group == "operand"]
    # A batch of one row has no axis to follow.
    has_rows = {x: x in rows.places if rows else len(shape_of(x)) > 1 and shape_of(x)[0] == 1 for x in constants}
    own, shared = ([x for x in constants if has_rows[x] is flag] for flag in (True, False))
    shared += [port.value for port in sweep.ports if port.role is Role.READ and port.group == "operand"]
    states = [state.value for state in sweep.states]
    states += [port.value for port in sweep.ports if port.group == "saved" and port.value.producer is None]
    fixed = dims.symbols_of((*map(shape_of, shared), *[axis.size for axis in tiled]))
    axes: list[Axis] = []
    symbols: list[str] = []
    for value, dim in [(x, dim) for x in own for dim in range(len(shape_of(x)))]:
        size = shape_of(value)[dim]
        if isinstance(size, Dim):
            symbols += [size.name] if size.name and size.name not in (*fixed, *symbols) else []
        elif (axis := axis_at(sweep, value, dim)) and axis.sums and axis.places.keys().isdisjoint(shared):
            is_small = size <= _SMALL_MATRIX and not axis.places.keys().isdisjoint(states)
            axes += [] if is_small or any(overlap(axis, other) for other in (*tiled, *axes)) else [axis]
    return tuple(axes), tuple(symbols)
