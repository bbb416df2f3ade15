"""Steps drawn with random Python effects, hooks and branches, against the plain loop over a twin.

Results, gradients, the objects' final state and the generators must all agree. Most steps do the same arithmetic, so
that few kernels are compiled.
"""

import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import opforge as of
from opforge import ops
from opforge.torch import Recurrent
from tests.cells.effects import EFFECTS, equip, live_loop, next_draws, seed_all, state_of

pytestmark = pytest.mark.filterwarnings("ignore:.* is not fused", "ignore:Converting a tensor with requires_grad")


def in_buffer(m, z):
    m.steps += 1
    return z / m.steps.clone()


def new_buffer(m, z):
    m.steps = m.steps + 1
    return z / m.steps.clone()


def leaking(m, z):
    m.voltage = z.mean(0) if m.voltage is None else 0.5 * m.voltage.detach() + z.mean(0)
    return z + m.voltage


def assigning_data(m, z):
    z.data = z.data * 0.3
    return z


def hooking(m, z):
    if z.requires_grad:
        z.register_hook(lambda g: g * 0.3)
    return z


OF_MODULES = [
    *(in_buffer, new_buffer, leaking, assigning_data, hooking),
    lambda m, z: z * (0.7 if m.training else 0.3),
    lambda m, z: z * (0.7 if z.requires_grad else 0.3),
    lambda m, z: z * (0.7 if torch.is_grad_enabled() else 0.3),
    # A draw that is fused, such as dropout, need not give the numbers of the plain loop.
    lambda m, z: z * torch.poisson(torch.ones_like(z)) if m.training else z,
]
HOOKS = [
    lambda m: m.linear.register_forward_hook(lambda module, given, z: z * 0.3),
    lambda m: m.linear.register_forward_hook(lambda module, given, z: m.log.append(z)),
    lambda m: m.register_forward_pre_hook(lambda module, given: m.clock.tick() and None),
    lambda m: m.linear.register_full_backward_hook(lambda module, given, _: tuple([g * 0.3 for g in given])),
]
EDITS = [
    lambda m: None,
    lambda m: setattr(m, "rate", m.rate * 0.9),
    lambda m: setattr(m, "is_logging", not m.is_logging),
    lambda m: setattr(m, "cached", None),
    lambda m: setattr(m, "seen", False),
]


class Cell(nn.Module):
    def __init__(self, seed, effects):
        super().__init__()
        self.linear, self.effects = nn.Linear(4, 4), effects
        self.register_buffer("steps", torch.zeros(()))
        equip(self, seed)

    def forward(self, x, h):
        z = self.linear(x + h)
        for effect in self.effects:
            z = effect(self, z)
        return z.tanh() + (h * 0.3 if h.requires_grad else h * 0.6)


def drawn(seed, effects):
    """Every effect comes up alone, and then in company."""
    rng = random.Random(seed)
    return rng, [effects[seed]] if seed < len(effects) else rng.sample(effects, rng.randint(0, 3))


def lengths_of(rng, steps):
    return [rng.randint(0, steps - 1), steps - 1, rng.randint(1, steps)] if rng.random() < 0.5 else None


def seeds(effects):
    """One for each effect, and some more."""
    return [*range(effects + 3), *[pytest.param(effects + more, marks=pytest.mark.thorough) for more in range(3, 15)]]


@pytest.mark.parametrize("seed", seeds(len(EFFECTS) + len(OF_MODULES)))
def test_a_cell_module(seed):
    def run(is_layer):
        (rng, effects), found = drawn(seed, EFFECTS + OF_MODULES), []
        seed_all(seed)
        cells = [Cell(seed + d, effects) for d in range(rng.randint(1, 2))]
        layer = Recurrent(*cells)
        for _ in range(3):
            x, lengths = torch.randn(7, 3, 4, requires_grad=True), lengths_of(rng, 7)
            h = torch.randn(len(cells), 3, 4, requires_grad=rng.random() < 0.7)
            # A gradient that one row needs would make the twin's rows, which are stacked, all need one.
            lengths = lengths if h.requires_grad else None
            with torch.set_grad_enabled(rng.random() < 0.8):
                if is_layer:
                    y, final = layer(x, h, lengths)
                else:
                    parts = [live_loop(c, x, lengths or [7] * 3, h[d], d, torch.stack) for d, c in enumerate(cells)]
                    y, final = torch.cat([y for y, _ in parts], 2), torch.stack([final for _, final in parts])
            found += [y, final]
            if y.requires_grad:
                found += torch.autograd.grad(y.sin().sum() + final.sum(), [x, *layer.parameters()])
            edit = rng.choice([*EDITS, lambda m: m.train(not m.training), rng.choice(HOOKS)])
            for cell in cells:
                edit(cell)
        return [*found, [[*state_of(cell), cell.steps] for cell in cells], next_draws()]

    assert_close(run(True), run(False), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("on_torch", [False, True])
@pytest.mark.parametrize("seed", seeds(len(EFFECTS)))
def test_a_step_function(seed, on_torch):
    convert, stack = (torch.tensor, torch.stack) if on_torch else (np.asarray, np.stack)

    def run(is_layer):
        (rng, effects), m, found = drawn(seed, EFFECTS), equip(types.SimpleNamespace(), seed), []
        seed_all(seed)

        def step(x, h, w):
            z = (x + h) @ w
            for effect in effects:
                z = effect(m, z)
            return (ops.tanh(z),) * 2

        for _ in range(3):
            x, h, w = (convert(np.random.randn(*shape).astype(np.float32)) for shape in ((7, 3, 4), (3, 4), (4, 4)))
            lengths, reverse = lengths_of(rng, 7), rng.random() < 0.5
            if is_layer:
                found += of.recurrent(step, x, lengths, h, w, seq_axis=0, reverse=reverse)
            else:
                found += live_loop(lambda x, h, w=w: step(x, h, w)[0], x, lengths or [7] * 3, h, reverse, stack)
            rng.choice(EDITS)(m)
        return [*found, state_of(m), next_draws()]

    assert_close(run(True), run(False), rtol=1e-4, atol=1e-4)
