"""Planning and launching recurrent layers, forward and backward."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from opforge.core import plans, threads
from opforge.core.errors import LengthError
from opforge.core.operator import Attrs, Operator
from opforge.core.plans import Call, PlanCache, Runner
from opforge.core.replay import rebuild
from opforge.core.types import Array, TensorType
from opforge.kernels.cells import program_for
from opforge.kernels.cells.program import RESERVE_HEADER
from opforge.kernels.cpu import processor
from opforge.kernels.cpu.launch import aligned_bytes, kernel, workspace
from opforge.kernels.cpu.layouts import FIRST_OWN_ARRAY, BackwardArrays, ForwardArrays, Recurrence, as_array
from opforge.kernels.cpu.recurrent_script import compiled
from opforge.kernels.cpu.recurrent_sizes import Scheduler, measure, useful_threads
from opforge.kernels.cpu.results import allocator, result_bytes
from opforge.ops.recurrent.cell import Cell
from opforge.ops.recurrent.custom import ROWS
from opforge.ops.recurrent.layer import LayerOperator
from opforge.ops.recurrent.signature import MARKS, named
from opforge.transforms.purity import warn_once

_ABSENT = np.zeros(0)
# The shares of a call that are remembered: one per thread count, or per reserve layout, in use.
_SHARINGS = 4


class _Pass:
    """What the forward and backward passes share: finding operands, and making the layouts that the kernels read."""

    def __init__(self, op: LayerOperator, cell: Cell, call: Call, result_count: int) -> None:
        self.layer, self.attrs, self.unit = op.layer, call.attrs, processor.vector_unit()
        given, self.dtype = call.attrs["given"], call.inputs[0].dtype
        self.script = compiled(cell, self.unit, op.role == "backward")
        self.table, self.itemsize = self.script.table, self.dtype.itemsize
        self.pack = kernel("recurrent_weights.pack", self.dtype.name, self.unit)
        # An absent operand reads the placeholder that `laid_out` appends.
        (self.lengths, self.resets), self.states, self.weights = (
            [given.index(name) if name in given else -1 for name in names]
            for names in (MARKS, cell.states, cell.weights)
        )
        sequences = (0, len(given) + 1)  # x and dy, which the kernels address by row and step
        self.to_copy = [
            position
            for position, x in enumerate(call.inputs)
            if position != self.lengths
            and not (x.flags.c_contiguous or (position in sequences and _has_plain_steps(x)))
        ]
        shapes = [tuple([int(size) for size in t.shape or ()]) for t in call.outputs[:result_count]]
        self.allocators = [allocator(shape, self.dtype) for shape in shapes]
        self.directions = len(call.inputs[max(*self.states, *self.weights, 0)])
        self.packed_bytes = self.directions * self.script.header.packed_size * self.itemsize
        self.most_threads = useful_threads(self.script.work, call.inputs[0], self.directions)
        self.sharings, self.packer = PlanCache(_SHARINGS), (0, 0)

    def laid_out(self, arrays: Sequence[Array]) -> list[Array]:
        result = [*arrays, _ABSENT]
        for position in self.to_copy:
            result[position] = np.ascontiguousarray(result[position])
        return result

    def share(self, key: Any, x: Array, team: int, **options: Any) -> Any:
        absent = sum(1 << k for k, position in enumerate(self.states) if position < 0)
        options |= {"directions": self.directions, "absent_states": absent, "packer": self.packer}
        sizes = measure(self.script.header, x, self.attrs, min(team, self.most_threads), **options)
        scheduler = Scheduler(self.layer.name, sizes)
        return self.sharings.keep(key, (sizes, as_array(sizes), scheduler), scheduler.nbytes)

    def packing(self, sizes: Recurrence, plan: Array, packed: Array, arrays: Sequence[Array], team: int) -> Any:
        """Pack the weights, or else return the arrays with which the pass does that itself."""
        sources = (plan, self.table, packed, self.script.numbers, *[arrays[position] for position in self.weights])
        if sizes.packer:
            return sources
        self.pack.run(sources, min(team, self.most_threads), team)
        return ()

    def reserve_size(self, real_steps: int) -> int:
        return RESERVE_HEADER + self.directions * real_steps * self.script.header.record_pitch


class _Forward(_Pass):
    def __init__(self, op: LayerOperator, cell: Cell, call: Call) -> None:
        super().__init__(op, cell, call, 1 + cell.carries)
        self.saving = op.role == "training"
        self.padded_size = int((call.outputs[-1].shape or ())[0]) if call.attrs.get("padded") else None
        self.forward = kernel("recurrent_forward.forward", self.dtype.name, self.unit)
        self.x_and_states = operator.itemgetter(0, *self.states)
        self.memo = call.memo if call.constants.issuperset(self.weights) else None
        if self.memo is None:
            self.packer = self.pack.entry, FIRST_OWN_ARRAY + len(ForwardArrays._fields) + 2 * cell.carries + self.saving

    def __call__(self, *inputs: Array, into: Sequence[Array] | None = None) -> tuple[Array, ...]:
        arrays = self.laid_out(inputs)
        team = threads.get_num_threads() if self.most_threads > 1 else 1
        sizes, plan, scheduler = self.sharings.get(team) or self.share(team, arrays[0], team, saving=self.saving)
        schedule, real_steps = scheduler(None if self.lengths < 0 else arrays[self.lengths])
        if self.memo is None:
            packed = workspace("weights", self.packed_bytes)
            sources = self.packing(sizes, plan, packed, arrays, team)
        else:
            sources = ()
            if (packed := self.memo.get(self.unit, _ABSENT)) is _ABSENT:
                self.packing(sizes, plan, packed := aligned_bytes(self.packed_bytes), arrays, team)
                self.memo[self.unit] = packed
        results = [allocate() for allocate in self.allocators] if into is None else list(into)
        reserve = self._reserve(results, sizes, real_steps) if self.saving else _ABSENT
        parts = self.directions * sizes.workers
        scratch = workspace("scratch", parts * sizes.scratch_size * self.itemsize)
        leading = (plan, self.table, schedule, arrays[self.resets], packed, scratch, reserve, results[0])
        self.forward.run((*leading, *self.x_and_states(arrays), *results[1:], *sources), parts, team)
        return tuple(results)

    def _reserve(self, results: list[Array], sizes: Recurrence, real_steps: int) -> Array:
        """The last result, with its header written. It is added here unless the caller gave one."""
        if len(results) == len(self.allocators) and self.padded_size is None:
            results.append(result_bytes(self.reserve_size(real_steps) * self.itemsize).view(self.dtype))
        elif len(results) == len(self.allocators):
            results.append(aligned_bytes((self.padded_size or 0) * self.itemsize, np.zeros).view(self.dtype))
        results[-1][:RESERVE_HEADER] = 0
        results[-1][:2] = self.script.header.record_pitch, sizes.groups
        return results[-1]


class _Backward(_Pass):
    def __init__(self, op: LayerOperator, cell: Cell, call: Call) -> None:
        super().__init__(op, cell, call, len(call.outputs))
        self.backward = kernel("recurrent_backward.backward", self.dtype.name, self.unit)
        self.finish = kernel("recurrent_weights.finish", self.dtype.name, self.unit)
        listed = 2 * cell.carries + len(cell.weights)
        self.packer = self.pack.entry, FIRST_OWN_ARRAY + len(BackwardArrays._fields) + listed
        names = [name for name in call.attrs["given"] if name not in MARKS]
        self.gradients = [names.index(name) if name in names else -1 for name in (*cell.states, *cell.weights)]

    def __call__(self, *inputs: Array, into: Sequence[Array] | None = None) -> tuple[Array, ...]:
        count, arrays = len(self.attrs["given"]), self.laid_out(inputs)
        x, (reserve, dy, *dstates) = arrays[0], arrays[count:-1]
        team = threads.get_num_threads() if self.most_threads > 1 else 1

        def prepare(reserve: Array) -> Any:
            """None unless the reserve was written by these kernels and is long enough for these lengths."""
            pitch, groups = reserve[:2].tolist() if len(reserve) >= RESERVE_HEADER else (0, 0)
            if pitch != self.script.header.record_pitch or not 1 <= groups <= x.shape[1 - self.attrs["seq_axis"]]:
                return None
            key, options = (team, groups), {"saving": True, "backward_groups": int(groups), "y_strides": dy.strides}
            sizes, plan, scheduler = self.sharings.get(key) or self.share(key, x, team, **options)
            schedule, real_steps = scheduler(None if self.lengths < 0 else arrays[self.lengths])
            return (sizes, plan, schedule, real_steps) if len(reserve) >= self.reserve_size(real_steps) else None

        prepared = prepare(reserve)
        if prepared is None:
            reserve = self.layer.training(*inputs[:count], **self.attrs)[-1]
            prepared = prepare(reserve)
        if prepared is None:
            raise LengthError(f"{self.layer.name}: lengths were changed by another thread during the call")
        sizes, plan, schedule, real_steps = prepared
        packed = workspace("weights", self.packed_bytes)
        sources = self.packing(sizes, plan, packed, arrays, team)
        results = [allocate() for allocate in self.allocators] if into is None else list(into)
        parts = self.directions * sizes.workers
        scratch = workspace("scratch", parts * sizes.scratch_size * x.itemsize)
        second = workspace("steps", (self.directions - 1) * real_steps * x.shape[2] * x.itemsize)
        gradients = [_ABSENT if position < 0 else results[position] for position in self.gradients]
        own = (packed, scratch, reserve, dy, results[0], second, *dstates, *gradients)
        operands = (plan, self.table, schedule, arrays[self.resets], *own, *sources)
        self.backward.run(operands, parts, team)
        self.finish.run(operands, min(team, self.most_threads), team)
        return tuple(results)


def _has_plain_steps(x: Array) -> bool:
    """Whether each step's features are contiguous, and steps lie a whole number of elements apart."""
    return (x.shape[2] == 1 or x.strides[2] == x.itemsize) and not any(stride % x.itemsize for stride in x.strides[:2])


def plan(call: Call) -> Runner | str:
    op, x = call.op, call.inputs[0]
    assert isinstance(op, LayerOperator)
    if x.dtype not in (np.float32, np.float64):
        return f"{x.dtype} is computed in float32 by the public function"
    if 0 in x.shape[:2]:
        return "there is nothing to compute"
    cell = _at_sizes(op.layer.cell(named(call.inputs, call.attrs["given"]), call.attrs), call)
    if isinstance(reason := program_for(cell), str):
        warn_once(cell, f"{op.label}: the step", reason, 1)
        return reason
    return (_Backward if op.role == "backward" else _Forward)(op, cell, call)


def _at_sizes(cell: Cell, call: Call) -> Cell:
    """The cell with the widths of this call in place of any symbols."""
    if all(isinstance(size, int) or size == ROWS for value in cell.graph.inputs for size in value.shape or ()):
        return cell
    shapes = {name: x.shape for name, x in named(call.inputs, call.attrs["given"]).items()}
    types = [
        TensorType(value.dtype, (ROWS, shapes[value.name][2]) if position <= cell.carries else shapes[value.name][1:])
        for position, value in enumerate(cell.graph.inputs)
    ]
    return Cell(rebuild(cell.graph, types=types), cell.carries)


_plans_into = PlanCache()


def run_into(op: Operator, inputs: Sequence[Array], attrs: Attrs, outputs: Sequence[Array]) -> None:
    """Run a recurrent operator into C-contiguous buffers that a framework owns. Training needs `padded=True`."""
    key = (op, *attrs.items(), *[(x.shape, x.dtype, x.strides) for x in (*inputs, *outputs)])
    runner = _plans_into.get(key)
    if runner is None:
        types = op.output_types(plans.host_types(op, inputs, attrs), attrs)
        for type, out in zip(types, outputs, strict=True):
            plans.check_out(op, type, TensorType(out.dtype, out.shape))
        direct = all(x.dtype.isnative for x in (*inputs, *outputs)) and all(out.flags.c_contiguous for out in outputs)
        runner = _plans_into.keep(key, plans.choose_kernel(op, Call(inputs, types, attrs)) if direct else "layout")
    if isinstance(runner, str):
        for out, result in zip(outputs, op(*inputs, **attrs), strict=True):
            np.copyto(out, result)
    else:
        runner(*inputs, into=outputs)
