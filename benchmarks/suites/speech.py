"""The native backend beside ONNX Runtime, on one frame of two streaming speech models.

The models are not part of the project: the rows exist when OPFORGE_TEST_DATA names the folder that holds them.
"""

import functools
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import opforge as of
from benchmarks.harness import Contender, Row
from benchmarks.runtimes import onnx_session

MODELS = {"GTCRN": "gtcrn_onnx", "Silero VAD": "silero_vad_onnx"}


def rows() -> Iterator[Row]:
    if "OPFORGE_TEST_DATA" not in os.environ:
        return
    for name, folder_name in MODELS.items():
        folder = Path(os.environ["OPFORGE_TEST_DATA"], "models", "real", folder_name)
        graph = of.load(folder)
        with np.load(folder / "io.npz") as recorded:
            inputs = {value.name: recorded[f"0/in/{value.name}"] for value in graph.inputs}
        ours = Contender(functools.partial(of.compile(graph), *inputs.values()))
        # On tensors this small ONNX Runtime can be faster on one thread, so it runs both ways.
        peers = {
            label: Contender(functools.partial(onnx_session(folder / "model.onnx", threads).run, None, inputs))
            for label, threads in (("ONNX Runtime", of.get_num_threads()), ("ONNX Runtime, 1 thread", 1))
        }
        yield Row(name, ours, peers, tolerance=1e-4)
