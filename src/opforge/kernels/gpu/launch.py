"""What every launch shares: which tensors qualify, their device, and where the result goes."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton

from opforge.compiler.triton.staged.tiles import Card
from opforge.core.operator import Attrs
from opforge.core.types import Tensor

# The widest access of one thread, in bytes.
VECTOR = 16

# A product fused with a subtraction is rounded differently from its twin, and `a x a` would not be 0.
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}

# Triton compiles assertions only in debug mode, which by default would add one of its own to every integer operation.
ASSERTING = {"debug": True, "sanitize_overflow": False}

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def accepts(x: Tensor) -> bool:
    """Subclasses, such as the fake tensors of `torch.compile`, may have no memory behind them."""
    return type(x) in (torch.Tensor, torch.nn.Parameter) and supports(x.device)


def supports(device: torch.device) -> bool:
    kind = device.type
    return _is_supported(device) if kind == "cuda" else kind == "cpu" and bool(triton.knobs.runtime.interpret)


@functools.cache
def _is_supported(device: torch.device) -> bool:
    """Triton needs this generation of NVIDIA's cards, and a C compiler for the code that launches its kernels."""
    # A ROCm build calls its cards CUDA too, and gives them capabilities of their own.
    if torch.version.hip is not None or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    try:
        triton.runtime.driver.active.utils.get_device_properties(device.index)
    except Exception as error:
        message = (
            f"Triton cannot start, so opforge's operators run without its GPU kernels. It needs a C compiler: {error}"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return False
    return True


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card()
    shared_memory = triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
    return Card(int(shared_memory), int(torch.cuda.get_device_properties(device).multi_processor_count))


def on_device_of(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current stream of the current device."""
    is_elsewhere = x.is_cuda and x.get_device() != torch.cuda.current_device()
    return torch.cuda.device(x.device) if is_elsewhere else contextlib.nullcontext()


def is_capturing(device: torch.device) -> bool:
    """Whether launches go into a CUDA graph, so that nothing may wait for the card."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def run(function: Callable[..., Tensor], inputs: Sequence[Tensor], attrs: Attrs, out: Tensor) -> Tensor:
    """`function(allocate, *tensors, **attrs)` fills and returns `allocate(shape)`, which is contiguous and aligned."""
    like = inputs[0]
    tensors = [x.resolve_conj().resolve_neg() for x in inputs]

    def allocate(shape: Sequence[int]) -> Tensor:
        if out is not None and _can_write(out, tensors):
            return out
        return torch.empty(tuple(shape), dtype=like.dtype, device=like.device)

    with on_device_of(like):
        result = function(allocate, *tensors, **attrs)
    return result if out is None or result is out else out.copy_(result)


def pointer(x: Tensor, dtype: torch.dtype) -> Any:
    """The memory of `x` as elements of another type, whatever its shape and strides."""
    return triton.reinterpret(x, dtype)


def _can_write(out: Tensor, inputs: Sequence[Tensor]) -> bool:
    if not out.is_contiguous() or out.data_ptr() % VECTOR or out.is_conj() or out.is_neg():
        return False
    start, end = _extent(out)
    return all(high <= start or end <= low for low, high in map(_extent, inputs))


def _extent(x: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size()
