"""Cells for the GPU's kernels, as calls of a layer's operator on float32 arrays."""

import numpy as np
import torch

import opforge as of
from opforge import ops
from opforge.compiler.triton.staged.tiles import Card
from opforge.ops.recurrent.signature import named
from opforge.ops.sampling import values

# An A100, an RTX 3090, an H100 and an RTX 5090.
CARDS = {80: Card(163 << 10, 108), 86: Card(99 << 10, 82), 90: Card(227 << 10, 132), 120: Card(99 << 10, 170)}


def layer_norm_lstm(x, state, w):
    h, c = state
    gates = ops.layer_norm(x @ w[0].T, w[2]) + ops.layer_norm(h @ w[1].T, w[3])
    enter, forget, new, output = ops.split(gates, 4, 1)
    c = ops.sigmoid(forget) * c + ops.sigmoid(enter) * ops.tanh(new)
    h = ops.sigmoid(output) * ops.tanh(ops.layer_norm(c))
    return h, (h, c)


def slstm(x, state, w):
    h, c, n, m = state
    enter, forget, new, output = ops.split(x @ w[0].T + w[2] + h @ w[1].T, 4, 1)
    forget = m - ops.softplus(-forget)
    m = ops.maximum(forget, enter)
    enter, forget = ops.exp(enter - m), ops.exp(forget - m)
    c, n = forget * c + enter * ops.tanh(new), forget * ops.abs(n) + enter
    h = ops.sigmoid(output) * c / n
    return h, (h, c, n, m)


def odd_one(x, state, w):
    """Shifted slices, a softmax, two dependent products, a path from `x` to `y`, and the rarer functions."""
    (h,), size = state, state[0].shape[1]
    inner = ops.softmax(x @ w[0].T + ops.concat([h[:, 1:], h[:, :1]], 1) @ w[1].T * w[2]) * size
    h = ops.gelu(inner[:, size // 2 : size // 2 + size] @ w[1][:size]) + ops.sin(h) * (h * h + 1) ** -0.3
    y = ops.where(h > 0, h % 0.7, ops.round(h * 4) / 4 + ops.sign(h) * ops.minimum(h, -0.2))
    return ops.concat([y, x * ops.stop_gradient(x)], 1), (h,)


OWN = {"layer-norm LSTM": (layer_norm_lstm, 2), "sLSTM": (slstm, 4), "odd one": (odd_one, 1)}
BUILT_IN = {
    "rnn": (of.rnn, 1, {"activation": "relu"}),
    "gru": (of.gru, 3, {}),
    "gru that resets first": (of.gru, 3, {"reset_after": False}),
    "lstm": (of.lstm, 4, {}),
    "projected lstm": (of.lstm, 4, {}),
}


def problem(name, lengths, steps, features, hidden, *, seq_axis=1, reverse=False):
    """A function of the marks and the arrays that have gradients, and those. Built-in layers are bidirectional."""
    rows, options = len(lengths), {"seq_axis": seq_axis}
    x, resets = values(rows, steps, features), values(rows, steps, seed=5) > 1
    x[np.arange(steps) >= np.array(lengths)[:, None]] = np.nan
    if name in OWN:
        (step, count), width = OWN[name], 4 * hidden
        shapes = [*[(rows, hidden)] * count, (width, features), (width, hidden), (width,), (width,)]

        def function(lengths, resets, x, *rest):
            y, state = of.recurrent(
                step, x, lengths, rest[:count], rest[count:], resets=resets, reverse=reverse, **options
            )
            return y, *state
    else:
        layer, gates, more = BUILT_IN[name]
        shown, width = hidden // 2 if "projected" in name else hidden, gates * hidden
        named_shapes = {
            "w_ih": (width, features),
            "w_hh": (width, shown),
            "b_ih": (width,),
            "b_hh": (width,),
            "h0": (rows, shown),
        }
        named_shapes |= {"c0": (rows, hidden)} if gates == 4 else {}
        named_shapes |= {"w_hr": (shown, hidden)} if shown < hidden else {}
        shapes = [(2, *shape) for shape in named_shapes.values()]

        def function(lengths, resets, x, *rest):
            return layer(x, lengths, **named(rest, named_shapes), resets=resets, **options, **more)

    rest = [values(*shape, seed=seed) / np.float32(max(shape[-1], 4) ** 0.5) for seed, shape in enumerate(shapes)]
    x, resets = (np.ascontiguousarray(array.swapaxes(0, 1 - seq_axis)) for array in (x, resets))
    return function, (np.array(lengths), resets), [x, *rest]


def results_and_gradients(function, marks, arrays, device=None, dtype=torch.float32):
    """On NumPy arrays without a device."""
    if device is None:
        results, pullback = of.vjp(lambda *inputs: function(*marks, *inputs), *arrays)
        return [*results, *pullback(tuple([values(*y.shape, seed=7) for y in results]))]
    tensors = [torch.tensor(x, device=device, dtype=dtype, requires_grad=True) for x in arrays]
    results = function(*[None if mark is None else torch.tensor(mark, device=device) for mark in marks], *tensors)
    seeds = [torch.tensor(values(*y.shape, seed=7)).to(y) for y in results]
    found = *results, *torch.autograd.grad(results, tensors, seeds, materialize_grads=True)
    return [x.detach().float().cpu().numpy() for x in found]


def assert_near(found, expected, tolerance=2e-4):
    for have, want in zip(found, expected, strict=True):
        assert np.isfinite(want).all()
        np.testing.assert_allclose(have, want, rtol=0, atol=tolerance * max(1, np.abs(want).max()))
