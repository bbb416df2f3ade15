"""Cases recorded from MindSpore, Paddle, TensorFlow and OpenVINO."""

import json
from pathlib import Path

import numpy as np
import pytest

import opforge as of
from opforge.testing import assert_matches

FOLDER = Path(__file__).parents[1] / "data" / "golden"
CASES = json.loads((FOLDER / "cases.json").read_text(encoding="utf-8"))
with np.load(FOLDER / "arrays.npz") as archive:
    ARRAYS = dict(archive)


@pytest.mark.parametrize("form", ["eager", "decomposed"])
@pytest.mark.parametrize("case", CASES, ids=[case["id"] for case in CASES])
def test_case(case, form):
    inputs = [ARRAYS[name] for name in case["inputs"]]

    def call(*arrays):
        return getattr(of, case["op"])(*arrays, **case["attrs"])

    def run():
        if form == "eager":
            return call(*inputs)
        graph = of.trace(call, *[of.TensorType(x.dtype, x.shape) for x in inputs])
        return of.compile(of.decompose(graph))(*inputs)[0]

    if case.get("error"):
        with pytest.raises(of.OpforgeError, match=case["op"]):
            run()
    else:
        assert_matches(run(), ARRAYS[case["outputs"][0]], exact=case["op"] != "cross")
