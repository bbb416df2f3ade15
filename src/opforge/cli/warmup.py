"""`opforge warmup`."""

import contextlib
import tempfile
import time
from collections.abc import Iterator, Sequence

from opforge import api
from opforge.checking.requests import Request
from opforge.checking.samples import TYPICAL, generate_groups
from opforge.cli import terminal
from opforge.cli.chunking import framed
from opforge.cli.models import open_model
from opforge.core.errors import OpforgeError
from opforge.core.files import cache_folder
from opforge.kernels.cpu import warmup
from opforge.kernels.cpu.runtime import launch


def compile_kernels() -> None:
    start, tasks = time.perf_counter(), warmup.tasks()
    with _storing():
        for _, task in terminal.steps(tasks):
            task()
    _report(len(tasks), start)


def compile_for_model(request: Request, streaming: Sequence[str], states: Sequence[str], *, int8: bool) -> None:
    """It does what a server would: load the model as it is, and call it."""
    start, source = time.perf_counter(), framed(request, streaming, states)
    with _storing():
        cache_folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache_folder()).close()
    graph = source.graph if streaming or not request.shapes else open_model(request._replace(shapes=None)).graph
    with terminal.working("Compiling"):
        is_open = bool(source.open_inputs)
        if source.states or not is_open:
            api.compile(graph, int8=int8).stream(source.states, shapes=None if is_open else source.shapes)
        if is_open or not source.states:
            # A program interprets most calls of open shapes, and those of other sizes need other kernels.
            program = api.compile(graph, int8=int8, interpret=is_open)
            for _ in generate_groups(source.graph, program.run, 1, TYPICAL):
                pass
    _report(launch.count_loaded(), start)
    if source.open_inputs:
        names = " and ".join(repr(x.name) for x in source.open_inputs)
        terminal.say(f"A model that is always given the same shapes is compiled for them too; add --shape for {names}")


@contextlib.contextmanager
def _storing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "set OPFORGE_CACHE_DIR to a writable folder"
        raise OpforgeError(f"cannot store kernels in {cache_folder()}: {error.strerror or error}; {remedy}") from error


def _report(count: int, start: float) -> None:
    ready = "1 kernel is" if count == 1 else f"{count} kernels are"
    terminal.say(f"{ready} ready in {cache_folder()}, after {time.perf_counter() - start:.1f} s")
