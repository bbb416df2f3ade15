"""Turning the recurrent layers of an existing model into opforge's, and back."""

import warnings
from collections.abc import Mapping
from typing import TypeVar

import torch
from torch.nn.utils import parametrize

from opforge.core.errors import DTypeError
from opforge.torch.cell_layer import Recurrent
from opforge.torch.loops.targets import unfuse
from opforge.torch.recurrent import GRU, LSTM, RNN

Model = TypeVar("Model", bound=torch.nn.Module)

_OURS: dict[type, type] = {torch.nn.RNN: RNN, torch.nn.GRU: GRU, torch.nn.LSTM: LSTM}
_THEIRS = {ours: theirs for theirs, ours in _OURS.items()}


def convert(model: Model) -> Model:
    """Make every `torch.nn.RNN`, `GRU` and `LSTM` in `model` one of opforge's, in place, and return `model`.

    Only each layer's class changes, so its parameters, hooks and ties stay, and so does an optimizer built earlier. A
    subclass may have a `forward` of its own, so it is left as it is, with a warning. It also warns if nothing changes.

    >>> convert(torch.nn.Sequential(torch.nn.GRU(3, 4)))[0].__module__
    'opforge.torch.recurrent'
    """
    modules = named_modules("convert", model)
    layers = {name: module for name, module in modules.items() if isinstance(module, tuple(_OURS))}
    theirs = {name: layer for name, layer in layers.items() if not isinstance(layer, tuple(_THEIRS))}
    if not theirs:
        reason = "its recurrent layers are opforge's already" if layers else "it has no torch.nn.RNN, GRU or LSTM"
        warnings.warn(f"convert: left the model as it is, because {reason}{_hint_for_cells(modules)}", stacklevel=2)
    _replace_classes("convert", theirs, _OURS)
    return model


def revert(model: Model) -> Model:
    """Undo `convert` and `fuse`, in place. opforge's `RNN`, `GRU` and `LSTM` in `model` become those of `torch.nn`.

    It serves tools that match a layer's exact class. The layers then take neither `lengths` nor `resets`.

    >>> type(revert(GRU(3, 4))) is torch.nn.GRU
    True
    """
    ours = {
        name: module for name, module in named_modules("revert", model).items() if isinstance(module, tuple(_THEIRS))
    }
    _replace_classes("revert", ours, _THEIRS)
    for module in model.modules():
        unfuse(module)
    return model


def named_modules(caller: str, model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    if not isinstance(model, torch.nn.Module):
        raise DTypeError(f"{caller}: needs a torch.nn.Module, got {type(model).__name__}")
    return {name or "the model": module for name, module in model.named_modules()}


def _replace_classes(caller: str, layers: Mapping[str, torch.nn.Module], replacements: Mapping[type, type]) -> None:
    for name, layer in layers.items():
        original = parametrize.type_before_parametrizations(layer)
        if original not in replacements:
            warnings.warn(f"{caller}: left {name} as it is, because {original.__name__} is a subclass", stacklevel=3)
            continue
        if original is type(layer):
            layer.__class__ = replacements[original]
        else:
            # A parametrized module has a class of its own, whose properties compute the weights.
            layer.__class__ = type(type(layer).__name__, (replacements[original],), dict(vars(type(layer))))
        # `torch.jit.script` leaves the names of the old class's methods here.
        vars(layer).pop("__overloads__", None)


def _hint_for_cells(modules: Mapping[str, torch.nn.Module]) -> str:
    fused = {part for module in modules.values() if isinstance(module, Recurrent) for part in module.modules()}
    for name, module in modules.items():
        if module not in fused and (isinstance(module, torch.nn.RNNCellBase) or type(module).__name__.endswith("Cell")):
            return f". To fuse a loop over {name}, a {type(module).__name__}, use opforge.torch.Recurrent"
    return ""
