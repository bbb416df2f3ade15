"""Models exported by other frameworks give their recorded outputs on both backends, and from saved files."""

import collections
import functools
import json
from pathlib import Path

import numpy as np
import pytest

import opforge as of
from opforge.backends.common.lowering import lower
from opforge.backends.openvino.model import build_model
from opforge.backends.openvino.rules import OPENVINO
from opforge.backends.openvino.runtime import compile_model
from opforge.core.replay import replay
from opforge.transforms.simplify import simplify
from tests.backends.routes import CORE, ROUTES, runner

TOLERANCE = 1e-4
MODELS = Path(__file__).parents[1] / "data" / "models"
MADE = sorted(folder.name for folder in MODELS.iterdir() if folder.is_dir())
REAL = ["gtcrn_onnx", "ppocr_v2_en_crnn_legacy", "ppocr_v5_rec_pir", "silero_vad_onnx"]


def load(folder):
    meta = json.loads((folder / "meta.json").read_text())
    return of.load(folder / meta["file"], outputs=meta.get("load_outputs"))


@functools.lru_cache(maxsize=1)
def recording(folder):
    graph, recorded = load(folder), dict(np.load(folder / "io.npz"))
    if folder.name == "ppocr_v5_rec_pir":
        # Paddle's own rounding puts one probability 1.4e-4 from its value in float64, which no accurate backend can
        # match. Where the recording is off by half the tolerance, the float64 value takes its place.
        def in_float64(op, inputs, attrs):
            return op(*[x.astype(np.float64) for x in inputs], **attrs)

        (precise,), given = replay(graph, [recorded["1/in/x"]], in_float64), recorded["1/out/0"]
        is_off = np.abs(given - precise) > TOLERANCE / 2
        assert is_off.sum() <= 3 and np.abs(given - precise).max() < 2 * TOLERANCE
        given[is_off] = precise[is_off]
    return graph, recorded


def check_recorded(folder, route):
    graph, recorded = recording(folder)
    run = runner(graph, route)
    for case in sorted({key.split("/")[0] for key in recorded}):
        inputs = {key.split("/", 2)[2]: x for key, x in recorded.items() if key.startswith(f"{case}/in/")}
        names = [value.name for value in graph.inputs]
        # Some MindIR files name an input differently from the recording, which keeps their order.
        results = run(*([inputs[name] for name in names] if set(names) == set(inputs) else inputs.values()))
        assert len(results) == sum(key.startswith(f"{case}/out/") for key in recorded)
        for position, result in enumerate(results):
            expected = recorded[f"{case}/out/{position}"]
            assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
            np.testing.assert_allclose(result, expected, rtol=0, atol=TOLERANCE * np.abs(expected).max(initial=1))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", MADE)
@pytest.mark.thorough(but_every=2)
def test_made_models(name, route):
    check_recorded(MODELS / name, route)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", REAL)
def test_real_models(name, route, external_data):
    check_recorded(external_data / "models" / "real" / name, route)


def kernels(model):
    nodes = compile_model(model).get_runtime_model().get_ordered_ops()
    kinds = collections.Counter(node.get_rt_info()["layerType"].astype(str) for node in nodes)
    return collections.Counter({kind: count for kind, count in kinds.items() if kind not in ("Const", "Output")})


def test_recogniser_fuses_as_well_as_with_openvinos_own_reader(external_data):
    folder = external_data / "models" / "real" / "ppocr_v2_en_crnn_legacy"
    theirs = kernels(CORE.read_model(folder / "inference.pdmodel"))
    for for_program in (True, False):
        ours = kernels(build_model(lower(simplify(load(folder)), OPENVINO, for_program=for_program)))
        for kind in ("Convolution", "RNNSeq", "FullyConnected", "Pooling", "Reduce", "Softmax"):
            assert ours[kind] == theirs[kind] > 0
        unfused = ("Eltwise", "Math", "Subgraph", "Pad")
        assert sum(ours[kind] for kind in unfused) <= sum(theirs[kind] for kind in unfused)
        assert ours.total() <= theirs.total()
