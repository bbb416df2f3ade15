"""One step of a loop as a list of ATen calls."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opforge.arrays.torch import internals
from opforge.core import dims
from opforge.core.dims import Dim, Size
from opforge.ops.recurrent.custom import ROWS

# These take an axis, but only move data along it.
_MOVES = ("cat", "stack")


class _AutogradFunction:
    """The operator of an `AtenCall` that applies a `torch.autograd.Function`."""

    namespace, tags, is_view = "aten", (), False
    overloadpacket = SimpleNamespace(__name__="an autograd function")
    _schema = SimpleNamespace(is_mutable=False, arguments=())


AUTOGRAD_FUNCTION = _AutogradFunction()


class Ref(NamedTuple):
    """A tensor or a Python number in a step. A size may be a polynomial in the step's `named_sizes`."""

    number: int
    shape: tuple[Size, ...]
    dtype: torch.dtype


class Backward(NamedTuple):
    """The backward pass of an autograd function: a cotangent for each output, and a gradient for each input."""

    cotangents: tuple[Ref, ...]
    calls: tuple["AtenCall", ...]
    gradients: tuple[Ref, ...]

    @property
    def residuals(self) -> tuple[Ref, ...]:
        """The values of the forward pass that the backward pass reads."""
        read = [*[ref for call in self.calls for ref in call.operands], *self.gradients]
        own = {*self.cotangents, *[ref for call in self.calls if not call.is_in_place for ref in call.results]}
        return tuple(dict.fromkeys([ref for ref in read if ref not in own]))


class AtenCall(NamedTuple):
    """Lists among the arguments are held as tuples. A call that is in place has its first argument as its result.

    `origin` is the function that the step called, and `place` is the user's file and line. The arguments of a call
    with a `backward` are the outputs of the function's forward calls, its inputs, and the residuals.
    """

    function: Any
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]
    results: tuple[Ref, ...]
    has_gradient: bool
    origin: Any
    place: str
    backward: Backward | None = None

    @property
    def name(self) -> str:
        """An operator that is not ATen's has its namespace, so that it cannot pass for one that is."""
        name = str(self.function.overloadpacket.__name__)
        return name if self.function.namespace == "aten" else f"{self.function.namespace}::{name}"

    @property
    def operands(self) -> list[Ref]:
        found: list[Ref] = []
        self.bound(found.append)
        return found

    @property
    def is_in_place(self) -> bool:
        return bool(internals.schema_of(self.function).is_mutable)

    @property
    def is_view(self) -> bool:
        """ATen's unsafe views count too, although their schemas do not say that they are views."""
        hides_it = self.name.startswith(("_unsafe_view", "unsafe_split"))
        return hides_it or (bool(self.function.is_view) and self.name != "lift_fresh")

    @property
    def is_draw(self) -> bool:
        is_plain_attention = "scaled_dot_product" in self.name and not self.argument("dropout_p")
        return torch.Tag.nondeterministic_seeded in self.function.tags and not is_plain_attention

    @property
    def uses_batch_statistics(self) -> bool:
        return "batch_norm" in self.name and bool(self.argument("training"))

    def argument(self, name: str) -> Any:
        """None where it is left to its default."""
        names = [argument.name for argument in internals.schema_of(self.function).arguments]
        return dict([*zip(names, self.arguments, strict=False), *self.keywords]).get(name)

    def bound(
        self, value_of: Callable[[Ref], Any], device: Any = None, sizes: Mapping[str, Any] | None = None
    ) -> tuple[list[Any], dict[str, Any]]:
        """The arguments and keywords, with `value_of` each reference, and with this device and these named sizes."""

        def bind(item: Any) -> Any:
            kind = type(item)
            if kind is Ref:
                return value_of(item)
            if kind is tuple:
                return [bind(part) for part in item]
            if kind is Dim and sizes is not None:
                return dims.substitute(item, sizes)
            return device if kind is torch.device else item

        return [bind(item) for item in self.arguments], {name: bind(item) for name, item in self.keywords}

    def bound_by_name(self, value_of: Callable[[Ref, str], Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments and keywords, with `value_of` each reference and the name of the argument that holds it."""

        def bind(item: Any, name: str) -> Any:
            if type(item) is Ref:
                return value_of(item, name)
            return [bind(part, name) for part in item] if type(item) is tuple else item

        pairs = zip(self.arguments, internals.schema_of(self.function).arguments, strict=False)
        return [bind(item, own.name) for item, own in pairs], {name: bind(item, name) for name, item in self.keywords}

    def repeat(self, value_of: Callable[[Ref], Any], device: Any, sizes: Mapping[str, Any]) -> Sequence[Tensor]:
        """The results of making the call again."""
        arguments, keywords = self.bound(value_of, device, sizes)
        if self.has_gradient:
            result: Tensor | Sequence[Tensor] = self.function(*arguments, **keywords)
        else:
            with torch.no_grad():
                result = self.function(*arguments, **keywords)
        return [result] if isinstance(result, Tensor) else result or ()


class Step(NamedTuple):
    """`inputs` differ from step to step. The rest is the same for all steps of a loop, and is found anew for each loop.

    `leaves` are the tensors that the step reads from elsewhere, such as parameters. `literals` are those that it makes
    with `torch.tensor`. `numbers` are Python expressions in `symbols`, which name numbers that change between loops.
    The inputs are one step of each of the `sequences`, then the states. The outputs start with the next states.
    """

    inputs: tuple[Ref, ...]
    leaves: tuple[Ref, ...]
    literals: tuple[tuple[Ref, Tensor], ...]
    numbers: tuple[tuple[Ref, str], ...]
    symbols: tuple[str, ...]
    calls: tuple[AtenCall, ...]
    outputs: tuple[Ref, ...]
    sequences: int

    @property
    def states(self) -> tuple[Ref, ...]:
        return self.inputs[self.sequences :]

    @property
    def draws(self) -> list[AtenCall]:
        return [call for call in self.calls if call.is_draw]

    def named_sizes(self, skipped: Sequence[Ref] = ()) -> dict[str, tuple[int, int]]:
        """For each symbol in a shape, the position of an input or a leaf that has it as a size, and the axis."""
        return {
            size.name: (position, axis)
            for position, ref in reversed(list(enumerate((*self.inputs, *self.leaves))))
            for axis, size in enumerate(ref.shape)
            if isinstance(size, Dim) and size.name and ref not in skipped
        }

    def varying(self) -> set[Ref]:
        """What may differ from step to step."""
        drawn = [ref for call in self.draws for ref in call.results]
        return self.depending_on([*self.inputs, *self.written(), *drawn])

    def is_like(self, other: "Step") -> bool:
        def essence(step: Step) -> Any:
            calls: Any = [call._replace(origin=None) for call in step.calls]
            # NaN must equal itself.
            calls = _mapped(tuple(calls), lambda item: repr(item) if type(item) is float else item)
            return step._replace(calls=(), literals=()), calls, [repr(data.tolist()) for _, data in step.literals]

        return bool(essence(self) == essence(other))

    def with_refs(self, others: Mapping[Ref, Ref]) -> "Step":
        step: Step = _mapped(self, lambda item: others.get(item, item) if type(item) is Ref else item)
        return step

    def depending_on(self, roots: Iterable[Ref]) -> set[Ref]:
        found = set(roots)
        for call in self.calls:
            if not found.isdisjoint(call.operands):
                found.update(call.results)
        return found

    def roots(self) -> dict[Ref, Ref]:
        """For each view, the tensor that owns its memory."""
        roots: dict[Ref, Ref] = {}
        for call in self.calls:
            if call.is_view:
                roots |= dict.fromkeys(call.results, roots.get(call.arguments[0], call.arguments[0]))
        return roots

    def written(self) -> dict[Ref, AtenCall]:
        """The tensors whose memory the step writes to, each with a call that does."""
        roots = self.roots()
        return {roots.get(ref, ref): call for call in self.calls if call.is_in_place for ref in call.results}

    def only_for(self, wanted: Iterable[Ref], checks: Sequence[AtenCall] = ()) -> "Step":
        """With only the calls and numbers that these results and `checks` need. None of them may be written to."""
        needed, calls = set(wanted), []
        for call in reversed(self.calls):
            if call in checks or (not needed.isdisjoint(call.results) and not call.is_in_place):
                needed.update(call.operands)
                calls.append(call)
        return self._replace(
            calls=tuple(calls[::-1]), numbers=tuple([pair for pair in self.numbers if pair[0] in needed])
        )

    def across_rows(self) -> AtenCall | None:
        """A call through which one row of the batch may affect another. Rows are the first axis of each input."""
        rows, varying = self.inputs[0].shape[0], self.varying()

        def is_rows(size: Size) -> bool:
            return ROWS in dims.symbols_of(size) if isinstance(rows, Dim) else size == rows

        for call in self.calls:
            first = next((ref for ref in call.operands if ref in varying and any(map(is_rows, ref.shape))), None)
            if first is None or not call.results or call.is_view or call.name in _MOVES or "new_" in call.name:
                continue
            axes = call.argument("dim") if call.argument("dims") is None else call.argument("dims")
            axes = axes if isinstance(axes, tuple) else (axes,)
            # Where the rows have a fixed number, only the first axis is taken to be theirs.
            shape = first.shape if isinstance(rows, Dim) else (first.shape[0], *[-1] * (len(first.shape) - 1))
            along = any(
                isinstance(axis, int) and -len(shape) <= axis < len(shape) and is_rows(shape[axis]) for axis in axes
            )
            if along or call.uses_batch_statistics or not any(map(is_rows, call.results[0].shape)):
                return call
        return None


def _mapped(item: Any, function: Callable[[Any], Any]) -> Any:
    """A step or a part of one, with `function` applied to each reference and plain value."""
    if type(item) not in (Step, AtenCall, Backward, tuple):
        return function(item)
    parts = [_mapped(part, function) for part in item]
    return tuple(parts) if type(item) is tuple else item._make(parts)
