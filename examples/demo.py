"""Pad the lines of a text file into a batch, and time opforge's operators and two loops of our own beside NumPy."""

import argparse
import io
import itertools
import pydoc_data.topics
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from rich.console import Console
from rich.table import Table

import opforge as of
from opforge import ops

MOST_LINES, MOST_CHARACTERS = 20_000, 200
# Reading stops here even within a line, which can be as long as its file.
MOST_READ = 16_000_000
RECURRENT_ROWS, FEATURES, HIDDEN, HEADS = 64, 64, 128, 2


def read_lines(path: Path | None) -> list[str]:
    topics = "\n".join(pydoc_data.topics.topics.values())
    with io.StringIO(topics) if path is None else path.open(encoding="utf-8-sig") as file:
        return list(itertools.islice(line_starts(file), MOST_LINES))


def line_starts(file: TextIO) -> Iterator[str]:
    left = MOST_READ
    while line := file.readline(left):
        left -= len(line)
        yield line[:MOST_CHARACTERS].rstrip("\n")


def numpy_reverse_sequence(x: Any, lengths: Any) -> Any:
    step = np.arange(x.shape[1])
    mirrored = lengths[:, None] - 1 - step
    return np.take_along_axis(x, np.where(mirrored < 0, step, mirrored), 1)


def sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def gru_step(from_x: Any, from_h: Any, h: Any, c: Any) -> tuple[Any, Any]:
    reset, update = np.split(sigmoid(from_x[:, :-HIDDEN] + from_h[:, :-HIDDEN]), 2, 1)
    return (1 - update) * np.tanh(from_x[:, -HIDDEN:] + reset * from_h[:, -HIDDEN:]) + update * h, c


def lstm_step(from_x: Any, from_h: Any, h: Any, c: Any) -> tuple[Any, Any]:
    enter, forget, new, output = np.split(from_x + from_h, 4, 1)
    c = sigmoid(forget) * c + sigmoid(enter) * np.tanh(new)
    return sigmoid(output) * np.tanh(c), c


def numpy_bidirectional(step: Callable[..., Any], x: Any, lengths: Any, w_ih: Any, w_hh: Any) -> Any:
    y = np.zeros((*x.shape[:2], 2, HIDDEN), x.dtype)
    for direction, times in enumerate((range(x.shape[1]), reversed(range(x.shape[1])))):
        from_x = (x.reshape(-1, FEATURES) @ w_ih[direction].T).reshape(*x.shape[:2], -1)
        h = c = np.zeros((len(x), HIDDEN), x.dtype)
        for t in times:
            h, c = (state * (t < lengths[:, None]) for state in step(from_x[:, t], h @ w_hh[direction].T, h, c))
            y[:, t, direction] = h
    return y.reshape(*x.shape[:2], -1)


def own_cell(x: Any, state: Any, weights: Any) -> tuple[Any, Any]:
    """A layer-norm LSTM, which no library has a kernel for. `of.recurrent` derives one from this function."""
    h, c = state
    enter, forget, new, output = ops.split(ops.layer_norm(x @ weights[0].T + h @ weights[1].T), 4, 1)
    c = ops.sigmoid(forget) * c + ops.sigmoid(enter) * ops.tanh(new)
    h = ops.sigmoid(output) * ops.tanh(c)
    return h, (h, c)


def own_cell_in_a_loop(x: Any, lengths: Any, state: Any, weights: Any) -> Any:
    outputs = []
    for t in range(x.shape[1]):
        y, state = own_cell(x[:, t], state, weights)
        outputs.append(y * (t < lengths[:, None]))
    return np.stack(outputs, 1)


def delta_rule(memory: Any, now: Any) -> tuple[Any, Any]:
    """DeltaNet's step. Each row and head keeps a matrix, which learns to map `key` to `value`."""
    key, value = now
    surprise = value - (memory * key[..., None]).sum(-2)
    memory = 0.95 * memory + 0.5 * key[..., None] * surprise[..., None, :]
    return memory, (memory * value[..., None]).sum(-2)


def delta_rule_in_a_loop(memory: Any, keys: Any, values: Any) -> Any:
    outputs = []
    for now in zip(keys, values, strict=True):
        memory, y = delta_rule(memory, now)
        outputs.append(y)
    return np.stack(outputs)


def delta_rule_as_a_scan(memory: Any, keys: Any, values: Any) -> Any:
    return ops.scan(delta_rule, memory, (keys, values))[1]


def microseconds(call: Callable[[], Any]) -> float:
    time.sleep(0.15)  # The other library's threads spin for a while after their last task.
    times: list[float] = []
    while sum(times) < 0.1 and len(times) < 1000:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def workloads(codes: Any, lengths: Any) -> dict[str, tuple[Any, Callable[[], Any], Callable[[], Any]]]:
    """For each operator: its main input, the opforge call and the NumPy one."""
    rng = np.random.default_rng(0)
    points = rng.standard_normal((256, 3), np.float32)[codes % 256]
    others = points[::-1].copy()
    rows = np.argsort(-lengths, kind="stable")[:: max(len(lengths) // RECURRENT_ROWS, 1)][:RECURRENT_ROWS]
    x, n = rng.standard_normal((256, FEATURES), np.float32)[codes[rows] % 256], lengths[rows]
    gru, lstm = (
        [rng.standard_normal((2, gates * HIDDEN, size), np.float32) / 16 for size in (FEATURES, HIDDEN)]
        for gates in (3, 4)
    )
    own = (np.zeros((len(x), HIDDEN), np.float32),) * 2, (lstm[0][0], lstm[1][0])
    keys = x.swapaxes(0, 1).reshape(-1, len(x), HEADS, FEATURES // HEADS)
    keys = keys / np.linalg.norm(keys, axis=-1, keepdims=True)
    matrices = np.zeros((*keys.shape[1:], keys.shape[-1]), np.float32), keys, np.roll(keys, -1, 0)
    fused = of.compile(of.trace(delta_rule_as_a_scan, *[of.TensorType(a.dtype, a.shape) for a in matrices]))
    return {
        "reverse_sequence": (
            codes,
            lambda: of.reverse_sequence(codes, lengths),
            lambda: numpy_reverse_sequence(codes, lengths),
        ),
        "reverse": (codes, lambda: of.reverse(codes, 1), lambda: codes[:, ::-1].copy()),
        "cross": (points, lambda: of.cross(points, others), lambda: np.cross(points, others)),
        "reshape (a view)": (
            points,
            lambda: of.reshape(points, (len(points), -1)),
            lambda: points.reshape(len(points), -1),
        ),
        "gru, bidirectional": (x, lambda: of.gru(x, n, *gru)[0], lambda: numpy_bidirectional(gru_step, x, n, *gru)),
        "lstm, bidirectional": (
            x,
            lambda: of.lstm(x, n, *lstm)[0],
            lambda: numpy_bidirectional(lstm_step, x, n, *lstm),
        ),
        "own cell: fused, and its loop": (
            x,
            lambda: of.recurrent(own_cell, x, n, *own)[0],
            lambda: own_cell_in_a_loop(x, n, *own),
        ),
        "matrix state: fused, and its loop": (
            keys,
            lambda: fused(*matrices)[0],
            lambda: delta_rule_in_a_loop(*matrices),
        ),
    }


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The text may have characters that the locale lacks.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 text file; by default, Python's help topics")
    path = parser.parse_args().text
    try:
        lines = read_lines(path)
    except (OSError, UnicodeDecodeError) as error:
        parser.exit(1, f"cannot read {str(path)!r} as UTF-8 text: {error}\n")
    if not any(lines):
        parser.exit(1, f"{str(path)!r} has no text\n")

    lengths = np.array([len(line) for line in lines])
    codes = np.zeros((len(lines), lengths.max()), np.int32)
    for row, line in zip(codes, lines, strict=True):
        row[: len(line)] = [ord(character) for character in line]

    console = Console(markup=False, highlight=False)
    console.print(
        f"{len(lines):,} lines, padded to {codes.shape[1]} (at most {MOST_LINES:,} by {MOST_CHARACTERS} are read)."
    )
    table = Table("Operator", "Input", box=None)
    for heading in ("opforge, us", "NumPy, us", "Speed-up"):
        table.add_column(heading, justify="right")
    with console.status("Running. The first run compiles the kernels, which takes some seconds."):
        shown = next(row for row, length in enumerate(lengths) if length >= min(lengths.max(), 30))
        flipped = of.reverse_sequence(codes, lengths)[shown, : lengths[shown]]
        console.print(f"  line {shown + 1}: {lines[shown]!r}\n  reversed: {''.join(map(chr, flipped))!r}\n")
        for name, (x, ours, numpys) in workloads(codes, lengths).items():
            np.testing.assert_allclose(ours(), numpys(), rtol=0, atol=1e-5, err_msg=f"{name} disagrees with NumPy")
            own, theirs = microseconds(ours), microseconds(numpys)
            table.add_row(name, f"{x.dtype}{list(x.shape)}", f"{own:,.1f}", f"{theirs:,.1f}", f"{theirs / own:.1f}x")
    console.print(table)
    console.print(f"\nResults agree with NumPy's. Median times on {of.get_num_threads()} thread(s).")


if __name__ == "__main__":
    main()
