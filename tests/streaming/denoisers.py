"""Small models in the manner of NSNet2, DeepFilterNet, GTCRN and a temporal convolutional network."""

import torch
from torch import nn
from torch.nn import functional


class Gains(nn.Module):
    """[B, T, F] to gains, and the last state."""

    def __init__(self):
        super().__init__()
        self.first, self.layers, self.last = nn.Linear(9, 8), nn.GRU(8, 8, 2, batch_first=True), nn.Linear(8, 9)

    def forward(self, x):
        y, h = self.layers(self.first(x).relu())
        return self.last(y).sigmoid(), h


class Filters(nn.Module):
    """Two features of [B, C, T, F] to a mask, and the taps of a filter for each frame."""

    def __init__(self):
        super().__init__()

        def causal(channels, frames, stride):
            conv = nn.Conv2d(channels, 4, (frames, 3), (1, stride), (0, 1), groups=min(channels, 2))
            norm = nn.BatchNorm2d(4)
            norm.running_mean.normal_()
            return nn.Sequential(nn.ConstantPad2d((0, 0, frames - 1, 0), 0.0), conv, norm, nn.ReLU())

        self.bands, self.bins, self.down, self.taps = causal(1, 3, 1), causal(2, 3, 2), causal(4, 1, 2), causal(4, 5, 1)
        self.grouped, self.layer = nn.Parameter(torch.randn(2, 8, 8) / 3), nn.GRU(16, 16, batch_first=True)
        self.up = nn.ConvTranspose2d(4, 1, (2, 3), (1, 2), (1, 1), (0, 1))

    def forward(self, bands, bins):
        skip, fine = self.down(self.bands(bands)), self.bins(bins)
        batch, _, steps, _ = skip.shape
        joined = (skip + fine).permute(0, 2, 3, 1).flatten(2).view(batch, steps, 2, 8)
        y, _ = self.layer(torch.einsum("btgi,gih->btgh", joined, self.grouped).flatten(2, 3))
        y = y.view(batch, steps, 4, -1).permute(0, 3, 1, 2) + skip
        return self.up(functional.pad(y, (0, 0, 1, 0))).sigmoid(), self.taps(fine).permute(0, 2, 3, 1).tanh()


class DualPath(nn.Module):
    """[B, T, F, C], with a layer along the frequencies of each frame and one along time for each frequency."""

    def __init__(self):
        super().__init__()
        self.across = nn.GRU(4, 2, batch_first=True, bidirectional=True)
        self.along, self.norm = nn.LSTM(4, 4, batch_first=True), nn.LayerNorm((5, 4))

    def forward(self, x):
        batch, steps, bins, channels = x.shape
        x = x + self.norm(self.across(x.reshape(batch * steps, bins, channels))[0].reshape(batch, -1, bins, channels))
        y = self.along(x.transpose(1, 2).reshape(batch * bins, steps, channels))[0]
        return x + y.reshape(batch, bins, -1, channels).transpose(1, 2)


class Temporal(nn.Module):
    """[B, C, T], with convolutions that pad both ends and drop the last results, and a window that is unfolded.

    TorchScript's exporter cannot unfold it.
    """

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList([nn.Conv1d(4, 4, 3, padding=2 * d, dilation=d) for d in (1, 2, 4)])
        self.act, self.taps = nn.PReLU(4), nn.Parameter(torch.randn(3))

    def forward(self, x):
        for position, conv in enumerate(self.convs):
            y = conv(x)
            x = x + self.act(y[..., : x.shape[-1]] if position else y[..., : -conv.padding[0]])
        x = functional.pad(x, (2, 0))
        taps = torch.stack([x[..., :-2], x[..., 1:-1], x[..., 2:]], -1) if torch.jit.is_tracing() else x.unfold(2, 3, 1)
        return (taps * self.taps).sum(-1)


class Normalised(nn.Module):
    """[B, T, F], with a cumulative layer norm, RWKV's shift by one step, and assignments to some frequencies."""

    def forward(self, x):
        counts = torch.arange(6, 6 * (x.shape[1] + 1), 6, dtype=x.dtype)[:, None]
        y = x - x.sum(2, keepdim=True).cumsum(1) / counts
        y[..., 1:3] = functional.pad(x, (0, 0, 1, -1))[..., 4:]
        y[..., 5] = x[..., 0]
        return (y,)


# For each, its inputs' shapes, in which 2 is the batch and 12 the steps, and its outputs' time axes.
MODELS = {
    Gains: ([(2, 12, 9)], [1, None]),
    Filters: ([(2, 1, 12, 8), (2, 2, 12, 8)], [2, 1]),
    DualPath: ([(2, 12, 5, 4)], [1]),
    Normalised: ([(2, 12, 6)], [1]),
    Temporal: ([(2, 4, 12)], [2]),
}
