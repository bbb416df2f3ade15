"""One run of a `for` statement: which of its steps run as written, and when to try to fuse the next ones.

A step is traced only after a real one. That shows where the states are kept and whether the loop holds a longer one,
and it gives a state that starts as None its first value. Later calls find the proof, and need no such step.
"""

import contextlib
import contextvars
import gc
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from opforge.arrays.torch import internals
from opforge.torch.capture import proving
from opforge.torch.capture.outcomes import Captured, Refusal
from opforge.torch.capture.rolled import NOTHING_VARIES
from opforge.torch.loops import exporting
from opforge.torch.loops.attempts import Attempt, Missing, shown_to_a_trace
from opforge.torch.loops.deferred import Deferred
from opforge.torch.loops.frames import Frame
from opforge.torch.loops.iterables import Endless, Steps
from opforge.torch.loops.places import Snapshot, merged
from opforge.torch.loops.recognising import FOREIGN, Signs, signs_of, signs_of_foreign
from opforge.torch.loops.reports import Report, reports
from opforge.torch.loops.running import Mistaken, Segment
from opforge.torch.loops.sites import Site
from opforge.torch.steps.looping import data_errors
from opforge.transforms.refusals import USE_WHERE, Unfusable, warn_once

# Fewer steps are not worth a call.
_FEWEST_STEPS = 2
# Where a branch repeats with a short period, the steps of one period are fused as one. The period may be this many
# steps, or more as long as they make at most this many calls.
_PERIOD, _PERIOD_CALLS = 8, 256
# Attempts in a row that may fail, because early steps differ from later ones.
_MOST_FAILURES = 3

_SHARED = Unfusable("it writes to a tensor whose memory it also reaches under another name", "clone that tensor first")
_RARE_CASE = Unfusable("its control flow depends on the data, and a step takes the rare side", USE_WHERE)
_ALTERNATES = Unfusable("its steps keep taking different branches", USE_WHERE)

# The innermost loop that may be one over time.
_around: contextvars.ContextVar["StepsLoop | None"] = contextvars.ContextVar("around", default=None)


def loop_over(site: Site, frame: Frame, items: Any) -> "Loop":
    if isinstance(items, Steps):
        return (StepsLoop if internals.hint_of(items.count) > _FEWEST_STEPS else Loop)(site, frame, items)
    return (ForeignLoop if site.subscripted or site.zips else Loop)(site, frame, items)


class Loop:
    """A loop that runs as written. A subclass also yields itself between two items, wherever it wants a `visit`."""

    scope: Any = None
    _position: Any = 0
    _fused = 0
    _signs: Signs | None = None
    _reason: Unfusable | None = None

    def __init__(self, site: Site, frame: Frame, items: Any) -> None:
        self._site, self._frame, self._items = site, frame, items
        # The translations that this run used, by the step at which each was found.
        self._translations: dict[int, Any] = {}

    def __iter__(self) -> Iterator[Any]:
        items: Iterator[Any] = iter(self._items)
        return items

    def rest(self) -> Any:
        """The items for the copy of the body that is not rewritten."""
        return ()

    def __enter__(self) -> "Loop":
        return self

    def __exit__(self, error: Any, *others: Any) -> None:
        site, signs, reason, steps = self._site, self._signs, self._reason, internals.hint_of(self._position)
        if not (signs and reason and 2 * self._fused <= steps and signs.deserves_warning(reason, steps, site.carries)):
            reason = None
        if (found := reports.get()) is not None:
            found.append(Report(site.place, reason, steps, self._fused, list(self._translations.values())))
        elif reason is not None and error is None:
            warn_once(site, f"fuse: the loop at {site.place}", reason.at(site.place))

    def _counted(self, items: Any) -> Iterator[Any]:
        for item in items:
            self._position += 1
            yield item


class ForeignLoop(Loop):
    """A loop whose items are known only one by one, and so is not fused. One visit tells whether to warn of that."""

    def __iter__(self) -> Iterator[Any]:
        for item in self._counted(self._items):
            if self._position == 1:
                self.scope, self._first = self._site.scope(), item
                yield self
                self.scope = self._first = None
            yield item

    def visit(self) -> bool:
        self._signs, self._reason = signs_of_foreign(self._site, self.scope, self._first), FOREIGN
        return False


class StepsLoop(Loop):
    """A loop that can give the item of any step, so that its steps can be fused."""

    _visits, _ends_plainly = True, False
    _misses = _failures = 0
    _token: Any = None
    _types: tuple[type, ...] = ()
    _snapshot: Snapshot | None = None
    # Under an export with a free length, this keeps `SymbolicWrites` on while steps run as written.
    _writes: contextlib.ExitStack | None = None
    # The translation of a proof that held before the last step, which ran as written.
    _held: Any = None
    # Where an earlier call found its proofs, if this call must fuse the same steps.
    _route: tuple[int, ...] | None = None

    def __exit__(self, error: Any, *others: Any) -> None:
        if self._token is not None:
            _around.reset(self._token)
        if self._writes is not None:
            self._writes.close()
        elif self._signs and self._route is None and error is None:
            # The next such call must fuse the same steps: checkpointing repeats a loop, and a seed must repeat its
            # draws.
            draws = any(own.draws for own in self._translations.values())
            if draws or internals.saving_hooks(True):
                self._site.routes[self._signs.count, torch.is_grad_enabled()] = tuple(self._translations), draws
        super().__exit__(error)

    def __iter__(self) -> Iterator[Any]:
        self.scope = self._site.scope()
        while self._visits and self._position < self._items.count:
            position = self._position
            yield self
            if self._position is position and self._visits:
                self._position += 1
                yield self._items.at(position)
        # A refused loop that holds no other loop goes on in the copy of its body that is not rewritten.
        self._ends_plainly = bool(self._signs and self._reason and not self._site.holds_loops)
        vars(self.scope).clear()
        self.scope = self._snapshot = None
        yield from () if self._ends_plainly else self._remaining()

    def rest(self) -> Any:
        return self._remaining() if self._ends_plainly else ()

    def _remaining(self) -> Any:
        if not self._position < self._items.count:
            return ()
        if isinstance(self._items, Endless):
            return self._counted(itertools.count(self._position))
        first, self._position = int(self._position), self._items.count
        return itertools.islice(self._items, first, None) if first else self._items

    def visit(self) -> bool:
        """Try to run the next steps fused. True if some ran, and the loop's variables must be read from the scope."""
        if self._signs is None and not self._start():
            self._visits = False
            return False
        if self._writes is None:
            return not (self._position == 0 and self._starts_late()) and self._try_to_fuse()
        self._writes.close()
        try:
            return self._try_to_fuse()
        finally:
            self._writes.enter_context(exporting.SymbolicWrites())

    def _starts_late(self) -> bool:
        """Whether earlier calls with variables of these types found a proof only for their second step."""
        self._types = tuple(map(type, vars(self.scope).values()))
        self._misses = self._route is None and self._types in self._site.late
        return self._misses

    def _try_to_fuse(self) -> bool:
        site = self._site
        if self._snapshot is not None:
            site.places = merged(site.places or (), self._snapshot.changes(site.usage), site.usage)
            site.carries |= self._snapshot.has_seen_a_new_state(site.places)
        may_trace, held = self._snapshot is not None or self._route is not None, self._held
        self._snapshot = self._held = None
        if self._route is not None and self._position not in self._route:
            self._visits = self._position < max(self._route, default=0)
            return False
        if internals.hint_of(self._items.count - self._position) < max(_FEWEST_STEPS, site.period):
            return False
        rehearses = self._writes is not None and not (may_trace or self._fused or self._failures or held)
        if site.places is None and not rehearses:
            return self._watch_next_step()
        originals = shown_to_a_trace(site, self.scope, self._frame, self._items, self._position)
        types = {} if may_trace or self._writes else site.types
        try:
            if rehearses:
                types = exporting.rehearse(site, self.scope, self._items.count)
            may_trace |= self._writes is not None
            attempt = Attempt(site, self.scope, self._frame, types)
            is_idle = may_trace and self._signs and not self._signs.indexes_tensors and not attempt.has_tensors()
            outcome = Refusal(NOTHING_VARIES) if is_idle else attempt.outcome(may_trace)
        except Missing as missing:
            outcome = Refusal(missing.reason, settles=True) if may_trace else proving.UNKNOWN
        vars(self.scope).update(originals)
        if may_trace and self._route is None and any(isinstance(x, Deferred) for x in originals.values()):
            # A trace leaves cycles, which would keep the copies of large operands until some later collection.
            gc.collect()
        if isinstance(outcome, Captured):
            if self._misses and not may_trace and self._position == 1:
                site.late.add(self._types)
            return self._run(attempt, outcome, held is outcome.translation)
        return self._missed() if outcome is proving.UNKNOWN and not may_trace else self._failed(outcome, may_trace)

    def _start(self) -> bool:
        """Whether this loop is to be fused, if it can be."""
        site, outer = self._site, _around.get()
        if (signs := signs_of(site, self.scope, self._items)) is None:
            return False
        if outer is not None and outer._visits and outer._signs:
            outer._site.holds_loops = True
            if signs.is_part_of(outer._signs):
                return False
            outer._visits, outer._signs = False, None
        self._signs, self._token, self._reason = signs, _around.set(self), site.obstacle
        self._writes = contextlib.ExitStack() if isinstance(signs.count, torch.SymInt) else None
        if type(signs.count) is int and (known := site.routes.get((signs.count, torch.is_grad_enabled()))):
            self._route = known[0] if known[1] or internals.saving_hooks(True) else None
        return site.obstacle is None

    def _run(self, attempt: Attempt, captured: Captured, held_before: bool) -> bool:
        remaining, period = self._items.count - self._position, self._site.period
        segment = Segment(captured, attempt.given, min(remaining, self._items.most_at_once or remaining), period)
        rolled, (is_shared, with_others) = segment.rolled, segment.shares_memory(attempt.copied_tensors)
        steps = segment.count * period
        longest = min(max(_PERIOD, _PERIOD_CALLS // max(rolled.calls, 1)), internals.hint_of(remaining) // 2)
        if period == 1 and 1 < rolled.period <= longest:
            self._site.period = rolled.period
            return self._watch_next_step()
        if (rolled.runs_first or is_shared) and not held_before:
            self._translations[internals.hint_of(self._position)] = self._held = captured.translation
            return False
        if with_others:
            return self._failed(Refusal(_SHARED))
        if internals.hint_of(steps) < _FEWEST_STEPS:
            return self._failed(Refusal(_ALTERNATES, settles=True)) if rolled.conditions else False
        try:
            with internals.unguarded(steps):
                attempt.run(segment)
        except Mistaken:
            return self._failed(Refusal(_RARE_CASE))
        except data_errors():
            # The plain steps raise PyTorch's own error, unless that came from the wrong side of a branch.
            return self._failed(Refusal(_RARE_CASE if self._site.assumes else None))
        self._translations[internals.hint_of(self._position)] = captured.translation
        self._position, self._fused = self._position + steps, self._fused + internals.hint_of(steps)
        self._misses = self._failures = 0
        return True

    def _missed(self) -> bool:
        """No proof is known for this step. Watching a step is slow, so first see whether the next step has a proof."""
        self._misses += 1
        return (self._misses > 1 or torch.is_grad_enabled() not in self._site.modes) and self._watch_next_step()

    def _watch_next_step(self) -> bool:
        self._site.modes.add(torch.is_grad_enabled())
        self._snapshot = Snapshot(self.scope, self._site.usage.given, internals.hint_of(self._position), self._items)
        return False

    def _failed(self, refusal: Refusal, is_new: bool = True) -> bool:
        self._failures += 1
        self._reason = refusal.reason or self._reason
        self._visits = refusal.settles and self._failures < _MOST_FAILURES
        self._site.has_no_tensors |= refusal.reason is NOTHING_VARIES
        return self._visits and is_new and self._watch_next_step()
