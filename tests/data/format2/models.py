"""The user's side of the stored files. The pickles name these classes, so they keep their names and their results."""

import torch
from torch import nn
from torch.nn import functional

import opforge as of
from opforge.torch import GRU, LSTM, RNN, Recurrent


class NormedCell(nn.Module):
    """Two states, a matrix that is sliced, and one that is masked."""

    def __init__(self, inputs, width):
        super().__init__()
        self.gates, self.norm = nn.Linear(inputs + width, 2 * width), nn.LayerNorm(width)
        self.mixing = nn.Parameter(torch.randn(width, width) / width)
        self.register_buffer("mask", torch.ones(width, width).triu())

    def forward(self, x, state):
        h, c = state
        keep, new = self.gates(torch.cat([x, h], 1)).chunk(2, 1)
        c = torch.sigmoid(keep) * c + torch.tanh(new + h @ (self.mixing * self.mask))
        return torch.tanh(self.norm(c)) / 2, c


class EveryOperatorCell(nn.Module):
    """Each operator that format 2 allows in a cell, but `take`. Jumps read `x` alone, so rounding cannot tip them."""

    def __init__(self):
        super().__init__()
        self.input, self.weight = nn.Linear(4, 4), nn.Parameter(torch.randn(4, 4) / 4)

    def forward(self, x, h):
        jumps = x.ceil() + x.floor() - x.round() + x.sign() + x % 0.75 + torch.div(x, 0.6, rounding_mode="floor")
        flags = ((x > 0.5) | (x < -0.5)) ^ ((x >= -1) & ~(x <= 1)) | (x.floor() == 1) & (x.ceil() != 0) | x.isnan()
        z = self.input(x) + h @ self.weight + 0.1 * jumps + flags.to(x.dtype)
        smooth = z.sin() * z.cos() + z.erf() - (-z.abs()).exp() + (z * z + 1).log().sqrt() / (2 + z.sigmoid() ** 1.5)
        bent = torch.maximum(z.relu(), h - 1) + torch.minimum(functional.softplus(z), x).detach()
        moved = functional.pad(z[:, 1:], (1, 0)) + z.flip(1) + z.roll(1, 1)
        turned = z.reshape(-1, 2, 2).transpose(1, 2).flatten(1) + z[:, None, :2].expand(-1, 2, -1).flatten(1)
        reduced = z.amax(1, keepdim=True) + z.mean(1, keepdim=True) - z.sum(1, keepdim=True)
        halves = torch.cat([smooth[:, 2:], bent[:, :2]], 1)
        return torch.tanh(0.1 * (torch.where(flags, smooth, bent) + halves + moved + turned + reduced))


class Taking(nn.Module):
    """Only a step that is written in opforge's operators can hold `take`."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4) / 2)

    def forward(self, x, hx, lengths, resets):
        def step(x, h, weights):
            return (of.ops.tanh(x @ weights[0] + of.ops.take(h, [2, 0, 3, 3], axis=1)),) * 2

        return of.recurrent(step, x, lengths, x.new_zeros(x.shape[0], 4), (self.weight,), resets=resets)


class Layers(nn.ModuleDict):
    """Runs each layer on the same input, and lists the outputs and final states."""

    def forward(self, x, lengths, resets):
        results = []
        for layer in self.values():
            hx = None
            if isinstance(layer, Recurrent) and not isinstance(layer.cell, nn.RNNCellBase):
                start = x.new_full((1 if layer.reverse_cell is None else 2, x.shape[0], 4), 0.25)
                hx = (start, -start) if isinstance(layer.cell, NormedCell) else start
            y, state = layer(x, hx, lengths, resets)
            results += [y, *state] if isinstance(state, tuple) else [y, state]
        return results


def cells():
    return Layers(
        {
            "normed": Recurrent(NormedCell(4, 4), NormedCell(4, 4), batch_first=True),
            "every": Recurrent(EveryOperatorCell(), batch_first=True),
            "taking": Taking(),
        }
    )


def to_quantize():
    return Layers(
        {
            "lstm": LSTM(4, 6, batch_first=True, bidirectional=True, proj_size=3),
            "gru": GRU(4, 4, num_layers=2, batch_first=True),
            "rnn": RNN(4, 4, nonlinearity="relu", bias=False, batch_first=True),
            "their_cell": Recurrent(nn.GRUCell(4, 4), batch_first=True),
            "own_cell": Recurrent(NormedCell(4, 4), batch_first=True),
        }
    )


def for_fx():
    """The two calls that leave a function of opforge's in a `torch.fx` graph."""
    hooked = GRU(4, 4, batch_first=True)
    hooked.register_forward_hook(lambda layer, inputs, result: (2 * result[0], result[1]))
    return Layers({"hooked": hooked, "cell": Recurrent(nn.GRUCell(4, 4), batch_first=True)})
