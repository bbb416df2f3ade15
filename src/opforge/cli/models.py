"""Opening the model that a command names, and checking the options that refer to it."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from opforge.checking.requests import Request, split_option
from opforge.cli import terminal
from opforge.core.dims import Dim
from opforge.core.errors import ArgumentError
from opforge.core.graph import Graph
from opforge.readers.formats import Model


def open_model(request: Request) -> Model:
    with terminal.working(f"Loading {request.path}"):
        return request.load()


def require_no_overwrite(destinations: Iterable[Path], sources: Iterable[Path]) -> None:
    """Refuse to write over a file that the command reads, under whatever name or link."""
    sources = list(sources)
    for destination in destinations:
        if destination.exists() and any(os.path.samefile(destination, source) for source in sources):
            raise ArgumentError(f"{destination} is one of this command's inputs; choose another name for the result")


def time_axes(request: Request, graph: Graph, options: Sequence[str]) -> dict[str, int]:
    """From the `--streaming` options. `graph` is the model that `request` loads."""
    axes: dict[str, int] = {}
    for option in options:
        name, text = split_option(graph, option, "--streaming", "AXIS")
        if not re.fullmatch(r"-?[0-9]{1,9}", text) or name in axes:
            raise ArgumentError(f"--streaming {option}: give each input one axis, as a whole number")
        axes[name] = int(text)
    free = request._replace(shapes=None).load().graph if request.shapes else graph
    for before, after in zip(free.inputs, graph.inputs, strict=True):
        pairs = list(zip(before.shape or (), after.shape or (), strict=False))
        if -len(pairs) <= (axis := axes.get(before.name, len(pairs))) < len(pairs):
            old, new = pairs[axis]
            if isinstance(old, Dim) and isinstance(new, int):
                remedy = "for chunks of one length, convert the result again with --shape"
                raise ArgumentError(f"--shape fixes the time axis of {before.name!r}; write _ there, and {remedy}")
    return axes
