"""One attempt to fuse a loop's next steps: its places are read, a proof is looked up, and the results are put back."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opforge.arrays.torch import modes, routes
from opforge.kernels import gpu
from opforge.torch.capture import proving
from opforge.torch.capture.comparison import difference, translated_step
from opforge.torch.capture.outcomes import ASKS_FOR_GRADIENTS, TWO_NAMES, Captured, Refusal
from opforge.torch.capture.rolled import Source
from opforge.torch.loops import collecting, lists
from opforge.torch.loops.deferred import Deferred
from opforge.torch.loops.flattening import (
    CHECKS,
    CONSTANT,
    UNSET,
    Flat,
    Layout,
    Taken,
    built,
    flatten,
    has_others,
    leaf_kinds,
)
from opforge.torch.loops.frames import Frame, Listed
from opforge.torch.loops.iterables import Steps
from opforge.torch.loops.places import COLLECTING, TYPES, Kind, Place, put, value_at
from opforge.torch.loops.recognising import UNEVEN
from opforge.torch.loops.running import Segment
from opforge.torch.loops.sites import Site
from opforge.torch.steps import fusing
from opforge.transforms.refusals import Unfusable

_NOTHING = (CONSTANT, UNSET)
_CHANGES_ITS_ITEMS = Unfusable("it changes the list that it runs over", "append to a new list")
_CPU = torch.device("cpu")
_PURPOSES = {flag: fusing.purpose_for(flag, False, False)._replace(is_written=True) for flag in (False, True)}


class Missing(Exception):
    """A place does not hold what a step needs there. It may once another step has run."""

    def __init__(self, reason: Unfusable | None = None) -> None:
        self.reason = reason


def shown_to_a_trace(site: Site, scope: Any, frame: Frame, items: Steps, position: Any) -> dict[str, Any]:
    """Give the scope's variables a form that a trace can follow. Returns the values that they had."""
    scope._opforge_step, scope._opforge_position, scope._opforge_items = site.step, position, items.traced()
    vars(scope).update(dict.fromkeys(site.usage.results, UNSET))
    originals = {name: getattr(scope, name) for name in site.usage.indexed | site.lazy}
    # What the steps read in place of the function's own tensors. A write to those would not reach these copies.
    scope._opforge_copies = copies = list[Any](items.leaves())
    for name, value in originals.items():
        if isinstance(value, Deferred | Steps) and name in site.usage.carried:
            setattr(scope, name, value.real())
        elif isinstance(value, Deferred):
            setattr(scope, name, value.settled())
            copies.append(value)
        elif isinstance(value, Steps) or (name in site.usage.indexed and type(value) in (list, tuple)):
            steps = frame.as_steps(value)
            if steps is not None and (traced := steps.traced()) is not None:
                setattr(scope, name, traced)
                copies.append(steps)
    return originals


@functools.cache
def _on(device: torch.device) -> Tensor:
    with modes.unwatched():
        return torch.zeros((), dtype=torch.bool, device=device)


class Attempt:
    """Reads the loop's places, and raises `Missing` if one does not hold what a step needs.

    Where a place has an entry in `types`, a number in it stands for a tensor of that type, filled with the number.
    `given` has a tensor that only stands for the device, then the tensors in the places.
    """

    def __init__(self, site: Site, scope: Any, frame: Frame, types: Mapping[Place, Any]) -> None:
        if scope._opforge_items is None:
            raise Missing(UNEVEN)
        self._site, self._scope, self._frame, places = site, scope, frame, site.places or ()
        # A branch may be assumed only in an eager call, since checking the assumption needs real values.
        assumes = site.assumes and modes.is_eager(()) and not torch.compiler.is_exporting()
        scope._opforge_checks, places = ([], (*places, CHECKS)) if assumes else (None, places)
        try:
            self._values = [UNSET if place.is_result else value_at(scope, place.path) for place in places]
        except (AttributeError, LookupError, TypeError):
            raise Missing from None
        self._check_lists(places)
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

    def _check_lists(self, places: Sequence[Place]) -> None:
        collected = [id(x) for place, x in zip(places, self._values, strict=True) if place.kind in COLLECTING]
        if len(set(collected)) < len(collected):
            raise Missing(TWO_NAMES)
        read = {id(own.items) for own in self._scope._opforge_copies if isinstance(own, Listed)}
        if read and not read.isdisjoint(
            [*collected, *[id(value_at(self._scope, place.path[:-1])) for place in places]]
        ):
            raise Missing(_CHANGES_ITS_ITEMS)

    def _read(self, place: Place, value: Any, leaves: list[Any], types: Mapping[Place, Any]) -> Any:
        if place.kind in TYPES and type(value) not in TYPES[place.kind]:
            raise Missing
        if place.kind is Kind.APPENDED:
            count = place.tail and min(place.tail, self._frame.length(value))
            value = [self._frame.item(value, position) for position in range(-count, 0)]
        elif place.kind in COLLECTING:
            keys = [self._next_key(place) - place.growth * back for back in range(place.tail, 0, -1)]
            if not all(key in value if type(value) is dict else 0 <= key < len(value) for key in keys):
                raise Missing
            value = [self._frame.item(value, key) for key in keys]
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

    def _next_key(self, place: Place) -> Any:
        """The key that the next step will assign to. It is a guess, which the trace checks."""
        number = self._scope._opforge_items.leaves()[0].at(self._scope._opforge_position)
        return number + self._site.usage.filled[place.path[0][1]][0]

    def _base(self, place: Place, value: Any) -> Any:
        """For a counter or a length, which grows with each step, the value that it would have had at step 0."""
        if place.kind is Kind.APPENDED and place.tail:
            value = self._frame.length(value)
        elif place.tail:
            value = self._next_key(place)
        elif place.kind is not Kind.COUNTER:
            return value if place.kind is Kind.FLOAT else None
        return value - place.growth * self._scope._opforge_position

    def has_tensors(self) -> bool:
        lasts = [x[-1] for x in self._values if type(x) is list and x]
        is_plain = all(isinstance(x, int | float | str) for x in lasts)
        return len(self.given) > 1 or not is_plain

    def outcome(self, may_trace: bool) -> Captured | Refusal:
        given, device = self.given, self.given[0].device
        if device.type == "meta":
            return Refusal(None)
        given = list(map(modes.widened, given)) if modes.is_autocasting(device) else given
        request = proving.Request(
            target=self._scope,
            adapter=Flat,
            layout=self._layout,
            purpose=_PURPOSES[routes.has_loop_kernels(device)],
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
        asks = type(outcome) is Captured and outcome.layout.asks_for_gradients
        if asks and not all(x.requires_grad for x in self.given if x.is_floating_point()):
            return Refusal(ASKS_FOR_GRADIENTS, settles=True)
        if is_guess or type(outcome) is not Captured or not modes.is_autocasting(device):
            return proving.UNKNOWN if is_guess else outcome
        key = id(outcome.translation), torch.get_autocast_dtype(device.type), *[x.dtype for x in self.given]
        if key not in self._site.dtypes:
            self._site.dtypes[key] = outcome.translation, self._real_dtypes(outcome)
        self._dtypes = self._site.dtypes[key][1]
        return proving.UNKNOWN if self._dtypes is None else outcome

    def _real_dtypes(self, captured: Captured) -> list[Any] | None:
        """The dtypes of a real step's results under autocast, or None if a state's dtype changes.

        A fused step is computed in float32, and its results are then cast to these.
        """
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

    def copied_tensors(self) -> list[Tensor]:
        """The tensors of which the steps read a copy. A write to one of them would not reach the steps."""
        found: list[Any] = []
        for own in self._scope._opforge_copies:
            own = getattr(own, "base", own)
            found += own.slices() if isinstance(own, Deferred) else own.items if isinstance(own, Listed) else ()
        return [y for x in found for y in (x.output.tensors() if type(x) is lists.Run else (x,))]

    def run(self, segment: Segment) -> None:
        """Run the segment and put its results in the places. It may raise `Mistaken`, but only before any change."""
        rolled, places = segment.rolled, self._layout.places
        counts = [_leaves(*layouts[:2]) for layouts in rolled.layouts]
        owners = [place for place, count in zip(places, counts, strict=True) for _ in range(count)]
        axes, checks = [self._site.axes.get(own, 0) for own in owners], counts[-1] if CHECKS in places else 0
        # Steps that took the wrong side of a branch may meet any data.
        token = gpu.raising.set(checks > 0)
        try:
            values = segment.run(fusing.run_step, axes, checks)
        finally:
            gpu.raising.reset(token)
        if self._dtypes is not None:
            values = [x if dtype is None else x.to(dtype) for x, dtype in zip(values, self._dtypes, strict=True)]
        values = collecting.with_outputs(values, owners, segment, self._site.axes)
        for place, old, (layout, items, kept), count in zip(places, self._values, rolled.layouts, counts, strict=True):
            own, values = values[:count], values[count:]
            if place.kind is Kind.COUNTER:
                put(self._scope, place.path, old + place.growth * segment.count * segment.period)
            elif place.kind in COLLECTING and items and place is not CHECKS:
                collecting.add(self._frame, place, old, items, own[len(leaf_kinds(layout)) :], segment)
            elif place.kind in (Kind.FLOAT, Kind.RESULT, Kind.STATE):
                put(self._scope, place.path, built(layout, iter(own), old, kept))

    def _can_be_undone(self, captured: Captured) -> bool:
        """Whether a trial step can be undone, which needs every tensor that it writes to be in a place."""
        return bool(captured.layout.written <= set(captured.layout.before_loop.step.leaves[: len(self.given)]))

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
    return sum(len(leaf_kinds(own)) for own in (layout, *items))


def _one_step(captured: Captured, xs: Any, axes: Any, states: Any, stacked: Any, reverse: bool) -> list[Tensor]:
    inputs = [*[x.select(axis, 0) for x, axis in zip(xs, axes, strict=True)], *states]
    sizes = captured.translation.sizes_from([x.shape for x in inputs], captured.found)
    results = translated_step(captured, sizes, inputs)
    return [*results[: len(states)], *map(torch.unsqueeze, results[len(states) :], stacked)]
