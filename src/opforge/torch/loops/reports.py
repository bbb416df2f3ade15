"""What `explain` says of each loop that a call has run."""

import contextvars
from collections.abc import Sequence
from typing import Any, NamedTuple

from opforge.transforms.refusals import Unfusable, is_of_library


class Report(NamedTuple):
    """`segments` are the `running.Segment`s that ran fused."""

    place: str
    items: Any
    segments: Sequence[Any]
    is_over_time: bool
    reason: Unfusable | None


# While it holds a list, loops report there and do not warn.
reports: contextvars.ContextVar[list[Report] | None] = contextvars.ContextVar("reports", default=None)


def text_of(found: Sequence[Report]) -> str:
    lines = [f"{report.place}: {_verdict(report)}" for report in found if not is_of_library(report.place)]
    return "\n".join(dict.fromkeys(lines)) or "The call ran no for loop."


def _verdict(report: Report) -> str:
    from opforge.compiler.loops import schedule_of

    if report.segments:
        count, translations = (
            sum(own.count * own.period for own in report.segments),
            [own.captured.translation for own in report.segments],
        )
        schedules = dict.fromkeys(
            ["staged" if own.body is None else schedule_of(own.body) for own in translations]
        )
        return f"fused, {count} of {report.items.count} steps; its schedule is {'; then '.join(schedules)}"
    if (reason := report.reason) is not None:
        where = f" ({reason.place})" if reason.place not in ("", report.place) else ""
        return f"is not fused: {reason.cause}{where}. To fuse it, {reason.remedy}"
    return "runs as written: " + (
        "it has too few steps" if report.is_over_time else "it is no loop over time, or a short one"
    )
