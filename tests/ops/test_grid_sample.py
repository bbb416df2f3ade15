"""`grid_sample` against PyTorch, and ONNX's GridSample against ONNX Runtime."""

import numpy as np
import pytest
import torch

import opforge as of
from opforge import ops
from opforge.ops.sampling import values
from opforge.testing import assert_matches
from tests.ops.test_sorting import compiled
from tests.readers.onnx.building import by_onnx_runtime, one_node

PADDINGS = ("zeros", "border", "reflection")
SETTINGS = [
    {"mode": mode, "padding": padding, "align_corners": aligned}
    for mode in ("nearest", "linear", "cubic")
    for padding in PADDINGS
    for aligned in (False, True)
]


def by_torch(x, grid, mode, padding, align_corners):
    mode = mode if mode == "nearest" else f"bi{mode}"
    return torch.nn.functional.grid_sample(x, grid, mode, padding, align_corners)


@pytest.mark.parametrize("spatial", [(4, 5), (1, 3), (2, 3, 4)])
def test_values_and_gradients_are_pytorchs(spatial):
    x = values(2, 3, *spatial, dtype="float64")
    grid = values(2, *[4] * len(spatial), len(spatial), dtype="float64", low=-4, high=4)
    for how in SETTINGS:
        if how["mode"] == "cubic" and len(spatial) == 3:
            continue
        inputs = [torch.tensor(array, requires_grad=True) for array in (x, grid)]
        expected = by_torch(*inputs, **how)
        cotangent = values(*expected.shape, dtype="float64", seed=1)
        expected.backward(torch.from_numpy(cotangent))
        y, pullback = of.vjp(lambda x, grid, how=how: ops.grid_sample(x, grid, **how), x, grid)
        assert_matches([y, *pullback(cotangent)], [expected.detach().numpy(), *[t.grad.numpy() for t in inputs]])


@pytest.mark.parametrize("route", ["native", "onnx", "xml"])
def test_ties_and_edges_are_onnx_runtimes(tmp_path, route):
    # Eighths fall on centres, on edges and between two elements, for both ways to align.
    steps = np.arange(-28, 29, dtype=np.float32) / 8
    inputs = [values(1, 2, 4, 5), np.stack(np.meshgrid(steps, steps), -1)[None]]
    for how in SETTINGS if route == "native" else [SETTINGS[4], *SETTINGS[6:12], SETTINGS[14]]:
        attributes = {"mode": how["mode"], "padding_mode": how["padding"], "align_corners": int(how["align_corners"])}
        path, _ = one_node(tmp_path, "GridSample", inputs, free=3, **attributes)
        assert_matches(compiled(of.load(path), route)(*inputs), by_onnx_runtime(path, inputs))


@pytest.mark.parametrize(("name", "opset"), [("GridSample", 16), ("com.microsoft.GridSample", 13)])
def test_older_names_of_the_modes(tmp_path, name, opset):
    path, inputs = one_node(tmp_path, name, [values(2, 3, 4, 5), values(2, 3, 2, 2)], version=opset, mode="bicubic")
    assert_matches(of.compile(of.load(path))(*inputs), by_onnx_runtime(path, inputs))


@pytest.mark.parametrize("route", ["native", "onnx", "xml"])
def test_points_that_are_not_finite(route):
    x = np.float32([[[[np.inf, 1, 1, 1, 2]] * 2]])
    grid = np.float32([[[[np.inf, 0], [-1e30, 0], [np.nan, 0], [0.25, 0]]]])
    types = [of.TensorType(array.dtype, array.shape) for array in (x, grid)]
    assert_matches(compiled(of.trace(ops.grid_sample, *types), route)(x, grid), [np.float32([[[[0, 0, np.nan, 1]]]])])


@pytest.mark.parametrize("route", ["onnx", "xml"])
@pytest.mark.parametrize("how", SETTINGS[6:12], ids=str)
def test_a_runtimes_own_node_at_any_size(route, how):
    types = of.TensorType("float32", ("N", "C", "H", "W")), of.TensorType("float32", ("N", "P", "Q", 2))
    program = compiled(of.trace(lambda x, grid: ops.grid_sample(x, grid, **how), *types), route)
    for rows, channels, height, width, points in ((2, 3, 1, 1, 9), (1, 1, 2, 1, 30), (1, 2, 1, 7, 17), (2, 1, 3, 3, 0)):
        x, grid = values(rows, channels, height, width), values(rows, 2, points, 2, low=-5, high=5)
        assert_matches(program(x, grid), [ops.grid_sample(x, grid, **how)])
