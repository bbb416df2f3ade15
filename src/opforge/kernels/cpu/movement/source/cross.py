"""The kernel behind `cross`. Its arrays are the plan, a, b and the result."""

from collections.abc import Callable
from typing import Any

from opforge.kernels.cpu.layouts import Crossing
from opforge.kernels.cpu.runtime.source.loops import offsets, share_lines
from opforge.kernels.cpu.runtime.source.vectors import argument, fields, inline, integers

_read_plan = fields(Crossing)
_PLAN_FIELDS = len(Crossing._fields)


def cross(element: str, steps: tuple[int, int, int] | None, interleaved: bool) -> Callable[..., None]:
    """`steps` are the strides along a line of a, b and the result, where knowing them lets LLVM vectorise the loop.

    Products are not fused with the difference, so that `cross(a, a)` is exactly 0.
    """
    data = argument(element)
    fixed, (step_a, step_b, step_out) = steps is not None, steps or (0, 0, 0)

    @inline
    def one_line(plan: Any, a: Any, b: Any, out: Any, begin: int, end: int) -> None:
        along_a, along_b, along_out = (step_a, step_b, step_out) if fixed else (plan.line_a, plan.line_b, plan.line_out)
        in_a, in_b, in_out = (1, 1, 1) if interleaved else (plan.component_a, plan.component_b, plan.component_out)
        for index in range(begin, end):
            u, v, w = a + index * along_a, b + index * along_b, out + index * along_out
            u0, u1, u2, v0, v1, v2 = u[0], u[in_a], u[2 * in_a], v[0], v[in_b], v[2 * in_b]
            w[0], w[in_out], w[2 * in_out] = u1 * v2 - u2 * v1, u2 * v0 - u0 * v2, u0 * v1 - u1 * v0

    def work(arrays: Any, part: int, parts: int) -> None:
        description = integers(arrays, 0)
        plan = _read_plan(description)
        a, b, out = data(arrays, 1), data(arrays, 2), data(arrays, 3)
        first, last, begin, end = share_lines(plan.lines, plan.line, part, parts)
        for line in range(first, last):
            at_a, at_b, at_out = offsets(description + _PLAN_FIELDS, plan.outer, line)
            one_line(plan, a + at_a, b + at_b, out + at_out, begin, end)

    return work
