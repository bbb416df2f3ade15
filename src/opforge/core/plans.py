"""Running an operator on NumPy arrays: check once per call signature, choose an implementation, keep the plan."""

import functools
import math
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from opforge.core import first_use
from opforge.core.dtypes import as_dtype
from opforge.core.errors import ArgumentError, DTypeError, ShapeError
from opforge.core.operator import Attrs, Operator
from opforge.core.types import Array, TensorType

Runner: TypeAlias = Callable[..., Any]
R = TypeVar("R", bound=Runner)

# In one cache, and in all caches together.
MAX_PLANS = 2048
MAX_PLAN_BYTES = 32 << 20


class Call(NamedTuple):
    """What a kernel's planner is given. It returns a runner, or a string that says why it declines.

    The runner is called with arrays that have the dtypes, shapes and strides of `inputs`, followed by `out` if that is
    given, after inference and the value check have passed. It must not keep these arrays. `out` shares no memory with
    an input, except that with `in_place` it is the first input.

    A runner that keeps memory in proportion to its inputs says how much, through `keeping`.
    """

    inputs: Sequence[Array]
    outputs: tuple[TensorType, ...]
    attrs: Attrs
    out: Array | None = None
    in_place: bool = False
    # For a node of a compiled graph: which inputs never change, and a place to keep what is derived from them.
    constants: frozenset[int] = frozenset()
    memo: dict[Any, Any] | None = None
    # For a planner that serves several operators.
    op: Operator | None = None


def keeping(nbytes: int, runner: R) -> R:
    """`runner`, marked as keeping this many bytes alive. An object can instead have an `nbytes` attribute."""
    if nbytes:
        runner.nbytes = nbytes  # type: ignore[attr-defined]
    return runner


def kept_bytes(plan: Any) -> int:
    return int(getattr(plan, "nbytes", 0))


class PlanCache(dict[Any, Any]):
    """A dict bounded in entries, and together with all others in bytes.

    It starts afresh when full, which keeps a hit to a single lookup and needs no lock. A plan's bytes are counted once,
    when it is kept; what it derives later goes into a `PlanCache` of its own, and is counted there.
    """

    def __init__(self, capacity: int = MAX_PLANS) -> None:
        self.capacity, self.nbytes = capacity, 0
        _caches[id(self)] = self

    def keep(self, key: Any, plan: Any, nbytes: int | None = None) -> Any:
        """Return `plan`, and keep it if it fits. `nbytes` is for a plan that cannot state its size, such as a tuple."""
        nbytes = _key_bytes(key) + (kept_bytes(plan) if nbytes is None else nbytes)
        # A call that interrupts a first use may have gone without its kernel.
        if nbytes <= MAX_PLAN_BYTES and not first_use.is_underway():
            if len(self) >= self.capacity:
                self.clear()
            _make_room(nbytes)
            self.nbytes += nbytes
            self[key] = plan
        return plan

    def clear(self) -> None:
        self.nbytes = 0
        super().clear()


_caches: weakref.WeakValueDictionary[int, PlanCache] = weakref.WeakValueDictionary()
# It overstates, because caches that were emptied or dropped come off only at a recount.
_counted_bytes = 0


def _make_room(nbytes: int) -> None:
    global _counted_bytes
    if _counted_bytes + nbytes > MAX_PLAN_BYTES:
        caches = [cache for reference in _caches.valuerefs() if (cache := reference()) is not None]
        _counted_bytes = sum(cache.nbytes for cache in caches)
        # The largest go first. Leaving half free makes recounts rare.
        for cache in sorted(caches, key=kept_bytes, reverse=True):
            if _counted_bytes + nbytes <= MAX_PLAN_BYTES // 2:
                break
            _counted_bytes -= cache.nbytes
            cache.clear()
    _counted_bytes += nbytes


def _key_bytes(key: Any) -> int:
    """Attributes are part of a key, and a user's can be of any size."""
    if isinstance(key, tuple):
        return sys.getsizeof(key) + sum(map(_key_bytes, key))
    return sys.getsizeof(key) if isinstance(key, int | float | str | bytes | frozenset) else 0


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
        return keeping(kept_bytes(native), lambda *arrays: native(*_native_order(arrays)))
    runner = choose_kernel(op, Call(inputs, outputs, attrs, constants=constants, memo=memo))
    return with_value_check(op, reference_runner(op, attrs, outputs) if isinstance(runner, str) else runner, attrs)


def choose_kernel(op: Operator, call: Call) -> Runner | str:
    """The kernel's runner, or why there is none."""
    if op.kernel is None:
        return "the operator has no kernel"
    module, _, planner = op.kernel.partition(":")
    try:
        chosen: Runner | str = getattr(first_use.module(module), planner)(call._replace(op=op))
    except first_use.Unfinished as reason:
        return str(reason)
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

    return keeping(kept_bytes(runner), checked)


_plans_into = PlanCache()


def run_into(op: Operator, inputs: Sequence[Array], attrs: Attrs, out: Array) -> None:
    """Run `op` and store its result in `out`, which may overlap the inputs in any way."""
    if not out.flags.writeable:
        raise ArgumentError(f"{op.label}: out must be writable, got a read-only array")
    overlaps = [np.may_share_memory(x, out) for x in inputs]
    in_place = overlaps[0] and _same_view(inputs[0], out)
    direct = not any(overlaps[in_place:])
    layouts = [(x.shape, x.dtype, x.strides) for x in (*inputs, out)]
    key = (op, *attrs.values(), op.exact_attrs(attrs), in_place, direct, *layouts)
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
    return keeping(kept_bytes(fresh), lambda *arrays: np.copyto(arrays[-1], fresh(*arrays[:-1])))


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
