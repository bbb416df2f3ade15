"""Padded steps make no NaN where `opforge.jax.scan` runs as `lax.scan`, whatever constants their rows have."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

from opforge.jax import scan
from opforge.jax.programs import Program
from opforge.jax.rows import row_axes
from opforge.ops.sampling import values
from tests.arrays.jax_checks import assert_trees_match

# Every axis has the size of the rows, so that no size tells them apart.
XS, H, W, MEMORY = values(4, 4, 4), values(4, 4, seed=1), values(4, 4, seed=2) / 2, values(4, 4, 4, seed=3)
LENGTHS = np.array([2, 0, 4, 1], np.int32)


def unfused(h):
    return jnp.fft.irfft(jnp.fft.rfft(h) * 0.5, 4)


def attention(w, memory, lengths, after):
    """Each step attends to the places from its own on, so a row's mask is empty past its length."""
    mask = jnp.arange(4)[:, None] < lengths  # [places, rows]

    def step(h, now):
        x, is_ahead = now
        scores = jnp.where(mask.T & is_ahead, jnp.einsum("bsd,bd->bs", memory, h @ w + x), -jnp.inf)
        h = after(jnp.einsum("bs,bsd->bd", nn.softmax(scores), memory))
        return h, h

    return step, np.triu(np.ones((4, 4), bool))[:, None].repeat(len(lengths), 1)


def padded(w, memory, lengths, after, reverse):
    step, is_ahead = attention(w, memory, lengths, after)
    return sum(jnp.sin(y).sum() for y in scan(step, H, (XS, is_ahead), reverse=reverse, lengths=lengths))


def row_by_row(w, memory, lengths, after, reverse):
    total = 0
    for row, length in enumerate(lengths):
        own = slice(row, row + 1)
        step, is_ahead = attention(w, memory[own], lengths[own], after)
        results = lax.scan(step, H[own], (XS[:length, own], is_ahead[:length]), reverse=reverse)
        total += sum(jnp.sin(y).sum() for y in results)
    return total


@pytest.mark.parametrize(("after", "reverse"), [(jnp.tanh, False), (unfused, False), (unfused, True)])
@pytest.mark.thorough(but_every=2)
def test_a_masked_memory_gives_the_gradients_of_each_row_alone(after, reverse):
    def gradients(lengths, loss=padded):
        return jax.grad(loss, (0, 1))(W, MEMORY, lengths, after, reverse)

    expected = gradients(LENGTHS, row_by_row)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* is not fused")
        assert_trees_match(jax.jit(gradients)(LENGTHS), expected)
        mapped = jax.jit(jax.vmap(gradients))(np.stack([LENGTHS[::-1], LENGTHS]))
        exported = jax.export.export(jax.jit(gradients))(LENGTHS)
    assert_trees_match(tuple([g[1] for g in mapped]), expected)
    assert_trees_match(exported.call(LENGTHS), expected)


def repeated(h, c):
    return lax.while_loop(lambda h: h.sum() < 9, lambda h: h + jnp.abs(c), h)


@pytest.mark.parametrize(
    ("use", "axis"),
    [
        (lambda h, c: h * c, 0),
        (lambda h, c: jnp.where(c.T > 0, h, 0), 1),
        (lambda h, c: h * c.sum(0)[:, None], 1),
        (lambda h, c: (h.reshape(8, 2) * c.reshape(8, 2)).reshape(4, 4), 0),
        (lambda h, c: jnp.stack([h, c]).sum(0), 0),
        (lambda h, c: jnp.sort(jnp.concatenate([h, c], 1))[:, :4], 0),
        (lambda h, c: lax.top_k(h * c, 4)[0], 0),
        (lambda h, c: jnp.pad(unfused(h * c), [(0, 0), (1, 0)])[:, :4], 0),
        (lambda h, c: jnp.take_along_axis(c, jnp.argsort(h), 1), 0),
        (lambda h, c: h * c[:, jnp.argmax(h[0, :1]), None], 0),
        (lambda h, c: jax.checkpoint(lambda h, c: jnp.logaddexp(h, nn.relu(c)))(h, c), 0),
        (lambda h, c: lax.cond(True, jnp.add, jnp.multiply, h, c), 0),
        (lambda h, c: lax.scan(lambda h, column: (h * column[:, None], None), h, c)[0], 1),
        (lambda h, c: jax.vmap(repeated)(h, c), 0),
        (lambda h, c: c, 0),
        (lambda h, c: h @ c, None),
        (lambda h, c: h * c[0], None),
        (lambda h, c: h * c + c.T, None),
        (lambda h, c: h * c / c.sum(), None),
        (lambda h, c: h * c[::-1], None),
        (lambda h, c: h * jnp.cumsum(c, 0), None),
        (lambda h, c: h * jnp.roll(c, 1, 0), None),
        (lambda h, c: h * lax.pad(c, 0.0, [(1, -1, 0), (0, 0, 0)]), None),
        (lambda h, c: h * jnp.fft.fft(c, axis=0).real, None),
        (lambda h, c: h * jnp.linalg.cholesky(c), None),
        (lambda h, c: h * c.reshape(2, 4, 2).swapaxes(0, 1).reshape(4, 4), None),
        (lambda h, c: c[jnp.argmax(h, 1)], None),
        (lambda h, c: h * lax.fori_loop(0, 3, lambda k, c: c.T, c), None),
    ],
)
def test_only_a_constant_whose_rows_stay_apart_has_rows(use, axis):
    step, _ = Program.trace(lambda h, c: [use(h, c)], [jax.typeof(jnp.asarray(H))] * 2)
    assert row_axes(step, 1).get(0) == axis
