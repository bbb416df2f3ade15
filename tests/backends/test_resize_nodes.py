"""`resize` gives the same results whether it is written as a runtime's node or decomposed."""

import itertools

import numpy as np
import pytest

import opforge as of
from opforge import ops
from opforge.ops.resizing import COORDINATES
from opforge.ops.sampling import values
from tests.backends.routes import runner

KINDS = [{"mode": "linear"}, {"mode": "cubic"}, {"nearest": "floor"}, {"nearest": "round_prefer_ceil"}, {}]


@pytest.mark.parametrize("route", ["xml", "onnx"])
@pytest.mark.parametrize("shape", [("N", 2, "H", 6), (1, 2, 6), (1, 2, 2, 3, 6)])
def test_nodes_agree_with_the_decomposition(route, shape):
    def function(x):
        results = {}
        for kind, coordinates in itertools.product(KINDS, COORDINATES[:5] if x.ndim == 4 else COORDINATES[:1]):
            (n, c, *sizes), how = x.shape, {"coordinates": coordinates, **kind}
            halves = (1, 1, *[0.5] * len(sizes))
            results[f"twice {how}"] = ops.resize(x, (n, c, *[2 * size for size in sizes]), **how)
            results[f"half {how}"] = ops.resize(x, (n, c, *[size // 2 for size in sizes]), scales=halves, **how)
            results[f"odd {how}"] = ops.resize(x, (n, c, *sizes[:-1], 11), **how)
            results[f"one {how}"] = ops.resize(x, (n, c, *sizes[:-1], 1), **how)
        return results

    def convolved(x):
        """The sizes of a convolution's result are known to be positive."""
        return ops.conv(x, np.eye(2, dtype=np.float32).reshape(2, 2, *[1] * (x.ndim - 2)))

    run = runner(of.trace(lambda x: [*function(convolved(x)).values()], of.TensorType("float32", shape)), route)
    for sizes in ({"N": 2, "H": 5}, {"N": 0, "H": 4}) if "N" in shape else ({},):
        x = values(*[sizes.get(size, size) for size in shape])
        pairs = zip(function(x).items(), run(x), strict=True)
        assert not [name for (name, want), y in pairs if y.shape != want.shape or not np.allclose(y, want, atol=1e-5)]
