"""Products in bfloat16, beside float64 layers whose operands are rounded at the same places."""

import copy

import numpy as np
import pytest
import torch

import opforge.torch
from opforge.kernels.cpu.recurrent import instructions
from opforge.kernels.cpu.runtime import processor
from tests.kernels.guarded import always_packed, guarded_kernels, patched

pytestmark = pytest.mark.skipif(
    not processor.multiplies_bfloat16(processor.vector_unit()), reason="the processor has no bfloat16 products"
)


def rounded(x):
    return x.detach().bfloat16().to(x.dtype)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(rounded(x), rounded(w))
        return rounded(x) @ rounded(w).T

    @staticmethod
    def backward(ctx, g):
        x, w = ctx.saved_tensors
        return rounded(g) @ w, rounded(g).T @ x


def plain_rnn(x, lengths, w_ih, w_hh, b_ih, b_hh):
    h, ys = x.new_zeros(x.shape[1], len(w_hh)), []
    for t, now in enumerate(x):
        is_real = (t < lengths)[:, None]
        new = torch.tanh(Product.apply(now, w_ih) + b_ih + Product.apply(h, w_hh) + b_hh)
        h = torch.where(is_real, new, h)
        ys.append(new * is_real)
    return torch.stack(ys)


def distance(found, expected):
    return ((found.double() - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(
    ("rows", "steps", "features", "hidden", "threads"),
    [(1, 1, 1, 1, 1), (3, 5, 37, 51, 1), (9, 11, 32, 64, 2), (2, 3, 1101, 17, 3), (17, 6, 5, 130, 4)],
)
def test_autocast_rounds_each_products_operands_and_nothing_else(rows, steps, features, hidden, threads):
    torch.manual_seed(rows)
    layer, x = opforge.torch.RNN(features, hidden), torch.randn(steps, rows, features, requires_grad=True)
    lengths, seed, leaves = (
        steps - torch.arange(rows) % steps,
        torch.randn(steps, rows, hidden),
        [x, *layer.parameters()],
    )
    wide = [own.detach().double().requires_grad_() for own in leaves]
    y = plain_rnn(wide[0], lengths, *wide[1:])
    expected, before = [y, *torch.autograd.grad(y, wide, seed.double())], torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with guarded_kernels(True), patched(_reuse=always_packed, _LEAST_ROUNDED=0):
            with torch.autocast("cpu", torch.bfloat16):
                y = layer(x, lengths=lengths)[0]
            found = [y, *torch.autograd.grad(y, leaves, seed)]
    finally:
        torch.set_num_threads(before)
    # Float32 products would be ten times as far. What remains is a rounding that tips here and there.
    assert all(distance(a, b) < 3e-4 for a, b in zip(found, expected, strict=True) if b.any())


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(("rows", "steps"), [(1, 1), (5, 3), (7, 30)])
@pytest.mark.parametrize(
    ("name", "features", "options"),
    [
        ("LSTM", 70, {"bidirectional": True, "batch_first": True}),
        ("LSTM", 6, {"proj_size": 10, "num_layers": 2}),
        ("GRU", 1100, {"bias": False}),
        ("GRU", 7, {}),
    ],
)
def test_a_bfloat16_layer_is_as_exact_as_pytorchs(name, features, options, rows, steps, monkeypatch):
    torch.manual_seed(0)
    theirs = getattr(torch.nn, name)(features, 50, **options).bfloat16().requires_grad_(False)
    ours, exact = opforge.torch.convert(copy.deepcopy(theirs)), copy.deepcopy(theirs).double()
    x, seen, table = torch.randn(steps, rows, features).bfloat16(), set(), instructions._Writer.write
    monkeypatch.setattr(instructions._Writer, "write", lambda own: seen.add(own.options.in_pairs) or table(own))
    flat, states = torch.utils._pytree.tree_leaves, theirs(x)[1]
    with guarded_kernels(True):
        found = flat(ours(x, states))
    expected = flat(exact(x.double(), torch.utils._pytree.tree_map(torch.Tensor.double, states)))
    for have, peer, want in zip(found, flat(theirs(x, states)), expected, strict=True):
        assert have.dtype == torch.bfloat16 and distance(have, want) <= max(distance(peer, want), 2**-8)
    assert seen <= {features % 2 == 0}


def test_padding_is_zero_and_nan_stays_in_its_row():
    layer, x = opforge.torch.LSTM(6, 10, bidirectional=True).bfloat16(), torch.randn(40, 3, 6).bfloat16()
    x[2, 1, 5], x[7:, 2] = np.nan, np.nan
    with torch.no_grad():
        y = layer(x, lengths=[40, 40, 7])[0]
    assert y[:, 0].isfinite().all() and y[2, 1].isnan().all() and y[:7, 2].isfinite().all() and not y[7:, 2].any()


def test_a_cell_of_ones_own_trains_in_bfloat16():
    torch.manual_seed(0)
    cell = torch.nn.GRUCell(20, 48).bfloat16()
    x, results = torch.randn(30, 8, 20).bfloat16(), []
    for layer in (opforge.torch.Recurrent(cell), opforge.torch.Recurrent(copy.deepcopy(cell).double())):
        y = layer(x.to(layer.cell.weight_hh.dtype))[0]
        results.append([y, *torch.autograd.grad(y.float().sin().sum(), [*layer.parameters()])])
    assert all(distance(a, b) < 2**-7 for a, b in zip(*results, strict=True))
