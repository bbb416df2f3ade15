"""GRU and LSTM layers with lengths, each written the fastest correct way its framework allows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from benchmarks.harness import Contender
from benchmarks.problems import Problem, time_major
from benchmarks.runtimes import layer_model, on_onnxruntime, on_openvino
from benchmarks.workloads import source_steps

PARAMETERS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def runtime_peers(problem: Problem, state: Any = None) -> dict[str, Contender]:
    model, feed, as_ours = layer_model(problem, state)
    return {
        "ONNX Runtime": Contender(on_onnxruntime(model, feed), as_ours),
        "OpenVINO": Contender(on_openvino(model, feed), as_ours),
    }


def torch_layer(problem: Problem, directions: range) -> Any:
    layer = getattr(torch.nn, problem.cell.upper())(
        problem.x.shape[2], problem.hidden, bidirectional=len(directions) == 2
    )
    layer.load_state_dict(
        {
            f"{name}_l0{'_reverse' * position}": torch.from_numpy(weight[d])
            for position, d in enumerate(directions)
            for name, weight in zip(PARAMETERS, problem.weights, strict=True)
        }
    )
    return layer


def torch_peers(problem: Problem, training: bool) -> dict[str, Contender]:
    x, dy = torch.from_numpy(time_major(problem.x)).requires_grad_(training), torch.from_numpy(time_major(problem.dy))
    lengths, (steps, rows, _) = torch.from_numpy(problem.lengths), x.shape
    whole = torch_layer(problem, range(problem.directions))
    halves = [torch_layer(problem, range(d, d + 1)) for d in range(problem.directions)]

    def packed() -> Any:
        return pad_packed_sequence(
            whole(pack_padded_sequence(x, lengths, enforce_sorted=False))[0], total_length=steps
        )[0]

    def one_way() -> Any:
        # Steps past the longest row are skipped altogether.
        step = torch.arange(int(lengths.max()))[:, None]
        real, used = step < lengths, x[: len(step)]
        outputs = [halves[0](used)[0]]
        if problem.directions == 2:
            source = (source_steps(torch, lengths, len(step), 0) * rows + torch.arange(rows)).flatten()
            backwards = halves[1](used.flatten(0, 1).index_select(0, source).view(used.shape))[0]
            outputs.append(backwards.flatten(0, 1).index_select(0, source).view(backwards.shape))
        y = torch.cat(outputs, -1) * real[..., None]
        return y if len(step) == steps else torch.nn.functional.pad(y, (0, 0, 0, 0, 0, steps - len(step)))

    def contender(forward: Callable[[], Any], layers: list[Any]) -> Contender:
        if not training:
            return Contender(torch.inference_mode()(forward), lambda y: y.transpose(0, 1))
        wrt = [x, *(parameter for layer in layers for parameter in layer.parameters())]
        return Contender(
            lambda: torch.autograd.grad(forward(), wrt, dy),
            lambda found: [found[0].transpose(0, 1), *(torch.stack(found[1 + i :: 4]) for i in range(4))],
        )

    if problem.is_full:
        return {"PyTorch": contender(lambda: whole(x)[0], [whole])}
    return {"PyTorch packed": contender(packed, [whole]), "PyTorch one-way": contender(one_way, halves)}


def scan_layer(cell: str, x: Any, lengths: Any, w_ih: Any, w_hh: Any, b_ih: Any, b_hh: Any) -> Any:
    """Time-major, as a masked `lax.scan` with the input projection hoisted out."""
    real, outputs = (jnp.arange(len(x))[:, None] < lengths)[..., None], []
    for d in range(len(w_ih)):

        def step(states: Any, inputs: Any, w: Any = w_hh[d].T, b: Any = b_hh[d]) -> Any:
            (h, c), (projected, is_real) = states, inputs
            if cell == "gru":
                (x_r, x_z, x_n), (h_r, h_z, h_n) = jnp.split(projected, 3, 1), jnp.split(h @ w + b, 3, 1)
                update = jax.nn.sigmoid(x_z + h_z)
                h = (1 - update) * jnp.tanh(x_n + jax.nn.sigmoid(x_r + h_r) * h_n) + update * h
            else:
                i, f, g, o = jnp.split(projected + h @ w + b, 4, 1)
                c = jnp.where(is_real, jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g), 0)
                h = jax.nn.sigmoid(o) * jnp.tanh(c)
            h = jnp.where(is_real, h, 0)
            return (h, c), h

        zeros = jnp.zeros((x.shape[1], w_hh.shape[2]), x.dtype)
        outputs.append(jax.lax.scan(step, (zeros, zeros), (x @ w_ih[d].T + b_ih[d], real), reverse=d == 1)[1])
    return jnp.concatenate(outputs, -1)


def jax_peer(problem: Problem, training: bool) -> dict[str, Contender]:
    arrays = [
        jnp.asarray(x) for x in (time_major(problem.dy), problem.lengths, time_major(problem.x), *problem.weights)
    ]

    @jax.jit
    def run(dy: Any, lengths: Any, *inputs: Any) -> Any:
        def forward(x: Any, *weights: Any) -> Any:
            return scan_layer(problem.cell, x, lengths, *weights)

        return jax.vjp(forward, *inputs)[1](dy) if training else (forward(*inputs),)

    return {
        "JAX": Contender(lambda: jax.block_until_ready(run(*arrays)), lambda found: [time_major(found[0]), *found[1:]])
    }
