"""Cells as people write them, in plain PyTorch, and the loop that defines what a layer of them computes."""

import math

import torch
from torch import nn
from torch.nn import functional

from examples import tagger


class LayerNormLSTM(tagger.LayerNormLSTM):
    states = 2


class LightGRU(nn.Module):
    states = 1

    def __init__(self, features, hidden):
        super().__init__()
        self.w, self.u = nn.Linear(features, 2 * hidden, bias=False), nn.Linear(hidden, 2 * hidden, bias=False)
        self.norm = nn.BatchNorm1d(2 * hidden)
        self.norm.running_mean.normal_()
        self.eval()

    def forward(self, x, h):
        new, update = (self.norm(self.w(x)) + self.u(h)).chunk(2, -1)
        return torch.lerp(functional.relu(new), h, torch.sigmoid(update))


class SLSTM(nn.Module):
    states = 4

    def __init__(self, features, hidden):
        super().__init__()
        self.gates = nn.Linear(features + hidden, 4 * hidden)

    def forward(self, x, state):
        h, c, n, m = state
        enter, forget, new, output = self.gates(torch.cat([x, h], 1)).split(h.size(1), 1)
        forget = functional.logsigmoid(forget) + m
        m = torch.maximum(forget, enter)
        enter, forget = torch.exp(enter - m), torch.exp(forget - m)
        c, n = forget * c + enter * torch.tanh(new), forget * n.abs() + enter
        return torch.sigmoid(output) * c / n, c, n, m


class MinGRU(nn.Module):
    states = 1

    def __init__(self, features, hidden):
        super().__init__()
        self.update, self.new = nn.Linear(features, hidden), nn.Linear(features, hidden)

    def forward(self, x, h):
        update, new = torch.sigmoid(self.update(x)), self.new(x)
        return (1 - update) * h + update * torch.where(new >= 0, new + 0.5, new.sigmoid())


class IndRNN(nn.Module):
    states = 1

    def __init__(self, features, hidden):
        super().__init__()
        self.w, self.u = nn.Parameter(torch.randn(features, hidden) / 2), nn.Parameter(torch.randn(hidden))

    def forward(self, x, h):
        return torch.relu(x @ self.w + self.u.clamp(-1, 1) * h)


class Peephole(nn.Module):
    states = 2

    def __init__(self, features, hidden):
        super().__init__()
        self.gates, self.peepholes = nn.Linear(features + hidden, 4 * hidden), nn.Parameter(torch.randn(3, hidden))

    def forward(self, x, state):
        (h, c), size = state, self.peepholes.shape[1]
        gates = self.gates(torch.cat((x, h), dim=-1))
        enter = torch.sigmoid(gates[:, :size] + self.peepholes[0] * c)
        forget = torch.sigmoid(gates[:, size : 2 * size] + self.peepholes[1] * c)
        c = forget * c + enter * torch.tanh(gates[:, 2 * size : 3 * size])
        return torch.sigmoid(gates[:, -size:] + self.peepholes[2] * c) * c.tanh(), c


class TwoProducts(nn.Module):
    states = 1

    def __init__(self, features, hidden):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(features + hidden, hidden + 3), nn.GELU(), nn.Linear(hidden + 3, hidden))
        self.norm, self.rate = nn.RMSNorm(hidden), nn.Parameter(torch.tensor(0.3))

    def forward(self, x, h):
        return h * torch.exp(-functional.softplus(self.rate)) + self.norm(self.inner(torch.cat([x, h], 1))) / math.sqrt(
            2
        )


class Stacked(nn.Module):
    """PyTorch's own cells write in place, through views."""

    states = 3

    def __init__(self, features, hidden):
        super().__init__()
        self.lower, self.upper = nn.LSTMCell(features, hidden), nn.GRUCell(hidden, hidden)

    def forward(self, x, state):
        h, c = self.lower(x, state[1:])
        return self.upper(h, state[0]), h, c


class Heads(nn.Module):
    """More axes than two, a weight that is computed, and an assignment to a slice."""

    states = 1

    def __init__(self, features, hidden):
        super().__init__()
        self.gates = nn.utils.parametrizations.weight_norm(nn.Linear(features + hidden, 3 * hidden))

    def forward(self, x, h):
        gates = self.gates(torch.cat([x, functional.normalize(h)], 1)).view(x.size(0), 3, -1)
        mixed = (gates.softmax(-1) * gates.flip(1)).sum(1) + gates.unbind(1)[1].tanh()
        result = torch.zeros_like(h)
        result[:, 1:] = h[:, :-1] * 0.5
        result += mixed
        return result


CELLS = [LayerNormLSTM, LightGRU, SLSTM, MinGRU, IndRNN, Peephole, TwoProducts, Stacked, Heads]


def by_loop(cells, x, hx, lengths=None, resets=None):
    """Batch-major, one row at a time, so that padding is never read."""
    single, outputs, finals = isinstance(hx, torch.Tensor), [], []
    initial = [hx] if single else hx
    for d, cell in enumerate(cells):
        rows, ends = [], []
        for row, length in enumerate([x.shape[1]] * len(x) if lengths is None else lengths):
            state = [part[d, row : row + 1] for part in initial]
            y = [torch.zeros_like(state[0])] * x.shape[1]
            for t in reversed(range(length)) if d else range(length):
                if resets is not None and t + d < length and resets[row, t + d]:
                    state = [torch.zeros_like(part) for part in state]
                state = [cell(x[row, t][None], state[0])] if single else list(cell(x[row, t][None], tuple(state)))
                y[t] = state[0]
            rows.append(torch.stack(y, 1))
            ends.append(state)
        outputs.append(torch.cat(rows))
        finals.append([torch.cat(parts) for parts in zip(*ends, strict=True)])
    states = tuple([torch.stack(parts) for parts in zip(*finals, strict=True)])
    return torch.cat(outputs, 2), states[0] if single else states


def plain_loop(cell, x, state):
    """Time-major, as it is written without opforge."""
    outputs = []
    for x_t in x:
        state = cell(x_t, state)
        outputs.append(state if torch.is_tensor(state) else state[0])
    return torch.stack(outputs)
