"""Branches: PIR's `if`, and the legacy `conditional_block` and `select_input` that together make one."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from opforge import ops
from opforge.core.bodies import Body
from opforge.core.errors import ModelError
from opforge.core.graph import Graph
from opforge.core.replay import replay
from opforge.core.types import Tensor, TensorType
from opforge.ops.control import known_predicate
from opforge.readers.paddle.arrays import Part, TensorArray
from opforge.readers.paddle.variables import Item, Missing, handed_on, is_array, stand_in

Arm = Callable[[], Sequence[Item]]


class _Traced(NamedTuple):
    """`types` has an entry for each variable, and `graph` an output for each entry that is not None."""

    graph: Graph
    operands: Sequence[Tensor]
    types: list[TensorType | None]
    are_arrays: list[bool]


def choose(predicate: Tensor, names: Sequence[str], if_true: Arm, if_false: Arm) -> Sequence[Item]:
    """What the variables hold after one of two arms. One that only the other arm sets holds zeros."""
    predicate = ops.reshape(ops.astype(predicate, "bool"), ())
    known = known_predicate(predicate)
    if known is not None:
        return if_true() if known.item() else if_false()
    a, b = _traced(names, if_true), _traced(names, if_false)
    are_arrays = [x or y for x, y in zip(a.are_arrays, b.are_arrays, strict=True)]

    def results(own: _Traced, other: _Traced) -> list[Tensor]:
        outputs, found = iter(replay(own.graph, own.operands)), []
        for name, mine, theirs, array, is_stack in zip(
            names, own.types, other.types, own.are_arrays, are_arrays, strict=True
        ):
            if mine is not None:
                if array != is_stack:
                    raise ModelError(f"the variable {name!r} is a tensor array in only one branch")
                # Paddle writes a scalar with either shape.
                is_narrow = mine.shape == () and theirs is not None and theirs.shape == (1,)
                found.append(ops.reshape(next(outputs), (1,)) if is_narrow else next(outputs))
            elif theirs is not None:
                found.append(stand_in(theirs, is_stack=is_stack))
        return found

    are_set = [x is not None or y is not None for x, y in zip(a.types, b.types, strict=True)]
    chosen = iter(ops.cond(predicate, lambda: results(a, b), lambda: results(b, a)) if any(are_set) else ())
    items: list[Item] = []
    for is_set, array in zip(are_set, are_arrays, strict=True):
        if array:
            items.append(TensorArray((Part(next(chosen), True),) if is_set else ()))
        else:
            items.append(next(chosen) if is_set else Missing())
    return items


def select(mask: Tensor, name: str, options: Sequence[Item]) -> Item:
    """The option that `mask` numbers. Paddle writes these in pairs, and nests them for more."""
    if len(options) != 2:
        raise ModelError(f"a choice among {len(options)} variables is not supported, only between 2")
    return choose(mask, [name], lambda: options[1:], lambda: options[:1])[0]


def _traced(names: Sequence[str], arm: Arm) -> _Traced:
    """Each arm needs the other's types, and tracing it twice would take exponential time in a chain of `elif`."""
    with Body() as body:
        items = arm()
        tensors = [handed_on(name, item) for name, item in zip(names, items, strict=True)]
        graph = body.finish([x for x in tensors if x is not None])
    return _Traced(graph, body.operands, [None if x is None else x.type for x in tensors], list(map(is_array, items)))
