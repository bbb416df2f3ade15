"""The native backend beside Paddle's predictor, on the word segmenter of Baidu's LAC.

Neither is part of the project: the rows exist when OPFORGE_LAC names the folder with the segmenter's `__model__`, and
OPFORGE_PADDLE_PYTHON an interpreter that has Paddle. Paddle's time includes a line through a pipe each way.
"""

import functools
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

import opforge as of
from benchmarks.harness import FASTEST_PEER, Contender, Row, Target

_WORKER = Path(__file__).parents[1] / "paddle_predictor.py"
_BATCH, _CHARACTERS = 32, 8000


def _ask(worker: subprocess.Popen[str], request: str) -> str:
    assert worker.stdin is not None
    assert worker.stdout is not None
    print(request, file=worker.stdin, flush=True)
    answer = worker.stdout.readline()
    if not answer:
        raise RuntimeError("Paddle's predictor has stopped")
    return answer


def _predictor(stack: ExitStack, folder: str, batch: Path, threads: int) -> Contender:
    command = [os.environ["OPFORGE_PADDLE_PYTHON"], "-P", str(_WORKER), folder, str(batch), str(threads)]
    environment = {**os.environ, "OMP_NUM_THREADS": str(threads), "PYTHONPATH": ""}
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    worker = stack.enter_context(subprocess.Popen(command, env=environment, text=True, **pipes))
    return Contender(functools.partial(_ask, worker, ""), lambda _: np.array(_ask(worker, "tags").split(), np.int64))


def rows() -> Iterator[Row]:
    if not {"OPFORGE_LAC", "OPFORGE_PADDLE_PYTHON"} <= os.environ.keys():
        return
    folder, random = os.environ["OPFORGE_LAC"], np.random.default_rng(0)
    program = of.compile(of.load(folder))
    for steps in (30, 100):
        lengths = random.integers(steps // 4, steps + 1, _BATCH)
        ids, is_real = random.integers(0, _CHARACTERS, (_BATCH, steps, 1)), np.arange(steps) < lengths[:, None]
        with ExitStack() as stack:
            batch = Path(stack.enter_context(tempfile.TemporaryDirectory()), "batch.npz")
            np.savez(batch, ids=ids[is_real], lengths=lengths)
            peers = {
                label: _predictor(stack, folder, batch, threads)
                for label, threads in (("Paddle", of.get_num_threads()), ("Paddle, 1 thread", 1))
            }
            ours = Contender(functools.partial(program, ids, lengths), lambda tags, real=is_real: tags[0][real, 0])
            yield Row(f"LAC segmenter, B={_BATCH}, T={steps}", ours, peers, [Target(FASTEST_PEER, 2)])
