"""opforge inside PyTorch: the tagger's epoch, `reverse_sequence` with its backward pass, and the layers in a step."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import opforge as of
from benchmarks.harness import Contender, Result, Row, Target
from benchmarks.report import duration
from benchmarks.workloads import random_lengths, reverse_by_gather
from examples import tagger

IN_STEP_TARGET = 0.9


def sentences() -> tuple[str, list[tagger.Sentence]]:
    """The English Web Treebank where it is at hand, else made-up text of about its size and sentence lengths."""
    real = Path(os.environ.get("OPFORGE_TEST_DATA", ""), "data", "ewt", "dev.tsv")
    if real.is_file():
        return "treebank", tagger.read_sentences(real)
    rng = np.random.default_rng(0)
    lengths = np.ceil(rng.gamma(1.5, 8, 2000)).clip(1, 75).astype(int)
    return "made-up text", [[(str(word), str(word % 17)) for word in rng.zipf(1.2, n) % 8000] for n in lengths]


def tagger_row() -> Row:
    source, text = sentences()
    vocabulary = tagger.Vocabulary(text)
    batches = tagger.make_batches(vocabulary.encode(text), shuffle=True)

    def epoch(layer: str) -> Contender:
        torch.manual_seed(0)
        model = tagger.Tagger(len(vocabulary.words) + 1, len(vocabulary.tags), layer)
        optimizer = tagger.make_optimizer(model)
        return Contender(lambda: tagger.train_epoch(model, optimizer, batches))

    peers = {"PyTorch packed": epoch("torch")}
    return Row(f"tagger epoch, {source}", epoch("opforge"), peers, [Target("PyTorch packed", 2)], tolerance=1e-4)


def reversal_row(name: str, shape: tuple[int, ...], seq_axis: int) -> Row:
    x, dy, steps = torch.randn(shape, requires_grad=True), torch.randn(shape), shape[seq_axis]
    lengths = torch.from_numpy(random_lengths(shape[1 - seq_axis], steps))

    def with_backward(forward: Callable[[], torch.Tensor]) -> Contender:
        def run() -> Any:
            y = forward()
            return y, torch.autograd.grad(y, x, dy)

        return Contender(run)

    ours = with_backward(lambda: of.reverse_sequence(x, lengths, seq_axis=seq_axis, batch_axis=1 - seq_axis))
    peers = {"torch.gather": with_backward(lambda: reverse_by_gather(torch, x, lengths, seq_axis))}
    return Row(f"reverse_sequence and backward, {name} {list(shape)}", ours, peers, [Target("torch.gather", 5)])


def rows() -> Iterator[Row]:
    torch.manual_seed(0)
    yield tagger_row()
    # The shapes of the reversal rows of 4 MB and more, all in float32, because integers have no gradient.
    yield reversal_row("time-major", (256, 64, 512), 0)
    yield reversal_row("batch-major", (64, 128, 128), 1)
    yield reversal_row("tokens", (4096, 512), 1)
    yield reversal_row("audio", (32, 160000), 1)


def notes(results: Sequence[Result]) -> str:
    lines = [
        "| Layer, forward and backward | Imported first | Alone | In a step | Speed kept (target) |",
        "| --- " * 5 + "|",
    ]
    for first in ("torch", "opforge"):
        command = [sys.executable, "-m", "benchmarks.in_step", first]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]).stdout
        for cell, (alone, inside) in json.loads(output).items():
            kept = alone / inside
            verdict = f"{kept:.0%} ({IN_STEP_TARGET:.0%}{'' if kept >= IN_STEP_TARGET else ', **missed**'})"
            lines.append(f"| {cell} | {first} | {duration(alone)} | {duration(inside)} | {verdict} |")
    return "\n".join(lines)
