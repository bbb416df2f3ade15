"""The Paddle reader: legacy protobuf programs, fluid folders and Paddle 3's PIR, without Paddle itself."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from opforge.core.graph import Graph
from opforge.readers.paddle import legacy, operators, pir  # noqa: F401  (operators fills the tables)
from opforge.readers.paddle.program import CONTROL
from opforge.readers.paddle.table import TABLES
from opforge.readers.paddle.translation import translate

_NAMES = {
    module.GENERATION: {*TABLES[module.GENERATION], *CONTROL[module.GENERATION], *module.STRUCTURAL}
    for module in (legacy, pir)
}

# Each operator that can be read, with the generations in which Paddle has that name for it.
OPERATORS: Mapping[str, tuple[str, ...]] = {
    name: tuple(generation for generation, names in _NAMES.items() if name in names)
    for name in sorted(set().union(*_NAMES.values()))
}


def read(path: Path, outputs: Sequence[str] | None) -> Graph:
    """The graph of the program in `path`, with the weights that are stored beside it."""
    parser = pir if path.suffix.lower() == ".json" else legacy
    return translate(parser.read_program(path), path, outputs)
