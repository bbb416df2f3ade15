"""From a module with a function `work(arrays, part, parts)` to an object file with three entry points, and back."""

from collections.abc import Sequence

import llvmlite.binding as llvm

from opforge.kernels.cpu.runtime.processor import Processor, host, new_target_machine, target_machine

# For a launch to run a part, for another kernel to call, and for a thread to start with.
ENTRIES = ("opforge_part", "opforge_work", "opforge_thread")

_WRAPPER = """
declare void @"{work}"(ptr, i64, i64)

define void @opforge_part(ptr %arrays, i64 %part, i64 %parts) {{
  {enter}
  call void @"{work}"(ptr %arrays, i64 %part, i64 %parts) noinline
  {leave}
  ret void
}}

define void @opforge_work(ptr %data, i64 %first, i64 %second) {{
  call void @"{work}"(ptr %data, i64 %first, i64 %second) noinline
  ret void
}}

define void @opforge_thread(ptr %data) {{
  call void @"{work}"(ptr %data, i64 0, i64 0) noinline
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


def link_entries(module: llvm.ModuleRef, work: str, processor: Processor, flushes_denormals: bool) -> None:
    """Add the entry points, and hide all else."""
    flush = processor.is_x86 and flushes_denormals
    enter, leave = (_FLUSH_DENORMALS, _RESTORE_DENORMALS) if flush else ("", "")
    wrapper = llvm.parse_assembly(_WRAPPER.format(work=work, enter=enter, leave=leave))
    wrapper.triple, wrapper.data_layout = module.triple, module.data_layout
    module.link_in(wrapper)
    for item in (*module.functions, *module.global_variables):
        if not item.is_declaration and item.name not in ENTRIES and not item.name.startswith("llvm."):
            item.linkage = llvm.Linkage.internal


def optimised_ir(text: str, processor: Processor, flushes_denormals: bool = True) -> llvm.ModuleRef:
    machine, module = target_machine(processor), llvm.parse_assembly(text)
    module.triple, module.data_layout = processor.triple, str(machine.target_data)
    link_entries(module, "work", processor, flushes_denormals)
    return optimised(module, machine)


def optimised(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    """Generated code is already vectorised and unrolled, so a few quick passes do."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_loop_rotate_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2)))
    # The code generator would abort the process on IR that is not valid.
    module.verify()
    return module


def compile_ir(text: str, flushes_denormals: bool = True) -> bytes:
    code: bytes = target_machine(host()).emit_object(optimised_ir(text, host(), flushes_denormals))
    return code


def load(code: bytes, names: Sequence[str]) -> dict[str, int]:
    """The addresses of these functions of an object file."""
    # The engine takes its machine over, and compiles nothing.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), new_target_machine(host()._replace(features="")))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    found = {name: engine.get_function_address(name) for name in names}
    # The code is never unloaded, since helpers may be running it while the interpreter ends.
    engine.detach()
    return found
