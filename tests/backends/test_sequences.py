"""The rules for padded sequences hold in programs and in saved files, with dynamic shapes."""

import numpy as np
import onnx
import pytest

import opforge as of
from opforge import ops
from opforge.ops.lengths import bounded_lengths
from opforge.ops.recurrent.cells import GRU_CELL, LSTM_CELL, RNN_CELL
from opforge.ops.recurrent.samples import random_operands
from opforge.ops.sampling import values
from opforge.ops.viterbi import viterbi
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


def taking_lengths(name):
    """A function of x, [B, T, 3], and the lengths."""
    _, _, *weights = random_operands(LSTM_CELL, [1], directions=2)[:6]
    w = values(3, 3)

    def own_cell(x, lengths):
        state = ops.zeros((x.shape[0], 3), dtype="float32", like=x)
        return of.recurrent(lambda x, h, w: (ops.tanh(x + h @ w[0]),) * 2, x, lengths, state, (w,))[0]

    return {
        "lstm": lambda x, lengths: of.lstm(x, lengths, *weights)[2],
        "resets": lambda x, lengths: of.lstm(x, lengths, *weights, resets=x[..., 0] > 1)[0],
        "own cell": own_cell,
        "gradient": lambda x, lengths: of.vjp(lambda x: own_cell(x, lengths), x)[1](x)[0],
        "reversal": of.reverse_sequence,
        "tokens": lambda x, lengths: of.reverse_sequence(ops.argmax(x, 2), lengths),
        "viterbi": lambda x, lengths: viterbi(x, lengths, w, w[0], w[1]),
        "in a branch": lambda x, n: ops.cond(x[0, 0, 0] < 99, lambda: of.reverse_sequence(x, n), lambda: -x)[0],
    }[name]


def refusal(route):
    return pytest.raises(Exception, match="ReverseSequence") if route in FILES else pytest.raises(of.LengthError)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("symbolic", [True, False])
@pytest.mark.parametrize(
    "name", ["lstm", "resets", "own cell", "gradient", "reversal", "tokens", "viterbi", "in a branch"]
)
def test_bad_lengths_fail_a_call(name, symbolic, route):
    function, x, good = taking_lengths(name), values(2, 4, 3), np.array([4, 1])
    run = runner(of.trace(function, *typed(x, good, symbolic=symbolic)), route)
    # These are 2 once cut to 32 bits, which is all that OpenVINO hands to a branch.
    wide = () if name == "in a branch" and route in ("xml", "onnx in openvino") else (2**32 + 2, 2 - 2**32)
    for bad in (5, 5, -1, 2**63 - 1, *wide):
        with refusal(route):
            run(x, np.array([4, bad]))
        assert_matches(run(x, good)[0], function(x, good))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("how", ["computed", "constant", "column", "int32", "uint8"])
def test_bad_lengths_fail_wherever_they_come_from(how, route):
    given = np.array([[4], [1]]) if how == "column" else np.array([4, 1], how if "int" in how else "int64")
    prepare = {"computed": lambda n: n * 2 - 1 - n // 4 * 3, "constant": lambda n: [4, 1]}.get(how, lambda n: n.ravel())

    def function(x, lengths):
        return taking_lengths("lstm")(x, prepare(lengths))

    x = values(2, 4, 3)
    run = runner(of.trace(function, of.TensorType("float32", (2, "T", 3)), *typed(given)), route)
    assert_matches(run(x, given)[0], function(x, given))
    for arguments in [(x[:, :3], given), *[(x, given + np.int64(2**32))] * (how == "column")]:
        with refusal(route):
            run(*arguments)


def test_a_file_checks_the_same_lengths_once(tmp_path):
    def function(x, lengths):
        lengths = bounded_lengths("x", lengths, x.shape[1], x)
        return taking_lengths("lstm")(x, lengths), taking_lengths("viterbi")(x, lengths)

    of.save(of.trace(function, *typed(values(2, 4, 3), np.array([4, 1]), symbolic=True)), tmp_path / "model.onnx")
    assert [node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node].count("ReverseSequence") == 1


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


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("place", ["directly", "in a branch"])
@pytest.mark.parametrize("cell", [GRU_CELL, LSTM_CELL], ids=lambda cell: cell.name)
def test_a_layer_after_a_table_of_positions(cell, place, route):
    """OpenVINO cannot bound the number of steps, and so forgets the number of features when time is padded."""
    table, weights = values(16, 3), random_operands(cell, [1])[2:6]

    def recur(x):
        return getattr(of, cell.name)(x, None, *weights)

    def function(x):
        x = x + ops.slice(table, 0, x.shape[1])
        if place == "directly":
            return recur(x)
        x = ops.pad(x, [(0, 0), (0, x.shape[1]), (0, 0)])
        return ops.cond(ops.sum(x) > 0, lambda: recur(x), lambda: recur(-x))

    run = runner(of.trace(function, of.TensorType("float32", (2, "T", 3))), route)
    for steps in (7, 0, 1):
        assert_matches(run(values(2, steps, 3)), function(values(2, steps, 3)))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("lengths", [None, [2]])
def test_a_constant_state_with_a_symbolic_batch(lengths, route):
    x, _, *operands = random_operands(LSTM_CELL, [2], 4).present

    def function(x):
        return of.lstm(x, lengths, *operands)

    assert_matches(runner(of.trace(function, of.TensorType("float32", ("B", "T", 3))), route)(x), function(x))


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
