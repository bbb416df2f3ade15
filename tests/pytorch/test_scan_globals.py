"""Steps whose globals are not those of an imported module, as after `exec`, `runpy` or unpickling by value."""

import gc
import itertools
import sys
import types
import weakref

import pytest
import torch
from torch.testing import assert_close

from opforge.torch import Recurrent, scan
from tests.pytorch.scanning import assert_alike, plain_scan

SOURCE = """
import torch

GAIN, weight, count = 0.5, torch.randn(3, requires_grad=True), 0

def scaled(z):
    return sum([part * GAIN for part in (z, z.sin())])

def step(h, x):
    h = torch.tanh(scaled(h) * (lambda: weight)() + x)
    return h, h

def counting(h, x):
    global count
    count += 1
    return h + x * count, h

def counting_in_the_dict(h, x):
    globals()["count"] += 1
    return h + x * count, h

class Cell(torch.nn.Module):
    def forward(self, x, h):
        return step(h, x)[0]
"""
# A namespace that takes this module's name must not be given these.
GAIN, weight = 0.5, torch.ones(3)
H, XS = torch.ones(2, 3), torch.linspace(-1, 1, 24).reshape(4, 2, 3)
_offsets = itertools.count()


@pytest.fixture(params=[None, "__main__", "no_such_module", __name__, "replaced"])
def run_source(request, monkeypatch):
    # A step warns once, and code on the same lines counts as the same step.
    code = compile("\n" * next(_offsets) + SOURCE, "<cell 1>", "exec")

    def run():
        namespace = {} if request.param is None else {"__name__": request.param}
        if request.param == "replaced":
            monkeypatch.setitem(sys.modules, "replaced", module := types.ModuleType("replaced"))
            namespace = vars(module)
        exec(code, namespace)
        return namespace

    return run


def test_it_is_fused_and_follows_edits(run_source):
    for names in (run_source(), run_source()):
        layer = Recurrent(names["Cell"]())
        for edit in ("", "GAIN = 0.25", "weight = torch.rand(3, requires_grad=True)", "scaled = lambda z: -z"):
            exec(edit, names)
            assert_alike(scan(names["step"], H, XS), plain_scan(names["step"], H, XS), [names["weight"]])
            assert_close(layer(XS, H[None])[0], plain_scan(names["step"], H, XS)[1])


def test_helpers_of_one_code_keep_their_own_globals(run_source):
    first, second = run_source(), run_source()
    second["GAIN"] = 0.25
    for scaled in (first["scaled"], second["scaled"]):

        def step(h, x, scaled=scaled):
            return scaled(h) + x, h

        assert_close(scan(step, H, XS), plain_scan(step, H, XS))


@pytest.mark.parametrize(("name", "cause"), [("counting", "the global 'count'"), ("counting_in_the_dict", "")])
def test_a_step_that_changes_a_global_runs_as_written(run_source, name, cause):
    ours, theirs = run_source(), run_source()
    with pytest.warns(UserWarning, match=f"is not fused.*{cause}"):
        assert_close(scan(ours[name], H, XS), plain_scan(theirs[name], H, XS))
    assert ours["count"] == theirs["count"] == 4


def test_a_proof_keeps_no_namespace_alive():
    exec(SOURCE, names := {"__name__": "__main__"})
    scan(names["step"], H, XS)
    reference = weakref.ref(names["weight"])
    del names
    gc.collect()
    assert reference() is None
