"""Giving a rank to every value, where the branches of a `cond` return different ones. The runtimes' nodes need that.

    y = cond(p, a, b);  z = f(y)
 -> data, layout = cond(p, flat(a), flat(b));  z = cond(layout[0] == a.ndim, f(shaped as a), f(shaped as b))

Such a value travels flat, with its rank and sizes beside it. A node that reads it is written once for each rank.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opforge import ops
from opforge.core.dispatch import apply
from opforge.core.errors import OpforgeError, ShapeError
from opforge.core.graph import Graph, Value
from opforge.core.operator import Attrs, Operator
from opforge.core.replay import replay, with_nested
from opforge.core.tracing import Trace
from opforge.core.types import Array, Tensor, known_shape
from opforge.ops.control import COND, branch_operands
from opforge.transforms.simplify import simplify

_MOST_COPIES = 32

# The sizes that are fixed, and None for the others.
Pattern: TypeAlias = tuple[int | None, ...]
_Results: TypeAlias = Callable[[], Sequence[Any]]


@dataclass(frozen=True, eq=False)
class _Flat:
    """`layout` holds the rank and then the sizes, so that it is never empty. `patterns` has one entry for each rank."""

    data: Tensor
    layout: Tensor
    patterns: Sequence[Pattern]
    shape = None

    def shaped(self, pattern: Pattern, ones: int = 0) -> Tensor:
        """The value, if it has the rank of `pattern`, or would have with up to this many axes of size 1 in front."""
        layout = ops.concat([np.ones(ones, np.int64), self.layout[1:]]) if ones else self.layout
        sizes = [layout[axis] if size is None else size for axis, size in enumerate(pattern, -len(pattern))]
        return ops.reshape(self.data, sizes, allowzero=True)

    def padded(self) -> Tensor:
        lowest, highest = len(self.patterns[0]), len(self.patterns[-1])
        (pattern,) = _merged([(1,) * (highest - len(pattern)) + pattern for pattern in self.patterns])
        return self.shaped(pattern, highest - lowest)


class Ranked(NamedTuple):
    """A graph in which each output at a position in `patterns` has axes of size 1 in front, up to its highest rank.

    The true rank of each follows the graph's own outputs.
    """

    graph: Graph
    patterns: Mapping[int, Sequence[Pattern]]

    def restored(self, results: Sequence[Array]) -> tuple[Array, ...]:
        count = len(results) - len(self.patterns)
        added = {i: results[i].ndim - int(rank) for i, rank in zip(self.patterns, results[count:], strict=True)}
        return tuple([y.reshape(y.shape[added[i] :]) if i in added else y for i, y in enumerate(results[:count])])


def ranked(graph: Graph, *, tells_ranks: bool = True) -> Ranked:
    """A graph whose ranks are unknown for another reason is left as it is, for the backend to refuse."""
    patterns: dict[int, Sequence[Pattern]] = {}

    def expose(results: Sequence[Any]) -> list[Tensor]:
        patterns.update({i: y.patterns for i, y in enumerate(results) if isinstance(y, _Flat) and tells_ranks})
        return [y.padded() if isinstance(y, _Flat) else y for y in results] + [results[i].layout[0] for i in patterns]

    rewritten = _with_known_ranks(graph, expose)
    return Ranked(rewritten, {} if rewritten is graph else patterns)


def _with_known_ranks(graph: Graph, expose: Callable[[Sequence[Any]], Sequence[Tensor]]) -> Graph:
    if all(y.shape is not None for node in graph.walk() if node.operator is COND for y in node.outputs):
        return graph
    try:
        with Trace() as trace:
            inputs = [trace.input(x.name, x.type) for x in graph.inputs]
            outputs = expose(replay(graph, inputs, _rewrite, traced=True))
            names = [y.name for y in graph.outputs]
            spare = (name for number in itertools.count() if (name := f"rank_{number}") not in names)
            rebuilt = trace.finish(outputs, [*names, *itertools.islice(spare, len(outputs) - len(names))])
    except OpforgeError:
        return graph
    return simplify(rebuilt.with_metadata(graph.metadata))


def _rewrite(op: Operator, inputs: Sequence[Any], attrs: Attrs) -> Any:
    if op is COND:
        predicate = ops.reshape(inputs[0].data, ()) if isinstance(inputs[0], _Flat) else inputs[0]
        graphs = attrs["if_true"], attrs["if_false"]
        if_true, if_false = (
            functools.partial(replay, graph, operands, _rewrite, traced=True)
            for graph, operands in zip(graphs, branch_operands(inputs[1:], graphs[0]), strict=True)
        )
        pairs = zip(graphs[0].outputs, graphs[1].outputs, strict=True)
        return _chosen(predicate, if_true, if_false, [a.ndim is None or a.ndim != b.ndim for a, b in pairs])
    attrs = with_nested(attrs, _loop_body)
    if any(isinstance(x, _Flat) for x in inputs):
        return op.pack(_for_each_rank(op, inputs, attrs))
    return apply(op, inputs, attrs)


def _loop_body(body: Graph) -> Graph:
    found = ranked(body)
    return body if found.patterns else found.graph


def _for_each_rank(op: Operator, inputs: Sequence[Any], attrs: Attrs) -> Sequence[Any]:
    flats = list(dict.fromkeys(x for x in inputs if isinstance(x, _Flat)))
    if math.prod(len(x.patterns) for x in flats) > _MOST_COPIES:
        raise ShapeError("too many ranks are unknown")

    def results(case: Sequence[Pattern]) -> Sequence[Value]:
        shaped = {x: x.shaped(pattern) for x, pattern in zip(flats, case, strict=True)}
        return op.unpack(apply(op, [shaped[x] if isinstance(x, _Flat) else x for x in inputs], attrs))

    cases, ranks = list(itertools.product(*[x.patterns for x in flats])), {}
    for case in cases:
        try:
            with Trace(parent=Trace.active()):
                ranks[case] = [y.ndim for y in results(case)]
        except OpforgeError:
            if not ranks and case is cases[-1]:
                raise
    valid, varies = list(ranks), [len(set(column)) > 1 for column in zip(*ranks.values(), strict=True)]
    position: Tensor = np.int64(len(valid))
    for index, case in enumerate(valid):
        matches = [x.layout[0] == len(pattern) for x, pattern in zip(flats, case, strict=True)]
        position = ops.where(functools.reduce(ops.logical_and, matches), np.int64(index), position)
    if len(valid) < len(cases):
        # A call fails here with ranks that the operator refuses.
        position = ops.gather(np.arange(len(valid)), position)

    def starting_at(index: int) -> Sequence[Any]:
        # A single case is still in a branch, so that nothing drops the check.
        rest = functools.partial(starting_at, index + 1) if index + 2 < len(valid) else lambda: results(valid[-1])
        return _chosen(position == index, lambda: results(valid[index]), rest, varies)

    return starting_at(0)


def _chosen(predicate: Tensor, if_true: _Results, if_false: _Results, varies: Sequence[bool]) -> tuple[Any, ...]:
    """A `cond`, whose results are flat where their rank `varies`."""
    patterns: list[list[Pattern]] = [[] for _ in varies]

    def branch(function: _Results) -> list[Tensor]:
        parts = []
        for position, y in enumerate(function()):
            if varies[position]:
                y = y if isinstance(y, _Flat) else _flat(y)
                patterns[position] += y.patterns
                parts += [y.data, y.layout]
            else:
                parts.append(y)
        return parts

    parts = iter(ops.cond(predicate, lambda: branch(if_true), lambda: branch(if_false)))
    results = [_Flat(next(parts), next(parts), _merged(found)) if found else next(parts) for found in patterns]
    return tuple([y.shaped(y.patterns[0]) if isinstance(y, _Flat) and len(y.patterns) == 1 else y for y in results])


def _flat(y: Tensor) -> _Flat:
    shape = known_shape("a branch's result", y)
    pattern = tuple([size if isinstance(size, int) else None for size in shape])
    return _Flat(ops.reshape(y, (math.prod(shape),), allowzero=True), ops.from_dims((len(shape), *shape)), [pattern])


def _merged(patterns: Sequence[Pattern]) -> list[Pattern]:
    """One for each rank, from the lowest up."""
    groups = [list(group) for _, group in itertools.groupby(sorted(patterns, key=len), len)]
    return [tuple([sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*g, strict=True)]) for g in groups]
