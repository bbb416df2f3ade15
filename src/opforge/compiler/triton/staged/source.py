"""A cell's stages as Triton source. It holds only names and numbers of our own making, widths among them.

A program works on a tile of rows in one direction. Values that `registers` cannot keep pass between stages through
tables in global memory, which have a line for each step of each row and direction, or one for each row and direction.
All of them are float32.
"""

import math
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from opforge.compiler.staged.blocks import REDUCING, Block, Matrix, value_of
from opforge.compiler.staged.memory import ALIGNMENT, Slot, Spot, round_up
from opforge.compiler.staged.program import Program
from opforge.compiler.staged.stages import Loop, Product, Stage
from opforge.compiler.triton.spellings import OF_CELLS
from opforge.compiler.triton.staged import registers
from opforge.compiler.triton.staged.registers import PER_STEP, Code, Event, Load, Range, Store
from opforge.compiler.triton.staged.tiles import MAX_PARTS, Tile, chunk_tile, depth_blocks, side, step_segments
from opforge.compiler.triton.text import BARRIER, function, indented

TABLES = (*PER_STEP, "temporary", "states")
_REDUCTIONS = {"sum": ("0.0", "{0} + {1}"), "max": ('float("-inf")', "maximum({0}, {1})")}
_LEAST_DEPTH_AHEAD = 256
# A pass is one kernel, in which Triton compiles every loop apart.
_MOST_LOOPS = 60


def too_large(program: Program) -> str | None:
    """Why no Triton source is written for a program, if none is."""
    if (count := program.most_loops) > _MOST_LOOPS:
        return f"its slices and reductions cut it into {count} loops, and the limit on a GPU is {_MOST_LOOPS}"
    return None


class Tables:
    """Which table of a kernel holds each spot. The sequences and the weights are read where they lie."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.vectors = {span.spot.slot: (weight, span.width) for weight, span in program.vectors.items()}
        self.sums: dict[Slot, int] = {}
        width = 0
        for loop in program.loops(backward=True):
            for store in (store for stores in loop.stores.values() for store in stores if store.adds):
                self.sums[store.spot.slot], width = width, width + round_up(loop.width, ALIGNMENT)
        pitches = {place.name.lower(): pitch for place, pitch in program.pitches.items()}
        self.pitches = pitches | {"sums": width, "x": program.x.width, "y": program.y.width, "dy": program.y.width}

    def find(self, spot: Spot) -> tuple[str, int]:
        if spot.slot is self.program.x.spot.slot:
            return "x", spot.within
        if spot.slot is self.program.dy.spot.slot:
            return "dy", spot.within
        if spot.slot in self.sums:
            return "sums", self.sums[spot.slot]
        return spot.place.name.lower(), spot.offset


def steps_source(program: Program, tile: Tile, *, backward: bool, saving: bool, dot: str) -> str:
    """`run_steps` runs the segments from `first` to `last`, counted over all steps.

    `dot` is the dtype of a product's operands, or Triton's `input_precision` for float32.
    """
    writer = _Writer(program, tile, backward=backward, saving=saving, dot=dot)
    runs, ends_in_barrier = step_segments(program, tile, backward)
    writer.note_results(stage for run in runs for stage in run)
    events = [[event for stage in run for event in writer.stage(stage)] for run in runs]
    held = registers.in_registers(events, lasting=not tile.stepwise, backward=backward, room=tile.room_ahead)
    body: list[str] = []
    for position, lines in enumerate(held.segments):
        lines.append(BARRIER)
        if tile.is_cooperative and (position + 1 < len(runs) or ends_in_barrier):
            lines += [f"arrivals += {tile.parts}", "meet(team, FLAGS, arrivals)"]
        guard = f"if (first <= turn * {len(runs)} + {position}) & (turn * {len(runs)} + {position} < last):"
        body += [guard, *indented(lines)] if tile.stepwise else lines

    def locate(when: str, turn: str, tables: Collection[str]) -> Iterator[str]:
        yield f"step{when} = steps - 1 - {turn}" if backward else f"step{when} = {turn}"
        yield f"live{when} = step{when} < tl.where(step{when} < 0, step{when}, length)"
        yield f"time{when} = tl.where(backwards != 0, length - 1 - step{when}, step{when})"
        yield f"position{when} = row * row_stride + time{when} * step_stride"
        yield from writer.lines_per_step(when, tables)

    def marks(when: str) -> str:
        marked = f"live{when} & (time{when} + backwards < length * has_resets)"
        return f"tl.load(RESETS + position{when} + backwards * step_stride, {marked}, 0)"

    now, then = ("(step + 1)", "step") if backward else ("step", "(step + 1)")
    state_pitch = writer.tables.pitches["state"]
    step = [
        *locate("", "turn", held.now),
        *locate("_ahead", "(turn + 1)", held.ahead),
        f"state = STATES + ({now} % 2 * D * B + lane) * {state_pitch}",
        f"next = STATES + ({then} % 2 * D * B + lane) * {state_pitch}",
        f"kept, mark = mark == 0, {marks('_ahead')}",
        "wanted = live" if backward else "wanted = live & kept",
        *body,
        *held.after,
        "turn += 1",
    ]
    start = [
        "part, group, d = tl.program_id(0), tl.program_id(1) + first_group, tl.program_id(2)",
        "D = tl.num_programs(2)",
        f"row = (group.to(tl.int64) * {tile.rows} + tl.arange(0, {tile.rows}))[:, None]",
        "length = tl.load(LENGTHS + row, row < B, 0)",
        "steps, backwards, lane = tl.max(length), d | reverse, d * B.to(tl.int64) + row",
        f"temporary = TEMPORARY + lane * {writer.tables.pitches['temporary']}",
        f"team, arrivals = FLAGS + (1 + group * D + d) * {ALIGNMENT}, 0",
        f"turn, end = first // {len(runs)}, tl.minimum((last + {len(runs) - 1}) // {len(runs)}, steps)",
        *writer.preloads,
        *locate("_first", "turn", held.ahead),
        f"state_first, wanted_first = STATES + lane * {state_pitch}, row < B",
        *held.before,
        "# Going backwards, a mark is met just after its own step.",
        f"mark = {marks('_first')}",
        "while turn < end:",
    ]
    numbers = ("B", "row_stride", "step_stride", "reverse", "has_resets", "first_group", "first", "last")
    pointers = [*_pointers(program), "LENGTHS", "RESETS", "FLAGS"]
    return function("run_steps", pointers, numbers, [*start, *indented(step)])


def chunk_source(program: Program, stage: Stage, dot: str) -> str:
    """`run_stage` runs one stage of a phase that takes all steps at once."""
    tile = chunk_tile(stage)
    writer = _Writer(program, tile, backward=False, saving=True, dot=dot)
    held = registers.in_registers([list(writer.stage(stage))], lasting=False, backward=False, room=0)
    start = [
        f"part, group = tl.program_id(0) % {tile.parts}, tl.program_id(0) // {tile.parts}",
        "d, D = tl.program_id(1), tl.num_programs(1)",
        f"position = (group.to(tl.int64) * {tile.rows} + tl.arange(0, {tile.rows}))[:, None]",
        "live = position < count",
        *writer.lines_per_step("", held.now),
        *writer.preloads,
    ]
    return function("run_stage", _pointers(program), ("count",), [*start, *held.segments[0]])


def _pointers(program: Program) -> list[str]:
    return [*[name.upper() for name in TABLES], *[f"W{k}" for k in range(len(program.weight_sizes))]]


class _Units(NamedTuple):
    """Some units of a range, as a row. Those that are `named` are all that a program has, and the same at each use."""

    text: str
    is_named: bool = True

    def __str__(self) -> str:
        return self.text


class _Writer:
    def __init__(self, program: Program, tile: Tile, *, backward: bool, saving: bool, dot: str) -> None:
        self.program, self.tile, self.tables = program, tile, Tables(program)
        self.backward, self.saving, self.dot = backward, saving, dot
        # Lines that run once, before the steps.
        self.preloads: dict[str, None] = {}
        # The widths of the ranges that a lone program computes as one tile, by where they start.
        self.results: dict[tuple[str, int], int] = {}
        # Triton lets no name change its shape across a loop, so each stage has names of its own.
        self.number = 0

    def lines_per_step(self, when: str, tables: Collection[str]) -> Iterator[str]:
        for name in PER_STEP:
            if name in tables:
                line = f"position{when}" if name == "x" else f"(position{when} * D + d)"
                yield f"{name}{when} = {name.upper()} + {line} * {self.tables.pitches[name]}"

    def note_results(self, stages: Iterable[Stage]) -> None:
        """Products then take their operands in these pieces, which are still in registers."""
        for stage in stages if self.tile.parts == 1 else ():
            if isinstance(stage, Product):
                width, spots = stage.matrix.shape[1], [stage.result]
            else:
                width = stage.width
                spots = [store.spot for block, own in stage.stores.items() if block.width for store in own]
            for table, offset in map(self.tables.find, spots if self.tile.split(width)[1] == 1 else ()):
                self.results["state" if table == "next" else table, offset] = width

    def stage(self, stage: Stage) -> Iterator[Event]:
        self.number += 1
        return self._product(stage) if isinstance(stage, Product) else self._loop(stage)

    def _all(self, size: int) -> _Units:
        self.preloads[f"all{size} = tl.arange(0, {size})[None, :]"] = None
        return _Units(f"all{size}")

    def _units(self, width: int, index: object = None) -> _Units:
        """A program's units in its tile of this number."""
        units, count = self.tile.split(width)
        if count > 1:
            return _Units(f"(({index} * {self.tile.parts} + part) * {units} + {self._all(units)})", False)
        if self.tile.parts == 1:
            return self._all(units)
        self.preloads[f"own{units} = part * {units} + {self._all(units)}"] = None
        return _Units(f"own{units}")

    def _range(self, spot: Spot, units: _Units, width: int) -> Range:
        return Range(*self.tables.find(spot), width, units.text if units.is_named else "")

    def _load(self, name: str, spot: Spot, units: _Units, width: int, size: int) -> Event:
        source = self._range(spot, units, width)
        if spot.slot in self.tables.vectors:
            weight, length = self.tables.vectors[spot.slot]
            line = f"{name} = tl.load(W{weight} + (d * {length} + {spot.within} + {units}), {units} < {width}, 0.0)"
            if not source.units:
                return Code([line])
            self.preloads[line] = None
            return Code([])
        mask = "wanted" if source.table == "state" else "live"
        # A multiprocessor's own cache does not see what the rest of the team writes.
        fresh = ', cache_modifier=".cg"' if self.tile.parts > 1 else ""

        def text(when: str) -> str:
            at = f"{source.table}{when} + ({source.first} + {units})"
            return f"tl.load({at}, {mask}{when} & ({units} < {width}), 0.0{fresh})"

        return Load(name, source, text, size)

    def _store(self, spot: Spot, units: _Units, width: int, value: str, mask: str = "") -> Iterator[Event]:
        """With a `mask`, memory does not hold what the program does."""
        target = self._range(spot, units._replace(is_named=False) if mask else units, width)
        mask = f"live & ({mask or f'{units} < {width}'})"
        value = f"tl.where(kept, {value}, 0.0)" if target.table == "next" and self.backward else value
        yield Store(target, value, f"tl.store({target.table} + ({target.first} + {units}), {value}, {mask})")
        if spot.slot is self.program.y.spot.slot and not self.backward:
            # No step reads it, so no barrier has to come before or after.
            yield Code([f"tl.store(y + ({spot.within} + {units}), {value}, {mask})"], writes=[Range("y", 0, 0)])

    def _weights(self, matrix: Matrix, depths: str, end: int, units: _Units) -> str:
        corner = matrix.row * matrix.pitch + matrix.column
        down, across = (1, matrix.pitch) if matrix.transposed else (matrix.pitch, 1)
        at = f"W{matrix.weight} + d.to(tl.int64) * {self.program.weight_sizes[matrix.weight]}"
        at += f" + ({corner} + {depths} * {down} + {units} * {across})"
        return self._rounded(f"tl.load({at}, ({depths} < {end}) & ({units} < {matrix.shape[1]}), 0.0)")

    def _rounded(self, value: str) -> str:
        return f"{value}.to(tl.{self.dot})" if "float" in self.dot else value

    def _dot(self, left: str, right: str) -> str:
        precision = "" if "float" in self.dot else f', input_precision="{self.dot}"'
        return f"total{self.number} = tl.dot({left}, {right}, total{self.number}{precision})"

    def _product(self, stage: Product) -> Iterator[Event]:
        (depth, columns), tile, n = stage.matrix.shape, self.tile, self.number
        units, count = tile.split(columns)

        def around(own: _Units, dots: Code, name: str) -> Iterator[Event]:
            yield Code([f"total{n} = tl.full(({tile.rows}, {units}), 0.0, tl.float32)"])
            yield dots
            if stage.start is not None:
                yield self._load(f"{name}_start", stage.start, own, columns, units)
            yield Code([f"{name} = total{n}" + f" + {name}_start" * (stage.start is not None)])
            yield from self._store(stage.result, own, columns, name)

        if not tile.resident:
            own, block = self._units(columns, f"i{n}"), tile.streamed_depth(depth, columns, self.dot)
            depths = _Units(f"(k{n} * {block} + {self._all(block)})", False)
            load = self._load(f"a{n}", stage.operand, depths, depth, block)
            weights = self._weights(stage.matrix, f"(k{n} * {block} + tl.arange(0, {block})[:, None])", depth, own)
            turn = [load, Code([self._dot(self._rounded(f"a{n}"), weights)])]
            blocks = -(-depth // block)
            # Fetching ahead takes registers, and pays only in a long loop. Narrow blocks make even a shallow
            # product take several turns, so the depth counts too.
            stages = 3 if blocks > 2 and depth >= _LEAST_DEPTH_AHEAD else 1
            dots = registers.as_one(f"for k{n} in tl.range({blocks}, num_stages={stages}):", turn)
            events = list(around(own, dots, f"p{n}"))
            yield from events if count == 1 else [registers.as_one(f"for i{n} in range({count}):", events)]
            return
        pieces = list(self._pieces(stage.operand, depth))
        for first, width in pieces:
            name, size = f"a{n}_{first}", side(width)
            yield self._load(name, stage.operand.moved(first), self._all(size), width, size)
            # A value that stayed in registers has anything in its padding, and may be one number for all rows.
            operand = self._rounded(f"tl.where(live & ({self._all(size)} < {width}), {name}, 0.0)")
            yield Code([f"{name}_ready = {operand}"])
        for i in range(count):
            own = self._units(columns, i)
            for first, width in pieces:
                lines = f"({first} + tl.arange(0, {side(width)})[:, None])"
                self.preloads[f"w{n}_{i}_{first} = {self._weights(stage.matrix, lines, first + width, own)}"] = None
            dots = Code([self._dot(f"a{n}_{first}_ready", f"w{n}_{i}_{first}") for first, _ in pieces])
            yield from around(own, dots, f"p{n}_{i}")

    def _pieces(self, operand: Spot, depth: int) -> Iterator[tuple[int, int]]:
        """The starts and widths of the parts in which a product takes its operand."""
        (table, offset), first = self.tables.find(operand), 0
        while first < depth:
            known = self.results.get((table, offset + first), depth + 1)
            width = known if first + known <= depth else depth_blocks(depth - first)[0]
            yield first, width
            first += width

    def _loop(self, loop: Loop) -> Iterator[Event]:
        """Loads come first, so that their waits overlap, and a store may take the place of one."""
        n, (units, count) = self.number, self.tile.split(loop.width)
        names = {block: f"{'v' if block.width else 's'}{n}_{position}" for position, block in enumerate(loop.blocks)}
        own, one, shares = self._units(loop.width, f"i{n}"), self._all(1), self._all(MAX_PARTS)
        before, loads, inside, after = list[Event](), list[Event](), list[Event](), list[Event]()
        for block, name in names.items():
            spots = [s.spot for s in loop.stores.get(block, ()) if self.saving or not s.only_training]
            if block.op in REDUCING and block not in loop.loads:
                neutral, combine = _REDUCTIONS[block.op]
                before.append(Code([f"{name} = tl.full(({self.tile.rows}, {units}), {neutral}, tl.float32)"]))
                term = f"tl.where({own} < {loop.width}, {names[block.args[0]]}, {neutral})"
                inside.append(Code([f"{name} = {combine.format(name, term)}"]))
                share = f"tl.where({shares} == part, {block.op}_along({name}, 1)[:, None], {neutral})"
                after.append(Code([f"{name}_share = {share}"]))
                mask = f"{shares} % {self.tile.parts} == part" * (self.tile.parts > 1)
                after += [
                    event for spot in spots for event in self._store(spot, shares, MAX_PARTS, f"{name}_share", mask)
                ]
                continue
            where, width, size = (own, loop.width, units) if block.width else (one, 1, 1)
            if block not in loop.loads:
                (inside if block.width else before).append(Code([f"{name} = {_computed(block, names)}"]))
            elif block.op in REDUCING:
                before.append(self._load(f"{name}_shares", loop.loads[block], shares, MAX_PARTS, MAX_PARTS))
                before.append(Code([f"{name} = {block.op}_along({name}_shares, 1)[:, None]"]))
            else:
                (loads if block.width else before).append(self._load(name, loop.loads[block], where, width, size))
            for spot in spots:
                (inside if block.width else before).extend(self._store(spot, where, width, name))
        turn = [*loads, *inside]
        yield from before
        yield from turn if count == 1 else [registers.as_one(f"for i{n} in range({count}):", turn)]
        yield from after


def _computed(block: Block, names: dict[Block, str]) -> str:
    if block.op != "number":
        return OF_CELLS[block.op].format(*[names[arg] for arg in block.args])
    value = value_of(block)
    return f"tl.full((1, 1), {value if math.isfinite(value) else f'float({str(value)!r})'}, tl.float32)"
