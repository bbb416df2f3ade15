"""Triton source for the end of a pass: the sums over all steps, and the results gathered from the tables.

Each is one launch, however many weights and states a cell has, because a launch costs the host more than most of them
cost the card.
"""

from collections.abc import Iterator
from typing import NamedTuple

from opforge.compiler.staged.memory import Slot, round_up
from opforge.compiler.staged.program import OuterSum, Program, Span
from opforge.compiler.triton.staged.source import Tables
from opforge.compiler.triton.staged.tiles import side
from opforge.compiler.triton.text import function, indented

# The steps that a program of the sums takes in one turn, and the elements that one of the results does.
SUMMED_STEPS, RESULT_BLOCK = 256, 1024
SUMMED_TABLES = ("x", "record", "gradients", "sums", "dy")
_SIDE = 128
_SIZES = ("B", "T", "batch_major")


class Sum(NamedTuple):
    """It lies at `offset` in a line of partial sums, and its tiles are the programs from `first_tile` on."""

    left: Span | None
    right: Span
    offset: int
    first_tile: int

    @property
    def shape(self) -> tuple[int, int]:
        return 1 if self.left is None else self.left.width, self.right.width

    @property
    def end(self) -> int:
        return self.offset + self.shape[0] * self.shape[1]

    @property
    def last_tile(self) -> int:
        return self.first_tile + -(-self.shape[0] // _SIDE) * -(-self.shape[1] // _SIDE)


class Sums:
    """All that the weights' gradients are made of. Programs split the steps, and each split has a line of its own."""

    def __init__(self, program: Program) -> None:
        terms = {
            stage.sums.slot: (stage.left, stage.right) for stage in program.after_loop if isinstance(stage, OuterSum)
        }
        for matrix, spot in program.shares:
            terms.setdefault(spot.slot, (None, Span(spot, matrix.columns)))
        self.by_slot: dict[Slot, Sum] = {}
        self.pitch = self.tiles = 0
        for slot, (left, right) in terms.items():
            found = self.by_slot[slot] = Sum(left, right, self.pitch, self.tiles)
            self.pitch, self.tiles = round_up(found.end, 16), found.last_tile


def sums_source(program: Program, dot: str) -> str:
    """`run_sums` has a program for each tile of each sum, each split of the steps, and each direction."""
    tables, sums = Tables(program), Sums(program)

    def columns(span: Span) -> str:
        table, offset = tables.find(span.spot)
        pitch = tables.pitches[table]
        line = f"X + {offset}, {pitch}" if table == "x" else f"{table.upper()} + d * {pitch} + {offset}, D * {pitch}"
        return f"{line}, {span.width}, {side(span.width, _SIDE)}"

    body = [
        "tile, d, D = tl.program_id(0), tl.program_id(2), tl.num_programs(2)",
        f"line = PARTIALS + (tl.program_id(1) * D + d).to(tl.int64) * {sums.pitch}",
    ]
    for one in sums.by_slot.values():
        common = f"line + {one.offset}, tile - {one.first_tile}, LENGTHS, {', '.join(_SIZES)}, {SUMMED_STEPS}"
        if one.left is None:
            call = f"sum_of_steps({common}, {columns(one.right)})"
        else:
            call = f"sum_of_outer_products({common}, {columns(one.left)}, {columns(one.right)}, {dot!r})"
        body += [f"if ({one.first_tile} <= tile) & (tile < {one.last_tile}):", f"    {call}"]
    return function("run_sums", [*map(str.upper, SUMMED_TABLES), "PARTIALS", "LENGTHS"], _SIZES, body)


def results_source(program: Program, *, backward: bool) -> str:
    """`run_results` has a row of programs for each result. If the first of the flags is set, a wait gave up.

    Forward, they are `y`, which the steps have filled, and the states. Backward, they are the gradients of `x`, the
    states and the weights. All are NaN after such a wait, which also fails an assertion unless the pass `is_trial`.
    """
    tables = Tables(program)
    states = [_state(tables, span, backward) for span in program.states]
    if backward:
        sums = Sums(program)
        results = [_dx(tables), *states, *[_gradient(program, sums, k) for k in range(len(program.weight_sizes))]]
    else:
        results = [_y(program), *states]
    body = ["failed, count, lanes = tl.load(FLAGS) != 0, B.to(tl.int64) * T, B.to(tl.int64) * D"]
    for k, (size, *lines) in enumerate(map(list, results)):
        turn = [
            f"at = start + tl.arange(0, {RESULT_BLOCK})",
            "inside = at < size",
            f"value = tl.full(({RESULT_BLOCK},), 0.0, tl.float32)",
            *lines,
            f'tl.store(RESULT{k} + at, tl.where(failed, float("nan"), value), inside)',
            f"start += tl.num_programs(0) * {RESULT_BLOCK}",
        ]
        loop = [f"start, size = tl.program_id(0).to(tl.int64) * {RESULT_BLOCK}, {size}", "while start < size:"]
        body += [f"if tl.program_id(1) == {k}:", *indented([*loop, *indented(turn)])]
    body.append("require_meetings(failed, is_trial)")
    pointers = [*map(str.upper, SUMMED_TABLES), "PARTIALS", "LENGTHS", "STATES", "FLAGS"]
    outputs = [f"RESULT{k}" for k in range(len(results))]
    return function("run_results", [*pointers, *outputs], (*_SIZES, "D", "splits", "is_trial"), body)


# Each of these yields a result's size, then the lines that add to `value`.
def _y(program: Program) -> Iterator[str]:
    yield f"tl.where(failed, count * D * {program.y.width}, 0)"


def _state(tables: Tables, span: Span, backward: bool) -> Iterator[str]:
    yield f"lanes * {span.width}"
    yield f"lane = at // {span.width}"
    # A step writes the table of the other parity.
    if not backward:
        yield "lane += tl.load(LENGTHS + lane % B, inside, 0) % 2 * lanes"
    pitch = tables.pitches["state"]
    yield f"value += tl.load(STATES + lane * {pitch} + {span.spot.offset} + at % {span.width}, inside, 0.0)"


def _dx(tables: Tables) -> Iterator[str]:
    spot, width = tables.program.dx
    table, offset = tables.find(spot)
    pitch = tables.pitches[table]
    yield f"count * {width}"
    yield f"offset = (at // {width} - start // {width}).to(tl.int32)"
    yield f"real = inside & is_real(start // {width}, offset, LENGTHS, {', '.join(_SIZES)})"
    yield f"first = {table.upper()} + at // {width} * D * {pitch} + {offset} + at % {width}"
    yield f"value += tl.load(first, real, 0.0) + tl.load(first + {pitch}, tl.where(real, D, 0) > 1, 0.0)"


def _gradient(program: Program, sums: Sums, weight: int) -> Iterator[str]:
    size = program.weight_sizes[weight]
    yield f"D.to(tl.int64) * {size}"
    for matrix, spot in program.shares:
        if matrix.weight == weight:
            row, column = (
                f"at % {size} // {matrix.pitch} - {matrix.row}",
                f"at % {size} % {matrix.pitch} - {matrix.column}",
            )
            yield f"row, column = {row}, {column}"
            yield f"covered = inside & (row >= 0) & (row < {matrix.rows}) & (column >= 0) & (column < {matrix.columns})"
            first = f"PARTIALS + at // {size} * {sums.pitch} + {sums.by_slot[spot.slot].offset}"
            yield f"first = {first} + row * {matrix.columns} + column"
            yield f"value += sum_of_splits(first, covered, splits, D.to(tl.int64) * {sums.pitch})"
