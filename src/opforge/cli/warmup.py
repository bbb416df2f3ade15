"""`opforge warmup`."""

import time

from opforge.cli import terminal
from opforge.kernels.cpu import warmup


def compile_kernels() -> None:
    start, tasks = time.perf_counter(), warmup.tasks()
    for _, task in terminal.steps(tasks):
        task()
    terminal.say(f"{len(tasks)} kernels are ready, after {time.perf_counter() - start:.1f} s")
