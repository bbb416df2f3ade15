"""Random layers through `opforge.torch`, on full rows, beside PyTorch and ONNX Runtime."""

import statistics
from collections.abc import Iterator, Sequence

import numpy as np

from benchmarks.drop_in import drop_in
from benchmarks.harness import FASTEST_PEER, Contender, Result, Row, Target
from benchmarks.problems import ONNX_GATES, make_problem
from benchmarks.recurrent_peers import torch_peers
from benchmarks.runtimes import layer_model, on_onnxruntime

COUNT = 160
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


def rows() -> Iterator[Row]:
    for _, layer in zip(range(COUNT), layers(0), strict=False):
        yield row(*layer)


def notes(results: Sequence[Result]) -> str:
    def mean(word: str) -> str:
        own = [result.speedup(FASTEST_PEER) for result in results if word in result.name]
        return f"{statistics.geometric_mean(own):.2f}x over {len(own)}" if own else "not timed"

    speedups = [result.speedup(FASTEST_PEER) for result in results]
    return (
        f"Geometric mean: {mean('')} layers (target 2x); forward {mean('forward')}; training {mean('training')}. "
        f"The least is {min(speedups):.2f}x, and {sum(speedup < 1 for speedup in speedups)} are under 1x."
    )
