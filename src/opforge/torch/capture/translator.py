"""From ATen calls to a graph of our operators.

Calls that differ from step to step become nodes. Those on constants alone stay with PyTorch, which repeats them once
per loop and differentiates them, so a parameter can be used through any function at all. Their results are inputs here.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from opforge import ops
from opforge.arrays.torch import internals
from opforge.arrays.torch.buffers import numpy_dtype
from opforge.core import dims
from opforge.core.dtypes import DType, is_half
from opforge.core.errors import OpforgeError
from opforge.core.graph import Value
from opforge.core.subgraphs import Subgraph
from opforge.core.tracing import Trace
from opforge.core.types import Tensor, TensorType
from opforge.ops.annotating import with_gradient
from opforge.ops.reshape import with_shape
from opforge.torch.capture import aten
from opforge.torch.capture.aten.common import with_gradient_of
from opforge.torch.capture.step import AtenCall, Backward, Ref, Step
from opforge.torch.capture.views import TRANSLATED, TRANSPOSING, View, view_of
from opforge.transforms.refusals import WITH_DETACH, Unfusable, unknown_operator

_COUNTING = ("_to_copy", "add", "mul", "neg", "rsub", "sub", "sum", "where")
# By the names in ATen's schemas, the arguments that keep their dtypes.
_POSITIONS = ("condition", "index", "indices", "mask")
_FOR_BOOLS = {
    "mul": "logical_and",
    "minimum": "logical_and",
    "add": "logical_or",
    "maximum": "logical_or",
    **{f"bitwise_{name}": f"logical_{name}" for name in ("and", "or", "xor", "not")},
}
_REAL_NUMBERS = "compute in float32, float64, integers and bools, and keep a complex number as two real ones"


class Translator:
    """A view is read from its base at each use, and a write through it replaces the base, so no call is in place.

    A call that cannot be translated leaves its reason, which counts only if a result of the step needs the call.
    `weights` are the constants that have become inputs, in order. `inside` is what must be computed in the loop.
    """

    def __init__(self, step: Step, trace: Trace, inputs: Sequence[Ref]) -> None:
        self.step, self.trace, self.weights = step, trace, list[Ref]()
        self.numbers, self._constants = {ref for ref, _ in step.numbers}, list[Ref]()
        self.values: dict[Ref, Tensor | Unfusable] = {ref: self._input(ref) for ref in inputs}
        self.keys = [trace.input(f"key_{site}", TensorType(np.int32, (2,))) for site in range(len(step.draws))]
        self.views: dict[Ref, View] = {}
        self.inside = {*inputs, *step.written()}
        self.has_halves = any(map(_is_half, (*step.inputs, *step.leaves)))
        # Values through which no gradient flows anyway.
        self._stopped: set[Value] = set()

    def outputs(self) -> list[Tensor]:
        for call in self.step.calls:
            self._take(call)
        return [self._read(ref) for ref in self.step.outputs]

    def is_free(self, call: AtenCall) -> bool:
        """Whether a call on constants is better made a node. It then shows which of its elements are alike."""
        is_view = call.name in TRANSLATED and call.results[0].dtype == call.arguments[0].dtype
        return call.has_gradient and (is_view or call.name in (*aten.FACTORIES, "arange") or _is_broadcast(call))

    def type_of(self, ref: Ref) -> TensorType:
        """Half precision is computed in float32."""
        try:
            dtype = numpy_dtype(ref.dtype)
        except OpforgeError:
            dtype = None
        if dtype is None or dtype.kind == "c":
            raise Unfusable(f"it computes in {ref.dtype}", _REAL_NUMBERS)
        return TensorType(np.float32 if is_half(dtype) else dtype, ref.shape)

    def result_types(self, name: str, call: AtenCall) -> list[TensorType]:
        return [self.type_of(ref) for ref in call.results]

    def compared_as(self, call: AtenCall) -> DType:
        def like(item: Any) -> Any:
            if not isinstance(item, Ref):
                return item
            example = torch.empty([1] * len(item.shape), dtype=item.dtype, device="meta")
            return (0.0 if example.is_floating_point() else 0) if item in self.numbers else example

        return self.type_of(Ref(0, (), torch.result_type(*map(like, call.arguments[:2])))).dtype

    def rule_for(self, name: str, call: AtenCall) -> Any:
        return aten.RULES.get(f"{name}.{internals.overload_name(call.function)}") or aten.RULES.get(name)

    def stop(self, value: Tensor, call: AtenCall) -> Tensor:
        """An operand of a call under `no_grad`."""
        return value if value.dtype.kind != "f" or value in self._stopped else ops.stop_gradient(value)

    def _input(self, ref: Ref) -> Value:
        """Named for its role, since `explain_cell` shows it."""
        if ref not in self.step.inputs:
            self._constants.append(ref)
        roles = {"state": self.step.states, "x": self.step.inputs, "constant": self._constants}
        name = next(f"{role}_{refs.index(ref)}" for role, refs in roles.items() if ref in refs)
        return self.trace.input(name, self.type_of(ref))

    def _take(self, call: AtenCall) -> None:
        depends = call.is_draw or call.backward is not None or not self.inside.isdisjoint(call.operands)
        if depends:
            self.inside.update(call.results)
        if not call.results or not (depends or self.is_free(call)):
            return
        # A copy of a constant that nothing writes to is as good as the constant.
        if call.is_view or (call.name == "clone" and call.results[0] not in self.inside):
            self.views |= {ref: self._view(call, position) for position, ref in enumerate(call.results)}
            return
        key = self.keys.pop(0) if call.is_draw else None
        try:
            results = self._results(call, key) if call.backward is None else self._with_backward(call, call.backward)
        except Unfusable as reason:
            results = [reason.at(call.place)] * len(call.results)
        for ref, result in zip(call.results, results, strict=True):
            further = Unfusable(f"it uses a further result of {call.name}", "use only the first", call.place)
            self._write(ref, further if result is None else result, call)

    def _view(self, call: AtenCall, position: int) -> View:
        view = view_of(call, position, self._read)
        return view if call.has_gradient else view._replace(get=lambda whole: view.get(self.stop(whole, call)))

    def _read(self, ref: Ref) -> Tensor:
        if ref in self.views:
            return self.views[ref].get(self._read(self.views[ref].base))
        if ref not in self.values:
            self.values[ref] = self._input(ref)
            self.weights.append(ref)
        if isinstance(value := self.values[ref], Unfusable):
            raise value
        return value

    def _write(self, ref: Ref, value: Tensor | Unfusable, call: AtenCall) -> None:
        try:
            if isinstance(value, Unfusable):
                raise value
            while (view := self.views.get(ref)) is not None:
                value, ref = view.put(self._read(view.base), value), view.base
            if not call.has_gradient and value.dtype.kind == "f":
                if call.is_in_place and (old := self._read(ref)) not in self._stopped:
                    # Autograd does not see the write, so a gradient still goes where it would have gone.
                    value = with_gradient_of(old, value)
                else:
                    self._stopped.add(value)
        except Unfusable as reason:
            value = reason
        while (view := self.views.get(ref)) is not None:
            ref = view.base
        self.values[ref] = value

    def _results(self, call: AtenCall, key: Value | None) -> list[Tensor]:
        name = call.name.removesuffix("_") if not call.name.startswith("__") else call.name
        types = self.result_types(name, call)
        dtype = types[0].dtype
        if name in aten.FACTORIES:
            fill = call.arguments[-1] if aten.FACTORIES[name] is None else aten.FACTORIES[name]
            if isinstance(fill, Ref):
                return [ops.broadcast_to(ops.astype(self._read(fill), dtype), types[0].shape)]
            # A half-precision tensor holds the number rounded.
            fill = np.array(fill).astype(numpy_dtype(call.results[0].dtype)).astype(dtype)
            return [ops.broadcast_to(self.trace.constant(fill), types[0].shape)]
        if _is_half(call.results[0]) and not self.has_halves:
            raise Unfusable(f"it rounds to {call.results[0].dtype}", "drop that cast")
        name = _FOR_BOOLS.get(name, name) if dtype.kind == "b" else name
        if (rule := self.rule_for(name, call)) is None:
            raise unknown_operator("a layer or an operator of opforge's" if name == "opforge::apply" else name)
        cast = self.compared_as(call) if name in aten.COMPARISONS else None if name in aten.UNCAST else dtype

        def operand(ref: Ref, argument: str) -> Tensor:
            value = self._read(ref) if call.has_gradient else self.stop(self._read(ref), call)
            return value if cast is None or argument in _POSITIONS else ops.astype(value, cast)

        arguments, keywords = call.bound_by_name(operand)
        if name == "nan_to_num":
            # Its default for infinities depends on the dtype, which computing half precision in float32 hides.
            keywords["largest"] = torch.finfo(call.results[0].dtype).max if dtype.kind == "f" else 0
        first = [aten.Draw(key, types[0])] if key is not None else types[:1] if name in aten.SHAPED else []
        try:
            found = rule(*first, *arguments, **keywords)
        except (OpforgeError, TypeError) as error:
            raise unknown_operator(f"{name} in a way that is not translated ({error})") from None
        pairs = zip(found if isinstance(found, tuple) else [found], types, strict=True)
        return [None if value is None else _as_type(self.trace.lift(value), type, name) for value, type in pairs]

    def _with_backward(self, call: AtenCall, backward: Backward) -> Sequence[Tensor]:
        outputs, inputs, residuals = ([self._read(ref) for ref in refs] for refs in call.arguments)
        own = self.step._replace(calls=backward.calls, outputs=backward.gradients)
        if own.draws:
            raise Unfusable(
                "the backward pass of its autograd function draws random numbers", "draw in the forward pass"
            )
        with Trace() as inner:
            translator = _BackwardTranslator(own, inner, (*call.arguments[2], *backward.cotangents))
            graph = Subgraph(inner.finish(translator.outputs()))
        results = with_gradient(outputs, inputs, residuals, graph)
        # In a second derivative, an output that was saved has the function's gradient too.
        saved = [dict(zip(outputs, results, strict=True)).get(value, value) for value in residuals]
        return results if set(outputs).isdisjoint(residuals) else with_gradient(outputs, inputs, saved, graph)


class _BackwardTranslator(Translator):
    """It translates a backward pass whole, and leaves no call on constants to PyTorch."""

    def __init__(self, step: Step, trace: Trace, inputs: Sequence[Ref]) -> None:
        super().__init__(step, trace, inputs)
        self.inside.update([ref for call in step.calls for ref in call.results])

    def is_free(self, call: AtenCall) -> bool:
        return True


class CellTranslator(Translator):
    """For a `Cell`, which has masks and floats of one dtype, and no gradients but those of its operators."""

    def __init__(self, step: Step, trace: Trace) -> None:
        self._dtype = super().type_of(step.inputs[0]).dtype
        super().__init__(step, trace, step.inputs)
        self.has_halves = any(map(_is_half, step.inputs))

    def is_free(self, call: AtenCall) -> bool:
        return call.has_gradient and (call.name in (*aten.FACTORIES, *TRANSPOSING) or _is_broadcast(call))

    def type_of(self, ref: Ref) -> TensorType:
        return TensorType(self._dtype, ()) if ref in self.numbers else super().type_of(ref)

    def result_types(self, name: str, call: AtenCall) -> list[TensorType]:
        """Floats hold exactly the small integers that are made from masks, as in `1 - mask.int()`."""
        counts = name in _COUNTING and call.results[0].dtype in (torch.int32, torch.int64)
        counts &= all(
            not ref.dtype.is_floating_point and (ref in self.inside or not ref.shape) for ref in call.operands
        )
        return [TensorType(self._dtype, call.results[0].shape)] if counts else super().result_types(name, call)

    def compared_as(self, call: AtenCall) -> DType:
        return dtype if (dtype := super().compared_as(call)).kind == "b" else self._dtype

    def rule_for(self, name: str, call: AtenCall) -> Any:
        return aten.FOR_CELLS.get(name) or super().rule_for(name, call)

    def stop(self, value: Tensor, call: AtenCall) -> Tensor:
        raise Unfusable(f"it calls {call.name} under no_grad", WITH_DETACH, call.place)


def _is_broadcast(call: AtenCall) -> bool:
    """As in `bias.repeat(len(x), 1)`, whose rows would otherwise not be known to be alike."""
    if call.name != "repeat":
        return False
    source, counts = call.arguments
    return all(1 in pair for pair in zip(source.shape[::-1], counts[::-1], strict=False))


def _is_half(ref: Ref) -> bool:
    return ref.dtype in (torch.float16, torch.bfloat16)


def _as_type(value: Value, type: TensorType, name: str) -> Tensor:
    """Dynamo knows more of a symbolic size than we do, such as that it is at least 2."""
    shape, wanted = value.shape or (), type.shape or ()
    if len(shape) != len(wanted) or any(a != b and not dims.is_symbolic(a) for a, b in zip(shape, wanted, strict=True)):
        raise unknown_operator(f"{name} in a way that is not translated")
    return ops.astype(with_shape(value, wanted), type.dtype)
