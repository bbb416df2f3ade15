"""Python threads that share a kernel's parts where OpenMP cannot.

`concurrent.futures` refuses work once the main thread has returned, and holds locks that a call from a signal handler
would wait on forever. Here a caller takes parts itself, and waits only for helpers that have begun.
"""

import collections
import contextlib
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterable
from typing import TypeAlias

_Parts: TypeAlias = collections.deque[Callable[[], None]]

# The parts left of a call, and a lock that the helper holds while it works on them.
_requests: queue.SimpleQueue[tuple[_Parts, threading.Lock]] = queue.SimpleQueue()
_helpers: list[threading.Thread] = []


def share(parts: Iterable[Callable[[], None]], team: int) -> None:
    """Run every part, on up to `team` threads of which this is one."""
    left = collections.deque(parts)
    locks = [threading.Lock() for _ in range(_hire(min(team, len(left)) - 1))]
    try:
        for lock in locks:
            _requests.put((left, lock))
        _take(left)
    finally:
        left.clear()
        for lock in locks:
            with lock:
                pass


def _hire(wanted: int) -> int:
    """How many of the helpers wanted there are, after starting those that are missing."""
    if sys.is_finalizing():
        return 0
    # A process may be at its limit of threads, and Python 3.12 starts none at exit.
    with contextlib.suppress(RuntimeError):
        while len(_helpers) < wanted:
            helper = threading.Thread(target=_help, name="opforge", daemon=True)
            helper.start()
            _helpers.append(helper)
    return min(wanted, len(_helpers))


def _help() -> None:
    while True:
        left, lock = _requests.get()
        with lock:
            _take(left)


def _take(left: _Parts) -> None:
    with contextlib.suppress(IndexError):
        while True:
            left.popleft()()


def _forget_helpers() -> None:
    global _requests
    _requests = queue.SimpleQueue()
    _helpers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_helpers)
