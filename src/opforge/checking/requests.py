"""A model as a command names it: a path, with the shapes and outputs that its options ask for."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from opforge.core import dims
from opforge.core.dims import Dim, Size
from opforge.core.errors import ArgumentError, ShapeError
from opforge.core.graph import Graph, Value
from opforge.core.replay import rebuild
from opforge.core.types import Shape, TensorType
from opforge.readers import limits
from opforge.readers.formats import Model, load_model

_KEEP = ("_", "?", "-1")


class Request(NamedTuple):
    """A model as the command line names it. Unlike its graph, this can be sent to another process."""

    path: Path
    shapes: Sequence[str] | None = None
    outputs: Sequence[str] | None = None

    def load(self) -> Model:
        model = load_model(self.path, self.outputs or None)
        return model._replace(graph=_with_shapes(model.graph, self.shapes)) if self.shapes else model


def split_option(graph: Graph, option: str, flag: str, form: str) -> tuple[str, str]:
    """The input that an option names, which a model of one input may leave out, and the rest."""
    names = [value.name for value in graph.inputs]
    name, equals, text = option.rpartition("=")
    if not equals and len(names) == 1:
        (name,) = names
    if name not in names:
        raise ArgumentError(f"{flag} {option}: write INPUT={form}, where the inputs are {names}")
    return name, text


def _with_shapes(graph: Graph, options: Sequence[str]) -> Graph:
    """The graph for inputs of these shapes. A symbol that is fixed or renamed changes in every input that has it."""
    inputs = {value.name: value for value in graph.inputs}
    shapes: dict[str, Shape | None] = {value.name: value.shape for value in graph.inputs}
    replacements: dict[str, Size] = {}
    for option in options:
        name, text = split_option(graph, option, "--shape", "DIMS")
        entries = [entry.strip() for entry in text.strip().removeprefix("[").removesuffix("]").split(",")]
        sizes = [_size(option, entry) for entry in entries] if entries != [""] else []
        limits.check_shape(f"--shape {option}", sizes)
        if inputs[name].shape is None:
            shapes[name] = tuple([dims.fresh_symbol() if size is None else size for size in sizes])
        else:
            _match(option, inputs[name], sizes, replacements)
    types = [TensorType(value.dtype, dims.substitute(shapes[value.name], replacements)) for value in graph.inputs]
    try:
        return rebuild(graph, types=types)
    except ShapeError as error:
        raise ShapeError(f"the model cannot take --shape {' '.join(options)}: {error}") from None


def _size(option: str, entry: str) -> Size | None:
    if entry in _KEEP:
        return None
    if entry.isdecimal():
        return int(entry)
    if not entry.isidentifier():
        raise ArgumentError(f"--shape {option}: each dim must be a size, a name or _, got {entry!r}")
    return dims.symbol(entry)


def _match(option: str, value: Value, sizes: Sequence[Size | None], replacements: dict[str, Size]) -> None:
    """Add to `replacements` what makes the shape of `value` equal to `sizes`."""
    if len(sizes) != value.ndim:
        raise ShapeError(f"--shape {option}: the input is {value.type}, of rank {value.ndim}")
    for axis, (old, new) in enumerate(zip(value.shape or (), sizes, strict=True)):
        if new is None:
            continue
        if not isinstance(old, Dim) or old.name is None:
            if new != old:
                raise ShapeError(f"--shape {option}: the model fixes axis {axis} at {old} (the input is {value.type})")
        elif replacements.setdefault(old.name, new) != new:
            raise ShapeError(f"--shape {option}: the dim {old} cannot be both {replacements[old.name]} and {new}")
