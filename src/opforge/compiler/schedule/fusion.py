"""Joining statements into loop nests, so that a value passes from one to the next in a register.

A value that one nest both writes and reads is never stored:

    for i, lane: t1[i, lane] = ...
    for i, lane: y[lane] += t1[i, lane] * q[i]
    for i, lane: state[i, lane] = t1[i, lane]
 -> for i, lane: { t1 = ...;  y[lane] += t1 * q[i];  state[i, lane] = t1 }
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from opforge.compiler.ir.nodes import (
    LANE,
    STEP,
    Axes,
    Buffer,
    Element,
    Nest,
    Phase,
    Position,
    Statement,
    TileProgram,
    parts,
)
from opforge.compiler.schedule.phases import is_product
from opforge.core.dims import Size
from opforge.ops.loops.bodies import usual_size

# More statements in one nest run out of registers for their addresses and sums.
_MOST_STATEMENTS = 48


def fused(program: TileProgram) -> list[Nest]:
    nests: list[Nest] = []
    for phase, statements in itertools.groupby(program.statements, key=lambda statement: statement.phase):
        assert phase is not None
        nests += nests_of(phase, list(statements))
    mark_private(nests, [program.fault, *[transfer.buffer for transfer in program.transfers]])
    return nests


def mark_private(nests: Sequence[Nest], used_elsewhere: Sequence[Buffer]) -> None:
    users: dict[Buffer, set[Nest | None]] = defaultdict(set)
    for buffer in used_elsewhere:
        users[buffer].add(None)
    for nest in nests:
        for element in [x for statement in nest.statements for x in (statement.target, *statement.loads)]:
            users[element.buffer].add(nest)
            if element.shift is not None:
                users[element.shift.buffer].add(None)
    for nest in nests:
        read = {statement.target.buffer for statement in nest.statements if statement.combine}
        for statement in nest.statements:
            read.update(load.buffer for load in statement.loads)
            if users[statement.target.buffer] == {nest} and statement.target.buffer not in read:
                nest.private.add(statement.target.buffer)


def nests_of(phase: Phase, statements: list[Statement], reach: int | None = None) -> list[Nest]:
    """Each statement joins the first nest that it can, after those that it must follow, and among the last `reach`."""
    nests: list[Nest] = []
    readers: dict[Buffer, list[tuple[int, Element]]] = defaultdict(list)
    writers: dict[Buffer, list[tuple[int, Statement]]] = defaultdict(list)
    for statement in map(_with_common_names, statements):
        target, first = statement.target, 0 if reach is None else max(len(nests) - reach, 0)
        for position, load in readers[target.buffer]:
            first = max(first, position + (load != target or not _is_plain(statement)))
        for element in (target, *statement.loads):
            for position, other in writers[element.buffer]:
                is_pointwise = (
                    other.target == element and _is_plain(other) and (element is not target or _is_plain(statement))
                )
                first = max(first, position + (not is_pointwise))
        position = next((at for at in range(first, len(nests)) if _may_join(nests[at], statement)), len(nests))
        if position == len(nests):
            nests.append(Nest(phase, statement.axes, []))
        nests[position].statements.append(statement)
        writers[target.buffer].append((position, statement))
        for load in statement.loads:
            readers[load.buffer].append((position, load))
    return list(map(_with_merged_axes, nests))


def _is_plain(statement: Statement) -> bool:
    """Whether each index writes an element of its own, once."""
    return not (statement.reduced or statement.serial or statement.target.shift)


def _may_join(nest: Nest, statement: Statement) -> bool:
    if nest.axes != statement.axes or len(nest.statements) >= _MOST_STATEMENTS:
        return False
    return not any(own.serial or own.target.shift or is_product(own) for own in (nest.statements[0], statement))


def _with_common_names(statement: Statement) -> Statement:
    """Axes are named in the order in which they lie in the largest operand, so that equal loops look equal."""
    elements = sorted(
        (statement.target, *statement.loads), key=lambda x: (-len(x.at.terms), -usual_size(x.buffer.size))
    )

    def order(axis: tuple[str, Size]) -> tuple[int, ...]:
        place = {STEP: -1, LANE: 1}.get(axis[0], 0)
        return place, *[-abs(usual_size(x.at.stride(axis[0]))) for x in elements]

    axes = sorted(statement.axes, key=order)
    others = [name for name, _ in axes if name not in (STEP, LANE)]
    return _renamed(statement, {name: f"i{position}" for position, name in enumerate(others)}, tuple(axes))


def _renamed(statement: Statement, names: dict[str, str | None], axes: Axes) -> Statement:
    target, value = statement.reindexed(lambda x: x._replace(at=x.at.renamed(names)))
    axes = tuple([(new, size) for name, size in axes if (new := names.get(name, name))])
    return replace(statement, target=target, value=value, axes=axes, serial=names.get(statement.serial or ""))


def _with_merged_axes(nest: Nest) -> Nest:
    """Two axes that run through memory as one become one, which fills vectors better."""
    indexed = [
        x for s in nest.statements for x in (*parts(s.target), *parts(s.value)) if isinstance(x, Element | Position)
    ]
    for (outer, count), (inner, size) in itertools.pairwise(nest.axes):
        is_free = not nest.statements[0].serial and STEP not in (outer, inner)
        if is_free and all(x.at.stride(outer) == x.at.stride(inner) * size for x in indexed):
            axes = tuple([(name, size * count if name == inner else own) for name, own in nest.axes])
            statements = [_renamed(statement, {outer: None}, axes) for statement in nest.statements]
            return _with_merged_axes(Nest(nest.phase, statements[0].axes, statements))
    return nest
