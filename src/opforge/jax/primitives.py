"""A `Loop` under JAX's transformations: a primitive for it, one for its training pass and one for its backward pass.

Kernels compute values and reverse-mode gradients. `vmap` gives a new loop, with one more axis. Forward mode, higher
orders and programs that cannot hold a kernel use `lax.scan` on the user's own step.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import mapped_aval, unmapped_aval
from jax.interpreters import ad, batching, mlir, partial_eval

from opforge.arrays.jax import kernels
from opforge.arrays.jax.gradients import is_float, tangents_of
from opforge.arrays.jax.linear import Tensors, partial_jvp, partial_vjp, picked, replaced, without_zeros
from opforge.core.types import Tensor
from opforge.jax.loops import Flags, Loop, Training
from opforge.jax.programs import Program, avals_of

Axes = Sequence[int | None]


def run(loop: Loop, *operands: Tensor) -> Tensors:
    if loop.translation(trains=False) is None:
        return run_plain(loop, *operands)
    results: Tensors = _FORWARD.bind(*operands, loop=loop)
    return results


def run_plain(loop: Loop, *operands: Tensor) -> Tensors:
    """`lax.scan` would be compiled again for each call."""
    results: Tensors = loop.kept("plain", lambda: jax.jit(loop.plain, inline=True))(*operands)
    return results


def _lower_forward(context: Any, *operands: Any, loop: Loop) -> Any:
    translated = loop.translation(trains=False) if kernels.can_run(context) and loop.is_worth_fusing() else None
    function = loop.plain if translated is None else functools.partial(loop.fused, translated)
    return mlir.lower_fun(function)(context, *operands)


def _jvp_forward(primals: Tensors, tangents: Sequence[Any], *, loop: Loop) -> Any:
    given = without_zeros(tangents)
    moving = tuple([tangent is not None for tangent in given])
    translated = loop.translation(trains=True) if any(moving) and loop.is_worth_fusing() else None
    if translated is None or not any(map(is_float, loop.results)):
        return partial_jvp(functools.partial(run_plain, loop), primals, given)
    avals = tuple(map(jax.typeof, primals))
    training = loop.kept((moving, avals), lambda: Training.of(loop, translated, moving, avals))
    saved = _TRAINING.bind(*primals, training=training)
    outputs, residuals = saved[: len(loop.results)], saved[len(loop.results) :]

    def push(saved: Tensors, tangents: Tensors) -> Tensors:
        operands = saved[: len(moving)]
        found = partial_jvp(
            functools.partial(run_plain, loop), operands, replaced([None] * len(moving), moving, tangents)
        )
        return picked(found[1], list(map(is_float, loop.results)))

    def pull(saved: Tensors, cotangents: Tensors) -> Tensors:
        flags = tuple([g is not None for g in cotangents])
        gradients: Tensors = _BACKWARD.bind(*saved, *picked(cotangents, flags), training=training, given=flags)
        return gradients

    return outputs, tangents_of("scan", push, pull, [*primals, *residuals], given, outputs, takes_none=True)


def _batch_forward(operands: Tensors, axes: Axes, *, loop: Loop) -> Any:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    if loop.marks:
        # Each example has rows of its own, so padding is handled inside the step.
        masked = functools.partial(loop.plain, scan=functools.partial(_scan_flat, loop))
        return jax.vmap(masked, tuple(axes))(*operands), [0] * len(loop.results)
    given = tuple([axis is not None for axis in axes])
    mapped, inputs, outputs = loop.kept(("mapped", size, given), lambda: _mapped(loop, size, given))
    leading = [int(loop.states <= k < loop.states + loop.sequences) for k in range(len(operands))]
    moved = [
        jnp.moveaxis(batching.bdim_at_front(x, axis, size), 0, first) if is_mapped else x
        for x, axis, is_mapped, first in zip(operands, axes, inputs, leading, strict=True)
    ]
    return run(mapped, *moved), [int(k >= loop.states) if flag else None for k, flag in enumerate(outputs)]


def _scan_flat(loop: Loop, step: Any, states: Tensors, xs: Tensors, **options: Any) -> tuple[Tensors, Tensors]:
    """`lax.scan` of a step that stands in for that of `loop`, fused."""

    def flat(*arrays: Tensor) -> Tensors:
        following, ys = step(arrays[: len(states)], arrays[len(states) :])
        return [*following, *ys]

    slices = [mapped_aval(loop.length, 0, jax.typeof(x)) for x in xs]
    program, closed = Program.trace(flat, [*map(jax.typeof, states), *slices])
    results = run(dataclasses.replace(loop, step=program, sequences=len(xs), marks=()), *states, *xs, *closed)
    return results[: len(states)], results[len(states) :]


def _mapped(loop: Loop, size: Any, inputs: Flags) -> tuple[Loop, Flags, Flags]:
    """The loop with a first axis of examples wherever its step needs one, and which inputs and outputs have it."""
    avals, outputs = avals_of(loop.step.inputs), [False] * len(loop.results)

    @jax.custom_batching.custom_vmap
    def observed(*results: Tensor) -> Tensors:
        return results

    @observed.def_vmap
    def _(size: Any, is_mapped: Sequence[bool], *results: Tensor) -> Any:
        outputs[:] = is_mapped
        return results, tuple(is_mapped)

    def trace(function: Callable[..., Tensors], out_axes: Any) -> Any:
        types = [unmapped_aval(size, 0, x) if flag else x for x, flag in zip(avals, inputs, strict=True)]
        return Program.trace(jax.vmap(function, tuple([0 if flag else None for flag in inputs]), out_axes), types)

    while True:
        trace(lambda *arrays: observed(*loop.step(*arrays)), 0)
        states = tuple([a or b for a, b in zip(inputs[: loop.states], outputs, strict=False)])
        if states == inputs[: loop.states]:
            break
        inputs = (*states, *inputs[loop.states :])
    outputs[: loop.states] = states
    step, closed = trace(loop.step, [0 if flag else None for flag in outputs])
    if closed:
        # Under `jit` the arrays stay inside the equation, and so need no operands.
        step = Program.trace(jax.jit(lambda *arrays: step(*arrays, *closed)), avals_of(step.inputs[: len(avals)]))[0]
    return dataclasses.replace(loop, step=step), inputs, tuple(outputs)


def _without_unused(used: Sequence[bool], *context: Any) -> tuple[list[bool], Any]:
    """A kernel would write outputs that nothing reads. The equation comes last, in every version of JAX."""
    equation = context[-1]
    if not any(used):
        return [False] * len(equation.invars), None
    loop = equation.params["loop"] if equation.primitive is _FORWARD else equation.params["training"].loop
    kept = tuple([flag or k < loop.states for k, flag in enumerate(used[: len(loop.results)])])
    if not all(used) and not any(used[len(kept) :]):
        step = dataclasses.replace(loop.step, outputs=picked(loop.step.outputs, kept))
        own = loop if all(kept) else loop.kept(("outputs", kept), lambda: dataclasses.replace(loop, step=step))
        results = picked(equation.outvars[: len(kept)], kept)
        equation = equation.replace(primitive=_FORWARD, params={"loop": own}, outvars=results)
    return [True] * len(equation.invars), equation


def _run_training(*operands: Tensor, training: Training) -> Tensors:
    return training.forward(*operands, *training.closed)


def _jvp_training(primals: Tensors, tangents: Sequence[Any], *, training: Training) -> Any:
    """The residuals have no tangents, because the backward pass is differentiated as a function of the operands."""
    loop, moving = training.loop, training.moving

    def outputs(*operands: Tensor) -> Tensors:
        # Under `vjp`, a function with a custom rule is replaced by its forward rule, which has a forward mode.
        return list(partial_vjp(functools.partial(run_plain, loop), operands, moving, [False] * len(loop.results))[1])

    results, found = partial_jvp(outputs, primals, without_zeros(tangents))
    residuals = _TRAINING.bind(*primals, training=training)[len(results) :]
    return [*results, *residuals], [*found, *[ad.Zero(jax.typeof(x).to_tangent_aval()) for x in residuals]]


def _batch_training(operands: Tensors, axes: Axes, *, training: Training) -> Any:
    """Residuals cannot be cut into examples. The backward pass is mapped too, and makes its own."""
    results, result_axes = _batch_forward(operands, axes, loop=training.loop)
    blanks = [
        jnp.full(aval.shape, jnp.nan if is_float(aval) and not jax.debug_nans.value else 0, aval.dtype)
        for aval in training.residuals
    ]
    return [*results, *blanks], [*result_axes, *[None] * len(blanks)]


def _pulled(function: Callable[..., Tensors], inputs: Tensors, training: Training, given: Flags) -> Tensors:
    """The backward pass from the operands and the cotangents alone."""
    results = training.loop.results
    flags = replaced([False] * len(results), list(map(is_float, results)), given)
    pullback, _ = partial_vjp(function, inputs[: len(training.moving)], training.moving, flags)
    return list(pullback(list(inputs[len(inputs) - sum(given) :])))


def _plain_backward(*inputs: Tensor, training: Training, given: Flags) -> Tensors:
    return _pulled(functools.partial(run_plain, training.loop), inputs, training, given)


def _lower_backward(context: Any, *operands: Any, training: Training, given: Flags) -> Any:
    def fused(*inputs: Tensor) -> Tensors:
        first, last = len(training.moving), len(inputs) - sum(given)
        return training.backward(given, inputs[:first], inputs[first:last], inputs[last:])

    plain = functools.partial(_plain_backward, training=training, given=given)
    return mlir.lower_fun(fused if kernels.can_run(context) else plain)(context, *operands)


def _jvp_backward(primals: Tensors, tangents: Sequence[Any], **params: Any) -> Any:
    return partial_jvp(functools.partial(_plain_backward, **params), primals, without_zeros(tangents))


def _batch_backward(inputs: Tensors, axes: Axes, *, training: Training, given: Flags) -> Any:
    """Each example gets its own copy of a moving operand, and so its own gradient."""
    loop, moving = training.loop, training.moving
    size = next(x.shape[axis] for x, axis in zip(inputs, axes, strict=True) if axis is not None)
    spread = [*moving, *[False] * (len(inputs) - len(moving) - sum(given)), *[True] * sum(given)]
    flags = [flag or axis is not None for flag, axis in zip(spread, axes, strict=True)]
    inputs = [batching.bdim_at_front(x, a, size) if flag else x for x, a, flag in zip(inputs, axes, flags, strict=True)]
    mapped = jax.vmap(functools.partial(run, loop), tuple([0 if flag else None for flag in flags[: len(moving)]]))
    return _pulled(mapped, inputs, training, given), [0] * sum(moving)


_FORWARD = kernels.define_primitive(
    "opforge_scan", lambda *avals, loop: loop.results, _lower_forward, _jvp_forward, _batch_forward
)
_TRAINING = kernels.define_primitive(
    "opforge_scan_training",
    lambda *avals, training: [*training.loop.results, *training.residuals],
    mlir.lower_fun(_run_training),
    _jvp_training,
    _batch_training,
)
_BACKWARD = kernels.define_primitive(
    "opforge_scan_backward",
    lambda *avals, training, given: [
        x.to_tangent_aval() for x in picked(avals[: len(training.moving)], training.moving)
    ],
    _lower_backward,
    _jvp_backward,
    _batch_backward,
)
partial_eval.dce_rules[_FORWARD] = partial_eval.dce_rules[_TRAINING] = _without_unused
