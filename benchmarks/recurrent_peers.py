"""GRU and LSTM layers with lengths, each written the fastest correct way its framework allows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from onnx.helper import make_node
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from benchmarks.harness import Contender
from benchmarks.runtimes import on_onnxruntime, on_openvino, onnx_model
from benchmarks.workloads import random_lengths, source_steps

PARAMETERS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class Problem(NamedTuple):
    """`x` is [B, T, I]; a peer that prefers time-major gets it transposed beforehand. `dy` is the cotangent."""

    cell: str
    x: Any
    lengths: Any
    weights: list[Any]
    dy: Any

    @property
    def directions(self) -> int:
        return len(self.weights[0])

    @property
    def hidden(self) -> int:
        return self.weights[1].shape[2]

    @property
    def is_full(self) -> bool:
        return bool((self.lengths == self.x.shape[1]).all())

    @property
    def flops(self) -> int:
        return 2 * int(self.lengths.sum()) * (self.weights[0].size + self.weights[1].size)


def make_problem(
    cell: str, rows: int, steps: int, features: int, hidden: int, directions: int = 2, full: bool = False
) -> Problem:
    rng, width = np.random.default_rng(0), (3 if cell == "gru" else 4) * hidden
    shapes = [(directions, width, features), (directions, width, hidden), (directions, width), (directions, width)]
    weights = [rng.uniform(-1, 1, shape).astype(np.float32) / np.float32(hidden**0.5) for shape in shapes]
    x, dy = (rng.standard_normal((rows, steps, size), np.float32) for size in (features, directions * hidden))
    return Problem(cell, x, np.full(rows, steps) if full else random_lengths(rows, steps), weights, dy)


def time_major(x: Any) -> Any:
    return np.ascontiguousarray(np.swapaxes(x, 0, 1))


def runtime_peers(problem: Problem, state: Any = None) -> dict[str, Contender]:
    order = [1, 0, 2] if problem.cell == "gru" else [0, 3, 1, 2]
    w, r, *biases = (np.concatenate([np.split(w, len(order), 1)[gate] for gate in order], 1) for w in problem.weights)
    feed = {"x": time_major(problem.x)}
    feed |= {} if problem.is_full else {"lengths": problem.lengths.astype(np.int32)}
    feed |= {} if state is None else dict.fromkeys(["h0", "c0"][: len(order) - 2], state)
    outputs = ["y", "h", "c"][: len(order) - 1]
    node = make_node(
        problem.cell.upper(),
        ["x", "w", "r", "b", *(name if name in feed else "" for name in ["lengths", "h0", "c0"][: len(order) - 1])],
        outputs,
        hidden_size=problem.hidden,
        direction="bidirectional" if problem.directions == 2 else "forward",
        **({"linear_before_reset": 1} if problem.cell == "gru" else {}),
    )
    model = onnx_model([node], feed, outputs, {"w": w, "r": r, "b": np.concatenate(biases, 1)})

    def as_ours(results: Any) -> Any:
        return results[0].transpose(2, 0, 1, 3).reshape(problem.dy.shape)

    return {
        "ONNX Runtime": Contender(on_onnxruntime(model, feed), as_ours),
        "OpenVINO": Contender(on_openvino(model, feed), as_ours),
    }


def _torch_layer(problem: Problem, directions: range) -> Any:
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
    whole = _torch_layer(problem, range(problem.directions))
    halves = [_torch_layer(problem, range(d, d + 1)) for d in range(problem.directions)]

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
