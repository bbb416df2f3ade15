"""Downloading published models with pip and the Hugging Face client. Nothing is installed."""

import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.zoo.models import Entry
from opforge.cli import terminal


class FetchError(Exception):
    pass


def fetch_all(entries: Sequence[Entry], cache: Path) -> dict[str, str]:
    """Bring the missing models into the cache, each whole or not at all. Returns why any could not be had."""
    missing = [entry for entry in entries if (entry.package or entry.hub) and not entry.location(cache).exists()]
    if not missing:
        return {}
    cache.mkdir(parents=True, exist_ok=True)
    failures = {}
    with tempfile.TemporaryDirectory(dir=cache, prefix=".download-") as scratch:
        tasks = [(f"Downloading {entry.name} from {entry.package or entry.hub}", entry) for entry in missing]
        for _, entry in terminal.steps(tasks):
            try:
                folder = _from_hub(entry, Path(scratch)) if entry.hub else _from_package(entry, Path(scratch))
                if digest(folder / entry.path) != entry.sha256:
                    raise FetchError(f"{entry.path} is not the file that models.toml describes")
                entry.location(cache).parent.mkdir(exist_ok=True)
                (folder / entry.path).rename(entry.location(cache))
            except (FetchError, OSError) as error:
                failures[entry.name] = str(error)
    return failures


def digest(path: Path) -> str:
    """The SHA-256 of a file, or of a folder's files one after another in the order of their names."""
    total = hashlib.sha256()
    for block in _blocks(sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]):
        total.update(block)
    return total.hexdigest()


def _blocks(files: Sequence[Path]) -> Iterator[bytes]:
    for file in files:
        with file.open("rb") as stream:
            yield from iter(lambda: stream.read(1 << 20), b"")


def _from_hub(entry: Entry, scratch: Path) -> Path:
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.utils import disable_progress_bars

        disable_progress_bars()
        hf_hub_download(entry.hub, entry.path, local_dir=scratch / entry.name)
    except Exception as error:
        # The client passes on the errors of whichever HTTP library it uses.
        raise FetchError(f"{entry.hub}: {error}") from error
    return scratch / entry.name


def _from_package(entry: Entry, scratch: Path) -> Path:
    folder = scratch / str(entry.package)
    if folder.exists():
        return folder
    downloads, limits = Path(tempfile.mkdtemp(dir=scratch)), scratch / "constraints.txt"
    # pip runs a source archive's setup.py to learn its name, and LAC's imports pkg_resources.
    limits.write_text("setuptools<80\n")
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--ignore-requires-python", "--dest", downloads]
    environment = os.environ | dict.fromkeys(("PIP_CONSTRAINT", "PIP_BUILD_CONSTRAINT"), limits.as_uri())
    result = subprocess.run([*command, entry.package], env=environment, capture_output=True, text=True)
    if result.returncode:
        raise FetchError(f"pip download {entry.package}: {' '.join(result.stderr.splitlines()[-2:])}")
    (archive,) = downloads.iterdir()
    if archive.suffix in (".whl", ".zip"):
        shutil.unpack_archive(archive, folder, "zip")
    else:
        with tarfile.open(archive) as content:
            content.extractall(folder, filter="data")
    return folder
