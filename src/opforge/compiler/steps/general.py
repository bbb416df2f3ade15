"""Fusing a step of `recurrent` that is no cell: one of any ranks and dtypes, or one in the library's own functions."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from opforge import ops
from opforge.compiler.loops import require_fusable, run_loop
from opforge.compiler.steps.step_calls import StepCall
from opforge.compiler.steps.unfused import Results
from opforge.core import first_use
from opforge.core.graph import Graph
from opforge.core.replay import replay
from opforge.core.types import Tensor
from opforge.ops.loops import LoopBody
from opforge.transforms.refusals import Blame, Unfusable


class Untraceable(TypeError):
    """The step raised an error, which is the cause of this one, while its library traced it."""


def body_of(graph: Graph, carries: int, has_lengths: bool) -> LoopBody:
    """`graph` takes `x`, the states, then anything else, and returns `y` and the states. Raises `Unfusable`."""

    def step(states: Sequence[Tensor], slices: Sequence[Tensor], constants: Sequence[Tensor]) -> Sequence[Tensor]:
        y, *following = replay(graph, [*slices, *states, *constants])
        return [*following, y]

    if not graph.outputs[0].shape or any(x.shape is None for x in graph.inputs):
        raise Unfusable("y has no axis of rows, or the rank of an input is unknown", "give each value a shape")
    x, *others = (value.type for value in graph.inputs)
    body = LoopBody.trace(step, others[:carries], [x], others[carries:])
    require_fusable(body, has_lengths=has_lengths)
    return body


def run_body(call: StepCall, body: LoopBody, others: Sequence[Tensor]) -> Results:
    operands, axes = [*call.carried.leaves, call.x, *call.beside_x(others)], [call.seq_axis] * 2
    *finals, y = run_loop(body, operands, axes=axes, reverse=call.reverse, owner="recurrent", **_marks(call))
    return y, finals


def has_front_end(call: StepCall) -> bool:
    return hasattr(call.library, "FRONT_END")


def run_in_library(call: StepCall, watched: Callable[[], Any] = contextlib.nullcontext) -> Results:
    """Through the library's own scan, which warns if it cannot fuse the step. Each trace of it is `watched`."""

    def step(states: Sequence[Tensor], x: Tensor) -> tuple[Sequence[Tensor], Tensor]:
        try:
            with watched():
                y, following = call.flat_step(x, tuple(states), call.tree)
        except Exception as error:
            raise Untraceable from error
        return following, y

    run_scan, xs = first_use.module(call.library.FRONT_END).run_scan, ops.moveaxis(call.x, call.seq_axis, 0)
    blame = Blame.of("recurrent", call.step)
    finals, y = run_scan(step, list(call.carried.leaves), xs, None, call.reverse, 1, **_marks(call), blame=blame)
    return ops.moveaxis(y, 0, call.seq_axis), finals


def _marks(call: StepCall) -> dict[str, Tensor]:
    resets = call.operands.get("resets")
    resets = None if resets is None else ops.moveaxis(resets, call.seq_axis, 0)
    return {"lengths": call.operands.get("lengths"), "resets": resets}
