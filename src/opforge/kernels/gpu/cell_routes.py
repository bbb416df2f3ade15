"""Choosing how a cell runs on a card that we may never have seen.

On first use each candidate is checked against the portable path on a small problem, then timed. The winner is kept on
disk. A route is a tile for our kernels, or None for the vendor's layer, or where there is none the portable path.
"""

import contextlib
import json
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import torch
import triton
from torch import Tensor

from opforge.compiler.triton.staged import source as triton_source
from opforge.compiler.triton.staged import tiles
from opforge.compiler.triton.staged.tiles import Tile
from opforge.core.files import cache_file, writing
from opforge.core.plans import PlanCache
from opforge.kernels import gpu
from opforge.kernels.gpu import cell_passes, launch, trials
from opforge.kernels.gpu.cell_passes import CellCall

Route: TypeAlias = Tile | None
# `unfused(call, portable)` is `y` and the final states from calls that autograd follows.
Unfused: TypeAlias = Callable[[CellCall, bool], Sequence[Tensor]]

_CHECKED_ROWS, _CHECKED_STEPS, _TIMED_STEPS = 37, 5, 64
_chosen = PlanCache()


class _Situation(NamedTuple):
    """What a route is chosen for, beside the cell and the card."""

    pin: str
    directions: int
    dot: str
    has_resets: bool
    # A pinned route serves every batch and both modes, so that results depend on neither.
    size_class: tuple[int, bool] | None


def known(call: CellCall, *, training: bool) -> Route:
    """The tile, if this process has chosen one."""
    chosen: Route = _chosen.get((call.cell, call.operands["x"].device, _situation(call, training)))
    return chosen


def choose(call: CellCall, unfused: Unfused, *, training: bool) -> Route:
    device, situation = call.operands["x"].device, _situation(call, training)
    if situation.pin == "unfused":
        return None
    if (key := (call.cell, device, situation)) in _chosen:
        chosen: Route = _chosen[key]
        return chosen
    path = _path(call, situation)
    try:
        stored = json.loads(path.read_bytes())
        route = None if stored is None else next(tile for tile in candidates(call) if list(tile) == stored)
    except (OSError, ValueError, StopIteration):
        if launch.is_capturing(device):
            return None
        route = _tune(call._replace(is_trial=True), unfused, training, situation.pin, faults := list[str]())
        if faults:
            # The failures may be temporary, so the next process tries again.
            trials.warn_of_dropped(faults)
        else:
            _store(path, route)
    _chosen.keep(key, route)
    return route


def _situation(call: CellCall, training: bool) -> _Situation:
    pin, rows = gpu.pinned_route(), call.operands["x"].shape[1 - call.seq_axis]
    pin = "fused" if pin == "auto" and torch.are_deterministic_algorithms_enabled() else pin
    size_class = ((rows - 1).bit_length() // 2, training) if pin == "auto" else None
    return _Situation(pin, call.directions, call.dot, "resets" in call.operands, size_class)


def _store(path: Path, route: Route) -> None:
    # Without a writable folder each process tunes again.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with writing(path) as draft:
            draft.write_text(json.dumps(route), encoding="utf-8")


def candidates(call: CellCall) -> list[Tile]:
    return tiles.candidates(call.program, launch.card_of(call.operands["x"].device), call.directions, call.dot)


def _path(call: CellCall, situation: object) -> Path:
    """The emitted source stands for the cell, and changes with the compiler."""
    device = call.operands["x"].device
    tile = candidates(call)[-1]
    sources = [
        triton_source.steps_source(call.program, tile, backward=backward, saving=True, dot=call.dot)
        for backward in (False, True)
    ]
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return cache_file("route", (card, torch.__version__, triton.__version__, sources, situation), ".json")


def _tune(call: CellCall, unfused: Unfused, training: bool, pin: str, faults: list[str]) -> Route:
    tried = candidates(call)
    if pin == "stepwise":
        tried = [tile for tile in tried if tile.stepwise] or tried
    sound = _sound_routes(_cut(call, _CHECKED_ROWS, _CHECKED_STEPS), unfused, training, tried, faults)
    if pin == "auto":
        return _fastest(_cut(call, None, _TIMED_STEPS), list(sound), unfused, training)
    return next(sound, None)


def _fastest(call: CellCall, routes: Sequence[Route], unfused: Unfused, training: bool) -> Route:
    """Tiles race on their steps alone: in a whole pass this short, the host's time would hide the card's."""

    def steps_seconds(tile: Tile) -> float:
        return _seconds(call, cell_passes.bare_steps(call, tile, training=training))

    def pass_seconds(route: Route) -> float:
        return _seconds(call, lambda: _run(call, route, unfused, training))

    best = min(filter(None, routes), key=steps_seconds, default=None)
    return min((best, None), key=pass_seconds) if best and None in routes else best


def _sound_routes(
    call: CellCall, unfused: Unfused, training: bool, tried: Sequence[Tile], faults: list[str]
) -> Iterator[Route]:
    """Gradients are always checked, because a pinned route serves both modes. Inference has a kernel of its own."""
    expected = _run(call._replace(dot="tf32x3"), None, unfused, True, portable=True)
    tolerance = {"tf32x3": 2e-3, "bfloat16": 1e-1}.get(call.dot, 2e-2)
    for route in (*tried, None):
        try:
            runs = [_run(call, route, unfused, mode) for mode in {True, training}]
            agrees = all(
                trials.are_close(a, b, tolerance) for found in runs for a, b in zip(found, expected, strict=False)
            )
        except triton.OutOfResources:
            # What fits a card is only estimated, and another route takes its place.
            continue
        except torch.OutOfMemoryError:
            # It says nothing about the route.
            raise
        except Exception as error:  # Compilers and drivers fail in ways of their own.
            faults.append(f"{route or 'the unfused layer'} {trials.described(error)}")
            continue
        if agrees:
            yield route
        else:
            faults.append(f"{route or 'the unfused layer'} disagreed with the portable path")


def _cut(call: CellCall, rows: int | None, steps: int) -> CellCall:
    """The call's first rows and steps, with lengths of every kind, and numbers in place of what its padding held."""
    x = call.operands["x"].transpose(0, 1 - call.seq_axis)
    count, steps = min(rows or len(x), len(x)), min(steps, x.shape[1])
    operands = {name: call.operands[name].detach().clone() for name in call.cell.weights}
    operands |= {
        name: call.operands[name].detach()[:, :count].nan_to_num() for name in call.cell.states if name in call.operands
    }
    operands["x"] = x.detach()[:count, :steps].nan_to_num(1, 1, -1)
    row = torch.arange(count, device=x.device)
    operands["lengths"] = steps - row % (steps + 1)
    if "resets" in call.operands:
        operands["resets"] = (row[:, None] + torch.arange(steps, device=x.device)) % 4 == 2
    return call._replace(operands=operands, seq_axis=1)


def _run(call: CellCall, route: Route, unfused: Unfused, training: bool, *, portable: bool = False) -> list[Tensor]:
    """The results, and in training the gradients for cotangents that follow from their positions."""
    names = [name for name in ("x", *call.cell.states, *call.cell.weights) if name in call.operands]

    def cotangents(results: Sequence[Tensor]) -> list[Tensor]:
        return [torch.arange(y.numel(), device=y.device, dtype=y.dtype).sin().view(y.shape) for y in results]

    if route is not None:
        results, saved, _ = cell_passes.forward(call, route, saving=training)
        gradients = cell_passes.backward(call, route, saved, cotangents(results)) if training else {}
        return [*results, *[gradients[name] for name in names if training]]
    leaves = {name: call.operands[name].detach().requires_grad_(training) for name in names}
    results = list(unfused(call._replace(operands={**call.operands, **leaves}), portable))
    if not training:
        return results
    loss = sum((y * g).sum() for y, g in zip(results, cotangents(results), strict=True))
    return [*results, *torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)]  # type: ignore[arg-type]


def _seconds(call: CellCall, run: Callable[[], object]) -> float:
    device, times = call.operands["x"].device, []
    for _ in range(4):
        start = time.perf_counter()
        run()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times[1:])
