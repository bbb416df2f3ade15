"""Choosing values for a graph's symbolic input dims that satisfy its conditions."""

import bisect
import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence

from opforge.core import dims
from opforge.core.conditions import Condition
from opforge.core.errors import ShapeError
from opforge.core.graph import Graph, nested_graphs

_MAX_SIZE = 1 << 20
_MAX_TRIES = 20_000
_NEARBY = 256
_MAX_ORDERS = 4


def choose_sizes(graph: Graph, rows: int, typical: int, wishes: Mapping[str, int]) -> dict[str, int]:
    """Sizes near `wishes`, or else `rows` for leading axes and `typical` for others, different if they may be."""
    symbols = {name: axis for name, (value, axis) in graph.sources.items() if value.producer is None}
    preferred = {name: typical + axis - 1 if axis else rows for name, axis in symbols.items()}
    for node in graph.nodes:
        use = node.operator.lengths(node.inputs, node.attrs) if node.operator.lengths is not None else None
        if use is not None:
            # A time-major sequence has its rows second.
            preferred |= dict.fromkeys(dims.symbols_of(use[1]), typical)
            preferred |= dict.fromkeys(dims.symbols_of(use[0].shape), rows)
    preferred = {name: wishes.get(name, size) for name, size in preferred.items() if name in symbols}
    branches = nested_graphs(graph)
    if branches:
        # Only data shows which branches run, so sizes that suit them all are best.
        with contextlib.suppress(ShapeError):
            return _solve([graph, *branches], preferred)
    return _solve([graph], preferred)


def _solve(graphs: Sequence[Graph], preferred: dict[str, int]) -> dict[str, int]:
    conditions = [each for graph in graphs for each in graph.conditions if each.size.symbols <= preferred.keys()]
    sizes: dict[str, int] = {}
    for group in _linked_groups(list(preferred), conditions):
        sizes |= _best(group, conditions, preferred)
    return sizes


def _best(names: Sequence[str], conditions: Sequence[Condition], preferred: dict[str, int]) -> dict[str, int]:
    """The last symbol gives way to the others. If one shrinks to 1, as T does under N = B*T, try others last."""

    def ones(sizes: dict[str, int]) -> int:
        return sum(size == 1 < preferred[name] for name, size in sizes.items())

    best = _search(names, conditions, preferred)
    for start in range(1, min(len(names), _MAX_ORDERS)):
        if ones(best):
            with contextlib.suppress(ShapeError):
                best = min(best, _search([*names[start:], *names[:start]], conditions, preferred), key=ones)
    return best


def _linked_groups(names: Sequence[str], conditions: Sequence[Condition]) -> list[list[str]]:
    """Symbols that share no condition are searched apart, so that one group's dead end does not retry the others."""
    group_of = {name: frozenset({name}) for name in names}
    for condition in conditions:
        merged = frozenset().union(*[group_of[name] for name in condition.size.symbols])
        group_of |= dict.fromkeys(merged, merged)
    return [[name for name in names if name in group] for group in dict.fromkeys(group_of.values())]


def _search(names: Sequence[str], conditions: Sequence[Condition], preferred: dict[str, int]) -> dict[str, int]:
    """Backtracking, in which each condition is tested as soon as its last symbol has a value."""
    due: dict[str, list[Condition]] = {name: [] for name in names}
    for condition in conditions:
        if condition.size.symbols <= due.keys():
            due[max(condition.size.symbols, key=names.index)].append(condition)
    sizes: dict[str, int] = {}
    choices = [_candidates(names[0], preferred[names[0]], due[names[0]], {})]
    broken = None
    for _ in range(_MAX_TRIES):
        name = names[len(choices) - 1]
        sizes[name] = next(choices[-1], 0)
        if sizes[name] == 0:
            del sizes[name], choices[-1]
            if not choices:
                break
        elif (failed := next((condition for condition in due[name] if not condition.holds(sizes)), None)) is not None:
            broken = failed
        elif len(choices) == len(names):
            return sizes
        else:
            name = names[len(choices)]
            choices.append(_candidates(name, preferred[name], due[name], dict(sizes)))
    raise ShapeError("found no input sizes that the model accepts" + (f" ({broken.message})" if broken else ""))


def _candidates(name: str, preferred: int, due: Sequence[Condition], known: dict[str, int]) -> Iterator[int]:
    roots = [_sign_change(condition, name, preferred, known) for condition in due]
    # 1 comes last: it satisfies any broadcast, and so would hide mistakes.
    nearby = itertools.chain(range(preferred, preferred + _NEARBY), range(preferred - 1, 1, -1))
    ordered = dict.fromkeys([preferred, *known.values(), *roots, *nearby, 1])
    return (size for size in ordered if 0 < size <= _MAX_SIZE)


def _sign_change(condition: Condition, name: str, start: int, known: dict[str, int]) -> int:
    """A size from `start` up at which the condition's expression reaches or crosses zero, however far away it lies."""

    def value(size: int) -> int:
        return int(dims.substitute(condition.size, {**known, name: size}))

    first = value(start)
    return start + bisect.bisect_left(range(start, _MAX_SIZE + 1), True, key=lambda size: value(size) * first <= 0)
