"""Loops written as a `scan` in PyTorch and in JAX, beside a jitted `lax.scan`, the plain loop and special kernels."""

import functools
import importlib.util
import statistics
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch

import opforge.jax
from benchmarks import loop_specialists
from benchmarks.harness import OURS, Contender, Result, Row, Target
from benchmarks.jax_loops import FORMS, jitted
from benchmarks.loop_neighbours import NEIGHBOURS
from benchmarks.loop_workloads import WORKLOADS, Workload
from benchmarks.suites.startup import python

LAX, PLAIN = "lax.scan", "PyTorch loop"
JOBS = {"infer": "inference", "train": "training"}
# The speed-ups over `lax.scan` that each workload, and their geometric mean, should reach.
TARGETS = {"PyTorch": (1.2, 4), "JAX": (1, 2.5)}
# From PyTorch, a call this short passes whatever its speed-up: most of it is Python.
QUICK_ENOUGH = 0.3e-3
OTHER_SIZES = [
    ("selective_scan", {"B": 1}),
    ("biquad", {"B": 1}),
    ("kalman", {"B": 1}),
    ("selective_scan", {"T": 301, "B": 3, "D": 200, "N": 12}),
    ("delta_rule", {"T": 199, "B": 3, "H": 5, "K": 40}),
    ("crf", {"T": 77, "B": 13, "K": 9}),
]
FIRST_CALL = """
import time
from benchmarks.loop_workloads import WORKLOADS
workload = WORKLOADS["{name}"](**{sizes})
start = time.perf_counter()
workload.train(workload.scanned)
print(time.perf_counter() - start)
"""


def rows() -> Iterator[Row]:
    # The time of a loop that ran as written would say nothing about the compiler.
    warnings.filterwarnings("error", ".*is not fused")
    for name, make in WORKLOADS.items():
        torch.manual_seed(0)
        yield from loop_rows(name, make(), FORMS.get(name), has_targets=name in FORMS)
    for name, make in NEIGHBOURS.items():
        torch.manual_seed(0)
        yield from loop_rows(name, *make())
    for name, sizes in OTHER_SIZES:
        torch.manual_seed(0)
        title = " ".join([name, *[f"{axis}={size}" for axis, size in sizes.items()]])
        yield from loop_rows(title, WORKLOADS[name](**sizes), FORMS[name])
    for order in (2, 16) if importlib.util.find_spec("torchlpc") else ():
        workload = loop_specialists.all_pole_filter(order)
        for job, word in JOBS.items():
            ours, theirs = torch_contenders(workload, job)
            title = f"all-pole filter of order {order} {word}"
            yield Row(title, ours, {"torchlpc": theirs}, [Target("torchlpc", 1)], tolerance=1e-4)
    yield loop_specialists.gated_delta_net()
    yield from loop_specialists.keras_gru()


def loop_rows(
    name: str, workload: Workload, form: Callable[..., Any] | None, has_targets: bool = False
) -> Iterator[Row]:
    """`form` is the workload in JAX. One that draws has none, and is only timed."""
    for job in list(JOBS)[: 1 + bool(workload.leaves)]:
        ours, plain = torch_contenders(workload, job)
        title = f"{name} {JOBS[job]}, from"
        if form is None:
            yield Row(f"{title} PyTorch", ours, {}, baselines={PLAIN: plain})
            continue
        lax, swapped = (
            Contender(jitted(form, scan, workload, job), plain.arrays) for scan in (jax.lax.scan, opforge.jax.scan)
        )
        sides = {"PyTorch": (ours, {LAX: lax, PLAIN: plain}), "JAX": (swapped, {LAX: lax})}
        for library, contenders in sides.items():
            targets = [Target(LAX, TARGETS[library][0])] * has_targets
            yield Row(f"{title} {library}", *contenders, targets, tolerance=1e-3)


def torch_contenders(workload: Workload, job: str) -> tuple[Contender, Contender]:
    """Ours and the plain form."""
    return on_one_scale(*[functools.partial(getattr(workload, job), own) for own in (workload.scanned, workload.plain)])


def on_one_scale(ours: Callable[[], Any], plain: Callable[[], Any]) -> tuple[Contender, Contender]:
    """Results are compared on the scale of the plain ones, as gradients are far below 1."""
    scales = functools.cache(lambda: [float(y.abs().max()) or 1.0 for y in plain()])

    def scaled(results: Sequence[Any]) -> list[Any]:
        return [np.asarray(y) / scale for y, scale in zip(results, scales(), strict=True)]

    return Contender(ours, scaled), Contender(plain, scaled)


def notes(results: Sequence[Result]) -> str:
    parts = [_summary(library, results) for library in TARGETS]
    if not importlib.util.find_spec("torchlpc"):
        parts.append("torchlpc is not installed, so the filter's rows are missing.")
    return "\n\n".join([*filter(None, parts), _first_calls()])


def _summary(library: str, results: Sequence[Result]) -> str:
    least, mean = TARGETS[library]
    own = [result for result in results if result.name.endswith(f"from {library}") and LAX in result.peers]
    named, others = ([result for result in own if bool(result.targets) == wanted] for wanted in (True, False))
    parts = []
    if named:
        parts.append(f"From {library}, {gains(named, LAX, least, mean, QUICK_ENOUGH * (library == 'PyTorch'))}")
    if others:
        speedups = [result.speedup(LAX) for result in others]
        parts.append(
            f"{len(others)} rows of other loops and sizes gain {statistics.geometric_mean(speedups):.2f}x from "
            f"{library}, and {min(speedups):.2f}x at the least."
        )
    return " ".join(parts)


def gains(results: Sequence[Result], against: str, least: float, mean: float, quick_enough: float = 0) -> str:
    speedups = [result.speedup(against) for result in results]
    slow = [result for result in results if result.speedup(against) < least]
    quick = [result for result in slow if result.seconds[OURS] <= quick_enough]
    return (
        f"{len(results)} rows gain {statistics.geometric_mean(speedups):.2f}x over {against} in geometric mean "
        f"(target {mean}x), and {min(speedups):.2f}x at the least. {len(slow)} are under {least}x"
        + (f", of which {len(quick)} pass by ending within {quick_enough * 1e3} ms." if quick else ".")
    )


def _first_calls() -> str:
    with tempfile.TemporaryDirectory() as cache:

        def seconds(name: str, **sizes: int) -> float:
            return float(python(FIRST_CALL.format(name=name, sizes=sizes), OPFORGE_CACHE_DIR=cache))

        cold, new, warm = map(seconds, ("selective_scan", "delta_rule", "delta_rule"))
        files = set(Path(cache).rglob("*"))
        resized = seconds("delta_rule", B=5, T=333)
        compiled = len(set(Path(cache).rglob("*")) - files)
    return (
        f"A new process's first training call, with Dynamo's import: {cold:.1f} s with an empty cache (target 6), "
        f"{new:.1f} s for a new loop (3), and {warm:.1f} s from the cache (2). At a new batch size and length it takes "
        f"{resized:.1f} s, and adds {compiled} files to the cache (0)."
    )
