"""The native backend's rewrites and bound runners give what the eager calls give."""

import numpy as np
import pytest

import opforge as of
from opforge import ops
from opforge.ops.sampling import ints, values
from opforge.testing import assert_matches

STATISTICS = [values(6, seed=seed, low=0.5) for seed in range(4)]


def compiled_operators(function, *inputs):
    """Check `function` at fixed and at symbolic sizes, and return the operators that run."""
    for shapes in ([x.shape for x in inputs], [("N", *x.shape[1:]) for x in inputs]):
        graph = of.trace(function, *[of.TensorType(x.dtype, shape) for x, shape in zip(inputs, shapes, strict=True)])
        program, expected = of.compile(graph), function(*inputs)
        results = program(*inputs)
        assert_matches(results, expected if isinstance(expected, tuple) else [expected])
        assert not any(np.shares_memory(y, x) for y in results for x in inputs)
    return [node.op for node in program.graph.nodes]


@pytest.mark.parametrize(
    ("layer", "name"),
    [
        (lambda x: ops.conv(x, values(6, 2, 3, 2), groups=2, pads=1), "conv"),
        (lambda x: ops.conv(x, values(6, 4, 1, 1), values(6)), "conv"),
        (lambda x: ops.conv_transpose(x, values(4, 3, 3, 2), values(6), groups=2, strides=2), "conv_transpose"),
        (lambda x: ops.conv_transpose(x, values(4, 3, 3, 2), groups=2, dilations=2, pads=((3, 1), 0)), "conv"),
        (lambda x: ops.conv_transpose(x, values(4, 6, 2, 2), dilations=2, output_padding=1), "conv"),
        (lambda x: ops.conv_transpose(x, values(4, 6, 2, 2), pads=2), "conv_transpose"),
    ],
)
def test_bias_and_batch_norm_fold_into_the_filters(layer, name):
    def model(x):
        return ops.batch_norm(layer(x) + values(6, 1, 1), *STATISTICS)

    assert compiled_operators(model, values(2, 4, 5, 6)) == [name]


def test_what_cannot_be_folded_stays():
    def model(x):
        shared, other = ops.conv(x, values(6, 4, 1)), ops.conv(x, values(6, 4, 1, seed=1))
        return ops.batch_norm(shared, *STATISTICS), shared, other + values(6)

    assert compiled_operators(model, values(2, 4, 6)) == ["conv", "conv", "batch_norm", "add"]


@pytest.mark.parametrize("indices", [2, -1, [[1, 2]], [1, 3, 2], [2, 2], [-2, -1]])
def test_constant_indices(indices):
    operators = compiled_operators(lambda x: ops.take(x, ints(indices), axis=-2), values(2, 4, 3))
    assert ("take" not in operators) == (indices in (2, [[1, 2]]))


def test_constant_indices_are_still_checked():
    vector = of.TensorType("float32", ("N",))
    for function in (lambda x: ops.take(x, ints([2, 3]), axis=0), lambda x: ops.scatter_nd(x, [[3]], values(1))):
        program = of.compile(of.trace(function, vector))
        assert_matches(program(values(4)), [function(values(4))])
        with pytest.raises(of.OpforgeError, match="index 3 is outside"):
            program(values(3))


@pytest.mark.parametrize(
    "rows", [[[0, 1], [0, 2], [1, 1], [1, 2]], [[0, 1], [1, 1], [0, 2], [1, 2]], [[1, -1]], [[1, 2], [0, 1]], [[1]]]
)
def test_scatter_to_constant_coordinates(rows):
    updates = values(len(rows), *(4, 3)[len(rows[0]) - 1 :], seed=1)
    compiled_operators(lambda x: ops.scatter_nd(x, ints(rows), updates), values(2, 4, 3))


def test_only_transposes_of_unit_axes_become_reshapes():
    x = values(2, 1, 3)
    assert compiled_operators(lambda x: ops.transpose(x, (1, 0, 2)), x) == ["reshape"]
    assert compiled_operators(lambda x: ops.transpose(x, (-1, 1, 0)), x) == ["transpose"]


def test_padding_keeps_the_sign_of_zero():
    graph = of.trace(lambda x: ops.pad(x, [(1, 0)], value=-0.0), of.TensorType("float32", (2,)))
    assert np.signbit(of.compile(graph)(values(2))[0][0])
