"""Machine code for kernels: compiled on first use, kept on disk, and loaded without importing Numba.

Numba's own cache does not fit: it misses edits to functions in other files, raises where no folder is writable, and
needs Numba imported and initialised, which takes longer than everything else in a first call. Here a file's name is a
digest of all that shaped it, so code from another version or another processor is never found.
"""

import contextlib
import functools
import hashlib
import importlib.resources
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import llvmlite

from opforge.core import first_use, threads
from opforge.core.files import cache_file
from opforge.kernels.cpu.runtime import children
from opforge.kernels.cpu.runtime.linking import compile_ir
from opforge.kernels.cpu.runtime.processor import host
from opforge.kernels.cpu.runtime.source import SOURCES

# The name of every kernel that is given as LLVM IR. Its one argument is that text, which defines `work`.
GENERATED = "generated"
COMPILING = "compiling a kernel"
_DIGEST_BYTES = hashlib.sha256().digest_size


def object_code(name: str, variant: tuple[Any, ...]) -> bytes:
    """The object file of the kernel that the factory `name` makes for these arguments.

    The arguments have a `repr` that is the same in every process, and can be pickled.
    """
    return kept(name, variant, lambda: _compile(name, variant))


def kept(name: str, variant: tuple[Any, ...], make: Callable[[], bytes]) -> bytes:
    """What `make` gives, from the disk if an earlier process has made it."""
    path = _path(name, variant)
    code = _read(path)
    if code is None:
        first_use.run(COMPILING, children.wait_for, path)
        code = _read(path)
    if code is None:
        code = make()
        # Without a writable folder the kernel is compiled again in each process.
        with contextlib.suppress(OSError):
            _write(path, code)
    return code


def store(name: str, *variant: Any) -> None:
    """See that later processes find this kernel, or raise `OSError`."""
    path = _path(name, variant)
    if _read(path) is None:
        _write(path, _compile(name, variant))


def store_meanwhile(*kernels: tuple[Any, ...]) -> None:
    """Have a child process `store` these, if a second core is allowed. `object_code` then waits for it."""
    if threads.get_num_threads() > 1:
        children.start({_path(name, tuple(variant)): (name, *variant) for name, *variant in kernels})


def _compile(name: str, variant: tuple[Any, ...]) -> bytes:
    def work() -> bytes:
        if name == GENERATED:
            return compile_ir(*variant)
        from opforge.kernels.cpu.runtime.isolation import compile_kernel

        return compile_kernel(name, variant)

    return first_use.run(COMPILING, work)


def _path(name: str, variant: tuple[Any, ...]) -> Path:
    return cache_file(name, (_environment(), name, variant), ".o")


@functools.cache
def _environment() -> tuple[Any, ...]:
    shaping = [("", ("layouts.",)), ("/runtime", ("linking.", "processor.")), *[(f"/{own}", ("",)) for own in SOURCES]]
    sources = digest_of_sources([(f"kernels/cpu{folder}", starts) for folder, starts in shaping])
    return sources, host(), llvmlite.__version__


def digest_of_sources(folders: Sequence[tuple[str, tuple[str, ...]]]) -> str:
    """A digest of our modules in each folder whose names have one of its prefixes.

    They are read as resources, since they may lie in a zip file, or be bytecode alone.
    """
    root, sources = importlib.resources.files("opforge"), hashlib.sha256()
    for folder, starts in folders:
        for file in sorted(root.joinpath(*folder.split("/")).iterdir(), key=lambda file: file.name):
            if file.name.startswith(starts) and file.name.endswith((".py", ".pyc")):
                sources.update(file.read_bytes())
    return sources.hexdigest()


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _read(path: Path) -> bytes | None:
    """None where the file is missing or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    code = stored[_DIGEST_BYTES:]
    return code if stored[:_DIGEST_BYTES] == _checksum(path, code) else None


def _write(path: Path, code: bytes) -> None:
    """Another process sees the whole file or none, and may be writing the same one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(_checksum(path, code) + code)
        draft.replace(path)
