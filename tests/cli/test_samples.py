"""Generated inputs are ones that the graph accepts, and that would expose a wrong conversion."""

import numpy as np
import pytest

import opforge as of
from opforge import ops
from opforge.checking.samples import generate_case


def generated(function, *types):
    graph = of.trace(function, *[of.TensorType(*type) for type in types])
    return generate_case(of.compile(graph))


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


def test_images_and_sound_have_a_realistic_size():
    filters = np.ones((2, 3, 3, 3), np.float32)
    image = generated(lambda x: ops.conv(x, filters), ("float32", (None, 3, None, None))).inputs["x"]
    assert min(image.shape[2:]) >= 64
    frames = np.ones((2, 1, 10), np.float32)
    sound = generated(lambda x: ops.conv(x[:, None], frames, strides=5), ("float32", (None, None))).inputs["x"]
    assert sound.shape[1] == 16_000


@pytest.mark.parametrize("dtype", ["int64", "float32", "bool"])
def test_a_mask_marks_the_start_of_each_row(dtype):
    mask = generated(lambda attention_mask: attention_mask.astype("float32") * 2, (dtype, (4, None))).inputs
    (mask,) = [x.astype(int) for x in mask.values()]
    assert set(mask.flat) == {0, 1} and (np.diff(mask) <= 0).all() and mask[0].all() and mask[:, 0].all()


def test_ids_are_found_behind_casts_and_adjustments():
    def function(x):
        ids = x.astype("int32")
        return ops.gather(np.zeros((50, 2)), ops.where(ids < 0, ids + 50, ids))

    ids = generated(function, ("float32", (100, None))).inputs["x"]
    assert set(ids.flat) == set(range(50))


def test_lengths_are_found_by_the_mask_that_they_make_or_by_name():
    def masking(x, n):
        return ops.where(ops.arange(x.shape[1], like=x) < n[:, None], x, 0)

    for function in (masking, lambda words, words_lengths: words / words_lengths[:, None].astype("float32")):
        x, lengths = generated(function, ("float32", ("B", "T")), ("int64", ("B",))).inputs.values()
        assert lengths.max() == x.shape[1] > lengths.min() > 0


def test_a_one_hot_code_gets_all_its_classes():
    x = generated(lambda x: x[..., None] == np.arange(20), ("int64", (100, None))).inputs["x"]
    assert set(x.flat) == set(range(20))


def test_a_size_that_is_the_product_of_others_does_not_shrink_them():
    case = generated(lambda labels, x: labels + x.reshape(-1), ("float32", (None,)), ("float32", (None, None)))
    assert min(case.inputs["x"].shape) > 1
