"""A recurrent layer's operands, as NumPy arrays. It imports no framework."""

from typing import Any, NamedTuple

import numpy as np

from benchmarks.workloads import random_lengths

# For each of ONNX's gates, its position among PyTorch's.
ONNX_GATES = {"rnn": [0], "gru": [1, 0, 2], "lstm": [0, 3, 1, 2]}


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
    rng, width = np.random.default_rng(0), len(ONNX_GATES[cell]) * hidden
    shapes = [(directions, width, features), (directions, width, hidden), (directions, width), (directions, width)]
    weights = [rng.uniform(-1, 1, shape).astype(np.float32) / np.float32(hidden**0.5) for shape in shapes]
    x, dy = (rng.standard_normal((rows, steps, size), np.float32) for size in (features, directions * hidden))
    return Problem(cell, x, np.full(rows, steps) if full else random_lengths(rows, steps), weights, dy)


def time_major(x: Any) -> Any:
    return np.ascontiguousarray(np.swapaxes(x, 0, 1))
