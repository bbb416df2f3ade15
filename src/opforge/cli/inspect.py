"""`opforge inspect`."""

import contextlib
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from opforge.checking.requests import Request
from opforge.cli import terminal
from opforge.cli.models import open_model
from opforge.cli.support import LOWERINGS
from opforge.core.dims import Dim, Size, symbols_of
from opforge.core.dtypes import name_of
from opforge.core.errors import ModelError
from opforge.core.graph import Graph, Value
from opforge.core.types import Array, TensorType, format_shape
from opforge.readers.formats import load_outline
from opforge.readers.outlines import Outline, Port

_MOST_VALUES = 60
_LONGEST_FORMULA, _LONGEST_NAME = 24, 40
_VALUE_COLUMNS = ("value for --select", "operator")


def inspect_model(request: Request, *, all_values: bool, as_json: bool) -> None:
    """For a model that is refused, this shows what its file declares, and then raises the refusal."""
    try:
        model = open_model(request)
    except ModelError as refusal:
        with contextlib.suppress(ModelError):
            _show_outline(request.path, refusal, all_values=all_values, as_json=as_json)
        raise
    graph = model.graph
    counts = Counter(node.operator.label for node in graph.walk())
    operators, values = _commonest_first(counts), load_outline(model.path)[0].selectable() if all_values else {}
    weights = _constants(graph)
    with terminal.working("Asking the backends"):
        answers = {name: _ask(name, graph) for name in LOWERINGS}
    backends = {"native": {"installed": True, "unsupported": []}, **answers}
    report: dict[str, Any] = {
        "path": str(model.path),
        "format": model.format.name,
        **describe_values(graph),
        "nodes": counts.total(),
        "constant_bytes": sum(array.nbytes for array in weights),
        "operators": operators,
        "backends": backends,
        **({"values": values} if all_values else {}),
    }
    if as_json:
        terminal.print_json(report)
        return
    numbers = sum(array.size for array in weights)
    terminal.say(f"{model.path}: {model.format.name}, {counts.total():,} nodes, {numbers:,} constant values", "bold")
    terminal.say()
    print_values(graph)
    terminal.print_table(("operator", "count"), operators.items(), numeric=("count",))
    terminal.print_table(("backend", "support"), [row for item in backends.items() for row in _backend_rows(*item)])
    if all_values:
        terminal.print_table(_VALUE_COLUMNS, values.items())


def _show_outline(path: Path, refusal: ModelError, *, all_values: bool, as_json: bool) -> None:
    outline, format, file = load_outline(path)
    counts, values = outline.operator_counts(), outline.selectable()
    if as_json:
        report = {"path": str(file), "format": format.name, **describe_values(outline), "nodes": counts.total()}
        found = {"operators": _commonest_first(counts), "unsupported": sorted(outline.unsupported), "values": values}
        terminal.print_json(report | found | {"error": str(refusal)})
        return
    terminal.say(f"{file}: {format.name}, {counts.total():,} nodes, as the file declares them", "bold")
    terminal.say()
    print_values(outline)
    rows = [(*item, "unsupported" * (item[0] in outline.unsupported)) for item in _commonest_first(counts).items()]
    terminal.print_table(("operator", "count", ""), rows, numeric=("count",))
    is_short = all_values or len(values) <= _MOST_VALUES
    shown = values if is_short else outline.frontier() or dict([*values.items()][-_MOST_VALUES:])
    terminal.print_table(_VALUE_COLUMNS, shown.items())
    if len(shown) < len(values):
        terminal.say(f"--values lists all {len(values):,} values")


def _commonest_first(counts: Counter[str]) -> dict[str, int]:
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))


def describe_values(graph: Graph | Outline) -> dict[str, Any]:
    """The inputs and outputs, for JSON. A dim is a number or the text of an expression."""

    def describe(value: Value | Port) -> dict[str, Any]:
        if value.type is None:
            return {"name": value.name, "dtype": None, "shape": None}
        shape = value.type.shape and [size if isinstance(size, int) else str(size) for size in value.type.shape]
        return {"name": value.name, "dtype": str(value.type.dtype), "shape": shape}

    return {"inputs": [describe(value) for value in graph.inputs], "outputs": [describe(v) for v in graph.outputs]}


def print_values(graph: Graph | Outline) -> None:
    values = [("input", value) for value in graph.inputs] + [("output", value) for value in graph.outputs]
    formulas: dict[Size, str] = {}
    rows = [(role, value.name, _brief_type(value.type, formulas)) for role, value in values]
    terminal.print_table(("", "name", "type"), rows)
    if formulas:
        terminal.say(
            f"Sizes with long formulas are shortened to {', '.join(formulas.values())}. --json has them in full."
        )
        terminal.say()


def _brief_type(type: TensorType | None, formulas: dict[Size, str]) -> str:
    """A long size is shown as a function of its symbols. Equal sizes share the name that `formulas` keeps."""

    def brief(size: Size) -> str:
        is_name = isinstance(size, Dim) and size.name is not None
        if len(str(size)) <= (_LONGEST_NAME if is_name else _LONGEST_FORMULA):
            return str(size)
        symbols = ", ".join(sorted(symbols_of(size)))
        function = formulas.setdefault(size, f"f{len(formulas) + 1}")
        return f"{function}({symbols if len(symbols) <= _LONGEST_NAME else '...'})"

    return "" if type is None else name_of(type.dtype) + format_shape(type.shape and [*map(brief, type.shape)])


def _constants(graph: Graph) -> list[Array]:
    # A branch has its own value for a constant of the enclosing graph, but the same array.
    arrays = [value.constant for node in graph.walk() for value in node.inputs if value.constant is not None]
    return list({id(array): array for array in arrays}.values())


def _ask(backend: str, graph: Graph) -> dict[str, Any]:
    return {"installed": find_spec(backend) is not None, "unsupported": LOWERINGS[backend].unsupported(graph)}


def _backend_rows(name: str, answer: dict[str, Any]) -> list[tuple[str, str]]:
    lines = [f"cannot run {problem}" for problem in answer["unsupported"]] or ["runs everything"]
    if not answer["installed"]:
        lines.append(f"not installed: pip install 'opforge[{name}]'")
    return [("" if position else name, line) for position, line in enumerate(lines)]
