"""Modules whose matrices are held in int8, and finding those matrices in the recording of a cell."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opforge.ops.recurrent.quantized import Int8, rounded
from opforge.torch.direct import SCALES, VALUES


class Int8Weights(torch.nn.Module):
    """In place of a parameter `w` it has the buffers `w_int8` and `w_scales`. Reading `w` gives their product."""

    def __getattr__(self, name: str) -> Any:
        buffers = self.__dict__.get("_buffers", ())
        if name + VALUES in buffers:
            return buffers[name + VALUES] * buffers[name + SCALES]
        return super().__getattr__(name)


def replace_weight(module: torch.nn.Module, name: str) -> None:
    weight = module._parameters.pop(name)
    assert weight is not None
    values, scales = rounded(weight.detach().float())
    module.register_buffer(name + VALUES, values.contiguous())
    module.register_buffer(name + SCALES, scales.to(weight.dtype).unsqueeze(1))


@functools.cache
def with_int8_weights(original: type) -> type:
    """A subclass of a user's module. It has no name to be found by, so a pickle holds the original class."""

    def reduce(self: torch.nn.Module, protocol: int) -> Any:
        return _new_module, (original,), self.__getstate__()  # type: ignore[no-untyped-call]

    return type(original.__name__, (Int8Weights, original), {"__reduce_ex__": reduce})


def _new_module(original: type) -> Any:
    return object.__new__(with_int8_weights(original))


def int8_buffers(cell: torch.nn.Module) -> frozenset[int]:
    """The identities of the int8 matrices in a cell. Bytes that it keeps of its own accord are not among them."""
    modules = [module for module in cell.modules() if isinstance(module, Int8Weights)]
    return frozenset([id(x) for module in modules for name, x in module._buffers.items() if name.endswith(VALUES)])


class Unmultiplied(NamedTuple):
    """`values * scales`, both of one shape, so that a view of the product is the same view of each."""

    values: Tensor
    scales: Tensor

    def as_int8(self) -> Int8 | None:
        """None unless each row still has one scale."""
        is_matrix = self.values.dim() == 2 and self.scales.stride(1) == 0 and self.scales.dtype == torch.float32
        return Int8(self.values, self.scales[:, 0]) if is_matrix else None


def multiplied(x: Tensor | Unmultiplied) -> Tensor:
    return x.values * x.scales if isinstance(x, Unmultiplied) else x


def stacked(weights: Sequence[Any]) -> Any:
    """One weight of each direction, along a new first axis."""
    if all(isinstance(weight, Int8) for weight in weights):
        return Int8(*map(stacked, zip(*weights, strict=True)))
    tensors = [weight.widened() if isinstance(weight, Int8) else weight for weight in weights]
    return tensors[0].unsqueeze(0) if len(tensors) == 1 else torch.stack(tensors)
