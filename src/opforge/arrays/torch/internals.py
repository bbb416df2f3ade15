"""PyTorch's private names. Each is looked up on first use, so a release that moves one cannot break the import.

Other modules use only what a subclass of `Module` or `RNNBase` inherits, such as `_parameters`, and the names of ATen's
operators. `tests/pytorch/test_structure.py` holds this.
"""

import contextlib
import functools
import operator
import pkgutil
import threading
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
    "saving_hooks": "torch._C._autograd:_top_saved_tensors_default_hooks",
    "transforms": "torch._C._functorch:get_interpreter_stack",
    "TransformType": "torch._C._functorch:TransformType",
    "will_run": "torch._C:_will_engine_execute_node",
    # What a tensor is.
    "has_storage": "torch._C:_has_storage",
    "is_functional": "torch:_is_functional_tensor",
    "is_grad_wrapper": "torch._C._functorch:is_gradtrackingtensor",
    "is_legacy_batched": "torch._C._functorch:is_legacy_batchedtensor",
    "is_wrapped": "torch._C._functorch:is_functorch_wrapped_tensor",
    "is_view": "torch:Tensor._is_view",
    "unwrapped": "torch._C._functorch:get_unwrapped",
    # Switches.
    "assert_on_device": "torch:_assert_async",
    "DispatchKey": "torch._C:DispatchKey",
    "excluding_key": "torch._C:_SetExcludeDispatchKeyGuard",
    "set_grad_enabled": "torch._C:_set_grad_enabled",
    "set_jit_state": "torch._C:_set_tracing_state",
    "forcing_keys": "torch._C:_ForceDispatchKeyGuard",
    "included_keys": "torch._C:_dispatch_tls_local_include_set",
    "excluded_keys": "torch._C:_dispatch_tls_local_exclude_set",
    "python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "without_autocast": "torch._C:_DisableAutocast",
    "without_dispatch": "torch._C:_DisableTorchDispatch",
    "without_dispatch_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "without_functorch": "torch._C:_DisableFuncTorch",
    "without_recording": "torch.fx.experimental.proxy_tensor:disable_proxy_modes_tracing",
    "without_top_mode": "torch.utils._python_dispatch:_pop_mode_temporarily",
    "without_torch_function": "torch._C:DisableTorchFunction",
    "without_transforms": "torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack",
    # Modes.
    "DispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "dispatch_modes": "torch.utils._python_dispatch:_get_current_dispatch_mode_stack",
    "function_modes": "torch.overrides:_get_current_function_mode_stack",
    # The compiler.
    "dynamo_config": "torch._dynamo:config",
    "FrameAction": "torch._dynamo.types:FrameAction",
    "FrameStrategy": "torch._dynamo.types:FrameExecStrategy",
    "set_frame_strategy": "torch._dynamo.eval_frame:set_code_exec_strategy",
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    "tree_map_only": "torch.utils._pytree:tree_map_only",
    # Starting a trace of Dynamo's.
    "CompileContext": "torch._guards:CompileContext",
    "compile_context": "torch._guards:compile_context",
    "compile_frame": "torch._dynamo.convert_frame:compile_frame",
    "compile_lock": "torch._dynamo.convert_frame:compile_lock",
    "dynamo_timed": "torch._dynamo.utils:dynamo_timed",
    "function_modes_for_dynamo": "torch._dynamo.variables.torch_function:torch_function_mode_stack_state_mgr",
    "metrics_context": "torch._dynamo.utils:get_metrics_context",
    "new_compile_id": "torch._dynamo.convert_frame:get_compile_id",
    # Inside such a trace.
    "assume": "torch:_check",
    "comptime": "torch._dynamo.comptime:comptime",
    "ConstantVariable": "torch._dynamo.variables:ConstantVariable",
    "current_translator": "torch._dynamo.symbolic_convert:InstructionTranslator.current_tx",
    "DictVariable": "torch._dynamo.variables:ConstDictVariable",
    "enter_new_scope": "torch._dynamo.current_scope_id:enter_new_scope",
    "HigherOrderOperator": "torch._ops:HigherOrderOperator",
    "symbolic_convert": "torch._dynamo:symbolic_convert",
    "InliningTranslator": "torch._dynamo.symbolic_convert:InliningInstructionTranslator",
    "is_side_effect_safe": "torch._dynamo.variables.base:is_side_effect_safe",
    "note_value": "torch._dynamo.pgo:process_automatic_dynamic",
    "NotedValue": "torch._dynamo.pgo:FrameStateSizeEntry",
    "NumpyVariable": "torch._dynamo.variables:NumpyVariable",
    "RestartAnalysis": "torch._dynamo.exc:RestartAnalysis",
    "SymNodeVariable": "torch._dynamo.variables.tensor:SymNodeVariable",
    "torch_variables": "torch._dynamo.variables:torch",
    "TracingContext": "torch._guards:TracingContext",
    "UserDefinedObjectVariable": "torch._dynamo.variables:UserDefinedObjectVariable",
    "VariableBuilder": "torch._dynamo.variables.builder:VariableBuilder",
    "WrapperVariable": "torch._dynamo.variables.functions:WrapperUserFunctionVariable",
    "wrap_fx_proxy": "torch._dynamo.variables.builder:wrap_fx_proxy",
    # Guards and symbolic numbers.
    "AttrSource": "torch._dynamo.source:AttrSource",
    "DictItemSource": "torch._dynamo.source:DictGetItemSource",
    "DimDynamic": "torch.fx.experimental.symbolic_shapes:DimDynamic",
    "FloorDiv": "torch.utils._sympy.functions:FloorDiv",
    "GetItemSource": "torch._dynamo.source:GetItemSource",
    "ItemSource": "torch._dynamo.source:CallMethodItemSource",
    "TypeSource": "torch._dynamo.source:TypeSource",
    "GuardBuilder": "torch._dynamo.guards:GuardBuilder",
    "CheckFunctionManager": "torch._dynamo.guards:CheckFunctionManager",
    "guard_globals": "torch._dynamo.guards:_get_closure_vars",
    "has_free_unbacked_symbols": "torch.fx.experimental.symbolic_shapes:has_free_unbacked_symbols",
    "install_guard": "torch._dynamo.guards:install_guard",
    "PythonPrinter": "torch.utils._sympy.printers:PythonPrinter",
    "sympy_globals": "torch.fx.experimental.symbolic_shapes:SYMPY_INTERP",
}
DYNAMO = "torch._dynamo"
# The module of Dynamo's that decides which objects it traces.
DYNAMO_BUILDER = "torch._dynamo.variables.builder"
TIMING_OF_GUARDS = "torch._dynamo.guards.profile_guard_manager"
FAKE_TENSOR_LOGGER = "torch._subclasses.fake_tensor"
# The methods through which calling a module, or one in `DistributedDataParallel`, reaches `forward`.
CALLERS_OF_FORWARD = ("_call_impl", "_run_ddp_forward")
# The attribute of `torch.distributions.Distribution` that switches on its checks of arguments.
CHECKS_OF_DISTRIBUTIONS = "_validate_args"
# What `substitutes` replaces: a method of `VariableBuilder`, and a function of `symbolic_convert`.
WRAP_VALUE, IMPORT_MODULE = "_wrap", "_import_module"
# The functions by which a graph of Dynamo's switches gradients and autocast.
SET_GRAD_ENABLED, ENTER_AUTOCAST, EXIT_AUTOCAST = "_set_grad_enabled", "_enter_autocast", "_exit_autocast"
# How the names of a module's tables of hooks end, and how those of `math`'s functions on symbolic numbers start.
HOOKS_SUFFIX, SYMBOLIC_MATH_PREFIX = "_hooks", "_sym_"

_global_hook_tables = operator.attrgetter(
    "_global_forward_pre_hooks", "_global_forward_hooks", "_global_backward_pre_hooks", "_global_backward_hooks"
)


def __getattr__(name: str) -> Any:
    if name not in _PLACES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        found = globals()[name] = pkgutil.resolve_name(_PLACES[name])
    except (AttributeError, ImportError) as error:
        problem = f"this call needs {_PLACES[name].replace(':', '.')}, which PyTorch {torch.__version__} lacks"
        raise OpforgeError(f"{problem}; upgrade opforge, or use an earlier PyTorch") from error
    return found


@functools.cache
def set_up_absent_cuda() -> None:
    """Set up PyTorch's stand-in for a missing card, as its first fake tensor would, on a thread that stays alive.

    PyTorch 2.11 frees the stand-in when that thread ends, and goes on using it (pytorch/pytorch#178950).
    """
    if torch.__version__ >= "2.13" or torch.cuda.is_available():
        return
    done = threading.Event()

    def set_up_and_stay() -> None:
        try:
            torch._C._ensureCUDADeviceGuardSet()
        finally:
            done.set()
        threading.Event().wait()

    if threading.current_thread() is threading.main_thread():
        torch._C._ensureCUDADeviceGuardSet()
    else:
        threading.Thread(target=set_up_and_stay, daemon=True).start()
        done.wait()


def hint_of(size: Any) -> int:
    """The size in the example being traced, without a guard on it. One that depends on data is taken for 2."""
    return size if isinstance(size, int) else 2 if size.node.hint is None else int(size.node.hint)


def unguarded(size: Any) -> Any:
    """A context in which questions about sizes, such as whether one is 1, do not narrow those that an export allows."""
    return size.node.shape_env.suppress_guards() if isinstance(size, torch.SymInt) else contextlib.nullcontext()


def memory_of(x: torch.Tensor) -> range:
    """The addresses of all the memory that `x` is a view of. Without data, a number of its storage's own."""
    while torch._C._functorch.is_functorch_wrapped_tensor(x):
        x = torch._C._functorch.get_unwrapped(x)
    storage = x.untyped_storage()
    if storage.device.type == "meta":
        return range(storage._cdata, storage._cdata + 1)
    return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())


def in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def likeness_test(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A quick test that other tensors have the classes, devices, dtypes, sizes, strides and flags of these.

    The flags are the lazy ones and `requires_grad`, and the dispatch keys that the thread has switched on or off. It
    may say no to tensors that are alike: to one that is given twice, and to all under a PyTorch that has no such test.
    A nested tensor makes it abort the process.
    """
    guards: Any = getattr(torch._C._dynamo.guards, "TensorGuards", None)
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check if guards else lambda *_: False


def host_allocator(like: torch.Tensor) -> Callable[[], torch.Tensor]:
    """A function that makes CPU tensors of this layout and dtype. Inductor's takes half the time of `torch.empty`."""
    if quick := getattr(torch._C._dynamo.guards, "_empty_strided_cpu", None):
        return functools.partial(quick, tuple(like.shape), like.stride(), like.dtype)
    return functools.partial(torch.empty_like, like, device="cpu")


def reader_of_addresses() -> int | None:
    """A C function from a Python tensor to its `data_ptr`. It aborts the process on a tensor without storage."""
    return getattr(torch._C._dynamo.guards, "_torchinductor_pyobject_tensor_data_ptr", None)


def version_of(x: torch.Tensor) -> int:
    """The number of writes to the memory of `x`. A tensor of inference mode has none, and raises."""
    return x._version


def count_writes(x: torch.Tensor) -> int | None:
    """`version_of`, with None for a tensor of inference mode."""
    return None if x.is_inference() else x._version


def base_of(x: torch.Tensor) -> torch.Tensor:
    """The tensor that `x` is a view of, or `x` itself."""
    return x if x._base is None else x._base


def count_gradient_hooks(x: torch.Tensor) -> int:
    return len(x._backward_hooks or ())


def global_hooks() -> tuple[dict[int, Any], ...]:
    """The hooks for all modules, in four tables: before and after the forward pass, then the backward pass."""
    tables: tuple[dict[int, Any], ...] = _global_hook_tables(torch.nn.modules.module)
    return tables


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks)


def call_with_hooks() -> Any:
    """The function that `Module.__call__` calls, unless the module `is_compiled_in_place`."""
    return torch.nn.Module._call_impl


def is_compiled_in_place(module: torch.nn.Module) -> bool:
    return module._compiled_call_impl is not None


def wrapped_by_compile(module: torch.nn.Module) -> torch.nn.Module | None:
    """The module that `torch.compile` was given, if it returned this one."""
    return module._modules.get("_orig_mod")


def is_batch_norm(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm)


def awaits_first_call(module: torch.nn.Module) -> bool:
    """Whether it is a lazy module that has not made its parameters yet."""
    return isinstance(module, torch.nn.modules.lazy.LazyModuleMixin) and hasattr(module, "_initialize_hook")


def schema_of(op: Any) -> Any:
    return op._schema


def overload_name(op: Any) -> str:
    return str(op._overloadname)


def is_erased(node: torch.fx.Node) -> bool:
    return node._erased


def expression_of(number: Any) -> Any:
    """The SymPy expression of a symbolic number, before any of its symbols is replaced."""
    return number.node._expr


def symbolic_log2(number: Any) -> Any:
    return torch._sym_log2(number)  # type: ignore[attr-defined]


def marks_of_stand_in(function: Callable[..., Any], stand_in: Callable[..., Any]) -> dict[str, Any]:
    """The attributes of `function` that make Dynamo trace `stand_in` in its place."""
    # Dynamo reads the first where compiled code calls the function, and the others in `torch.compile(function)`.
    return {
        "_torchdynamo_inline": stand_in,
        "_torchdynamo_orig_callable": stand_in,
        "_torchdynamo_wrapper_id": id(function),
    }


def break_graph(reason: str) -> None:
    torch._dynamo.graph_break(reason)


def translator_of(context: Any) -> Any:
    """Dynamo's translator, from the context that `comptime` passes to its function."""
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator()


def local_variable(context: Any, name: str) -> Any:
    """What stands in Dynamo's trace for a local of the function that called `comptime`."""
    return context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()
