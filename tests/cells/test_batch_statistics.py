"""A statistic over the batch sees the rows that are live at a step, and no others."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import opforge as of
from opforge import ops
from opforge.ops.sampling import values
from opforge.torch import Recurrent
from tests.cells.effects import live_loop

pytestmark = pytest.mark.filterwarnings("ignore:.* is not fused")
LENGTHS = [5, 0, 2, 5]


class Cell(nn.Module):
    """It has as many units as the batch has rows."""

    def __init__(self, use):
        super().__init__()
        self.linear, self.norm, self.use = nn.Linear(4, 4), nn.BatchNorm1d(4), use
        self.register_buffer("table", torch.rand(4, 4))

    def forward(self, x, h):
        return (self.use(self, self.linear(x)) + h).tanh()


USES = {
    "batch norm": lambda m, z: m.norm(z),
    "mean": lambda m, z: z - z.mean(0) + z @ m.table,
    "softmax": lambda m, z: z.softmax(0),
    "a branch": lambda m, z: z - z.mean(0) + m.table.sum(0) if z.max() > -9 else z,
}


def problem(use):
    torch.manual_seed(0)
    x = torch.randn(8, 4, 4)
    x[torch.arange(8)[:, None] >= torch.tensor(LENGTHS)] = torch.nan
    return Recurrent(Cell(use), Cell(use)), x.requires_grad_(), torch.randn(2, 4, 4)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", USES)
def test_a_cell_module(name, compiled):
    torch.compiler.reset()
    (layer, x, h), lengths = problem(USES[name]), torch.tensor(LENGTHS)
    twin = copy.deepcopy(layer)
    found = (torch.compile(layer, backend="aot_eager") if compiled else layer)(x, h, lengths)
    parts = [live_loop(cell, x, LENGTHS, h[d], d, torch.stack) for d, cell in enumerate(twin.children())]
    expected = torch.cat([y for y, _ in parts], 2), torch.stack([final for _, final in parts])
    gradients = [torch.autograd.grad(y.sin().sum(), x) for y, _ in (found, expected)]
    assert_close(
        [found, gradients[0], layer.state_dict()], [expected, gradients[1], twin.state_dict()], rtol=0, atol=1e-4
    )


def test_a_lone_row_leaves_the_running_statistics_alone():
    layer, x, h = problem(USES["batch norm"])
    twin, x = copy.deepcopy(layer), x.detach().nan_to_num()
    assert layer(x, h, [8, 2, 2, 2])[0].isfinite().all()
    twin(x[:2], h)
    assert_close(layer.cell.norm.running_var, twin.cell.norm.running_var)


def test_a_mask_for_each_row_keeps_all_rows():
    layer, x, h = problem(lambda m, z: z.sort(1).values * m.table)
    y, _ = layer(x, h, LENGTHS)
    assert_close(y[:2, 2:, :4], layer(x[:2].nan_to_num(), h)[0][:, 2:, :4])


def test_what_cannot_be_kept_from_padding_is_refused():
    layer, x, h = problem(lambda m, z: m.norm(z) * m.table)
    with pytest.raises(of.ArgumentError, match="pass that tensor as a further state"):
        layer(x, h, LENGTHS)
    layer, x, h = problem(USES["mean"])
    with pytest.raises(of.ArgumentError, match="while lengths are traced"):
        torch.export.export(layer, (x, h, torch.tensor(LENGTHS)))


def centred(x, h, w):
    z = x @ w + h
    return (ops.tanh(z - ops.mean(z, 0) + ops.max(z, 0) - ops.min(z) + ops.sum(z, 0) / 9),) * 2


def in_the_library(x, h, w):
    z = x @ w + h
    return ((z - z.mean(0)).clip(-1, 1),) * 2


def in_a_graph(function):
    return lambda *arrays: of.compile(of.trace(function, *[of.TensorType(a.dtype, a.shape) for a in arrays]))(*arrays)


WAYS = {
    "NumPy": lambda f: f,
    "PyTorch": lambda f: lambda *arrays: f(*map(torch.tensor, arrays)),
    "JAX": lambda f: lambda *arrays: f(*map(jnp.asarray, arrays)),
    "jit": jax.jit,
    "graph": in_a_graph,
}


def arrays():
    x = values(8, 4, 4)
    x[np.arange(8)[:, None] >= LENGTHS] = np.nan
    return x, np.array(LENGTHS), values(4, 4, seed=1), values(4, 4, seed=2)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("way", "step"), [*[(way, centred) for way in WAYS], *[(w, in_the_library) for w in WAYS][:3]])
def test_a_step_function(way, step, reverse):
    x, _, h, w = arrays()
    found = WAYS[way](lambda *given: of.recurrent(step, *given, seq_axis=0, reverse=reverse))(*arrays())
    expected = live_loop(lambda x, h: step(x, h, w)[0], x, LENGTHS, h, reverse, np.stack)
    for have, want in zip(found, expected, strict=True):
        np.testing.assert_allclose(have, want, atol=1e-5)


def test_the_gradient_under_jit_sees_no_padding():
    x, lengths, h, w = arrays()
    found = jax.jit(
        jax.grad(lambda w: of.recurrent(centred, jnp.asarray(x), lengths, jnp.asarray(h), w, seq_axis=0)[0].sum())
    )(w)
    x, h, w = torch.tensor(x), torch.tensor(h), torch.tensor(w, requires_grad=True)
    live_loop(lambda x, h: centred(x, h, w)[0], x, LENGTHS, h, False, torch.stack)[0].sum().backward()
    np.testing.assert_allclose(found, w.grad, atol=1e-4)


@pytest.mark.parametrize("use", [jnp.mean, jnp.cumsum, jnp.sort])
def test_statistics_in_jax_numpy_under_jit(use):
    def step(x, h, w):
        h = jnp.tanh(h + use(x, 0))
        return h, h

    x, _, h, w = arrays()
    found = jax.jit(lambda *given: of.recurrent(step, *given, seq_axis=0))(*arrays())
    expected = live_loop(lambda x, h: np.asarray(step(x, h, w)[0]), x, LENGTHS, h, False, np.stack)
    for have, want in zip(found, expected, strict=True):
        np.testing.assert_allclose(have, want, atol=1e-5)


def test_other_statistics_are_refused_under_jit():
    def step(x, h, w):
        return h, h + ops.cumulative_sum(x, 0)

    with pytest.raises(of.TracingError, match="works across the rows"):
        jax.jit(lambda *given: of.recurrent(step, *given, seq_axis=0))(*arrays())
