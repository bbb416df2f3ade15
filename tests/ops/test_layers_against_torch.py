"""Convolution, pooling, normalisation and scatter_nd against PyTorch, on seeded random geometry."""

import numpy as np
import pytest

import opforge as of
from opforge import ops
from opforge.ops.sampling import values
from opforge.testing import assert_matches

torch = pytest.importorskip("torch")
F = torch.nn.functional


def draw(rng, low, high, count):
    return tuple(rng.integers(low, high + 1, count).tolist())


def check(function, x, expected):
    """Eagerly, and from a graph whose batch and spatial sizes are symbolic."""
    assert_matches(function(x), expected.numpy())
    graph = of.trace(function, of.TensorType(x.dtype, ("N", x.shape[1], *"DHW"[: x.ndim - 2])))
    assert_matches(of.compile(graph)(x), [expected.numpy()])


@pytest.mark.parametrize("seed", range(36))
def test_conv_and_its_transpose(seed):
    rng, rank = np.random.default_rng(seed), seed % 3 + 1
    groups, depth, filters = draw(rng, 1, 3, 3)
    kernel, strides, dilations = (draw(rng, 1, 3, rank) for _ in range(3))
    sizes = draw(rng, 7, 9, rank)
    if seed % 4 == 0:
        depth, filters, strides, sizes = 1, 1, (1,) * rank, draw(rng, *[(300, 310), (23, 26), (13, 14)][rank - 1], rank)
    pads = [draw(rng, 0, 2, 2) for _ in range(rank)]
    x, bias = values(2, groups * depth, *sizes, dtype="float64"), values(groups * filters, dtype="float64")
    ours = {"strides": strides, "dilations": dilations, "groups": groups, "pads": pads}
    theirs = {"stride": strides, "dilation": dilations, "groups": groups}
    flat = [amount for pair in pads[::-1] for amount in pair]

    w = values(groups * filters, depth, *kernel, dtype="float64")
    expected = getattr(F, f"conv{rank}d")(F.pad(torch.tensor(x), flat), torch.tensor(w), torch.tensor(bias), **theirs)
    check(lambda x: ops.conv(x, w, bias, **ours), x, expected)

    w, more = values(groups * depth, filters, *kernel, dtype="float64"), [stride // 2 for stride in strides]
    full = getattr(F, f"conv_transpose{rank}d")(*map(torch.tensor, (x, w, bias)), output_padding=more, **theirs)
    check(lambda x: ops.conv_transpose(x, w, bias, output_padding=more, **ours), x, F.pad(full, [-n for n in flat]))


@pytest.mark.parametrize(("batch", "side", "groups"), [(3, 70, 1), (2, 104, 14), (2, 80, 7), (100, 10, 2)])
def test_conv_too_large_for_one_set_of_columns(batch, side, groups):
    x, w = values(batch, 14, side, side), values(14, 14 // groups, 3, 3)
    assert_matches(ops.conv(x, w, groups=groups), F.conv2d(torch.tensor(x), torch.tensor(w), groups=groups).numpy())


@pytest.mark.parametrize(("mode", "size", "flat"), [("same_upper", 6, (0, 1)), ("same_lower", 6, (1, 0))])
def test_same_padding(mode, size, flat):
    w = values(3, 2, 3)
    for x, padding in ((values(1, 2, size), flat), (values(1, 2, size + 1), (1, 1))):
        expected = F.conv1d(F.pad(torch.tensor(x), padding), torch.tensor(w), stride=2)
        check(lambda x: ops.conv(x, w, strides=2, pads=mode), x, expected)


@pytest.mark.parametrize("seed", range(48))
def test_pooling(seed):
    rng, rank, ceil_mode = np.random.default_rng(seed), seed % 3 + 1, seed % 4 > 0
    kernel, strides, dilations = draw(rng, 1, 4, rank), draw(rng, 1, 4, rank), draw(rng, 1, 2, rank)
    pads = [int(rng.integers(size // 2 + 1)) for size in kernel]
    x = values(2, 2, *draw(rng, 7, 10, rank))
    ours = {"strides": strides, "pads": pads, "ceil_mode": ceil_mode}
    expected = getattr(F, f"max_pool{rank}d")(torch.tensor(x), kernel, strides, pads, dilations, ceil_mode)
    check(lambda x: ops.max_pool(x, kernel, dilations=dilations, **ours), x, expected)
    for count in (False, True):
        expected = getattr(F, f"avg_pool{rank}d")(torch.tensor(x), kernel, strides, pads, ceil_mode, count)
        check(lambda x, count=count: ops.avg_pool(x, kernel, count_pads=count, **ours), x, expected)


def test_a_window_that_starts_past_the_data_is_kept_on_request():
    x = np.array([[[1, 2, 3]]], np.float32)
    arguments = {"strides": 2, "pads": 1, "ceil_mode": True}
    assert ops.max_pool(x, 2, **arguments).tolist() == [[[1, 3]]]
    assert ops.max_pool(x, 2, keep_outside=True, **arguments).tolist() == [[[1, 3, -np.inf]]]
    assert ops.avg_pool(x, 2, keep_outside=True, count_pads=True, **arguments).tolist() == [[[0.5, 2.5, 0]]]


@pytest.mark.parametrize(
    ("shape", "sizes"), [((7,), (3,)), ((3,), (5,)), ((6, 11), (1, 4)), ((6, 8), (3, 4)), ((4, 5, 6), (1, 1, 1))]
)
def test_adaptive_pooling(shape, sizes):
    x = values(2, 3, *shape)
    for name in ("adaptive_avg_pool", "adaptive_max_pool"):
        expected = getattr(F, f"{name}{len(shape)}d")(torch.tensor(x), sizes)
        check(lambda x, name=name: getattr(ops, name)(x, sizes), x, expected)


def test_normalisation():
    x, scale, bias = values(2, 3, 4, 5), values(4, 5), values(4, 5, seed=1)
    expected = F.layer_norm(torch.tensor(x), (4, 5), torch.tensor(scale), torch.tensor(bias), 0.01)
    check(lambda x: ops.layer_norm(x, scale, bias, axis=2, epsilon=0.01), x, expected)
    statistics = [values(3, seed=seed, low=0.1) for seed in range(4)]
    expected = F.batch_norm(*map(torch.tensor, (x, *statistics)), eps=0.01)
    check(lambda x: ops.batch_norm(x, *statistics, epsilon=0.01), x, expected)


def test_scatter_nd():
    x, indices, updates = values(3, 4, 2), np.array([[0, 1], [2, -1]]), values(2, 2)
    expected = torch.tensor(x).index_put(tuple(torch.tensor(indices.T)), torch.tensor(updates))
    check(lambda x: ops.scatter_nd(x, indices, updates), x, expected)
