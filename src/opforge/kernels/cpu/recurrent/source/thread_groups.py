"""Threads that work on the same rows, phase by phase.

A phase has up to one share for each member, and `while take(frame, shares): ...` runs those that fall to this one. A
member takes its own share first, which keeps its weights in its cache, and then any whose owner has not turned up. So
no member is ever needed, one thread can do the work of all, and the results do not depend on who did what.
"""

from typing import Any

from numba import types

from opforge.kernels.cpu.layouts import (
    FRAME_HOLDING,
    FRAME_MEMBER,
    FRAME_MEMBERS,
    FRAME_PHASE,
    FRAME_SHARE,
    FRAME_STALLS,
    FRAME_TICKETS,
    FRAME_YIELD,
    TICKET_WORDS,
)
from opforge.kernels.cpu.runtime.source.atomics import PATIENCE, observe, publish, relax, replace, ticks
from opforge.kernels.cpu.runtime.source.vectors import Pointer, inline, integers_at, routine

# A share's ticket: the last phase in which it was claimed and done, and whether its owner has been keeping up.
_CLAIMED, _DONE, _ATTENDED, _DISMISSED = range(4)
# Looks that an attending owner has to claim its share.
_GRACE = 64


@inline
def _claim(frame: Any, ticket: Any, share: int) -> bool:
    last = observe(ticket + _CLAIMED)
    if last >= frame[FRAME_PHASE] or not replace(ticket + _CLAIMED, last, frame[FRAME_PHASE]):
        return False
    frame[FRAME_SHARE], frame[FRAME_HOLDING] = share, 1
    return True


def _take_shared(frame: Any, shares: int) -> bool:
    tickets, member = integers_at(frame[FRAME_TICKETS]), frame[FRAME_MEMBER]
    if frame[FRAME_HOLDING]:
        publish(tickets + (frame[FRAME_SHARE] * TICKET_WORDS + _DONE), frame[FRAME_PHASE])
        frame[FRAME_HOLDING] = 0
    else:
        frame[FRAME_PHASE] += 1
        own = tickets + member * TICKET_WORDS
        if not observe(own + _ATTENDED):
            publish(own + _ATTENDED, 1)
        if member < shares and _claim(frame, own, member):
            return True
    done, looks, stalled = 0, 0, 0
    while done < shares:
        for position in range(done, shares):
            share = (member + position) % shares
            ticket = tickets + share * TICKET_WORDS
            if observe(ticket + _DONE) >= frame[FRAME_PHASE]:
                done += position == done
            elif (looks > _GRACE or not observe(ticket + _ATTENDED)) and _claim(frame, ticket, share):
                publish(ticket + _ATTENDED, 0)
                return True
        if done < shares:
            stalled = ticks() if looks == PATIENCE else stalled
            looks = relax(looks, frame[FRAME_YIELD])
    if stalled:
        frame[FRAME_STALLS] += ticks() - stalled
    return False


_take_from_thread_group = routine(_take_shared, types.boolean(Pointer("int64"), types.int64))


@inline
def take(frame: Any, shares: int) -> bool:
    """Finish the share in hand and take another, which the frame then names. False once the whole phase is done."""
    if frame[FRAME_MEMBERS] > 1:
        return _take_from_thread_group(frame, shares)
    frame[FRAME_HOLDING] ^= 1
    return frame[FRAME_HOLDING] != 0  # type: ignore[no-any-return]


@inline
def dismiss(frame: Any) -> None:
    """Tell members that have not begun that all is done."""
    if frame[FRAME_MEMBERS] > 1:
        publish(integers_at(frame[FRAME_TICKETS]) + _DISMISSED, 1)


@inline
def is_dismissed(frame: Any) -> bool:
    return frame[FRAME_MEMBERS] > 1 and observe(integers_at(frame[FRAME_TICKETS]) + _DISMISSED) != 0  # type: ignore[no-any-return]
