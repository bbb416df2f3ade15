"""A runtime that opforge loads stores no id and sends nothing. Each program runs in a namespace with no network."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import opforge

START = """
import os, opforge as of
graph, before = of.trace(lambda x: x + 1, of.TensorType("float32", (2,))), dict(os.environ)
"""
# Numba and PyTorch set variables of their own.
END = """
for name in ("CI", "ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT"):
    assert os.environ.get(name) == before.get(name), name
"""
PROGRAMS = {
    "save": 'of.save(graph, "m.xml")',
    "openvino": 'of.compile(graph, "openvino")([1, 2])',
    "onnxruntime": 'of.compile(graph, "onnxruntime")([1, 2])',
    "threads": """
from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor() as pool:
    list(pool.map(lambda backend: of.compile(graph, backend)([1, 2]), ["openvino", "onnxruntime"]))
""",
    "command": """
from opforge.cli import main
of.save(graph, "m.onnx")
assert main(["convert", "m.onnx", "m.xml"]) == 0
""",
    "export": """
import torch, opforge.torch
for layer in (opforge.torch.GRU(3, 4), opforge.torch.Recurrent(torch.nn.GRUCell(3, 4))):
    torch.onnx.export(layer.eval(), (torch.ones(5, 2, 3), torch.ones(1, 2, 4), torch.tensor([5, 2])), "m.onnx")
""",
}


@pytest.fixture
def traces(tmp_path):
    """Runs a program, and gives the files that it left in its home and the number of packets that it tried to send."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode:
        pytest.skip("needs a network namespace, from `unshare -n`")
    (home := tmp_path / "home").mkdir()
    variables = {
        "PATH": os.environ["PATH"],
        "HOME": str(home),
        "PYTHONPATH": str(Path(opforge.__file__).parents[1]),
        "OPFORGE_CACHE_DIR": str(tmp_path / "cache"),
        # The user's own value, which must come back.
        "ORT_DISABLE_TELEMETRY": "0",
    }

    def run(program):
        script = '"$0" -c "$1" >&2 && grep ^Ip: /proc/net/snmp'
        command = ["unshare", "-n", "sh", "-c", script, sys.executable, START + program + END]
        done = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        counters = dict(zip(*map(str.split, done.stdout.splitlines()), strict=True))
        return [path.name for path in home.rglob("*") if path.is_file()], int(counters["OutNoRoutes"])

    return run


@pytest.mark.parametrize("name", PROGRAMS)
def test_nothing_is_stored_or_sent(traces, name):
    assert traces(PROGRAMS[name]) == ([], 0)


def test_a_runtime_that_the_user_loads_is_left_alone(traces):
    files, packets = traces('import openvino\nof.save(graph, "m.xml")')
    assert files and packets
