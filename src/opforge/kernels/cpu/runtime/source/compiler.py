"""From a kernel's Python source to a self-contained object file with three entry points."""

import importlib.util
from typing import Any

import llvmlite.binding as llvm
import numba
from numba import types

from opforge.kernels.cpu.runtime.linking import link_entries
from opforge.kernels.cpu.runtime.processor import Processor, host, target_machine
from opforge.kernels.cpu.runtime.source import SOURCES
from opforge.kernels.cpu.runtime.source.pipeline import FrontEnd


def compile_kernel(name: str, variant: tuple[Any, ...]) -> bytes:
    code: bytes = target_machine(host()).emit_object(optimised_module(name, variant, host()))
    return code


def optimised_module(name: str, variant: tuple[Any, ...], processor: Processor) -> llvm.ModuleRef:
    module_name, _, factory = name.partition(".")
    names = [f"opforge.kernels.cpu.{folder.replace('/', '.')}.{module_name}" for folder in SOURCES]
    source = importlib.import_module(next(filter(importlib.util.find_spec, names)))
    signature = types.void(types.voidptr, types.int64, types.int64)
    work = numba.cfunc(signature, error_model="numpy", _nrt=False, pipeline_class=FrontEnd)(
        getattr(source, factory)(*variant)
    )
    module = llvm.parse_assembly(work.inspect_llvm())
    # Once nothing else is visible, LLVM sees that no function fails, and drops Numba's error paths.
    link_entries(module, work.native_name, processor, getattr(source, "FLUSHES_DENORMALS", False))
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization, options.slp_vectorization = True, False
    passes = llvm.create_pass_builder(target_machine(processor), options)
    passes.getModulePassManager().run(module, passes)
    # One run may see that for the innermost routines only. Each further one passes it on to their callers.
    for _ in range(len(list(module.functions))):
        if not _foreign_calls(module):
            break
        folding = llvm.create_new_module_pass_manager()
        folding.add_ipsccp_pass()
        folding.add_simplify_cfg_pass()
        folding.add_global_dead_code_eliminate_pass()
        folding.run(module, llvm.create_pass_builder(target_machine(processor), options))
    if foreign := _foreign_calls(module):
        raise RuntimeError(f"the kernel {name} would not load without Numba: it calls {foreign}")
    return module


def _foreign_calls(module: llvm.ModuleRef) -> list[str]:
    return sorted(f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm."))
