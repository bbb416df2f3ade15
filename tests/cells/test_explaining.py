"""`of.explain_cell` shows what runs. Its Triton source is checked in `tests/gpu`, and its layout in the manual."""

import re

import numpy as np
import pytest
import torch
from torch import nn

import opforge as of
from opforge import ops
from opforge.kernels.cpu.runtime import cache, launch
from opforge.torch import Recurrent
from tests.cells.checking import LENGTHS, applying, problem
from tests.cells.modules import IndRNN, LayerNormLSTM

X, H, W = np.ones((2, 4, 3), np.float32), np.ones((2, 5), np.float32), np.ones((8, 5), np.float32)


def step(x, h, w):
    return h, ops.concat([x, h], 1) @ w


@pytest.mark.parametrize("kind", ["function", "layer"])
def test_the_source_is_what_is_compiled(kind):
    (layer, x, hx, _), before = problem(IndRNN), set(launch._kernels)
    text = of.explain_cell(*((step, X, H, W) if kind == "function" else (layer, x, hx)), target="llvm")
    assert set(launch._kernels) == before
    if kind == "function":
        y, pullback = of.vjp(lambda x: of.recurrent(step, x, None, H, W)[0], X)
        pullback(y)
    else:
        layer(x, hx, LENGTHS)[0].sum().backward()
    shown = [part[part.index("define ") :].strip() for part in re.split(r"# \w+ source", text)[1:]]
    assert len(shown) == 2 and set(shown) <= {key[1].strip() for key in launch._kernels if key[0] == cache.GENERATED}


def test_a_loop_shows_its_numbers_then_its_units_then_its_reductions():
    text = of.explain_cell(lambda x, h, w: (h, h * ops.sum(h * 0.3, 1, keepdims=True)), X, H)
    assert re.search(r"s1 = vectors\[\d+\]\n    for j in range\(5\):\n(        .*\n)+    s3 = sum\(v2\)", text)


def test_a_product_of_the_input_and_the_state_shows_as_two():
    text = of.explain_cell(step, X.swapaxes(0, 1), H, W, seq_axis=0)
    ahead, each_step = text.split("\n\n")[1:3]
    assert "= x @ weight_0[0:3, 0:5]" in ahead and "= state[0:5] @ weight_0[3:8, 0:5]" in each_step


def test_directions_are_shown_apart_only_if_they_differ():
    layer, x, hx, _ = problem(LayerNormLSTM)
    assert of.explain_cell(layer, x, hx).count("Inputs of a step") == 1
    text = of.explain_cell(Recurrent(nn.GRUCell(3, 5), nn.RNNCell(3, 5)), x)
    assert ["sigmoid" in part for part in text.split("=== reverse_cell")] == [True, False]


def test_half_precision_shows_in_the_products_of_a_gpu():
    assert ".to(tl.float16)" in of.explain_cell(step, *[a.astype(np.float16) for a in (X, H, W)], target="triton")


def test_a_cell_that_is_not_fused_gives_the_cause():
    layer, x, hx, _ = problem(applying(lambda z, h: z.sort(1).values))
    assert of.explain_cell(layer, x, hx) == "Not fused: it uses sort"
    assert "it uses top_k" in of.explain_cell(lambda x, h, w: (h, ops.sort(h)), X, H)
    assert "float64" in of.explain_cell(step, *[a.astype(np.float64) for a in (X, H, W)], target="triton")


def test_a_cell_that_is_not_flat_shows_its_body():
    layer, x, hx, _ = problem(applying(lambda z, h: (z[:, :, None] * h[:, None]).amax(1).cumsum(1)))
    text = of.explain_cell(layer, x, hx)
    assert text.count("Forward, one step") == text.count("Backward, one step") == 1
    assert of.explain_cell(layer, x, hx, target="triton").count("@triton.jit") == 2
    with pytest.raises(of.ArgumentError, match="only a flat cell"):
        of.explain_cell(layer, x, hx, target="llvm")


def test_bad_calls():
    cell, x = nn.GRUCell(3, 5), torch.ones(4, 2, 3)
    for arguments, keywords, error, match in (
        ((step, X, H, W), {"target": "gpu"}, of.ArgumentError, "target must be 'cpu', 'llvm' or 'triton'"),
        ((step, X, H[:1], W), {}, of.ShapeError, "a row for each of the 2 rows"),
        ((cell, x), {}, of.DTypeError, "must be an opforge.torch.Recurrent, got GRUCell"),
        ((Recurrent(cell), x), {"seq_axis": 0}, of.ArgumentError, "pass neither"),
        ((Recurrent(cell), x[0]), {}, of.ShapeError, "axes for steps, rows and features"),
    ):
        with pytest.raises(error, match=match):
            of.explain_cell(*arguments, **keywords)
