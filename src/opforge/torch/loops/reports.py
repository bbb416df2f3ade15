"""What `explain` says of each loop that a call has run."""

import contextvars
from collections.abc import Sequence
from typing import NamedTuple

from opforge.compiler.loops import schedule_of
from opforge.torch.capture.translation import Translation
from opforge.transforms.refusals import Unfusable, is_of_library


class Report(NamedTuple):
    """One run of a loop. `fused` of its `steps` ran fused."""

    place: str
    reason: Unfusable | None
    steps: int = 0
    fused: int = 0
    translations: Sequence[Translation] = ()


# While it holds a list, loops report there and do not warn.
reports: contextvars.ContextVar[list[Report] | None] = contextvars.ContextVar("reports", default=None)


def text_of(found: Sequence[Report]) -> str:
    lines = [f"{report.place}: {_verdict(report)}" for report in found if not is_of_library(report.place)]
    return "\n".join(dict.fromkeys(lines)) or "The call ran no loop."


def _verdict(report: Report) -> str:
    if (reason := report.reason) is not None:
        where = f" ({reason.place})" if reason.place not in ("", report.place) else ""
        return f"is not fused: {reason.cause}{where}. To fuse it, {reason.remedy}"
    if not report.fused:
        return "runs as written, since it is short or is no loop over time"
    schedules = dict.fromkeys(["staged" if own.body is None else schedule_of(own.body) for own in report.translations])
    return f"fused, {report.fused} of {report.steps} steps; its schedule is {', then '.join(schedules)}"
