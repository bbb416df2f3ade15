"""Why a step is not fused, and the one warning that says so."""

import sys
import sysconfig
import traceback
import warnings
import weakref
from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple

_warned: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()
# Frames of these packages are not the user's.
_LIBRARIES = ("equinox", "flax", "jax", "jaxlib", "numpy", "opforge", "torch")
_PYTHONS_OWN = sysconfig.get_path("stdlib")

FEWER_PIECES = "keep units that belong together side by side, and use fewer, wider heads"
AS_A_STATE = "carry what changes as a state, and log from the layer's output"
DRAW_BEFORE = "draw before the loop, and pass one mask for all steps or join a draw for each step to x"
WITH_DETACH = "write its gradient with detach, as in `hard.detach() + (soft - soft.detach())`"
AS_A_FUNCTION = "write the hook as the backward pass of a torch.autograd.Function"
MOVE_OUT = "move that out of the step"
USE_WHERE = "compute both sides and choose with where"


class Unfusable(Exception):
    """What keeps a step from being fused, what to do about it, and the "file:line" to blame, if one is known."""

    def __init__(self, cause: str, remedy: str, place: str = "") -> None:
        super().__init__(cause)
        self.cause, self.remedy, self.place = cause, remedy, place

    def at(self, place: str) -> "Unfusable":
        """A copy with a place, unless it has one. It holds no traceback, and so keeps no frame alive."""
        return Unfusable(self.cause, self.remedy, self.place or place)


def unknown_operator(name: str) -> Unfusable:
    remedy = "write that with products and elementwise arithmetic, or apply it before the loop if it needs only x"
    return Unfusable(f"it uses {name}", remedy)


def users_place(frames: Iterable[tuple[str, int | None]]) -> str:
    """The innermost of these files and lines, given outermost first, that is not a library's."""
    own = [f"{file}:{line}" for file, line in frames if not is_of_library(file)]
    return own[-1] if own else ""


def place_of(function: Any) -> str:
    """Where a function of the user's is defined."""
    code = getattr(getattr(function, "func", function), "__code__", None)
    return users_place([(code.co_filename, code.co_firstlineno)] if code else [])


def place_in(error: BaseException) -> str:
    return users_place([(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)])


def is_of_library(file: str) -> bool:
    modules = filter(None, map(sys.modules.get, _LIBRARIES))
    roots = [(module.__file__ or "").removesuffix("__init__.py") for module in modules]
    is_pythons = file.startswith((_PYTHONS_OWN, "<frozen ")) and "site-packages" not in file
    return is_pythons or file.startswith(tuple(filter(None, roots)))


def _causes_of(owner: object) -> set[str]:
    try:
        return _warned.setdefault(getattr(owner, "__self__", owner), set())
    except TypeError:
        # Not every callable can be hashed and weakly referred to.
        return set()


def has_warned(owner: object, reason: Unfusable) -> bool:
    return reason.cause in _causes_of(owner)


def warn_once(owner: object, subject: str, reason: Unfusable) -> None:
    """Say, once for each `owner` and cause, why a step runs slowly. The warning comes from the user's call."""
    if has_warned(owner, reason):
        return
    frame: FrameType = sys._getframe()
    level = 1
    while frame.f_back is not None and is_of_library(frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    place = reason.place or f"{frame.f_code.co_filename}:{frame.f_lineno}"
    message = f"{subject} is not fused, and runs step by step: {reason.cause} ({place}). To fuse it, {reason.remedy}"
    warnings.warn(message, UserWarning, level)
    _causes_of(owner).add(reason.cause)


class Blame(NamedTuple):
    """The step to warn about. One is usually defined anew for each call, so it is known by its code."""

    caller: str
    code: Any
    place: str

    @classmethod
    def of(cls, caller: str, step: Any) -> "Blame":
        return cls(caller, getattr(getattr(step, "func", step), "__code__", type(step)), place_of(step))

    def warn(self, reason: Unfusable) -> None:
        warn_once(self.code, f"{self.caller}: the step", reason.at(self.place))
