"""Printing. Every string may hold names from a file, so none is read as markup and control characters are escaped."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from opforge.core.types import printable

# Where output is not a terminal, a name stays on one line, for grep.
_PIPE_WIDTH = 10_000


def say(line: str = "", style: str = "") -> None:
    Console().print(Text(printable(line), style), soft_wrap=True)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]], *, numeric: Sequence[str] = ()) -> None:
    """A table and a blank line. The `numeric` columns are aligned right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in columns:
        table.add_column(Text(column), justify="right" if column in numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*[Text(printable(str(cell))) for cell in row])
    console = Console()
    (console if console.is_terminal else Console(width=_PIPE_WIDTH)).print(table, Text())


def print_json(report: dict[str, Any]) -> None:
    print(json.dumps(_finite(report), indent=2))


@contextmanager
def working(label: str) -> Iterator[Callable[[str], None]]:
    """A spinner, where standard error is a terminal. It gives a function that sets what follows the label."""
    with _progress() as progress:
        task = progress.add_task(printable(label), total=None)
        yield lambda stage: progress.update(task, description=printable(f"{label}: {stage}"), refresh=True)


def steps(tasks: Sequence[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """The labelled `tasks`, with a progress bar where standard error is a terminal."""
    with _progress(BarColumn(), MofNCompleteColumn()) as progress:
        bar = progress.add_task("", total=len(tasks))
        for label, task in tasks:
            progress.update(bar, description=printable(label), refresh=True)
            yield label, task
            progress.advance(bar)


def _progress(*columns: Any) -> Progress:
    console = Console(stderr=True)
    return Progress(
        SpinnerColumn(),
        *columns,
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        disable=not console.is_interactive,
        redirect_stdout=False,
        refresh_per_second=4,
    )


def _finite(item: Any) -> Any:
    """JSON has no infinity or NaN, so they become null."""
    if isinstance(item, dict):
        return {key: _finite(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return [_finite(value) for value in item]
    return None if isinstance(item, float) and not math.isfinite(item) else item
