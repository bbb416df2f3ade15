"""Fusing a step of `recurrent` that is no cell: one of any ranks and dtypes, or one in the library's own functions."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from opforge import ops
from opforge.compiler.formulas import draws
from opforge.compiler.loops import require_fusable, run_loop
from opforge.compiler.steps.step_calls import StepCall
from opforge.compiler.steps.unfused import Results
from opforge.core import first_use
from opforge.core.graph import Graph
from opforge.core.replay import replay
from opforge.core.subgraphs import part
from opforge.core.types import Tensor, TensorType
from opforge.ops.loops import LoopBody
from opforge.transforms.refusals import Blame, Unfusable

_DRAWS = {"random_uniform": draws.uniform, "random_normal": draws.normal}


class Untraceable(TypeError):
    """The step raised an error, which is the cause of this one, while its library traced it."""


def body_of(graph: Graph, carries: int, has_lengths: bool) -> LoopBody:
    """`graph` takes `x`, the states, then anything else, and returns `y` and the states. Raises `Unfusable`."""

    def step(states: Sequence[Tensor], slices: Sequence[Tensor], constants: Sequence[Tensor]) -> Sequence[Tensor]:
        drawn = [
            _DRAWS[x.op](key, x.outputs[0].shape or (), x.outputs[0].dtype)
            for x, key in zip(sites, slices[1:], strict=True)
        ]
        y, *following = replay(rest, [slices[0], *states, *constants, *drawn])
        return [*following, y]

    if not graph.outputs[0].shape or any(x.shape is None for x in graph.inputs):
        raise Unfusable("y has no axis of rows, or the rank of an input is unknown", "give each value a shape")
    x, *others = (value.type for value in graph.inputs)
    # A draw with a seed is the same at each step of the plain loop.
    sites = [node for node in graph.nodes if node.op in _DRAWS and node.attrs["seed"] is None]
    rest = part(graph, [node.outputs[0] for node in sites], graph.outputs)
    body = LoopBody.trace(step, others[:carries], [x, *[TensorType("int32", (2,))] * len(sites)], others[carries:])
    require_fusable(body, has_lengths=has_lengths)
    return body


def run_body(call: StepCall, body: LoopBody, others: Sequence[Tensor]) -> Results:
    shape = (call.x.shape[call.seq_axis], 2)
    keys = [ops.astype(ops.random_uniform(shape, like=call.x) * 2**24, "int32") for _ in range(body.sequences - 1)]
    operands = [*call.carried.leaves, call.x, *keys, *call.beside_x(others)]
    axes = [call.seq_axis, *[0] * len(keys), call.seq_axis]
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
