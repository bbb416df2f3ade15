"""Calling compiled kernels, on one thread or several, without the GIL.

A kernel takes a tuple of NumPy arrays, of which it reads only the data pointers, and does one of `parts` shares of the
work. What it computes depends on `parts` but not on the thread that runs a share, so results repeat bit for bit.
"""

import ctypes
import functools
import importlib.util
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from opforge.core import threads
from opforge.core.types import Array
from opforge.kernels.cpu import pool
from opforge.kernels.cpu.cache import object_code
from opforge.kernels.cpu.processor import host, target_machine

CACHE_LINE = 64
# A thread keeps a workspace up to this size for its next call, because fresh pages cost as much as filling them.
_KEPT_WORKSPACE = 64 << 20

_INT, _ARRAYS = ctypes.c_int64, ctypes.py_object


class Kernel:
    def __init__(self, code: bytes) -> None:
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(host()))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        address = self._engine.get_function_address
        self.serial: Callable[[tuple[Array, ...]], None] = ctypes.CFUNCTYPE(None, _ARRAYS)(address("opforge_serial"))
        # For another kernel to call, on data of its own choosing.
        self.entry: int = address("opforge_work")
        self._part = ctypes.CFUNCTYPE(None, _ARRAYS, _INT, _INT)(address("opforge_part"))
        self._team = ctypes.CFUNCTYPE(None, _ARRAYS, _INT, _INT, ctypes.c_void_p)(address("opforge_team"))

    def run(self, arrays: tuple[Array, ...], parts: int, team: int) -> None:
        """Run all `parts` on a team of this many threads.

        Callers pass the full count even for few parts: OpenMP ends and restarts threads when a team changes size.
        """
        fork = _openmp_entry() if team > 1 and parts > 1 else None
        if fork is not None or team == 1 or parts == 1:
            self._team(arrays, parts, team, fork)
        else:
            pool.share([functools.partial(self._part, arrays, part, parts) for part in range(parts)], team)

    def spread(self, arrays: tuple[Array, ...], most_parts: int) -> None:
        """Run on as many threads as are allowed and useful."""
        team = threads.get_num_threads()
        self.run(arrays, min(team, most_parts), team)


_kernels: dict[tuple[Any, ...], Kernel] = {}
# Reentrant, because a signal handler runs on the thread that holds it.
_loading = threading.RLock()


def kernel(name: str, *variant: Any) -> Kernel:
    """The kernel that the factory `name` of `source` makes for these arguments.

    Call it from a planner: it raises `first_use.Unfinished` in a call that interrupted a compilation, and
    `plans.choose_kernel` then declines.
    """
    key = (name, *variant)
    if key not in _kernels:
        with _loading:
            if key not in _kernels:
                _kernels[key] = Kernel(object_code(name, variant))
    return _kernels[key]


def aligned_bytes(size: int, allocate: Callable[..., Array] = np.empty) -> Array:
    """A byte array that starts on a cache line."""
    backing = allocate(size + CACHE_LINE, np.uint8)
    start = -backing.ctypes.data % CACHE_LINE
    return backing[start : start + size]


_workspaces = threading.local()


def workspace(purpose: str, size: int) -> Array:
    """At least `size` aligned bytes, which are the caller's for as long as it holds the array or a view of it.

    After that they serve the thread's next request for this purpose. A request before that, as from a signal handler,
    gets other bytes.
    """
    kept: Array | None = _workspaces.__dict__.get(purpose)
    # Every view refers to the owner of the bytes. With none lent, only `kept` and this count's own argument do.
    if kept is None or len(kept) < size or sys.getrefcount(kept.base) > 2:
        kept = aligned_bytes(size)
        if size <= _KEPT_WORKSPACE:
            _workspaces.__dict__[purpose] = kept
    return kept[...]


@functools.cache
def _openmp_entry() -> int | None:
    """The address of `GOMP_parallel`, or None where OpenMP is missing or unsafe.

    PyTorch's workers spin after each of its operators, so threads of our own would compete with them. Using its
    runtime, whether or not it is imported yet, makes them ours too. GNU OpenMP hangs in a forked child.
    """
    if threads.is_forked_child():
        return None
    torch = importlib.util.find_spec("torch")
    bundled = sorted(Path(torch.origin).parent.glob("lib/libgomp*.so*")) if torch and torch.origin else []
    already_loaded = getattr(os, "RTLD_NOLOAD", 0)
    for name, mode in [("libgomp.so.1", already_loaded), *((str(path), 0) for path in bundled), ("libgomp.so.1", 0)]:
        try:
            return ctypes.cast(ctypes.CDLL(name, mode).GOMP_parallel, ctypes.c_void_p).value
        except (OSError, AttributeError):
            continue
    return None


if hasattr(os, "register_at_fork"):
    # A fork waits for a compilation on another thread, whose locks in Numba and LLVM nobody would release in the child.
    os.register_at_fork(before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release)
    os.register_at_fork(after_in_child=_openmp_entry.cache_clear)
