"""Machine code for kernels: compiled on first use, kept on disk, and loaded without importing Numba.

Numba's own cache does not fit: it misses edits to functions in other files, raises where no folder is writable, and
needs Numba imported and initialised, which takes longer than everything else in a first call. Here a file's name is a
digest of all that shaped it, so code from another version or another processor is never found.
"""

import contextlib
import functools
import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any

import llvmlite
import platformdirs

from opforge.kernels.cpu.processor import host

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    return Path(os.environ.get("OPFORGE_CACHE_DIR") or platformdirs.user_cache_dir("opforge"))


def object_code(name: str, variant: tuple[Any, ...]) -> bytes:
    """The object file of the kernel that `name`, a "module.factory" in `source`, makes for these arguments."""
    key = hashlib.sha256(repr((_environment(), name, variant)).encode()).hexdigest()[:32]
    path = cache_folder() / f"{name}-{key}.o"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        code = stored[_DIGEST_BYTES:]
        if stored[:_DIGEST_BYTES] == _checksum(key, code):
            return code

    from opforge.kernels.cpu.source.compiler import compile_kernel

    code = compile_kernel(name, variant)
    # Without a writable folder the kernel is compiled again in each process.
    with contextlib.suppress(OSError):
        _write_whole(path, _checksum(key, code) + code)
    return code


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


@functools.cache
def _environment() -> tuple[Any, ...]:
    here = Path(__file__).parent
    sources = hashlib.sha256()
    for path in [here / "layouts.py", here / "processor.py", *sorted((here / "source").glob("*.py"))]:
        sources.update(path.read_bytes())
    return sources.hexdigest(), host(), llvmlite.__version__, object.__basicsize__, tuple.__basicsize__


def _write_whole(path: Path, data: bytes) -> None:
    """Another process sees the whole file or none, and may be writing the same one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(data)
        draft.replace(path)
