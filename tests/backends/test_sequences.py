"""The rules for padded sequences hold in programs and in saved files, with dynamic shapes."""

import numpy as np
import onnx
import pytest

import opforge as of
from opforge import ops
from opforge.ops.recurrent.cells import GRU_CELL, LSTM_CELL, RNN_CELL
from opforge.ops.recurrent.samples import random_operands
from opforge.testing import assert_matches
from tests.backends.routes import FILES, PROGRAMS, ROUTES, runner, typed

LAYERS = {
    "bigru": (GRU_CELL, 2, {}),
    "reversed gru": (GRU_CELL, 1, {"reverse": True, "reset_after": False, "seq_axis": 0}),
    "bilstm": (LSTM_CELL, 2, {}),
    "time-major lstm": (LSTM_CELL, 1, {"seq_axis": 0}),
    "birnn": (RNN_CELL, 2, {}),
    "reversed relu rnn": (RNN_CELL, 1, {"reverse": True, "activation": "relu"}),
}


def layer(name, ragged=True):
    """A function of x, lengths and the initial states, its graph, and a maker of its inputs."""
    cell, directions, options = LAYERS[name]
    seq_axis = options.get("seq_axis", 1)
    weights = random_operands(cell, [1], directions=directions)[2:6]

    def function(x, lengths, *states):
        return getattr(of, cell.name)(x, lengths if ragged else None, *weights, *states, **options)

    def inputs(lengths, steps):
        x, lengths, *rest = random_operands(cell, lengths, steps, directions=directions, seq_axis=seq_axis).present
        if ragged:
            x.swapaxes(0, 1 - seq_axis)[np.arange(steps) >= lengths[:, None]] = np.nan
        return x, lengths, *rest[4:]

    x = of.TensorType("float32", ("B", "T", 3) if seq_axis else ("T", "B", 3))
    states = [of.TensorType("float32", (directions, "B", 5))] * len(cell.states)
    return function, of.trace(function, x, of.TensorType("int64", ("B",)), *states), inputs


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("ragged", [True, False])
@pytest.mark.parametrize("name", LAYERS)
def test_recurrent_layers(name, ragged, route):
    function, graph, inputs = layer(name, ragged)
    run = runner(graph, route)
    for lengths, steps in (([5, 0, 2, 1], 5), ([], 3), ([3], 7), ([0, 0], 0), ([0, 0], 2), ([], 0), ([1, 2], 2)):
        assert_matches(run(*inputs(lengths, steps)), function(*inputs(lengths, steps)))


@pytest.mark.parametrize("route", ROUTES)
def test_programs_refuse_bad_lengths_and_files_clamp_them(route):
    function, graph, inputs = layer("bilstm")
    reversal = of.trace(of.reverse_sequence, *[value.type for value in graph.inputs[:2]])
    x, lengths, *states = inputs([4, 0, 2], 4)
    for graph_, expected, rest in (
        (graph, function(x, lengths, *states), states),
        (reversal, [of.reverse_sequence(x, lengths)], []),
    ):
        run = runner(graph_, route)
        if route in FILES:
            assert_matches(run(x, np.array([9, -3, 2]), *rest), expected)
        else:
            for bad in (5, -1, 2**32 + 2):
                with pytest.raises(of.LengthError, match="row 1"):
                    run(x, np.array([4, bad, 2]), *rest)


@pytest.mark.parametrize("backend", PROGRAMS)
def test_computed_sizes_may_turn_out_0(backend):
    weights = random_operands(LSTM_CELL, [1])[2:6]

    def function(x, lengths):
        return *of.lstm(x[2:, 3:], None, *weights), *of.lstm(x[2:, 3:], lengths[2:], *weights)

    graph = of.trace(function, of.TensorType("float32", ("B", "T", 3)), of.TensorType("int32", ("B",)))
    program = of.compile(graph, backend)
    for rows, steps in ((2, 5), (4, 3), (3, 5), (1, 1)):
        x, lengths = np.ones((rows, steps, 3), np.float32), np.full(rows, max(steps - 4, 0), np.int32)
        assert_matches(program(x, lengths), function(x, lengths))


@pytest.mark.parametrize("route", ["xml", "onnx"])
def test_an_empty_batch_with_weights_as_inputs(route):
    x, _, *weights = random_operands(GRU_CELL, [])[:6]
    types = of.TensorType("float32", ("B", "T", 3)), *typed(*weights)
    graph = of.trace(lambda x, *weights: of.gru(x, None, *weights), *types)
    assert_matches(runner(graph, route)(x, *weights), of.gru(x, None, *weights))


@pytest.mark.parametrize("route", ROUTES)
def test_token_ids_are_reversed_exactly(route):
    def function(ids, lengths):
        return of.reverse_sequence(ids, lengths), of.reverse(ops.astype(ids, "int32"), 1)

    ids, lengths = 2**30 + np.arange(12).reshape(3, 4), np.array([4, 0, 3], np.int32)
    graph = of.trace(function, of.TensorType("int64", ("B", "T")), of.TensorType("int32", ("B",)))
    assert_matches(runner(graph, route)(ids, lengths), function(ids, lengths))


@pytest.mark.parametrize(("ragged", "directions"), [(True, [b"forward"] * 2), (False, [b"bidirectional"])])
def test_layers_stay_fused_nodes_with_constant_weights(ragged, directions, tmp_path):
    of.save(layer("bigru", ragged)[1], tmp_path / "gru.onnx")
    graph = onnx.load(tmp_path / "gru.onnx").graph
    nodes = [node for node in graph.node if node.op_type == "GRU"]
    assert [onnx.helper.get_node_attr_value(node, "direction") for node in nodes] == directions
    constants = {tensor.name for tensor in graph.initializer}
    assert all(constants.issuperset(node.input[1:4]) and bool(node.input[4]) == ragged for node in nodes)
