"""The check in real child processes: crashes, hangs and signals."""

import functools
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from opforge.checking import check
from opforge.checking.workers import Crashed, TimedOut, Worker
from opforge.core.errors import ModelError
from tests.cli.test_check import source

TANH = "(float[N] x) => (float[N] y) { y = Tanh(x) }"
ENDLESS = """(float[N] x) => (float[N] y) {
    y = Loop("", yes, x) <body = b (int64 i, bool c, float[N] v) => (bool d, float[N] w) {
        w = Tanh(v) m = ReduceMax<keepdims=0>(w) d = Less(m, two) }> }"""

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses POSIX signals")


def calling(function):
    """A `load` whose result is `function`, made of parts that any child can import."""
    return functools.partial(functools.partial, function)


def test_a_worker_reports_errors_output_crashes_and_hangs():
    with Worker(calling(functools.partial(os.write, 1)), 60) as worker:
        assert worker(b"noise on standard output") == 24
        with pytest.raises(ModelError, match=r"^a bytes-like object is required"):
            worker(None)
        assert worker(b"") == 0
    with Worker(calling(signal.raise_signal), 60) as worker, pytest.raises(Crashed, match="Killed"):
        worker(signal.SIGKILL)
    with Worker(calling(time.sleep), 0.2) as worker, pytest.raises(TimedOut, match=r"within 0\.2 s"):
        worker(60)


def test_a_worker_leaves_its_standard_input_idle():
    """On Windows, loading a DLL can wait for a thread that is reading it."""
    with Worker(calling(functools.partial(os.read, 0)), 20) as worker:
        assert worker(1) == b""


def test_a_runtime_that_crashes_leaves_nothing(opforge, monkeypatch):
    monkeypatch.setattr(check, "Worker", Worker)
    model = source(TANH)
    assert opforge("convert", model, "good.onnx", "--json").json["check"]["checked"]
    start = check._Check._start
    crash = functools.partial(signal.raise_signal, signal.SIGKILL)
    monkeypatch.setattr(
        check._Check, "_start", lambda self, load: start(self, crash if "m.onnx" in repr(load) else load)
    )
    opforge("convert", model, "m.onnx").assert_fails("ONNX Runtime crashed (Killed", "nothing was written")
    assert sorted(os.listdir()) == ["good.onnx", model]


def test_a_loop_that_never_ends_is_reported(opforge, monkeypatch):
    monkeypatch.setattr(check, "Worker", Worker)
    result = opforge("convert", source(ENDLESS, yes=np.True_, two=np.float32(2)), "m.onnx", "--timeout", 1.5)
    assert result.status == 0 and "Could not check it" in result.out and "may never end" in result.out


def test_sigterm_cleans_up(opforge, tmp_path):
    model = source(ENDLESS, yes=np.True_, two=np.float32(2))
    # Workers share this standard error, so it closes only once they have ended too.
    with subprocess.Popen(
        [sys.executable, "-m", "opforge", "convert", model, "m.onnx"],
        stderr=subprocess.PIPE,
        env=os.environ | {"OPFORGE_TRACEBACK": "1"},
    ) as command:
        while command.poll() is None and not list(tmp_path.glob(".opforge-*/new/m.onnx")):
            time.sleep(0.05)
        time.sleep(0.3)
        command.terminate()
        assert command.communicate(timeout=30)[1] == b""
    assert command.returncode == 128 + signal.SIGTERM and os.listdir() == [model]
