"""Models exported from PyTorch, in chunks against PyTorch on the whole signal."""

import warnings

import numpy as np
import pytest
import torch

import opforge as of
from opforge.torch import Recurrent
from tests.readers.onnx.building import BACKENDS
from tests.streaming.chunks import chained
from tests.streaming.denoisers import MODELS, Filters, Gains, Normalised, Temporal


def exported(model, shapes, path, how):
    """The names of the inputs. `how` is the exporter, or "fixed" for TorchScript's without dynamic axes."""
    inputs, names = tuple(map(torch.randn, shapes)), [f"x{k}" for k in range(len(shapes))]
    axes = [{0: "B", shape.index(12): "T"} for shape in shapes]
    options = {"dynamic_shapes": [dict.fromkeys(own, torch.export.Dim.DYNAMIC) for own in axes]}
    if how != "dynamo":
        options = {"dynamo": False, "dynamic_axes": None if how == "fixed" else dict(zip(names, axes, strict=True))}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, inputs, path, input_names=names, verbose=False, **options)
    return names


def check(kind, how, folder, backends=BACKENDS):
    torch.manual_seed(0)
    model, (shapes, output_axes) = kind().eval(), MODELS[kind]
    names, axes = exported(model, shapes, folder / "model.onnx", how), [shape.index(12) for shape in shapes]
    graph = of.streaming(of.load(folder / "model.onnx"), dict(zip(names, axes, strict=True)))
    of.save(graph, folder / "stream.onnx")
    sizes = [[2 if how == "fixed" else 3, *[37 if n == 12 else n for n in shape[1:]]] for shape in shapes]
    inputs = list(map(torch.randn, sizes))
    with torch.no_grad():
        expected = torch.utils._pytree.tree_leaves(model(*inputs))
    for program in (*[of.compile(graph, backend) for backend in backends], of.compile(of.load(folder / "stream.onnx"))):
        results = chained(program.stream(), [x.numpy() for x in inputs], axes, output_axes)
        for actual, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=1e-5, rtol=1e-5)
    return graph


@pytest.mark.torchscript
# At a fixed length, the counts of a cumulative norm are a table of positions.
@pytest.mark.parametrize(
    ("kind", "how"),
    [*[(kind, "torchscript") for kind in MODELS], *[(kind, "fixed") for kind in MODELS if kind is not Normalised]],
)
def test_from_torchscript(kind, how, tmp_path):
    graph = check(kind, how, tmp_path, BACKENDS if how == "torchscript" else ["native"])
    states = [x.shape for x in graph.inputs if x.name.startswith("state")]
    if (kind, how) == (Gains, "fixed"):
        assert states == [(1, 2, 8)] * 2
    if (kind, how) == (Filters, "fixed"):
        assert sorted(states) == [(1, 2, 16), (2, 1, 2, 8), (2, 2, 2, 8), (2, 4, 1, 4), (2, 4, 4, 4)]


class OwnCell(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Recurrent(torch.nn.GRUCell(4, 5), batch_first=True)

    def forward(self, x):
        return self.layer(x)[0]


@pytest.mark.torchscript
def test_a_cell_whose_loop_has_masks(tmp_path, monkeypatch):
    monkeypatch.setitem(MODELS, OwnCell, ([(2, 12, 4)], [1]))
    check(OwnCell, "torchscript", tmp_path, ["native"])


def test_from_dynamo(tmp_path):
    check(Temporal, "dynamo", tmp_path)
