"""One run of a `for` statement: which of its steps run as written, and when to try to fuse the next ones.

A step is traced only after a real one. That shows where the states are kept and whether the loop holds a longer one,
and it gives a state that starts as None its first value. Later calls find the proof, and need no such step.
"""

import contextvars
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opforge.arrays.torch import internals
from opforge.compiler.loops import LARGE_PRODUCTS
from opforge.torch import proving
from opforge.torch.capture.outcomes import BY_NUMBER, Captured, Refusal
from opforge.torch.capture.rolled import NOTHING_VARIES
from opforge.torch.loops.attempts import Attempt, Missing
from opforge.torch.loops.deferred import Deferred
from opforge.torch.loops.frames import Frame
from opforge.torch.loops.iterables import Steps
from opforge.torch.loops.places import COLLECTING, Snapshot, merged, value_at
from opforge.torch.loops.reports import Report, reports
from opforge.torch.loops.running import Segment
from opforge.torch.loops.sites import Site
from opforge.torch.looping import DATA_ERRORS
from opforge.transforms.refusals import Unfusable, warn_once

# Fewer steps are not worth a call. A loop that indexes no tensor is taken for one over time only from the second count.
_FEWEST_STEPS, _FEWEST_UNINDEXED = 2, 8
# A loop of up to so many steps may be one over layers or stages, and is unrolled in the step of a loop around it.
_SHORT = 32
# A branch that repeats within so many steps makes them one step.
_LONGEST_PERIOD = 8
# Attempts in a row that may fail, because early steps differ from later ones.
_MOST_FAILURES = 3
_CONTAINERS = (torch.nn.ModuleList, torch.nn.ParameterList, torch.nn.Sequential, list, tuple)

_UNEVEN = Unfusable("its items differ in shape or dtype", "pad them to one shape")
_SHARED = Unfusable("it writes to a tensor whose memory it also reaches under another name", "clone that tensor first")
_ALTERNATES = Unfusable("its steps keep taking different branches", "compute both sides and choose with where")

# The innermost loop that may still be fused.
_around: contextvars.ContextVar["Loop | None"] = contextvars.ContextVar("around", default=None)


class Loop:
    """Iterating gives the loop's items, and between them this object wherever it wants a `visit`."""

    def __init__(self, site: Site, frame: Frame, items: Any) -> None:
        self.site, self.frame, self.items = site, frame, items
        self.position: Any = 0
        self.scope: Any = None
        self._visits = isinstance(items, Steps) and internals.hint_of(items.count) > _FEWEST_STEPS
        self._is_over_time = self._indexes_tensors = self._ends_plainly = False
        self._reason: Unfusable | None = None
        self._token: Any = None
        self._snapshot: Snapshot | None = None
        self._misses = self._failures = self._next_visit = 0
        # The translation of a proof that held before the last step, which ran as written.
        self._held: Any = None
        self._fused: list[tuple[Any, Segment]] = []
        self._route: tuple[int, ...] | None = None

    def __enter__(self) -> "Loop":
        return self

    def __exit__(self, error: Any, *others: Any) -> None:
        if self._token is not None:
            _around.reset(self._token)
        if error is not None:
            return
        is_fused = 2 * sum(internals.hint_of(own.count) * own.period for _, own in self._fused) > internals.hint_of(
            self.position
        )
        reason = self._reason if self._is_over_time and not is_fused and self._deserves_warning() else None
        if self._is_over_time:
            self._note_route()
        if (found := reports.get()) is not None:
            found.append(
                Report(self.site.place, self.items, [own for _, own in self._fused], self._is_over_time, self._reason)
            )
        elif reason is not None:
            warn_once(self.site, f"fuse: the loop at {self.site.place}", reason.at(self.site.place))

    def __iter__(self) -> Iterator[Any]:
        return self._with_visits() if self._visits else iter(self.items)

    def _with_visits(self) -> Iterator[Any]:
        self.scope = self.site.scope()
        while self._visits and self.position < self.items.count:
            if self.position >= self._next_visit:
                position = self.position
                yield self
                if self.position is not position or not self._visits:
                    continue
            self.position += 1
            yield self.items.at(self.position - 1)
        # A refused loop that holds no other loop goes on in the copy of its body that is not rewritten.
        self._ends_plainly = self._is_over_time and self._reason is not None and not self.site.holds_loops
        self.scope = self._snapshot = None
        yield from () if self._ends_plainly else self._remaining()

    def rest(self) -> Any:
        return self._remaining() if self._ends_plainly else ()

    def _remaining(self) -> Any:
        if not self.position < self.items.count:
            return ()
        first, self.position = int(self.position), self.items.count
        return itertools.islice(self.items, first, None) if first else self.items

    def visit(self) -> bool:
        """Whether it has run steps, and left the loop's variables in the scope."""
        if not self._is_over_time and not self._start():
            self._visits = False
            return False
        if self._snapshot is not None:
            usage, changes = self.site.usage, self._snapshot.changes(self.site.usage.tail)
            self.site.places = merged(self.site.places or (), changes, usage.carried, usage.results)
        may_trace, self._snapshot = self._snapshot is not None or self._route is not None, None
        held, self._held = self._held, None
        if internals.hint_of(self.items.count - self.position) < _FEWEST_STEPS or not self._is_on_route():
            return False
        if self.site.places is None:
            return self._watch_next_step()
        try:
            attempt, outcome = self._attempt(may_trace)
        except Missing as missing:
            return self._failed(Refusal(*missing.args or [None], settles=True)) if may_trace else self._missed()
        if isinstance(outcome, Refusal):
            return self._missed() if outcome is proving.UNKNOWN and not may_trace else self._failed(outcome)
        return self._run(attempt, outcome, held is outcome.translation)

    def _start(self) -> bool:
        """Whether this may be a loop over time."""
        site, count, outer = self.site, self.items.count, _around.get()
        indexed = [_resolved(self.scope, names) for names in site.subscripted]
        if any(isinstance(x, _CONTAINERS) and len(x) and _is_layer(x[0]) for x in indexed):
            return False
        self._indexes_tensors = self.items.has_tensors or any(
            isinstance(x, Tensor | Deferred | Steps)
            or (isinstance(x, list | tuple) and x and not isinstance(x[0], int | float | str))
            for x in indexed
        )
        is_long = not isinstance(count, int) or count >= _FEWEST_UNINDEXED
        if not self._indexes_tensors and (site.has_no_tensors or not (is_long or site.reads_its_number)):
            return False
        if outer is not None and outer._visits:
            outer.site.holds_loops = True
            if (
                isinstance(count, int)
                and count <= _SHORT
                and not (self._indexes_tensors and count > internals.hint_of(outer.items.count))
            ):
                return False
            outer._visits = outer._is_over_time = False
        self._is_over_time, self._token = True, _around.set(self)
        self._reason, self._visits = site.obstacle, site.obstacle is None
        if not torch.compiler.is_exporting() and (known := site.routes.get((count, torch.is_grad_enabled()))):
            self._route = known[0] if known[1] or internals.saving_hooks(True) else None
        return site.obstacle is None

    def _is_on_route(self) -> bool:
        if self._route is None or self.position in self._route:
            return True
        self._visits = self.position < max(self._route, default=0)
        return False

    def _note_route(self) -> None:
        """Checkpointing runs a loop again, and a seed must give the same numbers again. Both need the same steps fused."""
        draws = any(own.captured.translation.draws for _, own in self._fused)
        if self._route is None and (draws or internals.saving_hooks(True)) and not torch.compiler.is_exporting():
            self.site.routes[self.items.count, torch.is_grad_enabled()] = tuple([at for at, _ in self._fused]), draws

    def _attempt(self, may_trace: bool) -> tuple[Attempt, Captured | Refusal]:
        """The scope shows a trace some variables in another form, and gets their own values back."""
        site, scope = self.site, self.scope
        scope._opforge_step, scope._opforge_position, scope._opforge_items = (
            site.step,
            int(self.position),
            self.items.traced(),
        )
        if scope._opforge_items is None:
            raise Missing(_UNEVEN)
        for name in site.usage.indexed | site.lazy:
            value = getattr(scope, name)
            if name in site.usage.carried and isinstance(value, Deferred | Steps):
                value = value.real()
            elif isinstance(value, Deferred):
                value = value.settled()
            elif isinstance(value, Steps) or (name in site.usage.indexed and type(value) in (list, tuple)):
                value = value if (steps := self.frame.as_steps(value)) is None else steps.traced() or value
            setattr(scope, name, value)
        device = next((x.device for x in vars(scope).values() if isinstance(x, Tensor | Deferred)), None)
        attempt = Attempt(site, scope, self.frame, device, fills=not may_trace)
        collecting = {
            id(x) for place, x in zip(attempt.layout.places, attempt.values, strict=True) if place.kind in COLLECTING
        }
        for name in site.lazy:
            self.frame.expand_all(getattr(scope, name), collecting)
        if may_trace and not self._indexes_tensors and len(attempt.given) == 1 and not self._leaves_tensors(attempt):
            return attempt, Refusal(NOTHING_VARIES)
        return attempt, attempt.outcome(may_trace)

    def _leaves_tensors(self, attempt: Attempt) -> bool:
        values = [
            getattr(self.scope, place.path[0][1], None) if place.is_result else x
            for place, x in zip(attempt.layout.places, attempt.values, strict=True)
        ]
        return any(
            isinstance(x, Tensor) or (type(x) is list and x and not isinstance(x[-1], int | float | str))
            for x in values
        ) or bool(self.site.usage.results)

    def _run(self, attempt: Attempt, captured: Captured, held_before: bool) -> bool:
        remaining = self.items.count - self.position
        segment = Segment(captured, attempt.given, remaining, self.site.period)
        rolled, (is_shared, with_others) = segment.rolled, segment.shares_memory()
        if (
            rolled.period % segment.period == 0
            and segment.period < rolled.period <= _LONGEST_PERIOD
            and 4 * rolled.period <= internals.hint_of(self.items.count)
        ):
            self.site.period = rolled.period
            return self._watch_next_step()
        if (rolled.runs_first or is_shared) and not held_before and self._route is None:
            self._held = captured.translation
            return False
        if with_others:
            return self._failed(Refusal(_SHARED))
        if (
            internals.hint_of(segment.count) < _FEWEST_STEPS
            and internals.hint_of(segment.count) * segment.period < _FEWEST_STEPS
        ):
            return self._failed(Refusal(_ALTERNATES, settles=True)) if rolled.conditions else False
        try:
            attempt.run(segment)
        except DATA_ERRORS:
            # The plain steps raise PyTorch's own error.
            return self._failed(Refusal(None))
        self._fused.append((self.position, segment))
        self.position = self.position + segment.count * segment.period
        self._misses = self._failures = 0
        return True

    def _missed(self) -> bool:
        """No proof is known. One may be after this step, so only the next is watched, which takes longer."""
        self._misses += 1
        return (self._misses > 1 or torch.is_grad_enabled() not in self.site.modes) and self._watch_next_step()

    def _watch_next_step(self) -> bool:
        self.site.modes.add(torch.is_grad_enabled())
        self._snapshot = Snapshot(self.scope, self.site.usage.given)
        return False

    def _failed(self, refusal: Refusal) -> bool:
        self._failures += 1
        self._reason = refusal.reason or self._reason
        self._visits = refusal.settles and self._failures < _MOST_FAILURES
        self.site.has_no_tensors |= refusal.reason is NOTHING_VARIES
        return self._visits and self._watch_next_step()

    def _deserves_warning(self) -> bool:
        """A loop that only looks like one over time is silent."""
        cause, count = self._reason and self._reason.cause, internals.hint_of(self.items.count)
        if cause in (NOTHING_VARIES.cause, _UNEVEN.cause) or (
            cause == BY_NUMBER.cause and count <= _SHORT and not self._indexes_tensors
        ):
            return False
        return self._indexes_tensors or (count >= _FEWEST_UNINDEXED and cause != LARGE_PRODUCTS.cause)


def _resolved(scope: Any, names: tuple[str, ...]) -> Any:
    """Without running a property."""
    value = scope
    for name in names:
        own = getattr(value, "__dict__", {})
        value = next(
            (
                table[name]
                for table in (own, *[own.get(key, ()) for key in ("_modules", "_parameters", "_buffers")])
                if name in table
            ),
            None,
        )
    return value


def _is_layer(item: Any) -> bool:
    return callable(item) or isinstance(item, torch.nn.Parameter)
