"""Telling whether a step does the same each time, so that tracing it once freezes nothing, and warning if not fused."""

import contextlib
import pickle
import random
import sys
import warnings
import weakref
from typing import Any

_warned: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()

VARIES = "it differs from one call to the next, as a step that draws random numbers or counts its calls does"


def generator_states() -> Any:
    """The states of Python's and NumPy's global generators. A coin tossed with them may fall the same way twice."""
    numpy_random = sys.modules.get("numpy.random")
    return random.getstate(), None if numpy_random is None else pickle.dumps(numpy_random.get_state(legacy=False))


def warn_once(owner: object, subject: str, reason: str, stacklevel: int) -> None:
    """Say, once for each `owner` and reason, why a step runs slowly. `stacklevel` counts from the caller."""
    seen: set[str] = set()
    # Not every callable can be hashed and weakly referred to.
    with contextlib.suppress(TypeError):
        seen = _warned.setdefault(getattr(owner, "__self__", owner), seen)
    if reason not in seen:
        warnings.warn(f"{subject} is not fused, and runs step by step: {reason}", UserWarning, stacklevel + 1)
        seen.add(reason)
