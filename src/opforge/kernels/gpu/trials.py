"""What the first use of any kernel on a card involves: a comparison, and a warning if that fails."""

import textwrap
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor


def are_close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """By their norms: rounding can tip single units over a kink, and change their gradients by any amount."""
    found, expected = found.detach().double(), expected.detach().double()
    error, size = (torch.where(expected.isfinite(), x, 0).norm() for x in (found - expected, expected))
    return bool(error <= tolerance * size + 1e-6)


def described(error: Exception) -> str:
    return f"raised {type(error).__name__}: {textwrap.shorten(str(error), 200)}"


def warn_of_dropped(faults: Sequence[str]) -> None:
    message = f"opforge dropped {len(faults)} way(s) of running a loop on this card: {'; '.join(faults)}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)
