"""GRU, LSTM and RNN with unequal lengths and symbolic sizes, which no node test has."""

import numpy as np
import onnx
import pytest

import opforge as of
from opforge.ops.sampling import ints, values
from opforge.testing import assert_matches
from tests.readers.onnx.building import BACKENDS, assert_runs_like_onnx_runtime, by_onnx_runtime, parsed, saved

GATES = {"GRU": 3, "LSTM": 4, "RNN": 1}
DIRECTIONS = ("forward", "reverse", "bidirectional")


def layer(folder, kind, direction, attributes="", *, steps="T", peepholes=False, layout=0):
    """The file, and time-major inputs for it."""
    count, states = 1 + (direction == "bidirectional"), ["h", "c"][: 1 + (kind == "LSTM")]
    width = GATES[kind] * 4
    weights = {"w": values(count, width, 2), "r": values(count, width, 4) / 4, "b": values(count, 2 * width)}
    weights |= {"p": values(count, 12)} if peepholes else {}
    x, state = (f"B, {steps}", f"B, {count}") if layout else (f"{steps}, B", f"{count}, B")
    declared = ", ".join(f"float[{state}, 4] {name}" for name in states)
    results = ", ".join(["y", *[f"final_{name}" for name in states]])
    text = f"""(float[{x}, 2] x, int32[B] lengths, {declared}) => ({results}) {{
        {results} = {kind}<hidden_size=4, direction="{direction}", layout={layout}{attributes and ", "}{attributes}>(
            x, w, r, b, lengths, {", ".join(states + ["p"] * peepholes)})
    }}"""
    inputs = [values(5, 3, 2), ints([5, 1, 3], "int32"), *[values(count, 3, 4, seed=i) for i in range(len(states))]]
    return saved(folder, parsed(text, **weights)), inputs


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    ("kind", "attributes", "fused"),
    [("GRU", "", "gru"), ("GRU", "linear_before_reset=1", "gru"), ("LSTM", "", "lstm"), ("RNN", "", "rnn")],
)
def test_usual_layers_are_fused_in_both_layouts(tmp_path, kind, attributes, fused, direction):
    path, inputs = layer(tmp_path, kind, direction, attributes)
    backends = BACKENDS if direction == "bidirectional" else ("native",)
    graph = assert_runs_like_onnx_runtime(path, inputs, backends=backends)
    (node,) = (node for node in graph.nodes if node.op == fused)
    assert all(weight.constant is not None for weight in node.inputs[2:6])

    # ONNX Runtime has no batch-major layout, so its time-major results are transposed.
    y, *states = by_onnx_runtime(path, inputs)
    graph = of.load(layer(tmp_path, kind, direction, attributes, layout=1)[0])
    assert fused in [node.op for node in graph.nodes]
    results = of.compile(graph)(*[x.swapaxes(0, 1) if x.ndim == 3 else x for x in inputs])
    assert_matches(results, [y.transpose(2, 0, 1, 3), *[state.swapaxes(0, 1) for state in states]])


VARIANTS = [
    ("LSTM", "", True),
    ("LSTM", "clip=0.7", True),
    ("LSTM", "input_forget=1", False),
    ("LSTM", 'activations=["Sigmoid", "Relu", "Tanh", "Sigmoid", "Tanh", "Softsign"]', False),
    ("GRU", "clip=0.7", False),
    (
        "GRU",
        'linear_before_reset=1, activations=["HardSigmoid", "Tanh", "Sigmoid", "LeakyRelu"],'
        "activation_alpha=[0.3, 0.1], activation_beta=[0.4]",
        False,
    ),
    ("RNN", 'activations=["Relu", "Tanh"]', False),
]


@pytest.mark.parametrize(("kind", "attributes", "peepholes"), VARIANTS)
def test_other_variants_are_fused_cells(tmp_path, kind, attributes, peepholes):
    graph = assert_runs_like_onnx_runtime(*layer(tmp_path, kind, "bidirectional", attributes, peepholes=peepholes))
    assert "recurrent" in [node.op for node in graph.nodes]


@pytest.mark.parametrize(("kind", "attributes", "peepholes"), VARIANTS)
def test_a_variant_is_written_back_as_its_node(tmp_path, kind, attributes, peepholes):
    path, (x, lengths, *states) = layer(tmp_path, kind, "bidirectional", attributes, peepholes=peepholes)
    of.save(of.load(path), written := tmp_path / "written.onnx")
    operators = {node.op_type for node in onnx.load(written).graph.node}
    assert kind in operators and operators.isdisjoint({"If", "Loop"})
    inputs = [x, lengths, *states]
    assert_matches(by_onnx_runtime(written, inputs), by_onnx_runtime(path, inputs))
    y, *finals = by_onnx_runtime(written, [x[:0], lengths * 0, *states])
    assert not y.size
    assert_matches(finals, states, exact=True)


def test_other_backends_run_a_variant(tmp_path):
    assert_runs_like_onnx_runtime(*layer(tmp_path, "LSTM", "reverse", peepholes=True), backends=BACKENDS)


@pytest.mark.parametrize("peepholes", [False, True])
def test_lengths_follow_our_rules(tmp_path, peepholes):
    path, (x, _, h, c) = layer(tmp_path, "LSTM", "forward", peepholes=peepholes)
    program = of.compile(of.load(path))
    x[:, 1] = np.nan
    y, *states = program(x, [5, 0, 3], h, c)
    assert not y[:, :, 1].any()
    assert_matches([state[:, 1] for state in states], [h[:, 1], c[:, 1]], exact=True)
    with pytest.raises(of.LengthError, match="row 2"):
        program(x, [5, 0, 6], h, c)


def test_an_unknown_activation_is_refused(tmp_path):
    with pytest.raises(of.ModelError, match="activation 'Affine' is not supported"):
        of.load(layer(tmp_path, "RNN", "forward", 'activations=["Affine"]')[0])
