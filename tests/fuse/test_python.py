"""Python's own rules in a fused function: its numbers, errors, scopes, iterables and imports."""

import contextlib
import math
import subprocess
import sys

import numpy as np
import pytest
import torch

from opforge.torch import fuse
from tests.fuse.comparing import assert_fused, assert_refused, assert_right, sequence


def assert_raises_alike(function):
    with pytest.raises((ArithmeticError, ValueError)) as plain:
        function(sequence(12))
    with pytest.raises(plain.type):
        fuse(function)(sequence(12))


def test_big_ints():
    def f(x):
        h = torch.zeros_like(x[0])
        for t in range(len(x)):
            h = h + x[t] * ((t * 6364136223846793005 + 1442695040888963407) % 7)
        return h

    assert_right(f)


def test_suppressed():
    def f(x):
        h = torch.zeros_like(x[0])
        y = h
        with contextlib.suppress(IndexError):
            for t in range(100):
                y = h * 2 + x[t]
                h = torch.tanh(y)
            y = None
        return h, y

    assert_right(f)


def test_walrus_in_filter():
    def f(x):
        h = torch.zeros_like(x[0])
        for v in x:
            h = len([k for k in (1, 2) if (z := h + k * v) is not None]) * torch.tanh(z)
        return h, z

    assert_right(f)


def test_math_domain():
    def f(x):
        h = torch.zeros_like(x[0])
        for t in range(len(x)):
            h = h + x[t] * math.sqrt(8 - t)
        return h

    assert_raises_alike(f)


def test_zero_division():
    def f(x):
        h = torch.zeros_like(x[0])
        for t in range(len(x)):
            h = h + x[t] * (1 / (len(x) - 1 - t))
        return h

    assert_raises_alike(f)


def test_slice_of_list_of_pairs():
    def f(x):
        h = torch.zeros_like(x[0])
        for t, v in list(enumerate(x))[::-1]:
            h = torch.tanh(h + v * t)
        return h

    assert_right(f)


def test_np_arange():
    def f(x):
        h = torch.zeros_like(x[0])
        for t in np.arange(len(x)):
            h = torch.tanh(h + x[t])
        return h

    assert_refused(f, "one by one")


def test_zip_named_before():
    def f(x):
        h = torch.zeros_like(x[0])
        pairs = zip(x, x * 2, strict=True)
        for a, b in pairs:
            h = torch.tanh(h * b + a)
        return h

    assert_refused(f, "one by one")


def test_wrapped_range():
    def progress(items):
        yield from items

    def f(x):
        h = x[0]
        for t in progress(range(len(x))):
            h = torch.tanh(h + x[t])
        return h

    assert_refused(f, "one by one")


def test_while_without_index():
    def f(x):
        h = x[0]
        t = 0.0
        ys = []
        while t < 4.0:
            h = h + 0.1 * torch.tanh(h)
            t += 0.1
            ys.append(h)
        return torch.stack(ys)

    assert_fused(f)


def test_insert_in_attribute():
    class M:
        pass

    def f(x):
        m = M()
        m.out = []
        h = x[0]
        for v in x:
            h = torch.tanh(h + v)
            m.out.insert(0, h)
        return torch.stack(m.out)

    assert_fused(f)


def test_a_call_while_its_module_is_imported(tmp_path):
    loop = "def run(x, h=0):\n    for a in x:\n        h = torch.tanh(h + a)\n    return h\n"
    (tmp_path / "warm.py").write_text(
        f"import torch, opforge.torch\n{loop}print(opforge.torch.explain(run, torch.ones(9, 3)))"
    )
    done = subprocess.run(
        [sys.executable, "-c", "import warm"], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert "warm.py:3: fused" in done.stdout, done.stderr
