"""Modules whose matrices are held in int8."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from opforge.arrays.on_import import when_imported
from opforge.ops.recurrent.quantized import Int8, rounded
from opforge.torch.direct import SCALES, VALUES


class Int8Weights(torch.nn.Module):
    """In place of a parameter `w` it has the buffers `w_int8` and `w_scales`. Reading `w` gives their product."""

    def __getattr__(self, name: str) -> Any:
        buffers = self.__dict__.get("_buffers", ())
        if name + VALUES in buffers:
            return widened(buffers[name + VALUES], buffers[name + SCALES])
        return super().__getattr__(name)


def widened(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Dynamo keeps this call whole, which tells our bytes from any that a cell keeps of its own accord."""
    return values * scales


when_imported("torch._dynamo", lambda _: torch.compiler.allow_in_graph(widened))  # type: ignore[no-untyped-call]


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


def has_int8_weights(model: torch.nn.Module) -> bool:
    return any(isinstance(module, Int8Weights) for module in model.modules())


def stacked(weights: Sequence[Any]) -> Any:
    """One weight of each direction, along a new first axis."""
    if all(isinstance(weight, Int8) for weight in weights):
        return Int8(*map(stacked, zip(*weights, strict=True)))
    tensors = [weight.widened() if isinstance(weight, Int8) else weight for weight in weights]
    return tensors[0].unsqueeze(0) if len(tensors) == 1 else torch.stack(tensors)
