"""`opforge inspect`."""

from collections import Counter
from importlib.util import find_spec
from typing import Any

from opforge.cli import terminal
from opforge.cli.support import LOWERINGS
from opforge.core.graph import Graph, Value
from opforge.core.types import Array
from opforge.readers.formats import Model


def inspect_model(model: Model, *, as_json: bool) -> None:
    graph = model.graph
    counts = Counter(node.operator.label for node in graph.walk())
    operators = dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))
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


def describe_values(graph: Graph) -> dict[str, Any]:
    """The inputs and outputs, for JSON. A dim is a number or the text of an expression."""

    def describe(value: Value) -> dict[str, Any]:
        shape = value.shape and [size if isinstance(size, int) else str(size) for size in value.shape]
        return {"name": value.name, "dtype": str(value.dtype), "shape": shape}

    return {"inputs": [describe(value) for value in graph.inputs], "outputs": [describe(v) for v in graph.outputs]}


def print_values(graph: Graph) -> None:
    rows = [("input", value) for value in graph.inputs] + [("output", value) for value in graph.outputs]
    terminal.print_table(("", "name", "type"), [(role, value.name, value.type) for role, value in rows])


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
