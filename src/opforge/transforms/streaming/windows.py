"""Convolutions and pools along time. Each keeps the entries that its next window reaches back to."""

from collections.abc import Callable, Sequence
from typing import Any

from opforge import ops
from opforge.core.dims import Size
from opforge.core.types import Tensor
from opforge.ops.windows import lowest
from opforge.transforms.streaming.calls import ChunkCall
from opforge.transforms.streaming.timeline import Obstacle, Timed


def window(call: ChunkCall) -> Any:
    x, *parameters = call.operands
    if not isinstance(x, Timed) or x.axis < 2 or any(isinstance(each, Timed) for each in parameters):
        return NotImplemented
    call.chunks.needs_a_step = True
    attrs, spatial, op = call.attrs, x.axis - 2, call.node.op
    kernel = attrs["kernel"] if op.endswith("pool") else parameters[0].shape[2:]
    if not isinstance(kernel[spatial], int):
        raise Obstacle("has a window of unknown size")
    span, stride = (kernel[spatial] - 1) * attrs["dilations"][spatial] + 1, attrs["strides"][spatial]
    if op == "conv_transpose":
        return [_transposed(call, x, span, stride)]
    if x.require_plain() % stride:
        raise Obstacle(f"has a stride of {stride} along time, so not every chunk would give whole steps")
    before, after = attrs["pads"][spatial]

    def slide(x: Timed, value: Tensor) -> Timed:
        padded = call.chunks.extended(x, x.filled(before, value) if before else None, after)
        # The least history that holds the first window, and starts where one does.
        history = max(span - stride, 0) + (padded.lead - max(span - stride, 0)) % stride
        pads = _with(attrs["pads"], spatial, (0, 0))
        lead, length = (padded.lead - history) // stride, (padded.lead + padded.trail - span) // stride + 1
        result = Timed(None, x.axis, x.rate // stride, lead=lead, trail=length - lead)
        return _slid(call, padded, history, result, lambda joined: call.run([joined, *parameters], pads=pads)[0])

    y = slide(x, lowest(x.body.dtype) if op == "max_pool" else parameters[1] if op == "conv_integer" else 0)
    if op != "avg_pool" or attrs["count_pads"] or not before:
        return [y]
    # The share of each window that is no padding.
    shares = slide(call.chunks.spread(x.filled(1, 1), x.axis, x), 0)
    return call.chunks.mapped(lambda pair, _: [ops.divide(*pair)], [y, shares], [x.axis])


def _transposed(call: ChunkCall, x: Timed, span: int, stride: int) -> Timed:
    """An entry of the result is complete once the last window that covers it has begun."""
    attrs, spatial, history = call.attrs, x.axis - 2, (span - 1) // stride
    changes = {
        "pads": _with(attrs["pads"], spatial, (0, 0)),
        "output_padding": _with(attrs["output_padding"], spatial, max(stride - span, 0)),
    }

    def run(joined: Tensor) -> Tensor:
        return x.part(call.run([joined, *call.operands[1:]], **changes)[0], history * stride, None)

    more, (before, after) = span - stride + attrs["output_padding"][spatial], attrs["pads"][spatial]
    # The entries past the last stride are those of further zeros.
    ends = int(more > after)
    padded = call.chunks.extended(x, x.filled(history) if history else None, ends)
    lead, trail = (padded.lead - history) * stride, (padded.trail - ends) * stride + more
    return _slid(call, padded, history, Timed(None, x.axis, x.rate * stride, lead=lead, trail=trail), run).cut(
        before, after
    )


def _slid(call: ChunkCall, x: Timed, history: int, result: Timed, run: Callable[[Tensor], Tensor]) -> Timed:
    """`result` with its body and head. `run` may give entries beyond those that are wanted."""

    def first(joined: Tensor, count: Size) -> Tensor:
        return x.part(run(joined), 0, count)

    body = first(call.chunks.with_history(x, history), result.rate * call.chunks.steps)
    return result._replace(body=body, head=first(x.head, result.lead) if result.lead > 0 else None)


def _with(items: Sequence[Any], position: int, item: Any) -> tuple[Any, ...]:
    return (*items[:position], item, *items[position + 1 :])
