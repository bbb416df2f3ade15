"""Making up inputs that a graph accepts: sizes that meet its conditions, valid lengths, and ids within their tables."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from opforge.cli.array_files import Sample
from opforge.cli.sizes import choose_sizes
from opforge.core import dims, dtypes
from opforge.core.errors import ArgumentError, OpforgeError, ShapeError
from opforge.core.graph import Graph, Node, Value
from opforge.core.program import Program
from opforge.core.types import Array

# Sizes to try in turn, each for leading axes and for the others.
SMALL = ((3, 7), (2, 40), (2, 256), (2, 2), (1, 1))
TYPICAL = ((4, 64), *SMALL)

_MAX_ELEMENTS = 1 << 27
# Operators whose result holds the same numbers as their first input.
_CARRIERS = frozenset(
    {"astype", "broadcast_to", "expand_dims", "identity", "reshape", "slice", "split", "squeeze", "transpose"}
)


class _Style(NamedTuple):
    """How to fill inputs whose purpose the graph does not show."""

    signed: bool
    integers: tuple[int, int]


_STYLES = (_Style(True, (1, 2)), _Style(False, (0, 1)), _Style(False, (1, 1)))


class Case(NamedTuple):
    inputs: Sample
    outputs: dict[str, Array]


def generate_cases(native: Program, count: int, scales: tuple[tuple[int, int], ...] = SMALL) -> list[Case]:
    """Up to `count` seeded sets of inputs on which the program runs, with its outputs."""
    graph = native.graph
    for value in graph.inputs:
        if value.shape is None:
            raise ArgumentError(f"cannot generate the input {value.name!r}, whose rank is unknown; use --shape")
    uses, random = _uses_of_inputs(graph), np.random.default_rng(0)
    cases: list[Case] = []
    failures = []
    for rows, typical in scales:
        try:
            cases.append(_case(native, choose_sizes(graph, rows, typical), uses, random))
        except OpforgeError as error:
            failures.append(error)
        if len(cases) == count:
            break
    if not cases:
        raise ArgumentError(f"cannot generate inputs that the model accepts, so give some with --input: {failures[0]}")
    return cases


def _case(
    native: Program, sizes: Mapping[str, int], uses: Mapping[Value, list[Node]], random: np.random.Generator
) -> Case:
    """The first style that gives finite outputs, as a logarithm needs positive inputs; else the first that runs."""
    cases, failures = [], []
    for style in _STYLES:
        inputs = {value.name: _array(value, sizes, uses[value], style, random) for value in native.graph.inputs}
        try:
            cases.append(Case(inputs, native.run(inputs)))
        except OpforgeError as error:
            failures.append(error)
            continue
        if all(np.isfinite(output).all() for output in cases[-1].outputs.values()):
            return cases[-1]
    if not cases:
        raise failures[0]
    return cases[0]


def _uses_of_inputs(graph: Graph) -> dict[Value, list[Node]]:
    """For each input, the nodes that read its numbers, however they were cast or rearranged on the way."""
    uses: dict[Value, list[Node]] = {value: [] for value in graph.inputs}
    for node in graph.nodes:
        for origin in {_origin(value) for value in node.inputs} & uses.keys():
            uses[origin].append(node)
    return uses


def _origin(value: Value) -> Value:
    while value.producer is not None and value.producer.op in _CARRIERS:
        value = value.producer.inputs[0]
    return value


def _array(
    value: Value, sizes: Mapping[str, int], uses: list[Node], style: _Style, random: np.random.Generator
) -> Array:
    shape = dims.substitute(value.shape, sizes)
    if math.prod(shape) > _MAX_ELEMENTS:
        raise ShapeError(f"the input {value.name!r} would have {math.prod(shape)} elements")
    if dtypes.is_integer(value.dtype):
        return _integers(value, shape, sizes, uses, style, random).astype(value.dtype)
    if value.dtype.kind == "b":
        return np.asarray(random.random(shape) < 0.5)
    parts = random.uniform(-1 if style.signed else 0.1, 1, (2 if value.dtype.kind == "c" else 1, *shape))
    return np.asarray(parts[0] + 1j * parts[1] if value.dtype.kind == "c" else parts[0]).astype(value.dtype)


def _integers(
    value: Value,
    shape: tuple[int, ...],
    sizes: Mapping[str, int],
    uses: list[Node],
    style: _Style,
    random: np.random.Generator,
) -> Array:
    count, largest = math.prod(shape), np.iinfo(value.dtype).max
    steps = min(_known(_length_limits(value, uses), sizes), default=None)
    if steps is not None:
        # Unequal on purpose: a runtime that ignores lengths gets full rows right.
        return np.linspace(min(steps, largest), min(steps, largest) // 4, count).round().reshape(shape)
    entries = min(_known(_index_limits(value, uses), sizes), default=None)
    if entries is not None:
        return np.asarray(random.integers(0, max(min(entries, largest), 1), shape))
    for node in uses:
        first, *others = node.inputs
        if node.op == "reshape_dynamic" and _origin(others[0]) is value and first.shape is not None and count:
            # The tensor's own sizes in another order, merged or padded with ones to the rank that is asked for.
            source = _known(first.shape, sizes)
            kept = [*source, *[1] * count][: count - 1]
            return np.array([math.prod(source[count - 1 :]), *kept]).reshape(shape)
        if node.op == "equal" and count == 1:
            # A switch such as a sample rate: the value that the model tests for is one that it supports.
            for other in (x.constant for x in node.inputs if x.constant is not None and x.constant.size == 1):
                return other.reshape(shape)
    low, high = (0, 255) if value.dtype == np.uint8 and style.signed else style.integers
    return np.asarray(random.integers(low, high + 1, shape))


def _length_limits(value: Value, uses: list[Node]) -> Iterator[dims.Size]:
    for node in uses:
        use = node.operator.lengths(node.inputs, node.attrs) if node.operator.lengths is not None else None
        if use is not None and _origin(use[0]) is value and use[1] is not None:
            yield use[1]


def _index_limits(value: Value, uses: list[Node]) -> Iterator[dims.Size]:
    for node in uses:
        names = node.operator.input_names(node.attrs, len(node.inputs))
        if "indices" in names and _origin(node.inputs[names.index("indices")]) is value:
            shape, indices = node.inputs[0].shape or (), node.inputs[names.index("indices")].shape
            if "axis" in node.attrs:
                yield from shape[node.attrs["axis"] :][:1]
            elif indices and isinstance(indices[-1], int):
                yield from shape[: indices[-1]]


def _known(limits: Iterator[dims.Size] | tuple[dims.Size, ...], sizes: Mapping[str, int]) -> list[int]:
    """Those sizes that do not depend on data, as numbers."""
    return [size for size in dims.substitute(tuple(limits), sizes) if isinstance(size, int)]
