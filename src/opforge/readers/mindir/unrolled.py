"""Finding the steps of a recurrent layer that MindSpore has unrolled.

A step is recognised only by its whole formula, operator for operator, so what is found computes what the layer does.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from opforge import ops
from opforge.core.graph import Graph, Value

# A name, which stands for one value wherever it occurs, or a formula.
_Pattern: TypeAlias = "str | _Formula"


class _Formula(NamedTuple):
    op: str
    operands: tuple[_Pattern, ...]
    # For a split: which of how many equal parts of the columns.
    part: tuple[int, int] | None = None
    name: str | None = None


class Kind(NamedTuple):
    """`formula` is that of the next `h`. It names the next value of any other state `s` "next s"."""

    layer: Callable[..., Any]
    gates: int
    states: tuple[str, ...]
    formula: _Formula


class Step(NamedTuple):
    """It reads entry `time` along `axis` of `sequence`. `outputs` are the values that hold its output."""

    kind: Kind
    sequence: Value
    axis: int
    time: int
    lengths: Value | None
    weights: Mapping[str, Value]
    before: Sequence[Value]
    after: Sequence[Value]
    outputs: Sequence[Value]


def _call(op: str, *operands: _Pattern) -> _Formula:
    return _Formula(op, operands)


def _kinds(has_bias: bool) -> Iterator[Kind]:
    add, multiply, sigmoid, tanh = (partial(_call, op) for op in ("add", "multiply", "sigmoid", "tanh"))

    def biased(total: _Formula, bias: str) -> _Formula:
        return add(total, bias) if has_bias else total

    def parts(x: _Formula, count: int) -> list[_Formula]:
        return [_Formula("split", (x,), (position, count)) for position in range(count)]

    from_x, from_h = (_call("matmul", x, _call("transpose", w)) for x, w in (("x", "w_ih"), ("h", "w_hh")))
    inputs, hidden = biased(from_x, "b_ih"), biased(from_h, "b_hh")
    for activation in ("tanh", "relu"):
        yield Kind(partial(ops.rnn, activation=activation), 1, ("h",), _call(activation, add(inputs, hidden)))

    (x_reset, x_update, x_new), (h_reset, h_update, h_new) = parts(inputs, 3), parts(hidden, 3)
    new = tanh(add(x_new, multiply(sigmoid(add(x_reset, h_reset)), h_new)))
    yield Kind(ops.gru, 3, ("h",), add(new, multiply(sigmoid(add(x_update, h_update)), _call("subtract", "h", new))))

    enter, forget, new, output = parts(biased(biased(add(from_x, from_h), "b_ih"), "b_hh"), 4)
    c = add(multiply(sigmoid(forget), "c"), multiply(sigmoid(enter), tanh(new)))._replace(name="next c")
    yield Kind(ops.lstm, 4, ("h", "c"), multiply(sigmoid(output), tanh(c)))


_KINDS = [*_kinds(True), *_kinds(False)]


def steps_of(graph: Graph) -> Iterator[Step]:
    """In the order of the simplified `graph`. A step whose results are masked is given with its mask, and without."""
    selects: dict[Value, list[Value]] = defaultdict(list)
    for node in graph.nodes:
        if node.op == "where":
            selects[node.inputs[1]].append(node.outputs[0])
    for y in [node.outputs[0] for node in graph.nodes]:
        for kind in _KINDS:
            found: dict[str, Value] = {}
            if _matches(kind.formula, y, found) and (step := _step(kind, found | {"next h": y})):
                yield step
                yield from _masked(step, selects)


def _matches(pattern: _Pattern, value: Value, found: dict[str, Value]) -> bool:
    if isinstance(pattern, str):
        return found.setdefault(pattern, value) is value
    node = value.producer
    if node is None or node.op != pattern.op or (pattern.name and not _matches(pattern.name, value, found)):
        return False
    if node.op == "transpose" and node.attrs["axes"] not in ((1, 0), (-1, -2)):
        return False
    if pattern.part is not None:
        (position, count), sizes = pattern.part, node.attrs["sizes"]
        if sizes != sizes[:1] * count or node.attrs["axis"] not in (1, -1) or node.outputs[position] is not value:
            return False
    return all(_matches(*pair, found) for pair in zip(pattern.operands, node.inputs, strict=True))


def _step(kind: Kind, found: Mapping[str, Value]) -> Step | None:
    """None unless its input is an entry of a sequence, and only the rows are broadcast."""
    x, y = found["x"], found["next h"]
    if any(value.dtype != y.dtype or value.ndim != 2 - name.startswith("b_") for name, value in found.items()):
        return None
    hidden = _shape(y)[1]
    before, after = ([found[prefix + name] for name in kind.states] for prefix in ("", "next "))
    weights = {name: value for name, value in found.items() if name.startswith(("w_", "b_"))}
    if not isinstance(hidden, int) or any(_shape(state)[1] != hidden for state in (*before, *after)):
        return None
    # The runtimes have no fused layer in float64.
    if y.dtype not in ("float16", "float32") or any(
        _shape(weight)[0] != kind.gates * hidden for weight in weights.values()
    ):
        return None
    entry = _entry(x)
    return None if entry is None else Step(kind, *entry, None, weights, before, after, [y])


def _entry(x: Value) -> tuple[Value, int, int] | None:
    """The sequence, its axis of time and the index, where `x` is `sequence[index]` or `sequence[:, index]`."""
    node = x.producer
    if node is not None and node.op == "take" and (indices := node.inputs[1].constant) is not None:
        index = None if indices.ndim else int(indices)
    elif node is not None and node.op == "reshape" and (node := node.inputs[0].producer) and node.op == "slice":
        is_single = node.attrs["step"] == 1 and _shape(node.outputs[0])[node.attrs["axis"]] == 1
        index = (node.attrs["start"] or 0) if is_single else None
    else:
        return None
    shape = list(_shape(node.inputs[0]))
    if len(shape) != 3 or not isinstance(index, int) or (axis := node.attrs["axis"] % 3) == 2:
        return None
    steps = shape.pop(axis)
    return (
        (node.inputs[0], axis, index) if isinstance(steps, int) and index < steps and tuple(shape) == x.shape else None
    )


def _masked(step: Step, selects: Mapping[Value, Sequence[Value]]) -> Iterator[Step]:
    """The step whose states are `where(lengths > index, new, old)`, and whose output is 0 where they are old."""
    candidates = selects.get(step.after[0], ())
    for mask in dict.fromkeys(_operand(y, 0) for y in candidates):
        lengths = _lengths(mask, step.time, _shape(step.after[0])[1])
        after = [
            next((y for y in selects.get(new, ()) if _operand(y, 0) is mask and _operand(y, 2) is old), None)
            for old, new in zip(step.before, step.after, strict=True)
        ]
        kept = [y for y in after if y is not None]
        if lengths is not None and len(kept) == len(after):
            outputs = [y for y in candidates if _operand(y, 0) is mask and _is_zero(_operand(y, 2))]
            yield step._replace(lengths=lengths, after=kept, outputs=outputs)


def _lengths(mask: Value, index: int, hidden: Any) -> Value | None:
    """The integers [B, hidden] that `mask` compares with `index`, if all their columns are alike."""
    if mask.producer is None or mask.producer.op != "greater":
        return None
    lengths, bound = mask.producer.inputs
    if bound.constant is None or bound.shape != () or bound.constant != index or lengths.dtype.kind != "i":
        return None
    node = lengths.producer
    if node is None or node.op != "transpose" or lengths.ndim != 2 or _shape(lengths)[1] != hidden:
        return None
    source = node.inputs[0].producer if node.attrs["axes"] in ((1, 0), (-1, -2)) else None
    while source is not None and source.op == "astype":
        source = source.inputs[0].producer
    return lengths if source is not None and source.op == "broadcast_to" and source.inputs[0].ndim == 1 else None


def _is_zero(x: Value) -> bool:
    if x.producer is not None:
        return x.producer.op == "full" and _is_zero(x.producer.inputs[0])
    return x.constant is not None and not x.constant.any()


def _operand(y: Value, position: int) -> Value:
    assert y.producer is not None
    return y.producer.inputs[position]


def _shape(x: Value) -> tuple[Any, ...]:
    return x.shape or ()
