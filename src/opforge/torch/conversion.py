"""Turning the recurrent layers of an existing model into opforge's."""

import warnings
from typing import TypeVar

import torch
from torch.nn.utils import parametrize

from opforge.core.errors import DTypeError
from opforge.torch.recurrent import GRU, LSTM, RNN

Model = TypeVar("Model", bound=torch.nn.Module)

_REPLACEMENTS: dict[type, type[torch.nn.Module]] = {torch.nn.RNN: RNN, torch.nn.GRU: GRU, torch.nn.LSTM: LSTM}


def convert(model: Model) -> Model:
    """Make every `torch.nn.RNN`, `GRU` and `LSTM` in `model` one of opforge's, in place, and return `model`.

    Only each layer's class changes, so its parameters, hooks and ties stay, and so does an optimizer built earlier. A
    subclass may have a `forward` of its own, so it is left as it is, with a warning.

    >>> convert(torch.nn.Sequential(torch.nn.GRU(3, 4)))[0].__module__
    'opforge.torch.recurrent'
    """
    if not isinstance(model, torch.nn.Module):
        raise DTypeError(f"convert: needs a torch.nn.Module, got {type(model).__name__}")
    for name, module in model.named_modules():
        original = parametrize.type_before_parametrizations(module)
        replacement = _REPLACEMENTS.get(original)
        if replacement is None:
            if isinstance(module, tuple(_REPLACEMENTS)):
                message = f"convert: left {name or 'the model'} as it is, because {original.__name__} is a subclass"
                warnings.warn(message, stacklevel=2)
        elif original is type(module):
            module.__class__ = replacement
        else:
            # A parametrized module has a class of its own, whose properties compute the weights.
            module.__class__ = type(type(module).__name__, (replacement,), dict(vars(type(module))))
    return model
