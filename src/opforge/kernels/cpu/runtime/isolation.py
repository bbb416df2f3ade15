"""Keeping the settings that a user gave Numba out of our kernels.

They hold for a whole process and are meant for the user's own functions. Ours cannot run as Python, need this
processor's instructions, and share one cache. So where Numba has been set otherwise, a child process compiles them.
"""

import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from numba.core import config, registry

from opforge.kernels.cpu.runtime import children
from opforge.kernels.cpu.runtime.processor import host
from opforge.kernels.cpu.runtime.source import compiler

_DEFAULTS = {
    "BOUNDSCHECK": None,
    "CPU_FEATURES": None,
    "CPU_NAME": None,
    "DEBUGINFO_DEFAULT": 0,
    "DISABLE_JIT": 0,
    "EXTEND_VARIABLE_LIFETIMES": 0,
    "JIT_COVERAGE": 0,
    "LOOP_VECTORIZE": 1,
    "OPT": 3,
    "SLP_VECTORIZE": 0,
}


def compile_kernel(name: str, variant: tuple[Any, ...]) -> bytes:
    return compiler.compile_kernel(name, variant) if _has_default_settings() else _compile_in_child(name, variant)


def _has_default_settings() -> bool:
    config.reload_config()
    if any(getattr(config, setting) != default for setting, default in _DEFAULTS.items()):
        return False
    # Numba chooses its processor once, by the settings of that moment.
    return bool(registry.cpu_target.target_context.codegen().magic_tuple() == host())


def _compile_in_child(name: str, variant: tuple[Any, ...]) -> bytes:
    # Numba also reads settings from a file in the working folder.
    with tempfile.TemporaryDirectory() as folder:
        child = subprocess.run(
            [sys.executable, "-m", __name__],
            input=pickle.dumps((name, variant)),
            cwd=folder,
            env=children.environment(),
            capture_output=True,
        )
        if child.returncode:
            raise RuntimeError(f"compiling the kernel {name} failed:\n{child.stderr.decode(errors='replace')}")
        return Path(folder, "kernel.o").read_bytes()


if __name__ == "__main__":
    Path("kernel.o").write_bytes(compiler.compile_kernel(*pickle.load(sys.stdin.buffer)))
