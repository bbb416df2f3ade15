"""Cells of a user's own, as PyTorch modules and as JAX functions of the same parameters."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from torch.nn import functional

from examples.tagger import LayerNormLSTM

Parameters = Mapping[str, Any]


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


def _norm(x: Any, p: Parameters, name: str) -> Any:
    return jax.nn.standardize(x, epsilon=1e-5) * p[f"{name}.weight"] + p[f"{name}.bias"]


def _biased(x: Any, p: Parameters) -> Any:
    return x @ p["from_input.weight"].T + p["from_input.bias"]


def _layer_norm_lstm(projected: Any, state: Any, p: Parameters) -> Any:
    enter, forget, new, output = jnp.split(
        projected + _norm(state[0] @ p["from_state.weight"].T, p, "state_norm"), 4, 1
    )
    c = jax.nn.sigmoid(forget) * state[1] + jax.nn.sigmoid(enter) * jnp.tanh(new)
    return jax.nn.sigmoid(output) * jnp.tanh(_norm(c, p, "output_norm")), c


def _light_gru(projected: Any, state: Any, p: Parameters) -> Any:
    new, update = jnp.split(projected + state[0] @ p["from_state.weight"].T, 2, 1)
    return (jax.nn.relu(new) + jax.nn.sigmoid(update) * (state[0] - jax.nn.relu(new)),)


def _slstm(projected: Any, state: Any, p: Parameters) -> Any:
    h, c, n, m = state
    enter, forget, new, output = jnp.split(projected + h @ p["from_state.weight"].T, 4, 1)
    forget = jax.nn.log_sigmoid(forget) + m
    m = jnp.maximum(forget, enter)
    enter, forget = jnp.exp(enter - m), jnp.exp(forget - m)
    c, n = forget * c + enter * jnp.tanh(new), forget * n + enter
    return jax.nn.sigmoid(output) * c / n, c, n, m


class Twins(NamedTuple):
    """In JAX, `project` does what needs no state for all steps at once, and `step` the rest."""

    module: Callable[[int, int], torch.nn.Module]
    states: int
    project: Callable[[Any, Parameters], Any]
    step: Callable[[Any, Any, Parameters], Any]


CELLS = {
    "layer-norm LSTM": Twins(
        calm_layer_norm_lstm, 2, lambda x, p: _norm(x @ p["from_input.weight"].T, p, "input_norm"), _layer_norm_lstm
    ),
    "light GRU": Twins(LightGRU, 1, _biased, _light_gru),
    "sLSTM": Twins(SLSTM, 4, _biased, _slstm),
}
