"""Inputs from, and outputs to, NumPy's files. Nothing is pickled or unpickled."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from opforge.checking.samples import Sample
from opforge.core.dtypes import name_of
from opforge.core.errors import ArgumentError
from opforge.core.files import writing
from opforge.core.graph import Graph
from opforge.core.types import Array, printable

_MAGIC = (b"\x93NUMPY", b"PK")


def read_samples(graph: Graph, options: Sequence[str]) -> tuple[list[Sample], list[Path]]:
    """The sets of inputs that `--input` options give, and their files. Giving an input again starts another set."""
    dtypes = {value.name: value.dtype for value in graph.inputs}
    samples: list[Sample] = []
    paths = []
    for option in options:
        name, path = _name_and_path(option, list(dtypes))
        arrays = _named(_read(path), name, path, list(dtypes))
        if not samples or not samples[-1].keys().isdisjoint(arrays):
            samples.append({})
        for key, array in arrays.items():
            is_stand_in = key in dtypes and name_of(dtypes[key]) == "bfloat16" and array.dtype == np.float32
            samples[-1][key] = array.astype(dtypes[key]) if is_stand_in else array
        paths.append(path)
    return samples, paths


def read_sample(graph: Graph, options: Sequence[str]) -> tuple[Sample, list[Path]]:
    samples, paths = read_samples(graph, options)
    if len(samples) > 1:
        raise ArgumentError(f"--input gives {sorted(samples[0].keys() & samples[1].keys())} more than once")
    return (samples[0] if samples else {}), paths


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    # `np.savez` takes names as keywords, so it would misread an output called "file" or "allow_pickle".
    with writing(path) as staged, zipfile.ZipFile(staged, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{printable(name)}.npy", "w", force_zip64=True) as member:
                # The format has no bfloat16, and float32 holds it exactly.
                stored = array.astype(np.float32) if name_of(array.dtype) == "bfloat16" else array
                np.lib.format.write_array(member, stored, allow_pickle=False)


def _name_and_path(option: str, names: Sequence[str]) -> tuple[str | None, Path]:
    """Names and paths may both hold `=`, so the model's own names decide where to split."""
    name = max((name for name in names if option.startswith(f"{name}=")), key=len, default=None)
    if name is not None:
        return name, Path(option[len(name) + 1 :]).expanduser()
    if "=" in option and not Path(option).exists():
        raise ArgumentError(f"--input {option}: there is no such file, and the model's inputs are {list(names)}")
    return None, Path(option)


def _read(path: Path) -> Array | Sample:
    with path.open("rb") as file:
        if not file.peek().startswith(_MAGIC):
            raise ArgumentError(f"{path}: this is not an .npy or .npz file")
        try:
            content = np.load(file, allow_pickle=False)
            return content if isinstance(content, np.ndarray) else {name: content[name] for name in content.files}
        except Exception as error:
            # NumPy, zipfile and zlib each have their own errors for damaged data.
            raise ArgumentError(f"{path}: cannot be read as plain arrays ({error})") from None


def _named(content: Array | Sample, name: str | None, path: Path, names: Sequence[str]) -> Sample:
    if isinstance(content, dict):
        if name is not None and name not in content and len(content) != 1:
            raise ArgumentError(f"{path}: holds {list(content)}, but not {name!r}")
        return content if name is None else {name: content.get(name, next(iter(content.values())))}
    name = name or (names[0] if len(names) == 1 else path.stem)
    if name not in names:
        raise ArgumentError(f"--input {path}: say which of {list(names)} this is, as in NAME={path}")
    return {name: content}
