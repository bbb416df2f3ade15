"""The MindIR reader, against outputs recorded from MindSpore and on files written here."""

from pathlib import Path

import numpy as np
import pytest

import opforge as of
from opforge.testing import assert_matches
from tests.readers.mindir_files import MindIR

DATA = Path(__file__).parents[1] / "data"
MODELS = sorted([*DATA.glob("models/mindir_*"), *DATA.glob("zoo/mindir_*")])
OPERATOR_MODELS = sorted(DATA.glob("mindir/*/*"))
DEFAULT_AXIS = -65530


def assert_gives_recorded_outputs(folder, backend):
    program = of.compile(of.load(folder), backend)
    with np.load(folder / "io.npz") as recorded:
        for case in {key.partition("/")[0] for key in recorded}:
            # By position: MindSpore renames an input that it passes on to an inlined function.
            outputs = program(*[recorded[key] for key in recorded if key.startswith(f"{case}/in/")])
            assert len(outputs) == sum(key.startswith(f"{case}/out/") for key in recorded)
            for position, output in enumerate(outputs):
                expected = recorded[f"{case}/out/{position}"]
                assert (output.dtype, output.shape) == (expected.dtype, expected.shape)
                # Ascend's layers round to float16, and the recorded outputs are the CPU's.
                share = 2 * float(np.finfo(np.float16).eps) if folder.name == "ascend" else 1e-4
                np.testing.assert_allclose(output, expected, rtol=0, atol=share * max(1, float(np.abs(expected).max())))


@pytest.mark.parametrize("backend", ["native", "openvino", "onnxruntime"])
@pytest.mark.parametrize("folder", MODELS, ids=lambda path: path.name)
def test_models_match_mindspore(folder, backend):
    assert_gives_recorded_outputs(folder, backend)


@pytest.mark.parametrize("folder", OPERATOR_MODELS, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_operators_match_mindspore(folder):
    assert_gives_recorded_outputs(folder, "native")


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
@pytest.mark.parametrize("name", ["windows", "free_windows", "volumes", "packed", "unrolled", "ascend"])
def test_layers_match_mindspore_on_the_runtimes(name, backend):
    assert_gives_recorded_outputs(DATA / "mindir/2.10" / name, backend)


@pytest.mark.parametrize(
    ("folder", "layers"),
    [
        ("mindir/2.0/unrolled", {"gru": 3, "rnn": 1, "lstm": 1}),
        ("mindir/2.10/unrolled", {"gru": 3, "rnn": 1, "lstm": 1}),
        ("mindir/2.10/lstm", {"lstm": 5}),
        ("mindir/2.10/gpu", {"gru": 1, "lstm": 2}),
        ("models/mindir_bigru_dynamic_batch", {"gru": 2}),
    ],
)
def test_recurrent_layers_are_fused(folder, layers):
    operators = [node.op for node in of.load(DATA / folder).nodes]
    assert {name: operators.count(name) for name in layers} == layers
    assert "tanh" not in operators


def lstm_model(folder, count, result=0, **attributes):
    file = MindIR()
    settings = {"input_size": 2, "hidden_size": 2, "num_layers": 1, "has_bias": True, "bidirectional": False}
    inputs = [file.input(name, [1, 1, 2]) for name in "xhc"]
    results = file.node("LSTM", *inputs, file.input("w", [count, 1, 1]), **settings | attributes)
    return file.save(folder, file.node("Neg", file.node("TupleGetItem", results, result)))


@pytest.mark.parametrize(
    ("count", "arguments", "message"),
    [
        (41, {}, "weights do not fit"),
        (40, {"result": 3}, "scratch memory is not supported"),
        (96, {"num_layers": 2}, "From a GPU"),
        (64, {"bidirectional": True, "has_bias": False}, "which device's order"),
        (160, {"bidirectional": True, "num_layers": 2}, "devices disagree"),
    ],
)
def test_an_lstm_whose_meaning_is_in_doubt_is_refused(tmp_path, count, arguments, message):
    assert of.load(lstm_model(tmp_path, 40)).outputs[0].shape == (1, 1, 2)
    with pytest.raises(of.ModelError, match=message):
        of.load(lstm_model(tmp_path, count, **arguments))


def test_other_layouts_and_settings_are_refused(tmp_path):
    file = MindIR()
    pooled = file.node("MaxPool", file.input("x", [1, 4, 4, 2]), kernel_size=2, strides=2, pad_mode=2, format="NHWC")
    with pytest.raises(of.ModelError, match="format='NHWC' is not supported"):
        of.load(file.save(tmp_path, pooled))
    file = MindIR()
    with pytest.raises(of.ModelError, match=r"attribute: DynamicRNN with use_peephole=True$"):
        of.load(file.save(tmp_path, file.node("DynamicRNN", file.input("x", [1]), use_peephole=True, cell_depth=1)))


def test_names_lose_the_graphs_prefix_and_shapes_stay_symbolic():
    graph = of.load(DATA / "models/mindir_revseq_cross_reshape")
    assert [value.name for value in graph.inputs] == ["a", "b", "lengths"]
    rows, steps, _ = graph.inputs[0].shape
    assert [(value.name, value.shape) for value in graph.outputs] == [("output_0", (rows, 3 * steps))]
    assert {"reverse_sequence", "cross"} <= {node.op for node in graph.nodes}


def test_lengths_are_checked():
    program = of.compile(of.load(DATA / "models/mindir_revseq_cross_reshape"))
    with pytest.raises(of.LengthError, match="row 1"):
        program(np.ones((2, 4, 3), np.float32), np.ones((2, 4, 3), np.float32), np.array([4, 5], np.int32))


def cross_model(folder, first, second, *axis, **attributes):
    file = MindIR()
    return file.save(folder, file.node("Cross", file.input("a", first), file.input("b", second), *axis, **attributes))


@pytest.mark.parametrize("as_attribute", [False, True])
def test_the_default_axis_of_cross_is_settled_at_run_time(tmp_path, as_attribute):
    axis, attributes = ((), {"dim": DEFAULT_AXIS}) if as_attribute else ((DEFAULT_AXIS,), {})
    program = of.compile(of.load(cross_model(tmp_path, [-1, -1, 3], [-1, -1, 3], *axis, **attributes)))
    for shape, expected_axis in (((3, 2, 3), 0), ((2, 3, 3), 1), ((2, 4, 3), 2)):
        a, b = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
        assert_matches(program(a, b)[0], np.cross(a, b, axis=expected_axis))


def test_cross_does_not_broadcast(tmp_path):
    for other in ([1, 3], [3]):
        with pytest.raises(of.ModelError, match=r"\(Cross\).*one shape"):
            of.load(cross_model(tmp_path, [4, 3], other, -1))
    program = of.compile(of.load(cross_model(tmp_path, [-1, 3], [-1, 3], -1)))
    with pytest.raises(of.ShapeError, match="one shape"):
        program(np.ones((4, 3), np.float32), np.ones((1, 3), np.float32))


def test_zero_is_a_size_in_reshape(tmp_path):
    file = MindIR()
    graph = of.load(file.save(tmp_path, file.node("Reshape", file.input("x", [0, 3]), (3, 0))))
    assert graph.outputs[0].shape == (3, 0)


def test_range_counts_down_from_a_size(tmp_path):
    file = MindIR()
    rows = file.node("TupleGetItem", file.node("Shape", file.input("x", [-1])), 0)
    program = of.compile(of.load(file.save(tmp_path, file.node("Range", rows, 0, -2, 1000))))
    assert_matches(program(np.ones(5, np.float32))[0], np.array([5, 3, 1]))


def branching_model(folder, comparison, if_true, if_false):
    file = MindIR()
    x = file.input("x", [-1])
    bodies = {
        "raise": lambda: file.node("raise", file.constant("ValueError"), file.constant("x has a bad size")),
        "negate": lambda: file.node("Neg", x),
        "square": lambda: file.node("Square", x),
    }
    branches = [file.node("Partial", file.function(name, bodies[name])) for name in (if_true, if_false)]
    test = file.node(comparison, file.node("TupleGetItem", file.node("Shape", x), 0), 2)
    return file.save(folder, file.call(file.node("Switch", test, *branches)))


@pytest.mark.parametrize(
    ("comparison", "holds"),
    [("ScalarEq", {2}), ("ScalarLt", {1}), ("ScalarLe", {1, 2}), ("ScalarGt", {3}), ("ScalarGe", {2, 3})],
)
@pytest.mark.parametrize("raises_if", [True, False])
def test_a_branch_that_raises_becomes_a_condition(tmp_path, comparison, holds, raises_if):
    branches = ("raise", "negate") if raises_if else ("negate", "raise")
    program = of.compile(of.load(branching_model(tmp_path, comparison, *branches)))
    for size in (1, 2, 3):
        x = np.ones(size, np.float32)
        if (size in holds) == raises_if:
            with pytest.raises(of.ShapeError, match="x has a bad size"):
                program(x)
        else:
            assert_matches(program(x)[0], -x)


def test_other_control_flow_is_refused(tmp_path):
    with pytest.raises(of.ModelError, match="control flow is not supported"):
        of.load(branching_model(tmp_path, "ScalarEq", "negate", "square"))
    file = MindIR()
    file.function("loop", lambda: file.call("loop"))
    with pytest.raises(of.ModelError, match="'loop' is called twice or in a loop"):
        of.load(file.save(tmp_path, file.call("loop")))


def test_unsupported_operators_are_listed_together_and_can_be_cut_off(tmp_path):
    file = MindIR()
    hidden = file.node("Tanh", file.input("x", [2]), name="hidden")
    path = file.save(tmp_path, file.node("Erfinv", file.node("Erfinv", file.node("Zeta", hidden, file.input("q", [])))))
    with pytest.raises(of.ModelError, match=r"model.mindir: unsupported MindIR operators: Erfinv \(2 nodes\), Zeta"):
        of.load(path)
    graph = of.load(path, outputs=["hidden"])
    assert ([value.name for value in graph.inputs], graph.outputs[0].name) == (["x"], "hidden")
    with pytest.raises(of.ModelError, match=r"'hiden' is not a value of the model.*'hidden'"):
        of.load(path, outputs=["hiden"])


def test_unknown_attributes_are_listed_with_the_operators(tmp_path):
    file = MindIR()
    hidden = file.node("Zeta", file.node("Tanh", file.input("x", [2]), approximate=True), ignored=1)
    with pytest.raises(of.ModelError, match=r"Zeta; .* attributes: Softmax with fast=2, Tanh with approximate=True$"):
        of.load(file.save(tmp_path, file.node("Softmax", hidden, axis=0, fast=2)))


def test_a_result_of_another_dtype_than_mindspores_is_refused(tmp_path):
    file = MindIR()
    total = file.node("Add", file.input("x", [2]), file.input("n", [2], "int32"))
    file.graph.nodes[-1].attributes.add(name="shape", kind=19).tensors.add(dims=[2], dtype=1)
    with pytest.raises(of.ModelError, match="would be float64, but the file declares float32"):
        of.load(file.save(tmp_path, total))
