"""The walk over a model's nodes, into nested graphs and into the functions that they call."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

from onnx import FunctionProto, GraphProto, NodeProto, OperatorSetIdProto, defs

from opforge.core.dims import Size
from opforge.core.errors import ModelError
from opforge.core.tracing import Trace
from opforge.readers import limits
from opforge.readers.nodes import converting
from opforge.readers.onnx.functions import Functions, body_for
from opforge.readers.onnx.sequence import Item, TensorSequence
from opforge.readers.onnx.signatures import signature
from opforge.readers.onnx.site import Finished, Site
from opforge.readers.onnx.structure import STANDARD, operator_name
from opforge.readers.onnx.table import OPERATORS
from opforge.readers.onnx.tensors import Storage

# A newer opset may change an operator's meaning without changing its signature, so it must be reviewed first.
OPSETS = range(1, min(29, defs.onnx_opset_version()) + 1)
# Conditionals may have nodes converted again (see `control`): so many times the model's size, and so deep.
_MAX_REPEATS = 32
_MAX_REPEAT_DEPTH = 8
# A loop's body is converted until its types settle, which nested loops multiply. This many nodes more may be.
_REPEATS_IN_LOOPS = 10_000

# None is an input that the call of a function leaves out.
Scope: TypeAlias = ChainMap[str, Item | None]


def standard_opset(imports: Iterable[OperatorSetIdProto]) -> int | None:
    versions = {entry.version for entry in imports if entry.domain in STANDARD}
    if len(versions) > 1:
        raise ModelError(f"the model must name one opset of the standard operators, got {sorted(versions)}")
    version: int | None = versions.pop() if versions else None
    if version is not None and version not in OPSETS:
        raise ModelError(f"opset {version} is not supported, only {OPSETS[0]} to {OPSETS[-1]}")
    return version


class Place(NamedTuple):
    """A position in a graph, with the values that are visible from it."""

    walker: "Walker"
    nodes: Sequence[NodeProto]
    outputs: Sequence[str]
    scope: Scope
    opset: int | None
    position: int = 0
    depth: int = 0
    is_one: Mapping[Size, bool] = MappingProxyType({})

    def branch(self, graph: GraphProto, inputs: Sequence[Item] = ()) -> list[Item]:
        if len(graph.input) != len(inputs):
            raise ModelError(f"its graph must have {len(inputs)} input(s), got {len(graph.input)}")
        if inputs and self.walker.allowance < -_REPEATS_IN_LOOPS:
            raise ModelError("the bodies of the model's loops would have to be converted too many times")
        given = {info.name: item for info, item in zip(graph.input, inputs, strict=True)}
        if len(given) < len(inputs):
            raise ModelError("two inputs of its graph have the same name")
        scope = self.scope.new_child(self.walker.initializers(graph) | given)
        return self._enter(graph.node, [value.name for value in graph.output], scope, self.opset)

    def call(self, function: FunctionProto, inputs: Sequence[Item | None]) -> list[Item]:
        nodes = body_for(function, self.nodes[self.position])
        scope: Scope = ChainMap(dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False)))
        return self._enter(nodes, function.output, scope, standard_opset(function.opset_import) or self.opset)

    def rest(self, results: Sequence[Item], is_one: Mapping[Size, bool] | None = None) -> list[Item]:
        inner = self._replace(scope=self.scope.new_child(), depth=self.depth + 1, is_one=is_one or self.is_one)
        inner.define(results)
        return self.walker.run(inner._replace(position=self.position + 1))

    def may_repeat(self) -> bool:
        return self.walker.allowance > 0 and self.depth < _MAX_REPEAT_DEPTH

    def lookup(self, name: str) -> Item | None:
        if name not in self.scope:
            raise ModelError(f"{name!r} is used before it is defined: it is missing, out of order or part of a cycle")
        item = self.scope[name]
        return _lifted(item) if self.depth and item is not None else item

    def define(self, results: Sequence[Item]) -> None:
        for position, name in enumerate(self.nodes[self.position].output):
            if not name:
                continue
            if position >= len(results):
                raise ModelError(f"its output {position}, {name!r}, is not supported")
            if name in self.scope.maps[0]:
                raise ModelError(f"{name!r} is defined twice")
            item = self.scope[name] = _lifted(results[position])
            if not isinstance(item, TensorSequence):
                limits.check_shape(repr(name), item.shape or ())

    def result(self, name: str) -> Item:
        item = self.lookup(name)
        if item is None:
            raise ModelError(f"the output {name!r} is an input that the call leaves out")
        return item

    def _enter(self, nodes: Sequence[NodeProto], outputs: Sequence[str], scope: Scope, opset: int | None) -> list[Item]:
        limits.check_nesting(self.depth - _MAX_REPEAT_DEPTH)
        return self.walker.run(Place(self.walker, nodes, outputs, scope, opset, 0, self.depth + 1, self.is_one))


class Walker:
    def __init__(self, storage: Storage, functions: Functions, count: int) -> None:
        self.storage, self.functions, self.allowance = storage, functions, _MAX_REPEATS * count

    def initializers(self, graph: GraphProto) -> dict[str, Item | None]:
        if graph.sparse_initializer:
            raise ModelError("sparse initializers are not supported")
        trace = Trace.active()
        values = {tensor.name: trace.constant(self.storage.array(tensor), copy=False) for tensor in graph.initializer}
        if len(values) < len(graph.initializer):
            raise ModelError("two initializers have the same name")
        return {**values}

    def run(self, start: Place) -> list[Item]:
        """Convert the nodes from this place on, and return the graph's outputs."""
        for position in range(start.position, len(start.nodes)):
            node, place = start.nodes[position], start._replace(position=position)
            self.allowance -= 1
            with converting(f"node {node.name or next(iter(node.output), '')!r} ({node.op_type})"):
                results = self._convert(node, place)
                if isinstance(results, Finished):
                    return list(results.outputs)
                place.define(results)
        return [start.result(name) for name in start.outputs]

    def _convert(self, node: NodeProto, place: Place) -> Finished | Sequence[Item]:
        inputs = [place.lookup(name) if name else None for name in node.input]
        if (function := self.functions.called_by(node)) is not None:
            return place.call(function, inputs)
        if place.opset is None:
            raise ModelError("the model names no opset of the standard operators")
        name = operator_name(node)
        rules = signature(name, place.opset)
        operands = rules.operands(node, inputs)
        site = Site(rules.attributes(node, self.storage), place.opset, tuple(map(bool, node.output)), place)
        results = OPERATORS[name](site, *operands)
        site.attrs.require_all_read()
        return results if isinstance(results, tuple | list) else [results]


def _lifted(item: Item) -> Item:
    """The tensors of a sequence are lifted by the operators that read them."""
    return item if isinstance(item, TensorSequence) else Trace.active().lift(item)
