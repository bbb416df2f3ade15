"""References that are more than a NumPy call, against PyTorch."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional

from opforge import ops
from opforge.ops.sampling import ints, values
from opforge.testing import assert_matches

INDICES = ints([[2, 0], [1, 1], [3, 0]])
PAIRS = {
    "erf": (ops.erf, torch.erf),
    "sigmoid": (ops.sigmoid, torch.sigmoid),
    "relu": (ops.relu, torch.relu),
    "silu": (ops.silu, functional.silu),
    "gelu": (ops.gelu, functional.gelu),
    "elu": (ops.elu, functional.elu),
    "softplus": (ops.softplus, functional.softplus),
    "hard_swish": (ops.hard_swish, lambda x: x * functional.relu6(x + 3) / 6),
    "hard_sigmoid": (ops.hard_sigmoid, lambda x: functional.relu6(x + 3) / 6),
    "leaky_relu": (ops.leaky_relu, functional.leaky_relu),
    "softmax": (lambda x: ops.softmax(x, 0), lambda x: x.softmax(0)),
    "log_softmax": (ops.log_softmax, lambda x: x.log_softmax(-1)),
    "mean": (lambda x: ops.mean(x, 1), lambda x: x.mean(1)),
    "any": (lambda x: ops.any(x > 5, 1), lambda x: (x > 5).any(1)),
    "all": (lambda x: ops.all(x > -5, 0), lambda x: (x > -5).all(0)),
    "clip": (lambda x: ops.clip(x, -1, 2), lambda x: x.clamp(-1, 2)),
    "stack": (lambda x: ops.stack([x, -x], -2), lambda x: torch.stack([x, -x], -2)),
    "unstack": (lambda x: ops.unstack(x, 1)[2], lambda x: x.unbind(1)[2]),
    "take": (lambda x: ops.take(x, INDICES), lambda x: x.take(torch.tensor(INDICES))),
    "take_along_axis": (lambda x: ops.take_along_axis(x, INDICES), lambda x: x.gather(1, torch.tensor(INDICES))),
    "scatter_add": (
        lambda x: ops.scatter_add(x, [2, 0, 2], x),
        lambda x: x.index_add(0, torch.tensor([2, 0, 2]), x),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_against_pytorch(name):
    x = values(3, 4, dtype="float64", low=-7, high=7)
    ours, theirs = PAIRS[name]
    assert_matches(ours(x), theirs(torch.tensor(x)).numpy())


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad_against_numpy(mode):
    x, widths = values(1, 4), ((2, 1), (7, 3))
    assert_matches(ops.pad(x, widths, mode=mode), np.pad(x, widths, mode))


def test_erf_has_full_precision():
    x = np.concatenate([np.linspace(-7, 7, 4001), [1e-300, np.inf, np.nan]])
    np.testing.assert_allclose(ops.erf(x), [math.erf(value) for value in x], rtol=1e-15)
