"""`quantize`: the recurrent layers of a model with int8 weights."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from opforge.core import first_use
from opforge.core.errors import ArgumentError
from opforge.torch.cell_layer import Recurrent
from opforge.torch.conversion import Model, named_modules
from opforge.torch.int8_weights import (
    Factors,
    Int8Weights,
    replace_weight,
    stacked,
    widen_for_float_parameters,
    with_int8_weights,
)
from opforge.torch.layers.forms import COLUMN_SCALES, SCALES, VALUES
from opforge.torch.recurrent import GRU, LSTM, RNN


class _Int8Layer(Int8Weights):
    """A built-in layer. It keeps no list of its weights as `torch.nn` does, since that would hold them as floats."""

    _is_int8 = True
    # TorchScript's tracer would compile these, which need a real list of the weights.
    _scripted: Any = None
    _scripted_packed: Any = None
    __jit_unused_properties__ = ["all_weights", "_flat_weights"]  # noqa: RUF012

    def _stacked(self, name: str, index: int) -> Any:
        if not name.startswith("weight"):
            return super()._stacked(name, index)  # type: ignore[misc]
        names = [f"{name}_l{index}", f"{name}_l{index}_reverse"][: 2 if self.bidirectional else 1]
        weight = stacked([self._int8(each) for each in names])
        return weight if weight.scales.dtype == torch.float32 else weight.widened()

    def _int8(self, name: str) -> Factors:
        columns = getattr(self, name + COLUMN_SCALES) if name + COLUMN_SCALES in self._buffers else None
        return Factors(getattr(self, name + VALUES), getattr(self, name + SCALES), columns)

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
_UNKNOWN = (
    "it is not known which of its parameters are matrices. If the layer is fused, call it once on a sequence first"
)
_NEEDS_PARAMETERS = "it finds its matrices among its parameters; read them by name, as `self.weight` does"


def quantize(model: Model) -> Model:
    """Give the recurrent layers in `model` int8 weights, in place, and return `model`. They are then for inference.

    It takes `RNN`, `GRU` and `LSTM`, opforge's or `torch.nn`'s, and the matrices that the cells of `Recurrent` layers
    multiply by. Each row of a matrix has its own scale. To load a state dict saved afterwards, quantise the new model
    first.

    >>> layer = quantize(torch.nn.GRU(3, 4))
    >>> layer.state_dict()["weight_hh_l0_int8"].dtype, layer(torch.ones(5, 2, 3))[0].shape
    (torch.int8, torch.Size([5, 2, 4]))
    """
    modules = named_modules("quantize", model)
    layers = [module for module in modules.values() if isinstance(module, Recurrent)]
    in_cells = {part for layer in layers for part in layer.modules()}
    of_layers: dict[Module, list[str]] = {}
    of_cells: dict[Module, list[str]] = {}
    for name, module in modules.items():
        keys = []
        if isinstance(module, torch.nn.RNNBase):
            if not isinstance(module, Int8Weights):
                keys = of_layers[module] = _matrices_of_layer(name, module)
        elif module in in_cells:
            keys = of_cells[module] = [key for key, weight in module._parameters.items() if _is_matrix(name, weight)]
        for key in keys:
            weight = getattr(module, key)
            if not weight.is_meta and not weight.isfinite().all():
                raise ArgumentError(f"quantize: {key} of {name} holds NaN or infinity")
    count = _parameter_count(model)
    for layer, keys in of_layers.items():
        _round(layer, keys)
    cells = [cell for layer in layers for cell in (layer.cell, layer.reverse_cell) if cell is not None]
    reasons = _round_cells([cell for cell in cells if any(map(of_cells.get, cell.modules()))], of_cells)
    for module, keys in of_cells.items():
        if keys and not isinstance(module, Int8Weights):
            module.register_load_state_dict_pre_hook(widen_for_float_parameters)  # type: ignore[no-untyped-call]
    for name, module in modules.items():
        if module in reasons:
            warnings.warn(f"quantize: left {name} in floats, because {reasons[module]}", stacklevel=2)
    if not reasons and _parameter_count(model) == count:
        reason = "it has no recurrent layer that multiplies by a matrix of floats"
        warnings.warn(f"quantize: left the model as it is, because {reason}", stacklevel=2)
    return model


def _parameter_count(model: Module) -> int:
    return sum(len(module._parameters) for module in model.modules())


def _round(module: Module, keys: Iterable[str]) -> None:
    for key in keys:
        replace_weight(module, key)
        if not isinstance(module, Int8Weights):
            vars(module).pop("_flat_weights", None)
            module.__class__ = _CLASSES.get(type(module)) or with_int8_weights(type(module))  # type: ignore[arg-type]


def _round_cells(cells: Iterable[Module], candidates: dict[Module, list[str]]) -> dict[Module, str]:
    """Round the `candidates` that the cells only multiply by. It gives the reason for each cell that stays as it is."""
    probes = {cell: first_use.module("opforge.torch.layers.int8_probing").probe(cell) for cell in cells}
    multiplied, otherwise = set[Tensor](), set[Tensor]()
    for cell, probe in probes.items():
        own, others = probe.uses() if probe else ((), cell.parameters())
        multiplied.update(own)
        otherwise.update(others)
    matrices = multiplied - otherwise
    before = {module: (type(module), dict(module._parameters), dict(module._buffers)) for module in candidates}
    places: dict[Any, tuple[Module, str]] = {}
    for module, keys in candidates.items():
        chosen = [key for key in keys if module._parameters[key] in matrices]
        places |= {module._parameters[key]: (module, key) for key in chosen}
        _round(module, chosen)
    reasons = {cell: _UNKNOWN for cell, probe in probes.items() if not probe}
    for cell, probe in probes.items():
        if probe and not probe.still_holds(lambda leaf: getattr(*places[leaf]) if leaf in places else leaf):
            reasons[cell] = _NEEDS_PARAMETERS
            for module in before.keys() & set(cell.modules()):
                module.__class__, module._parameters, module._buffers = before[module]
    return reasons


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
