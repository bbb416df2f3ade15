"""Opening the files of a model. Readers find every file through here, which is how `recording_files` knows them."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path, PureWindowsPath

from opforge.core.errors import ModelError
from opforge.readers.limits import MAX_PROGRAM_BYTES, MAX_REREADS

_LFS_POINTER = b"version https://git-lfs"

_found: ContextVar[set[Path] | None] = ContextVar("model_files", default=None)


@contextmanager
def recording_files() -> Iterator[set[Path]]:
    """A set that collects the files that are found or read in this context."""
    files: set[Path] = set()
    token = _found.set(files)
    try:
        yield files
    finally:
        _found.reset(token)


def read_program(path: Path) -> bytes:
    """The whole of the file that holds a model's graph."""
    size = _regular_file(path).stat().st_size
    if size == 0:
        raise ModelError("the file is empty")
    if size > MAX_PROGRAM_BYTES:
        raise ModelError(f"the file has {size} bytes, above the limit of {MAX_PROGRAM_BYTES}")
    return path.read_bytes()


def sibling(model: Path, extension: str) -> Path:
    """The file named like `model` but for its extension, which may be in either case. It must exist."""
    path = model.with_suffix(extension)
    if not path.exists():
        matches = [other for other in model.parent.iterdir() if other.stem == model.stem]
        path = min((other for other in matches if other.suffix.lower() == extension), default=path)
    return _regular_file(path)


def companion(model: Path, name: str) -> Path:
    """The file that `model` refers to by `name`. It must exist within the model's folder, links followed."""
    written = PureWindowsPath(name)  # Splits at either kind of slash.
    if name and "\0" not in name and not written.anchor and ".." not in written.parts:
        path = model.parent / name
        # Download caches link each file of a model into one store, so the folder that `model` links into counts too.
        folders = os.path.realpath(model.parent), os.path.dirname(os.path.realpath(model))
        if any(map(Path(os.path.realpath(path)).is_relative_to, folders)):
            return _regular_file(path)
    raise ModelError(f"it refers to the file {name!r}, which is not within the model's folder")


def read_range(path: Path, offset: int = 0, length: int | None = None) -> bytes:
    """Bytes of a file from `sibling` or `companion`: `length` of them from `offset`, or all that follow it."""
    size = path.stat().st_size
    end = max(size, offset) if length is None else offset + length
    if not 0 <= offset <= end <= size:
        raise ModelError(f"{path.name} has {size} bytes, but bytes {offset} to {end} are needed; it may be truncated")
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(end - offset)


class ExternalData:
    """Byte ranges of the files that a model names. They may overlap, but not so much that a small file fills memory."""

    def __init__(self, model: Path) -> None:
        self._model = model
        self._ranges: dict[tuple[tuple[int, int], int, int], bytes] = {}
        self._bytes_read: Counter[tuple[int, int]] = Counter()

    def read(self, name: str, offset: int, length: int) -> bytes:
        path = companion(self._model, name)
        status = path.stat()
        file = status.st_dev, status.st_ino
        if (file, offset, length) not in self._ranges:
            if self._bytes_read[file] > MAX_REREADS * status.st_size:
                raise ModelError(f"the tensors in {path.name} overlap, and add up to several times its size")
            self._bytes_read[file] += length
            self._ranges[file, offset, length] = read_range(path, offset, length)
        return self._ranges[file, offset, length]


def _regular_file(path: Path) -> Path:
    # Reading a pipe or a device could block, or never end.
    if not path.is_file():
        raise ModelError(f"{path.name} is {'not a regular file' if path.exists() else 'missing'}")
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ModelError(f"{path.name} is a Git LFS pointer, not the file itself; fetch it with `git lfs pull`")
    files = _found.get()
    if files is not None:
        files.add(path)
    return path
