"""What is moved out of an exported Scan, on graphs alone."""

import numpy as np
import pytest

import opforge as of
from opforge import ops
from opforge.arrays.torch.onnx_hoisting import with_lean_scans
from opforge.testing import assert_matches

# Each step, with the products that must stay in the loop.
STEPS = {
    "apart": (lambda x, h, w, b: x @ w[:, :3].T + b + h @ w[:, 3:6].T, 1),
    "joined": (lambda x, h, w, b: ops.concat([x, h], 1) @ w[:, :6].T + b, 1),
    "state between": (lambda x, h, w, b: ops.concat([x, h, ops.tanh(x)], -1) @ w.T, 1),
    "two layers ahead": (lambda x, h, w, b: ops.relu(x @ w[:, :3] + b) @ w[:, 3:6].T * h, 0),
    "joined rows": (lambda x, h, w, b: ops.split(ops.concat([x, h], 0) @ w[:, :3], 2)[1] + x, 1),
    "gated input": (lambda x, h, w, b: (x * h) @ w[:, :3].T, 1),
    "matrix of the step": (lambda x, h, w, b: h @ (w[:, :3] * x[:1]), 1),
}


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", STEPS)
def test_only_products_with_the_state_stay(name, reverse):
    step, products = STEPS[name]

    def function(xs, h, w, b):
        return ops.scan(lambda h, x: (ops.tanh(step(x, h, w, b)), h + x), h, xs, reverse=reverse)

    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape, np.float32) for shape in ((5, 2, 3), (2, 3), (3, 9), (3,))]
    types = [of.TensorType("float32", shape) for shape in (("T", 2, 3), (2, 3), (3, 9), (3,))]
    graph = with_lean_scans(of.trace(function, *types))
    (body,) = [[inner.op for inner in node.attrs["body"].nodes] for node in graph.nodes if node.op == "scan"]
    assert (body.count("matmul"), body.count("transpose")) == (products, 0)
    for actual, expected in zip(of.compile(graph)(*arrays), function(*arrays), strict=True):
        assert_matches(actual, expected)
