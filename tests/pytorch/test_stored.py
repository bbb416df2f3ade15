"""Files that the first release wrote, with the results that it gave. They are never recorded again."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import opforge.torch

FOLDER = Path(__file__).parents[1] / "data/format1"


@pytest.fixture
def recorded():
    with np.load(FOLDER / "results.npz") as arrays:
        return {name: torch.from_numpy(array) for name, array in arrays.items()}


@pytest.mark.filterwarnings("ignore:The given buffer is not writable:UserWarning:torch.export.pt2_archive._package")
def test_an_exported_program_runs_and_trains(recorded):
    x = recorded["x"].requires_grad_()
    outputs = torch.export.load(FOLDER / "model.pt2").module()(x, recorded["lengths"])
    assert_close(list(outputs), [recorded[f"output_{position}"] for position in range(7)])
    assert_close(torch.autograd.grad(sum(y.sin().sum() for y in outputs), x)[0], recorded["gradient"])


def test_pickled_layers_run(recorded):
    layers, y, states = torch.load(FOLDER / "layers.pt", weights_only=False), recorded["x"], []
    assert [type(layer) for layer in layers.values()] == [opforge.torch.GRU, opforge.torch.LSTM, opforge.torch.LSTM]
    for layer in layers.values():
        y, state = layer(y, lengths=recorded["lengths"])
        states += state if isinstance(state, tuple) else [state]
    assert_close(states, [recorded[f"output_{position}"] for position in range(1, 6)])
