"""Generated inputs are ones that the graph accepts, and that would expose a wrong conversion."""

import numpy as np
import pytest

import opforge as of
from opforge import ops
from opforge.cli.differences import difference
from opforge.cli.samples import generate_cases


def generated(function, *types):
    graph = of.trace(function, *[of.TensorType(*type) for type in types])
    return generate_cases(of.compile(graph), 1)[0]


def test_lengths_fit_their_axis_and_differ():
    case = generated(
        lambda x, n: of.reverse_sequence(x, n.reshape(-1).astype("int64"), seq_axis=0, batch_axis=1),
        ("float32", (None, None)),
        ("int32", (None, 1)),
    )
    x, lengths = case.inputs.values()
    assert lengths.max() == len(x) > lengths.min() and len(lengths) == x.shape[1] > 1


def test_ids_cover_their_table():
    ids = generated(lambda ids: ops.gather(np.zeros((50, 2)), ids), ("int64", (100, None))).inputs["ids"]
    assert (ids.min(), ids.max()) == (0, 49)


@pytest.mark.parametrize(
    ("function", "accepts"),
    [
        (lambda x: x.reshape(-1, 48), lambda size: size % 48 == 0),
        (lambda x: x[15_999], lambda size: size >= 16_000),
        (lambda x: x[::2].reshape(3000), lambda size: size in (5999, 6000)),
        (lambda x: x + np.ones(1000, np.float32), lambda size: size == 1000),
    ],
)
def test_sizes_meet_the_graphs_conditions(function, accepts):
    assert accepts(len(generated(function, ("float32", (None,))).inputs["x"]))


def test_sizes_suit_the_branches():
    def function(x, y, rate):
        return ops.cond(rate == 16_000, lambda: ops.concat([x[:, 700:701], y.T], 1), lambda: x)

    x, y, rate = generated(function, ("float32", (None, None)), ("float32", (2, None)), ("int64", ())).inputs.values()
    assert rate == 16_000 and len(x) == y.shape[1]


def test_a_shape_input_fits_its_tensor():
    x, shape = generated(
        lambda x, shape: of.reshape(x, shape), ("float32", (None, None, 4)), ("int64", (2,))
    ).inputs.values()
    assert shape.prod() == x.size


def test_values_are_positive_where_others_give_nan():
    assert np.isfinite(generated(lambda x: ops.log(x), ("float32", (None, 9))).outputs["output_0"]).all()


def test_impossible_inputs_are_reported():
    with pytest.raises(of.ArgumentError, match="found no input sizes"):
        generated(lambda x: (x.reshape(4), x.reshape(5)), ("float32", (None,)))
    with pytest.raises(of.ArgumentError, match="rank is unknown"):
        generated(lambda x: x + 1, ("float32", None))


@pytest.mark.parametrize(
    ("actual", "expected", "acceptable"),
    [
        ([np.nan, np.inf, 1.00001], [np.nan, np.inf, 1.0], True),
        ([np.nan], [1.0], False),
        ([np.inf], [-np.inf], False),
        ([1000.01, 0.01], [1000.0, 0.0], True),
        ([1.01], [1.0], False),
        ([2**62 + 1], [2**62], False),
        ([True], [False], False),
        (3, 3, True),
        ([], [], True),
    ],
)
def test_differences(actual, expected, acceptable):
    assert difference("y", np.array(actual), np.array(expected)).acceptable == acceptable
