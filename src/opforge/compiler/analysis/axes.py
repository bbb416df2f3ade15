"""Following one axis through a step, to find those along which a loop falls apart into independent loops.

    h: [B, D, N] = exp(dt[B, D, 1] * rate[D, N]) * h + u[B, D, 1] * b[B, 1, N];   y: [B, D] = sum(h * c[B, 1, N], 2)

B and D are independent: nothing sums, slices or indexes along them. N is not. A value need not have such an axis:
`b` has no D, and is the same for all of D. An axis may be one factor of a dimension, as B is in [B * H, K].
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opforge.compiler.analysis.canonical import ALONG_AXIS, FROM_SIZES, POINTWISE, REDUCTIONS
from opforge.core import dims
from opforge.core.dims import Dim, Size
from opforge.core.graph import Node, Value
from opforge.core.types import Shape


class Place(NamedTuple):
    """The axis lies in the dimension `dim`, where one step along it skips `inner` entries."""

    dim: int
    inner: Size = 1


@dataclass(frozen=True, eq=False)
class Axis:
    """`places` has each value that has the axis, and `sums` each node that reduces over it."""

    size: Size
    places: dict[Value, Place]
    sums: frozenset[Node]


class _Link(NamedTuple):
    """Dimensions that one index runs through together. With `summed_by`, the node's result has none of them."""

    members: tuple[tuple[Value, int], ...]
    summed_by: Node | None = None


def shape_of(value: Value) -> Shape:
    assert value.shape is not None
    return value.shape


def quotient(a: Size, b: Size) -> Size | None:
    """`a / b` where that is a whole size for every value of the symbols."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b and a % b == 0 else None
    if b == 0 or (isinstance(b, Dim) and len(b.terms) > 1):
        return None
    ((divisors, number),) = b.terms.items() if isinstance(b, Dim) else [((), b)]
    terms = {}
    for atoms, coefficient in a.terms.items() if isinstance(a, Dim) else [((), a)]:
        rest = list(atoms)
        for atom in divisors:
            if atom not in rest:
                return None
            rest.remove(atom)
        if coefficient % number:
            return None
        terms[tuple(rest)] = coefficient // number
    return terms[()] if terms.keys() == {()} else Dim(terms)


class Links:
    """How the dimensions of a step's values correspond. Each pair in `ties`, such as a state and the next, is alike.

    No constant may be the operand of two nodes, or it would join axes that have nothing in common.
    """

    def __init__(self, nodes: Sequence[Node], ties: Iterable[tuple[Value, Value]]) -> None:
        self._links: dict[tuple[Value, int], list[_Link]] = defaultdict(list)
        self._reshaped: dict[Value, list[Value]] = defaultdict(list)
        self._fixed: set[tuple[Value, int]] = set()
        # Whether two sizes that meet are written differently, so that only their values tell if one is broadcast.
        self.is_ambiguous = False
        links = [link for pair in ties for link in _aligned(*pair)]
        for node in nodes:
            if node.op == "reshape":
                self._reshaped[node.inputs[0]].append(node.outputs[0])
                self._reshaped[node.outputs[0]].append(node.inputs[0])
            elif node.op != "count":
                own = list(_links_of(node))
                linked = {member for link in own for member in link.members}
                values = (*node.inputs, *node.outputs)
                along = {(x, dim) for x in values for dim in range(len(shape_of(x))) if (x, dim) not in linked}
                self._fixed |= set() if node.op in FROM_SIZES else along
                links += own
        for link in links:
            self.is_ambiguous |= len({shape_of(x)[dim] for x, dim in link.members}) > 1
            for member in link.members:
                self._links[member].append(link)

    def follow(self, start: Value, place: Place, size: Size) -> Axis | None:
        """Follow an axis through the step. None if data moves along it, or if one value would have it twice."""
        places, sums, pending = {start: place}, set(), [start]
        while pending:
            value = pending.pop()
            dim, inner = places[value]
            if (value, dim) in self._fixed:
                return None
            found: list[tuple[Value, Place | None]] = []
            for link in self._links.get((value, dim), ()):
                found += [(other, Place(own, inner)) for other, own in link.members]
                sums |= {link.summed_by} if link.summed_by else set()
            for other in self._reshaped.get(value, ()):
                found.append((other, _after_reshape(places[value], size, shape_of(value), shape_of(other))))
            for other, own in found:
                if own is None or places.get(other, own) != own:
                    return None
                if other not in places:
                    places[other] = own
                    pending.append(other)
        # A product of two values that both have the axis must pair its entries.
        if any(node.outputs[0] in places for node in sums):
            return None
        return Axis(size, places, frozenset(sums))


def _after_reshape(place: Place, size: Size, old: Shape, shape: Shape) -> Place | None:
    # The later sizes may be equal and yet be written differently, as those of a slice are.
    if old[: place.dim + 1] == shape[: place.dim + 1]:
        return place
    stride = place.inner * dims.product(old[place.dim + 1 :])
    own: Size = 1
    for dim in reversed(range(len(shape))):
        inner = quotient(stride, own)
        if inner is not None and quotient(shape[dim], inner * size) is not None:
            return Place(dim, inner)
        own *= shape[dim]
    return None


def _aligned(result: Value, *operands: Value, skip: int = 0) -> Iterator[_Link]:
    """Broadcasting, over all but the last `skip` dimensions."""
    rank = len(shape_of(result))
    for dim in range(rank - skip):
        own = [(x, dim - rank + len(shape_of(x))) for x in operands]
        yield _Link(((result, dim), *[(x, at) for x, at in own if at >= 0 and shape_of(x)[at] != 1]))


def _links_of(node: Node) -> Iterator[_Link]:
    name, inputs, y, attrs = node.op, node.inputs, node.outputs[0], node.attrs
    rank = len(shape_of(y))
    if name in POINTWISE or name == "broadcast_to":
        yield from _aligned(y, *inputs)
    elif name == "transpose":
        yield from (_Link(((y, dim), (inputs[0], source))) for dim, source in enumerate(attrs["axes"]))
    elif name in REDUCTIONS:
        kept = [dim for dim in range(len(shape_of(inputs[0]))) if dim not in attrs["axes"]]
        yield from (_Link(((y, dim if attrs["keepdims"] else at), (inputs[0], dim))) for at, dim in enumerate(kept))
        yield from (_Link(((inputs[0], dim),), node) for dim in attrs["axes"])
    elif name == "matmul":
        (a, last_a), (b, last_b) = [(x, len(shape_of(x)) - 1) for x in inputs]
        yield from _aligned(y, a, b, skip=2)
        yield _Link(((y, rank - 2), (a, last_a - 1)))
        yield _Link(((y, rank - 1), (b, last_b)))
        yield _Link(((a, last_a), (b, last_b - 1)), node)
    elif name in ("take", "scatter_add"):
        yield from _indexed(node)
    elif name in (*ALONG_AXIS, "reverse", "pad"):
        if name == "pad":
            along, inputs = [dim for dim, pair in enumerate(attrs["widths"]) if pair != (0, 0)], inputs[:1]
        else:
            along = attrs["axes"] if name == "reverse" else [attrs["axis"]]
        yield from (_Link(tuple([(x, dim) for x in (y, *inputs)])) for dim in range(rank) if dim not in along)


def _indexed(node: Node) -> Iterator[_Link]:
    table, indices, axis = node.inputs[0], node.inputs[1], node.attrs["axis"]
    is_take, count = node.op == "take", len(shape_of(indices))
    entries, tables = (node.outputs[0], [table]) if is_take else (node.inputs[2], [table, node.outputs[0]])
    for dim in range(len(shape_of(table))):
        if dim != axis:
            yield _Link(((entries, dim if dim < axis else dim + count - 1), *[(x, dim) for x in tables]))
    for dim in range(count):
        yield _Link(((entries, axis + dim), (indices, dim)), None if is_take else node)


def overlap(a: Axis, b: Axis) -> bool:
    """Whether two axes share entries of a dimension somewhere."""
    for value in a.places.keys() & b.places.keys():
        first, second = a.places[value], b.places[value]
        if first.dim == second.dim and (
            quotient(first.inner, second.inner * b.size) is None
            and quotient(second.inner, first.inner * a.size) is None
        ):
            return True
    return False
