"""`top_k` over a vocabulary: a converted file beside a bare TopK node in ONNX Runtime, and the native call."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx.parser

import opforge as of
from benchmarks.harness import Contender, Row, Target
from benchmarks.runtimes import onnx_session

SOURCE = "bare TopK node"
MODEL = """<ir_version: 8, opset_import: ["": 17]>
top (float[B, V] x) => (float[B, 5] v, int64[B, 5] i) <int64[1] k = {5}> { v, i = TopK(x, k) }"""


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(onnx.parser.parse_model(MODEL), source := Path(folder, "source.onnx"))
        of.save(graph := of.load(source), written := Path(folder, "written.onnx"))
        theirs, ours = onnx_session(source), onnx_session(written)
    native = of.compile(graph)
    for classes in (6625, 50257):
        x = np.random.default_rng(0).standard_normal((1, classes), np.float32)
        yield Row(
            f"converted TopK: {classes} classes",
            Contender(lambda x=x: ours.run(None, {"x": x})),
            {SOURCE: Contender(lambda x=x: theirs.run(None, {"x": x})), "native": Contender(lambda x=x: native(x))},
            [Target(SOURCE, 1 / 1.1)],
        )
