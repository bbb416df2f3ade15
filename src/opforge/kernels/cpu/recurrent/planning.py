"""Planning recurrent layers on arrays, forward and backward."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opforge.compiler.staged.program import program_for
from opforge.core import plans, threads
from opforge.core.errors import LengthError
from opforge.core.operator import Attrs, Operator
from opforge.core.plans import Call, PlanCache, Runner
from opforge.core.replay import rebuild
from opforge.core.types import Array, TensorType
from opforge.kernels.cpu.recurrent.passes import BackwardPass, ForwardPass, Geometry
from opforge.kernels.cpu.runtime.memory import aligned_bytes, allocator
from opforge.ops.recurrent.cell import Cell
from opforge.ops.recurrent.custom import ROWS
from opforge.ops.recurrent.layer import LayerOperator
from opforge.ops.recurrent.quantized import column_scales_name, plain_layer, scales_name
from opforge.ops.recurrent.signature import MARKS, named
from opforge.transforms.column_scales import with_column_scales
from opforge.transforms.refusals import FEWER_PIECES, Unfusable, warn_once


class _Runner:
    """What both passes share: finding the operands, and bringing them into a layout that the kernels read."""

    def __init__(self, cell: Cell, call: Call, result_count: int, sequence: int) -> None:
        """`sequence` is the position of x or dy, which the kernels address by row and step."""
        given, attrs, self.dtype = call.attrs["given"], call.attrs, call.inputs[0].dtype
        self.int8 = tuple([k for k, name in enumerate(cell.weights) if scales_name(name) in given])
        sources = (*cell.weights, *[scales_name(cell.weights[k]) for k in self.int8])
        # An absent operand reads the None that `laid_out` appends.
        (self.lengths, self.resets), self.states, self.weights = (
            [given.index(name) if name in given else -1 for name in names] for names in (MARKS, cell.states, sources)
        )

        def is_readable(position: int, x: Array) -> bool:
            if position in self.weights:
                return bool(x[0].flags.c_contiguous) if x.ndim > 1 else True
            # The schedule copies the lengths, and the backward pass finds x in the saved values.
            if position == self.lengths or (position == 0 and sequence != 0):
                return True
            return x.flags.c_contiguous or (position == sequence and _has_plain_steps(x))

        self.to_copy = [position for position, x in enumerate(call.inputs) if not is_readable(position, x)]
        shapes = [tuple([int(size) for size in t.shape or ()]) for t in call.outputs[:result_count]]
        self.allocators = [allocator(shape, self.dtype, call.memo is not None) for shape in shapes]
        x, order = call.inputs[sequence], 1 if attrs["seq_axis"] else -1
        strides = (
            [x.shape[1] * x.shape[2], x.shape[2]] if sequence in self.to_copy else [s // x.itemsize for s in x.strides]
        )
        (rows, steps), (row_stride, step_stride) = x.shape[:2][::order], strides[:2][::order]
        self.directions = len(call.inputs[max(*self.states, *self.weights, 0)])
        absent = sum(1 << k for k, position in enumerate(self.states) if position < 0)
        how = (order < 0, attrs["reverse"], "resets" in given, absent)
        self.shape = Geometry(
            rows, steps, self.directions, *how, (row_stride, step_stride), attrs.get("products") == "bfloat16"
        )

    def laid_out(self, arrays: Sequence[Array]) -> list[Any]:
        result: list[Any] = [*arrays, None]
        for position in self.to_copy:
            result[position] = np.ascontiguousarray(result[position])
        return result

    def by_direction(self, arrays: list[Array]) -> list[Array]:
        """A weight with one number for each direction is sliced, since an element of it would be a copy."""
        return arrays if self.directions == 1 else [*arrays, *[array[1:] for array in arrays]]


class _Forward(_Runner):
    def __init__(self, name: str, cell: Cell, call: Call, saving: bool) -> None:
        super().__init__(cell, call, 1 + cell.carries, 0)
        self.padded_size = int((call.outputs[-1].shape or ())[0]) if call.attrs.get("padded") else None
        memo = call.memo if call.constants.issuperset(self.weights) else None
        self.run = ForwardPass(name, cell, self.shape, saving=saving, int8=self.int8, memo=memo)

    def __call__(self, *inputs: Array, into: Sequence[Array] | None = None) -> tuple[Array, ...]:
        arrays, saved = self.laid_out(inputs), None
        if into is None:
            results = [allocate() for allocate in self.allocators]
            if self.padded_size is not None:
                saved = aligned_bytes(self.padded_size * self.dtype.itemsize, np.zeros).view(self.dtype)
        else:
            results = list(into)
            saved = results.pop() if self.run.saving else None
        take = arrays.__getitem__
        weights = self.by_direction(list(map(take, self.weights)))
        operands = (arrays[0], results[0], *map(take, self.states), *results[1:], *weights)
        saved = self.run(threads.get_num_threads(), arrays[self.lengths], arrays[self.resets], operands, saved)
        return tuple(results) if saved is None else (*results, saved)


class _Backward(_Runner):
    def __init__(self, op: LayerOperator, cell: Cell, call: Call) -> None:
        self.layer, self.attrs, self.count = op.layer, call.attrs, len(call.attrs["given"])
        super().__init__(cell, call, len(call.outputs), self.count + 1)
        self.run = BackwardPass(op.layer.name, cell, self.shape)
        names = [name for name in call.attrs["given"] if name not in MARKS]
        self.of_states, self.of_weights = (
            [names.index(name) if name in names else -1 for name in wanted] for wanted in (cell.states, cell.weights)
        )

    def __call__(self, *inputs: Array, into: Sequence[Array] | None = None) -> tuple[Array, ...]:
        arrays = self.laid_out(inputs)
        saved, dy, *dstates = arrays[self.count : -1]
        results = [allocate() for allocate in self.allocators] if into is None else list(into)
        weights = self.by_direction([arrays[position] for position in self.weights])
        initial = [None if position < 0 else results[position] for position in self.of_states]
        gradients = self.by_direction([results[position] for position in self.of_weights])
        marks = arrays[self.lengths], arrays[self.resets]
        given = (threads.get_num_threads(), *marks, (results[0], dy, *dstates, *initial, *weights, *gradients))
        if self.run(*given, saved) or self.run(*given, self.layer.training(*inputs[: self.count], **self.attrs)[-1]):
            return tuple(results)
        raise LengthError(f"{self.layer.name}: lengths were changed by another thread during the call")


def _has_plain_steps(x: Array) -> bool:
    """Whether each step's features are contiguous, and steps lie a whole number of elements apart."""
    return (x.shape[2] == 1 or x.strides[2] == x.itemsize) and not any(stride % x.itemsize for stride in x.strides[:2])


def plan(call: Call) -> Runner | str:
    op = call.op
    assert isinstance(op, LayerOperator)
    if call.inputs[0].dtype not in (np.float32, np.float64):
        return f"{call.inputs[0].dtype} is computed in float32 by the public function"
    cell = _fused(op, op.layer.cell(named(call.inputs, call.attrs["given"]), call.attrs), call)
    if isinstance(cell, str):
        return cell
    return (
        _Backward(op, cell, call)
        if op.role == "backward"
        else _Forward(op.layer.name, cell, call, op.role == "training")
    )


def plan_int8(call: Call) -> Runner | str:
    if call.inputs[0].dtype != np.float32:
        return "bytes are multiplied only in float32"
    op, attrs = plain_layer(**call.attrs)
    plain = op.layer.cell(named(call.inputs, attrs["given"]), attrs)
    scaled = tuple([name for name in plain.weights if column_scales_name(name) in call.attrs["given"]])
    cell = _fused(op, with_column_scales(plain, scaled) if scaled else plain, call)
    return cell if isinstance(cell, str) else _Forward(op.layer.name, cell, call, False)


def _fused(op: LayerOperator, cell: Cell, call: Call) -> Cell | str:
    if 0 in call.inputs[0].shape[:2]:
        return "there is nothing to compute"
    cell = _at_sizes(cell, call)
    if isinstance(reason := program_for(cell), str):
        warn_once(cell, f"{op.label}: the step", Unfusable(reason, FEWER_PIECES))
        return reason
    return cell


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
    """Run a recurrent operator into C-contiguous buffers that a framework owns. Training needs `padded`."""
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
