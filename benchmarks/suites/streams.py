"""One frame of a streaming model through a stream, beside ONNX Runtime with the states fed back.

GTCRN and Silero VAD are not part of the project: their rows exist when OPFORGE_TEST_DATA names their folder.
"""

import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

import opforge as of
from benchmarks.harness import FASTEST_PEER, Contender, Row, Target
from benchmarks.runtimes import onnx_session
from benchmarks.streaming_models import MODELS
from opforge.core.threads import using_threads

PUBLISHED = {"GTCRN": ("gtcrn_onnx", 5), "Silero VAD": ("silero_vad_onnx", 2)}
SPEEDUPS = {"LSTM of 32 units, 64 samples": 2.5}


def row(name: str, path: Path, inputs: Mapping[str, Any], speedup: float) -> Row:
    """The inputs after the first, as many as there are further outputs, are the states."""
    graph = of.load(path)
    states = {x.name: y.name for x, y in zip(graph.inputs[1:], graph.outputs[1:], strict=False)}
    given = {name: x for name, x in inputs.items() if name not in states}
    stream, arrays = (
        of.compile(graph).stream(states, shapes={name: x.shape for name, x in given.items()}),
        [*given.values()],
    )

    def in_onnxruntime(threads: int) -> Contender:
        session, names = onnx_session(path, threads), [y.name for y in graph.outputs]
        feed = {**given, **{name: np.zeros_like(inputs[name]) for name in states}}

        def run() -> Any:
            y, *following = session.run(names, feed)
            feed.update(zip(states, following, strict=True))
            return y

        return Contender(run)

    # On tensors this small ONNX Runtime can be faster on one thread, so it runs both ways.
    peers = {"ONNX Runtime": in_onnxruntime(os.cpu_count() or 1), "ONNX Runtime, 1 thread": in_onnxruntime(1)}
    return Row(name, Contender(lambda: stream(*arrays)), peers, [Target(FASTEST_PEER, speedup)], tolerance=1e-4)


def rows() -> Iterator[Row]:
    torch.manual_seed(0)
    with using_threads(1), tempfile.TemporaryDirectory() as scratch:
        for name, (folder_name, speedup) in PUBLISHED.items() if "OPFORGE_TEST_DATA" in os.environ else ():
            folder = Path(os.environ["OPFORGE_TEST_DATA"], "models", "real", folder_name)
            with np.load(folder / "io.npz") as recorded:
                inputs = {x.name: recorded[f"0/in/{x.name}"] for x in of.load(folder).inputs}
            yield row(name, folder / "model.onnx", inputs, speedup)
        for name, (make, shapes) in MODELS.items():
            path, tensors = Path(scratch, "model.onnx"), tuple(map(torch.randn, shapes))
            with warnings.catch_warnings(action="ignore"):
                torch.onnx.export(make().eval(), tensors, path, verbose=False, external_data=False)
            inputs = {x.name: own.numpy() for x, own in zip(of.load(path).inputs, tensors, strict=True)}
            yield row(name, path, inputs, SPEEDUPS.get(name, 1.2))
