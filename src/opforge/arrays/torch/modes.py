"""What PyTorch is doing around a call."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from opforge.arrays.torch import internals

_CPU = torch.device("cpu")
PLAIN = (torch.Tensor, torch.nn.Parameter)

# Unlike `internals.jit_state`, it can be called in code that Dynamo traces.
in_jit_trace: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]


def is_eager(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether the tensors hold plain data and nothing but reverse-mode autograd is watching."""
    has_storage = internals.has_storage
    for x in tensors:
        if type(x) not in PLAIN or not has_storage(x) or x.is_meta or x.is_nested:
            return False
    return not _is_watched()


def is_eager_on_host(inputs: Sequence[Any]) -> bool:
    """`is_eager`, for inputs that are all CPU tensors, outside autocast."""
    has_storage = internals.has_storage
    for x in inputs:
        if type(x) not in PLAIN or not x.is_cpu or not has_storage(x) or x.is_nested:
            return False
    return is_host(_CPU) and not (internals.in_any_autocast() or _is_watched())


def _is_watched() -> bool:
    return bool(
        internals.in_functorch() or internals.in_dispatch_mode() or internals.in_forward_mode() or internals.jit_state()
    )


def readable(x: torch.Tensor) -> torch.Tensor | None:
    """The tensor that holds the values of `x`; None while they are traced, batched or absent."""
    while internals.is_grad_wrapper(x):
        x = internals.unwrapped(x)
    has_data = type(x) in PLAIN and internals.has_storage(x) and not (x.is_meta or internals.is_functional(x))
    return x if has_data else None


def hides_values(x: torch.Tensor) -> bool:
    """Whether `x` is on a device that may have no assertion, as Apple's has none in PyTorch 2.11."""
    return not (x.is_cuda or x.is_cpu or x.is_meta)


def needs_own_operators(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether only PyTorch's own operators will do: in forward mode, `functionalize` and `is_grads_batched`."""
    if internals.in_forward_mode() or internals.TransformType.Functionalize in _transforms():
        return True
    return any(map(internals.is_legacy_batched, tensors))


def wants_gradient(tensors: Sequence[torch.Tensor]) -> bool:
    if torch.is_grad_enabled():
        for x in tensors:
            if x.requires_grad:
                return True
    return False


def is_autocasting(device: torch.device) -> bool:
    # Not `is_autocast_available` first: the Dynamo of PyTorch 2.11 cannot trace it.
    if torch.compiler.is_compiling():
        return device.type != "meta" and torch.is_autocast_enabled(device.type)
    if not internals.in_any_autocast():
        return False
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


def widened(x: torch.Tensor) -> torch.Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def widened_to_meet(tensors: list[torch.Tensor], others: Sequence[torch.Tensor] = ()) -> list[torch.Tensor]:
    """Our rule under autocast: half-precision tensors become float32 if they meet a float32 one."""
    return [widened(x) for x in tensors] if torch.float32 in [x.dtype for x in (*tensors, *others)] else tensors


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """Record gradients inside a custom operator, where the dispatcher has switched autograd off."""
    exclude, keys = internals.excluding_key, internals.DispatchKey
    with exclude(keys.AutogradFunctionality, False), exclude(keys.ADInplaceOrView, False), torch.enable_grad():
        yield


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Plain autograd for this block, whatever is tracing, transforming or autocasting around it."""
    with contextlib.ExitStack() as stack:
        if _is_watched() or internals.in_function_mode():
            stack.enter_context(internals.without_dispatch_modes())
            stack.enter_context(internals.without_torch_function())
            stack.enter_context(internals.without_transforms())
        with torch.inference_mode(False), torch.enable_grad(), internals.without_autocast():
            yield


@contextlib.contextmanager
def uncounted(x: torch.Tensor) -> Iterator[None]:
    """A context for calls on `x` that only a first use makes. Checkpointing and `FlopCounterMode` do not see them."""
    with contextlib.ExitStack() as stack:
        if readable(x) is x and not internals.in_functorch():
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved))
        # The tracers' own modes stay.
        while (watchers := internals.dispatch_modes()) and not watchers[-1].is_infra_mode():
            stack.enter_context(internals.without_top_mode())
        yield


@contextlib.contextmanager
def unseen_by_jit() -> Iterator[None]:
    """`torch.jit.trace` records no call in this block, and sizes are plain ints."""
    state = internals.jit_state()
    if state is None:
        # Inside a custom operator, PyTorch refuses any change to it.
        yield
        return
    internals.set_jit_state(None)
    try:
        yield
    finally:
        internals.set_jit_state(state)


def tracks_modules(hook: Any) -> bool:
    """Whether this is one of the hooks for all modules with which `FlopCounterMode` follows them."""
    return getattr(hook, "__module__", None) == "torch.utils.module_tracker"


def is_batching() -> bool:
    """Whether `torch.vmap` is among the transforms around this call."""
    return internals.TransformType.Vmap in _transforms()


def _transforms() -> list[Any]:
    return [transform.key() for transform in internals.transforms() or ()]


def is_exporting() -> bool:
    return torch.compiler.is_exporting() or internals.jit_state() is not None


def in_onnx_export() -> bool:
    """Whether either ONNX exporter is running. `torch.onnx` is slow to import, and loaded if one is."""
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def is_host(device: torch.device) -> bool:
    return device is _CPU or device == _CPU
