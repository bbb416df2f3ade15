"""The rule for each operator, and those of the operators that lay out or count the steps.

A rule gives the node's results, raises an `Obstacle`, or returns NotImplemented if the node works along other axes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opforge import ops
from opforge.core import dims
from opforge.core.dims import Dim, Size
from opforge.core.operator import Operator
from opforge.core.types import Tensor, known_shape, pad_rank, replace_axis
from opforge.ops.recurrent.layer import has_role
from opforge.ops.slicing import slice_span
from opforge.transforms.streaming import recurrences, windows
from opforge.transforms.streaming.calls import ACROSS_TIME, READS_LENGTH, ChunkCall
from opforge.transforms.streaming.links import WINDOWS, has_links, links_of
from opforge.transforms.streaming.sizes import as_line, eventually, quotient
from opforge.transforms.streaming.timeline import Obstacle, Timed

# Exporters write "to the end" as this, or more.
_FAR = 10**9
_SINGLE_STEPS = "picks steps by their place in the whole signal"


def has_rule(op: Operator) -> bool:
    return has_role(op, "forward") or op.key in _RULES or has_links(op)


def results_of(call: ChunkCall) -> Sequence[Any]:
    op = call.node.operator
    if not any(isinstance(x, Timed) for x in call.operands):
        return _without_signal(call)
    rule = recurrences.layer if has_role(op, "forward") else _RULES.get(op.key)
    results: Sequence[Any] = NotImplemented if rule is None else rule(call)
    if results is not NotImplemented:
        return results
    if (links := links_of(call.node)) is None:
        raise Obstacle("is not known to treat each step by itself")
    return call.local(links)


def _without_signal(call: ChunkCall) -> Sequence[Any]:
    """A node that reads no chunk may still make an entry for each step."""
    node = call.node
    if node.op == "from_dims" and call.grows(node.attrs["sizes"]):
        raise Obstacle(READS_LENGTH)
    if not call.grows(tuple(call.attrs.values())):
        return call.run(call.operands)
    shape = call.shapes[0] or ()
    axes = [axis for axis, size in enumerate(shape) if call.grows(size)]
    line = as_line(shape[axes[0]], call.length) if len(axes) == 1 else None
    if line is None or node.op not in ("arange", "broadcast_to", "full"):
        raise Obstacle(READS_LENGTH)
    (axis,), (outer, rate, offset) = axes, line
    like = Timed(None, 0, rate, outer, trail=offset)
    if node.op == "arange":
        # It is known as early as anything that it may meet.
        like = like._replace(lead=max(offset, 0), trail=min(offset, 0))
        ones = call.chunks.spread(ops.ones((1,), dtype=np.int64, like=node.outputs[0]), 0, like)
        return call.chunks.mapped(lambda xs, _: [xs[0] - 1], [recurrences.running_total(call, ones)], [0])
    (source,) = call.operands
    if pad_rank(known_shape("streaming", source), len(shape))[axis] != 1:
        raise Obstacle(READS_LENGTH)
    return [call.chunks.spread(call.run([source], shape=replace_axis(shape, axis, 1))[0], axis, like)]


def _broadcast_to(call: ChunkCall) -> Any:
    (x,), shape = call.operands, call.attrs["shape"]
    return _with_shape(call, x, x.axis + len(shape) - x.body.ndim)


def _with_shape(call: ChunkCall, x: Timed, axis: int) -> list[Timed]:
    """For an operator whose attribute is its result's shape."""
    shape = call.attrs["shape"]
    if call.grows(replace_axis(shape, axis)):
        raise Obstacle(READS_LENGTH)
    return call.chunks.mapped(
        lambda xs, count: call.run(xs, shape=replace_axis(shape, axis, x.outer * count)), [x], [axis]
    )


def _reshape(call: ChunkCall) -> Any:
    """Time may merge with the axes beside it, and part from them again."""
    (x,), shape = call.operands, call.attrs["shape"]
    before, after = dims.product(x.body.shape[: x.axis]) * x.outer, dims.product(x.body.shape[x.axis + 1 :])
    for axis in range(len(shape)):
        if call.grows(replace_axis(shape, axis)):
            continue
        outer, later = quotient(before, dims.product(shape[:axis])), dims.product(shape[axis + 1 :])
        rate, lead, trail = (quotient(count * after, later) for count in (x.rate, x.lead, x.trail))
        if outer is not None and rate is not None and isinstance(lead, int) and isinstance(trail, int):
            return _with_shape(call, x._replace(rate=rate, outer=outer, lead=lead, trail=trail), axis)
    raise Obstacle("groups several steps, so not every chunk would fit it")


def _slice(call: ChunkCall) -> Any:
    (x,), attrs = call.operands, call.node.attrs
    if x.axis != attrs["axis"] % x.body.ndim:
        return NotImplemented
    if attrs["step"] != 1:
        raise Obstacle(
            "reverses time" if attrs["step"] < 0 else "skips steps, so not every chunk would give whole ones"
        )
    start, stop = (
        None if isinstance(end, int) and abs(end) >= _FAR else end for end in (attrs["start"], attrs["stop"])
    )
    if start is None and isinstance(attrs["start"], int) and attrs["start"] > 0:
        raise Obstacle(_SINGLE_STEPS)
    return [_span(call, x, *slice_span(_whole(call, x), start, stop, 1))]


def _whole(call: ChunkCall, x: Timed) -> Size:
    return x.lead + x.require_plain() * call.length + x.trail


def _span(call: ChunkCall, x: Timed, first: Size, count: Size) -> Any:
    first, count, last = eventually((first, count, _whole(call, x) - first - count), call.length)
    if x.uniform and not call.grows(count) and isinstance(call.length, Dim):
        call.chunks.needs_a_step = True
        return ops.broadcast_to(x.part(x.body, 0, 1), replace_axis(x.body.shape, x.axis, count))
    if isinstance(first, Dim) or isinstance(last, Dim) or count in (0, 1):
        raise Obstacle(_SINGLE_STEPS)
    return x.cut(first, last)


def _pad(call: ChunkCall) -> Any:
    (x, *value), mode = call.operands, call.attrs.get("mode")
    if not isinstance(x, Timed) or call.node.attrs["widths"][x.axis] == (0, 0):
        return NotImplemented
    before, after = call.node.attrs["widths"][x.axis]
    if isinstance(before, Dim) or isinstance(after, Dim):
        raise Obstacle(READS_LENGTH if call.grows((before, after)) else "pads time by a size that is not fixed")
    if before and mode in ("reflect", "wrap"):
        raise Obstacle(f"pads the start with later steps, in mode {mode!r}")
    widths = replace_axis(call.attrs["widths"], x.axis, (0, 0))  # type: ignore[arg-type]
    if call.grows(widths):
        raise Obstacle(READS_LENGTH)
    (x,) = call.chunks.mapped(lambda xs, _: call.run(xs, widths=widths), [x, *value], [x.axis])
    prefix = x.filled(before, value[0]) if before and value else None
    if before and not value:
        if x.lead < 0:
            raise recurrences.Late
        # A head is read only in the first chunk, whose first entry this is.
        call.chunks.needs_a_step = True
        first = x.part(x.head if x.lead else x.body, 0, 1)
        prefix = ops.broadcast_to(first, replace_axis(first.shape, x.axis, before))
    return [call.chunks.extended(x, prefix, after)]


def _concat(call: ChunkCall) -> Any:
    operands: Sequence[Tensor] = call.operands
    (position, x), *others = [(position, x) for position, x in enumerate(operands) if isinstance(x, Timed)]
    if x.axis != call.attrs["axis"] % x.body.ndim:
        return NotImplemented
    if others:
        raise Obstacle("joins signals end to end")
    if not all(isinstance(part.shape[x.axis], int) for part in operands if part is not x):
        raise Obstacle("extends time by a size that is not fixed")
    prefix = ops.concat(operands[:position], x.axis) if position else None
    return [call.chunks.extended(x, prefix, sum(part.shape[x.axis] for part in operands[position + 1 :]))]


def _take(call: ChunkCall) -> Any:
    x = call.operands[0]
    if isinstance(x, Timed) and x.axis == call.attrs["axis"] % x.body.ndim:
        raise Obstacle(_SINGLE_STEPS)
    return NotImplemented


def _by_coordinates(call: ChunkCall) -> Any:
    x, depth = call.operands[0], known_shape("streaming", call.node.inputs[1])[-1]
    if isinstance(x, Timed) and (isinstance(depth, Dim) or x.axis < depth):
        raise Obstacle("has coordinates along time, so it is not known to treat each step by itself")
    return NotImplemented


def _dynamic_quantize(call: ChunkCall) -> Any:
    raise Obstacle(f"{ACROSS_TIME} to find its scale")


_RULES: dict[str, Callable[[ChunkCall], Any]] = {
    **dict.fromkeys(WINDOWS, windows.window),
    **dict.fromkeys(("pad", "pad_from_inside"), _pad),
    **dict.fromkeys(("gather_nd", "scatter_nd"), _by_coordinates),
    "broadcast_to": _broadcast_to,
    "concat": _concat,
    "cumulative_sum": recurrences.cumulative_sum,
    "dynamic_quantize": _dynamic_quantize,
    "quantized_lstm": recurrences.layer,
    "reshape": _reshape,
    "scan": recurrences.scan,
    "slice": _slice,
    "take": _take,
}
