"""`time_loop`: the loop that the compiler fuses, its training form, and its backward pass.

The operands are the initial states, the sequences and the constants, and the results are the final states and the
stacked outputs. `axes` has the time axis of each sequence, then that of each stacked output.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opforge import ops
from opforge.core import dims
from opforge.core.conditions import require_equal
from opforge.core.dims import Size
from opforge.core.dispatch import apply
from opforge.core.dtypes import is_inexact
from opforge.core.errors import ArgumentError, ShapeError
from opforge.core.kinds import dtype_of, type_of
from opforge.core.operator import Backward, Gradient, Operator, Sample, register
from opforge.core.replay import replay
from opforge.core.tape import linearize
from opforge.core.types import Array, Tensor, TensorType, check_axis, known_shape, replace_axis
from opforge.ops.loops.bodies import LoopBody
from opforge.ops.loops.carrying import Tensors, bound_sizes, require_same_type
from opforge.ops.loops.scanning import scan
from opforge.ops.sampling import values

Axes = tuple[int, ...]
Flags = tuple[bool, ...]

# Each saved array starts at a multiple of this many bytes. The first block says whether a kernel filled the rest.
SAVED_ALIGNMENT = 64


def time_loop(body: LoopBody, operands: Tensors, *, axes: Sequence[int], reverse: bool = False) -> Tensors:
    results: Tensors = apply(TIME_LOOP, operands, {"body": body, "axes": tuple(axes), "reverse": bool(reverse)})
    return results


def step_types(types: Sequence[TensorType], body: LoopBody, axes: Axes) -> tuple[Size, list[TensorType]]:
    """The number of steps, and the types that the body is given."""
    outputs = len(body.graph.outputs) - body.states
    if len(types) != len(body.graph.inputs) or not body.sequences or len(axes) != body.sequences + outputs:
        raise ArgumentError("needs a sequence, an operand for each input of the body, and each sequence's time axis")
    states, sequences, constants = body.grouped(types)
    shapes = [known_shape("time_loop", x) for x in sequences]
    counts = [shape[check_axis("axes", axis, len(shape))] for shape, axis in zip(shapes, axes, strict=False)]
    for other in counts[1:]:
        require_equal(counts[0], other, lambda: f"the sequences must agree in the number of steps, got {counts}")
    slices = [TensorType(x.dtype, replace_axis(s, a)) for x, s, a in zip(sequences, shapes, axes, strict=False)]
    return counts[0], [*states, *slices, *constants]


def saved_offsets(types: Sequence[TensorType]) -> list[Size]:
    """Where each of the body's `saved_types` starts among the saved bytes, and where the last ends."""
    offsets: list[Size] = [SAVED_ALIGNMENT]
    for type in types:
        size = dims.product(type.shape or ()) * type.dtype.itemsize
        offsets.append(offsets[-1] + (size + SAVED_ALIGNMENT - 1) // SAVED_ALIGNMENT * SAVED_ALIGNMENT)
    return offsets


def _infer(*types: TensorType, body: LoopBody, axes: Axes, reverse: bool) -> tuple[TensorType, ...]:
    steps, given = step_types(types, body, axes)
    sizes, stacked = bound_sizes(body.graph, given), []
    for y, axis in zip(body.graph.outputs[body.states :], axes[body.sequences :], strict=True):
        if y.shape is None or not dims.symbols_of(y.shape) <= sizes.keys():
            raise ShapeError(f"the rank and sizes of y cannot depend on the data, got {y.type}")
        shape = list(dims.substitute(y.shape, sizes))
        shape.insert(check_axis("axes", axis, len(shape) + 1), steps)
        stacked.append(TensorType(y.dtype, shape))
    return *types[: body.states], *stacked


def _infer_training(*types: TensorType, body: LoopBody, axes: Axes, reverse: bool) -> tuple[TensorType, ...]:
    steps, given = step_types(types, body, axes)
    size = saved_offsets(body.saved_types(steps, bound_sizes(body.graph, given)))[-1]
    return *_infer(*types, body=body, axes=axes, reverse=reverse), TensorType(np.uint8, (size,))


def _infer_backward(*types: TensorType, given: Flags, wanted: Flags, **attrs: Any) -> tuple[TensorType, ...]:
    operands, cotangents = types[: len(wanted)], types[len(wanted) + 1 :]
    for result, cotangent in zip(_picked(_infer(*operands, **attrs), given), cotangents, strict=True):
        require_same_type("a cotangent differs from its result:", result, cotangent)
    return tuple(_picked(operands, wanted))


def by_steps(*operands: Tensor, body: LoopBody, axes: Axes, reverse: bool) -> tuple[Tensor, ...]:
    """The one decomposition, to `scan`. It serves every library, device and exporter that has no kernel."""
    states, sequences, constants = body.grouped(operands)

    def step(states: Tensors, slices: Tensors) -> tuple[Tensors, Tensors]:
        results = tuple(replay(body.graph, [*states, *slices, *constants]))
        return results[: body.states], results[body.states :]

    sequences = tuple([ops.moveaxis(x, axis, 0) for x, axis in zip(sequences, axes, strict=False)])
    finals, ys = scan(step, tuple(states), sequences, reverse=reverse)
    return *finals, *[ops.moveaxis(y, 0, axis) for y, axis in zip(ys, axes[body.sequences :], strict=True)]


def _training_by_steps(*operands: Tensor, **attrs: Any) -> tuple[Tensor, ...]:
    saved = _infer_training(*map(type_of, operands), **attrs)[-1]
    return *by_steps(*operands, **attrs), ops.zeros(saved.shape, dtype=saved.dtype, like=operands[0])


def _backward_by_steps(*inputs: Tensor, given: Flags, wanted: Flags, **attrs: Any) -> tuple[Tensor, ...]:
    cotangents = iter(inputs[len(wanted) + 1 :])
    _, pullback = linearize(functools.partial(by_steps, **attrs), inputs[: len(wanted)], wanted)
    return tuple(_picked(pullback([next(cotangents) if is_given else None for is_given in given]), wanted))


def _on_arrays(function: Any) -> Any:
    def reference(*arrays: Array, **attrs: Any) -> tuple[Array, ...]:
        with np.errstate(all="ignore"):
            return tuple([np.array(result, order="C") for result in function(*arrays, **attrs)])

    return reference


def _vjp(back: Backward, **attrs: Any) -> list[Tensor | None]:
    """A result without a cotangent adds nothing, not even NaN, and an operand that none reaches has no gradient."""
    body = attrs["body"]
    cotangents = back.cotangents[: len(body.graph.outputs)]
    given = tuple([g is not None and is_inexact(dtype_of(g)) for g in cotangents])
    reached = reached_inputs(body, given)
    needed = [a and b for a, b in zip(back.wanted, reached, strict=True)]
    if not any(needed):
        return [None] * len(needed)
    # A state's gradient is there anyway, and one kernel then serves a loop that starts from zeros or from a result.
    wanted = (*reached[: body.states], *needed[body.states :])
    inputs = (*back.inputs, back.outputs[-1], *_picked(cotangents, given))
    gradients = iter(apply(TIME_LOOP_BACKWARD, inputs, {**attrs, "given": given, "wanted": wanted}))
    found = [next(gradients) if want else None for want in wanted]
    return [gradient if need else None for gradient, need in zip(found, needed, strict=True)]


@functools.lru_cache(maxsize=256)
def reached_inputs(body: LoopBody, given: Flags) -> Flags:
    """For each input of the body, whether cotangents of the `given` results may reach it in any number of steps."""
    graph, seeds = body.graph, list(given)
    while True:
        reached = set(_picked(graph.outputs, seeds))
        for node in reversed(graph.nodes):
            if node.op != "stop_gradient" and not reached.isdisjoint(node.outputs):
                reached.update(x for x in node.inputs if is_inexact(x.dtype))
        states = [seed or x in reached for seed, x in zip(seeds[: body.states], graph.inputs, strict=False)]
        if states == seeds[: body.states]:
            return *states, *[x in reached for x in graph.inputs[body.states :]]
        seeds[: body.states] = states


@functools.lru_cache(maxsize=256)
def reached_outputs(body: LoopBody, wanted: Flags) -> Flags:
    """For each output of the body, whether a gradient may pass from it to one of the `wanted` inputs."""
    count = len(body.graph.outputs)
    reached = [reached_inputs(body, tuple([k == own for k in range(count)])) for own in range(count)]
    return tuple([any(_picked(wanted, flags)) for flags in reached])


def _vjp_backward(back: Backward, **attrs: Any) -> list[Tensor | None]:
    _, pullback = linearize(functools.partial(_backward_by_steps, **attrs), back.inputs, back.wanted)
    return pullback(back.cotangents)


def _picked(items: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    return [item for item, flag in zip(items, flags, strict=True) if flag]


def _samples() -> Iterator[Sample]:
    for steps, axis, reverse in ((4, 0, False), (3, 1, True), (0, 0, False)):
        x = np.moveaxis(values(steps, 2, 3, seed=1), 0, axis)
        yield Sample(values(2, 3, 3), x, values(3, seed=2), axis=axis, reverse=reverse)
    yield Sample(values(2, 3, 3), values(4, 2, 2), values(3), error=ShapeError, match="differs from what the body")


def _backward_samples() -> Iterator[Sample]:
    return (sample for sample in _samples() if sample.error is None)


def _call_sample(memory: Tensor, xs: Tensor, decay: Tensor, axis: int = 0, reverse: bool = False) -> Tensors:
    def step(states: Tensors, slices: Tensors, constants: Tensors) -> Tensors:
        (memory,), (x,), (decay,) = states, slices, constants
        memory = memory * ops.sigmoid(decay) + x[:, :, None] * ops.tanh(x)[:, None]
        return memory, ops.sum(memory, 1)

    types = [[TensorType(dtype_of(memory), shape)] for shape in (("?0", 3, 3), ("?0", 3), (3,))]
    return time_loop(LoopBody.trace(step, *types), (memory, xs, decay), axes=(axis, axis), reverse=reverse)


def _call_backward(*inputs: Tensor, **keywords: Any) -> Tensors:
    results, pullback = linearize(functools.partial(_call_sample, **keywords), inputs, [True] * len(inputs))
    return tuple(pullback([ops.sin(y * 3 + 1) for y in results]))


def _define(name: str, infer: Any, meaning: Any, gradient: Gradient, *, is_backward: bool = True) -> Operator:
    return register(
        Operator(
            name,
            infer,
            _on_arrays(meaning),
            gradient=gradient,
            decompose=meaning,
            samples=_backward_samples if is_backward else _samples,
            function=_call_backward if is_backward else _call_sample,
            kernel="opforge.kernels.cpu.resident:plan",
            multiple=True,
            costly=True,
        )
    )


# It takes the operands, the saved bytes and the cotangents that are `given`, and returns the `wanted` gradients.
TIME_LOOP_BACKWARD = _define(
    "time_loop_backward", _infer_backward, _backward_by_steps, Gradient(_vjp_backward, outputs=())
)
TIME_LOOP_TRAINING = _define("time_loop_training", _infer_training, _training_by_steps, Gradient(_vjp, takes_none=True))
TIME_LOOP = _define(
    "time_loop",
    _infer,
    by_steps,
    Gradient(_vjp, outputs=(), forward=TIME_LOOP_TRAINING, takes_none=True),
    is_backward=False,
)
LOOPS = (TIME_LOOP, TIME_LOOP_TRAINING, TIME_LOOP_BACKWARD)
