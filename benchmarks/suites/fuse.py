"""Plain loops and published models under `fuse`, beside themselves as written and beside a jitted `lax.scan`."""

import copy
import functools
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import torch

from benchmarks.harness import Contender, Result, Row, Target
from benchmarks.jax_loops import FORMS, jitted, world_model
from benchmarks.loop_workloads import WORKLOADS, Workload
from benchmarks.published_models import MODELS, train
from benchmarks.suites.loops import JOBS, LAX, PLAIN, QUICK_ENOUGH, TARGETS, gains, on_one_scale, torch_contenders
from benchmarks.suites.startup import python
from opforge.torch import fuse

JAX_FORMS = {**FORMS, "world_model": world_model}
UNFUSED = "as published"
# The speed-ups that each loop, and their geometric mean, should reach.
LOOP_TARGETS = {LAX: TARGETS["PyTorch"], PLAIN: (4, 20)}
MODEL_TARGETS = {"mamba": 10, "rwkv": 3, "snntorch": 3, "snntorch_hidden": 3, "crf": 3, "ltc": 3}
# Some plain forms take seconds a call.
MOST_ROUNDS = 2
LARGE = {"B": 4, "D": 1536, "T": 2048, "N": 16}
# Linux's `ru_maxrss` would start at the parent's peak.
PEAK_MEMORY = """
from benchmarks.loop_workloads import selective_scan
from opforge.torch import fuse

def size(name):
    with open("/proc/self/status") as status:
        return next(1024 * int(line.split()[1]) for line in status if line.startswith(name))

workload = selective_scan(**{sizes})
before, fused = size("VmRSS"), fuse(workload.plain)
for _ in range(2):
    workload.train(fused)
print(size("VmHWM") - before)
"""


def rows() -> Iterator[Row]:
    # The time of a loop that ran as written would say nothing about `fuse`.
    warnings.filterwarnings("error", ".*is not fused")
    for name, make in WORKLOADS.items():
        torch.manual_seed(0)
        yield from loop_rows(name, make())
    for name, make in MODELS.items():
        torch.manual_seed(0)
        yield model_row(name, *make())


def loop_rows(name: str, workload: Workload) -> Iterator[Row]:
    # `fuse` changes a module in place. A shallow copy shares its parameters.
    workload = workload._replace(scanned=fuse(copy.copy(workload.plain)))
    for job in list(JOBS)[: 1 + bool(workload.leaves)]:
        ours, plain = torch_contenders(workload, job)
        lax = Contender(jitted(JAX_FORMS[name], jax.lax.scan, workload, job), plain.arrays)
        if workload.is_random:
            # Each form draws its own numbers, so only the norms of the results can agree.
            ours, lax, plain = (Contender(own.run, _relative_norms(plain.run())) for own in (ours, lax, plain))
        yield Row(
            f"{name} {JOBS[job]}",
            ours,
            {LAX: lax, PLAIN: plain},
            [Target(peer, least) for peer, (least, _) in LOOP_TARGETS.items()],
            tolerance=0.1 if workload.is_random else 1e-3,
            most_rounds=MOST_ROUNDS,
        )


def _relative_norms(references: Sequence[Any]) -> Callable[[Sequence[Any]], list[Any]]:
    return lambda results: [np.linalg.norm(y) / np.linalg.norm(x) for y, x in zip(results, references, strict=True)]


def model_row(name: str, module: torch.nn.Module, arguments: Any) -> Row:
    ours, plain = on_one_scale(
        *[functools.partial(train, own, arguments) for own in (fuse(copy.deepcopy(module)), module)]
    )
    targets = [Target(UNFUSED, MODEL_TARGETS[name])] if name in MODEL_TARGETS else []
    return Row(f"whole model {name} training", ours, {UNFUSED: plain}, targets, tolerance=1e-3, most_rounds=MOST_ROUNDS)


def notes(results: Sequence[Result]) -> str:
    parts = [
        gains(own, peer, *targets, QUICK_ENOUGH * (peer == LAX))
        for peer, targets in LOOP_TARGETS.items()
        if (own := [result for result in results if peer in result.peers])
    ]
    return "\n\n".join([*parts, _peak_memory()])


def _peak_memory() -> str:
    if sys.platform != "linux":
        return "Peak memory is measured only on Linux."
    growth = int(python(PEAK_MEMORY.format(sizes=LARGE)))
    tensor = torch.empty(*LARGE.values(), device="meta").nbytes
    sizes = ", ".join(f"{axis}={size}" for axis, size in LARGE.items())
    return (
        f"A new process that trains the selective scan twice at {sizes} peaks at {growth / 1e6:.0f} MB above its size "
        f"with the inputs alone. The target is one [B, D, T, N] tensor, which takes {tensor / 1e6:.0f} MB"
        + ("." if growth < tensor else ": **missed**.")
    )
