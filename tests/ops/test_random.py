"""Random nodes keep drawing: on each call, at each step and in each node."""

import jax
import numpy as np
import pytest
import torch

import opforge as of
from opforge import ops
from tests.ops.test_sorting import EVERYWHERE, compiled
from tests.readers.onnx.building import by_onnx_runtime, load

X = np.zeros(20_000, np.float32)


def graph_of(function):
    return of.trace(function, of.TensorType("float32", ("N",)))


@pytest.mark.parametrize("route", EVERYWHERE)
def test_distributions_and_independence(route):
    def function(x):
        uniform = [ops.random_uniform(x.shape, low=2, high=4) for _ in range(2)]
        return *uniform, ops.random_normal(x.shape, mean=1, stddev=3), ops.random_normal((9,))

    run = compiled(graph_of(function), route)
    first, second = run(X), run(X)
    uniform, other, normal, _ = first
    assert uniform.min() >= 2 and uniform.max() <= 4
    np.testing.assert_allclose(
        [uniform.mean(), uniform.std(), normal.mean(), normal.std()], [3, 0.577, 1, 3], atol=0.15
    )
    assert abs(np.mean(abs(normal - 1) < 3) - 0.683) < 0.03
    assert abs(np.corrcoef([uniform, other, normal]) - np.eye(3)).max() < 0.06
    assert not any(np.array_equal(a, b) for a, b in zip(first, second, strict=True))
    assert [y.shape for y in run(X[:0])[:3]] == [(0,)] * 3


@pytest.mark.parametrize("route", EVERYWHERE)
def test_a_seed_starts_the_same_stream_in_each_program(route):
    graph = graph_of(lambda x: [x + ops.random_normal(x.shape, seed=seed) for seed in (0, 7)])
    (first, second), again = ([run(X[:8]), run(X[:8])] for run in (compiled(graph, route), compiled(graph, route)))
    np.testing.assert_array_equal([first, second], again)
    assert not np.array_equal(first[0], first[1])
    assert not np.array_equal(first[0], second[0])


@pytest.mark.parametrize("route", EVERYWHERE)
@pytest.mark.parametrize("seed", [None, 3])
def test_each_step_of_a_loop_draws_anew(route, seed):
    def function(x):
        return ops.scan(lambda carry, step: (carry, step + ops.random_uniform((4,), seed=seed)), x[0], x)[1]

    (y,) = compiled(graph_of(function), route)(X[:6])
    assert len(np.unique(y)) > 20


def test_noise_in_a_cell_is_not_frozen():
    def step(x, h, weights):
        return x + ops.random_uniform((3,)), h

    x = np.zeros((1, 200, 3), np.float32)
    y = np.stack([of.recurrent(step, x, [200], x[:, 0], ())[0] for _ in range(2)])
    assert len(np.unique(y)) > 1190 and abs(y.mean() - 0.5) < 0.05 and 0 <= y.min() < y.max() < 1


def test_other_libraries():
    seeded = ops.random_uniform(5, seed=1)
    np.testing.assert_array_equal(ops.random_uniform(5, seed=1, like=torch.ones(1)).numpy(), seeded)
    np.testing.assert_array_equal(ops.random_uniform(5, seed=1, like=jax.numpy.ones(1)), seeded)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        drawn = ops.random_normal(5, like=torch.ones(1))
        torch.manual_seed(0)
        assert torch.equal(drawn, torch.randn(5))
    with pytest.raises(of.TracingError, match="JAX would repeat one draw"):
        jax.jit(lambda x: ops.random_uniform(5, like=x))(seeded)


def test_half_precision_stays_below_one():
    assert ops.random_uniform(20_000, dtype="bfloat16", seed=0).max() < 1


def test_a_converted_file_draws_what_its_source_does(tmp_path):
    text = """(float[N] x) => (a, b) {
        a = RandomNormalLike<seed=5.0, mean=2.0, scale=0.5>(x)
        b = RandomUniform<seed=9.0, shape=[2, 3], low=-1.0, high=3.0, dtype=11>() }"""
    of.save(load(tmp_path, text), tmp_path / "written.onnx")
    source, written = (by_onnx_runtime(tmp_path / name, [X[:7]]) for name in ("model.onnx", "written.onnx"))
    for have, want in zip(written, source, strict=True):
        np.testing.assert_allclose(have, want, atol=1e-6, strict=True)


@pytest.mark.parametrize("route", EVERYWHERE)
def test_bernoulli_and_multinomial(tmp_path, route):
    text = """(float[N, 4] p) => (coins, classes) {
        coins = Bernoulli<seed=1.0, dtype=9>(p)
        logits = Log(p)
        classes = Multinomial<seed=2.0, sample_size=2>(logits) }"""
    chances = np.float32([0, 0.25, 1, 0])
    coins, classes = compiled(load(tmp_path, text), route)(np.tile(chances, (4000, 1)))
    assert (coins.dtype, classes.dtype, classes.shape) == (bool, np.int32, (4000, 2))
    assert {*classes.flat} == {1, 2}
    np.testing.assert_allclose([*coins.mean(0), np.mean(classes == 1)], [*chances, 0.2], atol=0.03)
