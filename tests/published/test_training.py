"""Each model beside its fused copy. A warning that a loop is not fused is an error, as all warnings are."""

import copy
import re
from typing import NamedTuple

import pytest
import torch
from torch.testing import assert_close

from benchmarks.published_models import MODELS, train
from opforge.torch import explain, fuse


class Case(NamedTuple):
    width: int
    dtype: torch.dtype
    # The file that holds its loops over time, and their number.
    file: str
    loops: int = 1


# transformers and snnTorch cast to float32 inside their loops.
CASES = {
    "mamba": Case(16, torch.float32, "modeling_mamba.py"),
    "rwkv": Case(16, torch.float32, "modeling_rwkv.py"),
    "xlstm": Case(64, torch.float32, "modeling_xlstm.py"),
    "qwen3_next": Case(8, torch.float32, "modeling_qwen3_next.py"),
    "snntorch": Case(16, torch.float32, "published_models.py"),
    "snntorch_hidden": Case(16, torch.float32, "published_models.py"),
    "crf": Case(5, torch.float64, "__init__.py", loops=2),
    "ltc": Case(8, torch.float64, "ltc.py"),
    "kalman": Case(4, torch.float64, "kalman_filter.py"),
}
# As a share of a tensor's largest magnitude, since some gradients are far below 1.
TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-9}


@pytest.mark.parametrize("name", MODELS)
def test_the_loss_and_gradients_stay_the_same(name, default_dtype):
    case = CASES[name]
    default_dtype(case.dtype)
    plain, _ = MODELS[name](H=case.width)
    fused = fuse(copy.deepcopy(plain))
    for steps, rows in ((20, 2), (20, 2), (33, 3), (20, 1)):
        _, arguments = MODELS[name](T=steps, B=rows, H=case.width)
        expected = train(plain, arguments)
        assert expected[0].dtype == case.dtype and any(gradient.any() for gradient in expected[1:])
        for have, want in zip(train(fused, arguments), expected, strict=True):
            assert_close(have, want, rtol=0, atol=TOLERANCES[case.dtype] * float(want.abs().max()))


@pytest.mark.parametrize("name", MODELS)
def test_the_loops_over_time_are_fused(name, default_dtype):
    case = CASES[name]
    default_dtype(case.dtype)
    model, arguments = MODELS[name](T=20, B=2, H=case.width)
    text = explain(fuse(model), *arguments)
    found = re.findall(rf"{re.escape(case.file)}:(\d+): fused, (\d+) of (\d+) steps", text)
    assert len({line for line, _, _ in found}) == case.loops and "is not fused" not in text, text
    # A first step may differ from the others, and so may the one after it.
    assert all(int(steps) >= 19 and int(steps) - int(fused) <= 2 for _, fused, steps in found), text
