"""Finding a model's file, and choosing its reader.

A reader is a package with `read(path, outputs) -> Graph` and a table `OPERATORS`, keyed by the format's own operator
names; its module `outline` has `outline(path) -> Outline`.
`path` is a regular file of that format, and `outputs` is None or a tuple of distinct names. The path is put in front of
every error here, so a reader names only other files.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np

from opforge.core.errors import ArgumentError, DTypeError, ModelError
from opforge.core.extras import import_extra
from opforge.core.graph import Graph
from opforge.readers.files import recording_files
from opforge.readers.nodes import converting
from opforge.readers.outlines import Outline


class Format(NamedTuple):
    name: str
    module: str
    extra: str

    def reader(self, submodule: str = "") -> ModuleType:
        return import_extra(self.module + submodule, self.extra, f"reading {self.name} models")


class Model(NamedTuple):
    """A loaded model. `files` are all that it is made of, `path` among them."""

    graph: Graph
    format: Format
    path: Path
    files: frozenset[Path]


PADDLE = Format("Paddle", "opforge.readers.paddle", "")
ONNX = Format("ONNX", "opforge.readers.onnx", "onnx")
MINDIR = Format("MindIR", "opforge.readers.mindir", "")
FORMATS = (PADDLE, ONNX, MINDIR)

# By extension, or by whole name for a file that has none.
_FORMAT_OF = {".pdmodel": PADDLE, ".json": PADDLE, "__model__": PADDLE, ".onnx": ONNX, ".mindir": MINDIR}
_EXPECTED = "Paddle (.pdmodel, .json or __model__), ONNX (.onnx) or MindIR (.mindir)"
_ARCHIVES = frozenset({".7z", ".bz2", ".gz", ".rar", ".tar", ".tbz2", ".tgz", ".txz", ".whl", ".xz", ".zip", ".zst"})


def load_graph(path: str | os.PathLike[str], outputs: Sequence[str] | None = None) -> Graph:
    return load_model(path, outputs).graph


def load_model(path: str | os.PathLike[str], outputs: Sequence[str] | None = None) -> Model:
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(f"load: path must be a string or a path, got {type(path).__name__}")
    names = None if outputs is None else _output_names(outputs)
    with converting(os.fsdecode(path)):
        file = _locate(Path(os.fsdecode(path)))
    format = _FORMAT_OF[_kind(file)]
    reader = format.reader()
    with converting(str(file)), recording_files() as files, np.errstate(all="ignore"):
        graph = reader.read(file, names)
    return Model(graph, format, file, frozenset({file, *files}))


def load_outline(path: Path) -> tuple[Outline, Format, Path]:
    """What the model at `path` declares, its format, and its file."""
    with converting(str(path)):
        file = _locate(path)
        format = _FORMAT_OF[_kind(file)]
        return format.reader(".outline").outline(file), format, file


def _output_names(outputs: Sequence[str]) -> tuple[str, ...]:
    if isinstance(outputs, str) or not isinstance(outputs, Sequence) or not all(isinstance(x, str) for x in outputs):
        raise DTypeError(f"load: outputs must be a list of names, got {outputs!r}")
    if not outputs or len(set(outputs)) != len(outputs):
        raise ArgumentError(f"load: outputs must be one or more different names, got {list(outputs)}")
    return tuple(outputs)


def _kind(file: Path) -> str:
    return (file.suffix or file.name).lower()


def _locate(path: Path) -> Path:
    if path.is_dir():
        return _only_model_in(path)
    if not path.is_file():
        raise ModelError("not a regular file" if path.exists() else "no such file or folder")
    if _kind(path) == ".pdiparams":
        raise ModelError("this file holds only weights; name the .pdmodel or .json file beside it")
    if _kind(path) in _ARCHIVES:
        raise ModelError("this is an archive; unpack it, and name the model or the folder that it holds")
    if _kind(path) not in _FORMAT_OF:
        raise ModelError(f"the name does not show a format that opforge reads: {_EXPECTED}")
    return path


def _only_model_in(folder: Path) -> Path:
    # Hidden files include the `._name` records that macOS leaves in archives.
    files = sorted(file for file in folder.iterdir() if not file.name.startswith(".") and file.is_file())
    models = [file for file in files if _kind(file) in _FORMAT_OF]
    programs = [file for file in models if _kind(file) != ".json" or _is_paddle_json(file)]
    # A program that is too damaged to recognise should still be the one that the error is about.
    weights = {file.stem for file in files if _kind(file) == ".pdiparams"}
    programs = programs or [file for file in models if file.stem in weights]
    if not programs:
        archives = [file.name for file in files if _kind(file) in _ARCHIVES]
        hint = f"; unpack the archive {archives[0]} first" if archives else ""
        raise ModelError(f"the folder holds no model: {_EXPECTED}{hint}")
    # One Paddle model may come with its program in both generations' formats.
    if len(programs) == 2 and programs[0].stem == programs[1].stem:
        kinds = {_kind(file): file for file in programs}
        if kinds.keys() == {".json", ".pdmodel"}:
            return kinds[".json"]
    if len(programs) > 1:
        raise ModelError(f"the folder holds several models, so name one: {', '.join(file.name for file in programs)}")
    return programs[0]


def _is_paddle_json(file: Path) -> bool:
    """Tells a program from the configuration files beside it, by a key that is first, or last if keys were moved."""
    window = 4096
    with file.open("rb") as stream:
        head = stream.read(window)
        stream.seek(max(file.stat().st_size - window, 0))
        return b'"base_code"' in head or b'"base_code"' in stream.read()
