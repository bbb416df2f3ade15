"""One step of a loop as a list of ATen calls."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opforge.core import dims
from opforge.core.dims import Dim, Size
from opforge.ops.recurrent.custom import ROWS

# These take an axis, but only move data along it.
_MOVES = ("cat", "stack")


class Ref(NamedTuple):
    """A tensor or a Python number in a step. A size may be a multiple of the symbol `ROWS`."""

    number: int
    shape: tuple[Size, ...]
    dtype: torch.dtype


class Call(NamedTuple):
    """Lists among the arguments are held as tuples. A call that is in place has its first argument as its result.

    `origin` is the function that the step called, and `place` is the user's file and line.
    """

    function: Any
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]
    results: tuple[Ref, ...]
    has_gradient: bool
    origin: Any
    place: str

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
        return bool(self.function._schema.is_mutable)

    @property
    def is_view(self) -> bool:
        """The unsafe ones hide that they are."""
        hides_it = self.name.startswith(("_unsafe_view", "unsafe_split"))
        return hides_it or (bool(self.function.is_view) and self.name != "lift_fresh")

    @property
    def uses_batch_statistics(self) -> bool:
        return "batch_norm" in self.name and bool(self.argument("training"))

    def argument(self, name: str) -> Any:
        """None where it is left to its default."""
        names = [argument.name for argument in self.function._schema.arguments]
        return dict([*zip(names, self.arguments, strict=False), *self.keywords]).get(name)

    def bound(
        self, value_of: Callable[[Ref], Any], device: Any = None, rows: Any = None
    ) -> tuple[list[Any], dict[str, Any]]:
        """The arguments and keywords, with `value_of` each reference, and with this device and number of rows."""

        def bind(item: Any) -> Any:
            kind = type(item)
            if kind is Ref:
                return value_of(item)
            if kind is tuple:
                return [bind(part) for part in item]
            if kind is Dim and rows is not None:
                return dims.substitute(item, {ROWS: rows})
            return device if kind is torch.device else item

        return [bind(item) for item in self.arguments], {name: bind(item) for name, item in self.keywords}

    def repeat(self, value_of: Callable[[Ref], Any], device: Any, rows: Any) -> Sequence[Tensor]:
        """The results of making the call again."""
        arguments, keywords = self.bound(value_of, device, rows)
        result: Tensor | Sequence[Tensor] = self.function(*arguments, **keywords)
        return [result] if isinstance(result, Tensor) else result or ()


class Step(NamedTuple):
    """`inputs` differ from step to step. The rest is the same for all steps of a loop, and is found anew for each loop.

    `leaves` are the tensors that the step reads from elsewhere, such as parameters. `literals` are those that it makes
    with `torch.tensor`. `numbers` are Python expressions in `symbols`, which name numbers that change between loops.
    """

    inputs: tuple[Ref, ...]
    leaves: tuple[Ref, ...]
    literals: tuple[tuple[Ref, Tensor], ...]
    numbers: tuple[tuple[Ref, str], ...]
    symbols: tuple[str, ...]
    calls: tuple[Call, ...]
    outputs: tuple[Ref, ...]

    def is_like(self, other: "Step") -> bool:
        def essence(step: Step) -> Any:
            calls = [call._replace(origin=None) for call in step.calls]
            return step._replace(calls=(), literals=()), calls, [repr(data.tolist()) for _, data in step.literals]

        return bool(essence(self) == essence(other))

    def depending_on(self, roots: Iterable[Ref]) -> set[Ref]:
        found = set(roots)
        for call in self.calls:
            if not found.isdisjoint(call.operands):
                found.update(call.results)
        return found

    def written(self) -> dict[Ref, Call]:
        """The tensors whose memory the step writes to, each with a call that does."""
        roots: dict[Ref, Ref] = {}
        for call in self.calls:
            if call.is_view:
                roots |= dict.fromkeys(call.results, roots.get(call.arguments[0], call.arguments[0]))
        return {roots.get(ref, ref): call for call in self.calls if call.is_in_place for ref in call.results}

    def across_rows(self) -> Call | None:
        """A call through which one row of the batch may affect another."""
        rows, varying = self.inputs[0].shape[0], self.depending_on([*self.inputs, *self.written()])

        def is_rows(size: Size) -> bool:
            return isinstance(size, Dim) if isinstance(rows, Dim) else size == rows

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
