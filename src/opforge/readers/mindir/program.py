"""Turning the graphs of a MindIR file into one of ours."""

import functools
import inspect
import itertools
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opforge import ops
from opforge.core.dims import Dim
from opforge.core.errors import ModelError
from opforge.core.graph import Graph, Value
from opforge.core.tracing import Trace
from opforge.core.types import Array, Tensor, TensorType
from opforge.readers import files, limits
from opforge.readers.mindir import schema
from opforge.readers.mindir.arguments import ANY, Unavailable
from opforge.readers.mindir.control import Raised
from opforge.readers.mindir.operators import FIXED_ATTRIBUTES, IGNORED_ATTRIBUTES, ON_TENSORS, OPERATORS
from opforge.readers.mindir.rolling import with_layers
from opforge.readers.nodes import converting, require_supported
from opforge.readers.outputs import choose_outputs, finish_graph
from opforge.readers.schemas import parse

_REFERENCE = "REF::"
# An operator with this attribute has one more input, a token that only puts side effects in order.
_HAS_TOKEN = "side_effect_mem"
SUPPORTED = frozenset({"Constant", "call", *OPERATORS})

Scope = MutableMapping[str, Any]


def parse_model(path: Path) -> Any:
    model = parse(schema.MESSAGES["Model"], files.read_program(path), "an unencrypted MindIR model")
    if len(model.graph.outputs) != 1:
        raise ModelError("this is not a MindIR model, or it is truncated or damaged: it has no graph with one result")
    if model.HasField("little_endian") and not model.little_endian:
        raise ModelError("big-endian files are not supported")
    limits.check_node_count(sum(len(each.nodes) for each in (model.graph, *model.functions)))
    return model


def primitives_of(model: Any) -> dict[str, Any]:
    """The model's operators with their attributes, by the `op_type` of the nodes that use them."""
    return {_REFERENCE + primitive.name: primitive for primitive in model.primitives}


def operator_of(node: Any, primitives: Mapping[str, Any]) -> str:
    if node.op_type in primitives:
        return str(primitives[node.op_type].op)
    return "call" if node.op_type.startswith(_REFERENCE) else str(node.op_type)


def read(path: Path, outputs: Sequence[str] | None) -> Graph:
    model = parse_model(path)
    graph = model.graph

    def short(name: str) -> str:
        return name.removeprefix(f"{graph.name}:")

    roots, names = [graph.outputs[0].name], None
    if outputs is not None:
        full = {short(name): name for name in _defined_names(graph)}
        names = choose_outputs((), outputs, full)
        roots = [full[name] for name in names]
    external = files.ExternalData(path)
    with Trace() as trace:
        reader = _Reader(model, external, trace)
        nodes, needed = _needed_nodes(graph, roots)
        reader.require_supported(nodes, needed)
        scope: dict[str, Any] = {}
        scope |= {function.name: functools.partial(reader.call, function, scope) for function in model.functions}
        for info in graph.inputs:
            with converting(f"input {short(info.name)!r}"):
                scope[info.name] = trace.input(short(info.name), schema.input_type(info))
        # Matrices are inputs until `with_layers` has looked for unrolled steps.
        weights: dict[str, Array] = {}
        for tensor in graph.parameters:
            with converting(f"parameter {short(tensor.name)!r}"):
                data = schema.tensor_data(tensor, external)
                if data.ndim == 2 and data.dtype.kind == "f":
                    weights[tensor.name] = data
                    scope[tensor.name] = trace.input(tensor.name, TensorType(data.dtype, data.shape))
                else:
                    scope[tensor.name] = trace.constant(data, copy=False)
        raised = reader.run(nodes, scope, short)
        if raised is not None:
            raise ModelError(f"the model raises an exception for every input: {raised.message}")
        results = [_lookup(scope, name) for name in roots]
        if names is None:
            results = _flattened(results[0])
            names = [f"output_{position}" for position in range(len(results))]
        if not results:
            raise ModelError("the model returns nothing")
        _require_available(results)
        tensors = [_as_output(name, result) for name, result in zip(names, results, strict=True)]
        unrolled = finish_graph(trace, names, tensors, drop_unused_inputs=outputs is not None)
    with converting("the graph"):
        return with_layers(unrolled, weights)


class _Reader:
    def __init__(self, model: Any, external: files.ExternalData, trace: Trace) -> None:
        self._model, self._external, self._trace = model, external, trace
        self._primitives = primitives_of(model)
        self._attributes: dict[str, dict[str, Any]] = {}
        self._called: set[str] = set()
        self._depth = self._items = 0

    def require_supported(self, nodes: Sequence[Any], needed: set[str]) -> None:
        functions = self._model.functions
        if any(function.name in needed for function in functions):
            nodes = [*nodes, *[node for function in functions for node in function.nodes]]
        uses = {(node.op_type, len(node.inputs)) for node in nodes if node.op_type in self._primitives}
        attributes = [found for key, count in uses for found in self._unsupported_attributes(key, count)]
        require_supported("MindIR", [operator_of(node, self._primitives) for node in nodes], SUPPORTED, attributes)

    def _unsupported_attributes(self, key: str, input_count: int) -> list[tuple[str, str, Any]]:
        """A primitive's attributes must be those parameters of its converter that the node's inputs leave open."""
        operator = self._primitives[key].op
        if operator not in OPERATORS:
            return []
        with converting(f"a {operator} operator"):
            attrs = self._attributes_of(key)
        positional, by_name = _parameters(OPERATORS[operator])
        taken = [*positional[input_count - self._has_token(key) :], *by_name]
        return [(operator, name, value) for name, value in attrs.items() if name not in taken]

    def call(self, function: Any, outer: Scope, *arguments: Any) -> Any:
        """Add a function's nodes to the graph. Each is added once at most, which rules out loops and blow-ups."""
        if function.name in self._called:
            raise ModelError(f"the function {function.name!r} is called twice or in a loop, which is not supported")
        if len(arguments) != len(function.inputs):
            raise ModelError(f"{function.name!r} takes {len(function.inputs)} arguments, got {len(arguments)}")
        self._called.add(function.name)
        self._depth += 1
        limits.check_nesting(self._depth)
        scope = ChainMap({info.name: x for info, x in zip(function.inputs, arguments, strict=True)}, outer)
        raised = self.run(function.nodes, scope, str)
        self._depth -= 1
        (result,) = function.outputs
        return raised or _lookup(scope, result.name)

    def run(self, nodes: Sequence[Any], scope: Scope, shorten: Callable[[str], str]) -> Raised | None:
        """Convert nodes in order, up to one that raises."""
        for node in nodes:
            with converting(f"node {shorten(''.join(node.outputs[:1]))!r} ({operator_of(node, self._primitives)})"):
                (name,) = node.outputs
                result = self._convert(node, scope)
                if isinstance(result, Raised):
                    return result
                scope[name] = self._checked(result, node)
        return None

    def _convert(self, node: Any, scope: Scope) -> Any:
        if node.op_type == "Constant":
            (attribute,) = node.attributes
            return self._lifted(schema.attribute_value(attribute, self._external))
        arguments = [_lookup(scope, name) for name in node.inputs]
        if node.op_type not in self._primitives:
            return _lookup(scope, node.op_type.removeprefix(_REFERENCE))(*arguments)
        operator = operator_of(node, self._primitives)
        if operator in ON_TENSORS:
            arguments = arguments[: len(arguments) - self._has_token(node.op_type)]
            _require_available(_flattened(tuple(arguments)))
            if not all(isinstance(x, Value) for x in _flattened(arguments[0])):
                raise ModelError("its first input is not a tensor")
        return OPERATORS[operator](*arguments, **self._attributes_of(node.op_type))

    def _has_token(self, key: str) -> bool:
        primitive = self._primitives[key]
        return primitive.op in ON_TENSORS and any(each.name == _HAS_TOKEN for each in primitive.attributes)

    def _attributes_of(self, key: str) -> dict[str, Any]:
        """Without those that have no effect, and those that have their one supported value."""
        if key not in self._attributes:
            primitive = self._primitives[key]
            fixed = FIXED_ATTRIBUTES.get(primitive.op, {}) | {_HAS_TOKEN: ANY} | dict.fromkeys(IGNORED_ATTRIBUTES, ANY)
            attributes = [each for each in primitive.attributes if fixed.get(each.name) is not ANY]
            values = {each.name: schema.attribute_value(each, self._external) for each in attributes}
            self._attributes[key] = {name: x for name, x in values.items() if name not in fixed or x != fixed[name]}
        return self._attributes[key]

    def _lifted(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple([self._lifted(item) for item in value])
        return self._trace.constant(value, copy=False) if isinstance(value, np.ndarray) else value

    def _count_items(self, sequence: tuple[Any, ...]) -> None:
        """A tuple of tuples doubles in size with each short node, and a split is as cheap to write."""
        count = sum(1 for _ in itertools.islice(_within(sequence), 1, limits.MAX_RESULTS + 2))
        limits.check_result_count(count)
        self._items += count
        if self._items > limits.MAX_NODES:
            raise ModelError(f"the model's tuples hold more items than the limit of {limits.MAX_NODES}")

    def _checked(self, result: Any, node: Any) -> Any:
        """A node's result, which must have the dtype that MindSpore found: its promotion rules are not NumPy's."""
        if isinstance(result, tuple):
            self._count_items(result)
        result = self._lifted(result) if isinstance(result, np.ndarray) else result
        declared = schema.declared_dtype(node) if isinstance(result, Value) else None
        if declared is not None and declared != result.dtype:
            raise ModelError(f"its result would be {result.dtype}, but the file declares {declared}")
        return result


def _defined_names(graph: Any) -> list[str]:
    given = [each.name for each in (*graph.inputs, *graph.parameters)]
    return given + [name for node in graph.nodes for name in node.outputs]


def _needed_nodes(graph: Any, roots: Sequence[str]) -> tuple[list[Any], set[str]]:
    """The nodes that `roots` depend on, in the file's order, and every name that they use."""
    needed, nodes = set(roots), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs, [node.op_type.removeprefix(_REFERENCE)])
            nodes.append(node)
    return nodes[::-1], needed


def _lookup(scope: Scope, name: str) -> Any:
    if name not in scope:
        raise ModelError(f"{name!r} is used before it is defined, so the graph has a cycle or is damaged")
    return scope[name]


@functools.lru_cache(maxsize=len(OPERATORS))
def _parameters(converter: Callable[..., Any]) -> tuple[list[str], list[str]]:
    """Those that an input or an attribute may give, and those that only an attribute may."""
    parameters = inspect.signature(converter).parameters.values()
    positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    return positional, [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]


def _require_available(items: Sequence[Any]) -> None:
    for item in items:
        if isinstance(item, Unavailable):
            raise ModelError(f"reading {item.what} is not supported")


def _flattened(result: Any) -> list[Any]:
    return [item for item in _within(result) if not isinstance(item, tuple)]


def _within(result: Any, depth: int = 0) -> Iterator[Any]:
    """A result and everything nested in it."""
    limits.check_nesting(depth)
    yield result
    for item in result if isinstance(result, tuple) else ():
        yield from _within(item, depth + 1)


def _as_output(name: str, result: Any) -> Tensor:
    if isinstance(result, Dim) or type(result) is int:
        return ops.from_dims(result)
    if not isinstance(result, Value):
        raise ModelError(f"the output {name!r} is not a tensor")
    return result
