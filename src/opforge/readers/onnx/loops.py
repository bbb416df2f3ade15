"""Loop, Scan and SequenceMap."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

from opforge import ops
from opforge.core.conditions import require_at_least, require_equal
from opforge.core.dims import Size
from opforge.core.errors import ModelError
from opforge.core.graph import Value
from opforge.core.tracing import Trace
from opforge.core.types import Tensor, known_shape
from opforge.ops.loops import loop
from opforge.readers.onnx.sequence import Item, Run, TensorSequence, forms_of, joined_forms, pack, unpack
from opforge.readers.onnx.sequences import element_at, without_optional
from opforge.readers.onnx.site import Converter, Site
from opforge.readers.onnx.structure import Flow

# From the step's number and what is carried, to whether to go on, what is carried next, and what is stacked.
_Step: TypeAlias = Callable[[Value, list[Item]], tuple[Tensor, Sequence[Item], Sequence[Tensor]]]

# SequenceMap repeats its body for up to this many single tensors, which so keep their own shapes.
_MOST_WRITTEN_OUT = 32
# Up to here, float32 cannot round a quotient of whole numbers onto a whole number.
_EXACT_SPAN = 2**23


class _Unsettled(Exception):
    """A step has shown that the sequences must be carried in a more general way."""


class _LoopOfItems:
    """A loop that may carry sequences.

    Those at the positions in `appended` only grow, unread, by tensors. Where these have one shape they are stacked as
    results of the steps, which takes linear time and leaves the carry's sizes alone.
    """

    def __init__(self, step: _Step, initial: Sequence[Item], appended: Collection[int]) -> None:
        self._step, self._initial, self._outside = step, initial, Trace.active()
        self._added = dict.fromkeys(appended, 0)
        self._forms = forms_of(self._carried(initial))

    def run(self, limit: Value | Size | None, proceed: Value | None) -> list[Item]:
        """What is carried at the end, then what was stacked."""
        while True:
            try:
                carry, ys = loop(
                    self._flat, pack(self._carried(self._initial), self._forms), limit=limit, proceed=proceed
                )
            except _Unsettled:
                continue
            results, stacked = unpack(carry, self._forms), list(ys)
            for position, count in self._added.items():
                start, runs, stacked = self._initial[position], stacked[:count], stacked[count:]
                assert isinstance(start, TensorSequence)
                results[position] = TensorSequence(runs[0].dtype, (*start.parts, _interleaved(runs)))
            return [*results, *stacked]

    def _carried(self, items: Sequence[Item]) -> list[Item]:
        return [TensorSequence(item.dtype) if i in self._added else item for i, item in enumerate(items)]

    def _flat(self, index: Value, carry: Sequence[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        proceed, items, ys = self._step(index, unpack(carry, self._forms))
        added: list[Tensor] = []
        for position in self._added:
            sequence = items[position]
            if not isinstance(sequence, TensorSequence) or not self._can_stack(sequence):
                del self._added[position]
                self._forms = forms_of(self._carried(self._initial))
                raise _Unsettled
            self._added[position] = len(sequence.parts)
            added += sequence.parts
        carried = self._carried(items)
        forms = joined_forms(self._forms, forms_of(carried), self._outside)
        before, self._forms = self._forms, forms
        if [form and form.shape for form in before] != [form and form.shape for form in forms]:
            raise _Unsettled
        return proceed, pack(carried, forms), [*added, *ys]

    def _can_stack(self, sequence: TensorSequence) -> bool:
        return bool(sequence.parts) and sequence.is_listed and not sequence.form.seen_from(self._outside).ragged


def _interleaved(stacks: Sequence[Tensor]) -> Run:
    if len(stacks) == 1:
        return Run(stacks[0], {})
    steps, *shape = stacks[0].shape
    return Run(ops.reshape(ops.stack(stacks, 1), (steps * len(stacks), *shape), allowzero=True), {})


def _tensors(what: str, items: Sequence[Item]) -> list[Value]:
    tensors = [item for item in items if not isinstance(item, TensorSequence)]
    if len(tensors) < len(items):
        raise ModelError(f"{what} must be tensors, not sequences")
    return tensors


def _of_its_kind(item: Item, initial: Item) -> Item:
    """ONNX Runtime does not tell a tensor from an optional that holds one, and PyTorch's loops mix them."""
    if isinstance(initial, Value):
        return without_optional(item)
    return (
        TensorSequence(item.dtype, (item,), is_optional=True)
        if initial.is_optional and isinstance(item, Value)
        else item
    )


def _trips(limit: Value | None) -> Value | Size | None:
    """PyTorch counts the steps of `range(a, b, step)` as `ceil((b - a) / step)` in floating point. That is a size."""
    node = None if limit is None else limit.producer
    for op in ("astype", "ceil"):
        node = node.inputs[0].producer if node is not None and node.op == op else None
    if node is None or node.op != "divide" or node.outputs[0].dtype.itemsize < 4:
        return limit
    cast, step = node.inputs[0].producer, node.inputs[1].constant
    span = cast.inputs[0].entries if cast is not None and cast.op == "astype" else None
    if span is None or step is None or span.size != 1 or step.size != 1 or not (step.item() and step.item() % 1 == 0):
        return limit
    size: Size = span.item()
    for extent in (size, -size):
        require_at_least(_EXACT_SPAN, extent, lambda: f"a range counted in floats may span {_EXACT_SPAN} at most")
    return -(-size // int(step.item()))


def _loop(site: Site, limit: Value | None, proceed: Value | None, *initial: Item) -> list[Item]:
    """As in ONNX Runtime, the body's condition counts even where the node has none."""
    body, count = site.attrs["body"], len(initial)
    if len(body.input) != count + 2 or len(body.output) <= count or len(body.output) != len(site.wanted) + 1:
        raise ModelError(f"the body must have {count + 2} inputs and {max(count, len(site.wanted)) + 1} outputs")
    flow = Flow(body)
    ends = [(taken.name, given.name) for taken, given in zip(body.input[2:], body.output[1:], strict=False)]
    # What never changes is not carried, so that a constant stays one: it may be an axis.
    changing = [position for position, names in enumerate(ends) if not flow.keeps(*names)]

    def with_unchanged(items: Sequence[Item]) -> list[Item]:
        changed = dict(zip(changing, items, strict=False))
        return [changed.get(position, item) for position, item in enumerate(initial)]

    def step(index: Value, carried: list[Item]) -> tuple[Tensor, Sequence[Item], Sequence[Tensor]]:
        counters = zip((index, Trace.active().constant(True)), body.input, strict=False)
        declared = [ops.expand_dims(x) if len(info.type.tensor_type.shape.dim) == 1 else x for x, info in counters]
        again, *results = site.surroundings.branch(body, [*declared, *with_unchanged(carried)])
        again, *ys = _tensors("the condition and the scan outputs", [again, *results[count:]])
        return again, [_of_its_kind(results[position], initial[position]) for position in changing], ys

    appended = [
        place
        for place, position in enumerate(changing)
        if isinstance(initial[position], TensorSequence) and flow.only_appends(*ends[position])
    ]
    results = _LoopOfItems(step, [initial[position] for position in changing], appended).run(_trips(limit), proceed)
    return [*with_unchanged(results), *results[len(changing) :]]


def _sequence_map(site: Site, first: TensorSequence, *others: Item) -> Sequence[Item]:
    body, inputs, count = site.attrs["body"], (first, *others), len(site.wanted)
    if len(body.output) != count:
        raise ModelError(f"the body must have the node's {count} output(s)")
    sequences = [item for item in inputs if isinstance(item, TensorSequence)]
    for sequence in sequences:
        require_equal(first.length, sequence.length, lambda: "the sequences must have one length")

    def step(index: Value, mapped: list[Any]) -> tuple[None, list[Item], list[Tensor]]:
        elements = [element_at(item, index) if isinstance(item, TensorSequence) else item for item in inputs]
        results = _tensors("the body's outputs", site.surroundings.branch(body, elements))
        return (
            None,
            [TensorSequence(y.dtype, (*so_far.parts, y)) for so_far, y in zip(mapped, results, strict=True)],
            [],
        )

    mapped: list[Item] = [TensorSequence(first.dtype)] * count
    if len(first.parts) > _MOST_WRITTEN_OUT or not all(sequence.is_listed for sequence in sequences):
        return _LoopOfItems(step, mapped, range(count)).run(first.length, None)
    for position in range(len(first.parts)):
        _, mapped, _ = step(Trace.active().constant(position), mapped)
    return mapped


def _per_tensor(site: Site, name: str, count: int) -> list[int]:
    values: list[int] = site.attrs.get(name, [0] * count)
    if len(values) != count:
        raise ModelError(f"{name} must have {count} entries, got {len(values)}")
    if name.endswith("directions") and not set(values) <= {0, 1}:
        raise ModelError(f"{name} may hold only 0 and 1, got {values}")
    return values


def _scan(site: Site, *inputs: Value) -> Sequence[Tensor]:
    body, scanned = site.attrs["body"], site.attrs["num_scan_inputs"]
    operands = inputs[1:] if site.opset < 9 else inputs
    count = len(operands) - scanned
    if scanned < 1 or not 0 <= count <= len(body.output) or len(body.output) != len(site.wanted):
        raise ModelError(f"num_scan_inputs={scanned} does not fit the inputs and outputs of the node and its body")

    def step(states: Sequence[Value], slices: Sequence[Value]) -> tuple[tuple[Value, ...], tuple[Value, ...]]:
        results = tuple(_tensors("the body's outputs", site.surroundings.branch(body, [*states, *slices])))
        return results[:count], results[count:]

    states, xs = operands[:count], operands[count:]
    if site.opset < 9:
        return _scan_each_row(step, inputs[0], states, xs, _per_tensor(site, "directions", scanned))
    (x_axes, x_back), (y_axes, y_back) = (
        [_per_tensor(site, f"scan_{side}_{what}", number) for what in ("axes", "directions")]
        for side, number in (("input", scanned), ("output", len(site.wanted) - count))
    )
    # A backward scan leaves each result at its step, which is where a prepended one goes.
    reverse = all(x_back)

    def ordered(x: Tensor, back: int) -> Tensor:
        return x if back == reverse else ops.reverse(x, 0)

    xs = tuple(ordered(ops.moveaxis(x, axis, 0), back) for x, axis, back in zip(xs, x_axes, x_back, strict=True))
    last, ys = ops.scan(step, states, xs, reverse=reverse)
    return [*last, *(ops.moveaxis(ordered(y, back), 0, axis) for y, axis, back in zip(ys, y_axes, y_back, strict=True))]


def _scan_each_row(
    step: Callable[..., Any], lengths: Value | None, states: Sequence[Value], xs: Sequence[Value], backward: list[int]
) -> Sequence[Tensor]:
    """Opset 8: every tensor has a batch axis first, and the results past a row's length are 0."""
    rows, steps = known_shape("scan", xs[0])[:2]
    counts = ops.full((rows,), steps, dtype="int64", like=xs[0]) if lengths is None else lengths
    ordered = tuple(ops.reverse_sequence(x, counts) if back else x for x, back in zip(xs, backward, strict=True))

    def row(_: None, inputs: Any) -> tuple[None, Any]:
        length, first, sequences = inputs

        def masked(old: Any, inputs: Any) -> tuple[Any, Any]:
            real, slices = inputs
            new, ys = step(old, slices)
            kept = tuple(ops.where(real, a, b) for a, b in zip(new, old, strict=True))
            return kept, tuple(ops.where(real, y, ops.zeros_like(y)) for y in ys)

        return None, ops.scan(masked, first, (ops.arange(steps, like=length) < length, sequences))

    _, (last, ys) = ops.scan(row, None, (counts, tuple(states), ordered))
    return [*last, *ys]


CONVERTERS: dict[str, Converter] = {"Loop": _loop, "Scan": _scan, "SequenceMap": _sequence_map}
