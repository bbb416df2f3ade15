"""Launching the passes of a recurrent layer on memory that is known to suit them. Operands are arrays or addresses."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opforge.compiler.staged.memory import round_up
from opforge.compiler.staged.program import SAVED_HEADER
from opforge.core.plans import PlanCache
from opforge.core.types import Array
from opforge.kernels.cpu import layouts
from opforge.kernels.cpu.layouts import Recurrence, as_array
from opforge.kernels.cpu.recurrent.instructions import OFTEN, Options, compiled
from opforge.kernels.cpu.recurrent.schedule import Scheduler
from opforge.kernels.cpu.recurrent.sharing import choose, is_worth_a_launch, is_worth_waking
from opforge.kernels.cpu.runtime import cache, processor
from opforge.kernels.cpu.runtime.launch import Memory, kernel
from opforge.kernels.cpu.runtime.memory import CACHE_LINE, CORE_CACHE, aligned_bytes, result_bytes, workspace
from opforge.kernels.cpu.runtime.pool import YIELD
from opforge.ops.recurrent.cell import Cell

# Steps of rows that share one pass over the input weights, and one update of the weights' gradients.
_FORWARD_CHUNK = 128
_BACKWARD_CHUNK = 80
# A step of fewer rows fills no tile, and costs as much as one of this many.
_LEAST_ROWS = 4
# The layouts of a call that are remembered: one per thread count, or per layout of saved values, in use.
_LAYOUTS = 4
# Below this many bytes per thread, packing weights or adding up gradients is not worth a launch.
_BYTES_PER_PART = 128 << 10
# A call that needs no more memory than this keeps its own, since finding the thread's takes a tenth of its time.
_OWN_BYTES = 128 << 10
# After so many seconds without a call, the other threads are probably asleep.
_PAUSE = 0.003


class Geometry(NamedTuple):
    """Strides are in elements, along the rows and along the steps. Those of results follow from the shapes."""

    rows: int
    steps: int
    directions: int
    time_major: bool
    reverse: bool
    has_resets: bool
    # A bit for each state that starts at zero, and has no memory and no gradient.
    absent_states: int
    # Of `x`, or in the backward pass of the cotangent of `y`.
    strides: tuple[int, int]
    # As in `Options`. With `in_pairs`, strides count pairs.
    rounds: bool = False
    in_pairs: bool = False

    def contiguous(self, width: int) -> tuple[int, int]:
        return (width, self.rows * width) if self.time_major else (self.steps * width, width)


class _Layout(NamedTuple):
    sizes: Recurrence
    plan: Array
    scheduler: Scheduler
    parts: int
    # The threads that run the parts, and those that pack or add up the gradients.
    runners: int
    helpers: int
    wakes_threads: bool
    # For a short call on full rows: it runs on memory of its own, and says False if another call has just taken that.
    short: Callable[[tuple[Memory, ...]], bool] | None = None


@functools.cache
def compile_meanwhile(element: str, training: bool, *, everything: bool = False) -> None:
    """Begin on the drivers, which take as long as the other shared kernels. A busy caller hands over `everything`."""
    own = element, processor.vector_unit()
    cache.store_meanwhile(("forward.forward", *own), *[("backward.backward", *own)] * training)
    if everything:
        first = ("products.packed", *own), ("weights.pack", *own), ("pool.pool",)
        cache.store_meanwhile(*first, *[("weights.finish", *own)] * training)


class _Pass:
    is_backward, saving = False, True

    def __init__(self, name: str, cell: Cell, shape: Geometry, int8: tuple[int, ...], is_packed: bool) -> None:
        self.name, self.shape, self.dtype = name, shape, cell.graph.inputs[0].dtype
        self.unit, self.itemsize = processor.vector_unit(), self.dtype.itemsize
        self.starts_from_zeros = not self.is_backward and shape.absent_states == 2**cell.carries - 1
        reuse = (OFTEN, OFTEN) if is_packed else _reuse(shape, self.starts_from_zeros)
        rounds = shape.rounds and not int8 and self.itemsize == 4 and processor.multiplies_bfloat16(self.unit)
        self.compiled = compiled(
            cell, Options(self.unit, self.is_backward, shape.has_resets, *reuse, int8, rounds, shape.in_pairs)
        )
        self.pack = kernel("weights.pack", self.dtype.name, self.unit)
        self.packed_bytes = shape.directions * self.compiled.header.packed_size * self.itemsize
        self.is_packed, self.layouts = is_packed, PlanCache(_LAYOUTS)

    def saved_size(self, real_steps: int) -> int:
        return SAVED_HEADER + self.shape.directions * real_steps * self.compiled.header.record_pitch

    def _lay_out(self, key: Any, threads: int, groups: int = 0) -> _Layout:
        """The workspace holds the tickets, each part's area, each thread group's, and the second direction's dx."""
        shape, cell, is_backward, saving = self.shape, self.compiled.header, self.is_backward, self.saving
        costs = self.compiled.costs._replace(packed_bytes=0 if self.is_packed else cell.packed_size * self.itemsize)
        groups, thread_groups, members = sharing = choose(costs, *shape[:3], threads, saving, groups)
        runners = threads if is_worth_a_launch(costs, sharing, *shape[:3], threads, saving) else 1
        group_rows, parts = -(-shape.rows // groups), shape.directions * thread_groups * members
        chunk = min(_BACKWARD_CHUNK if is_backward else _FORWARD_CHUNK, group_rows * shape.steps)
        lines = chunk + group_rows
        own = 8 * (layouts.FRAME_WORDS + layouts.LINE_WORDS * lines)
        own = round_up(own + (cell.spare_size + lines * cell.spare_pitch) * self.itemsize, 2 * CACHE_LINE)
        shared = group_rows * (cell.temporary_pitch + 2 * cell.state_pitch)
        shared += (
            cell.sums_size + lines * cell.gradient_pitch if is_backward else lines * cell.record_pitch * (not saving)
        )
        shared = round_up(shared * self.itemsize, 2 * CACHE_LINE)
        tickets = 8 * layouts.TICKET_WORDS * parts * (members > 1)
        traffic = shape.rows * shape.steps * (cell.features + cell.outputs + saving * cell.record_pitch) * self.itemsize
        x_row, x_step = shape.strides
        y_row, y_step = shape.strides if is_backward else shape.contiguous(shape.directions * cell.outputs)
        (dx_row, dx_step), (reset_row, reset_step) = shape.contiguous(cell.features), shape.contiguous(1)
        sizes = Recurrence(
            directions=shape.directions,
            rows=shape.rows,
            steps=shape.steps,
            reverse=shape.reverse,
            saving=saving,
            has_resets=shape.has_resets,
            outgrows_cache=members == 1 and traffic > thread_groups * CORE_CACHE,
            absent_states=shape.absent_states,
            starts_from_zeros=self.starts_from_zeros,
            # A direction's only thread group packs for itself, which needs no launch and fills the right caches.
            packer=self.pack.entry if thread_groups == 1 and not self.is_packed else 0,
            yield_core=YIELD,
            groups=groups,
            thread_groups=thread_groups,
            members=members,
            group_rows=group_rows,
            chunk=chunk,
            x_row=x_row,
            x_step=x_step,
            y_row=y_row,
            y_step=y_step,
            dx_row=dx_row,
            dx_step=dx_step,
            reset_row=reset_row,
            reset_step=reset_step,
            own_start=tickets,
            own_size=own,
            thread_group_start=tickets + parts * own,
            thread_group_size=shared,
            second_dx=tickets + parts * own + shape.directions * thread_groups * shared,
        )
        moved = self.packed_bytes + is_backward * (thread_groups - 1) * cell.sums_size * self.itemsize
        moved += is_backward * shape.rows * shape.steps * cell.features * self.itemsize
        scheduler, helpers = Scheduler(self.name, sizes), max(min(threads, moved // _BYTES_PER_PART), 1)
        wakes = is_worth_waking(costs, sharing, *shape[:3])
        layout, size = _Layout(sizes, as_array(sizes), scheduler, parts, runners, helpers, wakes), scheduler.nbytes
        own_bytes = self.packed_bytes + sizes.second_dx
        if not (self.is_packed or saving or shape.has_resets) and own_bytes <= _OWN_BYTES:
            assert isinstance(self, ForwardPass)
            layout, size = layout._replace(short=self._short_call(layout, aligned_bytes(own_bytes))), size + own_bytes
        kept: _Layout = self.layouts.keep(key, layout, size)
        return kept

    def _memory(self, layout: _Layout, extra: int = 0) -> tuple[Array, Array]:
        """Room for the packed weights, unless they are kept elsewhere, and the scratch."""
        packed_bytes = 0 if self.is_packed else self.packed_bytes
        packed = workspace("scratch", packed_bytes + layout.sizes.second_dx + extra)
        scratch = packed[packed_bytes:]
        if ticket_bytes := layout.sizes.own_start:
            scratch[:ticket_bytes] = 0
        return packed, scratch


def _reuse(shape: Geometry, starts_from_zeros: bool) -> tuple[int, int]:
    """How much the products of a step, and of a chunk, use each weight. Powers of two keep the tables few."""
    # From zeros, the first step multiplies only one row.
    records, steps = shape.rows * shape.steps, shape.steps - starts_from_zeros
    # Steps read the weights again and again.
    of_steps = max(shape.rows * steps, 1) if steps <= 1 else 2 * max(shape.rows, _LEAST_ROWS) * steps
    of_step, of_chunk = (min(1 << (count - 1).bit_length(), OFTEN) for count in (of_steps, records))
    return of_step, of_chunk


class ForwardPass(_Pass):
    """With a `memo`, the weights never change, and are packed into it once."""

    def __init__(
        self,
        name: str,
        cell: Cell,
        shape: Geometry,
        *,
        saving: bool = False,
        int8: tuple[int, ...] = (),
        memo: dict[Any, Any] | None = None,
    ) -> None:
        compile_meanwhile(cell.graph.inputs[0].dtype.name, saving)
        super().__init__(name, cell, shape, int8, memo is not None)
        self.saving, self.memo = saving, memo
        self.forward = kernel("forward.forward", self.dtype.name, self.unit)

    def __call__(
        self,
        threads: int,
        lengths: Array | None,
        resets: Array | None,
        operands: tuple[Memory, ...],
        saved: Array | None = None,
    ) -> Array | None:
        """`operands` are those of `layouts.Arrays` from `x` on. Training returns its `saved`, or else a new array."""
        layout = self.layouts.get(threads) or self._lay_out(threads, threads)
        if lengths is None and (short := layout.short) and short(operands):
            return None
        sizes, plan, scheduler, parts, runners, helpers, *_ = layout
        schedule, real_steps = scheduler(lengths)
        if self.saving:
            if saved is None:
                saved = result_bytes(self.saved_size(real_steps) * self.itemsize).view(self.dtype)
            saved[:SAVED_HEADER] = 0
            saved[:2] = self.compiled.header.record_pitch, sizes.groups
        packed, scratch = self._memory(layout)
        needs_packing = not sizes.packer
        if self.memo is not None:
            needs_packing = self.unit not in self.memo
            packed = aligned_bytes(self.packed_bytes) if needs_packing else self.memo[self.unit]
        arrays = (plan, self.compiled.table, schedule, resets, packed, scratch, self.compiled.numbers, saved, *operands)
        if needs_packing:
            self.pack.run(arrays, helpers, threads)
            if self.memo is not None:
                self.memo[self.unit] = packed
        self.forward.run(arrays, parts, runners)
        return saved

    def _short_call(self, layout: _Layout, memory: Array) -> Callable[[tuple[Memory, ...]], bool]:
        """It takes a few microseconds, so all that can be looked up is looked up here."""
        scratch, tables = memory[self.packed_bytes :], (layout.plan, self.compiled.table, layout.scheduler(None)[0])
        idle = [(*tables, None, memory, scratch, self.compiled.numbers, None)]
        parts, runners, wakes_threads, last_call = layout.parts, layout.runners, layout.wakes_threads, 0.0
        tickets, pack = scratch[: layout.sizes.own_start].data, None if layout.sizes.packer else self.pack.serial
        zeros, serial, run = bytes(len(tickets)), self.forward.serial, self.forward.run

        def short(operands: tuple[Memory, ...]) -> bool:
            nonlocal last_call
            try:
                start = idle.pop()
            except IndexError:
                return False
            if parts == 1:
                serial(start + operands)
            else:
                arrays, tickets[:] = start + operands, zeros
                if pack:
                    pack(arrays)
                before, last_call = last_call, time.perf_counter()
                run(arrays, parts, runners if wakes_threads or last_call - before < _PAUSE else 1)
            idle.append(start)
            return True

        return short


class BackwardPass(_Pass):
    is_backward = True

    def __init__(self, name: str, cell: Cell, shape: Geometry) -> None:
        super().__init__(name, cell, shape, (), False)
        self.backward = kernel("backward.backward", self.dtype.name, self.unit)
        self.finish = kernel("weights.finish", self.dtype.name, self.unit)

    def __call__(
        self, threads: int, lengths: Array | None, resets: Array | None, operands: Sequence[Memory], saved: Array
    ) -> bool:
        """Does nothing, and returns False, unless these kernels wrote the saved values and all are there."""
        header = self.compiled.header
        pitch, groups = saved[:2].tolist() if len(saved) >= SAVED_HEADER else (0, 0)
        if pitch != header.record_pitch or not 1 <= groups <= self.shape.rows:
            return False
        layout = self.layouts.get((threads, groups)) or self._lay_out((threads, groups), threads, int(groups))
        sizes, plan, scheduler, parts, runners, helpers, *_ = layout
        schedule, real_steps = scheduler(lengths)
        if len(saved) < self.saved_size(real_steps):
            return False
        packed, scratch = self._memory(layout, (sizes.directions - 1) * real_steps * header.features * self.itemsize)
        arrays = (plan, self.compiled.table, schedule, resets, packed, scratch, self.compiled.numbers, saved, *operands)
        if not sizes.packer:
            self.pack.run(arrays, helpers, threads)
        self.backward.run(arrays, parts, runners)
        self.finish.run(arrays, helpers, threads)
        return True
