"""What the converters share: arguments that must be known while loading, and results that we do not give."""

from dataclasses import dataclass
from typing import Any

from opforge.core.errors import ModelError
from opforge.core.folding import entries_of
from opforge.core.graph import Value

# In a table of fixed attributes: one that repeats others or has no effect, so that any value will do.
ANY = object()


@dataclass(frozen=True)
class Unavailable:
    """One of an operator's results, which is refused only if the model reads it."""

    what: str


def known(argument: Any) -> Any:
    """An argument that must be known while loading, with integer tensors turned into scalars and tuples."""
    if isinstance(argument, tuple):
        return tuple([known(item) for item in argument])
    if not isinstance(argument, Value):
        return argument
    entries = entries_of(argument)
    if entries is None:
        raise ModelError(f"an axis, bound or size that is computed from data ({argument.type}) is not supported")
    return tuple(entries.tolist()) if entries.ndim else entries.item()


def require_channels_first(format: Any) -> None:
    if format not in ("NCHW", "NCDHW", 0, 14):  # MindSpore numbers its formats where they are inputs.
        raise ModelError(f"format={format!r} is not supported, only channels first")
