"""A call of a `time_loop` operator as a sweep over arrays, on any device."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from opforge.compiler.analysis.sweeps import Group, Sweep, backward_sweep, forward_sweep
from opforge.compiler.schedule.tiling import fixed_symbols
from opforge.core import dims
from opforge.core.errors import ArgumentError, BoundsError
from opforge.core.operator import Attrs, Operator
from opforge.core.replay import bind_sizes
from opforge.core.types import Array, TensorType, contiguous_strides
from opforge.ops.loops import LoopBody
from opforge.ops.loops.timed import TIME_LOOP_BACKWARD, TIME_LOOP_TRAINING, saved_offsets, step_types


class Layout(NamedTuple):
    """A view of the kernel's array number `position`, in bytes."""

    position: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def with_first(self, axis: int) -> "Layout":
        order = sorted(range(len(self.shape)), key=lambda dim: dim != axis % len(self.shape))
        return self._replace(
            shape=tuple([self.shape[d] for d in order]), strides=tuple([self.strides[d] for d in order])
        )


class SweepCall:
    """A kernel's arrays are the inputs, the outputs, and the `literals`. `rewrite` may change a backward sweep."""

    def __init__(
        self,
        op: Operator,
        attrs: Attrs,
        inputs: Sequence[TensorType],
        outputs: Sequence[TensorType],
        rewrite: Callable[[Sweep], Sweep] = lambda sweep: sweep,
    ) -> None:
        self.op, self.attrs, self.inputs, self.outputs = op, attrs, inputs, outputs
        self.body: LoopBody = attrs["body"]
        self.count = len(self.body.graph.inputs)
        steps, self.types = step_types(inputs[: self.count], self.body, attrs["axes"])
        # The types replace the body's symbols only where those leave a broadcast undecided.
        types = tuple(self.types) if forward_sweep(self.body, False, None).links.is_ambiguous else None
        if op is TIME_LOOP_BACKWARD:
            self.sweep = rewrite(backward_sweep(self.body, attrs["given"], attrs["wanted"], types))
        else:
            self.sweep = forward_sweep(self.body, op is TIME_LOOP_TRAINING, types)
        self.steps = int(steps)
        self.symbols = {name: known(self.types[i])[axis] for name, (i, axis) in self.sweep.sources.items()}
        self.fixed = tuple([(name, self.symbols[name]) for name in fixed_symbols(self.sweep)])

    @functools.cached_property
    def literals(self) -> list[Array]:
        found = []
        for value in [port.value for port in self.sweep.ports if port.group == "literal"]:
            if value.producer is None:
                assert value.constant is not None
                found.append(value.constant)
            else:
                attrs = {name: dims.substitute(attr, self.symbols) for name, attr in value.producer.attrs.items()}
                found.append(np.asarray(value.producer.operator.reference(**attrs)))
        return found

    def layouts(self, strides: Sequence[tuple[int, ...]]) -> dict[tuple[Group, int], Layout]:
        """For each group and position of a port, where its array lies, with time first. `strides` are the inputs'."""
        body, axes, inputs = self.body, self.attrs["axes"], len(self.inputs)
        found = [Layout(i, 0, known(type), strides[i]) for i, type in enumerate(self.inputs)]
        found += [_contiguous(inputs + i, 0, type) for i, type in enumerate(self.outputs)]
        layouts: dict[tuple[Group, int], Layout] = {
            ("literal", i): Layout(len(found) + i, 0, x.shape, x.strides) for i, x in enumerate(self.literals)
        }
        of_operands = dict(zip(range(body.states, body.states + body.sequences), axes, strict=False))
        of_results = dict(enumerate(axes[body.sequences :], body.states))

        def add(group: Group, flags: Sequence[bool], first: int, time_axes: dict[int, int]) -> None:
            for layout, i in zip(found[first:], [i for i, flag in enumerate(flags) if flag], strict=False):
                layouts[group, i] = layout.with_first(time_axes[i]) if i in time_axes else layout

        add("operand", [True] * self.count, 0, of_operands)
        if self.op is TIME_LOOP_BACKWARD:
            add("cotangent", self.attrs["given"], self.count + 1, of_results)
            add("gradient", self.attrs["wanted"], inputs, of_operands)
        else:
            add("result", [True] * len(body.graph.outputs), inputs, of_results)
        saved = body.saved_types(self.steps, bind_sizes(body.graph, [type.shape for type in self.types]))
        at = self.count if self.op is TIME_LOOP_BACKWARD else len(found) - 1
        for i, (type, offset) in enumerate(zip(saved, saved_offsets(saved), strict=False)):
            layouts["saved", i] = _saved_layout(at, int(offset), type)
        return layouts


def _contiguous(position: int, offset: int, type: TensorType) -> Layout:
    return Layout(position, offset, known(type), contiguous_strides(known(type), type.dtype.itemsize))


def _saved_layout(position: int, offset: int, type: TensorType) -> Layout:
    """Where a row has only two or three numbers, the rows lie side by side, so that they move as vectors."""
    shape = known(type)
    if not 1 < math.prod(shape[2:]) < 4:
        return _contiguous(position, offset, type)
    step, *others, row = contiguous_strides((shape[0], *shape[2:], shape[1]), type.dtype.itemsize)
    return Layout(position, offset, shape, (step, row, *others))


def known(type: TensorType) -> tuple[int, ...]:
    return tuple(map(int, type.shape or ()))


def error_for(problem: str | None) -> Exception:
    """For one of a tile program's `problems`."""
    return BoundsError("take: an index in a step is outside its axis") if problem is None else ArgumentError(problem)
