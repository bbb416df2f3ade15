"""The cells of `cells.py` as JAX functions of the same parameters."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch

from benchmarks.cells import SLSTM, LightGRU, calm_layer_norm_lstm

Parameters = Mapping[str, Any]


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
