"""Fluid programs with ragged inputs. Their results are compared with Paddle's in test_operators.py."""

from pathlib import Path

import numpy as np
import pytest

import opforge as of
from opforge.ops.viterbi import VITERBI, viterbi
from opforge.testing import assert_matches

DATA = Path(__file__).parents[1] / "data" / "paddle"
TAGGER = DATA / "legacy_ragged_tagger"


def test_a_ragged_input_is_padded_and_has_lengths():
    graph = of.load(TAGGER)
    assert repr(graph.inputs) == "(x0: int64[B, T, 1], x0_lengths: int64[B])"
    assert [str(value.type) for value in graph.outputs] == ["float32[B, T, 8]", "int64[B, T, 1]"]


def test_a_pair_of_directions_and_their_products_become_one_layer():
    nodes = of.load(TAGGER).nodes
    assert [node.inputs[2].shape for node in nodes if node.op == "gru"] == [(2, 12, 5), (2, 12, 8)]
    assert [node.op for node in nodes if node.op in ("matmul", "concat", "argwhere")] == ["matmul"]


def test_every_recurrence_is_a_layer():
    used = [node.op for node in of.load(DATA / "legacy_ragged_recurrent").walk()]
    assert [used.count(op) for op in ("gru", "lstm", "recurrent", "scan")] == [2, 2, 4, 0]


@pytest.mark.parametrize("name", ["tagger", "recurrent", "sequences"])
def test_padding_never_reaches_a_result(name):
    folder = DATA / f"legacy_ragged_{name}"
    recorded, graph = dict(np.load(folder / "io.npz")), of.load(folder)
    inputs = {value.name: recorded[f"1/in/{value.name}"] for value in graph.inputs}
    for key in [key for key in inputs if f"{key}_lengths" in inputs]:
        x = np.concatenate([inputs[key], inputs[key][:, :2]], 1)
        x[np.arange(x.shape[1]) >= inputs[f"{key}_lengths"][:, None]] = np.nan if x.dtype.kind == "f" else -99
        inputs[key] = x
    for position, result in enumerate(of.compile(graph).run(inputs).values()):
        expected = recorded[f"1/out/{position}"]
        if result.shape != expected.shape:
            expected = np.concatenate([expected, np.zeros_like(expected[:, :2])], 1)
        assert_matches(result, expected)


@pytest.mark.parametrize("backend", ["native", "onnxruntime", "openvino"])
def test_empty_rows_and_wrong_lengths(backend):
    recorded, program = np.load(TAGGER / "io.npz"), of.compile(of.load(TAGGER), backend)
    ids, tags = recorded["0/in/x0"], recorded["0/out/1"]
    np.testing.assert_array_equal(program(ids, [5, 0])[1], tags * [[[1]], [[0]]])
    assert program(ids[:, :0], [0, 0])[1].shape == (2, 0, 1)
    assert program(ids[:0], np.zeros(0, np.int64))[1].shape == (0, 5, 1)
    with pytest.raises(of.LengthError, match="row 1"):
        program(ids, [5, 6])


@pytest.mark.parametrize(
    ("variable", "change", "message"),
    [
        ("x0", lambda v: setattr(v.type.dense, "lod_level", 2), "of several levels are not supported: 'x0'"),
        ("x0", lambda v: setattr(v.type.dense, "lod_level", 0), "Input: must be one ragged .* got a dense tensor"),
        ("gru_0.tmp_1", lambda v: setattr(v, "name", "x0_lengths"), "need the name 'x0_lengths', which is taken"),
    ],
)
def test_declarations_that_cannot_be_followed(edited, variable, change, message):
    folder = edited("paddle/legacy_ragged_tagger", lambda b: change(next(v for v in b.variables if v.name == variable)))
    with pytest.raises(of.ModelError, match=message):
        of.load(folder)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_decoding_kernel_on_ties_infinities_and_threads(dtype):
    random = np.random.default_rng(0)
    emissions, transitions = (random.integers(-2, 3, shape).astype(dtype) for shape in ((7, 30, 37), (39, 37)))
    transitions[random.random(transitions.shape) < 0.3] = -np.inf
    emissions[0, 4, 9] = np.nan
    operands = emissions, np.array([30, 0, 1, 2, 17, 30, 29]), transitions[2:], transitions[0], transitions[1]
    with of.core.threads.using_threads(2):
        np.testing.assert_array_equal(viterbi(*operands), VITERBI.reference(*operands))
