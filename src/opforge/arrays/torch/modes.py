"""What PyTorch is doing around a call. PyTorch has no public test for most of it, so the private ones are kept here."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes, is_in_torch_dispatch_mode

_CPU = torch.device("cpu")
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_has_storage = torch._C._has_storage
_jit_state = torch._C._get_tracing_state

in_functorch = torch._C._are_functorch_transforms_active
in_any_autocast = torch._C._is_any_autocast_enabled


def is_eager(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether the tensors hold plain data and nothing but reverse-mode autograd is watching."""
    for x in tensors:
        if type(x) not in _PLAIN or not _has_storage(x) or x.is_meta or x.is_nested:
            return False
    return not _is_watched()


def is_eager_on_host(inputs: Sequence[Any]) -> bool:
    """`is_eager`, for inputs that are all CPU tensors, outside autocast."""
    for x in inputs:
        if type(x) not in _PLAIN or not x.is_cpu or not _has_storage(x) or x.is_nested:
            return False
    return is_host(_CPU) and not (in_any_autocast() or _is_watched())


def _is_watched() -> bool:
    return bool(in_functorch() or is_in_torch_dispatch_mode() or forward_ad._current_level >= 0 or _jit_state())


def readable(x: torch.Tensor) -> torch.Tensor | None:
    """The tensor that holds the values of `x`; None while they are traced, batched or absent."""
    functorch = torch._C._functorch
    while functorch.is_gradtrackingtensor(x):
        x = functorch.get_unwrapped(x)
    return x if type(x) in _PLAIN and _has_storage(x) and not x.is_meta else None


def needs_own_operators(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether only PyTorch's own operators will do: in forward mode, and under the vmap of `is_grads_batched`."""
    return forward_ad._current_level >= 0 or any(map(torch._C._functorch.is_legacy_batchedtensor, tensors))


def wants_gradient(tensors: Sequence[torch.Tensor]) -> bool:
    if torch.is_grad_enabled():
        for x in tensors:
            if x.requires_grad:
                return True
    return False


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """Record gradients inside a custom operator, where the dispatcher has switched autograd off."""
    exclude, keys = torch._C._SetExcludeDispatchKeyGuard, torch._C.DispatchKey
    with exclude(keys.AutogradFunctionality, False), exclude(keys.ADInplaceOrView, False), torch.enable_grad():
        yield


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Plain autograd for this block, whatever is tracing, transforming or autocasting around it."""
    with contextlib.ExitStack() as stack:
        if _is_watched() or torch._C._is_torch_function_mode_enabled():
            for guard in (_disable_current_modes, torch._C.DisableTorchFunction, temporarily_clear_interpreter_stack):
                stack.enter_context(guard())
        with torch.inference_mode(False), torch.enable_grad(), torch._C._DisableAutocast():
            yield


def is_batching() -> bool:
    """Whether the innermost transform of `torch.func` is `vmap`."""
    functorch = torch._C._functorch
    return in_functorch() and functorch.peek_interpreter_stack().key() == functorch.TransformType.Vmap


def is_exporting() -> bool:
    return torch.compiler.is_exporting() or _jit_state() is not None


def is_exporting_onnx() -> bool:
    """Whether the default ONNX exporter is running. `torch.onnx` is slow to import, and loaded if it is."""
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export() and _jit_state() is None


def is_host(device: torch.device) -> bool:
    return device == _CPU
