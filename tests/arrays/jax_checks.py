"""What the tests of JAX share."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from opforge.core.dtypes import is_inexact
from opforge.jax import scan
from opforge.ops.sampling import values
from opforge.testing import assert_matches


def quickly(function, *inputs):
    """`jax.jit(function)(*inputs)`, without the machine-code optimisation that takes most of a test's time."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})(*inputs)


def tangents_for(tree, seed=9):
    def tangent(x):
        if not is_inexact(x.dtype):
            return np.zeros(x.shape, jax.dtypes.float0)
        return values(*x.shape, dtype=x.dtype, seed=seed)

    return jax.tree.map(tangent, tree)


def assert_trees_match(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert_matches(jax.tree.leaves(actual), jax.tree.leaves(expected))


def values_and_gradients(function, *inputs):
    """The leaves of the result, then the gradients of the floating-point inputs for random cotangents."""

    def is_float(x):
        return jnp.issubdtype(x.dtype, jnp.floating)

    def loss(*arrays):
        results = jax.tree.leaves(function(*arrays))
        terms = [(y * values(*y.shape, dtype=y.dtype, seed=k)).sum() for k, y in enumerate(results) if is_float(y)]
        return sum(terms, 0.0), results

    gradients, results = jax.grad(loss, range(len(inputs)), has_aux=True, allow_int=True)(*inputs)
    found = [*jax.tree.leaves(function(*inputs)), *results, *filter(is_float, jax.tree.leaves(gradients))]
    return [jax.random.key_data(y) if jnp.issubdtype(y.dtype, jax.dtypes.prng_key) else y for y in found]


def assert_like_lax_scan(model, *inputs, is_fused=True):
    """`model(scan, *inputs)` has the same values and gradients with either scan."""
    options = {"xla_backend_optimization_level": 0}
    lowered = jax.jit(lambda *xs: values_and_gradients(functools.partial(model, scan), *xs)).lower(*inputs)
    assert ("callback" in lowered.as_text()) == is_fused
    expected = quickly(lambda *xs: values_and_gradients(functools.partial(model, jax.lax.scan), *xs), *inputs)
    assert_matches(lowered.compile(options)(*inputs), expected)


def plain_layer(step, x, lengths, resets, state, reverse=False):
    """A recurrence with our rules for lengths and resets, written with JAX alone. `step(x_t, state)` gives a state."""
    real = jnp.arange(x.shape[1]) < lengths[:, None]
    marks = resets & real
    marks = jnp.pad(marks[:, 1:], ((0, 0), (0, 1))) if reverse else marks

    def masked(state, inputs):
        x_t, is_real, is_marked = inputs
        new = step(x_t, tuple([jnp.where(is_marked[:, None], 0, part) for part in state]))
        state = tuple([jnp.where(is_real[:, None], a, b) for a, b in zip(new, state, strict=True)])
        return state, jnp.where(is_real[:, None], new[0], 0)

    state, y = jax.lax.scan(masked, state, (x.swapaxes(0, 1), real.T, marks.T), reverse=reverse)
    return y.swapaxes(0, 1), state
