"""Timing contenders against each other: check that they agree, then alternate between them in rounds."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

OURS = "opforge"
FASTEST_PEER = "fastest peer"

_SECONDS_PER_TURN = 0.15
# Thread pools spin for a while after their last task, and would take a core from the next contender.
_COOL_DOWN = 0.12
# A peer this many times slower than the best one is timed in the first round only.
_HOPELESS = 3
# A time has repeated once a second turn comes within this share of the best. Until then, the rounds may be tripled.
REPEATS_WITHIN, _MORE_ROUNDS = 0.03, 3

Timer: TypeAlias = Callable[[Callable[[], Any]], float]
Turns: TypeAlias = dict[str, list[float]]


class Contender(NamedTuple):
    """`run` is timed, and must finish its work before it returns. `arrays` turns its result into ours, untimed."""

    run: Callable[[], Any]
    arrays: Callable[[Any], Any] = lambda result: result


class Target(NamedTuple):
    """opforge should be at least `speedup` times as fast as `against`: a contender's name, or `FASTEST_PEER`."""

    against: str
    speedup: float


@dataclass
class Row:
    """One workload. Peers must agree with opforge; baselines, such as a plain copy, are only timed."""

    name: str
    ours: Contender
    peers: Mapping[str, Contender]
    targets: Sequence[Target] = ()
    baselines: Mapping[str, Contender] = field(default_factory=dict)
    # As a share of the largest magnitude, or of 1 if that is larger.
    tolerance: float = 0.0
    flops: float | None = None
    # One of many rows gets a single round, unless it misses a target there.
    is_quick: bool = False
    # For a row with a contender that takes seconds a call.
    most_rounds: int | None = None


@dataclass
class Result:
    suite: str
    name: str
    seconds: dict[str, float]
    peers: list[str]
    targets: Sequence[Target]
    flops: float | None = None
    # How far apart the two best turns are, for the contender on whom the ratios rest and for whom that is furthest.
    spread: float = 0.0

    def rival(self, against: str) -> str:
        return min(self.peers, key=self.seconds.__getitem__) if against == FASTEST_PEER else against

    def speedup(self, against: str) -> float:
        return self.seconds[self.rival(against)] / self.seconds[OURS]


def result_of(suite: str, row: Row, rounds: int, announce: Callable[[str], None]) -> Result:
    def timed(rounds: int) -> Result:
        turns = _take_turns(row, rounds, announce, time_turn)
        return Result(suite, row.name, _best(turns), list(row.peers), row.targets, row.flops, _spread(row, turns))

    if row.is_quick:
        result = timed(1)
        if all(result.speedup(against) >= wanted for against, wanted in row.targets):
            return result
    return timed(rounds)


def check_agreement(row: Row) -> None:
    if not row.peers:
        return
    expected = _flat(row.ours.arrays(row.ours.run()))
    for name, peer in row.peers.items():
        for ours, theirs in zip(expected, _flat(peer.arrays(peer.run())), strict=True):
            assert ours.shape == theirs.shape, f"{row.name}: {name} gives shape {theirs.shape}, not {ours.shape}"
            limit = row.tolerance * float(np.abs(ours).max(initial=1))
            np.testing.assert_allclose(theirs, ours, rtol=0, atol=limit, err_msg=f"{row.name}: {name} disagrees")


def time_turn(run: Callable[[], Any]) -> float:
    time.sleep(_COOL_DOWN)
    start, calls = time.perf_counter(), 0
    while time.perf_counter() - start < _SECONDS_PER_TURN / 3:
        run()
        calls += 1
    # Quick calls are timed in batches, so that reading the clock does not count.
    batch = max(1, calls // 200)
    times: list[float] = []
    deadline = time.perf_counter() + _SECONDS_PER_TURN
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        for _ in range(batch):
            run()
        times.append((time.perf_counter() - start) / batch)
    return statistics.median(times)


def measure(row: Row, rounds: int, announce: Callable[[str], None], timer: Timer = time_turn) -> dict[str, float]:
    """Seconds per call of each contender: the median of its best turn. Other tenants of a shared host only add time."""
    return _best(_take_turns(row, rounds, announce, timer))


def _take_turns(row: Row, rounds: int, announce: Callable[[str], None], timer: Timer) -> Turns:
    contenders = {OURS: row.ours, **row.peers, **row.baselines}
    turns: Turns = {name: [] for name in contenders}
    for index in range(rounds * _MORE_ROUNDS)[: row.most_rounds]:
        if index >= rounds and _spread(row, turns) <= REPEATS_WITHIN:
            break
        names = _within(row, turns, _HOPELESS if index < rounds else 1) if index else list(contenders)
        for name in names[:: -1 if index % 2 else 1]:
            announce(f"{row.name}: {name}, round {index + 1}")
            turns[name].append(timer(contenders[name].run))
    return turns


def _within(row: Row, turns: Turns, factor: float) -> list[str]:
    """opforge, the baselines, those that a target names, and the peers within `factor` of the fastest."""
    seconds = _best(turns)
    limit = factor * min([seconds[name] for name in row.peers], default=0)
    named = {OURS, *row.baselines, *(target.against for target in row.targets)}
    return [name for name in turns if name in named or seconds[name] <= limit]


def _best(turns: Turns) -> dict[str, float]:
    return {name: min(times) for name, times in turns.items()}


def _spread(row: Row, turns: Turns) -> float:
    pairs = [sorted(turns[name])[:2] for name in _within(row, turns, 1)]
    return max(pair[-1] / pair[0] - 1 for pair in pairs)


def _flat(result: Any) -> list[np.ndarray[Any, Any]]:
    if isinstance(result, tuple | list):
        return [array for part in result for array in _flat(part)]
    return [np.asarray(result.detach() if hasattr(result, "detach") else result)]
