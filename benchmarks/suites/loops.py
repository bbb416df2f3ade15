"""The native backend beside ONNX Runtime, on a Keras GRU that tf2onnx exported as a Loop.

The model is not part of the project: the row exists when OPFORGE_TEST_DATA names the folder that holds it.
"""

import functools
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import opforge as of
from benchmarks.harness import FASTEST_PEER, Contender, Row, Target
from benchmarks.runtimes import onnx_session

ROWS, STEPS, WORDS = 32, 100, 100


def rows() -> Iterator[Row]:
    if "OPFORGE_TEST_DATA" not in os.environ:
        return
    path = Path(os.environ["OPFORGE_TEST_DATA"], "zoo", "keras_gru_loop", "model.onnx")
    ids = np.random.default_rng(0).integers(0, WORDS, (ROWS, STEPS), np.int32)
    ours = Contender(functools.partial(of.compile(of.load(path)), ids))
    peers = {
        label: Contender(functools.partial(onnx_session(path, threads).run, None, {"ids": ids}))
        for label, threads in (("ONNX Runtime", of.get_num_threads()), ("ONNX Runtime, 1 thread", 1))
    }
    yield Row(f"Keras GRU loop, B={ROWS}, T={STEPS}", ours, peers, [Target(FASTEST_PEER, 2)], tolerance=1e-4)
