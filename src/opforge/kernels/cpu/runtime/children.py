"""Child processes that compile kernels into the cache while this one does something else.

They only save time. A kernel that its child fails to store is compiled here, as if there had been no child.
"""

import atexit
import contextlib
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_SCRIPT = """
import pickle, sys
from opforge.kernels.cpu.runtime.cache import store
for kernel in pickle.load(sys.stdin.buffer):
    store(*kernel)
"""
_POLL_SECONDS = 0.01
# A child that is stopped or stuck is given up after this long.
_PATIENCE_SECONDS = 120.0
_children: dict[Path, subprocess.Popen[bytes]] = {}


def environment() -> dict[str, str]:
    """For a child that imports what this process does, with none of the user's settings for Numba."""
    variables = {key: value for key, value in os.environ.items() if not key.startswith("NUMBA_")}
    # Numba turns AVX off for some processors that have it.
    return variables | {"NUMBA_ENABLE_AVX": "1", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def start(kernels: Mapping[Path, tuple[Any, ...]]) -> None:
    """One child for those of these files that are missing, in order. Each maps to the arguments of `cache.store`."""
    missing = {path: kernel for path, kernel in kernels.items() if path not in _children and not os.path.exists(path)}
    # In a frozen or embedded interpreter, the executable is some other program.
    if not missing or not Path(sys.executable or "").name.lower().startswith("python"):
        return
    with contextlib.suppress(OSError):
        folder = next(iter(missing)).parent.absolute()
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            return
        child = subprocess.Popen(
            [sys.executable, "-P", "-c", _SCRIPT],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd=folder,
            env=environment() | {"OPFORGE_CACHE_DIR": str(folder), "OMP_NUM_THREADS": "1"},
        )
        _children.update(dict.fromkeys(missing, child))
        assert child.stdin is not None
        with child.stdin:
            child.stdin.write(pickle.dumps(list(missing.values())))


def wait_for(path: Path) -> None:
    """Until a child that was given this file has written it, or has ended. After a fork, all count as ended."""
    child, deadline = _children.get(path), time.monotonic() + _PATIENCE_SECONDS
    while child is not None and child.poll() is None and not os.path.exists(path):
        if time.monotonic() > deadline:
            child.kill()
        time.sleep(_POLL_SECONDS)


@atexit.register
def _end_all() -> None:
    for child in list(_children.values()):
        child.kill()
        child.wait()
