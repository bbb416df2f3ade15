"""The caller's arrays in a tile's statements. A CPU copies them into buffers; a GPU reads and writes them in place.

    x1[step*64 + i] = <copied for each chunk>;   for i < 64: t2[i] = x1[step*64 + i] * state[i]
 -> for i < 64: t2[i] = operand1[(first + step)*stride3_0 + i] * state[i]

A copy remains, as a statement, only where an index does not fall apart into one for each dimension of the array.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from opforge.compiler.analysis.axes import quotient, shape_of
from opforge.compiler.analysis.sweeps import Port, Role
from opforge.compiler.ir.nodes import (
    LANE,
    STEP,
    STEPS,
    Buffer,
    Element,
    Index,
    Position,
    Statement,
    TileProgram,
    Transfer,
)
from opforge.compiler.ir.tensors import named_axes
from opforge.compiler.ir.tiles import Tiling
from opforge.core import dims
from opforge.core.dims import Dim, Size

# The first step of the present chunk, and the chunk's number.
FIRST, NUMBER = map(dims.symbol, ("first", "number"))
TIMED = (Role.READ, Role.WRITE, Role.SAVE, Role.RESTORE)

# For each port's array, with time first, the strides in elements that the source may rely on.
Strides: TypeAlias = tuple[tuple[int | None, ...], ...]


@dataclass(eq=False, kw_only=True)
class Array(Buffer):
    """What a tile sees of the array of port `number`. It starts at `origin`, and `lacks` some of the tiled axes."""

    port: Port
    number: int
    origin: Size
    lacks: tuple[int, ...]

    @property
    def has_shares(self) -> bool:
        """Whether several tiles each compute a share of every element."""
        return self.port.group == "gradient" and bool(self.lacks)


class _Piece(NamedTuple):
    """A dimension of the array, or what lies between its tiled axes, with the strides of the buffer and the array."""

    size: Size
    inside: Size
    outside: Size


def tile_symbol(position: int) -> Dim:
    return dims.symbol(f"tile{position}")


def stride_symbol(number: int, dim: int) -> Dim:
    return dims.symbol(f"stride{number}_{dim}")


def in_place(program: TileProgram, ports: Sequence[Port], tiling: Tiling, strides: Strides) -> list[Statement]:
    """The statements, in the order of their phases, with arrays in place of all transfers."""
    writers = Counter(statement.target.buffer for statement in program.statements)
    read = {load.buffer for statement in program.statements for load in statement.loads}
    read |= {statement.target.buffer for statement in program.statements if statement.combine}
    moved = Counter(transfer.buffer for transfer in program.transfers)
    placings = []
    for transfer in [transfer for transfer in program.transfers if transfer.buffer.size != 0]:
        number = next(number for number, port in enumerate(ports) if port is transfer.port)
        placings.append(_Placing(transfer, number, tiling, strides[number]))

    def is_replaceable(transfer: Transfer) -> bool:
        buffer, is_input = transfer.buffer, transfer.port.role.is_input
        return moved[buffer] == 1 and (
            writers[buffer] == 0 if is_input else writers[buffer] == 1 and buffer not in read
        )

    replaceable = {own.transfer.buffer: own for own in placings if is_replaceable(own.transfer)}
    statements = [_redirected(statement, replaceable) for statement in program.statements]
    used = {element.buffer for statement in statements for element in (statement.target, *statement.loads)}
    copies = [own for own in placings if own.transfer.buffer in used or own.transfer.buffer not in replaceable]
    loads, stores = ([own.copy() for own in copies if own.array.port.role.is_input is flag] for flag in (True, False))
    return sorted([*loads, *statements, *stores], key=lambda statement: statement.phase or 0)


def _redirected(statement: Statement, placings: Mapping[Buffer, "_Placing"]) -> Statement:
    def change(x: Element | Position) -> Element | Position:
        placing = placings.get(x.buffer) if isinstance(x, Element) else None
        return x if placing is None else placing.element(x, dict(statement.axes)) or x  # type: ignore[arg-type]

    target, value = statement.reindexed(change)
    return replace(statement, target=target, value=value)


class _Placing:
    def __init__(self, transfer: Transfer, number: int, tiling: Tiling, known: Sequence[int | None]) -> None:
        self.transfer, self.tiling, port = transfer, tiling, transfer.port
        strides = [stride_symbol(number, dim) if stride is None else stride for dim, stride in enumerate(known)]
        self.time_stride: Size = strides.pop(0) if port.role in TIMED else 0
        self.lanes = tiling.width if tiling.has_lanes(port.value) else 1
        self.tile_strides: dict[int, Size] = {}
        self.pieces = list(_merged(self._pieces(strides), self.lanes))[::-1]
        lanes = tiling.axes.index(tiling.lanes) if tiling.lanes else -1
        self.lane_stride = self.tile_strides.get(lanes, 0)
        origin = dims.total(
            tile_symbol(position) * stride * (tiling.width if position == lanes else 1)
            for position, stride in self.tile_strides.items()
        )
        lacks = tuple([position for position in range(len(tiling.axes)) if position not in self.tile_strides])
        name, dtype = f"{port.group}{port.position}_{number}", transfer.buffer.dtype
        self.array = Array(name, dtype, transfer.buffer.size, port=port, number=number, origin=origin, lacks=lacks)

    def _pieces(self, strides: Sequence[Size]) -> Iterator[tuple[Size, Size]]:
        """Sizes and the array's strides, innermost first. It notes the strides of the tiled axes."""
        value, sizes = self.transfer.port.value, self.tiling.sizes
        for dim in reversed(range(len(strides))):
            done: Size = 1
            own = [(k, axis) for k, axis in enumerate(self.tiling.axes) if axis.places.get(value, (-1,))[0] == dim]
            while own:
                inners = [axis.places[value].inner for _, axis in own]
                at = next(at for at, inner in enumerate(inners) if all(quotient(x, inner) for x in inners))
                position, axis = own.pop(at)
                yield dims.substitute((quotient(inners[at], done), strides[dim] * done), sizes)
                self.tile_strides[position] = dims.substitute(strides[dim] * inners[at], sizes)
                done = inners[at] * axis.size
            yield dims.substitute((quotient(shape_of(value)[dim], done), strides[dim] * done), sizes)

    def element(self, old: Element, sizes: Mapping[str, Size]) -> Element | None:
        """The same element in the array, if its index there is affine too."""
        is_flat = self.lanes == 1 and all(piece.inside == piece.outside for piece in self.pieces)
        terms = {axis: stride for axis, stride in old.at.terms if axis not in (LANE, STEP)}
        at = Index(tuple(terms.items()), old.at.constant) if is_flat else self._apart(terms, old.at.constant, sizes)
        if at is None or (old.shift is not None and not is_flat):
            return None
        return Element(self.array, self._with_lanes_and_time(at), old.shift)

    def _apart(self, terms: Mapping[str, Size], constant: Size, sizes: Mapping[str, Size]) -> Index | None:
        at, terms = Index(), dict(terms)
        for size, inside, outside in self.pieces:
            digit = constant // inside
            steps = {axis: step for axis, stride in terms.items() if (step := quotient(stride, inside)) is not None}
            if not all(isinstance(step, int) for step in steps.values()):
                return None
            low = digit + dims.total((sizes[axis] - 1) * step for axis, step in steps.items() if step < 0)
            high = digit + dims.total((sizes[axis] - 1) * step for axis, step in steps.items() if step > 0)
            if dims.bounds(low)[0] < 0 or dims.bounds(size - 1 - high)[0] < 0:
                return None
            at = at.plus(Index(tuple(steps.items()), digit).times(outside))
            terms, constant = {axis: terms[axis] for axis in terms if axis not in steps}, constant - digit * inside
        return None if terms or constant != 0 else at

    def _with_lanes_and_time(self, at: Index) -> Index:
        role = self.transfer.port.role
        terms = [*at.terms, *[(LANE, self.lane_stride)] * (self.lanes > 1)]
        if role in (Role.READ, Role.WRITE):
            return Index((*terms, (STEP, self.time_stride)), at.constant + FIRST * self.time_stride)
        return Index(tuple(terms), at.constant + NUMBER * self.time_stride)

    def copy(self) -> Statement:
        port, buffer, phase, slot = self.transfer
        index, axes = named_axes(tuple([piece.size for piece in self.pieces]), self.lanes)
        inside, outside = Index(((LANE, 1),) * (self.lanes > 1), slot * buffer.pitch), Index()
        for position, piece in zip(index, self.pieces, strict=True):
            inside, outside = inside.plus(position.times(piece.inside)), outside.plus(position.times(piece.outside))
        if port.role in (Role.READ, Role.WRITE):
            inside, axes = inside.plus(Index.along(STEP, buffer.pitch)), ((STEP, STEPS), *axes)
        own, other = Element(buffer, inside), Element(self.array, self._with_lanes_and_time(outside))
        return Statement(*((own, other) if port.role.is_input else (other, own)), axes, phase=phase)


def _merged(found: Iterator[tuple[Size, Size]], lanes: int) -> Iterator[_Piece]:
    """Neighbours that are contiguous in the array too become one piece."""
    last, inside = None, lanes
    for size, outside in itertools.filterfalse(lambda pair: pair[0] == 1, found):
        if last is not None and last.outside * last.size == outside:
            last = last._replace(size=last.size * size)
        else:
            yield from () if last is None else (last,)
            last = _Piece(size, inside, outside)
        inside *= size  # type: ignore[assignment]
    yield from () if last is None else (last,)
