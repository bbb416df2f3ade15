"""Making a graph cheaper without changing its results or dropping a check on its inputs."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from opforge import ops
from opforge.core import dims
from opforge.core.dispatch import apply
from opforge.core.graph import Graph, Node, Value
from opforge.core.operator import Attrs, Operator, Trait, exact_key, registry
from opforge.core.replay import rebuild, replay
from opforge.core.tracing import Trace
from opforge.core.types import Tensor
from opforge.ops.control import COND, branch_operands
from opforge.ops.lengths import BOUND_LENGTHS, bounded_lengths
from opforge.ops.loops import SCAN

_RESHAPES = ("reshape", "expand_dims", "squeeze")
# Each pass over a scan finds the carries that feed those found before. Past this many, all are kept.
_MAX_TRIMS = 8


def simplify(graph: Graph) -> Graph:
    """Fold constants, merge repeated nodes, cancel inverse pairs, merge reshapes and drop what is unused."""
    seen: dict[Any, Any] = {}

    def rewrite(op: Operator, inputs: Sequence[Value], attrs: Attrs) -> Any:
        if op is COND and inputs[0].constant is not None:
            taken = 0 if inputs[0].constant.item() else 1
            operands = branch_operands(inputs[1:], attrs["if_true"])[taken]
            return replay(prune(attrs["if_false" if taken else "if_true"]), operands, rewrite, traced=True)
        # Values trace `==`, so they are keyed by identity; `seen` keeps them alive.
        key = (op, *map(id, inputs), *[(name, exact_key(attr)) for name, attr in attrs.items()])
        if key not in seen or is_random(op, attrs):
            shortcut = _SHORTCUTS[op.key](inputs, attrs) if op.key in _SHORTCUTS else None
            if op.key in _RESHAPES and inputs[0].shape is not None:
                shortcut = _merge_reshapes(op, inputs[0], attrs)
            result = apply(op, inputs, with_nested(attrs, simplify)) if shortcut is None else shortcut
            seen[key] = op.pack([Trace.active().lift(x) for x in op.unpack(result)]), inputs
        return seen[key][0]

    return prune(rebuild(prune(graph, trims=True), rewrite))


def is_random(op: Operator, attrs: Attrs) -> bool:
    """Whether a call draws random numbers, itself or in a graph that it holds."""
    nested = [node.operator for attr in attrs.values() if isinstance(attr, Graph) for node in attr.walk()]
    return any(Trait.RANDOM in each.traits for each in (op, *nested))


def prune(
    graph: Graph, outputs: Sequence[Value] | None = None, *, keep_checks: bool = True, trims: bool = False
) -> Graph:
    """The graph without the nodes that `outputs` do not need. Every input stays.

    With `keep_checks`, a dropped operator that takes lengths leaves a `bound_lengths` node behind. Where its rank
    is unknown, so is the bound, and it stays. `trims` also drops what is unused of a scan; that graph is only fit
    to be replayed, since values still name the whole scan as their producer.
    """
    outputs = graph.outputs if outputs is None else outputs
    live: set[Value] = set(outputs)
    checked: set[tuple[int, Any]] = set()
    nodes = []
    for node in reversed(graph.nodes):
        use = node.operator.lengths(node.inputs, node.attrs) if keep_checks and node.operator.lengths else None
        if live.isdisjoint(node.outputs):
            if use is None or (id(use[0]), use[1]) in checked:
                continue
            if use[0].constant is not None and isinstance(use[1], int):  # Tracing has checked these.
                continue
            node = node if use[1] is None else _check_only(node, *use)
        if use is not None and use[1] is not None:
            checked.add((id(use[0]), use[1]))
        node = _trimmed_scan(node, live) if trims and node.operator is SCAN else node
        nodes.append(node)
        live.update(node.inputs, node.outputs)
        live.update(graph.sources[name][0] for name in node.symbols)
        # A size that depends on data is defined by one value, which those whose types mention it need too.
        for value in node.outputs:
            for size in value.shape or ():
                if not isinstance(size, int):
                    live.update(graph.sources[name][0] for name in size.symbols)
    sources = {name: source for name, source in graph.sources.items() if source[0] in live or not source[0].producer}
    conditions = [condition for condition in graph.conditions if condition.size.symbols <= sources.keys()]
    return Graph(graph.inputs, outputs, nodes[::-1], conditions, sources, graph.metadata)


def with_nested(attrs: Attrs, transform: Callable[[Graph], Graph]) -> Attrs:
    """Attributes with a pass applied to the graphs among them."""
    return {key: transform(attr) if isinstance(attr, Graph) else attr for key, attr in attrs.items()}


def _trimmed_scan(node: Node, live: set[Value]) -> Node:
    """The scan with only the results that are `live`, and the carries and operands that those need."""
    body: Graph = node.attrs["body"]
    carries, sequences = (
        node.attrs["carries"],
        range(node.attrs["carries"], node.attrs["carries"] + node.attrs["sequences"]),
    )
    results = {position for position, y in enumerate(node.outputs) if y in live}
    for attempt in itertools.count():
        results |= set(range(carries if attempt == _MAX_TRIMS else 0))
        part = prune(body, [body.outputs[position] for position in sorted(results)])
        read = {x for inner in part.nodes for x in inner.inputs}
        kept = {i for i, x in enumerate(body.inputs) if x in read or (i < carries and i in results)}
        # A sequence gives the number of steps.
        kept |= {sequences[0]} if kept.isdisjoint(sequences) else set()
        sources = {name: source for name, source in part.sources.items() if source[0].producer is not None}
        wanted = set().union(*[inner.symbols for inner in part.nodes])
        while True:
            for x in [body.inputs[i] for i in sorted(kept)]:
                wanted |= dims.symbols_of(x.shape)
                for axis, size in enumerate(x.shape or ()):
                    if isinstance(size, dims.Dim) and size.name is not None:
                        sources.setdefault(size.name, (x, axis))
            if not (missing := wanted - sources.keys()):
                break
            defining = {body.sources[name][0] for name in missing}
            kept |= {i for i, x in enumerate(body.inputs) if x in defining}
        if (grown := results | {i for i in kept if i < carries}) == results:
            break
        results = grown
    conditions = [condition for condition in part.conditions if condition.size.symbols <= sources.keys()]
    attrs = {
        **node.attrs,
        "body": Graph([body.inputs[i] for i in sorted(kept)], part.outputs, part.nodes, conditions, sources),
        "carries": sum(i < carries for i in kept),
        "sequences": len(kept.intersection(sequences)),
    }
    return Node(
        SCAN, tuple([node.inputs[i] for i in sorted(kept)]), tuple([node.outputs[i] for i in sorted(results)]), attrs
    )


def _check_only(node: Node, lengths: Value, steps: Any) -> Node:
    if node.operator is BOUND_LENGTHS:
        return node
    attrs = {"steps": steps, "owner": node.operator.label}
    (type,) = BOUND_LENGTHS.output_types([lengths.type], attrs)
    output = Value(lengths.trace, f"{node.outputs[0].name}_lengths", type)
    output.producer = Node(BOUND_LENGTHS, (lengths,), (output,), attrs)
    return output.producer


def _produced_by(x: Value, name: str) -> Node | None:
    return x.producer if x.producer is not None and x.producer.op == name and x.shape is not None else None


def _merge_reshapes(op: Operator, x: Value, attrs: Attrs) -> Tensor:
    (result,) = op.output_types([x.type], attrs)
    if x.producer is not None and x.producer.op == "reshape" and x.producer.inputs[0].shape is not None:
        x = x.producer.inputs[0]
    return x if x.shape == result.shape else ops.reshape(x, result.shape, allowzero=True)


def _merge_reverses(inputs: Sequence[Value], attrs: Attrs) -> Tensor | None:
    first = _produced_by(inputs[0], "reverse")
    if first is None:
        return None
    rank = len(inputs[0].shape or ())
    axes = {axis % rank for axis in first.attrs["axes"]} ^ {axis % rank for axis in attrs["axes"]}
    return ops.reverse(first.inputs[0], sorted(axes)) if axes else first.inputs[0]


def _cancel_reverse_sequences(inputs: Sequence[Value], attrs: Attrs) -> Tensor | None:
    x, lengths = inputs
    first, shape = _produced_by(x, "reverse_sequence"), x.shape or ()
    if first is None or first.inputs[1] is not lengths or lengths.shape is None:
        return None
    if any((first.attrs[axis] - attrs[axis]) % len(shape) for axis in attrs):
        return None
    bounded_lengths("reverse_sequence", lengths, shape[attrs["seq_axis"]], x)
    return first.inputs[0]


def _merge_transposes(inputs: Sequence[Value], attrs: Attrs) -> Tensor | None:
    (x,), axes = inputs, attrs["axes"]
    first = _produced_by(x, "transpose")
    if first is not None:
        x, axes = first.inputs[0], [first.attrs["axes"][axis] for axis in axes]
    if x.shape is not None and all(axis % len(axes) == position for position, axis in enumerate(axes)):
        return x
    return None if first is None else ops.transpose(x, axes)


def _drop_if_same_shape(name: str) -> Callable[[Sequence[Value], Attrs], Tensor | None]:
    """For operators that change nothing when they keep the shape."""

    def shortcut(inputs: Sequence[Value], attrs: Attrs) -> Tensor | None:
        if inputs[0].shape is None or attrs.get("step", 1) != 1:
            return None
        (result,) = registry[name].output_types([x.type for x in inputs], attrs)
        return inputs[0] if result == inputs[0].type else None

    return shortcut


_SHORTCUTS: dict[str, Callable[[Sequence[Value], Attrs], Tensor | None]] = {
    "reverse": _merge_reverses,
    "reverse_sequence": _cancel_reverse_sequences,
    "transpose": _merge_transposes,
    "concat": lambda inputs, attrs: inputs[0] if len(inputs) == 1 else None,
    **{name: _drop_if_same_shape(name) for name in ("slice", "pad", "broadcast_to")},
}
