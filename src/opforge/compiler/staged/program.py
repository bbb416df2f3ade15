"""Both passes of a cell as stages, and all that a driver needs to know about their memory."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from opforge.compiler.staged.adjoint import Adjoint, derive
from opforge.compiler.staged.blocks import Block, Buffer, Builder, Item, Matrix, Row, TooLarge, offsets, value_of
from opforge.compiler.staged.lowering import Forward, lower
from opforge.compiler.staged.memory import ALIGNMENT, Place, Slot, Spot, lay_out, round_up
from opforge.compiler.staged.saving import choose_saved, cost_of
from opforge.compiler.staged.stages import Loop, Pass, Product, Stage, loops_of
from opforge.ops.recurrent.cell import Cell
from opforge.ops.recurrent.custom import ROWS

# Saved values start with this many elements, which say how they were written.
SAVED_HEADER = 32
# Every loop costs each row some nanoseconds, however few its units.
_MANY_LOOPS = 60
_CACHE_LINE = 64
# The `index` of a join keeps it apart from other joins of the same blocks. A next state's is its position. These two,
# which no state has, are for `y` and for the copy of a state.
_Y, _COPY = -2, -3


class Span(NamedTuple):
    spot: Spot
    width: int


class OuterSum(NamedTuple):
    """`sums += left.T @ right` over a chunk of steps. Without `left`, the sum of the lines of `right`."""

    left: Span | None
    right: Span
    sums: Spot


class Share(NamedTuple):
    """A rectangle of a weight's gradient, whose rows lie `round_up(columns, ALIGNMENT)` apart in `sums`."""

    matrix: Matrix
    sums: Spot


class Program(NamedTuple):
    # Forward: on a chunk of steps, then on each of its steps.
    before_loop: Sequence[Stage]
    step: Sequence[Stage]
    # Backward: on each step of a chunk, then on the chunk.
    step_back: Sequence[Stage]
    after_loop: Sequence[Stage | OuterSum]
    x: Span
    y: Span
    dx: Span
    dy: Span
    states: Sequence[Span]
    # What fills VECTORS: weights by their position, numbers, and zeros for a product without a bias.
    vectors: dict[int, Span]
    numbers: dict[Block, Spot]
    zeros: Span
    shares: Sequence[Share]
    pitches: dict[Place, int]
    weight_sizes: Sequence[int]

    def loops(self, backward: bool) -> list[Loop]:
        return loops_of(self.step_back, self.after_loop) if backward else loops_of(self.before_loop, self.step)

    @property
    def most_loops(self) -> int:
        """The number of loops in the pass that has more."""
        return max(len(self.loops(backward)) for backward in (False, True))

    @property
    def loop_work(self) -> int:
        """Roughly the multiply-adds that the forward loops are worth, for one step of one row."""
        return sum(loop.width * sum(map(cost_of, loop.blocks)) for loop in self.loops(backward=False))

    @property
    def number_values(self) -> list[float]:
        return [value_of(number) for number in self.numbers]


@functools.lru_cache(maxsize=256)
def program_for(cell: Cell) -> Program | str:
    """The stages of a cell whose widths are known, or why it has none."""
    builder = Builder()
    try:
        forward = lower(cell, builder)
        return _Assembly(cell, builder, forward, derive(forward, builder)).program()
    except TooLarge as reason:
        return str(reason)


def is_unwieldy(cell: Cell) -> bool:
    """Whether slices cut a cell so finely that the resident schedule, if it takes the step, is the better one."""
    if not all(isinstance(size, int) for value in cell.graph.inputs for size in value.shape or () if size != ROWS):
        return False
    program = program_for(cell)
    return isinstance(program, str) or program.most_loops > _MANY_LOOPS


def saved_size(cell: Cell, records: int) -> int:
    """The elements that training keeps for this many steps of rows."""
    program = program_for(cell)
    return 0 if isinstance(program, str) else SAVED_HEADER + records * program.pitches[Place.RECORD]


class _Assembly:
    def __init__(self, cell: Cell, builder: Builder, forward: Forward, adjoint: Adjoint) -> None:
        self.builder, self.forward, self.adjoint = builder, forward, adjoint
        self.dtype = cell.graph.inputs[0].dtype
        self.weight_sizes = [math.prod(map(int, value.shape or ())) for value in cell.graph.inputs[1 + cell.carries :]]
        self.states = [Slot(Place.STATE) for _ in forward.states]
        self.vectors = {b: Slot(Place.VECTORS) for b in builder.order if isinstance(b, Buffer) and b.kind == "vector"}
        self.sums = {block: Slot(Place.SUMS) for _, block in adjoint.sums}

    def program(self) -> Program:
        builder, forward, adjoint = self.builder, self.forward, self.adjoint
        following, preceding = self._targets(forward.following, 0), self._targets(adjoint.preceding, len(self.states))
        # Most cells show a state as `y`, which then needs no place of its own.
        y = next((join for join in following if join.args == forward.y), None) or builder.join(forward.y, _Y)
        dx = (builder.in_memory(adjoint.dx),) if adjoint.dx else ()
        late = [*dx, *[view for outer in adjoint.outers for view in (outer.operand, outer.gradient)]]
        live = set(builder.needed_by([y, *following]))
        saved = choose_saved(builder, live, [*preceding, *late, *self.sums])
        there = self._forward_pass(y, following, saved)
        x = self._span(there, forward.x, 0)
        y_spot = (following[y] if y in following else there.slot(y, 1)).at(0, y.width, is_next=y in following)
        back = self._backward_pass(preceding, late, self._save(there, saved))
        outers, shares = self._outer_sums(back)
        dx_span, dy = self._span(back, dx, 1), self._span(back, adjoint.dy, 0)
        _reuse_dead_products(there)
        return self._laid_out(there, back, outers, shares, (x, Span(y_spot, y.width), dx_span, dy))

    def _targets(self, rows: Sequence[Row], first_index: int) -> dict[Buffer, Slot]:
        return {self.builder.join(row, first_index + k): self.states[k] for k, row in enumerate(rows)}

    def _given(self, states: Sequence[Row]) -> dict[Item, Slot]:
        return {**self.vectors, **{row[0].buffer: slot for row, slot in zip(states, self.states, strict=True) if row}}  # type: ignore[dict-item]

    def _copies(self, views: Sequence[Item], kind: str) -> dict[Buffer, Buffer]:
        states = [
            view.buffer for view in views if isinstance(view, Block) and view.op == "view" and view.buffer.kind == kind
        ]
        return {state: self.builder.join(self.builder.whole(state), _COPY) for state in states}

    def _forward_pass(self, y: Buffer, following: dict[Buffer, Slot], saved: Sequence[Block]) -> Pass:
        given = self._given(self.forward.states)
        there = Pass(self.builder, chunked=0, lasting=Place.RECORD, given=given, saved={})
        there.copies = self._copies(saved, "state")
        floors = {y, *following, *[row[0].buffer for row in self.forward.states if row]}
        there.schedule([y, *following, *there.copies.values()], floors, following, {}, set(there.copies.values()))
        return there

    def _save(self, there: Pass, saved: Sequence[Block]) -> dict[Block, Spot]:
        """Move what the backward pass reads into the record. A part of a product is copied; a whole one stays."""
        views = [block for block in saved if block.op == "view"]
        for buffer in {view.buffer for view in views if view.buffer.kind == "product"}:
            own = [view for view in views if view.buffer is buffer]
            if sum(view.units for view in own) >= buffer.width or not all(view in there.homes for view in own):
                there.slot(buffer, there.chunked)

        def is_copied(block: Block) -> bool:
            return block.op != "view" or (
                block.buffer.kind == "product" and there.slots[block.buffer].place != Place.RECORD
            )

        return {b: there.keep(b, 0, only_training=True) if is_copied(b) else there.read(b, 0) for b in saved}

    def _backward_pass(self, preceding: dict[Buffer, Slot], late: Sequence[Block], saved: dict[Block, Spot]) -> Pass:
        builder = self.builder
        back = Pass(builder, chunked=1, lasting=Place.GRADIENTS, given=self._given(self.adjoint.dstates), saved=saved)
        items = builder.needed_by([*preceding, *late, *self.sums], saved)
        urgent = set(builder.needed_by(preceding, saved))
        floors: set[Item] = {b for b in items if isinstance(b, Buffer) and b.kind == "product" and b not in urgent}
        after_loop = set(floors)
        for item in items:
            if not after_loop.isdisjoint(item.args):
                after_loop.add(item)
        views = {item for item in items if isinstance(item, Block) and item.op == "view"}
        back.copies = self._copies(builder.needed_by([*late, *after_loop], views | set(saved)), "dstate")
        back.schedule([*preceding, *late, *back.copies.values()], floors, preceding, self.sums, set())
        return back

    def _outer_sums(self, back: Pass) -> tuple[list[OuterSum], list[Share]]:
        def of_vector(view: Block, sums: Spot) -> Share:
            vector = view.buffer
            return Share(Matrix(vector.index, self.dtype, vector.width, 0, view.detail, 1, view.units), sums)

        outers: list[OuterSum] = []
        shares = [of_vector(view, self.sums[block].at(0, block.units)) for view, block in self.adjoint.sums]
        biases: dict[Block, Spot] = {}
        for operand, gradient, matrix, bias in self.adjoint.outers:
            spans = [Span(back.read(view, 1), view.units) for view in (operand, gradient)]
            # The sums are laid out as the weight is.
            left, right = spans[::-1] if matrix.transposed else spans
            sums = Slot(Place.SUMS).at(0, matrix.rows * round_up(matrix.columns, ALIGNMENT))
            outers.append(OuterSum(left, right, sums))
            shares.append(Share(matrix, sums))
            if bias is not None:
                if gradient not in biases:
                    biases[gradient] = Slot(Place.SUMS).at(0, gradient.units)
                    outers.append(OuterSum(None, spans[1], biases[gradient]))
                shares.append(of_vector(bias, biases[gradient]))
        return outers, shares

    @staticmethod
    def _span(owner: Pass, row: Row, phase: int) -> Span:
        """For a row that is one view, or empty."""
        return Span(owner.read(row[0], phase) if row else Slot(owner.lasting).at(0, 0), offsets(row)[-1])

    def _laid_out(
        self, there: Pass, back: Pass, outers: list[OuterSum], shares: list[Share], ends: tuple[Span, Span, Span, Span]
    ) -> Program:
        """`ends` are where `x`, `y`, `dx` and `dy` lie."""
        stages = [*itertools.chain(*there.phases, *back.phases)]
        blocks = dict.fromkeys(block for loop in loops_of(stages) for block in loop.blocks)
        given = [block for block in blocks if block.op == "number" and not block.detail[1]]
        number_slot, widest = (
            Slot(Place.VECTORS),
            max([s.matrix.shape[1] for s in stages if isinstance(s, Product)], default=0),
        )
        numbers = {number: number_slot.at(position, 1) for position, number in enumerate(given)}
        zeros = Span(Slot(Place.VECTORS).at(0, widest), round_up(widest, ALIGNMENT))
        vectors = {buffer.index: Span(slot.at(0, buffer.width), buffer.width) for buffer, slot in self.vectors.items()}
        widths = [offsets(row)[-1] for row in self.forward.states]
        states = [Span(slot.at(0, width), width) for slot, width in zip(self.states, widths, strict=True)]
        others = [number_slot, zeros.spot.slot, *self.states, *[share.sums.slot for share in shares]]
        slots = dict.fromkeys([*there.slots.values(), *others, *back.slots.values()])
        line = _CACHE_LINE // self.dtype.itemsize
        # An odd number of cache lines spreads the rows of a matrix over all cache sets.
        pitches = {place: (size // line | 1) * line for place, size in lay_out(slots).items()}
        phases = *there.phases, back.phases[0], [*back.phases[1], *outers]
        return Program(*phases, *ends, states, vectors, numbers, zeros, shares, pitches, self.weight_sizes)


def _reuse_dead_products(there: Pass) -> None:
    """Let a saved value overwrite a part of a product that its loop is the last to read, as a gate its input.

    The record stays small, and its lines are already in the cache.
    """
    for loop in loops_of(*there.phases):
        time, free = there.times[loop], list[Spot]()
        for block in loop.blocks:
            if block in loop.loads and block.op == "view" and block.buffer.kind == "product":
                spot, first, last = loop.loads[block], block.detail, block.detail + block.units
                later = [use for use in spot.slot.uses if use.time >= time and use.first < last and first < use.last]
                if spot.place == Place.RECORD and len(later) == 1:
                    free.append(spot)
            for position, store in enumerate(loop.stores.get(block, ())):
                if (
                    free
                    and block.width
                    and store.spot.slot is there.slots.get(block)
                    and store.spot.place == Place.RECORD
                ):
                    store.spot.slot.host = free.pop()
                    loop.stores[block][position] = store._replace(exact=True)
