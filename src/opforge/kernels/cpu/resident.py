"""Running a `time_loop` on the resident schedule."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opforge.compiler.llvm.moves import mover
from opforge.compiler.llvm.resident import kernel_text
from opforge.compiler.schedule.blocking import Machine
from opforge.compiler.schedule.resident import Schedule, schedules
from opforge.compiler.schedule.tiling import fixed_symbols
from opforge.compiler.sweeps import Sweep, backward_sweep, forward_sweep
from opforge.core import dims, threads
from opforge.core.errors import ArgumentError, BoundsError
from opforge.core.graph import Value
from opforge.core.operator import Attrs, Operator
from opforge.core.plans import Call, PlanCache, Runner, choose_kernel, host_types, keeping
from opforge.core.replay import bind_sizes
from opforge.core.types import Array, TensorType
from opforge.kernels.cpu.resident_tables import Launch, Layout, launch_for
from opforge.kernels.cpu.runtime import memory
from opforge.kernels.cpu.runtime.cache import GENERATED
from opforge.kernels.cpu.runtime.launch import Kernel, kernel
from opforge.kernels.cpu.runtime.processor import host, vector_unit
from opforge.ops.loops import LoopBody
from opforge.ops.loops.timed import TIME_LOOP_BACKWARD, TIME_LOOP_TRAINING, reached_inputs, saved_offsets, step_types
from opforge.transforms.refusals import Unfusable


def plan(call: Call) -> Runner | str:
    if any(0 in x.shape for x in call.inputs[: len(call.attrs["body"].graph.inputs)]):
        return "an operand is empty"
    try:
        runner = _Runner(call)
    except Unfusable as reason:
        return reason.cause
    return keeping(sum(literal.nbytes for literal in runner.literals), runner)


_plans = PlanCache()


def run_into(op: Operator, inputs: Sequence[Array], attrs: Attrs, outputs: Sequence[Array]) -> None:
    """Store the results in contiguous arrays that the caller owns."""
    key = (op, *attrs.values(), *[(x.shape, x.dtype, x.strides) for x in inputs])
    if (runner := _plans.get(key)) is None:
        types = op.output_types(host_types(op, inputs, attrs), attrs)
        runner = _plans.keep(key, choose_kernel(op, Call(inputs, types, attrs)))
    results = op.reference(*inputs, **attrs) if isinstance(runner, str) else runner.fill(inputs, outputs)
    for out, result in zip(outputs, results, strict=True):
        if result is not out:
            out[...] = result


def machine() -> Machine:
    size = vector_unit().register_bytes
    return Machine(size, 16 if host().is_x86 and size < 64 else 32)


def sweep_for(op: Operator, attrs: Attrs, types: Sequence[TensorType]) -> Sweep:
    """`types` are those of a step. They replace the body's symbols only where those leave a broadcast undecided."""
    body = attrs["body"]
    fixed = tuple(types) if forward_sweep(body, False, None).links.is_ambiguous else None
    if op is TIME_LOOP_BACKWARD:
        return backward_sweep(body, attrs["given"], attrs["wanted"], fixed)
    return forward_sweep(body, op is TIME_LOOP_TRAINING, fixed)


@functools.lru_cache(maxsize=256)
def _kernel_of(schedule: Schedule) -> Kernel:
    return kernel(GENERATED, kernel_text(schedule))


class _Runner:
    """A call with known shapes and strides. All tilings are compiled at once, so that no later batch has to wait."""

    def __init__(self, call: Call) -> None:
        assert call.op is not None
        self.op, self.attrs, self.body = call.op, call.attrs, call.attrs["body"]
        self.count = len(self.body.graph.inputs)
        steps, types = step_types(
            host_types(call.op, call.inputs[: self.count], call.attrs), self.body, call.attrs["axes"]
        )
        self.steps, self.sweep = int(steps), sweep_for(call.op, call.attrs, types)
        self.symbols = {name: _shape(types[i])[axis] for name, (i, axis) in self.sweep.sources.items()}
        fixed = tuple([(name, self.symbols[name]) for name in fixed_symbols(self.sweep)])
        self.schedules = schedules(self.sweep, fixed, call.attrs["reverse"], machine())
        self.kernels, self.mover = {own: _kernel_of(own) for own in self.schedules}, kernel(GENERATED, mover())
        self.literals = [self._literal(port.value) for port in self.sweep.ports if port.group == "literal"]
        self.allocators = [memory.allocator(_shape(type), type.dtype, in_model=True) for type in call.outputs]
        self.layouts = self._layouts(call, types)
        self.launches: dict[int, Launch] = {}
        given = call.attrs.get("given", ())
        seeded = reached_inputs(self.body, given)[: self.body.states] if given else ()
        self.starts_from_zeros = any(is_seeded and not flag for is_seeded, flag in zip(seeded, given, strict=False))

    def __call__(self, *inputs: Array) -> Sequence[Array]:
        return self.fill(inputs, [allocate() for allocate in self.allocators])

    def fill(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Sequence[Array]:
        if self.op is TIME_LOOP_BACKWARD and not (inputs[self.count].size and inputs[self.count][0]):
            inputs = self._with_saved(inputs)
            if not inputs[self.count][0]:
                return self._by_steps(inputs)
        count = threads.get_num_threads()
        if (launch := self.launches.get(count)) is None:
            launch = launch_for(self.schedules, self.layouts, self.symbols, self.steps, count, self.mover.entry)
            self.launches[count] = launch
        workspace, arrays = (
            memory.workspace("resident", launch.parts * launch.part_bytes),
            [*inputs, *outputs, *self.literals],
        )
        for position in launch.shared:
            arrays[position] = np.zeros((launch.parts, *arrays[position].shape), arrays[position].dtype)
        self.kernels[launch.schedule].run((launch.table, workspace, *arrays), launch.parts, count)
        for position in launch.shared:
            arrays[position].sum(0, out=outputs[position - len(inputs)])
        if problems := launch.schedule.program.problems:
            _raise_fault(workspace, launch, problems)
        if self.op is TIME_LOOP_TRAINING:
            outputs[-1][0] = 1
        if self.starts_from_zeros and not self._is_finite(outputs):
            # The kernel starts an unused state's cotangent as zeros, where the plain loop has none to turn into NaN.
            return self._by_steps(inputs)
        return tuple(outputs)

    def _by_steps(self, inputs: Sequence[Array]) -> Sequence[Array]:
        results: Sequence[Array] = self.op.reference(*inputs, **self.attrs)
        return results

    def _with_saved(self, inputs: Sequence[Array]) -> list[Array]:
        """The forward pass ran on no kernel, or kept nothing."""
        operands, attrs = inputs[: self.count], {name: self.attrs[name] for name in ("body", "axes", "reverse")}
        return [*operands, TIME_LOOP_TRAINING(*operands, **attrs)[-1], *inputs[self.count + 1 :]]

    def _is_finite(self, gradients: Sequence[Array]) -> bool:
        """Zeros for a cotangent last for at most one step for each state."""
        body, wanted = self.body, [i for i, want in enumerate(self.attrs["wanted"]) if want]
        last = slice(body.states) if self.attrs["reverse"] else slice(-body.states, None)
        for i, gradient in zip(wanted, gradients, strict=True):
            if body.states <= i < body.states + body.sequences:
                gradient = gradient[(slice(None),) * (self.attrs["axes"][i - body.states] % gradient.ndim) + (last,)]
            if math.isnan(gradient.min()):
                return False
        return True

    def _literal(self, value: Value) -> Array:
        if value.producer is None:
            assert value.constant is not None
            return value.constant
        attrs = {name: dims.substitute(attr, self.symbols) for name, attr in value.producer.attrs.items()}
        return np.asarray(value.producer.operator.reference(**attrs))

    def _layouts(self, call: Call, types: Sequence[TensorType]) -> dict[Any, Layout]:
        """For each group and position of a port, where its array lies among the inputs, outputs and literals."""
        body: LoopBody = self.body
        axes, inputs = call.attrs["axes"], call.inputs
        found = [Layout(i, 0, x.shape, x.strides) for i, x in enumerate(inputs)]
        found += [_contiguous(len(inputs) + i, 0, type) for i, type in enumerate(call.outputs)]
        layouts = {("literal", i): Layout(len(found) + i, 0, x.shape, x.strides) for i, x in enumerate(self.literals)}
        of_operands = dict(zip(range(body.states, body.states + body.sequences), axes, strict=False))
        of_results = dict(enumerate(axes[body.sequences :], body.states))

        def add(group: str, flags: Sequence[bool], first: int, time_axes: dict[int, int]) -> None:
            for layout, i in zip(found[first:], [i for i, flag in enumerate(flags) if flag], strict=False):
                layouts[group, i] = layout.with_first(time_axes[i]) if i in time_axes else layout

        add("operand", [True] * self.count, 0, of_operands)
        if call.op is TIME_LOOP_BACKWARD:
            add("cotangent", call.attrs["given"], self.count + 1, of_results)
            add("gradient", call.attrs["wanted"], len(inputs), of_operands)
        else:
            add("result", [True] * len(body.graph.outputs), len(inputs), of_results)
        saved = body.saved_types(self.steps, bind_sizes(body.graph, [type.shape for type in types]))
        at = self.count if call.op is TIME_LOOP_BACKWARD else len(found) - 1
        for i, (type, offset) in enumerate(zip(saved, saved_offsets(saved), strict=False)):
            layouts["saved", i] = _contiguous(at, int(offset), type)
        return layouts


def _contiguous(position: int, offset: int, type: TensorType) -> Layout:
    return Layout(position, offset, _shape(type), memory.contiguous_strides(_shape(type), type.dtype.itemsize))


def _shape(type: TensorType) -> tuple[int, ...]:
    return tuple(map(int, type.shape or ()))


def _raise_fault(workspace: Array, launch: Launch, problems: Sequence[str | None]) -> None:
    for part in range(launch.parts):
        if number := int(workspace[part * launch.part_bytes :][:4].view(np.int32)[0]):
            problem = problems[number - 1]
            raise (
                BoundsError("take: an index in a step is outside its axis")
                if problem is None
                else ArgumentError(problem)
            )
