"""Running some steps of a loop as one fused loop: the slices and states that go in, and the writes that follow."""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from opforge.arrays.torch import internals, modes
from opforge.core import dims
from opforge.torch.capture.outcomes import Captured
from opforge.torch.capture.rolled import Access, Counting, Rolled, Source
from opforge.torch.capture.step import AtenCall, Ref
from opforge.torch.capture.translation import evaluated

# `loop(captured, xs, axes, states, output axes, reverse)` gives the final states, then the stacked outputs.
RunLoop = Callable[..., Sequence[Tensor]]


def _same(x: Any) -> Any:
    return x


def _on_tensors(function: Any) -> Any:
    return lambda *given: function(*[torch.as_tensor(x, dtype=torch.float64, device="cpu") for x in given])


_MATH = {name: _on_tensors(getattr(torch, name)) for name in vars(math) if callable(getattr(torch, name, None))}
# The globals with which a number's expression is evaluated for all steps at once. Whole numbers are exact in float64.
_FOR_ALL_STEPS = {
    "abs": abs,
    "float": _same,
    "int": _on_tensors(torch.trunc),
    "math": SimpleNamespace(**_MATH),
    "max": _on_tensors(lambda *given: functools.reduce(torch.maximum, given)),
    "min": _on_tensors(lambda *given: functools.reduce(torch.minimum, given)),
    "torch": SimpleNamespace(sym_float=_same, **{internals.SYMBOLIC_MATH_PREFIX + name: _MATH[name] for name in _MATH}),
    "round": _on_tensors(lambda x, digits=0: torch.round(x, decimals=int(digits))),
}


_CUTS, _LARGE = re.compile("%|//"), re.compile(r"\*\*|(?<![.\w])\d{7}")


def _overlap(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop


class Mistaken(Exception):
    """A step would have taken the rare side of a branch, or would raise an error of Python's."""


class Segment:
    """The steps from the present one on for which a proof holds. `given` are the tensors in the loop's places."""

    def __init__(self, captured: Captured, given: Sequence[Tensor], remaining: Any, period: int) -> None:
        self.rolled: Rolled = captured.layout
        self.captured, self.period = captured._replace(found=[*given, *captured.found]), period
        step = self.rolled.before_loop.step
        self.symbols = dict(zip(step.symbols, self.captured.found[len(step.leaves) :], strict=True))
        self.first = self.symbols[self.rolled.counter]
        self._floats: dict[str, Tensor] = {}
        for text in self.rolled.limits:
            most = self._number(text) - self.first + period
            remaining = most if most < remaining else remaining
        self.count = remaining if period == 1 else remaining // period
        self._floats = {name: self._float(name, factor, term) for name, factor, term in self.rolled.floats}
        for text in self.rolled.conditions:
            self.count = int(self.count)
            with internals.without_dispatch_modes():
                self.count = int(self._for_all_steps(text).cumprod(0).sum())

    def shares_memory(self, copied: Callable[[], Sequence[Tensor]]) -> tuple[bool, bool]:
        """Whether a written tensor shares memory with another tensor, and whether with one that is not a `lent` state.

        The second answer also counts the tensors of which the steps read a copy, which `copied` gives.
        """
        if not self.rolled.written:
            return False, False
        tensors = dict(zip(self.rolled.before_loop.step.leaves, self.captured.found, strict=False))
        memory = {ref: internals.memory_of(x) for ref, x in tensors.items() if ref in self.rolled.used}
        written = [(ref, memory[ref]) for ref in self.rolled.written]
        others = [other for ref, own in written for other in memory if other != ref and _overlap(own, memory[other])]
        is_copied = any(_overlap(own, other) for other in map(internals.memory_of, copied()) for _, own in written)
        return bool(others), is_copied or any(other not in self.rolled.lent for other in others)

    def run(self, loop: RunLoop, axes: Sequence[int], checks: int = 0) -> list[Any]:
        """The value of each result. A collected result has the steps first, in the order of `rolled.reverse`.

        `axes` says for each result where in memory the steps should lie. The last `checks` results are flags, and it
        raises `Mistaken` unless all are true.
        """
        rolled, found = self.rolled, self.captured.found
        self.sizes, self.device = rolled.before_loop.sizes_from((), found), found[0].device
        self.values: dict[Ref, Tensor] = dict(
            zip(rolled.before_loop.weights, rolled.before_loop.weights_from(found, found[0], self.sizes), strict=True)
        )
        step = self.captured.translation.step
        sequences = [self._sequence(*pair) for pair in zip(rolled.sequences, step.inputs, strict=False)]
        states = [self._initial(*pair) for pair in zip(rolled.states, step.states, strict=True)]
        wanted = {at: axis for (source, at), axis in zip(rolled.results, axes, strict=True) if source is Source.STACKED}
        wanted |= {at: access.axis for access, (source, at) in rolled.writes if source is Source.STACKED}
        stacked = [min(wanted.get(at, 0), len(ref.shape)) for at, ref in enumerate(step.outputs) if at >= len(states)]
        outputs = list(loop(self.captured, *zip(*sequences, strict=True), states, stacked, rolled.reverse))
        if checks and not all(outputs[at].all() for _, at in rolled.results[-checks:]):
            raise Mistaken
        for target, (source, at) in rolled.writes:
            self._write(target, outputs[at], stacked[at - len(states)] if source is Source.STACKED else None)
        for at, axis in enumerate(stacked, len(states)):
            outputs[at] = outputs[at].movedim(axis, 0) if axis else outputs[at]
        self.viewed = set[int]()
        for at, (access, calls) in rolled.views.items():
            view = functools.partial(self._view, calls)
            if at < len(states):
                outputs[at] = view(self._one_step(access, self.count - 1))
            elif access.stride and (access.stride < 0) == rolled.reverse and modes.is_eager([outputs[at]]):
                outputs[at] = torch.vmap(view, access.axis)(self._all_steps(access))
                self.viewed.add(at)
        return [self._result(source, at, outputs) for source, at in rolled.results]

    def _view(self, calls: Sequence[AtenCall], x: Tensor) -> Tensor:
        for call in calls:
            (x,) = call.repeat(lambda _, x=x: x, self.device, self.sizes)  # type: ignore[misc]
        return x

    def _number(self, text: str, step: Any = 0) -> Any:
        symbols = self.symbols
        symbols[self.rolled.counter] = self.first + step * self.period
        for name, values in self._floats.items():
            symbols[name] = values[step].item()
        return evaluated(text, symbols)

    def _for_all_steps(self, text: str) -> Any:
        steps = self.first + self.period * torch.arange(self.count, dtype=torch.float64, device="cpu")
        floats = {name: values[: self.count] for name, values in self._floats.items()}
        # Python's ints are exact at any size, and float64 is not. That shows where `%` or `//` meets a large number.
        if not (_CUTS.search(text) and _LARGE.search(f"{text} {list(self.symbols.values())}")):
            # An expression may have no form for tensors, as `and` has none. It is then evaluated step by step.
            with contextlib.suppress(AttributeError, NameError, RuntimeError):
                found = evaluated(text, {**self.symbols, **floats, self.rolled.counter: steps}, _FOR_ALL_STEPS)
                if not modes.is_eager([found]) or found.isfinite().all():
                    return found
        try:
            return torch.tensor([self._number(text, step) for step in range(self.count)], dtype=torch.float64)
        except (ArithmeticError, TypeError, ValueError):
            raise Mistaken from None

    def _float(self, name: str, factor: str, term: str) -> Tensor:
        """A Python float's value before each step and after the last, rounded as Python's own arithmetic rounds it."""
        is_sum = factor == "1"
        values = torch.full(
            (self.count + 1,), self._number(term if is_sum else factor), dtype=torch.float64, device="cpu"
        )
        values[0] = self.symbols[name]
        return values.cumsum(0) if is_sum else values.cumprod(0)

    def _in_order(self, x: Tensor, axis: int, descends: bool) -> Tensor:
        """A reversed loop takes its first step from the end of each sequence."""
        return x.flip(axis) if descends != self.rolled.reverse else x

    def _zeros(self, ref: Ref, *steps: Any) -> Tensor:
        shape = dims.substitute(ref.shape, self.sizes) if self.sizes else ref.shape
        return torch.zeros((), dtype=ref.dtype, device=self.device).expand((*steps, *shape))

    def _sequence(self, source: Access | Counting | None, ref: Ref) -> tuple[Tensor, int]:
        if source is None:
            return self._zeros(ref, self.count), 0
        if isinstance(source, Counting):
            return self._in_order(self._for_all_steps(source.text).to(self.device, ref.dtype), 0, False), 0
        if source.stride is None:
            base = self.values[source.base]
            places = self._in_order(self._for_all_steps(source.start).to(self.device, torch.int64), 0, False)
            return base.index_select(source.axis, places), source.axis
        x = self._in_order(self._all_steps(source), source.axis, source.stride < 0)
        # The loop's writes must not change what the backward pass reads.
        return x.clone() if source.base in self.rolled.written else x, source.axis

    def _all_steps(self, access: Access) -> Tensor:
        """A view with the steps along `axis`, in the order of memory."""
        assert access.stride is not None
        base, axis, stride, width = self.values[access.base], access.axis, abs(access.stride), access.width or 1
        low, span = (
            self._number(access.start, 0 if access.stride > 0 else self.count - 1),
            (self.count - 1) * stride + width,
        )
        if type(span) is not int or span != base.shape[axis]:
            base = base.narrow(axis, low, span)
        if access.width is None:
            return base if stride == 1 else base[(*[slice(None)] * axis, slice(None, None, stride))]
        if width == stride:
            return torch.unflatten(base, axis, (self.count, width))
        return base.unfold(axis, width, stride).movedim(-1, axis + 1)

    def _one_step(self, access: Access, step: Any) -> Tensor:
        base, start = self.values[access.base], self._number(access.start, step)
        return (
            base.select(access.axis, start) if access.width is None else base.narrow(access.axis, start, access.width)
        )

    def _initial(self, source: Any, ref: Ref) -> Tensor:
        if source is None:
            return self._zeros(ref)
        if isinstance(source, Access):
            return self._one_step(source, 0).clone()
        # The function may change it in place before the backward pass, as the plain loop often allows.
        return self.values[source].clone() if self.rolled.written or torch.is_grad_enabled() else self.values[source]

    def _write(self, target: Access, value: Tensor, axis: int | None) -> None:
        if target.stride is None:
            self.values[target.base].copy_(value)
        elif axis is None:
            self._one_step(target, self.count).copy_(value)
        else:
            self._all_steps(target).copy_(self._in_order(value, axis, target.stride < 0))

    def _result(self, source: Source, at: Any, outputs: Sequence[Tensor]) -> Any:
        if source in (Source.FINAL, Source.STACKED):
            return outputs[at]
        if source is Source.NUMBER:
            return self._number(at, self.count - 1)
        if source is Source.NUMBERS:
            return [self._number(at, step) for step in range(self.count)]
        return self.values[at] if source is Source.VALUE else at
