"""Download published models, and print how right they are on each backend and from each saved format, and how fast."""

import argparse
import contextlib
import functools
import os
import sys
import tempfile
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.zoo import trial
from benchmarks.zoo.fetching import fetch_all
from benchmarks.zoo.models import Entry, entries
from opforge.checking.workers import Stopped, TimedOut, Worker
from opforge.cli import terminal
from opforge.core.errors import OpforgeError
from opforge.core.files import cache_folder

OURS = (*trial.BACKENDS, *trial.FILES)
SPEEDS = {".onnx": "time of .onnx", ".xml": "time of .xml"}
_SLOWEST = 1.1
_SECONDS = 120
_LEGEND = (
    "A result is its largest difference from the source's, as a share of the output's magnitude (at least 1), or "
    "of its entries if they are integers. A time is the saved file's over its source's, in ONNX Runtime or OpenVINO."
)


class Line:
    """A model's cells of the table, and what went wrong on our side."""

    def __init__(self, entry: Entry, cache: Path, rounds: int) -> None:
        self.cells: dict[str, str] = {}
        self.failures: list[str] = []
        self.remarks: list[str] = []
        self._entry, self._worker = entry, None
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as self._workers:
            self._load = functools.partial(trial.start, entry, entry.location(cache), Path(folder))
            if (cases := self._ask("native", "cases")) is not None:
                self._compare(cases)
                self._time(cases[0], rounds)

    def _compare(self, cases: Sequence[Any]) -> None:
        for column in (*OURS, trial.OWN_READER):
            if (share := self._ask(column, "difference", column, cases)) is None:
                continue
            is_right = share <= self._entry.tolerance
            self.cells[column] = f"{'ok' if is_right else 'WRONG'} {share:.0e}".replace("0e+00", "0")
            if not is_right and column in OURS:
                self.failures.append(f"{column} is off by {share:.3g}, where {self._entry.tolerance:g} is allowed")

    def _time(self, case: Any, rounds: int) -> None:
        for suffix, column in SPEEDS.items() if rounds else ():
            needed = [suffix, trial.OWN_READER] if suffix == ".xml" else [suffix]
            if all(self.cells[each].startswith(("ok", "WRONG")) for each in needed):
                ratio = self._ask(column, "slowdown", suffix, case, rounds)
                if ratio is not None:
                    self.cells[column] = f"{'SLOW ' * (ratio > _SLOWEST)}{ratio:.2f}"

    def _ask(self, column: str, *request: Any) -> Any:
        """The worker's answer, or None once the reason is in the table."""
        self._worker = self._worker or self._workers.enter_context(Worker(self._load, _SECONDS))
        try:
            return self._worker(request)
        except (OpforgeError, Stopped) as error:
            is_stopped = isinstance(error, Stopped)
            self.cells[column] = "hung" if isinstance(error, TimedOut) else "crashed" if is_stopped else "refused"
            (self.failures if column in OURS else self.remarks).append(f"{column}: {textwrap.shorten(str(error), 300)}")
            self._worker = None if is_stopped else self._worker
            return None


def main(arguments: Sequence[str] | None = None) -> int:
    # OpenVINO, ONNX Runtime and the Hugging Face client send usage events unless these are set.
    os.environ.update(CI="true", ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
    known = entries()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.zoo", description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(known)}; all by default")
    parser.add_argument("--no-timing", action="store_true", help="leave out the speed of the saved files")
    parser.add_argument("--cache", type=Path, default=cache_folder() / "zoo", help="where downloads are kept")
    options = parser.parse_args(arguments)
    if unknown := set(options.models) - set(known):
        parser.error(f"no model named {', '.join(sorted(unknown))}")
    chosen = [known[name] for name in dict.fromkeys(options.models or known)]
    missing = fetch_all(chosen, options.cache)
    tasks = [(entry.name, entry) for entry in chosen if entry.name not in missing]
    lines = {name: Line(entry, options.cache, 0 if options.no_timing else 4) for name, entry in terminal.steps(tasks)}
    columns = [*OURS, trial.OWN_READER, *(() if options.no_timing else SPEEDS.values())]
    rows = [(name, *[line.cells.get(column, "-") for column in columns]) for name, line in lines.items()]
    terminal.print_table(("model", *columns), rows)
    terminal.say(_LEGEND)
    for name, line in lines.items():
        for style, messages in (("red", line.failures), ("dim", line.remarks)):
            for message in messages:
                terminal.say(f"{name}: {message}", style)
    for name, reason in missing.items():
        terminal.say(f"{name}: could not be downloaded: {reason}", "red")
    return int(bool(missing) or any(line.failures for line in lines.values()))


if __name__ == "__main__":
    sys.exit(main())
