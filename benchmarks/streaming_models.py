"""Streaming models of the usual kinds, with random weights. Each takes a chunk and its states, and gives the same."""

import torch
from torch import nn


class Amplifier(nn.Module):
    """A guitar amplifier's model: one small recurrent layer on the samples themselves."""

    def __init__(self, layer, hidden):
        super().__init__()
        self.layer, self.last = layer(1, hidden), nn.Linear(hidden, 1)

    def forward(self, x, *states):
        y, states = self.layer(x, states if len(states) > 1 else states[0])
        return self.last(y) + x, *(states if isinstance(states, tuple) else [states])


class Masker(nn.Module):
    """The second half of DTLN: a mask on learned features of 512 samples."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Conv1d(512, 256, 1, bias=False), nn.Conv1d(256, 512, 1, bias=False)
        self.norm, self.layers, self.mask = nn.LayerNorm(256), nn.LSTM(256, 128, 2), nn.Linear(128, 256)

    def forward(self, x, h, c):
        features = self.encoder(x).transpose(1, 2)
        y, (h, c) = self.layers(self.norm(features), (h, c))
        return self.decoder((features * self.mask(y).sigmoid()).transpose(1, 2)), h, c


class WaveNet(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.first, self.last = nn.Conv1d(1, 16, 1), nn.Conv1d(16, 1, 1)
        self.gates = nn.ModuleList([nn.Conv1d(16, 32, 3, dilation=2**level) for level in range(depth)])
        self.mixers = nn.ModuleList([nn.Conv1d(16, 16, 1) for _ in range(depth)])

    def forward(self, x, *histories):
        x, kept = self.first(x), []
        for gate, mixer, history in zip(self.gates, self.mixers, histories, strict=True):
            joined = torch.cat([history, x], 2)
            kept.append(joined[..., -history.shape[2] :])
            signal, opening = gate(joined).chunk(2, 1)
            x = x + mixer(signal.tanh() * opening.sigmoid())
        return self.last(x), *kept


class Conformer(nn.Module):
    """One block on 8 frames, which attends to the last 64."""

    def __init__(self):
        super().__init__()
        self.heads, self.conv = nn.Linear(144, 432), nn.Conv1d(144, 144, 15, groups=144)
        self.forth = nn.Sequential(nn.LayerNorm(144), nn.Linear(144, 576), nn.SiLU(), nn.Linear(576, 144))

    def forward(self, x, keys, values, history):
        q, k, v = self.heads(x).view(1, 8, 3, 4, 36).permute(2, 0, 3, 1, 4)
        keys, values = torch.cat([keys, k], 2), torch.cat([values, v], 2)
        x = x + ((q @ keys.transpose(2, 3) / 6).softmax(-1) @ values).transpose(1, 2).reshape(1, 8, 144)
        history = torch.cat([history, x.transpose(1, 2)], 2)
        x = x + self.conv(history).transpose(1, 2)
        return x + self.forth(x), keys[:, :, 8:], values[:, :, 8:], history[..., 8:]


# With the shapes of a chunk and of the states.
MODELS = {
    "LSTM of 32 units, 64 samples": (lambda: Amplifier(nn.LSTM, 32), [(64, 1, 1), (1, 1, 32), (1, 1, 32)]),
    "GRU of 12 units, 256 samples": (lambda: Amplifier(nn.GRU, 12), [(256, 1, 1), (1, 1, 12)]),
    "LSTM of 96 units, 256 stereo samples": (lambda: Amplifier(nn.LSTM, 96), [(256, 2, 1), (1, 2, 96), (1, 2, 96)]),
    "DTLN's second half": (Masker, [(1, 512, 1), (2, 1, 128), (2, 1, 128)]),
    "WaveNet, 64 samples": (lambda: WaveNet(8), [(1, 1, 64), *[(1, 16, 2 << level) for level in range(8)]]),
    "Conformer block, 8 frames": (Conformer, [(1, 8, 144), (1, 4, 64, 36), (1, 4, 64, 36), (1, 144, 14)]),
}
