"""Every operator on array-api-strict, which allows only what the standard promises and has devices of its own."""

import dataclasses
import math

import array_api_strict as xp
import numpy as np
import pytest

import opforge as of
from opforge import ops
from opforge.core.dtypes import is_half, is_inexact
from opforge.core.operator import registry
from opforge.ops.recurrent.cells import LSTM_CELL
from opforge.ops.recurrent.samples import random_operands
from opforge.ops.sampling import values
from opforge.testing import assert_matches
from opforge.testing.checks import reference_results, sample_function

HOST, DEVICE, NARROW = xp.Device("CPU_DEVICE"), xp.Device("device1"), xp.Device("no_x64")
OPERATORS = dict(registry)
# A shape or a branch depends on the data of these.
NEED_HOST_DATA = {"cond", "loop", "reshape_dynamic", "size_carrier", "sum_to_shape", "while_loop"}

# The gradient of a recurrent layer runs its two other operators. That of an int8 layer is an error.
DIFFERENTIABLE = [
    name
    for name, op in OPERATORS.items()
    if op.gradient and not name.endswith(("_backward", "_training", "int8_layer"))
]


def put(x, device=DEVICE):
    return xp.asarray(np.array(x), device=device)


def get(x, device=DEVICE):
    assert x.device == device
    return np.asarray(x.to_device(HOST))


def standard_samples(op):
    """The standard has no half precision."""
    for sample in op.samples():
        half = any(is_half(x.dtype) for x in sample.inputs) or sample.keywords.get("dtype") == "float16"
        if sample.inputs and not half:
            yield sample


# A layer's training operator has the samples of its backward one, and they run both.
@pytest.mark.parametrize("name", [name for name in OPERATORS if not name.endswith("_training")])
def test_samples_match_the_reference_and_stay_on_their_device(name):
    op = OPERATORS[name]
    device = HOST if name in NEED_HOST_DATA else DEVICE
    for sample in standard_samples(op):
        function = sample_function(op, sample)
        if sample.error is None:
            results = function(*[put(x, device) for x in sample.inputs])
            assert_matches([get(y, device) for y in results], reference_results(op, sample))
        else:
            with pytest.raises(sample.error) as caught:
                function(*[put(x, HOST) for x in sample.inputs])
            assert sample.match in str(caught.value)


@pytest.mark.parametrize("name", [name for name in DIFFERENTIABLE if name not in NEED_HOST_DATA])
def test_gradients_match_those_on_numpy(name):
    op = OPERATORS[name]
    samples = [s for s in standard_samples(op) if s.error is None and any(is_inexact(x.dtype) for x in s.inputs)]
    for sample in samples[:2]:
        results, pullback = of.vjp(sample_function(op, sample), *sample.inputs)
        seeds = [values(*y.shape, dtype=y.dtype) for y in results]
        _, on_device = of.vjp(sample_function(op, sample), *map(put, sample.inputs))
        found = [get(g) for g in on_device([put(seed) for seed in seeds]) if g is not None]
        assert_matches(found, [g for g in pullback(seeds) if g is not None])


def test_created_arrays_follow_like():
    like = put([1.0])
    assert get(ops.arange(2, 7, 2, like=like)).tolist() == [2, 4, 6]
    assert get(ops.shape_of(like)).tolist() == [1]
    assert get(ops.zeros((1, 2), like=like)).tolist() == [[0, 0]]


@pytest.mark.parametrize("lengths", [[3, 0], np.array([3, 0], np.uint8), put([3, 0], HOST), put([3, 0])])
def test_lengths_may_be_anywhere(lengths):
    assert get(of.reverse_sequence(put([[1, 2, 3], [4, 5, 6]]), lengths)).tolist() == [[3, 2, 1], [4, 5, 6]]


def test_host_lengths_and_indices_are_checked():
    x = put([[1, 2, 3], [4, 5, 6]])
    with pytest.raises(of.LengthError, match="row 1"):
        of.reverse_sequence(x, put([1, 2**32 + 2], HOST))
    with pytest.raises(of.BoundsError, match="index 2"):
        ops.take(x, [2], axis=0)


@pytest.mark.parametrize("bad", [5, -1, 2**32 + 2])
def test_a_bad_length_on_a_device_gives_nan_in_its_row(bad):
    x, good, *weights = random_operands(LSTM_CELL, [4, 2], 4, directions=2)[:6]

    def results(x, lengths, *weights):
        def function(x):
            y, h, c = of.lstm(x, lengths, *weights)
            return of.reverse_sequence(x, lengths), y, ops.moveaxis(h, 1, 0), ops.moveaxis(c, 1, 0)

        outputs, pullback = of.vjp(function, x)
        return *outputs, *pullback(tuple(map(ops.ones_like, outputs)))

    found = map(get, results(*map(put, (x, [bad, 2], *weights))))
    for result, expected in zip(found, results(x, good, *weights), strict=True):
        assert np.isnan(result[0]).all()
        assert_matches(result[1], expected[1])


def test_a_device_without_64_bit_types():
    operands = random_operands(LSTM_CELL, [4, 0, 2])
    moved = [operand if operand is operands.lengths else put(operand, NARROW) for operand in operands]
    assert_matches([get(y, NARROW) for y in of.lstm(*moved)], of.lstm(*operands))
    x = put(np.array([[1, 2, 3]], np.int32), NARROW)
    assert get(of.reverse_sequence(x, put(np.array([2**32 - 1], np.uint32), NARROW)), NARROW).max() == -(2**31)
    with pytest.raises(of.ArgumentError, match="does not fit int32"):
        ops.full((1,), 2**40, like=x)


def test_mixing_is_refused():
    a = put([1.0, 0, 0])
    with pytest.raises(of.ArgumentError, match=r"one device, but b is on .*device2"):
        of.cross(a, put([1.0, 0, 0], xp.Device("device2")))
    with pytest.raises(of.DTypeError, match="one array library"):
        of.cross(a, np.ones(3))
    with pytest.raises(of.ArgumentError, match="needed on the host"):
        of.reshape(a, put([3, 1]))


def test_out():
    x = put([[1, 2, 3]])
    assert of.reverse_sequence(x, [2], out=x) is x
    assert get(x).tolist() == [[2, 1, 3]]
    with pytest.raises(of.ShapeError, match="out must be"):
        of.reverse_sequence(x, [2], out=put([[1, 2]]))
    with pytest.raises(of.ArgumentError, match="out must be on"):
        of.reverse_sequence(x, [2], out=put([[1, 2, 3]], HOST))


def test_reverse_gives_a_new_contiguous_array():
    x = xp.asarray(np.asfortranarray(values(3, 4)))
    y = np.asarray(of.reverse(x, 0))
    assert y.flags.c_contiguous and not np.shares_memory(y, np.asarray(x))


def test_scatter_add_keeps_nan_and_large_values_to_their_own_index():
    indices, updates = [2, 0, 1, 2, -1, 2, 2], [1.0, math.nan, 1e30, 2.0, 3.0, 4.0, 5.0]
    found = get(ops.scatter_add(put(np.ones(5)), put(indices), put(updates)))
    np.testing.assert_array_equal(found, [math.nan, 1e30, 13, 1, 4])


def test_erf_at_the_edges():
    points = [-math.inf, -7.0, -0.3, 0.0, 1e-9, 2.5, math.inf, math.nan]
    assert_matches(get(ops.erf(put(points))), np.array([math.erf(x) for x in points]))


def test_an_operator_without_a_decomposition_runs_only_on_the_host():
    # Unregistered, and named like a primitive, whose implementation it must not get.
    op = of.Operator("negative", lambda x: x, np.sort)
    assert get(op(put([3, 1, 2], HOST)), HOST).tolist() == [1, 2, 3]
    with pytest.raises(of.ArgumentError, match="no decomposition"):
        op(put([3, 1, 2]))
    doubling = dataclasses.replace(op, reference=lambda x: x * 2, decompose=lambda x: ops.add(x, x))
    assert get(doubling(put([3, 1]))).tolist() == [6, 2]
