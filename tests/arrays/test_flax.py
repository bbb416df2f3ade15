"""`opforge.flax` against Flax's own layers, and `examples/flax_tagger.py`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import random

import opforge as of
from examples import flax_tagger
from opforge import ops
from opforge.flax import GRU, LSTM
from opforge.ops.sampling import values
from opforge.testing import assert_matches
from tests.arrays.jax_checks import assert_like_lax_scan, assert_trees_match, quickly

X, LENGTHS = values(3, 5, 2), np.array([5, 1, 3], np.int32)
REAL = (np.arange(5) < LENGTHS[:, None])[..., None]


@pytest.fixture(scope="module", autouse=True)
def compiling_quickly():
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


def cells_of(cls, count, features=2, **options):
    """Cells with biases that are not 0. Flax's own initialisers are slow to compile."""
    seeds = iter(range(100))

    def init(key, shape, dtype):
        return jnp.asarray(values(*shape, seed=next(seeds)) / 2, dtype)

    inits = dict.fromkeys(("kernel_init", "recurrent_kernel_init", "bias_init"), init)
    return [cls(features, 4, **inits, **options, rngs=nnx.Rngs(0)) for _ in range(count)]


@pytest.mark.parametrize(
    ("layer", "cell", "directions"), [(GRU, nnx.GRUCell, 2), (LSTM, nnx.LSTMCell, 1), (LSTM, nnx.OptimizedLSTMCell, 1)]
)
def test_results_and_gradients_are_those_of_flax(layer, cell, directions):
    cells = cells_of(cell, directions)
    rnns = [nnx.RNN(one) for one in cells]
    state = [values(directions, 3, 4, seed=seed) for seed in range(1 if layer is GRU else 2)]

    def ours(model, x, state):
        y, last = model(x, state[0] if layer is GRU else state, LENGTHS)
        return y, jax.tree.leaves(last)

    def theirs(model, x, state):
        carries = tuple([state[0][d] if layer is GRU else (state[1][d], state[0][d]) for d in range(directions)])
        first = carries if directions == 2 else carries[0]
        last, y = model(x, initial_carry=first, seq_lengths=jnp.asarray(LENGTHS), return_carry=True)
        last = [jax.tree.leaves(carry)[::-1] for carry in (last if directions == 2 else [last])]
        return y * REAL, [jnp.stack(parts) for parts in zip(*last, strict=True)]

    def run(call, model):
        structure, weights, others = nnx.split(model, nnx.Param, ...)

        def loss(weights, x, state):
            results = call(nnx.merge(structure, weights, others, copy=True), x, state)
            return sum(jnp.sum(jnp.sin(result + 1)) for result in jax.tree.leaves(results)), results

        (weights, *gradients), results = quickly(jax.grad(loss, (0, 1, 2), has_aux=True), weights, X, state)
        return nnx.merge(structure, weights, others), [results, gradients]

    our_slopes, found = run(ours, layer.from_cells(*cells))
    slopes, expected = run(theirs, nnx.Bidirectional(*rnns) if directions == 2 else rnns[0])
    assert_trees_match(found, expected)
    slopes = [slopes.forward_rnn.cell, slopes.backward_rnn.cell] if directions == 2 else [slopes.cell]
    assert_matches(jax.tree.leaves(our_slopes), jax.tree.leaves(layer.from_cells(*slopes)))


@pytest.fixture(scope="module")
def stack():
    return LSTM(2, 4, num_layers=2, bidirectional=True, rngs=nnx.Rngs(0))


def test_a_stack_starts_as_flaxs_cells_do(stack):
    rngs, y, finals = nnx.Rngs(0), X, []
    state = values(4, 3, 4), values(4, 3, 4, seed=1)
    for features, own in ((2, slice(0, 2)), (8, slice(2, 4))):
        layer = LSTM.from_cells(*[nnx.LSTMCell(features, 4, rngs=rngs) for _ in range(2)])
        y, last = layer(y, [part[own] for part in state], LENGTHS)
        finals.append(last)
    assert_trees_match(stack(X, state, LENGTHS), (y, tuple(map(np.concatenate, zip(*finals, strict=True)))))


def test_resets_and_single_sequences(stack):
    resets = np.arange(5) == 2
    one_by_one = jax.vmap(lambda x, length: stack(x, None, length, resets), out_axes=(0, 1))
    assert_trees_match(quickly(one_by_one, X, LENGTHS), stack(X, lengths=LENGTHS, resets=np.tile(resets, (3, 1))))
    assert_matches(stack(X[0], resets=resets)[0], np.concatenate([stack(X[0], lengths=2)[0][:2], stack(X[0, 2:])[0]]))


def test_dtypes_follow_flax():
    layer = GRU.from_cells(*cells_of(nnx.GRUCell, 1, dtype=jnp.bfloat16))
    assert layer.layers[0].w_ih.dtype == jnp.float32
    assert [y.dtype for y in jax.eval_shape(lambda x: layer(x), X)] == [jnp.bfloat16] * 2
    for x, expected in ((X, jnp.float32), (X.astype(np.int32), jnp.float16)):
        y = jax.eval_shape(lambda x: GRU(2, 4, param_dtype=jnp.float16, rngs=nnx.Rngs(0))(x)[0], x)
        assert y.dtype == expected


class Doubling(nnx.GRUCell):
    def __call__(self, carry, x):
        return super().__call__(carry, 2 * x)


def test_refusals(stack):
    (gru,), (wider,) = cells_of(nnx.GRUCell, 1), cells_of(nnx.GRUCell, 1, features=3)
    for call, error, message in [
        (lambda: LSTM.from_cells(gru), of.DTypeError, "must be nnx.LSTMCell or"),
        (lambda: GRU.from_cells(*cells_of(Doubling, 1)), of.DTypeError, "got Doubling"),
        (lambda: GRU.from_cells(*cells_of(nnx.GRUCell, 1, gate_fn=nnx.relu)), of.ArgumentError, "gate_fn must be"),
        (lambda: GRU.from_cells(gru, wider), of.ShapeError, "both cells must be alike"),
        (lambda: GRU(2, 4, num_layers=0, rngs=nnx.Rngs(0)), of.ArgumentError, "num_layers must be positive"),
        (lambda: GRU(2, 4, dtype="int32", rngs=nnx.Rngs(0)), of.DTypeError, "floating-point"),
        (lambda: stack(X[..., :1]), of.ShapeError, r"x must be \[B, T, 2\]"),
        (lambda: stack(X, values(4, 3, 4)), of.DTypeError, r"pair \(h, c\)"),
        (lambda: stack(X, [values(3, 4)] * 2), of.ShapeError, r"h must be \[4, 3, 4\]"),
        (lambda: stack(X, lengths=[5, 6, 1]), of.LengthError, "row 1"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_variables_are_arrays():
    def step(x, h, weights):
        h = ops.tanh(x @ weights["w"] + h * gain)
        return h, h

    def everything(x, w_ih, w_hh, w, lengths):
        own = of.recurrent(step, x, lengths, jnp.zeros((3, 4)), {"w": w})
        scanned = ops.scan(lambda carry, x: (carry + ops.sum(x), x @ w), 0.0, x)
        others = of.reverse(x, 0), of.reshape(x, (0, -1)), ops.concat([x, x]), ops.add(1, x), ops.astype(x, "float32")
        return *of.gru(x, lengths, w_ih, w_hh), *own, *scanned, *others, of.reverse_sequence(x, lengths)

    arrays, gain = [X, values(1, 12, 2), values(1, 12, 4), values(2, 4), LENGTHS], nnx.Param(jnp.full(4, 0.5))
    found = quickly(everything, *map(nnx.Param, arrays))
    assert_matches(found, quickly(everything, *arrays))
    # As restored from a file.
    assert isinstance(of.reverse(nnx.Param(X), 0), jax.Array)
    gradient = quickly(jax.grad(lambda w: ops.sum(ops.matmul(jnp.ones(2), w))), nnx.Param(arrays[3]))
    assert_matches(gradient[...], np.ones((2, 4), np.float32))


def test_the_tagger_learns(capsys):
    flax_tagger.main(["--epochs", "3"])
    # A word by itself does not tell a noun from a verb.
    assert float(re.findall(r"accuracy (\S+)%", capsys.readouterr().out)[-1]) > 95


def test_the_tagger_reports_a_bad_file(tmp_path):
    with pytest.raises(SystemExit, match="cannot read"):
        flax_tagger.main([str(tmp_path / "absent.tsv")])


def test_scan_takes_flaxs_modules(small_loops_fused):
    xs, h = values(5, 3, 4), values(3, 4, seed=1)
    definition, state = nnx.split(nnx.GRUCell(4, 4, rngs=nnx.Rngs(0)))
    assert_like_lax_scan(lambda scan, state: scan(nnx.merge(definition, state), h, xs), state)

    class Noisy(linen.Module):
        @linen.compact
        def __call__(self, h, x):
            return linen.Dropout(0.3, deterministic=False)(linen.LayerNorm()(linen.Dense(4)(h) + x))

    def with_dropout(scan, variables):
        def step(h, now):
            return Noisy().apply(variables, h, now[0], rngs={"dropout": now[1]}), h

        return scan(step, h, (xs, random.split(random.key(0), 5)))

    assert_like_lax_scan(with_dropout, Noisy().init(random.key(0), h, h))
