"""From a kernel's Python source to a self-contained object file with four entry points."""

import importlib
from typing import Any

import llvmlite.binding as llvm
import numba
from numba import types

from opforge.kernels.cpu.processor import Processor, host, target_machine
from opforge.kernels.cpu.source.lanewise import C_FUNCTIONS

_ENTRIES = ("opforge_part", "opforge_serial", "opforge_team", "opforge_work")

# Threads of a team take parts from a shared counter, so every part runs however many threads OpenMP grants.
_WRAPPER = """
declare void @"{work}"(ptr, i64, i64)

define void @opforge_part(ptr %tuple, i64 %part, i64 %parts) noinline {{
  %arrays = getelementptr i8, ptr %tuple, i64 {items}
  {enter}
  call void @"{work}"(ptr %arrays, i64 %part, i64 %parts) noinline
  {leave}
  ret void
}}

define void @opforge_work(ptr %data, i64 %first, i64 %second) {{
  call void @"{work}"(ptr %data, i64 %first, i64 %second) noinline
  ret void
}}

define void @opforge_serial(ptr %tuple) {{
  call void @opforge_part(ptr %tuple, i64 0, i64 1)
  ret void
}}

define internal void @take_parts(ptr %job) {{
start:
  %parts_field = getelementptr i64, ptr %job, i64 1
  %tuple_field = getelementptr i64, ptr %job, i64 2
  %parts = load i64, ptr %parts_field
  %tuple = load ptr, ptr %tuple_field
  br label %next
next:
  %part = atomicrmw add ptr %job, i64 1 monotonic
  %more = icmp slt i64 %part, %parts
  br i1 %more, label %work, label %done
work:
  call void @opforge_part(ptr %tuple, i64 %part, i64 %parts)
  br label %next
done:
  ret void
}}

define void @opforge_team(ptr %tuple, i64 %parts, i64 %team, ptr %fork) {{
  %job = alloca [3 x i64], align 64
  %parts_field = getelementptr i64, ptr %job, i64 1
  %tuple_field = getelementptr i64, ptr %job, i64 2
  store i64 0, ptr %job
  store i64 %parts, ptr %parts_field
  store ptr %tuple, ptr %tuple_field
  %alone = icmp eq ptr %fork, null
  br i1 %alone, label %serial, label %parallel
serial:
  call void @take_parts(ptr %job)
  ret void
parallel:
  %threads = trunc i64 %team to i32
  call void %fork(ptr @take_parts, ptr %job, i32 %threads, i32 0)
  ret void
}}

declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)
"""

# x86 takes a slow path for denormals, which vanishing gradients are full of. 0x8040 treats them as zero.
_FLUSH_DENORMALS = """
  %saved = alloca i32
  %flushing = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %saved)
  %mode = load i32, ptr %saved
  %flushing_mode = or i32 %mode, 32832
  store i32 %flushing_mode, ptr %flushing
  call void @llvm.x86.sse.ldmxcsr(ptr %flushing)
"""
_RESTORE_DENORMALS = "call void @llvm.x86.sse.ldmxcsr(ptr %saved)"


def compile_kernel(name: str, variant: tuple[Any, ...]) -> bytes:
    code: bytes = target_machine(host()).emit_object(optimised_module(name, variant, host()))
    return code


def optimised_module(name: str, variant: tuple[Any, ...], processor: Processor) -> llvm.ModuleRef:
    module_name, _, factory = name.partition(".")
    source = importlib.import_module(f"{__package__}.{module_name}")
    signature = types.void(types.voidptr, types.int64, types.int64)
    work = numba.cfunc(signature, error_model="numpy", _nrt=False)(getattr(source, factory)(*variant))
    flush = processor.is_x86 and getattr(source, "FLUSHES_DENORMALS", False)
    module = llvm.parse_assembly(work.inspect_llvm())
    wrapper = llvm.parse_assembly(
        _WRAPPER.format(
            work=work.native_name,
            items=tuple.__basicsize__,
            enter=_FLUSH_DENORMALS if flush else "",
            leave=_RESTORE_DENORMALS if flush else "",
        )
    )
    wrapper.triple, wrapper.data_layout = module.triple, module.data_layout
    module.link_in(wrapper)
    # Once nothing else is visible, LLVM sees that no function fails, and drops Numba's error paths.
    for item in (*module.functions, *module.global_variables):
        if not item.is_declaration and item.name not in _ENTRIES and not item.name.startswith("llvm."):
            item.linkage = llvm.Linkage.internal
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.loop_unrolling = False  # Numba has done both.
    passes = llvm.create_pass_builder(target_machine(processor), options)
    passes.getModulePassManager().run(module, passes)
    needed = [f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")]
    if set(needed) - set(C_FUNCTIONS):
        raise RuntimeError(f"the kernel {name} would not load without Numba: it calls {needed}")
    return module
