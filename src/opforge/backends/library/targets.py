"""The processors that a library can be built for."""

import platform
import re
import shutil
from typing import NamedTuple, Self

import llvmlite.binding as llvm

from opforge.compiler.schedule.blocking import Machine
from opforge.core.errors import ArgumentError
from opforge.kernels.cpu.runtime.processor import host

# Each level of x86-64 with what it adds, and the processors whose names stand for it.
_X86_LEVELS = {
    "x86-64": ("", ""),
    "x86-64-v2": ("sse4.2 popcnt", "nehalem westmere sandybridge ivybridge silvermont goldmont tremont btver2 bdver1"),
    "x86-64-v3": ("avx2 fma bmi2", "haswell broadwell skylake alderlake raptorlake meteorlake znver1 znver2 znver3"),
    "x86-64-v4": (
        "avx512f avx512bw avx512dq avx512vl",
        "skylake-avx512 cascadelake icelake-client icelake-server tigerlake sapphirerapids znver4 znver5",
    ),
}
_DEFAULT_LEVEL = "x86-64-v3"
# On ARM a name only orders the instructions, which are always those of the first 64-bit processors.
_ARM_NAMES = (
    "generic cortex-a35 cortex-a53 cortex-a55 cortex-a57 cortex-a72 cortex-a73 cortex-a75 cortex-a76 cortex-a77 "
    "cortex-a78 cortex-a510 cortex-a710 cortex-x1 neoverse-n1 neoverse-n2 neoverse-v1 neoverse-v2 apple-m1"
)


class Target(NamedTuple):
    """`cpu` is a level of x86-64, or the name of an ARM processor."""

    triple: str
    cpu: str

    @classmethod
    def of(cls, triple: str | None = None, cpu: str | None = None) -> Self:
        triple = triple or host().triple
        if not (
            found := re.fullmatch(r"(x86_64|amd64|aarch64|arm64)(?:-\w+)?-linux(?:-(gnu|musl|android\d*))?", triple)
        ):
            example = "such as x86_64-linux-gnu, aarch64-linux-gnu or aarch64-linux-android"
            raise ArgumentError(f"--target must be Linux on x86-64 or 64-bit ARM, {example}, got {triple!r}")
        is_x86 = found[1] in ("x86_64", "amd64")
        triple = f"{'x86_64' if is_x86 else 'aarch64'}-unknown-linux-{found[2] or 'gnu'}"
        if cpu == "native":
            if is_x86 != host().is_x86:
                raise ArgumentError(f"--cpu native means this processor, which is not one of {triple}")
            return cls(triple, _host_level() if is_x86 else "generic")
        names = {name: level for level, (_, own) in _X86_LEVELS.items() for name in (level, *own.split())}
        names = names if is_x86 else {name: name for name in _ARM_NAMES.split()}
        if cpu is not None and cpu not in names:
            raise ArgumentError(f"--cpu must be native or one of {', '.join(names)}, got {cpu!r}")
        return cls(triple, names[cpu] if cpu else _DEFAULT_LEVEL if is_x86 else "generic")

    @classmethod
    def here(cls) -> Self:
        """This process's own, on any system."""
        return cls(host().triple, _host_level() if host().is_x86 else "generic")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def level(self) -> int:
        """Of x86-64, from 1. ARM has only that one."""
        return 1 + list(_X86_LEVELS).index(self.cpu) if self.is_x86 else 1

    @property
    def vectors(self) -> Machine:
        return Machine({3: 32, 4: 64}.get(self.level, 16), 16 if self.is_x86 and self.level < 4 else 32)

    @property
    def attributes(self) -> str:
        """Those of the model's own functions. The entry points run on any processor of the triple."""
        return f'"target-cpu"="{self.cpu}" "tune-cpu"="generic"' if self.is_x86 else f'"tune-cpu"="{self.cpu}"'

    def machine(self) -> llvm.TargetMachine:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        options = {"opt": 3, "reloc": "pic", "codemodel": "small"}
        return llvm.Target.from_triple(self.triple).create_target_machine(
            "x86-64" if self.is_x86 else "generic", **options
        )

    @property
    def is_of_this_system(self) -> bool:
        own = "musl" if "musl" in host().triple else "gnu"
        return platform.system() == "Linux" and self.is_x86 == host().is_x86 and self.triple.endswith(own)

    @property
    def runs_here(self) -> bool:
        return self.is_of_this_system and self.level <= Target.here().level

    def link_command(self, source: str, result: str, soname: str) -> list[str] | None:
        """With the first linker that is installed. Without a compiler's driver, the program supplies the C library."""
        prefix = self.triple.replace("-unknown", "")
        own = self.is_of_this_system
        for name in (*["cc", "gcc", "clang"] * own, f"{prefix}-gcc", f"{prefix}-clang"):
            if found := shutil.which(name):
                return [found, "-shared", f"-Wl,-soname,{soname}", "-o", result, source, "-Wl,--as-needed", "-lm"]
        for name in (*["ld"] * own, f"{prefix}-ld", "ld.lld"):
            if found := shutil.which(name):
                return [found, "-shared", "-soname", soname, "-o", result, source]
        return None


def _host_level() -> str:
    return [level for level, (added, _) in _X86_LEVELS.items() if all(map(host().has, added.split()))][-1]
