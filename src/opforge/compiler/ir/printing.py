"""Each level of the compiler as text, for reading."""

from collections.abc import Iterator

from opforge.compiler.analysis.sweeps import Sweep
from opforge.compiler.ir.nodes import Apply, Axes, Expression, Index, Number, Position, Statement
from opforge.core.types import printable

_SIGNS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "less": "<", "greater": ">", "equal": "=="}


def sweep_lines(sweep: Sweep) -> Iterator[str]:
    for port in sweep.ports:
        yield f"{port.role.value} {port.value!r}  ({port.group} {port.position})"
    yield from map(repr, sweep.nodes)
    for state in sweep.states:
        verb = "replays" if state.is_replayed else "carries"
        yield f"{verb} {printable(state.value.name)} = {printable(state.following.name)}"


def index_text(index: Index) -> str:
    terms = [axis if stride == 1 else f"{_factor(stride)}*{axis}" for axis, stride in index.terms]
    return " + ".join(terms + [str(index.constant)] * (index.constant != 0 or not terms))


def _factor(size: object) -> str:
    return f"({size})" if " " in str(size) else str(size)


def expression_text(expression: Expression, is_operand: bool = False) -> str:
    if isinstance(expression, Number):
        return f"{expression.value:.6g}"
    if isinstance(expression, Position):
        return _factor(index_text(expression.at))
    if not isinstance(expression, Apply):
        shift = "" if expression.shift is None else f" + {expression_text(expression.shift)}"
        return f"{expression.buffer.name}[{index_text(expression.at)}{shift}]"
    if expression.op in _SIGNS:
        text = f" {_SIGNS[expression.op]} ".join(expression_text(x, True) for x in expression.operands)
        return f"({text})" if is_operand else text
    name = expression.dtype if expression.op == "astype" else expression.op
    return f"{name}({', '.join(map(expression_text, expression.operands))})"


def axes_text(axes: Axes) -> str:
    return f"for {', '.join(f'{axis} < {size}' for axis, size in axes)}:" if axes else "once:"


def assignment_text(statement: Statement) -> str:
    sign = "" if statement.combine is None else _SIGNS.get(statement.combine, statement.combine)
    return f"{expression_text(statement.target)} {sign}= {expression_text(statement.value)}"


def statement_text(statement: Statement) -> str:
    return f"{axes_text(statement.axes)} {assignment_text(statement)}"
