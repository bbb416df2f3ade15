"""One attempt to fuse a loop's next steps: its places are read, a proof is looked up, and the results are put back."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opforge.arrays.torch import modes
from opforge.torch import fusing, proving
from opforge.torch.capture.comparison import difference, translated_step
from opforge.torch.capture.outcomes import Captured, Refusal
from opforge.torch.capture.rolled import Source
from opforge.torch.loops import lists
from opforge.torch.loops.deferred import Deferred
from opforge.torch.loops.flattening import (
    CHECKS,
    CONSTANT,
    KEPT,
    TENSOR,
    UNSET,
    Flat,
    Layout,
    Taken,
    built,
    flatten,
    has_others,
    leaf_kinds,
)
from opforge.torch.loops.frames import Frame
from opforge.torch.loops.iterables import Counted, Steps
from opforge.torch.loops.places import COLLECTING, TYPES, Kind, Place, put, value_at
from opforge.torch.loops.recognising import UNEVEN
from opforge.torch.loops.running import Segment
from opforge.torch.loops.sites import Site
from opforge.transforms.refusals import Unfusable

_NOTHING = (CONSTANT, UNSET)
_CPU = torch.device("cpu")
_PURPOSES = {host: fusing.purpose_on(host, False, False)._replace(is_written=True) for host in (False, True)}


class Missing(Exception):
    """A place does not hold what a step needs there. It may once another step has run."""

    def __init__(self, reason: Unfusable | None = None) -> None:
        self.reason = reason


def shown_to_a_trace(site: Site, scope: Any, frame: Frame, items: Steps, position: Any) -> dict[str, Any]:
    """Give the scope's variables a form that a trace can follow. Returns the values that they had."""
    scope._opforge_step, scope._opforge_position, scope._opforge_items = site.step, position, items.traced()
    vars(scope).update(dict.fromkeys(site.usage.results, UNSET))
    originals = {name: getattr(scope, name) for name in site.usage.indexed | site.lazy}
    for name, value in originals.items():
        if isinstance(value, Deferred):
            setattr(scope, name, value.real() if name in site.usage.carried else value.settled())
        elif isinstance(value, Steps) and name in site.usage.carried:
            setattr(scope, name, value.real())
        elif isinstance(value, Steps) or (name in site.usage.indexed and type(value) in (list, tuple)):
            steps = frame.as_steps(value)
            setattr(scope, name, value if steps is None or (traced := steps.traced()) is None else traced)
    return originals


@functools.cache
def _on(device: torch.device) -> Tensor:
    with modes.unwatched():
        return torch.zeros((), dtype=torch.bool, device=device)


class Attempt:
    """Raises `Missing`. A number in a place that has one of the `types` is taken for a tensor that is filled with it.

    `given` has a tensor that only stands for the device, then those in the places.
    """

    def __init__(self, site: Site, scope: Any, frame: Frame, types: Mapping[Place, Any]) -> None:
        if scope._opforge_items is None:
            raise Missing(UNEVEN)
        self._site, self._scope, self._frame, places = site, scope, frame, site.places or ()
        # The check needs the flags' values.
        assumes = site.assumes and modes.is_eager(()) and not torch.compiler.is_exporting()
        scope._opforge_checks, places = ([], (*places, CHECKS)) if assumes else (None, places)
        try:
            self._values = [UNSET if place.is_result else value_at(scope, place.path) for place in places]
        except (AttributeError, LookupError, TypeError):
            raise Missing from None
        self._filled: set[int] = set()
        self._dtypes: list[Any] | None = None
        leaves: list[Any] = []
        trees = tuple([self._read(*pair, leaves, types) for pair in zip(places, self._values, strict=True)])
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        others = (x.device for x in (*tensors, *vars(scope).values()) if isinstance(x, Tensor | Deferred))
        self.given = [_on(next(others, _CPU)), *tensors]
        self._layout = Layout(places, trees, tuple([x for x in leaves if not isinstance(x, Tensor)]), site.period)
        scope._opforge_bases = tuple(map(self._base, places, self._values))
        for name in site.lazy:
            frame.expand_all(getattr(scope, name), but=set(map(id, self._values)))

    def _read(self, place: Place, value: Any, leaves: list[Any], types: Mapping[Place, Any]) -> Any:
        if place.kind in TYPES and type(value) not in TYPES[place.kind]:
            raise Missing
        if place.kind is Kind.APPENDED:
            count = place.tail and min(place.tail, lists.length(value) if self._frame.holds_runs(value) else len(value))
            value = [self._frame.item(value, position) for position in range(-count, 0)]
        elif place.kind in COLLECTING:
            value = []
        elif place.kind is not Kind.STATE:
            return _NOTHING
        elif len(place.path) == 1 and place.path[0][1] in self._site.usage.arithmetic:
            if type(value) is Tensor:
                self._site.types[place] = value.shape, value.dtype, value.device
            elif type(value) in (int, float) and place in types:
                shape, dtype, device = types[place]
                value = torch.full(shape, value, dtype=dtype, device=device)
                self._filled.add(1 + sum(isinstance(x, Tensor) for x in leaves))
        if has_others(layout := flatten(self._frame.each(value), leaves)):
            cause = f"{place.name} holds a {type(value).__name__} that changes from step to step"
            raise Missing(Unfusable(cause, "keep its tensors in a tuple or a dict"))
        return layout

    def _base(self, place: Place, value: Any) -> Any:
        """What a number that moves with the step's own would be at step 0."""
        if place.kind is Kind.APPENDED and place.tail:
            value = lists.length(value) if self._frame.holds_runs(value) else len(value)
        elif place.kind is not Kind.COUNTER:
            return value if place.kind is Kind.FLOAT else None
        return value - place.growth * self._scope._opforge_position

    def has_tensors(self) -> bool:
        lasts = [x[-1] for x in self._values if type(x) is list and x]
        is_plain = all(isinstance(x, int | float | str) for x in lasts)
        return len(self.given) > 1 or not is_plain or bool(self._site.usage.results)

    def outcome(self, may_trace: bool) -> Captured | Refusal:
        given, device = self.given, self.given[0].device
        if device.type == "meta":
            return Refusal(None)
        given = list(map(modes.widened, given)) if modes.is_autocasting(device) else given
        request = proving.Request(
            target=self._scope,
            adapter=Flat,
            layout=self._layout,
            purpose=_PURPOSES[modes.is_host(device)],
            sequences=1,
            tensors=given,
            shapes=[(None,) * x.dim() for x in given],
            sizes=tuple([size for x in given for size in x.shape]),
            first_step=lambda: given,
            may_trace=may_trace,
            difference=self._difference,
        )
        outcome = proving.outcome_of(request)
        is_guess = type(outcome) is Captured and not self._filled <= outcome.layout.takes_numbers
        if is_guess or type(outcome) is not Captured or not modes.is_autocasting(device):
            return proving.UNKNOWN if is_guess else outcome
        key = id(outcome.translation), torch.get_autocast_dtype(device.type), *[x.dtype for x in self.given]
        if key not in self._site.dtypes:
            self._site.dtypes[key] = outcome.translation, self._real_dtypes(outcome)
        self._dtypes = self._site.dtypes[key][1]
        return proving.UNKNOWN if self._dtypes is None else outcome

    def _real_dtypes(self, captured: Captured) -> list[Any] | None:
        """A fused step is computed in float32, but its results get autocast's dtypes. None if a state's changes."""
        if not self._can_be_undone(captured):
            return None
        with (
            torch.no_grad(),
            torch.random.fork_rng([x.device for x in self.given[:1] if x.is_cuda]),
            modes.uncounted(self.given[0]),
        ):
            taken = self._real_step([x.clone() for x in self.given])
        states = [
            x for place, own in zip(self._layout.places, taken, strict=True) for x in own.state if not place.is_result
        ]
        if [x.dtype for x in states if isinstance(x, Tensor)] != [x.dtype for x in self.given[1:]]:
            return None
        return [getattr(x, "dtype", None) for own in taken for x in (*own.state, *own.added)]

    def run(self, segment: Segment) -> None:
        """Raises `Mistaken` before it changes anything."""
        rolled, places, outputs = segment.rolled, self._layout.places, segment.captured.translation.step.outputs
        counts = [_leaves(*layouts) for layouts in rolled.layouts]
        axes = [
            self._site.axes.get(place, 0) for place, count in zip(places, counts, strict=True) for _ in range(count)
        ]
        checks = counts[-1] if CHECKS in places else 0
        values = segment.run(fusing.run_step, axes, checks)
        if self._dtypes is not None:
            values = [x if dtype is None else x.to(dtype) for x, dtype in zip(values, self._dtypes, strict=True)]
        results = list(zip(values, rolled.results, strict=True))
        finals = {outputs[at]: value for value, (source, at) in results if source is Source.FINAL}
        for place, old, (layout, items), count in zip(places, self._values, rolled.layouts, counts, strict=True):
            own, results = results[:count], results[count:]
            if place.kind is Kind.COUNTER:
                put(self._scope, place.path, old + place.growth * segment.count * segment.period)
            elif place.kind in COLLECTING and items and place is not CHECKS:
                added = own[len(leaf_kinds(layout)) :]
                state = finals.get(outputs[added[-1][1][1]]) if items[-1] == TENSOR else None
                self._collect(place, old, items, added, state, segment)
            elif place.is_result or (place.kind in (Kind.STATE, Kind.FLOAT) and items != KEPT):
                put(self._scope, place.path, built(layout, iter([value for value, _ in own])))

    def _collect(self, place: Place, entries: Any, items: Any, added: Any, state: Any, segment: Segment) -> None:
        """`state` is the final one that is also the last item."""
        reverse, at_start = segment.rolled.reverse, place.kind is Kind.PREPENDED
        columns = [value for value, _ in added]
        if all(item == TENSOR for item in items) and len({(x.dtype, *map(str, x.shape)) for x in columns}) == 1:
            whole = columns[0] if len(columns) == 1 else torch.stack(columns[:: -1 if reverse else 1], 1).flatten(0, 1)
            places, origin = Counted(0, 1, whole.shape[0]), lists.Origin(self._site.axes, place, state, reverse - 1)
            # Another list may have the same items.
            origin.is_shared = segment.rolled.results.count(added[0][1]) > 1
            places = places.cut(slice(None, None, -1)) if reverse != at_start else places
            return self._frame.add(entries, lists.Run(whole, places, origin), at_start)
        count = int(segment.count)
        for position, (value, (source, _)) in enumerate(added):
            if source is Source.STACKED:
                columns[position] = lists.separate(value)[:: -1 if reverse else 1]
            elif source is Source.CONSTANT:
                columns[position] = [value] * count
        steps = [iter([column[step] for column in columns]) for step in range(count)]
        found = [built(item, leaves) for leaves in steps for item in items]
        if place.kind is Kind.FILLED:
            for key, value in found:
                entries[key] = value
        else:
            entries[:] = [*found[::-1], *entries] if at_start else [*entries, *found]

    def _can_be_undone(self, captured: Captured) -> bool:
        """Not a write to a tensor that is in no place."""
        return bool(captured.layout.written <= set(captured.layout.ahead.step.leaves[: len(self.given)]))

    def _real_step(self, inputs: Sequence[Tensor]) -> list[Taken]:
        flat = Flat(self._scope, self._layout)
        try:
            placed = flat.place(flat.values(inputs[1:])[0])
            flat.run()
            return flat.taken(placed)
        finally:
            flat.restore(self._values)

    def _difference(self, captured: Captured, given: Sequence[Tensor]) -> Unfusable | None:
        rolled, period = captured.layout, self._layout.period

        def real(inputs: Sequence[Tensor]) -> list[Tensor]:
            return [torch.as_tensor(x) for own in self._real_step(inputs) for x in (*own.state, *own.added)]

        def translated(inputs: Sequence[Tensor]) -> list[Tensor]:
            results = Segment(captured, inputs, period, period).run(_one_step, [0] * len(rolled.results))
            is_each = [source in (Source.STACKED, Source.NUMBERS) for source, _ in rolled.results]
            return [torch.as_tensor(x[0] if each else x) for x, each in zip(results, is_each, strict=True)]

        return difference(captured, given, real, translated) if self._can_be_undone(captured) else None


@functools.lru_cache(maxsize=1024)
def _leaves(layout: Any, items: Any) -> int:
    return sum(len(leaf_kinds(own)) for own in (layout, *(() if items == KEPT else items)))


def _one_step(captured: Captured, xs: Any, axes: Any, states: Any, stacked: Any, reverse: bool) -> list[Tensor]:
    inputs = [*[x.select(axis, 0) for x, axis in zip(xs, axes, strict=True)], *states]
    sizes = captured.translation.sizes_from([x.shape for x in inputs], captured.found)
    results = translated_step(captured, sizes, inputs)
    return [*results[: len(states)], *map(torch.unsqueeze, results[len(states) :], stacked)]
