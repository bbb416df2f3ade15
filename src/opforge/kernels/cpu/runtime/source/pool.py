"""Sharing the parts of a launch among threads. Each part runs once, however many threads turn up."""

from collections.abc import Callable
from typing import Any

from opforge.kernels.cpu.layouts import (
    JOB_ACQUIRE,
    JOB_ARRAYS,
    JOB_CLOSE,
    JOB_ENTRY,
    JOB_FINISHED,
    JOB_HELPER,
    JOB_LEFT,
    JOB_PARTS,
    JOB_RELEASE,
    JOB_SEATS,
    JOB_THREADS,
    JOB_TICKS,
    JOB_WAITED,
    JOB_YIELD,
    SEAT_ASLEEP,
    SEAT_JOB,
    SEAT_LOCK,
    SEAT_NUMBER,
    SEAT_WORDS,
    STALLS_ARRAY,
)
from opforge.kernels.cpu.runtime.source.atomics import increment, observe, publish, relax, replace, ticks
from opforge.kernels.cpu.runtime.source.vectors import address, as_integers, call, inline, integers_at, routine

# A helper looks for the next launch this often, for about a millisecond, before it sleeps.
_LOOKS = 30_000


@routine
def _take_parts(job: Any) -> None:
    left = observe(job + JOB_LEFT)
    while left > 0:
        # The job cannot end, or change, before a part that has been claimed is finished.
        if replace(job + JOB_LEFT, left, left - 1):
            call(job[JOB_ENTRY], job[JOB_ARRAYS], job[JOB_PARTS] - left, job[JOB_PARTS])
            increment(job + JOB_FINISHED)
        left = observe(job + JOB_LEFT)


@routine
def _wake(job: Any, number: int) -> None:
    """Each thread wakes two more. One that falls asleep just now only misses this launch."""
    for other in range(2 * number + 1, min(2 * number + 3, observe(job + JOB_THREADS))):
        seat = job + (JOB_SEATS + other * SEAT_WORDS)
        if observe(seat + SEAT_ASLEEP) and replace(seat + SEAT_ASLEEP, 1, 0):
            call(job[JOB_RELEASE], seat[SEAT_LOCK], 0, 0)


@inline
def _lead(job: Any, threads: int, open_region: int) -> None:
    start, parts = ticks(), job[JOB_PARTS]
    job[JOB_FINISHED] = 1
    publish(job + JOB_THREADS, 0 if open_region else threads)
    publish(job + JOB_LEFT, parts - 1)
    if open_region:
        call(open_region, job[JOB_HELPER], address(job + JOB_SEATS), threads)
    else:
        _wake(job, 0)
    begun = ticks()
    call(job[JOB_ENTRY], job[JOB_ARRAYS], 0, parts)
    _take_parts(job)
    worked, looks = ticks() - begun, 0
    if open_region:
        call(job[JOB_CLOSE], 0, 0, 0)
    while observe(job + JOB_FINISHED) < parts:
        looks = relax(looks, job[JOB_YIELD])
    job[JOB_TICKS] = ticks() - start
    job[JOB_WAITED] = job[JOB_TICKS] - worked + integers_at(job[JOB_ARRAYS])[STALLS_ARRAY]


@inline
def _help(job: Any, seat: Any) -> None:
    number, looks = seat[SEAT_NUMBER], 0
    while True:
        if observe(job + JOB_LEFT) > 0 and number < observe(job + JOB_THREADS):
            _wake(job, number)
            _take_parts(job)
            looks = 0
        elif looks < _LOOKS:
            looks = relax(looks, job[JOB_YIELD])
        else:
            publish(seat + SEAT_ASLEEP, 1)
            call(job[JOB_ACQUIRE], seat[SEAT_LOCK], 1, 0)
            looks = 0


def pool() -> Callable[..., None]:
    """The caller passes the job and its threads. Any other thread passes its seat, where OpenMP's share seat 0."""

    def work(data: Any, threads: int, open_region: int) -> None:
        words = as_integers(data)
        if threads:
            _lead(words, threads, open_region)
        elif words[SEAT_NUMBER]:
            _help(integers_at(words[SEAT_JOB]), words)
        else:
            _take_parts(integers_at(words[SEAT_JOB]))

    return work
