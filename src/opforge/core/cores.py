"""Counting the cores that this process can keep busy."""

import contextlib
import ctypes
import os
from collections.abc import Iterator

from opforge.core import first_use


def usable_cores() -> int:
    """The cores that the process may run on, or fewer under a container's CPU quota."""
    with _unbound():
        try:
            return int(first_use.module("joblib").cpu_count())
        except (first_use.Unfinished, RuntimeError):
            # joblib 1.6 cannot be imported once the main thread has returned, because it registers an exit hook.
            return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def _unbound() -> Iterator[None]:
    """Under OMP_PROC_BIND or OMP_PLACES, GNU OpenMP binds the thread that loads it to one place. Undo that briefly."""
    team_cores = _openmp_cores()
    if not team_cores:
        yield
        return
    bound = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, bound | team_cores)
        yield
    finally:
        os.sched_setaffinity(0, bound)


def _openmp_cores() -> set[int]:
    """The cores of all places of GNU OpenMP; none unless it is loaded and binds its threads."""
    if not hasattr(os, "sched_setaffinity"):
        return set()
    try:
        openmp = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    except OSError:
        return set()
    cores: set[int] = set()
    for place in range(openmp.omp_get_num_places()):
        ids = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
        openmp.omp_get_place_proc_ids(place, ids)
        cores.update(ids)
    return cores
