"""Planning and launching GRU and LSTM layers, forward and backward."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opforge.core import plans, threads
from opforge.core.errors import LengthError
from opforge.core.operator import Attrs, Operator, registry
from opforge.core.plans import Call, PlanCache, Runner
from opforge.core.types import Array, TensorType
from opforge.kernels.cpu import processor
from opforge.kernels.cpu.launch import aligned_bytes, kernel, workspace
from opforge.kernels.cpu.layouts import RESERVE_HEADER, as_array
from opforge.kernels.cpu.recurrent_sizes import Scheduler, measure, reserve_size, useful_threads
from opforge.kernels.cpu.results import allocator, result_bytes
from opforge.ops.recurrent.cells import GRU_CELL, LSTM_CELL, Cell
from opforge.ops.recurrent.signature import Operands

_ABSENT = np.zeros(0)
_WEIGHTS = ("w_ih", "w_hh", "b_ih", "b_hh")
# The shares of a call that are remembered: one per thread count, or per reserve layout, in use.
_SHARINGS = 4


class _Pass:
    """What the forward and backward passes share: finding operands, and making the layouts that the kernels read."""

    def __init__(self, cell: Cell, call: Call) -> None:
        self.cell, self.attrs, self.unit = cell, call.attrs, processor.vector_unit()
        given, self.dtype = call.attrs["given"], call.inputs[0].dtype
        self.element = self.dtype.name
        self.variant = "gru_reset_before" if call.attrs.get("reset_after") is False else cell.name
        # An absent operand reads the placeholder that `operands` appends.
        self.positions = [given.index(name) if name in given else -1 for name in Operands._fields]
        sequences = (0, len(given) + 1)  # x and dy, which the kernels address by row and step
        self.to_copy = [
            position
            for position, x in enumerate(call.inputs)
            if position != self.positions[1]
            and not (x.flags.c_contiguous or (position in sequences and _has_plain_steps(x)))
        ]
        shapes = [tuple([int(size) for size in t.shape or ()]) for t in call.outputs[: self.result_count(call)]]
        self.allocators = [allocator(shape, self.dtype) for shape in shapes]
        self.most_threads = useful_threads(cell, Operands.of(call.inputs, given))
        self.sharings = PlanCache(_SHARINGS)

    def result_count(self, call: Call) -> int:
        return len(call.outputs)

    def laid_out(self, arrays: Sequence[Array]) -> list[Array]:
        result = [*arrays, _ABSENT]
        for position in self.to_copy:
            result[position] = np.ascontiguousarray(result[position])
        return result

    def share(self, key: Any, arrays: Sequence[Array], team: int, **options: Any) -> Any:
        operands = Operands.of(arrays, self.attrs["given"])
        sizes = measure(self.cell, operands, self.attrs, self.unit, min(team, self.most_threads), **options)
        return self.sharings.keep(key, (sizes, as_array(sizes), Scheduler(self.cell.name, sizes)))


class _Forward(_Pass):
    def __init__(self, cell: Cell, call: Call, saving: bool) -> None:
        super().__init__(cell, call)
        self.saving = saving
        self.padded_size = int((call.outputs[-1].shape or ())[0]) if call.attrs.get("padded") else None
        self.pack = kernel("recurrent_forward.pack", self.element, self.unit)
        self.forward = kernel("recurrent_forward.forward", self.variant, self.element, self.unit)
        weights = {position for position, name in enumerate(call.attrs["given"]) if name in _WEIGHTS}
        self.memo = call.memo if weights <= call.constants else None

    def result_count(self, call: Call) -> int:
        return 1 + len(self.cell.states)

    def __call__(self, *inputs: Array, into: Sequence[Array] | None = None) -> tuple[Array, ...]:
        arrays = self.laid_out(inputs)
        x, lengths, w_ih, w_hh, b_ih, b_hh, h0, c0 = [arrays[position] for position in self.positions]
        team = threads.get_num_threads() if self.most_threads > 1 else 1
        sizes, plan, scheduler = self.sharings.get(team) or self.share(team, arrays, team, saving=self.saving)
        schedule, real_steps = scheduler(None if lengths is _ABSENT else lengths)
        itemsize, parts = x.itemsize, sizes.directions * sizes.workers
        packed = None if self.memo is None else self.memo.get(self.unit)
        if packed is None:
            size = sizes.directions * sizes.packed_size * itemsize
            packed = workspace("weights", size) if self.memo is None else aligned_bytes(size)
            self.pack.run((plan, packed, w_ih, w_hh, b_ih, b_hh), min(team, self.most_threads), team)
            if self.memo is not None:
                self.memo[self.unit] = packed
        results = [allocate() for allocate in self.allocators] if into is None else list(into)
        y, h, c = results[0], results[1], results[len(self.allocators) - 1]
        if self.saving:
            if into is None and self.padded_size is None:
                results.append(result_bytes(reserve_size(sizes, real_steps) * itemsize).view(self.dtype))
            elif into is None:
                results.append(aligned_bytes((self.padded_size or 0) * itemsize, np.zeros).view(self.dtype))
            results[-1][:RESERVE_HEADER] = 0
            results[-1][:2] = self.unit.panel_bytes, sizes.groups
        scratch = workspace("scratch", parts * sizes.scratch_size * itemsize)
        self.forward.run((plan, schedule, packed, scratch, x, h0, c0, y, h, c, results[-1]), parts, team)
        return tuple(results)


class _Backward(_Pass):
    def __init__(self, cell: Cell, call: Call) -> None:
        super().__init__(cell, call)
        self.pack = kernel("recurrent_backward.pack", self.element, self.unit)
        self.backward = kernel("recurrent_backward.backward", self.variant, self.element, self.unit)
        self.finish = kernel("recurrent_backward.finish", self.element, self.unit)

    def __call__(self, *inputs: Array, into: Sequence[Array] | None = None) -> tuple[Array, ...]:
        given, arrays = self.attrs["given"], self.laid_out(inputs)
        x, lengths, w_ih, w_hh, *_ = [arrays[position] for position in self.positions]
        reserve, dy, dh, dc, *_ = arrays[len(given) :]
        team = threads.get_num_threads() if self.most_threads > 1 else 1

        def prepare(reserve: Array) -> Any:
            """None unless the reserve was written by these kernels and is long enough for these lengths."""
            panel, groups = reserve[:2].tolist() if len(reserve) >= RESERVE_HEADER else (0, 0)
            if panel != self.unit.panel_bytes or not 1 <= groups <= x.shape[1 - self.attrs["seq_axis"]]:
                return None
            key, options = (team, groups), {"saving": True, "backward_groups": int(groups), "y_strides": dy.strides}
            sizes, plan, scheduler = self.sharings.get(key) or self.share(key, arrays, team, **options)
            schedule, real_steps = scheduler(None if lengths is _ABSENT else lengths)
            return (sizes, plan, schedule, real_steps) if len(reserve) >= reserve_size(sizes, real_steps) else None

        prepared = prepare(reserve)
        if prepared is None:
            reserve = registry[f"{self.cell.name}_training"](*inputs[: len(given)], **self.attrs)[-1]
            prepared = prepare(reserve)
        if prepared is None:
            raise LengthError(f"{self.cell.name}: lengths were changed by another thread during the call")
        sizes, plan, schedule, real_steps = prepared
        itemsize, parts, helpers = x.itemsize, sizes.directions * sizes.workers, min(team, self.most_threads)
        packed = workspace("weights", sizes.directions * sizes.packed_size * itemsize)
        self.pack.run((plan, packed, w_ih, w_hh, _ABSENT, _ABSENT), helpers, team)
        results = [allocate() for allocate in self.allocators] if into is None else list(into)
        named = dict(zip([name for name in given if name != "lengths"], results, strict=True))
        scratch = workspace("scratch", parts * sizes.scratch_size * itemsize)
        second = workspace("steps", (sizes.directions - 1) * real_steps * sizes.features * itemsize)
        gradients = [named.get(name, _ABSENT) for name in ("h0", "c0", *_WEIGHTS)]
        operands = (plan, schedule, packed, scratch, reserve, dy, dh, dc, named["x"], second, *gradients)
        self.backward.run(operands, parts, team)
        self.finish.run(operands, helpers, team)
        return tuple(results)


def _has_plain_steps(x: Array) -> bool:
    """Whether each step's features are contiguous, and steps lie a whole number of elements apart."""
    return (x.shape[2] == 1 or x.strides[2] == x.itemsize) and not any(stride % x.itemsize for stride in x.strides[:2])


def _planner(cell: Cell, make: Callable[[Cell, Call], Runner]) -> Callable[[Call], Runner | str]:
    def plan(call: Call) -> Runner | str:
        x = call.inputs[0]
        if x.dtype not in (np.float32, np.float64):
            return f"{x.dtype} is computed in float32 by the public function"
        return "there is nothing to compute" if 0 in x.shape[:2] else make(cell, call)

    return plan


_inference, _training = (functools.partial(_Forward, saving=saving) for saving in (False, True))
plan_gru, plan_gru_training, plan_gru_backward = (
    _planner(GRU_CELL, make) for make in (_inference, _training, _Backward)
)
plan_lstm, plan_lstm_training, plan_lstm_backward = (
    _planner(LSTM_CELL, make) for make in (_inference, _training, _Backward)
)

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
