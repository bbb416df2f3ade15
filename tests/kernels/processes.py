"""Running a script in a process of its own, where `check()` makes a call that is large enough for several threads."""

import os
import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
import numpy as np, sys, os
def check():
    import opforge as of
    x = np.arange(600_000, dtype=np.int32).reshape(300, 2000)
    assert (of.reverse(x, 1) == x[:, ::-1]).all()
    return True
"""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses fork, affinity or /proc")


def start(script, **environment):
    variables = {k: v for k, v in {**os.environ, **environment}.items() if v is not None}
    command = [sys.executable, "-W", "ignore", "-c", PRELUDE + textwrap.dedent(script)]
    return subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process):
    try:
        output, errors = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output.strip()


def run(script, **environment):
    return finish(start(script, **environment))
