"""Running a built library from Python, with its states as inputs and outputs, so that it can be checked."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np

from opforge.backends.library.entries import TURN, Workspace, exported
from opforge.core.dtypes import DType
from opforge.core.errors import ModelError
from opforge.core.types import Array, TensorType
from opforge.kernels.cpu.runtime.memory import aligned_bytes
from opforge.kernels.cpu.runtime.processor import host, new_target_machine
from opforge.kernels.sweep_calls import known


class Signature(NamedTuple):
    """`inputs` and `outputs` are the library's. It has float32 for 16-bit floats, which `results` still names."""

    name: str
    workspace: Workspace
    inputs: Mapping[str, DType]
    outputs: Sequence[TensorType]
    results: Sequence[DType]


def in_library(signature: Signature, path: Path) -> Callable[[Mapping[str, Array]], list[Array]]:
    """`path` is a shared library or an object file. Each call puts its states where the last one left its own."""
    addresses, pointer = _addresses(path, exported(signature.name)), ctypes.c_void_p
    size = ctypes.CFUNCTYPE(ctypes.c_size_t)(addresses[0])()
    reset, run = (
        ctypes.CFUNCTYPE(None, pointer)(addresses[1]),
        ctypes.CFUNCTYPE(ctypes.c_int, *[pointer] * 3)(addresses[2]),
    )
    memory, layout = aligned_bytes(size), signature.workspace
    reset(memory.ctypes.data)

    def state(place: Any) -> Array:
        return memory[place.copy(int(memory[TURN])) :][: place.size]

    def call(sample: Mapping[str, Array]) -> list[Array]:
        given = []
        for (name, dtype), place in zip(signature.inputs.items(), layout.inputs, strict=True):
            data = np.frombuffer(sample[name].astype(dtype).tobytes(), np.uint8)
            if len(data) != place.size:
                raise ModelError(f"the library takes {place.size} bytes for {name!r}, got {len(data)}")
            if place.position is None:
                state(place)[...] = data
            else:
                given.append(data)
        results = [np.empty(known(type), type.dtype) for type in signature.outputs]
        shown = [y for y, place in zip(results, layout.outputs, strict=True) if place.position is not None]
        tables = [(pointer * len(arrays))(*[x.ctypes.data for x in arrays]) for arrays in (given, shown)]
        if code := run(*tables, memory.ctypes.data):
            raise ModelError(f"{signature.name}_run returned {code}")
        with np.errstate(over="ignore"):
            return [
                (state(place).view(y.dtype).reshape(y.shape) if place.position is None else y).astype(dtype)
                for y, place, dtype in zip(results, layout.outputs, signature.results, strict=True)
            ]

    return call


def _addresses(path: Path, names: Sequence[str]) -> list[int]:
    if path.suffix == ".so":
        shared = ctypes.CDLL(str(path.absolute()))
        return [ctypes.cast(shared[name], ctypes.c_void_p).value or 0 for name in names]
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), new_target_machine(host()))
    engine.add_object_file(llvm.ObjectFileRef.from_data(path.read_bytes()))
    engine.finalize_object()
    found = list(map(engine.get_function_address, names))
    # The code stays for as long as the process, which ends with the check.
    engine.detach()
    return found
