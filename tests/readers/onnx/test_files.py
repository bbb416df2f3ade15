"""Inputs, outputs, external data, and files that are damaged or use something unsupported."""

import numpy as np
import onnx
import pytest

import opforge as of
from opforge.ops.sampling import ints, values
from opforge.testing import assert_matches
from tests.readers.onnx.building import load, parsed, saved

ADD = "(float[3] x) => (y) { y = Add(x, w) }"


def test_placeholder_names_are_not_assumed_equal(tmp_path):
    model = parsed("(float[a, b, N, N, c, d] x) => (y) { y = Relu(x) }")
    dims = model.graph.input[0].type.tensor_type.shape.dim
    dims[0].dim_param = dims[1].dim_param = "?"
    dims[4].dim_value = dims[5].dim_value = -1
    program = of.compile(of.load(saved(tmp_path, model)))
    assert program(values(1, 2, 3, 3, 4, 5))[0].shape == (1, 2, 3, 3, 4, 5)
    with pytest.raises(of.ShapeError, match="N = 3"):
        program(values(1, 2, 3, 2, 4, 5))


def test_declared_output_shapes_are_not_trusted(tmp_path):
    assert load(tmp_path, "(float[N, 3] x) => (float[25, 7] y) { y = Relu(x) }").outputs[0].shape == ("N", 3)


def test_weights_listed_as_inputs_are_constants(tmp_path):
    graph = load(tmp_path, "(float[3] x, float[3] w) => (y, x, w) { y = Add(x, w) }", w=values(3))
    assert [value.name for value in graph.inputs] == ["x"]
    results = of.compile(graph).run({"x": np.zeros(3, np.float32)})
    assert_matches(list(results.values()), [values(3), np.zeros(3, np.float32), values(3)])


def test_chosen_outputs_need_only_their_own_nodes(tmp_path):
    text = "(float[3] x, float[3] z) => (y) { h = Relu(x) d = Det(z) y = Add(h, d) }"
    graph = of.load(saved(tmp_path, parsed(text)), outputs=["h"])
    assert [value.name for value in (*graph.inputs, *graph.outputs)] == ["x", "h"]


def test_one_error_names_every_unsupported_operator_and_attribute(tmp_path):
    text = """(float[3] x, bool p) => (y) {
        a = Det(x) b = Det(a) c = custom.Relu(b)
        d = ScatterND<reduction="mean">(c, x, x) e = ScatterND<reduction="add">(d, x, x)
        y = If(p) <then_branch = t () => (u) { u = LRN(e) },
                   else_branch = e () => (v) { v = BatchNormalization<training_mode=1>(e, x, x, x, x) }>
    }"""
    with pytest.raises(of.ModelError) as caught:
        load(tmp_path, text)
    assert str(caught.value).endswith(
        "unsupported ONNX operators: Det (2 nodes), LRN, custom.Relu; "
        "unsupported ONNX attributes: BatchNormalization with training_mode=1, ScatterND with reduction='mean'"
    )


@pytest.mark.parametrize(
    ("opset", "body", "message"),
    [
        (20, "a = Add(x, y) y = Relu(a)", "'y' is used before it is defined"),
        (20, "y = Relu(x) y = Relu(x)", "defined twice"),
        (20, "y = Add(x, n)", "must be float32 like the others"),
        (20, "y = Sqrt(n)", "cannot be int64"),
        (20, "y = Add(x)", "cannot have 1 input"),
        (20, "y = Relu<alpha=1.0>(x)", "no attribute 'alpha'"),
        (20, "y = Softmax<axis=1.0>(x)", "wrong type"),
        (20, "y = Softmax<axis=3>(x)", r"node 'y' \(Softmax\).*out of range"),
        (20, "y = Unsqueeze(x, n)", "axes must be constant"),
        (20, "y = ConstantOfShape(huge)", "above the limit"),
        (20, "y = Expand(x, negative)", "broadcast|negative"),
        (13, "y = Gelu(x)", "does not exist at opset 13"),
        (6, "y = Add(x, x)", "only from opset 7"),
        (999, "y = Relu(x)", "opset 999 is not supported"),
    ],
)
def test_a_bad_node_is_refused_with_its_reason(tmp_path, opset, body, message):
    text = f"(float[3] x, int64[1] n) => (y) {{ {body} }}"
    with pytest.raises(of.ModelError, match=message):
        load(tmp_path, text, opset, huge=ints([2**30, 2**30]), negative=ints([-1, 3]))


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ("", "y = Range(zero, large, one)"),
        ("", "shape = Unsqueeze(large, first) y = ConstantOfShape(shape)"),
        (f"float[2, {2**36}] x, int64[1, {2**36}] indices", "y = GatherElements(x, indices)"),
    ],
)
def test_a_large_computed_tensor_is_not_built_by_loading_or_compiling(tmp_path, inputs, body):
    constants = {"zero": ints(0), "large": ints(2**36), "one": ints(1), "first": ints([0])}
    graph = load(tmp_path, f"({inputs}) => (y) {{ {body} }}", **constants)
    assert of.compile(graph).graph.outputs[0].shape[-1] == 2**36


def test_stored_data_must_match_its_shape(tmp_path):
    model = parsed(ADD, w=values(3))
    model.graph.initializer[0].dims[0] = 2**36
    with pytest.raises(of.ModelError, match="but has 12"):
        of.load(saved(tmp_path, model))
    model.graph.initializer[0].ClearField("raw_data")
    with pytest.raises(of.ModelError, match="does not hold the values"):
        of.load(saved(tmp_path, model))


def test_a_truncated_file_is_refused(tmp_path):
    path = saved(tmp_path, parsed(ADD, w=values(3)))
    whole = path.read_bytes()
    for size in range(len(whole) - 12):
        path.write_bytes(whole[:size])
        with pytest.raises(of.ModelError):
            of.load(path)


def test_external_data_written_by_onnx(tmp_path):
    path = tmp_path / "model.onnx"
    model = parsed("(float[3] x) => (y) { h = Add(x, w) y = Mul(h, v) }", w=values(3), v=values(3, seed=1))
    onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    assert_matches(of.compile(of.load(path))(values(3)), [2 * values(3) * values(3, seed=1)])
    (tmp_path / "weights.bin").write_bytes(b"\0" * 20)
    with pytest.raises(of.ModelError, match="truncated"):
        of.load(path)


@pytest.mark.parametrize("location", ["../outside.bin", "link.bin", "absolute"])
def test_external_data_stays_within_the_folder(tmp_path, location):
    folder, outside = tmp_path / "model", tmp_path / "outside.bin"
    folder.mkdir()
    outside.write_bytes(values(3).tobytes())
    (folder / "link.bin").symlink_to(outside)
    model = parsed(ADD, w=values(3))
    (tensor,) = model.graph.initializer
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=str(outside) if location == "absolute" else location)
    with pytest.raises(of.ModelError, match="not within the model's folder"):
        of.load(saved(folder, model))
