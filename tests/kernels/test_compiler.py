"""Kernels are freed of Numba's error paths, and refused if they need one."""

import pytest

from opforge.kernels.cpu.runtime import processor
from opforge.kernels.cpu.runtime.source import compiler, loops
from opforge.kernels.cpu.runtime.source.vectors import integers, routine


def compiled(monkeypatch, work):
    monkeypatch.setattr(loops, "sample", lambda: work, raising=False)
    return compiler.optimised_module("loops.sample", (), processor.host())


def written(name, lines, **namespace):
    exec("\n    ".join([f"def {name}:", *lines]), namespace)
    return namespace[name.partition("(")[0]]


def test_many_nested_calls_leave_no_error_path(monkeypatch):
    # Each call is one more way out of its caller. With this many, one run of LLVM's passes leaves the error paths in.
    inner = routine(written("inner(n, k)", [f"n[n[{i}]] += k" for i in range(30)]))
    middle = routine(written("middle(n, k)", [f"inner(n, n[{i}])" for i in range(70)], inner=inner))
    lines = ["n = integers(arrays, 0)", *(f"middle(n, n[{i}])" for i in range(70))]
    module = compiled(monkeypatch, written("work(arrays, part, parts)", lines, middle=middle, integers=integers))
    assert [f.name for f in module.functions if f.name.startswith(("numba_", "PyErr_"))] == []


def test_a_kernel_that_can_raise_is_refused(monkeypatch):
    def work(arrays, part, parts):
        if part > parts:
            raise ValueError

    with pytest.raises(RuntimeError, match="would not load without Numba"):
        compiled(monkeypatch, work)
