"""`quantize`: the recurrent layers of a model with int8 weights."""

import warnings
from typing import Any

import torch
from torch import Tensor

from opforge.core.errors import ArgumentError
from opforge.ops.recurrent.quantized import Int8
from opforge.torch.cell_layer import Recurrent
from opforge.torch.conversion import Model, named_modules
from opforge.torch.direct import SCALES, VALUES
from opforge.torch.int8_weights import Int8Weights, replace_weight, stacked, with_int8_weights
from opforge.torch.recurrent import GRU, LSTM, RNN


class _Int8Layer(Int8Weights):
    """A built-in layer. It keeps no list of its weights as `torch.nn` does, since that would hold them as floats."""

    _is_int8 = True

    def _stacked(self, name: str, index: int) -> Any:
        if not name.startswith("weight"):
            return super()._stacked(name, index)  # type: ignore[misc]
        names = [f"{name}_l{index}", f"{name}_l{index}_reverse"][: 2 if self.bidirectional else 1]
        weight = stacked([Int8(getattr(self, each + VALUES), getattr(self, each + SCALES)[:, 0]) for each in names])
        return weight if weight.scales.dtype == torch.float32 else weight.widened()

    @property
    def _flat_weights(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._flat_weights_names]

    def flatten_parameters(self) -> None:
        """There is nothing to flatten."""

    _init_flat_weights = _update_flat_weights = flatten_parameters

    def __prepare_scriptable__(self) -> Any:
        raise ArgumentError("a layer with int8 weights cannot be scripted; use torch.export, or the model in floats")


class Int8RNN(_Int8Layer, RNN):  # type: ignore[override, misc]
    """An `RNN` after `quantize`."""


class Int8GRU(_Int8Layer, GRU):  # type: ignore[override, misc]
    """A `GRU` after `quantize`."""


class Int8LSTM(_Int8Layer, LSTM):  # type: ignore[override, misc]
    """An `LSTM` after `quantize`."""


_CLASSES: dict[type, type] = {
    **dict.fromkeys((torch.nn.RNN, RNN), Int8RNN),
    **dict.fromkeys((torch.nn.GRU, GRU), Int8GRU),
    **dict.fromkeys((torch.nn.LSTM, LSTM), Int8LSTM),
}


def quantize(model: Model) -> Model:
    """Give the recurrent layers in `model` int8 weights, in place, and return `model`. They are then for inference.

    It takes `RNN`, `GRU` and `LSTM`, opforge's or `torch.nn`'s, and the matrices in the cells of `Recurrent` layers.
    Each row of a matrix has its own scale. To load a state dict saved afterwards, quantise the new model first.

    >>> layer = quantize(torch.nn.GRU(3, 4))
    >>> layer.state_dict()["weight_hh_l0_int8"].dtype, layer(torch.ones(5, 2, 3))[0].shape
    (torch.int8, torch.Size([5, 2, 4]))
    """
    modules = named_modules("quantize", model)
    in_cells = {part for module in modules.values() if isinstance(module, Recurrent) for part in module.modules()}
    chosen: dict[torch.nn.Module, list[str]] = {}
    for name, module in modules.items():
        if isinstance(module, Int8Weights):
            continue
        if isinstance(module, torch.nn.RNNBase):
            chosen[module] = _matrices_of_layer(name, module)
        elif module in in_cells:
            chosen[module] = [key for key, weight in module._parameters.items() if _is_matrix(name, weight)]
        for key in chosen.get(module, ()):
            weight = getattr(module, key)
            if not weight.is_meta and not weight.isfinite().all():
                raise ArgumentError(f"quantize: {key} of {name} holds NaN or infinity")
    if not any(chosen.values()):
        warnings.warn("quantize: left the model as it is, because it has no recurrent layer in floats", stacklevel=2)
    for module, keys in chosen.items():
        for key in keys:
            replace_weight(module, key)
        if keys:
            vars(module).pop("_flat_weights", None)
            module.__class__ = _CLASSES.get(type(module)) or with_int8_weights(type(module))  # type: ignore[arg-type]
    return model


def _matrices_of_layer(name: str, layer: torch.nn.RNNBase) -> list[str]:
    keys = [key for key in layer._flat_weights_names if key.startswith("weight")]
    if any(key not in layer._parameters for key in keys):
        raise ArgumentError(f"quantize: {name} computes its weights; remove its pruning or parametrization first")
    if type(layer) not in _CLASSES:
        warnings.warn(f"quantize: left {name} as it is, because {type(layer).__name__} is a subclass", stacklevel=3)
        return []
    if not getattr(layer, keys[0]).is_floating_point():
        raise ArgumentError(f"quantize: the weights of {name} must be floats, got {getattr(layer, keys[0]).dtype}")
    return keys


def _is_matrix(name: str, weight: Tensor | None) -> bool:
    if isinstance(weight, torch.nn.parameter.UninitializedParameter):
        raise ArgumentError(f"quantize: {name} is lazy; call the model once first")
    return weight is not None and weight.is_floating_point() and weight.dim() == 2 and min(weight.shape) > 1
