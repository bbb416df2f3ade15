"""One attempt to fuse a loop's next steps: its places are read, a proof is looked up, and the results are put back."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opforge.arrays.torch import internals, modes
from opforge.torch import fusing, proving
from opforge.torch.capture.comparison import difference, translated_step
from opforge.torch.capture.outcomes import Captured, Refusal
from opforge.torch.capture.rolled import Source
from opforge.torch.loops.flattening import (
    CONSTANT,
    KEPT,
    TENSOR,
    UNSET,
    Flat,
    Layout,
    built,
    flatten,
    has_others,
    leaf_kinds,
)
from opforge.torch.loops.frames import Frame
from opforge.torch.loops.iterables import Counted
from opforge.torch.loops.lists import Origin, Run
from opforge.torch.loops.places import COLLECTING, Kind, Place, put, value_at
from opforge.torch.loops.running import Segment
from opforge.torch.loops.sites import Site
from opforge.transforms.refusals import Unfusable

_NOTHING = (CONSTANT, UNSET)


class Missing(Exception):
    """A place does not hold what a step needs there. It may once another step has run."""


@functools.cache
def _on(device: torch.device) -> Tensor:
    with modes.unwatched():
        return torch.zeros((), dtype=torch.bool, device=device)


class Attempt:
    """With `fills`, a number that an earlier call saw turn into a tensor is taken for such a tensor. Raises `Missing`."""

    def __init__(self, site: Site, scope: Any, frame: Frame, device: torch.device | None, fills: bool) -> None:
        self.site, self.scope, self.frame = site, scope, frame
        self.filled: set[int] = set()
        self.values: list[Any] = []
        leaves: list[Any] = []
        layouts = tuple([self._read(place, leaves, fills) for place in site.places or ()])
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        self.given = [_on(tensors[0].device if tensors else device or torch.device("cpu")), *tensors]
        self.layout = Layout(
            site.places or (), layouts, tuple([x for x in leaves if not isinstance(x, Tensor)]), site.period
        )
        pairs, position = zip(self.layout.places, self.values, strict=True), scope._opforge_position
        scope._opforge_bases = tuple(
            [x - own.number * position if own.kind is Kind.COUNTER else None for own, x in pairs]
        )

    def _read(self, place: Place, leaves: list[Any], fills: bool) -> Any:
        try:
            value = UNSET if place.is_result else value_at(self.scope, place.path)
        except (AttributeError, LookupError, TypeError):
            raise Missing from None
        self.values.append(value)
        if place.kind in COLLECTING:
            if type(value) is not list:
                raise Missing
            count = place.number if self.frame.holds_runs(value) else min(place.number, len(value))
            value = [self.frame.item(value, position) for position in range(-count, 0)]
        elif place.kind is not Kind.STATE:
            if place.kind is Kind.COUNTER and type(value) is not int:
                raise Missing
            return _NOTHING
        if len(place.path) == 1 and place.path[0][1] in self.site.usage.arithmetic:
            if isinstance(value, Tensor) and not torch.compiler.is_exporting():
                self.site.types[place] = value.shape, value.dtype, value.device
            elif fills and type(value) in (int, float) and place in self.site.types:
                shape, dtype, device = self.site.types[place]
                value = torch.full(shape, value, dtype=dtype, device=device)
                self.filled.add(1 + sum(isinstance(x, Tensor) for x in leaves))
        if has_others(layout := flatten(value, leaves)):
            raise Missing(
                Unfusable(
                    f"{place.name} holds a {type(value).__name__} that changes from step to step",
                    "keep its tensors in a tuple or a dict",
                )
            )
        return layout

    def outcome(self, may_trace: bool) -> Captured | Refusal:
        given = self.given
        if modes.is_autocasting(given[0].device):
            given = list(map(modes.widened, given))
        purpose = fusing.purpose_on(modes.is_host(given[0].device), False, False)._replace(is_written=True)
        shapes, sizes = [(None,) * x.dim() for x in given], tuple([size for x in given for size in x.shape])
        request = proving.Request(self.scope, Flat, self.layout, purpose, 1, given, shapes, sizes, lambda: given)
        outcome = proving.outcome_of(request._replace(may_trace=may_trace, difference=self._difference))
        return (
            proving.UNKNOWN
            if type(outcome) is Captured and not self.filled <= outcome.layout.takes_numbers
            else outcome
        )

    def run(self, segment: Segment) -> None:
        rolled, places = segment.rolled, self.layout.places
        owners = [place for place, (own, items) in zip(places, rolled.layouts, strict=True) for _ in _kinds(own, items)]
        results = iter(
            zip(
                segment.run(fusing.run_step, [self.site.axes.get(own, 0) for own in owners]),
                rolled.results,
                strict=True,
            )
        )
        # The state that each final result is also the last item of a list for.
        taken = [[next(results) for _ in _kinds(*layouts)] for layouts in rolled.layouts]
        outputs = segment.captured.translation.step.outputs
        finals = {outputs[at]: value for own in taken for value, (source, at) in own if source is Source.FINAL}
        for place, old, (layout, items), own in zip(places, self.values, rolled.layouts, taken, strict=True):
            leaves = iter([value for value, _ in own])
            new = built(layout, leaves)
            if place.kind is Kind.COUNTER:
                put(self.scope, place.path, old + place.number * segment.count * segment.period)
            elif place.kind in COLLECTING and items:
                added = own[len(leaf_kinds(layout)) :]
                state = finals.get(outputs[added[-1][1][1]]) if items[-1] == TENSOR else None
                self._collect(place, old, items, added, state, segment)
            elif place.is_result or (place.kind is Kind.STATE and items != KEPT):
                put(self.scope, place.path, new)

    def _collect(self, place: Place, entries: list[Any], items: Any, added: Any, state: Any, segment: Segment) -> None:
        reverse, at_start = segment.rolled.reverse, place.kind is Kind.PREPENDED
        columns = [value for value, _ in added]
        if all(item == TENSOR for item in items) and len({(x.dtype, *map(str, x.shape)) for x in columns}) == 1:
            whole = columns[0] if len(columns) == 1 else torch.stack(columns[:: -1 if reverse else 1], 1).flatten(0, 1)
            places, origin = Counted(0, 1, whole.shape[0]), Origin(self.site.axes, place, state, 0 if reverse else -1)
            # Another list may have the same items.
            origin.is_shared = segment.rolled.results.count(added[0][1]) > 1
            run = Run(whole, places.cut(slice(None, None, -1)) if reverse != at_start else places, origin)
            return self.frame.add(entries, run, at_start)
        count = int(segment.count)
        for position, (value, (source, _)) in enumerate(added):
            if source is Source.STACKED:
                columns[position] = torch.unbind_copy(value)[:: -1 if reverse else 1]
            elif source is Source.CONSTANT:
                columns[position] = [value] * count
        steps = [iter([column[step] for column in columns]) for step in range(count)]
        found = [built(item, leaves) for leaves in steps for item in items]
        entries[:] = [*found[::-1], *entries] if at_start else [*entries, *found]

    def _difference(self, captured: Captured, given: Sequence[Tensor]) -> Unfusable | None:
        flat, rolled = Flat(self.scope, self.layout), captured.layout
        # A write to a tensor that is not in a place could not be undone.
        if not rolled.written <= set(rolled.ahead.step.leaves[: len(given)]):
            return None

        def real(inputs: Sequence[Tensor]) -> list[Tensor]:
            before = [
                getattr(self.scope, own.path[0][1], UNSET) if own.is_result else value_at(self.scope, own.path)
                for own in self.layout.places
            ]
            try:
                placed = flat.place(flat.values(inputs[1:])[0])
                flat.run()
                return [torch.as_tensor(x) for each in flat.taken(placed) for x in (*each.state, *each.added)]
            finally:
                flat.restore(before)

        def translated(inputs: Sequence[Tensor]) -> list[Tensor]:
            results = Segment(captured, inputs, self.layout.period, self.layout.period).run(
                _one_step, [0] * len(rolled.results)
            )
            pairs = zip(results, rolled.results, strict=True)
            return [
                torch.as_tensor(x[0] if source in (Source.STACKED, Source.NUMBERS) else x) for x, (source, _) in pairs
            ]

        return difference(captured, given, real, translated)


def _kinds(layout: Any, items: Any) -> list[str]:
    return [kind for own in (layout, *(() if items == KEPT else items)) for kind in leaf_kinds(own)]


def _one_step(captured: Captured, xs: Any, axes: Any, states: Any, stacked: Any, reverse: bool) -> list[Tensor]:
    inputs = [*[x.select(axis, 0) for x, axis in zip(xs, axes, strict=True)], *states]
    sizes = captured.translation.sizes_from([x.shape for x in inputs], captured.found)
    results = translated_step(captured, sizes, inputs)
    return [*results[: len(states)], *map(torch.unsqueeze, results[len(states) :], stacked)]
