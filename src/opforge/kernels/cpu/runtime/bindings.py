"""Built-in functions through which Python calls any kernel. They are several times faster than ctypes.

They are compiled once and shared, since compiling them takes longer than compiling a small kernel. Each follows
CPython's convention METH_FASTCALL, is bound to the address of the function that it calls, and trusts its arguments.
"""

import ctypes
import functools
from typing import Any

import llvmlite.binding as llvm

from opforge.core import first_use
from opforge.kernels.cpu import layouts
from opforge.kernels.cpu.runtime import cache, pool
from opforge.kernels.cpu.runtime.linking import load
from opforge.kernels.cpu.runtime.processor import host, target_machine

_METH_FASTCALL = 0x80
_PYTHON_SYMBOLS = (
    "PyEval_RestoreThread",
    "PyEval_SaveThread",
    "PyLong_AsVoidPtr",
    "PyLong_FromVoidPtr",
    "PyLong_Type",
    "PyTuple_New",
    "Py_DecRef",
    "Py_IncRef",
    "_Py_NoneStruct",
)
# A tuple's size, and the data pointer of a NumPy array, lie right after the object's header.
_HEADER, _ITEMS = object.__basicsize__, tuple.__basicsize__

_TEXT = f"""
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyLong_AsVoidPtr(ptr)
declare ptr @PyLong_FromVoidPtr(ptr)
declare ptr @PyTuple_New(i64)
declare void @Py_DecRef(ptr)
declare void @Py_IncRef(ptr)
@PyLong_Type = external global i8
@_Py_NoneStruct = external global i8

define ptr @serial(ptr %self, ptr %arguments, i64 %count) {{
  call void @run_tuple(ptr %self, ptr %arguments, i64 1, i64 0, i64 0, i64 0, i64 0)
  ret ptr @_Py_NoneStruct
}}

define internal i64 @integer(ptr %arguments, i64 %position) noinline {{
  %field = getelementptr ptr, ptr %arguments, i64 %position
  %object = load ptr, ptr %field
  %pointer = call ptr @PyLong_AsVoidPtr(ptr %object)
  %value = ptrtoint ptr %pointer to i64
  ret i64 %value
}}

define ptr @run(ptr %self, ptr %arguments, i64 %count) {{
  %parts = call i64 @integer(ptr %arguments, i64 1)
  %job = call i64 @integer(ptr %arguments, i64 2)
  %threads = call i64 @integer(ptr %arguments, i64 3)
  %open = call i64 @integer(ptr %arguments, i64 4)
  %close = call i64 @integer(ptr %arguments, i64 5)
  call void @run_tuple(ptr %self, ptr %arguments, i64 %parts, i64 %job, i64 %threads, i64 %open, i64 %close)
  ret ptr @_Py_NoneStruct
}}

define internal void @run_tuple(ptr %self, ptr %arguments, i64 %parts, i64 %job_at, i64 %threads, i64 %open, i64 %close)
noinline {{
start:
  %run_part = call ptr @PyLong_AsVoidPtr(ptr %self)
  %tuple = load ptr, ptr %arguments
  %count_field = getelementptr i8, ptr %tuple, i64 {_HEADER}
  %count = load i64, ptr %count_field
  %items = getelementptr i8, ptr %tuple, i64 {_ITEMS}
  %words = add i64 %count, 1
  %stalls = alloca i64, i64 %words
  store i64 0, ptr %stalls
  %arrays = getelementptr i64, ptr %stalls, i64 1
  br label %item
item:
  %index = phi i64 [0, %start], [%next, %found]
  %item_field = getelementptr ptr, ptr %items, i64 %index
  %object = load ptr, ptr %item_field
  %data_field = getelementptr i8, ptr %object, i64 {_HEADER}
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
  call void %run_part(ptr %arrays, i64 %part, i64 %parts)
  %following = add i64 %part, 1
  %unfinished = icmp slt i64 %following, %parts
  br i1 %unfinished, label %serial, label %done
shared:
  %entry_field = getelementptr i64, ptr %job, i64 {layouts.JOB_ENTRY}
  %arrays_field = getelementptr i64, ptr %job, i64 {layouts.JOB_ARRAYS}
  %parts_field = getelementptr i64, ptr %job, i64 {layouts.JOB_PARTS}
  %close_field = getelementptr i64, ptr %job, i64 {layouts.JOB_CLOSE}
  %leader_field = getelementptr i64, ptr %job, i64 {layouts.JOB_LEADER}
  store ptr %run_part, ptr %entry_field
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

define ptr @addresses(ptr %self, ptr %objects, i64 %count) {{
start:
  %read = call ptr @PyLong_AsVoidPtr(ptr %self)
  %tuple = call ptr @PyTuple_New(i64 %count)
  %items = getelementptr i8, ptr %tuple, i64 {_ITEMS}
  %has_tuple = icmp ne ptr %tuple, null
  br i1 %has_tuple, label %next, label %failed
next:
  %index = phi i64 [0, %start], [%following, %convert]
  %more = icmp slt i64 %index, %count
  br i1 %more, label %item, label %done
item:
  %field = getelementptr ptr, ptr %objects, i64 %index
  %object = load ptr, ptr %field
  %data = call ptr %read(ptr %object)
  %has_data = icmp ne ptr %data, null
  br i1 %has_data, label %convert, label %missing
convert:
  %number = call ptr @PyLong_FromVoidPtr(ptr %data)
  %slot = getelementptr ptr, ptr %items, i64 %index
  store ptr %number, ptr %slot
  %following = add i64 %index, 1
  %has_number = icmp ne ptr %number, null
  br i1 %has_number, label %next, label %failed
missing:
  call void @Py_DecRef(ptr %tuple)
  call void @Py_IncRef(ptr @_Py_NoneStruct)
  ret ptr @_Py_NoneStruct
failed:
  call void @Py_DecRef(ptr %tuple)
  ret ptr null
done:
  ret ptr %tuple
}}
"""


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("entry", ctypes.c_void_p),
        ("convention", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_allocate = pool.python_function("PyMem_RawMalloc", ctypes.POINTER(_MethodDef), ctypes.c_size_t)
_new_function = pool.python_function(
    "PyCFunction_NewEx", ctypes.py_object, ctypes.POINTER(_MethodDef), ctypes.py_object, ctypes.c_void_p
)


def object_code() -> bytes:
    def compiled() -> bytes:
        module = llvm.parse_assembly(_TEXT)
        module.triple = host().triple
        code: bytes = target_machine(host()).emit_object(module)
        return code

    return cache.kept("bindings", (_TEXT,), lambda: first_use.run(cache.COMPILING, compiled))


@functools.cache
def _definitions() -> dict[str, Any]:
    """They are never freed, since a function reads its definition even while it is being destroyed."""
    for symbol in _PYTHON_SYMBOLS:
        llvm.add_symbol(symbol, pool.address_of(getattr(ctypes.pythonapi, symbol)))
    found = {}
    for name, entry in load(object_code(), ("addresses", "run", "serial")).items():
        found[name] = _allocate(ctypes.sizeof(_MethodDef))
        found[name][0] = _MethodDef(b"kernel", entry, _METH_FASTCALL, None)
    return found


def serial(run_part: int) -> Any:
    """`function(arrays)` runs a kernel as one part, on this thread."""
    return _new_function(_definitions()["serial"], run_part, None)


def shared(run_part: int) -> Any:
    """`function(arrays, parts, job, threads, open_region, close_region)` runs all parts; without a job, here."""
    return _new_function(_definitions()["run"], run_part, None)


def addresses(read: int) -> Any:
    """`function(*objects)` gives a tuple of what the C function `read` returns for each, or None if any is null."""
    return _new_function(_definitions()["addresses"], read, None)
