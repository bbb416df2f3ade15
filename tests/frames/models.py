"""A small streaming model with a state of its own, and one of whole signals."""

import numpy as np

import opforge as of
from opforge import ops

_random = np.random.default_rng(0)
FILTERS, W_IH, W_HH, TABLE = (
    _random.standard_normal(s, np.float32) / 2 for s in ((4, 4, 3), (1, 24, 4), (1, 24, 8), (5, 8))
)
STATES = {"h": "output_1"}


def step(x, token, h):
    y, h = of.gru(ops.tanh(x), None, W_IH, W_HH, h0=h)
    return ops.sin(y) + ops.gather(TABLE, token), h


def step_graph(rows=1, steps=3):
    types = ("float32", (rows, steps, 4)), ("int64", ()), ("float32", (1, rows, 8))
    return of.trace(step, *[of.TensorType(*type) for type in types])


def whole(x):
    return of.gru(ops.transpose(ops.conv(x, FILTERS, pads=[(2, 0)]), (0, 2, 1)), None, W_IH, W_HH)[0]


def whole_graph():
    return of.trace(whole, of.TensorType("float32", ("B", 4, "T")))


def signal(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)
