"""From a module with a function `work(arrays, part, parts)` to an object file with four entry points."""

import llvmlite.binding as llvm

from opforge.kernels.cpu import layouts
from opforge.kernels.cpu.runtime.processor import Processor, host, target_machine

# What a kernel needs to tell an address, and None, from an array, and to be a function of Python's.
PYTHON_SYMBOLS = (
    "PyEval_RestoreThread",
    "PyEval_SaveThread",
    "PyLong_AsVoidPtr",
    "PyLong_Type",
    "Py_IncRef",
    "_Py_NoneStruct",
)
_ENTRIES = ("opforge_run", "opforge_serial", "opforge_thread", "opforge_work")

# `opforge_serial` and `opforge_run` follow CPython's conventions METH_O and METH_FASTCALL, and trust their arguments.
# `run_tuple` turns the tuple into a table of addresses. NumPy's ABI puts an array's right after the object header.
_WRAPPER = """
declare void @"{work}"(ptr, i64, i64)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyLong_AsVoidPtr(ptr)
declare void @Py_IncRef(ptr)
@PyLong_Type = external global i8
@_Py_NoneStruct = external global i8

define internal void @run_part(ptr %arrays, i64 %part, i64 %parts) noinline {{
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

define ptr @opforge_serial(ptr %self, ptr %tuple) {{
  call void @run_tuple(ptr %tuple, i64 1, i64 0, i64 0, i64 0, i64 0)
  ret ptr @_Py_NoneStruct
}}

define internal i64 @integer(ptr %arguments, i64 %position) noinline {{
  %field = getelementptr ptr, ptr %arguments, i64 %position
  %object = load ptr, ptr %field
  %pointer = call ptr @PyLong_AsVoidPtr(ptr %object)
  %value = ptrtoint ptr %pointer to i64
  ret i64 %value
}}

define ptr @opforge_run(ptr %self, ptr %arguments, i64 %count) {{
  %tuple = load ptr, ptr %arguments
  %parts = call i64 @integer(ptr %arguments, i64 1)
  %job = call i64 @integer(ptr %arguments, i64 2)
  %threads = call i64 @integer(ptr %arguments, i64 3)
  %open = call i64 @integer(ptr %arguments, i64 4)
  %close = call i64 @integer(ptr %arguments, i64 5)
  call void @run_tuple(ptr %tuple, i64 %parts, i64 %job, i64 %threads, i64 %open, i64 %close)
  ret ptr @_Py_NoneStruct
}}

define internal void @run_tuple(ptr %tuple, i64 %parts, i64 %job_at, i64 %threads, i64 %open, i64 %close) noinline {{
start:
  %count_field = getelementptr i8, ptr %tuple, i64 {header}
  %count = load i64, ptr %count_field
  %items = getelementptr i8, ptr %tuple, i64 {items}
  %words = add i64 %count, 1
  %stalls = alloca i64, i64 %words
  store i64 0, ptr %stalls
  %arrays = getelementptr i64, ptr %stalls, i64 1
  br label %item
item:
  %index = phi i64 [0, %start], [%next, %found]
  %item_field = getelementptr ptr, ptr %items, i64 %index
  %object = load ptr, ptr %item_field
  %data_field = getelementptr i8, ptr %object, i64 {header}
  %type_field = getelementptr ptr, ptr %data_field, i64 -1
  %type = load ptr, ptr %type_field
  %is_address = icmp eq ptr %type, @PyLong_Type
  br i1 %is_address, label %address, label %other
other:
  %is_none = icmp eq ptr %object, @_Py_NoneStruct
  br i1 %is_none, label %found, label %array
address:
  %given = call ptr @PyLong_AsVoidPtr(ptr %object)
  br label %found
array:
  %held = load ptr, ptr %data_field
  br label %found
found:
  %data = phi ptr [%given, %address], [null, %other], [%held, %array]
  %slot = getelementptr ptr, ptr %arrays, i64 %index
  store ptr %data, ptr %slot
  %next = add i64 %index, 1
  %more = icmp slt i64 %next, %count
  br i1 %more, label %item, label %launch
launch:
  %python = call ptr @PyEval_SaveThread()
  %job = inttoptr i64 %job_at to ptr
  %alone = icmp eq ptr %job, null
  br i1 %alone, label %serial, label %shared
serial:
  %part = phi i64 [0, %launch], [%following, %serial]
  call void @run_part(ptr %arrays, i64 %part, i64 %parts)
  %following = add i64 %part, 1
  %unfinished = icmp slt i64 %following, %parts
  br i1 %unfinished, label %serial, label %done
shared:
  %entry_field = getelementptr i64, ptr %job, i64 {layouts.JOB_ENTRY}
  %arrays_field = getelementptr i64, ptr %job, i64 {layouts.JOB_ARRAYS}
  %parts_field = getelementptr i64, ptr %job, i64 {layouts.JOB_PARTS}
  %close_field = getelementptr i64, ptr %job, i64 {layouts.JOB_CLOSE}
  %leader_field = getelementptr i64, ptr %job, i64 {layouts.JOB_LEADER}
  store ptr @run_part, ptr %entry_field
  store ptr %arrays, ptr %arrays_field
  store i64 %parts, ptr %parts_field
  store i64 %close, ptr %close_field
  %leader = load ptr, ptr %leader_field
  call void %leader(ptr %job, i64 %threads, i64 %open)
  br label %done
done:
  call void @PyEval_RestoreThread(ptr %python)
  call void @Py_IncRef(ptr @_Py_NoneStruct)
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
    wrapper = llvm.parse_assembly(
        _WRAPPER.format(
            work=work,
            layouts=layouts,
            header=object.__basicsize__,
            items=tuple.__basicsize__,
            enter=_FLUSH_DENORMALS if flush else "",
            leave=_RESTORE_DENORMALS if flush else "",
        )
    )
    wrapper.triple, wrapper.data_layout = module.triple, module.data_layout
    module.link_in(wrapper)
    for item in (*module.functions, *module.global_variables):
        if not item.is_declaration and item.name not in _ENTRIES and not item.name.startswith("llvm."):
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
