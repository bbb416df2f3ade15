"""The built-in layers under `torch.fx.symbolic_trace`, which steps into every module that is not `torch.nn`'s."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Proxy

from opforge.arrays.torch import internals, portable
from opforge.arrays.torch.torchscript.scripting import Scriptable
from opforge.core.errors import ArgumentError

_THEIRS = (torch.nn.RNN, torch.nn.GRU, torch.nn.LSTM)


def record(layer: Scriptable, proxy: Proxy, input: Any, hx: Any, lengths: Any, resets: Any) -> tuple[Any, Any]:
    """The output and the final state, from nodes that name nothing of opforge's where PyTorch's can do the same."""
    if layer._is_int8:
        raise ArgumentError("torch.fx cannot trace a layer with int8 weights; use torch.export")
    tracer: Any = proxy.tracer
    path = tracer.path_of_module(layer)
    lengths, resets = (v if v is None or isinstance(v, Proxy) else torch.as_tensor(v) for v in (lengths, resets))
    # The tracer has stepped into any hooks, which a call of the module would run again.
    if not internals.has_forward_hooks(layer):
        if lengths is None and resets is None and path:
            return _call(tracer, path, _as_theirs(layer), (input,) if hx is None else (input, hx))
        # A graph has neither a loop for the resets, nor a branch for an argument that is left out.
        if resets is not None or _is_optional(hx) or _is_optional(lengths):
            return _call(tracer, path or "layer", layer, (input, hx, lengths, resets))
    return _traced_through(tracer, layer, path, input, hx, lengths, resets)


def _is_optional(argument: Any) -> bool:
    """Whether it is a parameter of the traced `forward` that defaults to None."""
    return isinstance(argument, Proxy) and argument.node.op == "placeholder" and argument.node.args == (None,)


def _call(tracer: Any, path: str, layer: Any, arguments: tuple[Any, ...]) -> tuple[Any, Any]:
    tracer.root = _replacing(tracer.root, path.split("."), layer)
    result = tracer.create_proxy("call_module", path, arguments, {})
    return result[0], (result[1][0], result[1][1]) if layer.mode == "LSTM" else result[1]


def _traced_through(
    tracer: Any, layer: Scriptable, path: str, x: Any, hx: Any, lengths: Any, resets: Any
) -> tuple[Any, Any]:
    is_lstm = layer.mode == "LSTM"
    if layer.batch_first:
        x, resets = x.transpose(0, 1), None if resets is None else resets.transpose(0, 1)
    h, c = (hx[0], hx[1]) if is_lstm and hx is not None else (hx, None)
    h, c = layer._or_zeros(x, x.size(1), h, c)
    backwards, hs, cs = layer._backwards(), [], []
    for index in range(layer.num_layers):
        if index and layer.dropout:
            x = _dropout(tracer, layer, path, x)
        own = slice(index * len(backwards), (index + 1) * len(backwards))
        weights = [getattr(layer, name) for names in layer._all_weights[own] for name in names]
        x, last_h, last_c = portable.on_ragged_rows(
            layer.mode, x, lengths, resets, h[own], c[own], weights, layer.bias, layer.training, backwards
        )
        hs.append(last_h)
        cs.append(last_c)
    y = x.transpose(0, 1).contiguous() if layer.batch_first else x
    return y, (torch.cat(hs), torch.cat(cs)) if is_lstm else torch.cat(hs)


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
