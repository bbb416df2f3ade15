"""The built-in layers under `torch.fx.symbolic_trace`, which steps into every module that is not `torch.nn`'s."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Proxy

from opforge.arrays.torch import portable
from opforge.torch.scripting import Scriptable

_THEIRS = (torch.nn.RNN, torch.nn.GRU, torch.nn.LSTM)


def record(
    layer: Scriptable, proxy: Proxy, input: Any, states: Sequence[Any], lengths: Any, resets: Any
) -> tuple[Any, list[Any]]:
    """The output and the final states, from nodes that name nothing of opforge's, but for the loop over `resets`."""
    tracer: Any = proxy.tracer
    path = tracer.path_of_module(layer)
    # The tracer has stepped into any hooks, which a call of the module would run again.
    if lengths is None and resets is None and path and not (layer._forward_pre_hooks or layer._forward_hooks):
        tracer.root = _replacing(tracer.root, path.split("."), _as_theirs(layer))
        hx = None if states[0] is None else states[0] if len(states) == 1 else tuple(states)
        result = tracer.create_proxy("call_module", path, (input,) if hx is None else (input, hx), {})
        return result[0], [result[1]] if len(states) == 1 else [result[1][0], result[1][1]]
    lengths, resets = (v if v is None or isinstance(v, Proxy) else torch.as_tensor(v) for v in (lengths, resets))
    x = input
    if layer.batch_first:
        x, resets = x.transpose(0, 1), None if resets is None else resets.transpose(0, 1)
    h, c = layer._or_zeros(x, x.size(1), states[0], states[1] if len(states) == 2 else None)
    backwards, finals = layer._backwards(), []
    for index in range(layer.num_layers):
        if index and layer.dropout:
            x = _dropout(tracer, layer, path, x)
        own = slice(index * len(backwards), (index + 1) * len(backwards))
        weights = [getattr(layer, name) for names in layer._all_weights[own] for name in names]
        x, *final = portable.on_ragged_rows(
            layer.mode, x, lengths, resets, h[own], c[own], weights, layer.bias, layer.training, backwards
        )
        finals.append(final[: len(states)])
    return x.transpose(0, 1).contiguous() if layer.batch_first else x, list(map(torch.cat, zip(*finals, strict=True)))


def _dropout(tracer: Any, layer: Scriptable, path: str, x: Proxy) -> Any:
    """A module, so that `train()` and `eval()` reach it."""
    name = f"_{path.replace('.', '_')}_dropout"
    tracer.root = _replacing(tracer.root, [name], torch.nn.Dropout(layer.dropout).train(layer.training))
    return tracer.create_proxy("call_module", name, (x,), {})


def _as_theirs(layer: torch.nn.Module) -> torch.nn.Module:
    """The same attributes under `torch.nn`'s class."""
    twin: torch.nn.Module = object.__new__(next(cls for cls in _THEIRS if isinstance(layer, cls)))
    object.__setattr__(twin, "__dict__", vars(layer))
    return twin


def _replacing(root: torch.nn.Module, path: Sequence[str], module: torch.nn.Module) -> torch.nn.Module:
    """A shallow copy of `root` with `module` at `path`. The caller's model stays as it is."""
    if not path:
        return module
    copy, children = object.__new__(type(root)), dict[str, Any](root._modules)
    children[path[0]] = _replacing(children.get(path[0], module), path[1:], module)
    vars(copy).update(vars(root), _modules=children)
    return copy
