"""The `opforge` command. `app` declares its options; each command's work is a module that loads when it is used."""

import contextlib
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence

from opforge.core.errors import OpforgeError
from opforge.core.types import printable

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return the exit status: 1 for a failure, 2 for wrong usage."""
    import typer

    from opforge.cli.app import app

    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        with _unwinding_on_termination():
            return int(app(args=list(arguments) or ["--help"], prog_name="opforge", standalone_mode=False) or 0)
    except typer.Abort:
        return 130
    except Exception as error:
        if os.environ.get("OPFORGE_TRACEBACK"):
            raise
        print(f"error: {printable(' '.join(_describe(error).splitlines()))}", file=sys.stderr)
        return int(getattr(error, "exit_code", 1))


@contextlib.contextmanager
def _unwinding_on_termination() -> Iterator[None]:
    """Let SIGTERM and SIGHUP run the clean-ups that Ctrl-C runs, unless they are ignored, as under `nohup`."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    with contextlib.ExitStack() as restore:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) == signal.SIG_DFL:
                restore.callback(signal.signal, number, signal.signal(number, lambda got, _: sys.exit(128 + got)))
        yield


def _describe(error: Exception) -> str:
    # Typer's usage errors have no public base class that all its releases share.
    if hasattr(error, "format_message"):
        command = getattr(getattr(error, "ctx", None), "command_path", "opforge")
        return f"{error.format_message()} (see '{command} --help')"
    if isinstance(error, OpforgeError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return error.strerror if error.filename is None else f"{error.filename}: {error.strerror}"
    if isinstance(error, MemoryError):
        return f"out of memory: {error}"
    return f"{type(error).__name__}: {error} (set OPFORGE_TRACEBACK=1 for a traceback)"
