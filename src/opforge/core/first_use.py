"""Work that a first call does, such as importing or compiling, and that must not start again inside itself.

A signal handler or a finalizer can call opforge between any two steps of another call on the same thread. It cannot
wait for that call, so where it needs what that call has half done, it gets `Unfinished` and does without.
"""

import contextvars
import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

from opforge.core.errors import OpforgeError

T = TypeVar("T")

_underway: contextvars.ContextVar[tuple[str, ...]] = contextvars.ContextVar("first_use", default=())


class Unfinished(OpforgeError):
    """A call needs what the call that it interrupted is still preparing."""


def run(activity: str, work: Callable[..., T], *arguments: Any) -> T:
    """`work(*arguments)`, unless this thread is in the midst of the same activity."""
    underway = _underway.get()
    if activity in underway:
        raise Unfinished(f"this call interrupted another that is still {activity}; repeat it once that has returned")
    # In a context of its own the mark needs no resetting, which an exception from a handler could skip.
    context = contextvars.copy_context()
    context.run(_underway.set, (*underway, activity))
    return context.run(with_room, work, *arguments)


def with_room(work: Callable[..., T], *arguments: Any) -> T:
    """`work(*arguments)`, for work that recurses deeply, as compilers do.

    CPython maps a block for its frames whenever calls outgrow the last one, and unmaps it when they return, which may
    happen thousands of times a second. This function's frame is huge, and so gets a block with room for all the others.
    """
    return work(*arguments)


with_room.__code__ = with_room.__code__.replace(co_stacksize=1 << 15)


def is_underway() -> bool:
    return bool(_underway.get())


@functools.cache
def module(name: str) -> ModuleType:
    """A module that has run to its end. A plain import returns the half that an interrupted import has run."""
    return run("importing", importlib.import_module, name)
