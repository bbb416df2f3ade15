"""Built libraries on emulated processors. `make test-arm` fetches the emulators, and names their folder."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import opforge as of
from tests.frames.guarded_frames import assert_near
from tests.frames.models import signal, whole_graph

FOLDER = Path(os.environ.get("OPFORGE_TEST_EMULATORS", ""))
pytestmark = pytest.mark.skipif(not FOLDER.name, reason="make test-arm runs these")

# For a library of one input and one output: their bytes, then frames on standard input. It exits with a frame's code.
CALLER = """
import ctypes, sys
net, (taken, given) = ctypes.CDLL(sys.argv[1]), map(int, sys.argv[2:])
workspace, y = ctypes.create_string_buffer(net.net_workspace_size()), ctypes.create_string_buffer(given)
net.net_reset(workspace)
while x := sys.stdin.buffer.read(taken):
    if code := net.net_run((ctypes.c_char_p * 1)(x), (ctypes.c_void_p * 1)(ctypes.addressof(y)), workspace):
        sys.exit(code)
    sys.stdout.buffer.write(y.raw)
"""


@pytest.fixture(params=["small", "gtcrn"])
def model(request, tmp_path):
    """Its file, the options that make it a stream, some frames, and their results on this processor."""
    if request.param == "small":
        of.save(whole_graph(), path := tmp_path / "whole.onnx")
        options, frames = ["--streaming=x=2", "--shape=x=1,4,2"], signal(20, 1, 4, 2)
        stream = of.compile(of.streaming(whole_graph(), {"x": 2}), interpret=True).stream()
    else:
        path = request.getfixturevalue("external_data") / "models/real/gtcrn_onnx/model.onnx"
        states = {name: f"{name}_out" for name in ("conv_cache", "tra_cache", "inter_cache")}
        options, frames = [f"--state={a}={b}" for a, b in states.items()], signal(20, 1, 257, 1, 2)
        stream = of.compile(of.load(path), "onnxruntime").stream(states)
    return path, options, frames, np.stack([stream(x)[0] for x in frames])


def emulated(model, folder, python, *options):
    path, own, frames, expected = model
    tools = FOLDER / "binutils/usr"
    linker = {"PATH": f"{tools / 'bin'}:{os.environ['PATH']}", "LD_LIBRARY_PATH": str(tools / "lib/x86_64-linux-gnu")}
    subprocess.run(
        [sys.executable, "-m", "opforge", "build", path, folder, *own, *options], check=True, env=os.environ | linker
    )
    sizes = [str(x[0].nbytes) for x in (frames, expected)]
    done = subprocess.run(
        [*python, "-c", CALLER, folder / "libnet.so", *sizes], input=frames.tobytes(), capture_output=True
    )
    if not done.returncode:
        assert_near([np.frombuffer(done.stdout, np.float32).reshape(expected.shape)], [expected])
    return done.returncode


def test_the_arm_build_gives_the_same_results(model, tmp_path, monkeypatch):
    monkeypatch.setenv("QEMU_CPU", "cortex-a53")
    assert emulated(model, tmp_path, [FOLDER / "root/usr/bin/python"], "--target=aarch64-linux-gnu") == 0


@pytest.mark.parametrize("model", ["small"], indirect=True)
@pytest.mark.parametrize(
    ("processor", "cpu", "code"),
    [
        ("core2duo", "x86-64", 0),
        ("core2duo", "x86-64-v2", 2),
        ("Nehalem", "x86-64-v2", 0),
        ("Nehalem", None, 2),
        ("SandyBridge", None, 2),
        ("Haswell", None, 0),
        ("Haswell", "x86-64-v4", 2),
    ],
)
def test_an_older_x86_runs_a_build_or_refuses_it(processor, cpu, code, model, tmp_path):
    python = [FOLDER / "qemu-x86_64", "-cpu", processor, sys.executable, "-S"]
    assert emulated(model, tmp_path, python, "--target=x86_64-linux-gnu", *[f"--cpu={cpu}"] * bool(cpu)) == code
