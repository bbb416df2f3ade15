"""The threads that share a launch, and how many of them it may use on a busy host.

PyTorch's workers spin after each of its operators, so threads of our own would compete with them. Where its GNU OpenMP
is loaded, a launch runs on those workers. But OpenMP waits for every thread of a team, even for one that the system has
descheduled and that has no work. Our own helpers are waited for only while they hold a part, so they serve everywhere
else, and whenever launches have been losing time.
"""

import ctypes
import functools
import os
import sys
import time
from typing import Any

from opforge.core import threads
from opforge.kernels.cpu import layouts

# Launches may lose this many seconds to waiting at once, and this share of the time in the long run.
_LOSS_ALLOWED, _LOSS_RATE = 0.006, 0.04
# Seconds on fewer threads before all are tried again. The pause doubles while the host stays busy. The host no longer
# counts as busy once launches have run well for some seconds in all.
_FIRST_PAUSE, _LONGEST_PAUSE, _RECOVERY = 0.03, 1.0, 0.05
_SHORTEST_LOSS = 0.001
_WORD, _POINTER = ctypes.c_int64, ctypes.c_void_p


def python_function(name: str, result: Any, *arguments: Any) -> Any:
    """A function of CPython's C API."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def address_of(function: Any) -> int:
    return ctypes.cast(function, _POINTER).value or 0


# CPython's threads and locks work on every system, and need no interpreter.
_allocate = python_function("PyMem_RawCalloc", _POINTER, ctypes.c_size_t, ctypes.c_size_t)
_new_lock = python_function("PyThread_allocate_lock", _POINTER)
_acquire = python_function("PyThread_acquire_lock", ctypes.c_int, _POINTER, ctypes.c_int)
_release = python_function("PyThread_release_lock", None, _POINTER)
_start_thread = python_function("PyThread_start_new_thread", ctypes.c_long, _POINTER, _POINTER)
if sys.platform == "win32":
    YIELD = address_of(ctypes.windll.kernel32.SwitchToThread)
else:
    YIELD = address_of(ctypes.CDLL(None).sched_yield)


class Pool:
    """A job's memory, and the helpers that watch it. It serves one launch at a time, and lasts as long as they do."""

    def __init__(self, leader: int, helper: int) -> None:
        words = layouts.JOB_SEATS + threads.MAX_THREADS * layouts.SEAT_WORDS
        self.address = (_allocate(words + 8, 8) + 63) & -64
        self.job, self.hired = (_WORD * words).from_address(self.address), 0
        self.job[layouts.JOB_LEADER], self.job[layouts.JOB_HELPER] = leader, helper
        self.job[layouts.JOB_ACQUIRE], self.job[layouts.JOB_RELEASE] = address_of(_acquire), address_of(_release)
        self.job[layouts.JOB_YIELD], self.job[layouts.JOB_SEATS + layouts.SEAT_JOB] = YIELD, self.address

    def launch(self, run: Any, arrays: Any, parts: int, count: int) -> None:
        """`run` is a kernel's entry, and `count` the threads that the user allows."""
        start = time.perf_counter()
        if start < _load.busy_until:
            run(arrays, parts, self.address, self._hire(min(count >> _load.halvings, parts)), 0, 0)
        elif "torch" in sys.modules and (openmp := _openmp()):
            # The whole team even for few parts, because OpenMP ends and restarts threads when its size changes.
            run(arrays, parts, self.address, count, *openmp)
        else:
            run(arrays, parts, self.address, self._hire(min(count, parts)), 0, 0)
        seconds, lost = time.perf_counter() - start, 0.0
        if seconds > _SHORTEST_LOSS:
            # The caller has the largest part, so half the threads would have taken about twice its working time.
            lost = seconds * (2 * self.job[layouts.JOB_WAITED] / max(self.job[layouts.JOB_TICKS], 1) - 1)
        if lost > _SHORTEST_LOSS:
            _load.note(lost, start + seconds)
        elif start >= _load.busy_until:
            _load.ran_well += seconds

    def _hire(self, count: int) -> int:
        """Start helpers until there are `count` threads, and say how many there are. The system may refuse more."""
        while self.hired < count - 1:
            seat = layouts.JOB_SEATS + (self.hired + 1) * layouts.SEAT_WORDS
            self.job[seat + layouts.SEAT_JOB], self.job[seat + layouts.SEAT_NUMBER] = self.address, self.hired + 1
            if not self.job[seat + layouts.SEAT_LOCK]:
                self.job[seat + layouts.SEAT_LOCK] = lock = _new_lock()
                _acquire(lock, 1)
            if _start_thread(self.job[layouts.JOB_HELPER], self.address + 8 * seat) == -1:
                return self.hired + 1
            self.hired += 1
        return max(count, 1)


class Load:
    """Until `busy_until`, launches use our own helpers, and their threads are halved `halvings` times."""

    def __init__(self) -> None:
        self.busy_until, self.halvings, self.ran_well = 0.0, 0, _RECOVERY
        self._lost, self._noted, self._pause = 0.0, 0.0, _FIRST_PAUSE

    def note(self, lost: float, now: float) -> None:
        # A pause earns no credit: a first launch after it that stalls again starts the next.
        credit = max(now - max(self._noted, self.busy_until), 0.0) * _LOSS_RATE
        self._lost, self._noted = max(min(self._lost, _LOSS_ALLOWED) - credit, 0.0) + lost, now
        if self._lost > _LOSS_ALLOWED:
            self.halvings = self.halvings + 1 if now < self.busy_until else 1
            self._pause = min(2 * self._pause, _LONGEST_PAUSE) if self.ran_well < _RECOVERY else _FIRST_PAUSE
            self.busy_until, self.ran_well = now + self._pause, 0.0


_load = Load()
# A launch takes a pool from here and puts it back, so concurrent callers and signal handlers each have their own.
idle: list[Pool] = []


@functools.cache
def _openmp() -> tuple[int, int] | None:
    """The functions that open and close a team of GNU OpenMP, if that is loaded. It hangs in a forked child."""
    if threads.is_forked_child() or not hasattr(os, "RTLD_NOLOAD"):
        return None
    folder = os.path.join(os.path.dirname(sys.modules["torch"].__file__ or ""), "lib")
    bundled = [name for name in os.listdir(folder) if name.startswith("libgomp")] if os.path.isdir(folder) else []
    for name in [*[os.path.join(folder, name) for name in sorted(bundled)], "libgomp.so.1"]:
        try:
            library = ctypes.CDLL(name, os.RTLD_NOLOAD)
        except OSError:
            continue
        return address_of(library.GOMP_parallel_start), address_of(library.GOMP_parallel_end)
    return None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=idle.clear)
    os.register_at_fork(after_in_child=_openmp.cache_clear)
