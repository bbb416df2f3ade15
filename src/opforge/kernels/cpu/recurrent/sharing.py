"""Choosing how threads share a recurrent call: by rows, which needs no waiting, or by units, which divides the weights.

The choice follows from sizes and the thread count alone, so that results repeat. Times are rough counts of cycles.
"""

import functools
from typing import NamedTuple

from opforge.compiler.staged.memory import round_up
from opforge.kernels.cpu.runtime.memory import CORE_CACHE

# More rows than this would push a group's states and one step's records out of the second-level cache.
_MOST_GROUP_ROWS = 96
_WORK_PER_CYCLE = 16
# What a core's second-level cache keeps of the weights, and the bytes per cycle that come from there and from beyond.
_CACHED_BYTES, _NEAR_RATE, _FAR_RATE = CORE_CACHE * 7 // 8, 32, 16
# Starting a second thread, and each further one; the end of a phase, and for each further member.
_LAUNCH, _THREAD, _PHASE, _MEMBER = 14_000, 600, 1200, 40
# Waking a thread that has gone to sleep.
_WAKING = 200_000
# The share of its work that a thread group loses to moving lines between its cores.
_TRAFFIC = 0.1
# A tile of fewer rows reads several panels side by side, which brings them in faster.
_ONE_PANEL_ROWS = 4


class Costs(NamedTuple):
    """For one row and step, in multiply-adds: the products of the step, those of the chunk, and the loops.

    Then the bytes of both kinds of weights, the phases of a step, and the bytes that each call packs.
    """

    step: int
    chunk: int
    loops: int
    bytes: int
    chunk_bytes: int
    phases: int
    packed_bytes: int = 0


class Sharing(NamedTuple):
    """`thread_groups` are per direction."""

    groups: int
    thread_groups: int
    members: int


@functools.lru_cache(maxsize=1024)
def choose(
    costs: Costs, rows: int, steps: int, directions: int, threads: int, training: bool, groups: int = 0
) -> Sharing:
    """The backward pass gives the `groups` in which the forward pass saved its values."""
    counts = {1, *[count for count in range(2, threads + 1) if threads % count == 0 or count & (count - 1) == 0]}
    options = []
    for members in sorted(counts | {max(threads // directions, 1)}):
        # The thread groups of two directions run side by side, or one after the other.
        most = {max(threads // members // directions, 1), threads // members}
        for thread_groups in sorted(
            {min(count, groups or rows) for count in {1, *counts, *most} if count <= max(most)}
        ):
            own = groups or min(round_up(-(-rows // _MOST_GROUP_ROWS), thread_groups), rows)
            options.append(Sharing(own, thread_groups, members))
    return min(options, key=lambda sharing: _cycles(costs, sharing, rows, steps, directions, threads, training))


def is_worth_a_launch(
    costs: Costs, sharing: Sharing, rows: int, steps: int, directions: int, threads: int, training: bool
) -> bool:
    """The two directions of a short call are done sooner one after the other."""
    sizes = (costs, sharing, rows, steps, directions)
    return sharing.members > 1 or _cycles(*sizes, threads, training) < _cycles(*sizes, 1, training)


def is_worth_waking(costs: Costs, sharing: Sharing, rows: int, steps: int, directions: int) -> bool:
    """Whether inference should use other threads even where they have to be woken first."""
    return _cycles(costs, Sharing(sharing.groups, 1, 1), rows, steps, directions, 1, False) > _WAKING


def _reading(size: float) -> float:
    return min(size, _CACHED_BYTES) / _NEAR_RATE + max(size - _CACHED_BYTES, 0) / _FAR_RATE


def _cycles(
    costs: Costs, sharing: Sharing, rows: int, steps: int, directions: int, threads: int, training: bool
) -> float:
    groups, thread_groups, members = sharing
    rows, weights = -(-rows // groups), (costs.bytes + costs.chunk_bytes) / members
    reading = _reading(costs.bytes / members)
    multiplying = rows * costs.step / members / _WORK_PER_CYCLE
    before_loop = rows * costs.chunk / members * (1.5 if training else 1)
    others = (before_loop + -(-rows // members) * costs.loops) / _WORK_PER_CYCLE
    # Multiplying hides most of the reading, but less of what comes from beyond the core's cache.
    far = max(costs.bytes / members - _CACHED_BYTES, 0) / _FAR_RATE * (rows >= _ONE_PANEL_ROWS)
    step = max(reading, multiplying) + (min(reading, multiplying) + min(far, multiplying)) / 4 + others
    if members > 1:
        step = step * (1 + _TRAFFIC) + costs.phases * (_PHASE + _MEMBER * members)
    # Each thread group fetches all weights, and in training has sums of their size, which are added up afterwards.
    once = _reading(weights) * (1 + training * (1 + 2 * (thread_groups > 1))) + (members > 1) * 4 * _PHASE
    # Several thread groups wait for one packing, and then fetch it from each other's caches.
    once += (thread_groups > 1) * costs.packed_bytes / members / _FAR_RATE
    rounds, busy = (
        -(-directions * thread_groups // (threads // members)),
        min(directions * thread_groups * members, threads),
    )
    return rounds * (-(-groups // thread_groups) * steps * step + once) + (_LAUNCH + _THREAD * busy) * (busy > 1)
