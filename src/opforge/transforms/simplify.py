"""Making a graph cheaper without changing its results or dropping a check on its inputs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opforge import ops
from opforge.core.dispatch import apply
from opforge.core.graph import Graph, Node, Value
from opforge.core.operator import Attrs, Operator, Trait, exact_key, registry
from opforge.core.replay import rebuild, replay, with_nested
from opforge.core.tracing import Trace
from opforge.core.types import Tensor
from opforge.ops.control import COND, branch_operands
from opforge.ops.lengths import bounded_lengths
from opforge.ops.loops import SCAN
from opforge.transforms.prune import prune

_RESHAPES = ("reshape", "expand_dims", "squeeze")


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
        if key not in seen or _is_random(op, attrs):
            shortcut = _SHORTCUTS[op.key](inputs, attrs) if op.key in _SHORTCUTS else None
            if op.key in _RESHAPES and inputs[0].shape is not None:
                shortcut = _merge_reshapes(op, inputs[0], attrs)
            result = apply(op, inputs, with_nested(attrs, simplify)) if shortcut is None else shortcut
            seen[key] = op.pack([Trace.active().lift(x) for x in op.unpack(result)]), inputs
        return seen[key][0]

    return prune(rebuild(prune(graph, trim_scans=True), rewrite))


def _is_random(op: Operator, attrs: Attrs) -> bool:
    """Whether a call draws random numbers, itself or in a graph that it holds."""
    nested = [node.operator for attr in attrs.values() if isinstance(attr, Graph) for node in attr.walk()]
    return any(Trait.RANDOM in each.traits for each in (op, *nested))


def _produced_by(x: Value, name: str) -> Node | None:
    return x.producer if x.producer is not None and x.producer.op == name and x.shape is not None else None


def _merge_reshapes(op: Operator, x: Value, attrs: Attrs) -> Tensor:
    (result,) = op.output_types([x.type], attrs)
    while x.producer is not None and keeps_order(x.producer.op, x.producer.inputs, x.producer.attrs):
        x = x.producer.inputs[0]
    return x if x.shape == result.shape else ops.reshape(x, result.shape, allowzero=True)


def keeps_order(op: str, inputs: Sequence[Value], attrs: Attrs) -> bool:
    """Whether a call is a reshape, or a transpose that moves only axes of size 1 and so amounts to one."""
    if op not in ("reshape", "transpose") or (shape := inputs[0].shape) is None:
        return False
    moved = [axis % len(shape) for axis in attrs.get("axes", ()) if shape[axis] != 1]
    return moved == sorted(moved)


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


def _drop_constant_carries(inputs: Sequence[Value], attrs: Attrs) -> Tensor | None:
    """A carry to which each step gives its first value again, as written loops have, becomes a plain operand."""
    body, carries = attrs["body"], attrs["carries"]
    fixed = [k for k in range(carries) if _is_same_constant(inputs[k], body.outputs[k])]
    if not fixed:
        return None
    order = [*[k for k in range(len(inputs)) if k not in fixed], *fixed]
    outputs = [y for k, y in enumerate(body.outputs) if k not in fixed]
    rest = Graph([body.inputs[k] for k in order], outputs, body.nodes, body.conditions, body.sources)
    changes = {"body": simplify(rest), "carries": carries - len(fixed)}
    results = iter(apply(SCAN, [inputs[k] for k in order], {**attrs, **changes}) if outputs else ())
    return tuple([inputs[k] if k in fixed else next(results) for k in range(len(body.outputs))])


def _is_same_constant(first: Value, output: Value) -> bool:
    node = _produced_by(output, "identity")
    a, b = first.constant, (output if node is None else node.inputs[0]).constant
    return a is not None and b is not None and a.shape == b.shape and a.tobytes() == b.tobytes()


def _known_size(inputs: Sequence[Value], attrs: Attrs) -> Tensor | None:
    size = inputs[0].constant
    return None if size is None or size < 0 else np.empty((int(size), 0), np.float32)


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
    "scan": _drop_constant_carries,
    "size_carrier": _known_size,
    "transpose": _merge_transposes,
    "concat": lambda inputs, attrs: inputs[0] if len(inputs) == 1 else None,
    **{name: _drop_if_same_shape(name) for name in ("slice", "pad", "broadcast_to")},
}
