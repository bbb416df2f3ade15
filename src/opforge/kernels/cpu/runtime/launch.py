"""Calling compiled kernels, on one thread or several, without the GIL.

A kernel takes a tuple. Each item is a NumPy array, of which it reads only the data pointer, or an address, or None for
memory that it will not touch. A call does one of `parts` shares of the work, and the first share is the largest. The
result depends on `parts` but not on the thread that runs a share, so it repeats bit for bit.
"""

import os
import threading
from collections.abc import Callable
from typing import Any, TypeAlias

from opforge.core import first_use, threads
from opforge.core.types import Array
from opforge.kernels.cpu.runtime import bindings, linking, pool
from opforge.kernels.cpu.runtime.cache import object_code

Memory: TypeAlias = Array | int | None
Serial: TypeAlias = Callable[[tuple[Memory, ...]], None]


class Kernel:
    """`entry` is for another kernel to call, on data of its own choosing, and `thread` for a thread to start with."""

    def __init__(self, code: bytes) -> None:
        run_part, self.entry, self.thread = linking.load(code, linking.ENTRIES).values()
        self.serial: Serial = bindings.serial(run_part)
        self._run = bindings.shared(run_part)

    def run(self, arrays: tuple[Memory, ...], parts: int, count: int) -> None:
        """Run all `parts`, where the user allows `count` threads. Both must be Python's own ints."""
        if parts == 1:
            self.serial(arrays)
        elif count == 1 or (taken := _idle_pool()) is None:
            self._run(arrays, parts, 0, 0, 0, 0)
        else:
            try:
                taken.launch(self._run, arrays, parts, count)
            finally:
                pool.idle.append(taken)

    def spread(self, arrays: tuple[Memory, ...], most_parts: int) -> None:
        """Run on as many threads as are allowed and useful."""
        count = threads.get_num_threads()
        self.run(arrays, min(count, most_parts), count)


def _idle_pool() -> pool.Pool | None:
    """None in a call that interrupted a compilation, if the pool's own kernel is still to be compiled."""
    try:
        return pool.idle.pop()
    except IndexError:
        pass
    try:
        code = kernel("pool.pool")
    except first_use.Unfinished:
        return None
    return pool.Pool(code.entry, code.thread)


_kernels: dict[tuple[Any, ...], Kernel] = {}
# Reentrant, because a signal handler runs on the thread that holds it.
_loading = threading.RLock()


def kernel(name: str, *variant: Any) -> Kernel:
    """The kernel that the factory `name` makes for these arguments.

    Call it from a planner: it raises `first_use.Unfinished` in a call that interrupted a compilation, and
    `plans.choose_kernel` then declines.
    """
    return loaded((name, *variant), lambda: object_code(name, variant))


def loaded(key: tuple[Any, ...], code: Callable[[], bytes]) -> Kernel:
    """The kernel of an object file, which is asked for once in a process."""
    if key not in _kernels:
        with _loading:
            if key not in _kernels:
                _kernels[key] = Kernel(code())
    return _kernels[key]


def count_loaded() -> int:
    return len(_kernels)


if hasattr(os, "register_at_fork"):
    # A fork waits for a compilation on another thread, whose locks in Numba and LLVM nobody would release in the child.
    os.register_at_fork(before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release)
