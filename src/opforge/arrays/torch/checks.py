"""opforge's rules on tensors: one device, inference, and the values that can be seen without a stall."""

from collections.abc import Sequence
from typing import Any

import torch

from opforge.arrays.places import check_visible_values, mixed_devices
from opforge.arrays.torch import buffers, modes
from opforge.core.errors import DTypeError
from opforge.core.operator import Attrs, Operator
from opforge.core.plans import PlanCache
from opforge.core.types import Tensor, TensorType

_inferred = PlanCache()


def common_device(op: Operator, tensors: Sequence[torch.Tensor], attrs: Attrs, like: Tensor) -> torch.device:
    """The device of `like`, where every input must be. Lengths and indices may also be on the host."""
    device = buffers.device_of(like)
    for position, x in enumerate(tensors):
        if x.device != device and not (x.is_cpu and position in op.host_positions(attrs, len(tensors))):
            names = op.input_names(attrs, len(tensors))
            leader = next((name for name, other in zip(names, tensors, strict=True) if other is like), "out")
            raise mixed_devices(op, f"{leader} is on {device}", f"{names[position]} is on {x.device}")
    return device


def infer(op: Operator, tensors: Sequence[torch.Tensor], attrs: Attrs) -> tuple[TensorType, ...]:
    """The output types. Symbolic sizes pass through the rules as if they were ints, which leaves PyTorch its guards."""
    types = []
    for position, x in enumerate(tensors):
        try:
            types.append(buffers.type_of(x))
        except DTypeError as error:
            raise DTypeError(f"{op.label}: {op.input_names(attrs, len(tensors))[position]}: {error}") from None
    outputs = op.output_types(types, attrs)
    if any(output.shape is None for output in outputs):
        # The size of a shape tensor is the result's rank, which cannot stay symbolic.
        fixed = [
            TensorType(t.dtype, map(int, x.shape)) if x.ndim == 1 else t for t, x in zip(types, tensors, strict=True)
        ]
        return op.output_types(fixed, attrs)
    return outputs


def infer_cached(op: Operator, tensors: Sequence[torch.Tensor], attrs: Attrs) -> tuple[TensorType, ...]:
    """`infer` for an eager call."""
    key: tuple[Any, ...] = (op, *attrs.items(), op.exact_attrs(attrs))
    for x in tensors:
        key += (x.shape, x.dtype)
    types: tuple[TensorType, ...] = _inferred.get(key) or _inferred.keep(key, infer(op, tensors, attrs))
    return types


def check_host_values(op: Operator, tensors: Sequence[torch.Tensor], attrs: Attrs, on_host: Sequence[int]) -> None:
    """Run the value check on the lengths or indices at `on_host`, if they can be read."""
    if op.check_values is None or not on_host or any(modes.readable(tensors[p]) is None for p in on_host):
        return
    with modes.unseen_by_jit():
        if not any(isinstance(size, torch.SymInt) for x in tensors for size in x.shape):
            seen = [buffers.to_host(x) if position in on_host else None for position, x in enumerate(tensors)]
            check_visible_values(op, tensors, seen, attrs)
