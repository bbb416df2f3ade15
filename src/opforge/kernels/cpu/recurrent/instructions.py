"""One pass of a cell as an instruction table: integers that the drivers follow, with the addresses of its kernels."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opforge.compiler.llvm.staged import loops_source
from opforge.compiler.staged.blocks import Matrix
from opforge.compiler.staged.memory import ALIGNMENT, Place, round_up
from opforge.compiler.staged.program import SAVED_HEADER, OuterSum, Program, Share, Span, program_for
from opforge.compiler.staged.stages import Loop, Product, Stage
from opforge.core.threads import MAX_THREADS
from opforge.core.types import Array
from opforge.kernels.cpu import layouts
from opforge.kernels.cpu.layouts import GradientShare, Header, Instruction, Packing, WeightShape
from opforge.kernels.cpu.recurrent.sharing import Costs
from opforge.kernels.cpu.runtime import processor
from opforge.kernels.cpu.runtime.cache import GENERATED
from opforge.kernels.cpu.runtime.launch import kernel
from opforge.kernels.cpu.runtime.memory import CORE_CACHE
from opforge.kernels.cpu.runtime.processor import VectorUnit
from opforge.ops.recurrent.cell import Cell

# A panel of weights is cut into blocks of at most this size.
_PANEL_BYTES = 64 << 10
# For up to this many lines, packing a matrix costs more than it saves.
_SHORT_CALL, OFTEN = 128, 256
# The rows of a matrix that are read side by side where it lies as [depth, columns].
_ROWS_IN_PLACE = 16
# Weights of a step up to this many bytes stay in the second-level cache.
_CACHED_WEIGHTS = CORE_CACHE // 2
# With fewer weights, rounding the operands to bfloat16 takes longer than it saves.
_LEAST_ROUNDED = 4096


class Options(NamedTuple):
    """What shapes a table besides its cell. The weights at the positions `int8` are bytes, and each has scales."""

    unit: VectorUnit
    backward: bool
    has_resets: bool
    # The lines that the products of a step, and those of a chunk, multiply in all, up to `OFTEN`.
    step_reuse: int
    chunk_reuse: int
    int8: tuple[int, ...] = ()
    # Whether packed products round their operands to bfloat16.
    rounds: bool = False
    # Whether `x`, `y` and the weights lie in bfloat16, for a forward pass that rounds. The driver and the packer then
    # count in pairs, as they would floats, so all widths are even. Matrices lie as [columns, depth].
    in_pairs: bool = False


class Compiled(NamedTuple):
    header: Header
    table: Array
    numbers: Array
    costs: Costs


@functools.lru_cache(maxsize=256)
def compiled(cell: Cell, options: Options) -> Compiled:
    program, dtype = program_for(cell), cell.graph.inputs[0].dtype
    assert not isinstance(program, str)
    if sum(program.weight_sizes) < _LEAST_ROUNDED and not options.in_pairs:
        options = options._replace(rounds=False)
    writer = _Writer(program, dtype, options)
    header = writer.write()
    return Compiled(header, np.array(writer.table, np.int64), np.array(program.number_values, dtype), writer.costs())


class _Writer:
    def __init__(self, program: Program, dtype: Any, options: Options) -> None:
        self.program, self.weight_sizes, self.dtype, self.options = program, program.weight_sizes, dtype, options
        self.unit, self.lanes = options.unit, options.unit.panel_bytes // dtype.itemsize
        self.table = [0] * len(Header._fields)
        self.packings: list[Packing] = []
        self.packed_size = round_up(program.pitches[Place.VECTORS], ALIGNMENT)
        self.spare_size = self.spare_pitch = 0
        self.source = loops_source(program, options.backward, dtype.name, self.lanes)
        self.tables = iter(self.source.calls)
        self.outers = [stage for stage in program.after_loop if isinstance(stage, OuterSum) and stage.left is not None]

    def write(self) -> Header:
        program, options = self.program, self.options
        self._pack_vectors()
        first, second = map(_in_phases, self._backward() if options.backward else self._forward())
        matrices = {outer.sums for outer in self.outers}
        cleared = {(sums.offset, round_up(m.columns, ALIGNMENT)) for m, sums in program.shares if sums not in matrices}
        header = Header(
            header=SAVED_HEADER,
            features=program.x.width >> options.in_pairs,
            outputs=program.y.width >> options.in_pairs,
            record_pitch=program.pitches[Place.RECORD],
            gradient_pitch=program.pitches[Place.GRADIENTS],
            temporary_pitch=program.pitches[Place.TEMPORARY],
            state_pitch=program.pitches[Place.STATE],
            sums_size=program.pitches[Place.SUMS],
            packed_size=self.packed_size,
            fetched_bytes=program.pitches[Place.RECORD] * self.dtype.itemsize * (self.costs().bytes <= _CACHED_WEIGHTS),
            spare_size=self.spare_size,
            spare_pitch=self.spare_pitch,
            instructions=self._append([*first, *second]),
            first_count=len(first),
            instruction_count=len(first) + len(second),
            states=self._append([(state.spot.offset, state.width) for state in program.states]),
            state_count=len(program.states),
            cleared=self._append(sorted(cleared)),
            cleared_count=len(cleared),
            packings=self._append(self.packings),
            packing_count=len(self.packings),
            weights=self._append([self._gradient(weight) for weight in range(len(self.weight_sizes))]),
            weight_count=len(self.weight_sizes),
            first_source=layouts.FIRST_STATE_ARRAY + 2 * len(program.states),
            source_count=len(self.weight_sizes) + len(options.int8),
        )
        self.table[: len(header)] = header
        return header

    def costs(self) -> Costs:
        program, int8 = self.program, self.options.int8
        step, chunk = (
            [stage.matrix for stage in stages if isinstance(stage, Product)]
            for stages in (program.step, program.before_loop)
        )

        def size(matrices: Sequence[Matrix], itemsize: int) -> int:
            return sum(math.prod(m.shape) * (1 if m.weight in int8 else itemsize) for m in matrices)

        # An int8 product takes about a third of the time.
        steps, itemsize = 1 + self.options.rounds, self.dtype.itemsize
        work = size(step, 3) // 3 // steps, size(chunk, 3) // 3 // steps, program.loop_work
        return Costs(*work, size(step, itemsize // steps), size(chunk, itemsize // steps), 2 * len(step))

    def _forward(self) -> tuple[list[Instruction], list[Instruction]]:
        program, options = self.program, self.options
        before_loop = [
            _moving(layouts.GATHER, program.x)._replace(entry=self._converter("bfloat16", "float32")),
            *self._instructions(program.before_loop, options.chunk_reuse),
        ]
        step = self._instructions(program.step, options.step_reuse)
        scatter = _moving(layouts.SCATTER, program.y)._replace(entry=self._converter("float32", "bfloat16"))
        return before_loop, [*self._resets(Place.STATE), *step, scatter]

    def _converter(self, source: str, target: str) -> int:
        return kernel("bfloat16.converter", source, target).entry if self.options.in_pairs else 0

    def _backward(self) -> tuple[list[Instruction], list[Instruction]]:
        program, options = self.program, self.options
        step = [_moving(layouts.GATHER, program.dy), *self._instructions(program.step_back, options.step_reuse)]
        after_loop = self._instructions(program.after_loop, options.chunk_reuse)
        return [*step, *self._resets(Place.NEXT)], [*after_loop, _moving(layouts.SCATTER, program.dx)]

    def _resets(self, place: Place) -> list[Instruction]:
        reset = Instruction(layouts.RESET, most_shares=MAX_THREADS, c_place=place, columns=self.program.pitches[place])
        return [reset] if self.options.has_resets else []

    def _append(self, records: Sequence[Sequence[int]]) -> int:
        start = len(self.table)
        self.table += itertools.chain(*records)
        return start

    def _allot(self, size: int) -> int:
        start = self.packed_size
        self.packed_size += round_up(size, ALIGNMENT)
        return start

    def _pack_vectors(self) -> None:
        program = self.program
        for weight, (spot, width) in program.vectors.items():
            self._pack_line(
                spot.offset, width, spot.slot.size, array=weight, entry=self._converter("bfloat16", "float32")
            )
        for spot in itertools.islice(program.numbers.values(), 1):
            self._pack_line(spot.offset, len(program.numbers), len(program.numbers))
        self._pack_line(program.zeros.spot.offset, 0, program.zeros.width)

    def _pack_line(self, target: int, width: int, room: int, **source: int) -> int:
        self.packings.append(Packing(layouts.AS_IT_IS, 1, target=target, columns=width, depth=room - width, **source))
        return target

    def _instructions(self, stages: Sequence[Stage | OuterSum], reuse: int) -> Iterator[Instruction]:
        for stage in stages:
            if isinstance(stage, Loop):
                yield self._loop(stage)
            else:
                yield self._product(stage, reuse) if isinstance(stage, Product) else self._outer_sum(stage)

    def _loop(self, loop: Loop) -> Instruction:
        (number, table), stores = next(self.tables), list(itertools.chain(*loop.stores.values()))
        return Instruction(
            layouts.LOOP,
            kernel(GENERATED, self.source.text).entry,
            # All rows add into one line of sums.
            most_shares=1 if any(store.adds for store in stores) else MAX_THREADS,
            a=number,
            b=all(store.only_training for store in stores),
            table=self._append([table]),
        )

    def _product(self, stage: Product, reuse: int) -> Instruction:
        matrix, (depth, columns), element = stage.matrix, stage.matrix.shape, self.dtype.name
        product = Instruction(
            layouts.PRODUCT,
            most_shares=-(-columns // self.lanes),
            a_place=stage.operand.place,
            a=stage.operand.offset,
            b=(stage.start or self.program.zeros.spot).offset,
            c_place=stage.result.place,
            c=stage.result.offset,
            depth=depth,
            columns=columns,
            **_lying(matrix),
        )
        is_int8 = matrix.weight in self.options.int8
        # Shallow dot products are mostly the adding up of lanes, and packed bytes multiply far faster.
        most_lines = min(depth // 3, _SHORT_CALL) if matrix.transposed else min(depth // 4, _SHORT_CALL // 2)
        in_place = reuse <= (2 if is_int8 else max(most_lines, 2))
        # Rounded weights are half as many bytes, and multiply twice as fast.
        in_place &= not self.options.rounds or reuse <= _SHORT_CALL // 4
        if in_place and matrix.transposed:
            stored = "int8" if is_int8 else "bfloat16" if self.options.in_pairs else element
            entry = kernel("products.by_columns", element, stored, self.unit).entry
            return product._replace(entry=entry, scales=self._scales(matrix) if is_int8 else -1)
        if is_int8:
            return self._int8_product(product, matrix)
        if in_place:
            self.spare_size = max(self.spare_size, _ROWS_IN_PLACE * self.lanes)
            return product._replace(entry=kernel("products.by_rows", element, self.unit).entry, block=_ROWS_IN_PLACE)
        steps, panels = 1 + self.options.rounds, product.most_shares
        block = _block(depth, steps * _PANEL_BYTES // self.unit.panel_bytes, 8)
        start = self._allot(-(-depth // steps) * panels * self.lanes)
        for first in range(0, depth, block):
            packing = _packing(matrix, first, block, panels, start + first // steps * panels * self.lanes)
            if self.options.in_pairs:
                packing = packing._replace(
                    source=packing.source // 2, pitch=packing.pitch // 2, depth=packing.depth // 2
                )
            elif self.options.rounds:
                packing = packing._replace(entry=kernel("bfloat16.pack", self.unit).entry)
            self.packings.append(packing)
        if self.options.rounds:
            product = product._replace(pitch=self._spare_line(-(-block // 2)))
        return product._replace(entry=self._packed_kernel(), block=block, table=start)

    def _packed_kernel(self) -> int:
        return kernel("products.packed", "bfloat16" if self.options.rounds else self.dtype.name, self.unit).entry

    def _spare_line(self, size: int) -> int:
        """The pitch of a product's own copy of its operand: an odd number of cache lines, as in every other table."""
        pitch = (-(-size // 16) | 1) * 16
        self.spare_pitch = max(self.spare_pitch, pitch)
        return pitch

    def _int8_product(self, product: Instruction, matrix: Matrix) -> Instruction:
        variant, panels = (self.unit, processor.byte_products(self.unit)), product.most_shares
        block = _block(product.depth, 4 * _PANEL_BYTES // self.unit.panel_bytes, ALIGNMENT)
        start = end = self.packed_size
        scales = {"entry": kernel("int8.pack", *variant).entry, "scales": self._scales_array(matrix)}
        for first in range(0, product.depth, block):
            packing = _packing(matrix, first, block, panels, end)._replace(first_scale=matrix.row, **scales)
            self.packings.append(packing)
            end += (-(-packing.depth // 4) + layouts.INT8_EXTRA) * panels * self.lanes
        self._allot(end - start)
        # A line of bytes also notes its outliers.
        pitch = self._spare_line(round_up(block, ALIGNMENT) // 4 + layouts.INT8_EXTRA + 1)
        self.spare_size = max(self.spare_size, round_up(block, ALIGNMENT))
        return product._replace(
            entry=kernel("products.packed_int8", *variant).entry,
            block=block,
            table=start,
            pitch=pitch,
            scales=-1 if matrix.transposed else self._scales(matrix),
        )

    def _scales_array(self, matrix: Matrix) -> int:
        return len(self.weight_sizes) + self.options.int8.index(matrix.weight)

    def _scales(self, matrix: Matrix) -> int:
        """A packed copy of the scales of the matrix's rows, which may be read in whole vectors."""
        room, source = round_up(matrix.rows, ALIGNMENT), {"array": self._scales_array(matrix), "source": matrix.row}
        return self._pack_line(self._allot(room), matrix.rows, room, **source)

    def _outer_sum(self, stage: OuterSum) -> Instruction:
        (right, columns), sums = stage.right, stage.sums
        line_sum = Instruction(
            layouts.LINE_SUM,
            most_shares=-(-columns // (4 * self.lanes)),
            b_place=right.place,
            b=right.offset,
            c_place=sums.place,
            c=sums.offset,
            columns=columns,
        )
        if stage.left is None:
            return line_sum
        (left, depth), width = stage.left, round_up(columns, ALIGNMENT)
        share = next(share for share in self.program.shares if share.sums == sums)
        # Rounded, both operands are copied, with two lines in each and perhaps one of zeros.
        both = (width + round_up(depth, ALIGNMENT)) // 2
        self.spare_pitch = max(self.spare_pitch, both if self.options.rounds else width)
        self.spare_size = max(self.spare_size, both * self.options.rounds)
        return line_sum._replace(
            kind=layouts.OUTER_SUM,
            entry=self._packed_kernel(),
            most_shares=-(-depth // self.unit.tile_rows),
            a_place=left.place,
            a=left.offset,
            depth=depth,
            block=width,
            table=self._pack_line(self._allot(width), 0, width),
            **(_lying(share.matrix) if self._direct_columns(share) else {}),
        )

    def _is_tiled(self, weight: int) -> bool:
        own = [share.matrix for share in self.program.shares if share.matrix.weight == weight]
        if any(_overlap(*pair) for pair in itertools.combinations(own, 2)):
            return False
        return sum(matrix.rows * matrix.columns for matrix in own) == self.weight_sizes[weight]

    def _direct_columns(self, share: Share) -> int:
        is_direct = any(outer.sums == share.sums for outer in self.outers) and self._is_tiled(share.matrix.weight)
        return share.matrix.columns // self.lanes * self.lanes if is_direct else 0

    def _gradient(self, weight: int) -> WeightShape:
        own = [share for share in self.program.shares if share.matrix.weight == weight]
        shares = [
            GradientShare(m.row, m.column, m.rows, m.columns, sums.offset, round_up(m.columns, ALIGNMENT), direct)
            for (m, sums), direct in zip(own, map(self._direct_columns, own), strict=True)
        ]
        size = self.weight_sizes[weight]
        columns = own[0].matrix.pitch if own else size
        rows = size // columns if size else 0
        return WeightShape(rows, columns, self._append(shares), len(shares), self._is_tiled(weight))


def _moving(kind: int, span: Span) -> Instruction:
    return Instruction(kind, most_shares=MAX_THREADS, c_place=span.spot.place, c=span.spot.offset, columns=span.width)


def _in_phases(instructions: Sequence[Instruction]) -> list[Instruction]:
    """Neighbours that are shared by rows need not wait for each other."""
    result: list[Instruction] = []
    for by_rows, group in itertools.groupby(instructions, lambda instruction: instruction.kind < layouts.PRODUCT):
        head, *rest = group
        if by_rows:
            head = head._replace(run=1 + len(rest), most_shares=min(each.most_shares for each in (head, *rest)))
        result += [head, *rest]
    return result


def _lying(matrix: Matrix) -> dict[str, int]:
    return {"array": matrix.weight, "source": matrix.row * matrix.pitch + matrix.column, "pitch": matrix.pitch}


def _block(depth: int, most: int, multiple: int) -> int:
    """The size of equal blocks of the depth."""
    return min(round_up(-(-depth // -(-depth // most)), multiple), depth)


def _packing(matrix: Matrix, first: int, block: int, panels: int, target: int) -> Packing:
    part = matrix.part(0, first, min(block, matrix.shape[0] - first))
    kind = layouts.BY_COLUMNS if matrix.transposed else layouts.BY_ROWS
    return Packing(kind, panels, target=target, depth=part.shape[0], columns=part.shape[1], **_lying(part))


def _overlap(a: Matrix, b: Matrix) -> bool:
    in_rows = a.row < b.row + b.rows and b.row < a.row + a.rows
    return in_rows and a.column < b.column + b.columns and b.column < a.column + a.columns
