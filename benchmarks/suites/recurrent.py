"""`gru` and `lstm` through the public eager call, forward and in training, beside five peers."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import opforge as of
from benchmarks.harness import FASTEST_PEER, Contender, Result, Row, Target
from benchmarks.peak import best_flops, peak_flops
from benchmarks.problems import Problem, make_problem
from benchmarks.recurrent_peers import jax_peer, runtime_peers, torch_peers
from benchmarks.workloads import LAYERS

__all__ = ["notes", "peak_flops", "rows"]

CELLS = ("gru", "lstm")


def eager(problem: Problem, training: bool) -> Contender:
    layer, lengths = getattr(of, problem.cell), problem.lengths

    def forward(x: Any, *weights: Any) -> Any:
        return layer(x, lengths, *weights)[0]

    if training:
        return Contender(lambda: of.vjp(forward, problem.x, *problem.weights)[1](problem.dy))
    return Contender(lambda: forward(problem.x, *problem.weights))


def row(name: str, problem: Problem, training: bool, speedup: float) -> Row:
    peers = {
        **({} if training else runtime_peers(problem)),
        **torch_peers(problem, training),
        **jax_peer(problem, training),
    }
    return Row(
        f"{problem.cell.upper()} {'training' if training else 'forward'}, {name}",
        eager(problem, training),
        peers,
        [Target(FASTEST_PEER, speedup)],
        tolerance=1e-4 if training else 1e-5,
        flops=problem.flops * (3 if training else 1),
    )


def streaming_row(cell: str) -> Row:
    problem, state = make_problem(cell, 1, 1, 128, 128, directions=1, full=True), np.full((1, 1, 128), 0.5, np.float32)
    inputs = [problem.x, *[state] * (1 if cell == "gru" else 2)]
    types = [of.TensorType("float32", x.shape) for x in inputs]
    program = of.compile(of.trace(lambda x, *states: getattr(of, cell)(x, None, *problem.weights, *states), *types))
    ours = Contender(lambda: program(*inputs), lambda results: results[0])
    peers = runtime_peers(problem, state)
    return Row(f"{cell.upper()} streaming step", ours, peers, [Target("ONNX Runtime", 1)], tolerance=1e-5)


def scaling_row(cell: str, training: bool) -> Row:
    short = make_problem(cell, 16, 200, 128, 128)
    long = make_problem(cell, 16, 2000, 128, 128)._replace(lengths=10 * short.lengths)
    name = f"{cell.upper()} {'training' if training else 'forward'}, T = 2000"
    return Row(name, eager(long, training), {}, [Target("T = 200", 1 / 11)], {"T = 200": eager(short, training)})


def rows() -> Iterator[Row]:
    for training, speedup in ((False, 1.5), (True, 1.7)):
        for cell in CELLS:
            for name, sizes in LAYERS.items():
                yield row(name, make_problem(cell, *sizes), training, speedup)
    for training in (False, True):
        for cell in CELLS:
            yield row("full rows", make_problem(cell, *LAYERS["tagger"], full=True), training, 1)
            yield row("one direction", make_problem(cell, *LAYERS["tagger"], directions=1), training, 1)
            yield row("odd sizes", make_problem(cell, 32, 100, 37, 100), training, 1)
            yield row("all three", make_problem(cell, 32, 100, 37, 100, directions=1, full=True), training, 1)
    for cell in CELLS:
        yield streaming_row(cell)
        yield scaling_row(cell, training=False)
        yield scaling_row(cell, training=True)


def notes(results: Sequence[Result]) -> str:
    text = f"FMA peak: {best_flops() / 1e9:.0f} GFLOP/s." if best_flops() else ""
    main = [result for result in results if "training" in result.name and result.name.rpartition(" ")[2] in LAYERS]
    if main:
        mean = statistics.geometric_mean(result.speedup("PyTorch packed") for result in main)
        text += f" Training is {mean:.1f}x packed PyTorch in geometric mean over {len(main)} rows (target 5x)."
    return text
