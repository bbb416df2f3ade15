"""Writing files whole or not at all."""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give a path with the same file name in a new, empty folder, and move what is written there into place.

    Other files written to that folder, such as a model's weights, land beside `path`, and before it. If the block
    raises or a file cannot be moved, every destination is left as it was. Failures are `OSError`s that name `path`.
    """
    target = Path(path)
    try:
        # Beside the target, because a rename is atomic only within one file system.
        scratch = Path(tempfile.mkdtemp(prefix=".opforge-", dir=target.parent))
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        _require_no_folder(target)
        new, old = scratch / "new", scratch / "old"
        new.mkdir()
        old.mkdir()
        yield new / target.name
        companions = sorted(file for file in new.iterdir() if file.name != target.name)
        _move_all([*companions, new / target.name], target.parent, old)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _require_no_folder(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))


def _move_all(files: list[Path], folder: Path, backups: Path) -> None:
    for file in files:
        _require_no_folder(folder / file.name)
        with file.open("r+b") as stream:
            os.fsync(stream.fileno())
    *companions, main = files
    with contextlib.ExitStack() as undo:
        for file in companions:
            destination = folder / file.name
            if os.path.lexists(destination):
                os.replace(destination, backups / file.name)
                undo.callback(os.replace, backups / file.name, destination)
            os.replace(file, destination)
            undo.callback(os.unlink, destination)
        os.replace(main, folder / main.name)
        undo.pop_all()


def cache_folder() -> Path:
    """Where compiled kernels and tuned choices are kept."""
    if chosen := os.environ.get("OPFORGE_CACHE_DIR"):
        return Path(chosen)
    import platformdirs

    return Path(platformdirs.user_cache_dir("opforge"))
