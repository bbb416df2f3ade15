"""What the tests of JAX share."""

import jax
import jax.numpy as jnp
import numpy as np

from opforge.core.dtypes import is_inexact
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
