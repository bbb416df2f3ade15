"""Where a trace of our own must differ from one of `torch.compile`'s, so that it stands for the plain loop."""

import collections
import contextlib
import functools
import importlib
import math
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from opforge.arrays.torch import internals, modes
from opforge.torch.capture.effects import FOREIGN_DRAW
from opforge.transforms.refusals import AS_A_STATE, Unfusable

# Dynamo would fix the argument of these, and so trace again whenever it changes.
_SYMBOLIC_MATH: dict[Any, Any] = {
    math.exp: lambda x: math.e**x,
    math.log: lambda x, base=math.e: internals.symbolic_log2(x) / math.log2(base),
    math.log10: lambda x: internals.symbolic_log2(x) / math.log2(10),
    math.pow: lambda x, y: torch.sym_float(x) ** y,  # type: ignore[no-untyped-call]
}


def install(output: Any, changing: Mapping[str, Any]) -> None:
    """Change the graph that Dynamo is about to fill, and no other. `changing` is as for `own_trace.capture`."""
    from_tensor, create_proxy = output.fake_mode.from_tensor, output.create_proxy

    def from_plain_tensor(tensor: torch.Tensor, **options: Any) -> Any:
        context = options.get("symbolic_context")
        if (axes := changing.get(getattr(options.get("source"), "name", ""))) and context is not None:
            # Dynamo would make every axis a symbol.
            for axis in set(range(tensor.dim())) - axes:
                context.dynamic_sizes[axis], context.constraint_sizes[axis] = internals.DimDynamic.STATIC, None
        # The wrappers of `torch.func` belong to the caller's thread, and the sizes of a fake tensor to its tracer.
        if internals.is_wrapped(tensor) or any(isinstance(size, torch.SymInt) for size in tensor.shape):
            shape, strides = (list(map(internals.hint_of, sizes)) for sizes in (tensor.shape, tensor.stride()))
            empty = torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)
            tensor = empty.requires_grad_(tensor.requires_grad)
        return from_tensor(tensor, **options)

    def create_symbolic_proxy(kind: str, target: Any, *arguments: Any, **keywords: Any) -> Any:
        is_math = getattr(target, "__module__", None) == "math"
        return create_proxy(kind, _SYMBOLIC_MATH.get(target, target) if is_math else target, *arguments, **keywords)

    output.fake_mode.from_tensor, output.create_proxy = from_plain_tensor, create_symbolic_proxy


@contextlib.contextmanager
def in_effect() -> Iterator[None]:
    """Changes to Dynamo itself. Its lock keeps other traces out meanwhile."""
    answers, is_exporting = internals.torch_variables.tracing_state_functions, torch.compiler.is_exporting()
    wrap, by_dynamo = getattr(internals.VariableBuilder, internals.WRAP_VALUE), internals.NumpyVariable.call_function
    through_wrapper = internals.WrapperVariable.call_function
    by_module = internals.InliningTranslator.get_globals_source_and_value

    def truthful_answers() -> Any:
        """The user's `if not torch.compiler.is_compiling()` must go the way that it goes in the loop."""
        asker = internals.current_translator().output.current_tx.f_globals.get("__name__", "")
        if asker.partition(".")[0] in ("opforge", "torch"):
            return answers()
        exporting = dict.fromkeys((torch.compiler.is_compiling, torch.compiler.is_exporting), is_exporting)
        return {function: answer and False for function, answer in answers().items()} | exporting

    def wrap_plainly(builder: Any, value: Any) -> Any:
        """Dynamo takes NumPy's scalars for tensors, which can be neither a size nor the test of a branch."""
        if isinstance(value, np.bool_ | np.integer | np.floating):
            builder.install_guards(internals.GuardBuilder.TYPE_MATCH)
            return type(builder)(builder.tx, internals.ItemSource(builder.source))(value.item())
        if isinstance(value, threading.local) and not type(value).__module__.startswith("torch"):
            raise Unfusable("it reads a threading.local", "keep that value in an attribute")
        if value is os.environ:
            # Dynamo has no guard on the environment.
            source = internals.AttrSource(internals.AttrSource(builder.tx.import_source("os"), "environ"), "_data")
            internals.install_guard(source.make_guard(internals.GuardBuilder.DICT_VERSION))
        name = _NAMES.get(id(value))
        if name is not None and "_STAND_INS" not in builder.source.name:
            builder.install_guards(internals.GuardBuilder.ID_MATCH)
            source = internals.AttrSource(internals.AttrSource(builder.tx.import_source(__name__), "_STAND_INS"), name)
            return type(builder)(builder.tx, source)(getattr(_STAND_INS, name))
        variable = wrap(builder, value)
        if type(value) is collections.deque:
            # Dynamo would let it grow.
            source = internals.AttrSource(builder.source, "maxlen")
            variable.maxlen = type(builder)(builder.tx, source)(value.maxlen)
        return variable

    def call_numpy(variable: Any, translator: Any, arguments: Any, keywords: Any) -> Any:
        """A number that NumPy computes from constants, as in `np.prod(x.shape[1:])`, is a constant."""
        function, given = variable.value, (*arguments, *keywords.values())
        if "random" in repr(function).lower() + str(getattr(function, "__module__", "")):
            raise FOREIGN_DRAW.at("")
        if not keywords and given and all(item.is_python_constant() for item in given):
            result = function(*[item.as_python_constant() for item in given])
            if isinstance(result, np.bool_ | np.integer | np.floating):
                return internals.ConstantVariable.create(result.item())
        return by_dynamo(variable, translator, arguments, keywords)

    def call_wrapped(variable: Any, translator: Any, arguments: Any, keywords: Any) -> Any:
        """Dynamo looks through an `lru_cache`, which may hold what an object gave before it changed."""
        is_cached = isinstance(variable.wrapper_obj, functools._lru_cache_wrapper)
        given = (*variable.self_args(), *arguments, *keywords.values())
        if is_cached and any(
            item.is_tensor() or isinstance(item.realize(), internals.UserDefinedObjectVariable) for item in given
        ):
            raise Unfusable("it reads from an lru_cache of objects", "keep what is cached in an attribute")
        return through_wrapper(variable, translator, arguments, keywords)

    def find_global(translator: Any, name: str) -> Any:
        """Dynamo looks for a global in the module of the namespace's `__name__`. After `exec`, that is another dict."""
        namespace = translator.f_globals
        if _is_of_its_module(namespace) or (function := _function_with(namespace, translator)) is None:
            return by_module(translator, name)
        if translator.current_instruction.opname != "LOAD_GLOBAL":
            raise Unfusable(f"each step changes the global {name!r}", AS_A_STATE)
        source = internals.DictItemSource(internals.AttrSource(function, "__globals__"), name)
        # The second stands for the namespace among Dynamo's pending changes, of which it has none.
        return namespace, internals.ConstantVariable.create(None), source

    # `FlopCounterMode` counts a fused cell for the layer.
    hooks = [hook for table in internals.global_hooks()[:2] for hook in table.values()]
    trackers = set(filter(modes.tracks_modules, hooks))
    with (
        mock.patch.object(internals.torch_variables, "tracing_state_functions", truthful_answers),
        mock.patch.object(internals.VariableBuilder, internals.WRAP_VALUE, wrap_plainly),
        mock.patch.object(internals.NumpyVariable, "call_function", call_numpy),
        mock.patch.object(internals.WrapperVariable, "call_function", call_wrapped),
        mock.patch.object(internals.symbolic_convert, internals.IMPORT_MODULE, _module),
        mock.patch.object(internals.InliningTranslator, "get_globals_source_and_value", find_global),
        # As under `torch.compile`, since these checks branch on the data.
        mock.patch.object(torch.distributions.Distribution, internals.CHECKS_OF_DISTRIBUTIONS, False),
        internals.dynamo_config.patch(ignore_logging_functions=trackers),
    ):
        yield


def _is_of_its_module(namespace: dict[str, Any]) -> bool:
    return getattr(sys.modules.get(namespace.get("__name__", "")), "__dict__", None) is namespace


def _module(name: str) -> Any:
    """Dynamo keeps the first module that it found under a name, and waits for one that the caller is importing."""
    return sys.modules.get(name) or importlib.import_module(name)


def _function_with(namespace: dict[str, Any], translator: Any) -> Any:
    """The source of a function with these globals: the running one, or a caller if the step itself defined it."""
    while hasattr(translator, "funcvar"):
        if translator.f_globals is namespace and translator.funcvar.source is not None:
            return translator.funcvar.source
        translator = translator.parent
    return None


def _checkpoint(function: Any, *arguments: Any, use_reentrant: Any = None, **keywords: Any) -> Any:
    """It changes only what autograd saves, unless it is reentrant."""
    if use_reentrant is not False or keywords:
        raise NotImplementedError("checkpoint is followed only with use_reentrant=False")
    return function(*arguments)


def _variable(tensor: torch.Tensor, requires_grad: bool = False) -> torch.Tensor:
    return tensor.detach().requires_grad_() if requires_grad else tensor.detach()


def _as_math(name: str) -> Any:
    """Dynamo would fix a Python number that one of NumPy's functions is given."""
    on_numbers, on_arrays = getattr(math, name), getattr(np, name)

    def function(*arguments: Any, **keywords: Any) -> Any:
        is_plain = not keywords and all([isinstance(x, (int, float)) for x in arguments])  # noqa: C419
        return (on_numbers if is_plain else on_arrays)(*arguments, **keywords)

    return function


_OF_NUMPY = ("cos", "exp", "log", "log10", "log2", "sin", "sqrt", "tanh")
_STAND_INS = SimpleNamespace(checkpoint=_checkpoint, variable=_variable, **{name: _as_math(name) for name in _OF_NUMPY})
# By the `id` of the original.
_NAMES = {
    id(checkpoint): "checkpoint",
    id(torch.autograd.Variable): "variable",
    **{id(getattr(np, name)): name for name in _OF_NUMPY},
}
