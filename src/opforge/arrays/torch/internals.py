"""PyTorch's private names. Each is looked up on first use, so a release that moves one cannot break the import."""

import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opforge.core.errors import OpforgeError

_PLACES = {
    # What is watching a call.
    "in_any_autocast": "torch._C:_is_any_autocast_enabled",
    "in_dispatch_mode": "torch.utils._python_dispatch:is_in_torch_dispatch_mode",
    "in_function_mode": "torch._C:_is_torch_function_mode_enabled",
    "in_functorch": "torch._C:_are_functorch_transforms_active",
    "jit_state": "torch._C:_get_tracing_state",
    "transforms": "torch._C._functorch:get_interpreter_stack",
    "TransformType": "torch._C._functorch:TransformType",
    # What a tensor is.
    "has_storage": "torch._C:_has_storage",
    "is_functional": "torch:_is_functional_tensor",
    "is_grad_wrapper": "torch._C._functorch:is_gradtrackingtensor",
    "is_legacy_batched": "torch._C._functorch:is_legacy_batchedtensor",
    "is_view": "torch:Tensor._is_view",
    "unwrapped": "torch._C._functorch:get_unwrapped",
    # Switches.
    "assert_on_device": "torch:_assert_async",
    "DispatchKey": "torch._C:DispatchKey",
    "excluding_key": "torch._C:_SetExcludeDispatchKeyGuard",
    "set_jit_state": "torch._C:_set_tracing_state",
    "set_saving_hooks_off": "torch._C._autograd:_saved_tensors_hooks_set_tracing",
    "with_torch_function": "torch._C:_EnableTorchFunction",
    "without_autocast": "torch._C:_DisableAutocast",
    "without_dispatch": "torch._C:_DisableTorchDispatch",
    "without_dispatch_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "without_functorch": "torch._C:_DisableFuncTorch",
    "without_torch_function": "torch._C:DisableTorchFunction",
    "without_transforms": "torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack",
    # Modes.
    "DispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "function_mode_count": "torch._C:_len_torch_function_stack",
    "pop_function_mode": "torch._C:_pop_torch_function_stack",
    "push_function_mode": "torch._C:_push_on_torch_function_stack",
    # The compiler.
    "dynamo_config": "torch._dynamo:config",
    "FrameAction": "torch._dynamo.types:FrameAction",
    "FrameStrategy": "torch._dynamo.types:FrameExecStrategy",
    "set_frame_strategy": "torch._dynamo.eval_frame:set_code_exec_strategy",
    "tree_map_only": "torch.utils._pytree:tree_map_only",
}
# The module of Dynamo's that decides which objects it traces.
DYNAMO_BUILDER = "torch._dynamo.variables.builder"


def __getattr__(name: str) -> Any:
    if name not in _PLACES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        found = globals()[name] = pkgutil.resolve_name(_PLACES[name])
    except (AttributeError, ImportError) as error:
        problem = f"this call needs {_PLACES[name].replace(':', '.')}, which PyTorch {torch.__version__} lacks"
        raise OpforgeError(f"{problem}; upgrade opforge, or use an earlier PyTorch") from error
    return found


def in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def likeness_test(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A quick test that other tensors have the classes, devices, dtypes, sizes, strides and lazy flags of these.

    It may say no to tensors that do: to one that is given twice, and to all under a PyTorch that has no such test.
    """
    guards: Any = getattr(torch._C._dynamo.guards, "TensorGuards", None)
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check if guards else lambda *_: False
