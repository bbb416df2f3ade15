"""Recurrent layers, scans and running totals along time. Each starts from the states that the last chunk left."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opforge import ops
from opforge.core.graph import Graph
from opforge.core.types import Tensor, replace_axis
from opforge.ops.loops import scan_operands
from opforge.ops.recurrent.built_in import OPERANDS
from opforge.ops.recurrent.layer import LayerOperator
from opforge.ops.recurrent.signature import named
from opforge.transforms.streaming.calls import ChunkCall
from opforge.transforms.streaming.links import Labels, Links
from opforge.transforms.streaming.timeline import Obstacle, Timed

# From the sequences and the states, to the outputs and the next states.
_Run = Callable[[list[Tensor], list[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]
_BACKWARDS = "runs backwards in time"
_VARYING_OPERAND = "takes a whole signal as a weight or a state"


class Final(NamedTuple):
    """What depends on a state after the chunk's last step. It is None if the signal's own end would give another."""

    value: Tensor


class Late(Exception):
    """A sequence is known only after the steps that it belongs to, through the fault of earlier nodes."""


def layer(call: ChunkCall) -> Any:
    op, attrs = call.node.operator, call.attrs
    operands, seq_axis = named(call.operands, attrs["given"]), attrs.get("seq_axis", 0)
    states = ("h0", "c0")
    if isinstance(op, LayerOperator):
        states = attrs["cell"].states if "cell" in attrs else op.layer.built_in.states  # type: ignore[attr-defined]
    x = operands["x"]
    if not isinstance(x, Timed) or x.axis == 2:
        raise Obstacle(_VARYING_OPERAND)
    if x.axis != seq_axis:
        return call.local(_along_rows(call, states, seq_axis))
    shapes: Any = call.shapes[1:]
    if shapes[0][0] != 1 or attrs.get("reverse") or attrs.get("direction") == "reverse":
        raise Obstacle(_BACKWARDS if shapes[0][0] == 1 else f"is bidirectional, so it also {_BACKWARDS}")
    if "lengths" in operands:
        raise Obstacle("takes lengths, which count from the start of the whole signal")
    names = [name for name in ("x", "resets") if name in operands]
    if any(isinstance(operand, Timed) for name, operand in operands.items() if name not in names):
        raise Obstacle(_VARYING_OPERAND)
    given = [*attrs["given"], *[name for name in states if name not in operands]]
    if isinstance(op, LayerOperator) and "cell" not in attrs:
        given.sort(key=OPERANDS.index)

    def run(sequences: list[Tensor], before: list[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        own = operands | dict(zip((*names, *states), (*sequences, *before), strict=True))
        y, *after = call.run([own[name] for name in given], given=tuple(given))
        return [y], after

    xs = [call.timed(attrs["given"].index(name), seq_axis, x) for name in names]
    zeros = {
        name: ops.zeros(shape, dtype=x.body.dtype, like=x.body) for name, shape in zip(states, shapes, strict=True)
    }
    ys, finals = _recurrence(call, xs, [operands.get(name, zeros[name]) for name in states], run, seq_axis)
    return [*ys, *finals]


def scan(call: ChunkCall) -> Any:
    body, carries, count = call.attrs["body"], call.attrs["carries"], call.attrs["sequences"]
    initial, sequences, closed = scan_operands(call.operands, carries, count)
    timed = [x for x in sequences if isinstance(x, Timed)]
    if any(isinstance(x, Timed) for x in (*initial, *closed)) or any(x.axis for x in timed):
        raise Obstacle("reads more of the signal than one step at a time")
    if call.attrs["reverse"]:
        raise Obstacle(_BACKWARDS)
    # Exporters carry weights too.
    changing = [position for position in range(carries) if not _is_kept(body, position)]

    def run(xs: list[Tensor], before: list[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        own = dict(zip(changing, before, strict=True))
        results = call.run([*[own.get(position, x) for position, x in enumerate(initial)], *xs, *closed])
        return results[carries:], [results[position] for position in changing]

    xs = [call.timed(carries + position, 0, timed[0]) for position in range(count)]
    ys, finals = _recurrence(call, xs, [initial[position] for position in changing], run, 0)
    last = dict(zip(changing, finals, strict=True))
    return [*[last.get(position, x) for position, x in enumerate(initial)], *ys]


def cumulative_sum(call: ChunkCall) -> Any:
    (x,) = call.operands
    return [running_total(call, x)] if x.axis == call.attrs["axis"] % x.body.ndim else NotImplemented


def running_total(call: ChunkCall, x: Timed) -> Timed:
    def run(xs: list[Tensor], before: list[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        # Summed in the order of the whole signal, so that it rounds alike.
        totals = ops.cumulative_sum(ops.concat([*before, *xs], x.axis), x.axis, dtype=x.body.dtype)
        return [x.part(totals, 1, None)], [x.part(totals, -1, None)]

    zeros = ops.zeros(replace_axis(x.body.shape, x.axis, 1), dtype=x.body.dtype, like=x.body)
    return _recurrence(call, [x], [zeros], run, x.axis)[0][0]


def _recurrence(
    call: ChunkCall, xs: Sequence[Timed], initial: Sequence[Tensor], run: _Run, axis: int
) -> tuple[list[Timed], list[Final]]:
    chunks = call.chunks
    like, *_ = xs = chunks.aligned(xs)
    like.require_plain()
    if like.lead < 0:
        raise Late
    heads = None
    if like.lead:
        heads, initial = run([x.head for x in xs], list(initial))
    states = list(map(chunks.resume, initial))
    ys, after = run([x.body for x in xs], [state.value for state in states])
    finals = list(map(chunks.keep, states, after))
    return (
        [like._replace(body=y, axis=axis, head=heads[k] if heads else None, uniform=False) for k, y in enumerate(ys)],
        [Final(None if like.trail else final) for final in finals],
    )


def _along_rows(call: ChunkCall, states: Sequence[str], seq_axis: int) -> Links:
    """For a layer that steps along another axis, such as frequency, and has the frames as its rows."""
    sequence, state = ["rows", None] if seq_axis else [None, "rows"], [None, "rows", None]
    known: dict[str, Labels] = {"x": [*sequence, None], "resets": sequence, "lengths": ["rows"]}
    known |= dict.fromkeys(states, state)
    inputs = [
        known.get(name, [None] * (x.ndim or 0)) for name, x in named(call.node.inputs, call.attrs["given"]).items()
    ]
    y = known["x"] if isinstance(call.node.operator, LayerOperator) else [None, None, "rows", None]
    return Links(inputs, [y, *[state] * len(states)])


def _is_kept(body: Graph, position: int) -> bool:
    after = body.outputs[position].producer
    return after is not None and after.op == "identity" and after.inputs[0] is body.inputs[position]
