"""The time of a recurrent layer inside a PyTorch training step, and alone on NumPy arrays. It prints JSON.

Each import order needs a process of its own: `python -m benchmarks.in_step torch|opforge [TURNS]`.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.workloads import random_lengths

ROWS, STEPS, SIZE, CLASSES = 32, 100, 128, 17
LENGTHS = random_lengths(ROWS, STEPS)
_CALLS_PER_TURN = 12
# Long enough for PyTorch's workers to stop spinning.
_COOL_DOWN = 0.2


def alone(cell: str) -> Callable[[], float]:
    import opforge as of

    rng, width = np.random.default_rng(0), (3 if cell == "GRU" else 4) * SIZE
    shapes = [(2, width, SIZE)] * 2 + [(2, width)] * 2
    weights = [rng.uniform(-(SIZE**-0.5), SIZE**-0.5, shape).astype(np.float32) for shape in shapes]
    x, dy = (rng.standard_normal((ROWS, STEPS, size), np.float32) for size in (SIZE, 2 * SIZE))

    def seconds() -> float:
        start = time.perf_counter()
        of.vjp(lambda x, *weights: getattr(of, cell.lower())(x, LENGTHS, *weights)[0], x, *weights)[1](dy)
        return time.perf_counter() - start

    return seconds


def in_step(cell: str) -> Callable[[], float]:
    import torch

    import opforge.torch

    embedding, scores = torch.nn.Embedding(5000, SIZE), torch.nn.Linear(2 * SIZE, CLASSES)
    layer = getattr(opforge.torch, cell)(SIZE, SIZE, batch_first=True, bidirectional=True)
    optimizer = torch.optim.Adam(torch.nn.ModuleList([embedding, layer, scores]).parameters())
    words, tags = torch.randint(5000, (ROWS, STEPS)), torch.randint(CLASSES, (ROWS * STEPS,))
    lengths = torch.from_numpy(LENGTHS)

    def seconds() -> float:
        marks: list[float] = []

        def mark(*unused: Any) -> None:
            marks.append(time.perf_counter())

        x = embedding(words)
        mark()
        y, _ = layer(x, lengths=lengths)
        mark()
        # The layer's backward pass lies between the arrival of these two gradients.
        y.register_hook(mark)
        x.register_hook(mark)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(scores(y).flatten(0, 1), tags).backward()
        optimizer.step()
        return marks[1] - marks[0] + marks[3] - marks[2]

    return seconds


def turn(seconds: Callable[[], float]) -> float:
    time.sleep(_COOL_DOWN)
    return statistics.median(seconds() for _ in range(_CALLS_PER_TURN))


def main(first: str, turns: str = "5") -> None:
    if first == "torch":
        import torch

        torch.ones(1 << 22).sum()
    else:
        alone("GRU")()
    results = {}
    for cell in ("GRU", "LSTM"):
        contenders = alone(cell), in_step(cell)
        times = [[turn(seconds) for seconds in contenders] for _ in range(int(turns))]
        results[cell] = [statistics.median(column) for column in zip(*times, strict=True)]
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
