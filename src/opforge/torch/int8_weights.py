"""Modules whose matrices are held in int8."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from opforge.arrays.on_import import when_imported
from opforge.arrays.torch import internals, modes
from opforge.ops.recurrent.quantized import Int8, rounded, tiny_column_scales
from opforge.torch.layers.forms import COLUMN_SCALES, SCALES, VALUES

_SUFFIXES = (VALUES, SCALES, COLUMN_SCALES)


class Factors(NamedTuple):
    """A matrix as a module holds it: bytes, scales of [rows, 1] and any column scales of [1, columns]."""

    values: torch.Tensor
    scales: torch.Tensor
    column_scales: torch.Tensor | None = None


class Int8Weights(torch.nn.Module):
    """In place of a parameter `w` it has the buffers `w_int8`, `w_scales` and, rarely, `w_column_scales`.

    Reading `w` gives their product.
    """

    _has_column_scales = False

    def __getattr__(self, name: str) -> Any:
        buffers = self.__dict__.get("_buffers", ())
        if name + VALUES in buffers:
            return widened(buffers[name + VALUES], buffers[name + SCALES], buffers.get(name + COLUMN_SCALES))
        return super().__getattr__(name)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """Whether a matrix has column scales follows from its values, and so from the state dict."""
        widen_for_float_parameters(self, state, prefix)
        for name in [key.removesuffix(VALUES) for key in self._buffers if key.endswith(VALUES)]:
            if (scales := self._buffers.get(name + SCALES)) is None:
                continue
            if prefix + name in state:
                state |= _as_buffers(prefix + name, state.pop(prefix + name))
            if prefix + name + COLUMN_SCALES in state:
                columns = getattr(self, name + VALUES).shape[1]
                self._buffers.setdefault(name + COLUMN_SCALES, scales.new_ones(1, columns))
            elif prefix + name + VALUES in state:
                self._buffers.pop(name + COLUMN_SCALES, None)
        _note_column_scales(self)
        super()._load_from_state_dict(state, prefix, *others)


def widen_for_float_parameters(module: torch.nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook before loading: the model that was saved may have rounded a parameter that this one keeps in floats."""
    for name in module._parameters:
        keys = [prefix + name + suffix for suffix in _SUFFIXES]
        if prefix + name not in state and keys[0] in state and keys[1] in state:
            state[prefix + name] = widened(*[state.pop(key, None) for key in keys])


def widened(values: torch.Tensor, scales: torch.Tensor, column_scales: torch.Tensor | None = None) -> torch.Tensor:
    """The matrix as floats. Dynamo keeps this call whole, which tells our int8 weights from a cell's own bytes."""
    return values * scales if column_scales is None else values * scales * column_scales


when_imported(internals.DYNAMO, lambda _: torch.compiler.allow_in_graph(widened))  # type: ignore[no-untyped-call]


def replace_weight(module: torch.nn.Module, name: str) -> None:
    weight = module._parameters.pop(name)
    assert weight is not None
    for key, buffer in _as_buffers(name, weight).items():
        module.register_buffer(key, buffer)
    _note_column_scales(module)


def _as_buffers(name: str, weight: torch.Tensor) -> dict[str, torch.Tensor]:
    wide = weight.detach().float()
    found = None if wide.is_meta else tiny_column_scales(wide.cpu().numpy())
    values, scales, columns = rounded(wide, None if found is None else torch.from_numpy(found).to(wide.device))
    buffers = {name + VALUES: values.contiguous(), name + SCALES: scales.to(weight.dtype).unsqueeze(1)}
    return buffers if columns is None else buffers | {name + COLUMN_SCALES: columns.to(weight.dtype).unsqueeze(0)}


def _note_column_scales(module: torch.nn.Module) -> None:
    """Keep a flag for whether there are any, since a built-in layer asks on each call."""
    vars(module)["_has_column_scales"] = any(name.endswith(COLUMN_SCALES) for name in module._buffers)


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
    """One weight of each direction, along a new first axis. `Factors` become an `Int8`."""
    if all(isinstance(weight, Factors) for weight in weights):
        values, scales, columns = zip(*weights, strict=True)
        if modes.in_jit_trace():
            # TorchScript's ONNX exporter would fold the bytes into floats. It folds no split.
            values = tuple([own.split(own.shape[0])[0] for own in values])
        like = next((own for own in columns if own is not None), None)
        filled = None if like is None else stacked([torch.ones_like(like) if own is None else own for own in columns])
        return Int8(stacked(values), stacked(scales)[:, :, 0], None if filled is None else filled[:, 0])
    tensors = [widened(*weight) if isinstance(weight, Factors) else weight for weight in weights]
    return tensors[0].unsqueeze(0) if len(tensors) == 1 else torch.stack(tensors)
