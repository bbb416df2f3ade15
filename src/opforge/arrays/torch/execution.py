"""Computing an operator: by a kernel, or from other calls on the same device."""

import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from opforge import ops
from opforge.arrays.torch import buffers, checks, modes, native
from opforge.core.dispatch import apply
from opforge.core.errors import DTypeError
from opforge.core.operator import Attrs, Operator
from opforge.core.threads import using_threads
from opforge.core.types import TensorType
from opforge.ops.lengths import BOUND_LENGTHS, clamp
from opforge.ops.recurrent.composed import step_by_step
from opforge.ops.recurrent.layers import GRU, LSTM, backward_by_steps
from opforge.ops.recurrent.signature import Operands

Tensors = Sequence[torch.Tensor]

LAYERS = {op: layer for layer in (GRU, LSTM) for op in (layer.forward, layer.training, layer.backward)}


def compute(op: Operator, tensors: Tensors, attrs: Attrs) -> tuple[torch.Tensor, ...]:
    """The outputs for tensors that hold plain data, with no regard for autograd."""
    device = leading_device(op, tensors, attrs)
    on_host = modes.is_host(device)
    if on_host and (op.kernel is not None or op.decompose is None):
        return on_cpu(op, tensors, attrs)
    types = checks.infer(op, tensors, attrs)
    if on_host and op.check_values is not None:
        op.check_values(*map(buffers.view_of, tensors), **attrs)
    tensors = tensors if on_host else upload(op, tensors, attrs, device)
    result = NotImplemented if on_host else on_gpu(op, tensors, attrs)
    if result is NotImplemented:
        result = compose(op, tensors, attrs, types, device)
    if result is not NotImplemented:
        return tuple([_unshared(y, tensors) for y in op.unpack(result)])
    if on_host:
        return on_cpu(op, tensors, attrs)
    raise no_implementation(op, tensors, attrs, device)


def on_cpu(op: Operator, tensors: Tensors, attrs: Attrs) -> tuple[torch.Tensor, ...]:
    """Run the CPU kernel, or else the reference, on the tensors' own memory."""
    try:
        arrays = [buffers.view_of(x) for x in tensors]
    except DTypeError:
        checks.infer(op, tensors, attrs)
        raise
    with using_threads(torch.get_num_threads()):
        results = op.unpack(apply(op, arrays, attrs))
    if op.view or op.kernel is None:
        # Autograd must see every alias, and cannot see one made by NumPy.
        results = tuple([y.copy() if any(np.may_share_memory(x, y) for x in arrays) else y for y in results])
    return tuple([buffers.adopt(y) for y in results])


def on_gpu(op: Operator, tensors: Tensors, attrs: Attrs, out: torch.Tensor | None = None) -> Any:
    """The GPU kernel's result, or NotImplemented."""
    if op.kernel is None:
        return NotImplemented
    return importlib.import_module("opforge.kernels.gpu").run(op, tensors, attrs, out=out)


def compose(op: Operator, tensors: Tensors, attrs: Attrs, types: Sequence[TensorType], device: torch.device) -> Any:
    """The result from calls that PyTorch can differentiate, or NotImplemented. All inputs are on `device`."""
    if op in LAYERS:
        return _compose_layer(op, tensors, attrs, types, device)
    if op is BOUND_LENGTHS:
        return clamp(*tensors, **attrs)
    if op.name in native.TABLE:
        return native.run(op, tensors, attrs, types[0], device)
    return NotImplemented if op.decompose is None else op.decompose(*tensors, **attrs)


def _compose_layer(op: Operator, tensors: Tensors, attrs: Attrs, types: Sequence[Any], device: torch.device) -> Any:
    layer = LAYERS[op]
    if op is layer.backward:
        return backward_by_steps(layer.cell, tensors, **attrs)
    options = {name: value for name, value in attrs.items() if name not in ("given", "padded")}
    operands = Operands.of(tensors, attrs["given"])
    results: Any = NotImplemented
    if not modes.is_host(device) and modes.is_eager(tensors):
        results = importlib.import_module("opforge.arrays.torch.vendor_recurrent").run(layer.cell, operands, **options)
    if results is NotImplemented:
        results = step_by_step(layer.cell, operands, **options)
    if op is layer.forward:
        return results
    return *results, tensors[0].new_zeros(types[-1].shape if attrs.get("padded") else 0)


def upload(op: Operator, tensors: Tensors, attrs: Attrs, device: torch.device) -> Tensors:
    """The inputs with host lengths and indices checked, then moved to `device`."""
    on_host = [position for position in op.host_positions(attrs, len(tensors)) if tensors[position].is_cpu]
    if not on_host:
        return tensors
    checks.check_host_values(op, tensors, attrs, on_host)
    if modes.is_host(device):
        return tensors
    return [x.to(device) if position in on_host else x for position, x in enumerate(tensors)]


def leading_device(op: Operator, tensors: Tensors, attrs: Attrs) -> torch.device:
    """The device of the first input that is not lengths or indices."""
    on_host = op.host_positions(attrs, len(tensors)) if op not in LAYERS else ()
    leader = next((x for position, x in enumerate(tensors) if position not in on_host), None)
    return buffers.device_of(tensors[0] if leader is None and tensors else leader)


def no_implementation(op: Operator, tensors: Tensors, attrs: Attrs, device: torch.device) -> DTypeError:
    problem = f"there is no implementation for these inputs on {device}; move them to the CPU"
    return DTypeError(op.explain(problem, [buffers.type_of(x) for x in tensors], attrs))


def _unshared(y: torch.Tensor, tensors: Tensors) -> torch.Tensor:
    """A decomposition may hand back a view, which neither autograd nor the compiler expects of an opaque call."""
    return ops.copy(y) if y._is_view() or any(y is x for x in tensors) else y  # type: ignore[no-any-return]
