"""The reversals as modules."""

# `torch.jit` lists no exports, and TorchScript misreads a comment that would say so on the line itself.
# mypy: disable-error-code="attr-defined"

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Proxy

from opforge import ops
from opforge.arrays.torch import portable
from opforge.core.types import as_int, as_ints


class Reverse(torch.nn.Module):
    """`of.reverse` along one axis, or several.

    >>> Reverse(-1)(torch.tensor([[1, 2, 3]]))
    tensor([[3, 2, 1]])
    """

    def __init__(self, axis: int | Sequence[int]) -> None:
        super().__init__()
        axes = as_ints("Reverse", "axis", axis)
        self.axis = axes[0] if isinstance(axis, int) else axes

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # TorchScript leaves out a branch only under this exact test.
        if not torch.jit.is_scripting():  # noqa: SIM102
            if not isinstance(x, Proxy):
                result: torch.Tensor = ops.reverse(x, self.axis)
                return result
        axis = self.axis
        return x.flip([axis] if isinstance(axis, int) else list(axis)).contiguous()

    def extra_repr(self) -> str:
        return f"axis={self.axis}"


class ReverseSequence(torch.nn.Module):
    """`of.reverse_sequence`: the first `lengths[b]` steps of each row `b` reversed, and its padding left in place.

    >>> ReverseSequence()(torch.tensor([[1, 2, 3], [4, 5, 0]]), [3, 2]).tolist()
    [[3, 2, 1], [5, 4, 0]]
    """

    def __init__(self, seq_axis: int = 1, batch_axis: int = 0) -> None:
        super().__init__()
        self.seq_axis = as_int("ReverseSequence", "seq_axis", seq_axis)
        self.batch_axis = as_int("ReverseSequence", "batch_axis", batch_axis)

    def forward(self, x: torch.Tensor, lengths: Any) -> torch.Tensor:
        if torch.jit.is_scripting():
            assert isinstance(lengths, torch.Tensor), "lengths must be a tensor"
            return self._portable(x, lengths)
        elif isinstance(x, Proxy):
            return self._portable(x, lengths if isinstance(lengths, Proxy) else torch.as_tensor(lengths))
        else:
            result: torch.Tensor = ops.reverse_sequence(x, lengths, seq_axis=self.seq_axis, batch_axis=self.batch_axis)
            return result

    def _portable(self, x: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        axes = [self.seq_axis, self.batch_axis]
        x = x.movedim(axes, [0, 1])
        return portable.reversed_rows(x, portable.checked_steps(x, lengths)).movedim([0, 1], axes).contiguous()

    def extra_repr(self) -> str:
        return f"seq_axis={self.seq_axis}, batch_axis={self.batch_axis}"
