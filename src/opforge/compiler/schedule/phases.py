"""When each statement runs: work moves out of the loop over steps wherever that pays.

    for each step: { a = x @ w;  h = tanh(a + h @ u) }
 -> BEFORE: a[step] = x[step] @ w;   STEP: h = tanh(a[step] + h @ u)

What depends on constants alone runs before all steps. A product that needs no state runs on a whole chunk, where it
reuses its weights. A buffer that passes from one phase of a chunk to another gets a slot for each step.
"""

from collections import defaultdict
from dataclasses import replace

from opforge.compiler.ir.nodes import (
    CHUNK,
    IN_CHUNK,
    REAL_LANES,
    STEP,
    STEPS,
    Apply,
    Buffer,
    Element,
    Index,
    Phase,
    Position,
    Statement,
    TileProgram,
    axes_of,
    parts,
)
from opforge.core import dims
from opforge.ops.loops.bodies import usual_size

# A product of fewer multiplications for each step is as quick inside the step.
_LARGE_PRODUCT = 1024


def with_phases(program: TileProgram, ready: dict[Buffer, Phase], recomputes: bool = False) -> TileProgram:
    """`ready` is the phase from which each buffer that no statement computes in order can be read.

    If it `recomputes`, a step repeats the elementwise work of its replay, which on a GPU is quicker than loading it.
    """
    statements = _needed(program)
    phases = _earliest(statements, program.fault, dict(ready))
    _move_back(statements, phases)
    statements = _with_repeats(statements, phases) if recomputes else statements
    written = defaultdict[Buffer, set[Phase]](set)
    for statement in [s for s in statements if s.phase is None and s.target.buffer is not program.fault]:
        written[statement.target.buffer].add(phases[statement])
    for statement in statements:
        for load in (statement.target, *statement.loads):
            own = written[load.buffer]
            if Phase.BEFORE in own or (not own.isdisjoint(IN_CHUNK) and phases[statement] not in own):
                load.buffer.slots = CHUNK
    ordered = sorted(statements, key=phases.__getitem__)
    return replace(program, statements=[_with_steps(statement, phases[statement]) for statement in ordered])


def is_product(statement: Statement) -> bool:
    """Whether it sums products of two operands, each of which serves several results."""
    value, count = statement.value, usual_size(dims.product([size for _, size in statement.axes]))
    if not (statement.reduced and isinstance(value, Apply) and value.op == "multiply" and count >= _LARGE_PRODUCT):
        return False
    kept = {axis for axis, _ in statement.axes} - statement.reduced
    return all(kept - axes_of(operand) for operand in value.operands)


def _needed(program: TileProgram) -> list[Statement]:
    needed = {program.fault, *[transfer.buffer for transfer in program.transfers if not transfer.port.role.is_input]}
    count = -1
    while count < (count := len(needed)):
        for statement in reversed(program.statements):
            if statement.target.buffer in needed:
                needed.update(load.buffer for load in statement.loads)
    return [statement for statement in program.statements if statement.target.buffer in needed]


def _earliest(statements: list[Statement], fault: Buffer, ready: dict[Buffer, Phase]) -> dict[Statement, Phase]:
    """All statements that write one buffer share a phase."""
    own = {}
    for statement in statements:
        buffer, positions = statement.target.buffer, [x for x in parts(statement.value) if isinstance(x, Position)]
        floor = Phase.START if any(x.at.constant == REAL_LANES for x in positions) else Phase.ONCE
        own[statement] = max([floor, *[ready[load.buffer] for load in statement.loads if load.buffer is not buffer]])
        if statement.phase is None:
            ready[buffer] = max(ready.get(buffer, Phase.ONCE), own[statement])
    return {s: s.phase or (own[s] if s.target.buffer is fault else ready[s.target.buffer]) for s in statements}


def _move_back(statements: list[Statement], phases: dict[Statement, Phase]) -> None:
    """Of what needs no state, only products and their operands stay before the steps. Then find what replay needs."""
    hoisted, replayed = set[Buffer](), set[Buffer]()
    for statement in reversed(statements):
        buffer, loads = statement.target.buffer, [load.buffer for load in statement.loads]
        if phases[statement] is Phase.BEFORE:
            if buffer in hoisted or is_product(_with_steps(statement, Phase.BEFORE, assumed=True)):
                hoisted.update(loads)
                continue
            phases[statement] = Phase.STEP
        if phases[statement] is Phase.REPLAY or (statement.phase is None and buffer in replayed):
            phases[statement] = min(phases[statement], Phase.REPLAY)
            replayed.update(loads)


def _with_repeats(statements: list[Statement], phases: dict[Statement, Phase]) -> list[Statement]:
    found, wanted = [], set[Buffer]()
    reduced = {statement.target.buffer for statement in statements if statement.combine or statement.serial}
    for statement in reversed(statements):
        buffer = statement.target.buffer
        if phases[statement] is Phase.REPLAY and statement.phase is None and buffer in wanted and buffer not in reduced:
            found.append(statement)
            phases[statement := replace(statement)] = Phase.STEP
        if phases[statement] >= Phase.STEP:
            wanted.update(load.buffer for load in statement.loads)
        found.append(statement)
    return found[::-1]


def _with_steps(statement: Statement, phase: Phase, assumed: bool = False) -> Statement:
    """The statement with each index into a buffer that has slots moved to the present step's slot.

    With `assumed`, the target is treated as if it had slots.
    """

    def stepped(x: Element | Position) -> Element | Position:
        if isinstance(x, Element) and (x.buffer.slots is not None or (assumed and x.buffer is statement.target.buffer)):
            return x._replace(at=x.at.plus(Index.along(STEP, x.buffer.pitch)))
        return x

    target, value = statement.reindexed(stepped)
    axes = ((STEP, STEPS), *statement.axes) if phase in (Phase.BEFORE, Phase.AFTER) else statement.axes
    return replace(statement, target=target, value=value, axes=axes, phase=phase)
