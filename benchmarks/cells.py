"""Cells of a user's own, as PyTorch modules."""

import torch
from torch.nn import functional

from examples.tagger import LayerNormLSTM


def calm_layer_norm_lstm(features: int, hidden: int) -> LayerNormLSTM:
    """At its initial gain the cell is chaotic over hundreds of steps, and no two float32 runs could be compared."""
    cell = LayerNormLSTM(features, hidden)
    torch.nn.init.constant_(cell.state_norm.weight, 0.3)
    return cell


class LightGRU(torch.nn.Module):
    def __init__(self, features: int, hidden: int) -> None:
        super().__init__()
        self.from_input = torch.nn.Linear(features, 2 * hidden)
        self.from_state = torch.nn.Linear(hidden, 2 * hidden, bias=False)

    def forward(self, x: torch.Tensor, state: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
        new, update = (self.from_input(x) + self.from_state(state[0])).chunk(2, 1)
        return (torch.lerp(new.relu(), state[0], update.sigmoid()),)


class SLSTM(torch.nn.Module):
    def __init__(self, features: int, hidden: int) -> None:
        super().__init__()
        self.from_input = torch.nn.Linear(features, 4 * hidden)
        self.from_state = torch.nn.Linear(hidden, 4 * hidden, bias=False)

    def forward(self, x: torch.Tensor, state: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        h, c, n, m = state
        enter, forget, new, output = (self.from_input(x) + self.from_state(h)).chunk(4, 1)
        forget = functional.logsigmoid(forget) + m
        m = torch.maximum(forget, enter)
        enter, forget = torch.exp(enter - m), torch.exp(forget - m)
        c, n = forget * c + enter * new.tanh(), forget * n + enter
        return output.sigmoid() * c / n, c, n, m
