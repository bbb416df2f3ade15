"""The shapes that a stream of a graph is likely to get, where the graph leaves them open.

They only decide what is compiled ahead of the first call, so a wrong guess costs time and changes no result.
"""

import contextlib
import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from opforge.core.files import cache_file
from opforge.core.graph import Graph


class UsualShapes:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        # Whether a stream of this process has been given any, so that they are no longer a guess.
        self.are_seen = False

    @functools.cached_property
    def shapes(self) -> dict[str, Any]:
        """By input: those that a stream last compiled for, in any process, or else 1 for each open size."""
        with contextlib.suppress(OSError, ValueError):
            if isinstance(stored := json.loads(self._file().read_bytes()), dict):
                return stored
        return {x.name: _sizes(x.shape, 1) for x in self._graph.inputs}

    def note(self, shapes: Mapping[str, Sequence[int]]) -> None:
        self.are_seen, given = True, {name: list(shape) for name, shape in shapes.items()}
        if given != self.shapes:
            self.shapes = given
            # A reader takes a file that is half written for none.
            with contextlib.suppress(OSError):
                self._file().parent.mkdir(parents=True, exist_ok=True)
                self._file().write_text(json.dumps(given))

    def _file(self) -> Path:
        """Its name leaves out the symbols' names, which differ between processes, and the weights."""
        graph = self._graph
        values = [(x.name, str(x.dtype), _sizes(x.shape, None)) for x in (*graph.inputs, *graph.outputs)]
        return cache_file("shapes", (values, [node.op for node in graph.walk()]), ".json")


def _sizes(shape: Sequence[Any] | None, open_size: int | None) -> list[int | None] | None:
    return None if shape is None else [size if isinstance(size, int) else open_size for size in shape]
