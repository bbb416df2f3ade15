"""What the kernels need to know about the processor."""

import functools
from typing import Literal, NamedTuple

import llvmlite.binding as llvm


class VectorUnit(NamedTuple):
    """A matrix tile is `tile_rows` rows by one panel, a few registers wide. Its sums fill most registers."""

    register_bytes: int
    panel_bytes: int
    tile_rows: int


UNITS = {
    "avx512": VectorUnit(64, 128, 8),
    "avx2": VectorUnit(32, 64, 6),
    "neon": VectorUnit(16, 64, 6),
    "sse": VectorUnit(16, 32, 6),
}


class Processor(NamedTuple):
    triple: str
    name: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")


@functools.cache
def host() -> Processor:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system; the name then implies them.
        features = ""
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


@functools.cache
def vector_unit() -> VectorUnit:
    processor = host()
    if not processor.is_x86:
        return UNITS["neon"]
    return UNITS["avx512" if processor.has("avx512f") else "avx2" if processor.has("avx") else "sse"]


def widest_shuffle(register_bytes: int) -> int:
    """The most bytes that one instruction puts in any order."""
    return 64 if register_bytes == 64 and host().has("avx512vbmi") else 16


def multiplies_bfloat16(unit: VectorUnit) -> bool:
    return unit.register_bytes == 64 and host().has("avx512bf16")


ByteProducts = Literal["vnni", "pairs", "sdot", "plain"]


def byte_products(unit: VectorUnit) -> ByteProducts:
    """The instructions that multiply bytes in registers of this size: fours, pairs, ARM's fours, or none of its own."""
    has, size = host().has, unit.register_bytes
    if not host().is_x86:
        return "sdot" if size == 16 and _has_sdot(host()) else "plain"
    if has("avx512vnni") or (has("avxvnni") and size < 64):
        return "vnni"
    return "pairs" if has({16: "ssse3", 32: "avx2", 64: "avx512bw"}[size]) else "plain"


_DOT_PRODUCT = """
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
define i32 @dot(<16 x i8> %a, <16 x i8> %b) {
  %wide_a = sext <16 x i8> %a to <16 x i32>
  %wide_b = sext <16 x i8> %b to <16 x i32>
  %terms = mul <16 x i32> %wide_a, %wide_b
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %terms)
  ret i32 %sum
}
"""


@functools.cache
def _has_sdot(processor: Processor) -> bool:
    """LLVM infers this extension from the processor's name and does not list it, so see whether it uses it."""
    return "sdot" in target_machine(processor).emit_assembly(llvm.parse_assembly(_DOT_PRODUCT))


@functools.cache
def target_machine(processor: Processor) -> llvm.TargetMachine:
    """It is shared, since its first use takes as long as compiling a small kernel."""
    return new_target_machine(processor)


def new_target_machine(processor: Processor) -> llvm.TargetMachine:
    target = llvm.Target.from_triple(processor.triple)
    relocation = "static" if processor.is_x86 else "default"
    return target.create_target_machine(processor.name, processor.features, opt=3, reloc=relocation, jit=True)
