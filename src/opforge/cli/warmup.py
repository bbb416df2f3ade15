"""`opforge warmup`."""

import time

from opforge.cli import terminal
from opforge.core.errors import OpforgeError
from opforge.core.files import cache_folder
from opforge.kernels.cpu import warmup


def compile_kernels() -> None:
    start, tasks = time.perf_counter(), warmup.tasks()
    folder = cache_folder()
    try:
        for _, task in terminal.steps(tasks):
            task()
    except OSError as error:
        raise OpforgeError(
            f"cannot store kernels in {folder}: {error.strerror or error}; set OPFORGE_CACHE_DIR to a writable folder"
        ) from error
    terminal.say(f"{len(tasks)} kernels are ready in {folder}, after {time.perf_counter() - start:.1f} s")
