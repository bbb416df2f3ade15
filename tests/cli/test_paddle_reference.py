"""The check of `convert` against real Paddle. It is no dependency, so these run only where it has been installed."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from opforge.checking import check
from opforge.checking.workers import Worker

DATA = Path(__file__).parents[1] / "data"

pytestmark = pytest.mark.skipif(find_spec("paddle") is None, reason="needs paddlepaddle 3")


def assert_agrees_with_paddle(opforge, monkeypatch, model, *options):
    monkeypatch.setattr(check, "Worker", Worker)
    verdict = opforge("convert", DATA / model, "m.onnx", "--json", *options).json["check"]
    assert (verdict["reference"], verdict["notes"]) == ("the source in Paddle", []) and verdict["agreeing_outputs"]


@pytest.mark.parametrize(
    "model",
    [
        "models/legacy_bigru_tagger",
        "models/pir_flip_cross",  # No weights.
        "paddle/legacy_fluid",  # A file for each parameter.
        "paddle/legacy_ragged_tagger",
        "zoo/pir_cell_loop",  # Paddle's optimiser makes its loop endless.
    ],
)
def test_paddle_is_the_reference(opforge, monkeypatch, model):
    assert_agrees_with_paddle(opforge, monkeypatch, model)


def test_one_run_does_not_affect_the_next(opforge, monkeypatch):
    recorded = np.load(DATA / "paddle/pir_assignment/io.npz")
    for run in "01":
        np.savez(run, **{key.split("/")[2]: x for key, x in recorded.items() if key.startswith(f"{run}/in/")})
    assert_agrees_with_paddle(opforge, monkeypatch, "paddle/pir_assignment", "-i", "0.npz", "-i", "1.npz")
