"""Whole models against their recorded outputs, and the shape of the graphs that they become."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import opforge as of
from opforge.readers.paddle.legacy import read_program

MODELS = Path(__file__).parents[1] / "data" / "models"
MADE = sorted(folder.name for folder in MODELS.iterdir() if folder.name.startswith(("legacy_", "pir_")))
TOLERANCE = 1e-4
REAL = ["ppocr_v2_en_crnn_legacy", "ppocr_v5_rec_pir"]


def meta(folder):
    return json.loads((folder / "meta.json").read_text())


def load(folder):
    return of.load(folder, outputs=meta(folder).get("load_outputs"))


def recorded_cases(folder):
    arrays = dict(np.load(folder / "io.npz"))
    for case in sorted({key.split("/")[0] for key in arrays}):
        inputs = {key.split("/", 2)[2]: array for key, array in arrays.items() if key.startswith(f"{case}/in/")}
        count = sum(key.startswith(f"{case}/out/") for key in arrays)
        yield inputs, [arrays[f"{case}/out/{position}"] for position in range(count)]


def assert_gives_recorded(graph, folder, backend="native"):
    program, cases = of.compile(graph, backend), list(recorded_cases(folder))
    tolerance = meta(folder).get("tolerance", TOLERANCE)
    assert cases
    for inputs, outputs in cases:
        for result, expected in zip(program.run(inputs).values(), outputs, strict=True):
            assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
            np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance * np.abs(expected).max(initial=1))


@pytest.mark.parametrize("name", MADE)
def test_small_models(name):
    assert_gives_recorded(load(MODELS / name), MODELS / name)


@pytest.mark.parametrize("name", [name for name in MADE if not name.endswith("tagger_train")])
def test_small_models_on_openvino(name):
    assert_gives_recorded(load(MODELS / name), MODELS / name, "openvino")


@pytest.mark.parametrize("backend", ["native", "openvino"])
@pytest.mark.parametrize("name", REAL)
def test_published_models(external_data, name, backend):
    folder = external_data / "models" / "real" / name
    assert_gives_recorded(load(folder), folder, backend)


@pytest.mark.parametrize("name", REAL)
def test_published_models_keep_no_shape_arithmetic(external_data, name):
    graph = of.load(external_data / "models" / "real" / name)
    assert all(value.dtype == np.float32 for node in graph.nodes for value in node.outputs)
    rows, _, _, width = graph.inputs[0].shape
    assert graph.outputs[0].shape[0] == rows
    assert graph.outputs[0].shape[1].symbols >= width.symbols


@pytest.mark.parametrize("generation", ["legacy", "pir"])
class TestTagger:
    def test_dynamic_dims_are_not_assumed_equal(self, generation):
        graph = of.load(MODELS / f"{generation}_bigru_tagger")
        sizes = [size for value in graph.inputs for size in value.shape]
        assert len(set(sizes)) == 3
        assert all(isinstance(size, of.Dim) for size in sizes)
        with pytest.raises(of.ShapeError, match="lengths has"):
            of.compile(graph)(np.zeros((2, 4), graph.inputs[0].dtype), np.ones(3, graph.inputs[1].dtype))

    def test_lengths_and_ids_are_checked(self, generation):
        program = of.compile(of.load(MODELS / f"{generation}_bigru_tagger"))
        with pytest.raises(of.LengthError, match="row 1"):
            program([[1, 2], [3, 4]], [2, 3])
        with pytest.raises(of.BoundsError):
            program([[1, -2]], [2])

    def test_the_default_state_costs_no_nodes(self, generation):
        assert "full" not in [node.op for node in of.load(MODELS / f"{generation}_bigru_tagger").nodes]

    def test_training_runs_each_layer_forward_once(self, generation):
        counts = Counter(node.op for node in load(MODELS / f"{generation}_bigru_tagger_train").nodes)
        assert (counts["gru"], counts["gru_training"], counts["gru_backward"]) == (0, 2, 2)


def test_a_training_program_must_be_given_outputs():
    with pytest.raises(of.ModelError, match="names no outputs"):
        of.load(MODELS / "legacy_reshape_train")
    with pytest.raises(of.ModelError, match=r"'y@GRAD' is not a value.*'x@GRAD'"):
        of.load(MODELS / "legacy_reshape_train", outputs=["y@GRAD"])


def test_the_loss_alone_needs_no_gradient():
    graph = of.load(MODELS / "legacy_bigru_tagger_train", outputs=["mean_0.tmp_0"])
    counts = Counter(node.op for node in graph.nodes)
    assert (counts["gru"], counts["gru_training"], counts["gru_backward"]) == (2, 0, 0)


def test_parameters_and_pir_values_can_be_outputs():
    folder = MODELS / "pir_bigru_tagger"
    by_name, by_id = of.compile(of.load(folder, outputs=["linear_0.b_0", "%1"]))()
    np.testing.assert_array_equal(by_name, np.load(folder / "weights.npz")["linear_0.b_0"])
    np.testing.assert_array_equal(by_id, by_name)


def test_xshape_carries_a_shape_without_data():
    folder, names = MODELS / "legacy_reshape_train", []
    for operation in read_program(folder / "model.pdmodel").operations:
        if operation.type == "reshape2":
            names += [*operation.inputs["X"], *operation.outputs["XShape"]]
    graph = of.load(folder, outputs=names[:2])
    inputs, _ = next(recorded_cases(folder))
    x, carrier = of.compile(graph)(*[inputs[value.name] for value in graph.inputs])
    assert carrier.shape == (0, *x.shape)


def test_a_scalar_keeps_the_shape_that_old_versions_declare(edited):
    def as_in_paddle_2_3(block):
        next(variable for variable in block.variables if variable.name == "mean_0.tmp_0").type.dense.tensor.dims.append(
            1
        )

    graph = load(edited("models/legacy_reshape_train", as_in_paddle_2_3))
    inputs, expected = next(recorded_cases(MODELS / "legacy_reshape_train"))
    loss, *gradients = of.compile(graph).run(inputs).values()
    assert loss.shape == (1,)
    np.testing.assert_allclose(gradients[0], expected[1], atol=1e-6)
