"""Telling what each input of a graph is for, from the operators that read it and, failing that, from its name."""

import re
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from typing import NamedTuple

from opforge.checking import flow, randomness
from opforge.core import dims, dtypes
from opforge.core.graph import Graph, Node, Value

# Exporters wrap these around ids, as to count a negative one from the end.
_ADJUSTMENTS = frozenset({"add", "clip", "maximum", "minimum", "multiply", "pad", "remainder", "subtract", "where"})
_ORDERINGS = frozenset({"greater", "greater_equal", "less", "less_equal"})
_FILTERS = frozenset({"conv", "dft", "stft"})
_CHANNELS = (1, 3, 4)
_LENGTHS_NAME = re.compile(r"(^|[^a-z])(seq)?len(s|gths?)?($|[^a-z])", re.IGNORECASE)


class Kind(Enum):
    PLAIN = auto()
    LENGTHS = auto()  # `details` are the sizes of the axes that they measure.
    IDS = auto()  # `details` are the sizes of their tables.
    MASK = auto()
    CHOICE = auto()  # `details` are the numbers that the model compares it with.
    SHAPE = auto()  # `details` are the sizes of the tensor that it reshapes.
    VOLUME = auto()  # `details` are the flat positions that scale random numbers.
    IMAGE = auto()  # `details` are the axes of its height and width.
    AUDIO = auto()


class Role(NamedTuple):
    kind: Kind
    details: tuple[dims.Size, ...] = ()


def roles_of(graph: Graph) -> dict[Value, Role]:
    readers, volumes = flow.readers_of(graph), randomness.volumes(graph)
    roles = {}
    for value in graph.inputs:
        silent = tuple(position for each in volumes if each.input == value.name for position in each.positions)
        roles[value] = Role(Kind.VOLUME, silent) if silent else _role(value, graph, readers)
    return roles


def _role(value: Value, graph: Graph, readers: Mapping[Value, list[Node]]) -> Role:
    is_integer, shape = dtypes.is_integer(value.dtype), value.shape or ()
    copies, adjusted = _reach(value, readers, frozenset()), _reach(value, readers, _ADJUSTMENTS)
    uses = list(dict.fromkeys(node for x in copies for node in readers[x]))
    if is_integer and (steps := tuple(_measured(copies, uses)) or tuple(_measured_by_name(value, graph))):
        return Role(Kind.LENGTHS, steps)
    if "mask" in value.name.lower() and shape:
        return Role(Kind.MASK)
    if tables := tuple(_tables(adjusted, [node for x in adjusted for node in readers[x]])):
        return Role(Kind.IDS, tables)
    for node in uses if is_integer else ():
        if node.op == "reshape_dynamic" and node.inputs[1] in copies and node.inputs[0].shape is not None:
            return Role(Kind.SHAPE, node.inputs[0].shape)
    if is_integer and (choices := _choices(uses)) and (len(choices) > 2 or all(size == 1 for size in shape)):
        return Role(Kind.CHOICE, choices)
    if len(shape) == 4 and (dtypes.is_inexact(value.dtype) or value.dtype == "uint8"):
        if shape[1] in _CHANNELS or shape[3] in _CHANNELS:
            return Role(Kind.IMAGE, (2, 3) if shape[1] in _CHANNELS else (1, 2))
    elif _is_audio(value, graph):
        return Role(Kind.AUDIO)
    return Role(Kind.PLAIN)


def _reach(value: Value, readers: Mapping[Value, list[Node]], arithmetic: frozenset[str]) -> dict[Value, None]:
    """The value and its rearranged copies, in a fixed order, also past such `arithmetic` on integers."""
    found, pending = {value: None}, [value]
    while pending:
        x = pending.pop()
        for node in readers[x]:
            carries = node.op in flow.CARRIERS and node.inputs[0] is x
            if carries or (node.op in arithmetic and dtypes.is_integer(x.dtype)):
                pending += [output for output in node.outputs if output not in found]
                found |= dict.fromkeys(node.outputs)
    return found


def _measured(copies: Mapping[Value, None], uses: list[Node]) -> Iterator[dims.Size]:
    for node in uses:
        use = node.operator.lengths(node.inputs, node.attrs) if node.operator.lengths is not None else None
        if use is not None and use[0] in copies and use[1] is not None:
            yield use[1]
        # A mask made by comparing each position with the lengths.
        for other in map(flow.origin, node.inputs if node.op in _ORDERINGS else ()):
            if other.producer is not None and other.producer.op == "arange":
                yield from other.shape or ()


def _measured_by_name(value: Value, graph: Graph) -> Iterator[dims.Size]:
    if value.ndim != 1 or not _LENGTHS_NAME.search(value.name):
        return
    others = [other for other in graph.inputs if (other.ndim or 0) > 1]
    namesakes = [other for other in others if value.name.startswith(f"{other.name}_")]
    for other in (namesakes or others)[:1]:
        yield from (other.shape or ())[1:2]


def _tables(ids: Mapping[Value, None], uses: list[Node]) -> Iterator[dims.Size]:
    for node in uses:
        names = node.operator.input_names(node.attrs, len(node.inputs))
        if "indices" in names and node.inputs[names.index("indices")] in ids:
            shape, indices = node.inputs[0].shape or (), node.inputs[names.index("indices")].shape
            if "axis" in node.attrs:
                yield from shape[node.attrs["axis"] :][:1]
            elif indices and isinstance(indices[-1], int):
                yield from shape[: indices[-1]]


def _choices(uses: list[Node]) -> tuple[int, ...]:
    """What a switch such as a sample rate is tested for, or the classes of a one-hot code."""
    tests = [flow.origin(x).constant for node in uses if node.op in ("equal", "not_equal") for x in node.inputs]
    numbers = [x for each in tests if each is not None for x in each.ravel().tolist() if float(x).is_integer()]
    return tuple(dict.fromkeys(map(int, numbers)))


def _is_audio(value: Value, graph: Graph) -> bool:
    """One channel of any length, which a filter steps over in long strides."""
    shape = value.shape or ()
    if not dtypes.is_inexact(value.dtype) or not shape or isinstance(shape[-1], int) or set(shape[1:-1]) - {1}:
        return False
    heard = flow.computed_from(graph, [value])
    filters = [node for node in graph.nodes if node.op in _FILTERS and node.inputs[0] in heard]
    return any(node.op != "conv" or max(node.attrs["strides"]) > 3 for node in filters[:1])
