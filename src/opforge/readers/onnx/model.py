"""From an ONNX file to a graph: its inputs and outputs, and the walk over its nodes."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, defs

from opforge.core.dims import Dim
from opforge.core.errors import ModelError
from opforge.core.graph import Graph, Value
from opforge.core.tracing import Trace
from opforge.readers import limits
from opforge.readers.files import read_program
from opforge.readers.nodes import converting, require_supported
from opforge.readers.onnx.signatures import signature
from opforge.readers.onnx.site import Finished, Site
from opforge.readers.onnx.table import OPERATORS
from opforge.readers.onnx.tensors import Storage, input_type, text
from opforge.readers.outputs import choose_outputs, finish_graph
from opforge.readers.schemas import parse

# A newer opset may change an operator's meaning without changing its signature, so it must be reviewed first.
OPSETS = range(1, min(29, defs.onnx_opset_version()) + 1)
_STANDARD = ("", "ai.onnx")
# Conditionals may have nodes converted again (see `control`): so many times the model's size, and so deep.
_MAX_REPEATS = 32
_MAX_REPEAT_DEPTH = 8


def read(path: Path, outputs: Sequence[str] | None) -> Graph:
    model = parse(ModelProto, read_program(path), "an ONNX model")
    if not model.HasField("graph"):
        raise ModelError("this is not an ONNX model, or it is truncated: it has no graph")
    graph = model.graph
    count = sum(1 for _ in _all_nodes(graph.node))
    limits.check_node_count(count)
    known = {value.name for value in (*graph.input, *graph.initializer)}.union(*[node.output for node in graph.node])
    names = choose_outputs([text(value.name) for value in graph.output], outputs, known - {""})
    nodes = list(graph.node) if outputs is None else _needed(graph.node, names)
    require_supported("ONNX", map(_operator_name, _all_nodes(nodes)), OPERATORS)
    walker = _Walker(_opset(model), Storage(path), count)
    with Trace() as trace:
        scope = ChainMap(walker.initializers(graph))
        # Older files list their weights among the inputs too.
        inputs = [info for info in graph.input if info.name not in scope]
        symbols: dict[str, Dim] = {}
        for info in inputs:
            scope[info.name] = trace.input(text(info.name), input_type(info, symbols))
        results = walker.run(_Place(walker, nodes, names, scope, position=0, depth=0))
        return finish_graph(trace, names, results, drop_unused_inputs=outputs is not None)


def _opset(model: ModelProto) -> int:
    versions = {entry.version for entry in model.opset_import if entry.domain in _STANDARD}
    if len(versions) != 1:
        raise ModelError(f"the model must name one opset of the standard operators, got {sorted(versions)}")
    version: int = versions.pop()
    if version not in OPSETS:
        raise ModelError(f"opset {version} is not supported, only {OPSETS[0]} to {OPSETS[-1]}")
    return version


def _operator_name(node: NodeProto) -> str:
    return text(node.op_type) if node.domain in _STANDARD else f"{node.domain}.{node.op_type}"


def _nested_graphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH]


def _all_nodes(nodes: Iterable[NodeProto], depth: int = 0) -> Iterator[NodeProto]:
    limits.check_nesting(depth)
    for node in nodes:
        yield node
        for graph in _nested_graphs(node):
            yield from _all_nodes(graph.node, depth + 1)


def _needed(nodes: Sequence[NodeProto], names: Sequence[str]) -> list[NodeProto]:
    """The nodes that these values depend on, so that an unsupported operator elsewhere does no harm."""
    wanted, kept = set(names), []
    for node in reversed(nodes):
        if any(name and name in wanted for name in node.output):
            kept.append(node)
            for inner in _all_nodes([node]):
                wanted.update(inner.input, [value.name for graph in _nested_graphs(inner) for value in graph.output])
    return kept[::-1]


class _Place(NamedTuple):
    """A position in a graph, with the values that are visible from it."""

    walker: "_Walker"
    nodes: Sequence[NodeProto]
    outputs: Sequence[str]
    scope: ChainMap[str, Value]
    position: int
    depth: int

    def branch(self, graph: GraphProto) -> list[Value]:
        if graph.input:
            raise ModelError("a branch cannot have inputs")
        scope = self.scope.new_child(self.walker.initializers(graph))
        outputs = [value.name for value in graph.output]
        return self.walker.run(_Place(self.walker, graph.node, outputs, scope, 0, self.depth + 1))

    def rest(self, results: Sequence[Value]) -> list[Value]:
        inner = self._replace(scope=self.scope.new_child(), depth=self.depth + 1)
        inner.define(results)
        return self.walker.run(inner._replace(position=self.position + 1))

    def may_repeat(self) -> bool:
        return self.walker.allowance > 0 and self.depth < _MAX_REPEAT_DEPTH

    def lookup(self, name: str) -> Value:
        if name not in self.scope:
            raise ModelError(f"{name!r} is used before it is defined: it is missing, out of order or part of a cycle")
        return Trace.active().lift(self.scope[name]) if self.depth else self.scope[name]

    def define(self, results: Sequence[Value]) -> None:
        for position, name in enumerate(self.nodes[self.position].output):
            if not name:
                continue
            if position >= len(results):
                raise ModelError(f"its output {position}, {name!r}, is not supported")
            if name in self.scope.maps[0]:
                raise ModelError(f"{name!r} is defined twice")
            self.scope[name] = Trace.active().lift(results[position])
            limits.check_shape(repr(name), results[position].shape or ())


class _Walker:
    def __init__(self, opset: int, storage: Storage, count: int) -> None:
        self.opset, self.storage, self.allowance = opset, storage, _MAX_REPEATS * count

    def initializers(self, graph: GraphProto) -> dict[str, Value]:
        if graph.sparse_initializer:
            raise ModelError("sparse initializers are not supported")
        trace = Trace.active()
        values = {tensor.name: trace.constant(self.storage.array(tensor), copy=False) for tensor in graph.initializer}
        if len(values) < len(graph.initializer):
            raise ModelError("two initializers have the same name")
        return values

    def run(self, start: _Place) -> list[Value]:
        """Convert the nodes from this place on, and return the graph's outputs."""
        for position in range(start.position, len(start.nodes)):
            node, place = start.nodes[position], start._replace(position=position)
            self.allowance -= 1
            with converting(f"node {node.name or next(iter(node.output), '')!r} ({node.op_type})"):
                rules = signature(node.op_type, self.opset)
                inputs = rules.operands(node, [place.lookup(name) if name else None for name in node.input])
                site = Site(rules.attributes(node, self.storage), self.opset, tuple(map(bool, node.output)), place)
                results = OPERATORS[node.op_type](site, *inputs)
                site.attrs.require_all_read()
                if isinstance(results, Finished):
                    return list(results.outputs)
                place.define(results if isinstance(results, tuple | list) else [results])
        return [start.lookup(name) for name in start.outputs]
