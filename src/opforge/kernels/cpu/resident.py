"""Running a `time_loop` on the resident schedule."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from opforge.compiler.llvm.moves import mover
from opforge.compiler.llvm.resident import kernel_text
from opforge.compiler.schedule.blocking import Machine
from opforge.compiler.schedule.resident import Schedule, schedules
from opforge.core import threads
from opforge.core.operator import Attrs, Operator
from opforge.core.plans import Call, PlanCache, Runner, choose_kernel, host_types, keeping
from opforge.core.types import Array
from opforge.kernels.cpu.resident_tables import Launch, launch_for
from opforge.kernels.cpu.runtime import memory
from opforge.kernels.cpu.runtime.cache import GENERATED
from opforge.kernels.cpu.runtime.launch import Kernel, kernel
from opforge.kernels.cpu.runtime.processor import host, vector_unit
from opforge.kernels.sweep_calls import SweepCall, error_for, known
from opforge.ops.loops.timed import TIME_LOOP_BACKWARD, TIME_LOOP_TRAINING, reached_inputs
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


@functools.lru_cache(maxsize=256)
def _kernel_of(schedule: Schedule) -> Kernel:
    return kernel(GENERATED, kernel_text(schedule))


class _Runner:
    """A call with known shapes and strides. All tilings are compiled at once, so that no later batch has to wait."""

    def __init__(self, call: Call) -> None:
        assert call.op is not None
        self.op, self.attrs, self.body = call.op, call.attrs, call.attrs["body"]
        self.count = len(self.body.graph.inputs)
        own = SweepCall(call.op, call.attrs, host_types(call.op, call.inputs, call.attrs), call.outputs)
        self.steps, self.symbols, self.literals = own.steps, own.symbols, own.literals
        self.schedules = schedules(own.sweep, own.fixed, call.attrs["reverse"], machine())
        self.kernels = {own: _kernel_of(own) for own in self.schedules}
        self.mover = kernel(GENERATED, mover(machine().vector_bytes))
        self.allocators = [memory.allocator(known(type), type.dtype, in_model=True) for type in call.outputs]
        self.layouts = own.layouts([x.strides for x in call.inputs])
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


def _raise_fault(workspace: Array, launch: Launch, problems: Sequence[str | None]) -> None:
    for part in range(launch.parts):
        if number := int(workspace[part * launch.part_bytes :][:4].view(np.int32)[0]):
            raise error_for(problems[number - 1])
