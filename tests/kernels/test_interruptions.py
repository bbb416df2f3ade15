"""Calls that interrupt another call on the same thread, as those from a signal handler or a finalizer do."""

import sys

import numpy as np
import pytest

import opforge as of
from opforge.core import first_use, threads
from opforge.kernels.cpu.runtime import memory, pool
from tests.kernels.processes import linux_only, run


def random(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def staged(seed):
    x, lengths = random(seed, 64, 2048), np.arange(2048) % 65
    return lambda: of.reverse_sequence(x, lengths, seq_axis=0, batch_axis=1)


def recycled(seed):
    x = np.full((4, 1 << 20), seed, np.int32)
    return lambda: of.reverse(x, 0)[:, ::4096].copy()


def training(seed):
    x, w = random(seed, 3, 4, 8), random(seed, 2, 24, 8)

    def call():
        y, pullback = of.vjp(lambda x, w: of.gru(x, [4, 0, 2], w, w)[0], x, w)
        return y, pullback(y)

    return call


def program(seed):
    compiled = of.compile(of.trace(lambda x: of.cross(of.reverse(x, 0), x) + 1, of.TensorType("float32", ("N", 3))))
    x = random(seed, 30_000, 3)
    return lambda: compiled(x)


@pytest.mark.parametrize("openmp", [True, False])
@pytest.mark.parametrize("prepare", [staged, recycled, training, program])
def test_a_call_before_every_line_of_another(prepare, openmp, monkeypatch):
    outer, inner, events = prepare(1), prepare(2), []
    if not openmp:
        monkeypatch.setattr(pool, "_openmp", lambda: None)

    def interrupt(frame, event, argument):
        np.testing.assert_equal(inner(), expected_inner)
        events.append(event)
        return interrupt

    with threads.using_threads(2):
        expected, expected_inner, before = outer(), inner(), sys.gettrace()
        sys.settrace(interrupt)
        try:
            result = outer()
        finally:
            sys.settrace(before)
    np.testing.assert_equal(result, expected)
    assert len(events) > 20


def test_a_workspace_is_reused_only_once_every_view_of_it_is_gone():
    view = memory.workspace("test", 256).view(np.float32)[8:]
    second = memory.workspace("test", 256)
    assert not np.shares_memory(view, second)
    address = second.ctypes.data
    del second
    assert memory.workspace("test", 128).ctypes.data == address


@linux_only
def test_a_signal_handler_during_the_first_imports_and_the_first_compilation(tmp_path):
    script = """
    import signal, opforge as of
    x, calls = np.arange(200_000, dtype=np.int16).reshape(2, -1), []
    def handler(*_):
        calls.append(np.array_equal(of.reverse(x, 1), x[:, ::-1]))
        signal.setitimer(signal.ITIMER_REAL, 0.002)
    def start(frame, event, argument):
        if frame.f_globals.get("__name__") == "opforge.kernels.cpu.movement.reverse":
            sys.setprofile(None)
            handler()
    signal.signal(signal.SIGALRM, handler)
    sys.setprofile(start)
    check()
    of.cross(np.ones(3), np.ones(3))
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    of.reverse(x, 1)
    print(len(calls) > 10, all(calls))
    """
    assert run(script, OPFORGE_CACHE_DIR=str(tmp_path), OMP_NUM_THREADS=None) == "True True"
    # The handler's call, too, has its kernel in the end.
    assert len([file for file in tmp_path.iterdir() if not file.name.startswith(("bindings", "pool."))]) == 3


def test_a_call_that_needs_a_half_imported_adapter_is_refused():
    class Foreign:
        __array_namespace__ = None

    first_use.module.cache_clear()
    with pytest.raises(of.OpforgeError, match="interrupted another that is still importing"):
        first_use.run("importing", of.reverse, Foreign(), 0)
