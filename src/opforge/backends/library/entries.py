"""A library's three functions in LLVM IR, and the layout of the workspace that they share."""

import enum
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from opforge.backends.library.targets import Target
from opforge.compiler.schedule.arena import LINE, in_lines
from opforge.core.graph import Graph, Value
from opforge.core.types import known_shape


class Code(enum.IntEnum):
    """What `run` returns. A frame's problems follow."""

    OK, NOT_RESET, UNSUPPORTED_PROCESSOR, FIRST_PROBLEM = range(4)


# The first word of a workspace is one of these, once it has been reset. The second is the turn, 0 or 1.
_READY, _REFUSED = 0x6F70_666F_7267_6501, 0x6F70_666F_7267_6502
TURN = 8


class Place(NamedTuple):
    """An input or an output of the graph. A state has two copies from `offset` on, and the others a `position`."""

    size: int
    offset: int
    position: int | None

    def copy(self, turn: int) -> int:
        return self.offset + turn * int(in_lines(self.size))


class Workspace(NamedTuple):
    """In bytes: a line of flags, the frame's arena, the inputs, and the states.

    Inputs are copied, so that an output may overwrite one. A run reads the states of this turn and writes the other's.
    """

    inputs: Sequence[Place]
    outputs: Sequence[Place]
    size: int

    @classmethod
    def of(cls, graph: Graph, states: Mapping[str, str], arena_bytes: int) -> Self:
        end, inputs, fed = LINE + int(in_lines(arena_bytes)), list[Place](), {}
        given = [x.name for x in graph.inputs if x.name not in states]
        for x in graph.inputs:
            inputs.append(Place(_bytes(x), end, given.index(x.name) if x.name in given else None))
            end = inputs[-1].copy(1 if x.name in given else 2)
            fed[states.get(x.name)] = inputs[-1]
        shown = [y.name for y in graph.outputs if y.name not in fed]
        return cls(inputs, [fed.get(y.name) or Place(_bytes(y), 0, shown.index(y.name)) for y in graph.outputs], end)


def exported(name: str) -> list[str]:
    return [f"{name}_{role}" for role in ("workspace_size", "reset", "run")]


def _bytes(x: Value) -> int:
    return int(math.prod(known_shape("build", x))) * x.dtype.itemsize


_TEXT = """
@opforge.weights = constant [{weight_bytes} x i8] c"{weights}", align 64
declare void @work(ptr, i64, i64)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
{processor}

define i64 @{name}_workspace_size() nounwind {{
  ret i64 {size}
}}

define void @{name}_reset(ptr %workspace) nounwind {{
  call void @llvm.memset.p0.i64(ptr %workspace, i8 0, i64 {size}, i1 false)
  %is_supported = call i1 @opforge.is_supported()
  %mark = select i1 %is_supported, i64 {ready}, i64 {refused}
  store i64 %mark, ptr %workspace, align 1
  ret void
}}

define i32 @{name}_run(ptr %inputs, ptr %outputs, ptr %workspace) nounwind {{
  %arrays = alloca ptr, i64 {count}
  %mark = load i64, ptr %workspace, align 1
  %is_ready = icmp eq i64 %mark, {ready}
  br i1 %is_ready, label %start, label %refuse
refuse:
  %was_reset = icmp eq i64 %mark, {refused}
  %refusal = select i1 %was_reset, i32 {Code.UNSUPPORTED_PROCESSOR}, i32 {Code.NOT_RESET}
  ret i32 %refusal
start:
  %flag = getelementptr i8, ptr %workspace, i64 {turn}
  %stored = load i64, ptr %flag, align 1
  %turn = and i64 %stored, 1
  %other = xor i64 %turn, 1
  %arena = getelementptr i8, ptr %workspace, i64 {line}
{arrays}
  call void @work(ptr %arrays, i64 0, i64 1)
  %fault = load i32, ptr %arena, align 1
  %is_sound = icmp eq i32 %fault, 0
  br i1 %is_sound, label %done, label %fail
fail:
  %code = add i32 %fault, {before_problems}
  ret i32 %code
done:
  store i64 %other, ptr %flag, align 1
  ret i32 {Code.OK}
}}
"""

# LLVM can parse assembly only for the processor that it runs on, so these two functions are given as their bytes.
_ASKING = r"""
; push rbx; mov eax, edi; xor ecx, ecx; cpuid; store eax, ebx, ecx and edx at rsi; pop rbx
define void @opforge.cpuid(i32 %leaf, ptr %words) noinline nounwind
    prologue [19 x i8] c"\53\89\F8\31\C9\0F\A2\89\06\89\5E\04\89\4E\08\89\56\0C\5B" {
  ret void
}

; xor ecx, ecx; xgetbv; store eax at rsi
define void @opforge.xgetbv(i32 %unused, ptr %words) noinline nounwind prologue [7 x i8] c"\31\C9\0F\01\D0\89\06" {
  ret void
}
"""
_EAX, _EBX, _ECX = range(3)
# From each level of x86-64 on: what is asked, and the bits that must be set. xgetbv exists once bit 27 is seen, and
# says whether the system saves the wider registers.
_CHECKS = [
    (2, "cpuid", 1, _ECX, (0, 9, 13, 19, 20, 23)),
    (3, "cpuid", 1, _ECX, (12, 22, 27, 28, 29)),
    (3, "xgetbv", 0, _EAX, (1, 2)),
    (3, "cpuid", 7, _EBX, (3, 5, 8)),
    (3, "cpuid", 0x80000001, _ECX, (5,)),
    (4, "xgetbv", 0, _EAX, (5, 6, 7)),
    (4, "cpuid", 7, _EBX, (16, 17, 28, 30, 31)),
]


def entries_text(name: str, workspace: Workspace, weights: bytes, target: Target) -> str:
    lines, addresses = list[str](), ["@opforge.weights", "%arena"]
    for role, turn, places in (("inputs", "%turn", workspace.inputs), ("outputs", "%other", workspace.outputs)):
        for place in places:
            addresses.append(own := f"%array{len(addresses)}")
            if place.position is None:
                lines.append(f"{own}.offset = mul i64 {turn}, {in_lines(place.size)}")
                lines.append(f"{own}.first = getelementptr i8, ptr %workspace, i64 {place.offset}")
                lines.append(f"{own} = getelementptr i8, ptr {own}.first, i64 {own}.offset")
                continue
            lines.append(f"{own}.entry = getelementptr ptr, ptr %{role}, i64 {place.position}")
            lines.append(f"{own}{'.given' * (role == 'inputs')} = load ptr, ptr {own}.entry")
            if role == "inputs":
                lines.append(f"{own} = getelementptr i8, ptr %workspace, i64 {place.offset}")
                lines.append(
                    f"call void @llvm.memcpy.p0.p0.i64(ptr {own}, ptr {own}.given, i64 {place.size}, i1 false)"
                )
    for position, address in enumerate(addresses):
        lines.append(f"%slot{position} = getelementptr ptr, ptr %arrays, i64 {position}")
        lines.append(f"store ptr {address}, ptr %slot{position}")
    escapes = np.array([f"\\{byte:02X}" for byte in range(256)], "S3")
    return _TEXT.format(
        name=name,
        weights=escapes[np.frombuffer(weights, np.uint8)].tobytes().decode(),
        weight_bytes=len(weights),
        processor=_processor_check(target),
        size=workspace.size,
        ready=_READY,
        refused=_REFUSED,
        count=len(addresses),
        line=LINE,
        turn=TURN,
        arrays="\n".join(lines),
        before_problems=Code.FIRST_PROBLEM - 1,
        Code=Code,
    )


def _processor_check(target: Target) -> str:
    checks, lines = [check[1:] for check in _CHECKS if check[0] <= target.level], ["%words = alloca i32, i64 4"]
    for k, (question, leaf, register, bits) in enumerate(checks):
        mask = sum(1 << bit for bit in bits)
        lines += [
            f"call void @opforge.{question}(i32 {leaf}, ptr %words)",
            f"%at{k} = getelementptr i32, ptr %words, i64 {register}",
            f"%word{k} = load volatile i32, ptr %at{k}",
            f"%bits{k} = and i32 %word{k}, {mask}",
            f"%has{k} = icmp eq i32 %bits{k}, {mask}",
            f"br i1 %has{k}, label %next{k}, label %lacks",
            f"next{k}:",
        ]
    body = "\n".join([*lines, "ret i1 true", "lacks:", "ret i1 false"])
    return f"{_ASKING if checks else ''}\ndefine i1 @opforge.is_supported() nounwind {{\n{body}\n}}"
