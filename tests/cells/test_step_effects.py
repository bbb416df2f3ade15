"""`of.recurrent` and the surroundings of its step: hidden effects, harmless neighbours, and JAX's programs."""

import functools
import logging
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen, nnx
from torch.utils.checkpoint import checkpoint

import opforge as of
from opforge import ops

X, H = np.ones((2, 6, 4), np.float32), np.zeros((2, 4), np.float32)
LOG = logging.getLogger(__name__)


def run(use, x=X, h=H, weights=()):
    return of.recurrent(lambda x, h, w: (ops.tanh(use(x + h)),) * 2, x, None, h, weights)[0]


def in_a_library(count):
    note = functools.singledispatch(lambda item: None)
    note.register(int, lambda item: count.append(item))
    return lambda: note(1)


def with_import(count):
    def effect():
        from numpy.random import rand

        rand()

    return effect


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("size", [1, 100])
def test_a_write_that_pytorch_does_not_count_is_seen(size, mode):
    with mode(), pytest.warns(UserWarning, match="each step changes 'count'"):
        count = torch.zeros(size)
        run(lambda z: z + count.data.add_(1)[0], torch.tensor(X), torch.tensor(H))
    assert count[0] == 6


def test_effects_that_no_survey_lists_are_seen(capsys):
    spy, count = mock.Mock(), []
    for effect in (spy, in_a_library(count), lambda: print("step"), time.time, with_import(count)):
        with pytest.warns(UserWarning, match="cannot be seen|changes|random"):
            run(lambda z, effect=effect: (effect(), z)[1])
    assert spy.call_count == len(count) == capsys.readouterr().out.count("step") == 6


def test_a_flag_in_a_tensor_and_a_counter_among_the_weights():
    flag, weights = torch.tensor(False), {"count": 0}

    def step(x, h, w):
        if flag:
            w["count"] += 1
        return h, h + x

    of.recurrent(step, torch.tensor(X), None, torch.tensor(H), weights)
    flag.fill_(True)
    with pytest.warns(UserWarning, match="each step changes"):
        of.recurrent(step, torch.tensor(X), None, torch.tensor(H), weights)
    assert weights == {"count": 6}


def harmless(z):
    if z.shape[1] > 99:
        print("never")
        LOG.warning("never")
    return z


def test_a_branch_that_is_not_taken_has_no_effect():
    expected = run(lambda z: z)
    np.testing.assert_equal(run(harmless), expected)
    np.testing.assert_allclose(jax.jit(functools.partial(run, harmless))(X, H), expected, atol=1e-6)


def test_a_first_use_may_be_checkpointed():
    x = torch.tensor(X, requires_grad=True)
    checkpoint(run, lambda z: z * 0.35, x, torch.tensor(H), use_reentrant=False).sum().backward()
    assert x.grad.all()


class Biased(nnx.Module):
    def __init__(self):
        self.bias = nnx.Param(jnp.full(4, 0.3))

    def __call__(self, x, h):
        return run(lambda z: z + self.bias[...], x, h)


class Shifted(linen.Module):
    bias: float = 0.3

    @linen.compact
    def __call__(self, x, h):
        return run(lambda z: z + self.bias, x, h)


def test_a_step_may_read_flaxs_modules_and_fill_a_cache():
    memo, expected = {}, run(lambda z: z + 0.3)
    for found in (
        nnx.jit(Biased.__call__)(Biased(), X, H),
        Biased()(jnp.asarray(X), jnp.asarray(H)),
        jax.jit(Shifted().apply)({}, X, H),
        jax.jit(functools.partial(run, lambda z: z + memo.setdefault("bias", 0.3)))(X, H),
    ):
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_a_step_in_jax_is_one_scan_under_jit():
    gru, calls = nnx.GRUCell(4, 4, rngs=nnx.Rngs(0)), []

    def step(x, h, w):
        jax.debug.callback(lambda: calls.append(None))
        return gru(h, x)

    layer = jax.jit(lambda x, h: of.recurrent(step, x, [6, 3], h, ())[1])
    with pytest.warns(UserWarning, match=r"is not fused.*calls back"):
        assert str(layer.trace(X, H).jaxpr).count("tanh") == 1
    expected = functools.reduce(lambda h, x: gru(h, x)[0], X.swapaxes(0, 1), H)
    np.testing.assert_allclose(layer(X, H)[0], expected[0], atol=1e-6)
    jax.effects_barrier()
    assert len(calls) == 6


def test_a_step_that_is_defined_again_is_fused():
    for gain in (2, 3):
        scope = {"gain": gain, "__name__": "notebook"}
        exec(compile("def scaled(z): return (lambda: z * gain)()", "notebook.py", "exec"), scope)
        np.testing.assert_allclose(run(scope["scaled"])[:, 0], np.tanh(gain), 1e-6)


def test_noise_is_never_frozen_under_jit():
    def noisy(x, rngs):
        return run(lambda z: z * 0 + jax.random.normal(rngs(), z.shape), x, jnp.asarray(H))

    with pytest.warns(UserWarning, match="each step changes"):
        assert noisy(jnp.asarray(X), nnx.Rngs(0)).std(1).min() > 0
    with pytest.raises(of.TracingError, match="under jit"):
        nnx.jit(noisy)(X, nnx.Rngs(0))
    with pytest.raises(of.TracingError, match="random numbers"):
        jax.jit(functools.partial(run, lambda z: jnp.sin(z) + np.random.rand()))(X, H)
