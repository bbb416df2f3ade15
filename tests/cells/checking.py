"""Comparing a layer with a float64 loop over its modules."""

import copy

import torch
from torch import nn
from torch.testing import assert_close

from opforge.torch import Recurrent
from tests.cells.modules import by_loop

LENGTHS = [6, 0, 3, 5, 1]


def problem(make, features=3, hidden=5, directions=2, states=None):
    torch.manual_seed(0)
    layer = Recurrent(*[make(features, hidden) for _ in range(directions)], batch_first=True)
    x = torch.randn(5, 6, features)
    x[torch.arange(6) >= torch.tensor(LENGTHS)[:, None]] = torch.nan
    hx = tuple([torch.randn(directions, 5, hidden) for _ in range(states or layer.cell.states)])
    return layer, x, hx if len(hx) > 1 else hx[0], torch.rand(5, 6) < 0.3


def results_and_gradients(run, module, x, hx, *marks):
    dtype = next(module.parameters()).dtype
    x, *states = (t.to(dtype).detach().requires_grad_() for t in (x, *([hx] if torch.is_tensor(hx) else hx)))
    y, final = run(x, states[0] if torch.is_tensor(hx) else tuple(states), *marks)
    results = [y, *([final] if torch.is_tensor(hx) else final)]
    seeds = [torch.randn(r.shape, generator=torch.Generator().manual_seed(1)).to(dtype) for r in results]
    gradients = torch.autograd.grad(results, [x, *states, *module.parameters()], seeds, materialize_grads=True)
    return [t.detach().double() for t in (*results, *gradients)]


def assert_like_loop(layer, x, hx, lengths, resets, run=None):
    wide = copy.deepcopy(layer).double()
    cells = [cell for cell in (wide.cell, wide.reverse_cell) if cell is not None]
    expected = results_and_gradients(lambda *inputs: by_loop(cells, *inputs), wide, x, hx, lengths, resets)
    found = results_and_gradients(layer if run is None else run, layer, x, hx, lengths, resets)
    for have, want in zip(found, expected, strict=True):
        assert_close(have, want, rtol=0, atol=1e-4 * max(1, want.abs().max()))


class Applied(nn.Module):
    states = 1

    def __init__(self, features, hidden, function):
        super().__init__()
        self.linear, self.function = nn.Linear(features + hidden, hidden), function

    def forward(self, x, h):
        return self.function(self.linear(torch.cat([x, h], 1)) * 3, h).tanh()


def applying(function):
    return lambda features, hidden: Applied(features, hidden, function)


def writing(z, h):
    z[z < -1] = 0
    z[:, 0] = 0.25
    return z * ((z > 0) * (h > 0)) + h * z.new_tensor(0.3) + torch.tensor([1.0, 2, 3, 4, 5], device=z.device) / 9


class Returning(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, state):
        return self.function(*state)
