"""Compiled LSTM layers on 1, 2, 4 and more threads, up to all, beside ONNX Runtime on as many."""

from collections.abc import Iterator, Sequence
from typing import Any

import opforge as of
from benchmarks.harness import OURS, Contender, Result, Row
from benchmarks.problems import Problem, make_problem
from benchmarks.runtimes import layer_model, on_onnxruntime
from benchmarks.workloads import LAYERS
from opforge.core.threads import using_threads

RUNTIME = "ONNX Runtime"


def rows_of(name: str, problem: Problem) -> Iterator[Row]:
    model, feed, as_ours = layer_model(problem)
    type = of.TensorType("float32", problem.x.shape)
    program = of.compile(of.trace(lambda x: of.lstm(x, problem.lengths, *problem.weights)[0], type))
    most = of.get_num_threads()
    for threads in sorted({most, *[2**power for power in range(most.bit_length())]}):

        def run(threads: int = threads) -> Any:
            with using_threads(threads):
                return program(problem.x)

        peers = {RUNTIME: Contender(on_onnxruntime(model, feed, threads), as_ours)}
        yield Row(f"{name}, threads: {threads}", Contender(run), peers, tolerance=1e-5)


def rows() -> Iterator[Row]:
    yield from rows_of("wide", make_problem("lstm", *LAYERS["wide"]))
    yield from rows_of("tagger", make_problem("lstm", *LAYERS["tagger"]))
    yield from rows_of("one row", make_problem("lstm", 1, 200, 512, 512, directions=1, full=True))


def notes(results: Sequence[Result]) -> str:
    lines, alone = ["Efficiency is the speed-up over one thread, per thread. The aim is 70% for wide on 16.", ""], {}
    for result in results:
        name, _, threads = result.name.partition(", threads: ")
        if threads == "1":
            alone[name] = result.seconds
        elif name in alone:
            ours, theirs = (alone[name][who] / result.seconds[who] / int(threads) for who in (OURS, RUNTIME))
            lines.append(f"- {result.name}: {ours:.0%}; {RUNTIME} {theirs:.0%}")
    return "\n".join(lines)
