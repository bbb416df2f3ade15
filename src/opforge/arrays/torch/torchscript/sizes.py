"""Sizes under `torch.jit.trace`, which gives them as tensors so that it can record arithmetic on them."""

import operator
from collections.abc import Callable
from typing import Any, Self

import torch

from opforge.arrays.torch import internals, modes


def _recorded(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def method(self: "TracedSize", other: Any) -> Any:
        if not isinstance(other, int):
            return function(self.tensor, other) if isinstance(other, torch.Tensor | float) else NotImplemented
        value = function(int(self), int(other))
        # A slice's open end, say, can be past what a tensor holds.
        fits = max(abs(value), abs(int(other))) < 2**63
        return TracedSize(value, function(self.tensor, as_tensors(other))) if fits else value

    return method


class TracedSize(int):
    """To opforge's rules it is its present value. `tensor` is how the trace computes it."""

    tensor: torch.Tensor

    def __new__(cls, value: int, tensor: torch.Tensor) -> Self:
        size = super().__new__(cls, value)
        size.tensor = tensor
        return size

    __add__ = __radd__ = _recorded(operator.add)
    __mul__ = __rmul__ = _recorded(operator.mul)
    __sub__, __rsub__ = _recorded(operator.sub), _recorded(lambda a, b: b - a)
    __floordiv__, __rfloordiv__ = _recorded(operator.floordiv), _recorded(lambda a, b: b // a)
    __mod__, __rmod__ = _recorded(operator.mod), _recorded(lambda a, b: b % a)

    def __neg__(self) -> "TracedSize":
        return TracedSize(-int(self), -self.tensor)

    def max(self, other: int) -> "TracedSize":
        return TracedSize(max(int(self), other), self.tensor.clamp(min=other))


def as_size(x: torch.Tensor) -> int:
    """An integer scalar as a size, which a trace goes on computing from it."""
    with modes.unseen_by_jit():
        value = operator.index(x)
    return TracedSize(value, x.reshape(()).long() if x.ndim else x.long()) if internals.jit_state() else value


def as_sizes(attr: Any) -> Any:
    """An attribute in which sizes that were read from `.shape` are `TracedSize`s."""
    if type(attr) is tuple or type(attr) is torch.Size:
        return tuple(map(as_sizes, attr))
    return as_size(attr) if isinstance(attr, torch.Tensor) else attr


def as_tensors(attr: Any) -> Any:
    """An attribute as PyTorch's calls must get it, if the trace is not to take its sizes for constants."""
    if type(attr) is tuple:
        return tuple(map(as_tensors, attr))
    return attr.tensor if isinstance(attr, TracedSize) else attr
