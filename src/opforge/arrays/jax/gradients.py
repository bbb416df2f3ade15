"""An operator's gradient rule as its derivative in JAX, in both modes and to any order.

Neither side conjugates, so complex rules need no change.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from opforge.arrays.jax import composed, meshes
from opforge.arrays.jax.calls import OperatorCall
from opforge.arrays.jax.linear import LinearMap, Tensors, partial_jvp, picked, replaced, without_zeros
from opforge.core.dispatch import apply
from opforge.core.dtypes import is_inexact
from opforge.core.errors import GradientError
from opforge.core.operator import Backward
from opforge.core.tape import Unsaved
from opforge.core.types import Tensor
from opforge.ops.loops.timed import TIME_LOOP, TIME_LOOP_TRAINING

Run = Callable[..., Tensors]


def differentiable(call: OperatorCall, run: Run, *inputs: Tensor) -> Tensors:
    """`run(*inputs)`, which computes the call, with the operator's rule as its derivative."""
    function = jax.custom_jvp(lambda *arrays: meshes.varying_alike(run(*map(jnp.asarray, arrays)), arrays))
    function.defjvp(functools.partial(jvp_by_rule, call, function), symbolic_zeros=True)
    results: Tensors = function(*meshes.varying_alike(inputs))
    return results


def jvp_by_rule(call: OperatorCall, run: Run, primals: Tensors, tangents: Sequence[Any]) -> Any:
    """Forward mode from the gradient rule. The rule is linear in its cotangents, so its own gradient gives that."""
    op, gradient, given = call.op, call.op.gradient, without_zeros(tangents)
    # Under a tracer there may be a Python number or a NumPy array.
    inputs = [jnp.asarray(x) for x in primals]
    if gradient is None or gradient.forward is None:
        outputs, saved = list(run(*inputs)), []
    else:
        *outputs, last = apply(gradient.forward, inputs, call.attrs)
        saved = [last]
    reads, gives = (gradient.inputs, gradient.outputs) if gradient else ((), ())
    kept = [*_kept(inputs, reads), *_kept(outputs, gives), *saved]
    stand_ins = [x if isinstance(x, Unsaved) else None for x in kept]
    wanted = tuple([tangent is not None for tangent in given])
    input_types, output_types = ([jax.typeof(x) for x in arrays] for arrays in (inputs, outputs))

    def pull(residuals: Tensors, cotangents: Tensors) -> Tensors:
        if gradient is None:
            raise GradientError(f"{op.name} has no gradient")
        arrays, found = iter(residuals), iter(cotangents)
        known = tuple([next(arrays) if x is None else x for x in stand_ins])
        seeds = [next(found) if is_inexact(t.dtype) else jnp.zeros(t.shape, t.dtype) for t in output_types]
        back = Backward(tuple(seeds), known[: len(wanted)], known[len(wanted) :], wanted)
        parts = [
            jnp.zeros(t.shape, t.dtype) if part is None else part
            for part, t, want in zip(gradient.rule(back, **call.attrs), input_types, wanted, strict=True)
            if want
        ]
        return meshes.varying_alike(parts, cotangents)

    def push(residuals: Tensors, tangents: Tensors) -> Tensors:
        zeros = [jnp.zeros(t.shape, t.dtype) for t in output_types if is_inexact(t.dtype)]
        _, transposed = jax.vjp(functools.partial(pull, residuals), meshes.varying_alike(zeros, tangents))
        results: Tensors = transposed(list(tangents))[0]
        return results

    return outputs, tangents_of(op.name, push, pull, [x for x in kept if not isinstance(x, Unsaved)], given, outputs)


def jvp_of_layer(call: OperatorCall, run: Run, backward: Run, primals: Tensors, tangents: Sequence[Any]) -> Any:
    """Reverse mode runs the kernels: `run` ends its results with the saved values, and `backward` reads them.

    Forward mode differentiates `call`, the plain layer, as a scan.
    """
    given = without_zeros(tangents)
    moving = [position for position, tangent in enumerate(given) if tangent is not None]
    differentiated = [position for position, x in enumerate(primals) if is_inexact(jax.typeof(x).dtype)]
    *outputs, saved = run(*primals)

    def push(residuals: Tensors, tangents: Tensors) -> Tensors:
        found = dict(zip(moving, tangents, strict=True))
        scan = functools.partial(composed.compiled, call)
        results: Tensors = partial_jvp(scan, residuals[:-1], [found.get(p) for p in range(len(residuals) - 1)])[1]
        return results

    def pull(residuals: Tensors, cotangents: Tensors) -> Tensors:
        gradients = dict(zip(differentiated, backward(*residuals, *cotangents), strict=True))
        return [gradients[position] for position in moving]

    return outputs, saved, tangents_of(call.op.name, push, pull, [*primals, saved], given, outputs)


def jvp_of_loop(call: OperatorCall, run: Run, primals: Tensors, tangents: Sequence[Any]) -> Any:
    """Of a `time_loop` or its training form, which `run` takes with its inputs. As for a layer, but by the rule."""
    given, forward = without_zeros(tangents), OperatorCall(TIME_LOOP, call.attrs)
    wanted = tuple([tangent is not None for tangent in given])
    *outputs, saved = run(OperatorCall(TIME_LOOP_TRAINING, call.attrs), *primals)
    floats = list(map(is_float, outputs))

    def push(residuals: Tensors, tangents: Tensors) -> Tensors:
        moving = replaced([None] * len(wanted), wanted, tangents)
        return picked(partial_jvp(functools.partial(composed.compiled, forward), residuals[:-1], moving)[1], floats)

    def pull(residuals: Tensors, cotangents: Tensors) -> Tensors:
        assert TIME_LOOP.gradient is not None
        seeds = tuple(replaced([None] * len(floats), floats, cotangents))
        parts = TIME_LOOP.gradient.rule(Backward(seeds, tuple(residuals[:-1]), (residuals[-1],), wanted), **call.attrs)
        found = [jnp.zeros_like(x) if part is None else part for part, x in zip(parts, residuals, strict=False)]
        return meshes.varying_alike(picked(found, wanted), [g for g in cotangents if g is not None])

    found = tangents_of(call.op.name, push, pull, [*primals, saved], given, outputs, takes_none=True)
    if call.op is TIME_LOOP:
        return outputs, found
    return [*outputs, saved], [*found, ad.Zero(jax.typeof(saved).to_tangent_aval())]


def tangents_of(
    name: str, push: Any, pull: Any, saved: Tensors, given: Tensors, outputs: Tensors, takes_none: bool = False
) -> list[Tensor]:
    """A tangent for each output. The linear map sees only the floating-point ones, and the inputs that move."""
    floats = [y for y in outputs if is_float(y)]
    types = [jax.typeof(y).to_tangent_aval() for y in floats]
    moving = [tangent for tangent in given if tangent is not None]
    if moving and types:
        found = iter(LinearMap(name, push, pull, types, takes_none)(saved, moving))
    else:
        found = iter([jnp.zeros_like(y) for y in floats])
    return [next(found) if is_float(y) else np.zeros(y.shape, jax.dtypes.float0) for y in outputs]


def is_float(x: Any) -> bool:
    """For an array or its type, which may be that of a random key."""
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))


def _kept(arrays: Tensors, read: tuple[int, ...] | None) -> list[Any]:
    return [x if read is None or i in read else Unsaved(x.dtype, x.shape) for i, x in enumerate(arrays)]
