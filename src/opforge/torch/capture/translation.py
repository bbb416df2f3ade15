"""From the ATen calls of a step to a cell.

Calls that depend on `x` or the state become our operators. Those on weights alone stay with PyTorch, which repeats them
once per call and differentiates them, so a parameter can be used through any function at all.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from opforge import ops
from opforge.arrays.torch import internals
from opforge.arrays.torch.buffers import numpy_dtype
from opforge.compiler.staged.hoisting import BY_ROWS, ONE_DTYPE, Hoisted, hoist
from opforge.core.dtypes import DType, is_half
from opforge.core.errors import OpforgeError
from opforge.core.graph import Value
from opforge.core.tracing import Trace
from opforge.core.types import Tensor, TensorType
from opforge.ops.reshape import with_shape
from opforge.torch.capture.aten import ARITHMETIC, FACTORIES, LOGIC
from opforge.torch.capture.step import Call, Ref, Step
from opforge.transforms.refusals import AS_A_STATE, DRAW_BEFORE, USE_WHERE, WITH_DETACH, Unfusable, unknown_operator

_RESHAPES = ("_unsafe_view", "alias", "squeeze", "unsqueeze", "view")
_SPLITS = ("split", "split_with_sizes", "unbind", "unsafe_split", "unsafe_split_with_sizes")
# The kernels read a weight through these in place.
_FREE_VIEWS = ("expand", "permute", "t", "transpose")
_COUNTING = ("_to_copy", "add", "mul", "neg", "rsub", "sub", "sum", "where")
_OUT_OF_PLACE = "use the form that returns a new tensor"


class Translation(NamedTuple):
    """The `step` keeps only the calls that compute the `weights`, the hoisted graph's inputs after the states.

    Usually nothing is computed, and `picks` are the positions of the cell's own weights among the leaves.
    """

    hoisted: Hoisted
    step: Step
    weights: tuple[Ref, ...]
    picks: tuple[int, ...] | None

    def weights_from(
        self, found: Sequence[Any], x: torch.Tensor, rows: Any, repeat: Callable[..., Sequence[Any]] = Call.repeat
    ) -> list[Any]:
        """`found` holds the leaves, then the values of the symbols."""
        step, device = self.step, x.device
        values = dict(zip(step.leaves, found, strict=False))
        if not x.is_cpu:
            # The step may have moved a tensor there, or used a scalar that lies on the host.
            values = {ref: leaf.to(device) for ref, leaf in values.items()}
        values.update(step.literals)
        if step.numbers:
            symbols = dict(zip(step.symbols, found[len(step.leaves) :], strict=True))
            values |= {ref: eval(_compiled(text), internals.sympy_globals, symbols) for ref, text in step.numbers}
        for call in step.calls:
            results = repeat(call, values.__getitem__, device, rows)
            if call.name == "lift_fresh":
                results = [results[0].to(device)]
            values.update(zip(call.results, results, strict=True))
        for ref, _ in step.numbers:
            values[ref] = torch.scalar_tensor(
                values[ref], dtype=torch.promote_types(x.dtype, torch.float32), device=device
            )
        return [values[ref] for ref in self.weights]


@functools.lru_cache(maxsize=256)
def _compiled(expression: str) -> Any:
    """It holds only symbols, numbers and functions of PyTorch's making."""
    return compile(expression, "<a number of a step>", "eval")


def check(step: Step) -> None:
    """Raise `Unfusable` for a call that differs from step to step, or has an effect, whatever needs its result."""
    for call in step.calls:
        if reason := _objection(call):
            raise reason.at(call.place)
    for ref, call in step.written().items():
        if ref in step.leaves:
            raise Unfusable("it changes one of its parameters or buffers", AS_A_STATE, call.place)


def _objection(call: Call) -> Unfusable | None:
    tags = call.function.tags
    if torch.Tag.nondeterministic_seeded in tags:
        return Unfusable(f"it draws random numbers ({call.name})", DRAW_BEFORE)
    if call.uses_batch_statistics:
        return Unfusable("it normalises by the statistics of the batch", BY_ROWS)
    # Only a mask gives indexing a shape that depends on data.
    is_gather = call.name == "index" and all(ref.dtype.itemsize > 1 for ref in call.operands[1:])
    if torch.Tag.dynamic_output_shape in tags and not is_gather:
        return Unfusable(f"one of its shapes depends on the data ({call.name})", USE_WHERE)
    if call.is_in_place and (not call.name.endswith("_") or torch.Tag.inplace_view in tags):
        return Unfusable(f"it uses {call.name} to change a tensor", _OUT_OF_PLACE)
    if call.function.namespace not in ("aten", "opforge", "prims"):
        return Unfusable(f"it uses {call.name}, which may do anything", "write it with PyTorch's own operators")
    return None


def translate(step: Step) -> Translation:
    """Raises `Unfusable`. The step has passed `check`."""
    with Trace() as trace:
        translator = _Translator(step, trace)
        for call in step.calls:
            translator.take(call)
        outputs = [translator.read(ref) for ref in step.outputs]
        graph = trace.finish([outputs[0], *outputs])
    needed, calls = set(translator.weights), []
    for call in reversed(step.calls):
        # A call without a result is a check, such as the one that follows a factorisation.
        if not call.results and not translator.inside.isdisjoint(call.operands):
            raise Unfusable(f"it checks values that differ between steps ({call.name})", "check the output", call.place)
        if not call.results or (not needed.isdisjoint(call.results) and not call.is_in_place):
            _require_gradient(call)
            needed.update(call.operands)
            calls.append(call)
    numbers = tuple([(ref, text) for ref, text in step.numbers if ref in needed])
    kept = step._replace(calls=tuple(calls[::-1]), numbers=numbers)
    hoisted, weights = hoist(graph, len(outputs)), tuple(translator.weights)
    picked = [weights[position] for position in hoisted.picks or ()]
    is_plain = hoisted.picks is not None and not calls and step.inputs[0].dtype.itemsize > 2
    is_plain &= all(ref in step.leaves and ref.dtype == step.inputs[0].dtype for ref in picked)
    return Translation(hoisted, kept, weights, tuple(map(step.leaves.index, picked)) if is_plain else None)


class _View(NamedTuple):
    """`put(whole, part)` is the base after a write through the view."""

    base: Ref
    get: Callable[[Tensor], Tensor]
    put: Callable[[Tensor, Tensor], Tensor]


class _Translator:
    """A view is read from its base at each use, and a write through it replaces the base, so no call is in place.

    A call that cannot be translated leaves its reason, which counts only if a result of the step needs the call.
    """

    def __init__(self, step: Step, trace: Trace) -> None:
        self.trace, self.weights = trace, list[Ref]()
        self.values: dict[Ref, Tensor | Unfusable] = {}
        self.views: dict[Ref, _View] = {}
        for ref in step.inputs:
            self.values[ref] = trace.input(f"input_{ref.number}", _type_of(ref))
        self.dtype = _type_of(step.inputs[0]).dtype
        self.has_halves = any(_is_half(ref) for ref in step.inputs)
        self.numbers = {ref for ref, _ in step.numbers}
        self.inside = {*step.inputs, *step.written()}

    def take(self, call: Call) -> None:
        depends = not self.inside.isdisjoint(call.operands)
        if depends:
            self.inside.update(call.results)
        elif call.name not in (*FACTORIES, *_FREE_VIEWS) and not _is_broadcast(call):
            return
        if not call.results:
            return
        if call.is_view:
            self.views |= {ref: _view(call, position) for position, ref in enumerate(call.results)}
            return
        try:
            results = self._results(call)
        except Unfusable as reason:
            results = [reason.at(call.place)] * len(call.results)
        for ref, result in zip(call.results, results, strict=True):
            remedy = "use a mask, such as `z == z.amax(1, keepdim=True)`"
            further = Unfusable(f"it uses a further result of {call.name}", remedy, call.place)
            self._write(ref, further if result is None else result)

    def read(self, ref: Ref) -> Tensor:
        if ref in self.views:
            return self.views[ref].get(self.read(self.views[ref].base))
        if ref not in self.values:
            type = TensorType(self.dtype, ()) if ref in self.numbers else _type_of(ref)
            self.values[ref] = self.trace.input(f"input_{ref.number}", type)
            self.weights.append(ref)
        if isinstance(value := self.values[ref], Unfusable):
            raise value
        return value

    def _write(self, ref: Ref, value: Tensor | Unfusable) -> None:
        while (view := self.views.get(ref)) is not None:
            try:
                value = value if isinstance(value, Unfusable) else view.put(self.read(view.base), value)
            except Unfusable as reason:
                value = reason
            ref = view.base
        self.values[ref] = value

    def _counts(self, name: str, call: Call) -> bool:
        """Whether the call makes small integers from masks, as `1 - mask.int()` does. Floats hold those exactly."""
        if name not in _COUNTING or call.results[0].dtype not in (torch.int32, torch.int64):
            return False
        return all(not ref.dtype.is_floating_point and (ref in self.inside or not ref.shape) for ref in call.operands)

    def _results(self, call: Call) -> list[Tensor]:
        name, types = call.name.removesuffix("_"), [_type_of(ref) for ref in call.results]
        if self._counts(name, call):
            types = [TensorType(self.dtype, types[0].shape)]
        if name in FACTORIES:
            fill = call.arguments[-1] if FACTORIES[name] is None else FACTORIES[name]
            if isinstance(fill, Ref):
                return [ops.broadcast_to(ops.astype(self.read(fill), types[0].dtype), types[0].shape)]
            # A half-precision tensor holds the number rounded.
            fill = np.array(fill, numpy_dtype(call.results[0].dtype)).astype(types[0].dtype)
            return [ops.broadcast_to(self.trace.constant(fill), types[0].shape)]
        if _is_half(call.results[0]) and not self.has_halves:
            raise Unfusable(f"it rounds to {call.results[0].dtype}", ONE_DTYPE)
        if types[0].dtype.kind == "b":
            name = {"mul": "logical_and", "add": "logical_or"}.get(name, name)
        rule = ARITHMETIC.get(f"{name}.{call.function._overloadname}") or ARITHMETIC.get(name) or LOGIC.get(name)
        if rule is None:
            raise unknown_operator("a layer or an operator of opforge's" if name == "opforge::apply" else name)
        _require_gradient(call)

        def operand(ref: Ref) -> Tensor:
            value = self.read(ref)
            return ops.astype(value, types[0].dtype if name in ARITHMETIC else _compared_as(value.dtype, self.dtype))

        arguments, keywords = call.bound(operand)
        if name == "nan_to_num":
            # Its default for infinities depends on the dtype, which computing half precision in float32 hides.
            keywords["largest"] = torch.finfo(call.results[0].dtype).max if types[0].dtype.kind == "f" else 0
        try:
            found = rule(*arguments, **keywords)
        except (OpforgeError, TypeError) as error:
            raise unknown_operator(f"{name} in a way that is not translated ({error})") from None
        pairs = zip(found if isinstance(found, tuple) else [found], types, strict=True)
        return [None if value is None else _as_type(self.trace.lift(value), type, name) for value, type in pairs]


def _view(call: Call, position: int) -> _View:
    base, name, shape = call.arguments[0], call.name, call.results[position].shape
    rank, arguments = len(base.shape), call.arguments[1:]

    def refuse(*values: Tensor) -> Tensor:
        _require_gradient(call)
        reason = unknown_operator(name) if len(values) == 1 else Unfusable(f"it writes through {name}", _OUT_OF_PLACE)
        raise reason.at(call.place)

    if call.results[position].dtype != base.dtype:
        name = f"{name} to read the bits of a tensor as another dtype"
    if not call.has_gradient or any(isinstance(argument, Ref) for argument in arguments):
        return _View(base, refuse, refuse)
    if name in _RESHAPES:
        return _View(
            base, functools.partial(with_shape, shape=shape), lambda whole, part: with_shape(part, whole.shape)
        )
    if name == "detach":
        return _View(base, ops.stop_gradient, refuse)
    if name == "expand":
        return _View(base, lambda whole: whole if whole.shape == shape else ops.broadcast_to(whole, shape), refuse)
    if name in _FREE_VIEWS:
        order = list(arguments[0] if name == "permute" else range(rank))
        if name != "permute" and rank > 1:
            first, second = arguments or (0, 1)
            order[first], order[second] = order[second], order[first]
        return _View(base, lambda whole: ops.transpose(whole, order), refuse)
    if name not in (*_SPLITS, "select", "slice"):
        return _View(base, refuse, refuse)
    axis = call.argument("dim") or 0
    if not isinstance(base.shape[axis], int):
        return _View(base, *[_unchanged if shape == base.shape else functools.partial(_across_rows, call)] * 2)
    if name in _SPLITS:
        sizes = [1 if name == "unbind" else ref.shape[axis] for ref in call.results]
        span = range(sum(sizes[:position]), sum(sizes[: position + 1]))
    elif name == "select":
        span = range(base.shape[axis])[arguments[1] :][:1]
    else:
        span = range(base.shape[axis])[slice(*map(call.argument, ("start", "end", "step")))]

    def get(whole: Tensor) -> Tensor:
        is_all = len(span) == whole.shape[axis]
        return with_shape(whole if is_all else ops.slice(whole, span.start, span.stop, span.step, axis=axis), shape)

    def put(whole: Tensor, part: Tensor) -> Tensor:
        part = part if part.ndim == rank else ops.expand_dims(part, axis)
        if len(span) == whole.shape[axis]:
            return part
        before, after = ops.slice(whole, 0, span.start, axis=axis), ops.slice(whole, span.start + len(span), axis=axis)
        return ops.concat([piece for piece in (before, part, after) if piece.shape[axis]], axis)

    return _View(base, get, put if span.step == 1 else refuse)


def _unchanged(*values: Tensor) -> Tensor:
    """Reading or writing a view of the whole."""
    return values[-1]


def _across_rows(call: Call, *values: Tensor) -> Tensor:
    raise Unfusable(f"its {call.name} works across the rows of the batch", BY_ROWS, call.place)


def _is_broadcast(call: Call) -> bool:
    """As in `bias.repeat(len(x), 1)`, whose rows would otherwise not be known to be alike."""
    if call.name != "repeat":
        return False
    source, counts = call.arguments
    return all(1 in pair for pair in zip(source.shape[::-1], counts[::-1], strict=False))


def _require_gradient(call: Call) -> None:
    if not call.has_gradient:
        raise Unfusable(f"it calls {call.name} under no_grad", WITH_DETACH, call.place)


def _type_of(ref: Ref) -> TensorType:
    """Half precision is computed in float32."""
    try:
        dtype = numpy_dtype(ref.dtype)
    except OpforgeError:
        raise Unfusable(f"it computes in {ref.dtype}", ONE_DTYPE) from None
    return TensorType(np.float32 if is_half(dtype) else dtype, ref.shape)


def _is_half(ref: Ref) -> bool:
    return ref.dtype in (torch.float16, torch.bfloat16)


def _compared_as(dtype: DType, step: DType) -> DType:
    return dtype if dtype.kind == "b" else step


def _as_type(value: Value, type: TensorType, name: str) -> Tensor:
    if value.shape != type.shape:
        raise unknown_operator(f"{name} in a way that is not translated")
    return ops.astype(value, type.dtype)
