"""Files of format 2, with the results that its release gave. They are never recorded again."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import opforge as of
from opforge.ops.recurrent.cell import DESCRIPTION_VERSION
from opforge.torch import Recurrent, quantize
from tests.data.format2 import models

FOLDER = Path(__file__).parents[1] / "data/format2"
# The kernels round an int8 product's other operand, and each processor does so in its own way.
INT8_ROUNDING = {"rtol": 0, "atol": 0.02}

pytestmark = pytest.mark.filterwarnings(
    "ignore:The given buffer is not writable:UserWarning:torch.export.pt2_archive._package"
)


def recorded(name):
    with np.load(FOLDER / "results.npz") as arrays:
        return [torch.from_numpy(array) for key, array in arrays.items() if key.startswith(f"{name}/")]


def opened(name):
    if name.endswith(".pt2"):
        return torch.export.load(FOLDER / name).module()
    return torch.load(FOLDER / name, weights_only=False)


def from_state_dict():
    model = quantize(models.to_quantize())
    model.load_state_dict(torch.load(FOLDER / "int8_state.pt"))
    return model


@pytest.mark.parametrize("name", ["cells.pt2", "cells.pt"])
def test_cells_run_and_train(name):
    model, (x, *others) = opened(name), recorded("inputs")
    outputs = model(x.requires_grad_(), *others)
    assert_close(outputs, recorded("cells"))
    parameters = [model.get_parameter(key) for key, _ in models.cells().named_parameters()]
    gradients = torch.autograd.grad(sum(y.sin().sum() for y in outputs), [x, *parameters])
    for gradient, expected in zip(gradients, recorded("gradients"), strict=True):
        assert_close(gradient, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


@pytest.mark.parametrize("name", ["int8.pt2", "int8.pt"])
def test_int8_weights_stay_int8_and_run(name):
    model = opened(name)
    assert_close(dict(model.state_dict()), dict(torch.load(FOLDER / "int8_state.pt")), rtol=0, atol=0)
    with torch.no_grad():
        assert_close(model(*recorded("inputs")), recorded("int8"), **INT8_ROUNDING)


@pytest.mark.parametrize("make", [lambda: opened("int8.pt"), from_state_dict], ids=["pickle", "state dict"])
def test_int8_layers_give_the_same_results_where_nothing_is_rounded(make):
    model, (x, *others) = make(), recorded("inputs")
    assert isinstance(model["own_cell"], Recurrent) and isinstance(model["own_cell"].cell, models.NormedCell)
    with torch.no_grad():
        assert_close(model(x, *others), recorded("int8"), **INT8_ROUNDING)
        assert_close(model.double()(x.double(), *others), recorded("int8_in_float64"))


def test_a_pickled_fx_graph_runs():
    assert_close(opened("fx.pt")(*recorded("inputs")), recorded("fx"))


def with_edited_cell(edit, path):
    """A program that today's code exported, saved after `edit` has changed its stored cell."""
    layer, x = Recurrent(torch.nn.GRUCell(3, 4)), torch.randn(5, 2, 3)
    program = torch.export.export(layer, (x,))
    (node,) = program.graph.find_nodes(op="call_function", target=torch.ops.opforge.apply.default)
    attrs = json.loads(node.args[2])
    edit(attrs["cell"])
    node.update_arg(2, json.dumps(attrs))
    torch.export.save(program, path)
    return torch.export.load(path).module()(x), layer(x)


def test_a_cell_is_stored_with_its_version(tmp_path):
    versions = []
    assert_close(*with_edited_cell(lambda stored: versions.append(stored["version"]), tmp_path / "model.pt2"))
    assert versions == [DESCRIPTION_VERSION]


def test_a_later_version_is_refused_before_its_content_is_read(tmp_path):
    later = {"version": DESCRIPTION_VERSION + 1, "cell": {"another": "layout"}}
    with pytest.raises(of.ModelError, match=f"cell of version {DESCRIPTION_VERSION + 1}, .* upgrade opforge"):
        with_edited_cell(lambda stored: stored.update(later), tmp_path / "model.pt2")


def test_an_operator_of_a_later_release_is_named(tmp_path):
    def rename(stored):
        stored["cell"] = json.loads(json.dumps(stored["cell"]).replace('"sigmoid"', '"newer"'))

    with pytest.raises(of.ArgumentError, match=r"operator 'newer'.* upgrade opforge"):
        with_edited_cell(rename, tmp_path / "model.pt2")
