"""Running an operator on NumPy arrays: check once per call signature, choose an implementation, keep the plan."""

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opforge.core.dtypes import as_dtype
from opforge.core.errors import ArgumentError, DTypeError, ShapeError
from opforge.core.operator import Attrs, Operator
from opforge.core.types import Array, TensorType

Runner: TypeAlias = Callable[..., Any]

MAX_PLANS = 2048


class Call(NamedTuple):
    """What a kernel's planner is given. It returns a runner, or a string that says why it declines.

    The runner is called with arrays that have the dtypes, shapes and strides of `inputs`, followed by `out` if that is
    given, after inference and the value check have passed. It must not keep these arrays. `out` shares no memory with
    an input, except that with `in_place` it is the first input.
    """

    inputs: Sequence[Array]
    outputs: tuple[TensorType, ...]
    attrs: Attrs
    out: Array | None = None
    in_place: bool = False
    # For a node of a compiled graph: which inputs never change, and a place to keep what is derived from them.
    constants: frozenset[int] = frozenset()
    memo: dict[Any, Any] | None = None


class PlanCache(dict[Any, Any]):
    """A bounded dict. It starts afresh when full, which keeps a hit to a single lookup and needs no lock."""

    def __init__(self, capacity: int = MAX_PLANS) -> None:
        self.capacity = capacity

    def keep(self, key: Any, plan: Any) -> Any:
        if len(self) >= self.capacity:
            self.clear()
        self[key] = plan
        return plan


def host_types(op: Operator, inputs: Sequence[Array], attrs: Attrs) -> list[TensorType]:
    types = []
    for position, x in enumerate(inputs):
        try:
            types.append(TensorType(x.dtype, x.shape))
        except DTypeError as error:
            raise DTypeError(f"{op.label}: {op.input_names(attrs, len(inputs))[position]}: {error}") from None
    return types


def run_reference(op: Operator, inputs: Sequence[Array], attrs: Attrs) -> Any:
    """The operator's plain NumPy meaning, on inputs that inference has accepted."""
    if op.check_values is not None:
        op.check_values(*inputs, **attrs)
    return _as_arrays(op, op.reference(*inputs, **attrs))


def plan(
    op: Operator,
    inputs: Sequence[Array],
    attrs: Attrs,
    constants: frozenset[int] = frozenset(),
    memo: dict[Any, Any] | None = None,
) -> Runner:
    """A function that runs `op` on arrays laid out as `inputs`."""
    outputs = op.output_types(host_types(op, inputs, attrs), attrs)
    if not all(x.dtype.isnative for x in inputs):
        native = plan(op, _native_order(inputs), attrs)
        return lambda *arrays: native(*_native_order(arrays))
    runner = choose_kernel(op, Call(inputs, outputs, attrs, constants=constants, memo=memo))
    return with_value_check(op, reference_runner(op, attrs, outputs) if isinstance(runner, str) else runner, attrs)


def choose_kernel(op: Operator, call: Call) -> Runner | str:
    """The kernel's runner, or why there is none."""
    if op.kernel is None:
        return "the operator has no kernel"
    module, _, planner = op.kernel.partition(":")
    chosen: Runner | str = getattr(importlib.import_module(module), planner)(call)
    return chosen


def reference_runner(op: Operator, attrs: Attrs, outputs: Sequence[TensorType]) -> Runner:
    reference = functools.partial(op.reference, **attrs) if attrs else op.reference
    if not op.multiple and outputs[0].shape:
        return reference
    return lambda *arrays: _as_arrays(op, reference(*arrays))


def with_value_check(op: Operator, runner: Runner, attrs: Attrs) -> Runner:
    if op.check_values is None:
        return runner
    check = functools.partial(op.check_values, **attrs)

    def checked(*arrays: Array) -> Any:
        check(*arrays)
        return runner(*arrays)

    return checked


_plans_into = PlanCache()


def run_into(op: Operator, inputs: Sequence[Array], attrs: Attrs, out: Array) -> None:
    """Run `op` and store its result in `out`, which may overlap the inputs in any way."""
    if not out.flags.writeable:
        raise ArgumentError(f"{op.label}: out must be writable, got a read-only array")
    overlaps = [np.may_share_memory(x, out) for x in inputs]
    in_place = overlaps[0] and _same_view(inputs[0], out)
    direct = not any(overlaps[in_place:])
    key = (op, *attrs.values(), in_place, direct, *[(x.shape, x.dtype, x.strides) for x in (*inputs, out)])
    runner = _plans_into.get(key) or _plans_into.keep(key, _plan_into(op, inputs, attrs, out, in_place, direct))
    if op.check_values is not None:
        op.check_values(*inputs, **attrs)
    runner(*inputs, out)


def check_out(op: Operator, result: TensorType, out: TensorType) -> None:
    if out != result:
        error = DTypeError if out.dtype != result.dtype else ShapeError
        raise error(f"{op.label}: out must be {result}, the type of the result, got {out}")


def _plan_into(op: Operator, inputs: Sequence[Array], attrs: Attrs, out: Array, in_place: bool, direct: bool) -> Runner:
    outputs = op.output_types(host_types(op, inputs, attrs), attrs)
    check_out(op, outputs[0], TensorType(out.dtype, out.shape))
    if _may_overlap_itself(out):
        raise ArgumentError(f"{op.label}: elements of out overlap each other (strides {out.strides})")
    if direct and all(x.dtype.isnative for x in (*inputs, out)):
        runner = choose_kernel(op, Call(inputs, outputs, attrs, out, in_place))
        if not isinstance(runner, str):
            return runner
    fresh = plan(op, inputs, attrs)
    return lambda *arrays: np.copyto(arrays[-1], fresh(*arrays[:-1]))


def _same_view(a: Array, b: Array) -> bool:
    return a is b or (a.ctypes.data == b.ctypes.data and (a.shape, a.strides, a.dtype) == (b.shape, b.strides, b.dtype))


def _may_overlap_itself(x: Array) -> bool:
    reach = x.itemsize
    for stride, size in sorted((abs(stride), size) for stride, size in zip(x.strides, x.shape, strict=True)):
        if size > 1 and stride < reach:
            return math.prod(x.shape) > 0
        reach += stride * (size - 1)
    return False


def _native_order(arrays: Sequence[Array]) -> list[Array]:
    return [x if x.dtype.isnative else x.astype(as_dtype(x.dtype), order="C") for x in arrays]


def _as_arrays(op: Operator, result: Any) -> Any:
    """NumPy returns scalars for rank 0; operators return arrays."""
    return tuple(map(np.asarray, result)) if op.multiple else np.asarray(result)
