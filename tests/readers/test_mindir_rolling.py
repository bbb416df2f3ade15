"""Steps are rolled up only where they are a layer's, and the results never change."""

import numpy as np
import pytest

import opforge as of
from opforge import ops
from opforge.readers.mindir.rolling import with_layers
from opforge.testing import assert_matches

STEPS, ROWS, WIDTH = 4, 3, 3
# What keeps the steps from being those of one layer.
FAULTS = ("gates", "formula", "weights", "order", "state", "bound", "padding")
# What does not.
VARIANTS = ("plain", "fewer steps", "middle state", "batch first", "shared state", "stack reversed")


def unrolled(change, is_masked):
    def run(x, h, lengths, w_ih, w_hh, b_ih, b_hh):
        limit = ops.transpose(ops.broadcast_to(lengths, (WIDTH, ROWS)))
        h = h[:1] if change == "shared state" else h
        outputs, states = [], []
        for t in range(STEPS - (change == "fewer steps")):
            read = t ^ 1 if change == "order" else t
            step = ops.gather(ops.transpose(x, (1, 0, 2)), read, 1) if change == "batch first" else ops.gather(x, read)
            matrix = w_ih if change == "weights" and t % 2 else w_hh
            x_reset, x_update, x_new = ops.split(step @ w_ih.mT + b_ih, 3, 1)
            h_reset, h_update, h_new = ops.split(h @ matrix.mT + b_hh, 3, 1)
            x_reset, x_update = (x_update, x_reset) if change == "gates" else (x_reset, x_update)
            new = ops.tanh(x_new + ops.sigmoid(x_reset + h_reset) * h_new)
            y = new + ops.sigmoid(x_update + h_update) * (new - h if change == "formula" else h - new)
            if is_masked:
                mask = limit > t + (change == "bound")
                h, y = ops.where(mask, y, h), ops.where(mask, y, np.float32(change == "padding"))
            else:
                h = y
            h = h * 0.5 if change == "state" else h
            outputs.append(y)
            states.append(h)
        return ops.stack(outputs[::-1] if change == "stack reversed" else outputs), states[
            1 if change == "middle state" else -1
        ]

    return run


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("change", FAULTS + VARIANTS)
def test_rolling_keeps_the_results(change, is_masked):
    random = np.random.default_rng(0)
    shapes = (STEPS, ROWS, WIDTH), (ROWS, WIDTH), *[(3 * WIDTH, WIDTH)] * 2, *[(3 * WIDTH,)] * 2
    x, h, *weights = (random.standard_normal(shape, np.float32) for shape in shapes)
    arrays = x, h, np.array([9, 2, -1], np.int32), *weights
    function = unrolled(change, is_masked)
    graph = with_layers(of.trace(function, *[of.TensorType(a.dtype, a.shape) for a in arrays]), {})
    for actual, expected in zip(of.compile(graph)(*arrays), function(*arrays), strict=True):
        assert_matches(actual, expected)
    operators = [node.op for node in graph.nodes]
    if change in VARIANTS or (change in ("bound", "padding") and not is_masked):
        assert operators.count("gru") == 1
    else:
        assert "tanh" in operators
