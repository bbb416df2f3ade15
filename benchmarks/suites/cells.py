"""Training cells of a user's own through `opforge.torch.Recurrent`, an LSTM with resets, and one with a projection."""

import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch

import opforge.torch
from benchmarks.harness import Contender, Result, Row, Target
from benchmarks.jax_cells import CELLS, Twins
from benchmarks.peak import best_flops, peak_flops
from benchmarks.suites.startup import python
from benchmarks.workloads import LAYERS, random_lengths
from examples.tagger import plain_loop

__all__ = ["notes", "peak_flops", "rows"]

FIRST_CALL = """
import time, torch, opforge.torch
from examples.tagger import LayerNormLSTM
layer, state = opforge.torch.Recurrent(LayerNormLSTM({size}, {size})), torch.zeros(1, 4, {size})
start = time.perf_counter()
layer(torch.ones(9, 4, {size}), (state, state))[0].sum().backward()
print(time.perf_counter() - start)
"""


def training(forward: Callable[[], torch.Tensor], x: torch.Tensor, module: torch.nn.Module) -> Contender:
    dy = torch.randn(forward().shape, generator=torch.Generator().manual_seed(0)) / 8
    return Contender(lambda: torch.autograd.grad(forward(), [x, *module.parameters()], dy))


def jax_scan(twins: Twins, layer: Any, x: torch.Tensor, lengths: torch.Tensor, hidden: int) -> Contender:
    """Time-major, masked, and with the input's share taken out of the loop."""
    rows, steps, _ = x.shape
    real = jnp.asarray((torch.arange(steps)[:, None] < lengths)[..., None])
    cells = [
        {name: jnp.asarray(p.detach()) for name, p in c.named_parameters()} for c in (layer.cell, layer.reverse_cell)
    ]
    dy = torch.randn(rows, steps, 2 * hidden, generator=torch.Generator().manual_seed(0)) / 8

    def direction(x: Any, p: Any, reverse: bool) -> Any:
        def step(state: Any, inputs: Any) -> Any:
            new = twins.step(inputs[0], state, p)
            return tuple([jnp.where(inputs[1], a, b) for a, b in zip(new, state, strict=True)]), new[0] * inputs[1]

        return jax.lax.scan(
            step, (jnp.zeros((rows, hidden)),) * twins.states, (twins.project(x, p), real), reverse=reverse
        )[1]

    def forward(x: Any, cells: Any) -> Any:
        return jnp.concatenate([direction(x, p, d == 1) for d, p in enumerate(cells)], 2)

    run = jax.jit(lambda x, cells, dy: jax.vjp(forward, x, cells)[1](dy))
    inputs = jnp.asarray(x.detach().transpose(0, 1).contiguous()), cells, jnp.asarray(dy.transpose(0, 1).contiguous())
    return Contender(
        lambda: jax.block_until_ready(run(*inputs)),
        lambda found: [found[0].swapaxes(0, 1), *[own[name] for own in found[1] for name in cells[0]]],
    )


def cell_row(name: str, size: str) -> Row:
    torch.manual_seed(0)
    twins, (rows, steps, features, hidden) = CELLS[name], LAYERS[size]
    layer = opforge.torch.Recurrent(twins.module(features, hidden), twins.module(features, hidden), batch_first=True)
    x, lengths = torch.randn(rows, steps, features, requires_grad=True), torch.from_numpy(random_lengths(rows, steps))
    hx = (torch.zeros(2, rows, hidden),) * twins.states
    peers = {
        "PyTorch loop": training(lambda: plain_loop(layer, x, hx, lengths), x, layer),
        "lax.scan": jax_scan(twins, layer, x, lengths, hidden),
    }
    return Row(
        f"{name} training, {size}",
        training(lambda: layer(x, hx, lengths)[0], x, layer),
        peers,
        [Target("PyTorch loop", 6), Target("lax.scan", 2.5)],
        tolerance=1e-3,
        flops=6 * int(lengths.sum()) * sum(p.numel() for p in layer.parameters() if p.dim() == 2),
    )


def resets_row(rows: int, hidden: int) -> Row:
    torch.manual_seed(0)
    layer, theirs = opforge.torch.LSTM(hidden, hidden), torch.nn.LSTM(hidden, hidden)
    theirs.load_state_dict(layer.state_dict())
    x, resets = torch.randn(128, rows, hidden, requires_grad=True), torch.rand(128, rows) < 0.05

    def usual_loop() -> torch.Tensor:
        """As reinforcement learning does it: one step at a time, with the state masked before each."""
        state, outputs = (torch.zeros(1, rows, hidden),) * 2, []
        for x_t, done in zip(x, resets, strict=True):
            y, state = theirs(x_t[None], tuple([part * ~done[:, None] for part in state]))
            outputs.append(y)
        return torch.cat(outputs)

    return Row(
        f"LSTM with resets training, B={rows} H={hidden}",
        training(lambda: layer(x, resets=resets)[0], x, layer),
        {"PyTorch loop": training(usual_loop, x, theirs)},
        [Target("PyTorch loop", 8), Target("without resets", 1 / 1.15)],
        {"without resets": training(lambda: layer(x)[0], x, layer)},
        tolerance=1e-4,
    )


def projection_row(is_training: bool) -> Row:
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", "LSTM with projections is not supported with oneDNN")
    layer, theirs = opforge.torch.LSTM(128, 1024, proj_size=128), torch.nn.LSTM(128, 1024, proj_size=128)
    theirs.load_state_dict(layer.state_dict())
    x = torch.randn(100, 16, 128, requires_grad=True)

    def contender(module: torch.nn.Module) -> Contender:
        return (
            training(lambda: module(x)[0], x, module)
            if is_training
            else Contender(torch.no_grad()(lambda: module(x)[0]))
        )

    name = f"projected LSTM {'training' if is_training else 'forward'}"
    return Row(name, contender(layer), {"PyTorch": contender(theirs)}, [Target("PyTorch", 1.3)], tolerance=1e-4)


def rows() -> Iterator[Row]:
    for name in CELLS:
        for size in ("tagger", "speech"):
            yield cell_row(name, size)
    for sizes in ((8, 128), (16, 128), (12, 120)):
        yield resets_row(*sizes)
    yield from map(projection_row, (False, True))


def notes(results: Sequence[Result]) -> str:
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (float(python(FIRST_CALL.format(size=size), OPFORGE_CACHE_DIR=cache)) for size in (16, 40))
    peak = f"FMA peak: {best_flops() / 1e9:.0f} GFLOP/s, of which the cells should reach 60%. " if best_flops() else ""
    return (
        f"{peak}First training call of the layer-norm LSTM (targets 15 s and 1 s): {cold:.1f} s with an empty cache, "
        f"and {warm:.2f} s in a new process at other sizes."
    )
