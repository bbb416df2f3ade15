"""What must hold after each stage. Kernels check no bounds, so a mistake of the compiler's has to show up here."""

from collections.abc import Iterable, Sequence

from opforge.compiler.analysis.canonical import CORE
from opforge.compiler.analysis.sweeps import Role, Sweep, is_uniform
from opforge.compiler.ir.nodes import (
    CHUNK,
    STEP,
    Apply,
    Buffer,
    Element,
    Nest,
    Phase,
    Position,
    Statement,
    TileProgram,
    parts,
)
from opforge.compiler.ir.printing import statement_text
from opforge.core import dims
from opforge.core.dims import Size
from opforge.core.graph import Value

# Indices are checked with this value for every size that is left open.
_TRIED_SIZE = 1009


class InvalidProgram(AssertionError):
    """A fault in the compiler itself."""


def _require(holds: bool, problem: str, statement: Statement) -> None:
    if not holds:
        raise InvalidProgram(f"{problem}: {statement_text(statement)}")


def verify_sweep(sweep: Sweep) -> None:
    """Every operator is a core one, every value is defined before its use, and each state keeps its dtype and rank."""
    defined = {port.value for port in sweep.ports if port.role in (Role.CONSTANT, Role.READ)}
    defined.update(state.value for state in sweep.states)

    def require_defined(values: Iterable[Value]) -> None:
        if missing := [x for x in values if x not in defined and not is_uniform(x)]:
            raise InvalidProgram(f"{missing[0]} is not defined")

    for node in sweep.nodes:
        if node.op not in CORE:
            raise InvalidProgram(f"{node.op} is no core operator")
        require_defined(node.inputs)
        defined.update(node.outputs)
    require_defined([*[port.value for port in sweep.ports], *[state.following for state in sweep.states]])
    for value, following, _ in sweep.states:
        if (value.dtype, value.ndim) != (following.dtype, following.ndim):
            raise InvalidProgram(f"the state {value} becomes {following}")


def verify_program(program: TileProgram) -> None:
    written = {program.fault, *[transfer.buffer for transfer in program.transfers if transfer.port.role.is_input]}
    for statement in program.statements:
        is_in_chunk = Phase.BEFORE <= (statement.phase or 0) <= Phase.AFTER
        verify_statement(statement, {STEP: CHUNK} if is_in_chunk else {}, written)


def verify_statement(statement: Statement, outer: dict[str, Size], written: set[Buffer]) -> None:
    """Dtypes agree, every axis is declared, every element lies in its buffer, and what is read has been written.

    `outer` are the axes of the loops around it. Its target is added to `written`.
    """
    target, found = statement.target, [*parts(statement.target), *parts(statement.value)]
    _require(target.dtype == statement.value.dtype, "the dtypes of target and value differ", statement)
    for x in found:
        if isinstance(x, Apply):
            operands = x.operands[1:] if x.op == "where" else x.operands
            _require(len({operand.dtype for operand in operands}) == 1, f"the dtypes of {x.op} differ", statement)
    axes = dict(statement.axes) | outer
    for x in [x for x in found if isinstance(x, Element | Position)]:
        _require(all(axis in axes for axis, _ in x.at.terms), "an axis is not declared", statement)
        _require(isinstance(x, Position) or _is_inside(x, axes), "an element is outside its buffer", statement)
    read = [load.buffer for load in statement.loads] + [target.buffer] * (
        statement.continues or bool(statement.combine and not statement.reduced)
    )
    _require(written.issuperset(read), "a buffer is read before it is written", statement)
    written.add(target.buffer)


def _is_inside(element: Element, axes: dict[str, Size]) -> bool:
    sizes = (element.at.constant, element.buffer.nbytes, *[(axes[axis], step) for axis, step in element.at.terms])
    first, nbytes, *spans = dims.substitute(sizes, dict.fromkeys(dims.symbols_of(sizes), _TRIED_SIZE))
    reaches = [(count - 1) * step for count, step in spans]
    low, high = first + sum(min(reach, 0) for reach in reaches), first + sum(max(reach, 0) for reach in reaches)
    return any(count <= 0 for count, _ in spans) or 0 <= low <= high < nbytes // element.buffer.itemsize


def verify_nests(nests: Iterable[Nest]) -> None:
    """Within a nest, a buffer that is written is touched at one index only, and a sum is not read."""
    for nest in nests:
        for statement in nest.statements:
            _require(statement.axes == nest.axes, "its axes are not its nest's", statement)
            _require(statement.phase is nest.phase, "its phase is not its nest's", statement)
            _require(len(nest.statements) == 1 or _is_alone(statement, nest.statements), "it races", statement)


def _is_alone(statement: Statement, statements: Sequence[Statement]) -> bool:
    target = statement.target
    later = statements[statements.index(statement) + 1 :] if statement.serial is None else statements
    read = [load for other in later for load in other.loads if load.buffer is target.buffer]
    # A replayed state is read from one slot and written to the next.
    return (
        target.buffer.slots == CHUNK + 1 or not read or (not statement.reduced and all(load == target for load in read))
    )
