"""Handing an operator's gradient rule to JAX. Neither side conjugates, so complex rules need no change."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from opforge.core.dispatch import apply
from opforge.core.errors import GradientError
from opforge.core.operator import Attrs, Backward, Operator
from opforge.core.tape import Unsaved
from opforge.core.types import Tensor


@jax.tree_util.register_static
class _Known(tuple[Any, ...]):
    """What the backward pass needs besides arrays."""


def differentiable(op: Operator, inputs: Sequence[Tensor], attrs: Attrs, run: Callable[..., Any]) -> Any:
    """`run(*inputs)`, which computes `op`, with the operator's rule as its gradient."""
    function = jax.custom_vjp(lambda *arrays: op.unpack(run(*map(jnp.asarray, arrays))))
    function.defvjp(
        functools.partial(_forward, op, attrs, function), functools.partial(_backward, op, attrs), symbolic_zeros=True
    )
    return op.pack(function(*inputs))


def _forward(op: Operator, attrs: Attrs, function: Callable[..., Any], *primals: Any) -> tuple[Any, Any]:
    # Under a tracer there may be a Python number or a NumPy array.
    gradient, inputs = op.gradient, [jnp.asarray(primal.value) for primal in primals]
    if gradient is None:
        return function(*inputs), None
    if gradient.forward is None:
        outputs, reserve = function(*inputs), []
    else:
        *outputs, last = apply(gradient.forward, inputs, attrs)
        reserve = [last]
    wanted = tuple([primal.perturbed for primal in primals])
    saved = _saved(inputs, gradient.inputs), _saved(outputs, gradient.outputs) + reserve
    return tuple(outputs), (_Known(wanted), saved)


def _saved(arrays: Sequence[Tensor], read: tuple[int, ...] | None) -> list[Any]:
    return [x if read is None or i in read else _Known((x.dtype, x.shape)) for i, x in enumerate(arrays)]


def _restored(x: Any) -> Tensor:
    return Unsaved(*x) if isinstance(x, _Known) else jnp.asarray(x)


def _backward(op: Operator, attrs: Attrs, residuals: Any, cotangents: Sequence[Any]) -> tuple[Tensor, ...]:
    if op.gradient is None:
        raise GradientError(f"{op.name} has no gradient")
    wanted, saved = residuals
    inputs, outputs = (tuple([_restored(x) for x in part]) for part in saved)
    seeds = [
        jnp.zeros(y.shape, y.dtype) if isinstance(g, SymbolicZero) or g.dtype == jax.dtypes.float0 else jnp.asarray(g)
        for g, y in zip(cotangents, outputs, strict=False)
    ]
    parts = op.gradient.rule(Backward(tuple(seeds), inputs, outputs, tuple(wanted)), **attrs)
    return tuple([part if want else None for part, want in zip(parts, wanted, strict=True)])
