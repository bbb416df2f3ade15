"""Random operators. No two runtimes draw the same numbers, so a result can be compared only where they are silenced."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from opforge.checking import flow
from opforge.core.dispatch import apply
from opforge.core.graph import Graph, Node, Value
from opforge.core.operator import Trait
from opforge.core.types import Array

_MAX_SETTINGS = 64


class Volume(NamedTuple):
    """Entries of a small input that multiply random numbers, as a speech model's noise scale does."""

    product: Node
    input: str
    positions: tuple[int, ...]


def volumes(graph: Graph) -> list[Volume]:
    readers = flow.readers_of(graph)
    pending = [value for node in graph.nodes if _is_random(node) for value in node.outputs]
    found, seen = [], set()
    while pending:
        for node in readers[pending.pop()]:
            if node in seen or not (node.op == "multiply" or node.op in flow.CARRIERS):
                continue
            seen.add(node)
            factors = [entries for x in node.inputs for entries in _entries(x)] if node.op == "multiply" else []
            found += [Volume(node, name, tuple(positions.ravel().tolist())) for name, positions in factors[:1]]
            pending += [] if factors else node.outputs
    return found


def random_values(graph: Graph, sample: Mapping[str, Array]) -> set[Value]:
    """The values that random numbers reach, given these inputs."""
    silent = [each.product for each in volumes(graph) if not sample[each.input].flat[list(each.positions)].any()]
    return flow.affected_by(graph, _is_random, silent)


def _is_random(node: Node) -> bool:
    return Trait.RANDOM in node.operator.traits


def _entries(value: Value) -> Iterator[tuple[str, Array]]:
    """If `value` is picked from a small input: that input's name, and the flat positions in it."""
    path = []
    while (node := value.producer) is not None:
        picks = node.op in flow.CARRIERS or node.op == "take"
        if not picks or node.symbols or any(x.constant is None for x in node.inputs[1:]):
            return
        path.append((node, [x is value for x in node.outputs].index(True)))
        value = node.inputs[0]
    shape = [size for size in value.shape or () if isinstance(size, int)]
    if value.constant is not None or len(shape) != value.ndim or math.prod(shape) > _MAX_SETTINGS:
        return
    positions = np.arange(math.prod(shape)).reshape(shape)
    for node, output in reversed(path):
        if node.op != "astype":
            operands = [positions, *[x.constant for x in node.inputs[1:]]]
            positions = np.asarray(node.operator.unpack(apply(node.operator, operands, node.attrs))[output])
    yield value.name, positions
