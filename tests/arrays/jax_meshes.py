"""Run by `test_jax.py` in a process with two CPU devices: sharded calls give the results of unsharded ones."""

import os

import jax
import jax.numpy as jnp
import numpy as np
from jax import P

import opforge as of
from opforge import ops
from opforge.jax import loops, scan
from opforge.ops.sampling import values
from tests.arrays.jax_checks import assert_trees_match, quickly

ROWS = P("rows")
# As many steps as rows, so that sizes cannot tell the two apart.
X, LENGTHS, RESETS = values(4, 4, 3), np.array([4, 0, 2, 3], np.int32), values(4, 4, seed=3) > 1
WEIGHTS = [values(1, 9, 3) / 2, values(1, 9, 3, seed=1) / 2]


def model(weights, x, lengths, resets):
    def step(x, h, w):
        h = ops.softplus(x @ w[0] - h)
        return h, h

    y, h = of.gru(of.reverse_sequence(x, lengths), lengths, *weights, resets=resets)
    y, _ = of.recurrent(step, y, lengths, h[0], [weights[0][0, :3]])
    total, _ = ops.scan(lambda c, y: (ops.tanh(c + y), None), jnp.zeros(y[:, 0].shape), ops.moveaxis(y, 1, 0))
    xs = y.swapaxes(0, 1)
    total, _ = scan(lambda c, x: (jnp.sin(c @ weights[1][0, :3] + x), None), total, xs, lengths=lengths)
    total, _ = scan(lambda c, x: (c * jnp.cos(x[1]) + x[0], None), total, (xs, weights[0][0, :4]))
    return ops.take(ops.log_softmax(of.cross(y, weights[1][0, 0])), [2, 0], axis=1) + total[:, None]


def with_gradients(function):
    def loss(*inputs):
        y = function(*inputs)
        return jnp.sum(jnp.sin(y)), y

    return jax.grad(loss, (0, 1), has_aux=True)


def explicit_axes(mesh, inputs, expected):
    with jax.set_mesh(mesh):
        gradients, y = quickly(with_gradients(model), *inputs)
        assert_trees_match((gradients, y), expected)
        assert jax.typeof(y).sharding.spec == P("rows", None, None)
        each = jax.vmap(lambda weights, *xs: model(weights, *[x[None] for x in xs])[0], (None, 0, 0, 0))
        assert_trees_match(quickly(with_gradients(each), *inputs), expected)
        y, h = jax.eval_shape(lambda x: of.gru(x.swapaxes(0, 1), None, *inputs[0], seq_axis=0), inputs[1])
        assert y.sharding.spec == h.sharding.spec == P(None, "rows", None)
        assert_trees_match(ops.softmax(inputs[1], 0), ops.softmax(X, 0))
    # Eagerly, and with no mesh in the context.
    assert_trees_match(of.gru(inputs[1], LENGTHS, *map(jnp.asarray, WEIGHTS)), of.gru(X, LENGTHS, *WEIGHTS))
    assert_trees_match(ops.take(inputs[1], [3, 0], axis=0), X[[3, 0]])


def manual_axes(mesh, inputs, expected):
    step = with_gradients(jax.shard_map(model, mesh=mesh, in_specs=(P(), ROWS, ROWS, ROWS), out_specs=ROWS))
    with jax.set_mesh(mesh):
        assert "callback" in jax.jit(step).lower(*inputs).as_text()
        assert_trees_match(quickly(step, *inputs), expected)
        # An error on one device would leave the other waiting to add up the weights' gradients.
        gradients, y = quickly(step, *inputs[:2], inputs[2] + 1, inputs[3])
        assert np.isnan(np.asarray(y)[0]).all() and all(np.isnan(g).any() for g in jax.tree.leaves(gradients))


def mapped_devices(expected):
    halves = [x.reshape(2, 2, *x.shape[1:]) for x in (X, LENGTHS, RESETS)]
    y = jax.pmap(model, in_axes=(None, 0, 0, 0))(WEIGHTS, *halves)
    assert_trees_match(np.asarray(y).reshape(expected.shape), expected)


def shardings_given_to_jit(expected):
    """Nothing shows the mesh while the function is traced."""
    rows = jax.NamedSharding(jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,)), ROWS)
    # This one is compiled as a user's program is: `conftest.py` turns XLA's usual emitters off, where XLA lets it.
    switch = "xla_cpu_use_fusion_emitters"
    usual = {switch: True} if switch in os.environ.get("XLA_FLAGS", "") else {}
    step = jax.jit(with_gradients(model), in_shardings=(None, rows, rows, rows), compiler_options=usual)
    assert_trees_match(step(WEIGHTS, X, LENGTHS, RESETS), expected)


def main():
    loops.FUSED_FROM = 0
    mesh = jax.make_mesh((2,), ("rows",))
    weights = jax.device_put(WEIGHTS, jax.NamedSharding(mesh, P()))
    inputs = weights, *jax.device_put([X, LENGTHS, RESETS], jax.NamedSharding(mesh, ROWS))
    expected = quickly(with_gradients(model), WEIGHTS, X, LENGTHS, RESETS)
    explicit_axes(mesh, inputs, expected)
    manual_axes(mesh, inputs, expected)
    shardings_given_to_jit(expected)
    mapped_devices(expected[1])
