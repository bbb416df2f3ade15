"""Random layers through `opforge.torch`, on full rows, beside PyTorch and ONNX Runtime.

Then general loops of random kinds and sizes through `opforge.torch.scan`, beside `lax.scan`.
"""

import dataclasses
import inspect
import statistics
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from benchmarks.drop_in import drop_in
from benchmarks.harness import FASTEST_PEER, Contender, Result, Row, Target
from benchmarks.jax_loops import FORMS
from benchmarks.loop_neighbours import NEIGHBOURS
from benchmarks.loop_workloads import WORKLOADS
from benchmarks.problems import ONNX_GATES, make_problem
from benchmarks.recurrent_peers import torch_peers
from benchmarks.runtimes import layer_model, on_onnxruntime
from benchmarks.suites.loops import LAX, loop_rows

COUNT, LOOP_COUNT = 160, 30
# Each size of a loop is its usual one times a log-uniform factor in this range.
FACTORS = 1 / 8, 2
# B, T, I and H are log-uniform in these ranges.
LOWEST, HIGHEST = (1, 1, 8, 8), (256, 500, 1024, 1024)
# A larger draw would take seconds a call, and is skipped.
MOST_FLOPS = 60e9


def layers(seed: int) -> Iterator[tuple[str, list[int], int, bool]]:
    rng = np.random.default_rng(seed)
    while True:
        cell = str(rng.choice(["gru", "lstm", "rnn"], p=[0.4, 0.45, 0.15]))
        sizes = np.exp(rng.uniform(np.log(LOWEST), np.log(np.add(HIGHEST, 1)))).astype(int).tolist()
        (rows, steps, features, hidden), directions, training = sizes, int(rng.integers(1, 3)), bool(rng.integers(2))
        flops = 2 * directions * rows * steps * len(ONNX_GATES[cell]) * hidden * (features + hidden)
        if flops * (3 if training else 1) <= MOST_FLOPS:
            yield cell, sizes, directions, training


def row(cell: str, sizes: Sequence[int], directions: int, training: bool) -> Row:
    problem = make_problem(cell, *sizes, directions=directions, full=True)
    peers = torch_peers(problem, training)
    if not training:
        model, feed, as_ours = layer_model(problem)
        peers["ONNX Runtime"] = Contender(on_onnxruntime(model, feed), as_ours)
    shape = " ".join(f"{letter}={size}" for letter, size in zip("BTIHD", (*sizes, directions), strict=True))
    name = f"{cell.upper()} {'training' if training else 'forward'} {shape}"
    return Row(name, drop_in(problem, training), peers, [Target(FASTEST_PEER, 1)], tolerance=1e-4, is_quick=True)


def loop_row(rng: np.random.Generator) -> Row:
    name = str(rng.choice([*FORMS, *NEIGHBOURS]))
    make = (WORKLOADS | NEIGHBOURS)[name]
    usual = {axis: own.default for axis, own in inspect.signature(make).parameters.items()}
    sizes = {axis: max(round(size * np.exp(rng.uniform(*np.log(FACTORS)))), 2) for axis, size in usual.items()}
    torch.manual_seed(0)
    made = make(**sizes) if name in NEIGHBOURS else (make(**sizes), FORMS[name])
    title = " ".join([name, *[f"{axis}={size}" for axis, size in sizes.items()]])
    jobs = [own for own in loop_rows(title, *made) if own.name.endswith("PyTorch")]
    chosen = jobs[rng.integers(len(jobs))]
    return dataclasses.replace(chosen, peers={LAX: chosen.peers[LAX]}, targets=[Target(LAX, 1)], is_quick=True)


def rows() -> Iterator[Row]:
    for _, layer in zip(range(COUNT), layers(0), strict=False):
        yield row(*layer)
    rng = np.random.default_rng(0)
    for _ in range(LOOP_COUNT):
        yield loop_row(rng)


def notes(results: Sequence[Result]) -> str:
    def summary(label: str, own: Sequence[Result]) -> str:
        if not (speedups := [result.speedup(FASTEST_PEER) for result in own]):
            return ""
        mean, behind = statistics.geometric_mean(speedups), sum(speedup < 1 for speedup in speedups)
        return (
            f"{len(own)} {label}: {mean:.2f}x in geometric mean, {min(speedups):.2f}x at the least, {behind} under 1x."
        )

    layers = [result for result in results if LAX not in result.peers]
    groups = {f"layers, {word}": [own for own in layers if word in own.name] for word in ("forward", "training")}
    groups = {"layers (target 2x)": layers, **groups, "loops": [own for own in results if LAX in own.peers]}
    return " ".join(filter(None, map(summary, groups, groups.values())))
