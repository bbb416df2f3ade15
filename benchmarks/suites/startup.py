"""Importing opforge, and the first call in a new process."""

import compileall
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence

import opforge
from benchmarks.harness import Contender, Result, Row, Target

FIRST_CALL = """
import time, numpy as np, opforge as of
x, w = np.ones((4, 9, 16), np.float32), np.ones((2, 64, 16), np.float32)
start = time.perf_counter()
{call}
print(time.perf_counter() - start)
"""
CALLS = {
    "forward": "of.lstm(x, None, w, w)",
    "forward and backward": "of.vjp(lambda x: of.lstm(x, None, w, w)[0].sum(), x)[1](1.0)",
}


def python(code: str, **environment: str) -> str:
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | environment, check=True, capture_output=True, text=True).stdout


def rows() -> Iterator[Row]:
    # An installed package has bytecode, as NumPy does; an editable one may not.
    compileall.compile_dir(opforge.__path__[0], quiet=1)
    ours, numpys = (Contender(lambda name=name: python(f"import {name}")) for name in ("opforge", "numpy"))
    yield Row("import opforge, in a new process", ours, {}, [Target("import numpy", 1 / 1.5)], {"import numpy": numpys})


def notes(results: Sequence[Result]) -> str:
    parts = []
    for name, call in CALLS.items():
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = (float(python(FIRST_CALL.format(call=call), OPFORGE_CACHE_DIR=cache)) for _ in range(2))
        parts.append(f"{name}, {cold:.1f} s with a cold cache and {warm:.2f} s with a warm one")
    return f"First LSTM call (targets 15 s and 1 s): {'; '.join(parts)}."
