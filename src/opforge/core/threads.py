"""How many threads the CPU kernels use."""

import functools
import os
from contextvars import ContextVar

from opforge.core.cores import usable_cores
from opforge.core.errors import ArgumentError
from opforge.core.types import as_int

MAX_THREADS = 1024

# In the flags of /proc/self/stat.
_FORKED_WITHOUT_EXEC = 0x40

_importing_process = os.getpid()
_chosen: int | None = None
_override: ContextVar[int | None] = ContextVar("threads", default=None)


def set_num_threads(n: int) -> None:
    """Let kernels use up to `n` threads. Calls on PyTorch tensors follow `torch.get_num_threads()` instead."""
    global _chosen
    n = as_int("set_num_threads", "n", n)
    if not 1 <= n <= MAX_THREADS:
        raise ArgumentError(f"set_num_threads: n must be in [1, {MAX_THREADS}], got {n}")
    _chosen = n


def get_num_threads() -> int:
    """The most threads a kernel uses: what was set, else `OMP_NUM_THREADS`, else the cores this process may use."""
    return _override.get() or _chosen or _default()


class using_threads:
    """Use `n` threads for kernels called from this thread, as a host framework asks. A generator would cost more."""

    __slots__ = ("_n", "_token")

    def __init__(self, n: int) -> None:
        self._n = n

    def __enter__(self) -> None:
        self._token = _override.set(self._n)

    def __exit__(self, *exception: object) -> None:
        _override.reset(self._token)


def is_forked_child() -> bool:
    """Whether this process is a copy of another, whose thread pools it has inherited without their threads."""
    if os.getpid() != _importing_process:
        return True
    # The fork may have come before opforge was imported.
    try:
        with open("/proc/self/stat", "rb") as stat:
            return bool(int(stat.read().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)
    except OSError:
        return False


@functools.cache
def _default() -> int:
    # OpenMP allows a list, one count per level of nesting.
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(asked) if asked.isdecimal() and int(asked) > 0 else usable_cores(), MAX_THREADS)
