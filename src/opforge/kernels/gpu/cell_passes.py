"""Running a cell on a card: one launch for all the steps of a pass, and a few for what needs no state.

Nothing here waits for the card, so a pass can be captured in a CUDA graph.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opforge.compiler.staged.memory import ALIGNMENT
from opforge.compiler.staged.program import SAVED_HEADER, OuterSum, Program, program_for, saved_size
from opforge.compiler.triton.staged.results import (
    RESULT_BLOCK,
    SUMMED_STEPS,
    SUMMED_TABLES,
    Sums,
    results_source,
    sums_source,
)
from opforge.compiler.triton.staged.source import TABLES, Tables, chunk_source, steps_source
from opforge.compiler.triton.staged.start import START_BLOCK, start_source
from opforge.compiler.triton.staged.tiles import Tile, chunk_tile, step_segments
from opforge.kernels.gpu import launch
from opforge.kernels.gpu.emitted import kernel
from opforge.kernels.gpu.launch import ASSERTING
from opforge.ops.recurrent.cell import Cell

# Programs for each multiprocessor, in launches that may choose their number.
_OCCUPANCY = 4
_FLOAT32 = torch.float32


class CellCall(NamedTuple):
    """`operands` are tensors by name. `dot` is as in `steps_source`, and `dtype` is that of `y` and the final states.

    A weight is a float32 tensor with an axis of directions, or a tuple of one contiguous tensor for each direction.
    Those, `x` and the states may have half precision. A wait that gives up in a pass that `is_trial` is no error.
    """

    cell: Cell
    operands: Mapping[str, Any]
    seq_axis: int
    reverse: bool
    dot: str
    dtype: torch.dtype = _FLOAT32
    is_trial: bool = False

    @property
    def program(self) -> Program:
        return _tables(self.cell).program

    @property
    def directions(self) -> int:
        return len(self.operands[(*self.cell.weights, *self.cell.states)[0]])

    @property
    def saved_size(self) -> int:
        return saved_size(self.cell, math.prod(self.operands["x"].shape[:2]) * self.directions)


class Forward(NamedTuple):
    """`results` are `y` and the final states. `lengths` are a copy of the caller's."""

    results: list[Tensor]
    saved: Tensor
    lengths: Tensor


def forward(call: CellCall, tile: Tile, *, saving: bool) -> Forward:
    run, program = _Pass(call, tile, backward=False, saving=saving), call.program
    saved, x = run.new(call.saved_size), call.operands["x"]
    y = run.tables["y"] = run.new(*x.shape[:2], run.directions * program.y.width, dtype=call.dtype)
    run.start(saved, y, None, [call.operands.get(name) for name in call.cell.states])
    run.chunks()
    run.steps()
    finals = [run.new(run.directions, run.rows, width, dtype=call.dtype) for _, width in program.states]
    return Forward(run.gather([y, *finals]), saved, run.lengths)


def backward(call: CellCall, tile: Tile, saved: Tensor, cotangents: Sequence[Tensor | None]) -> dict[str, Tensor]:
    """The gradients by name, each in its operand's dtype. A weight's has an axis of directions."""
    run, cell, operands, dy = _Pass(call, tile, backward=True, saving=False), call.cell, call.operands, cotangents[0]
    run.tables["dy"] = dy if dy is not None and _is_ready(dy) else run.add("dy")
    run.add("gradients")
    run.add("sums")
    run.start(saved.contiguous(), run.tables["dy"], dy, cotangents[1:])
    run.steps()
    run.chunks()
    run.sum_steps()
    x = operands["x"]
    results = [run.new(*x.shape, dtype=x.dtype)]
    for name, (_, width) in zip(cell.states, call.program.states, strict=True):
        results.append(run.new(run.directions, run.rows, width, dtype=operands.get(name, x).dtype))
    for first in [operands[name][0] for name in cell.weights]:
        results.append(run.new(run.directions, *first.shape, dtype=first.dtype))
    return dict(zip(("x", *cell.states, *cell.weights), run.gather(results), strict=True))


def bare_steps(call: CellCall, tile: Tile, *, training: bool) -> Callable[[], None]:
    """Launches of all that depends on the tile, for timing. They compute on whatever their tables happen to hold."""
    runs = [_Pass(call, tile, backward=back, saving=training and not back) for back in (False, True)[: 1 + training]]
    saved = runs[0].new(call.saved_size)
    for run in runs:
        for name in ("dy", "gradients", "sums") if run.is_backward else ("y",):
            run.add(name)
        run.start(saved, run.tables["dy" if run.is_backward else "y"], None, [None] * len(call.cell.states))

    def run_all() -> None:
        for run in runs:
            run.flags.zero_()
            run.steps()

    return run_all


def _is_ready(sequence: Tensor) -> bool:
    return sequence.dtype is _FLOAT32 and sequence.is_contiguous()


class _Pass:
    """On short sequences a pass takes as long as the host needs to launch it, so it makes few calls."""

    def __init__(self, call: CellCall, tile: Tile, *, backward: bool, saving: bool) -> None:
        x, weights = call.operands["x"], [call.operands[name] for name in call.cell.weights]
        self.call, self.tile, self.is_backward, self.device = call, tile, backward, x.device
        self.layout, self.directions, self.card = _tables(call.cell), call.directions, launch.card_of(x.device)
        self.rows, self.step_count = x.shape[1 - call.seq_axis], x.shape[call.seq_axis]
        self.count, self.groups, self.splits = self.rows * self.step_count, -(-self.rows // tile.rows), 0
        self.parts = [parts for parts in weights if type(parts) is tuple]
        if self.parts and self.directions == 1 and all(part.dtype is _FLOAT32 for (part,) in self.parts):
            self.parts, self.weights = [], [part for (part,) in self.parts]
        elif self.parts:
            self.weights = [self.new(self.directions * size) for size in self.layout.program.weight_sizes]
        else:
            self.weights = [weight.contiguous() for weight in weights]
        self.kernels = _kernels(call.cell, tile, call.dot, backward, saving, self.directions if self.parts else 0)
        self.lengths = self.new(self.rows, dtype=torch.int32)
        # The first says that a wait gave up. Each team's counter then has a cache line of its own.
        self.flags = self.new((1 + self.groups * self.directions) * ALIGNMENT, dtype=torch.int32)
        pitches, lanes = self.layout.pitches, self.directions * self.rows
        self.tables = {
            "x": x if _is_ready(x) else self.new(*x.shape),
            # Two tables, one of which a step reads while it writes the other.
            "states": self.new(2 * lanes * pitches["state"]),
            "temporary": self.new(lanes * pitches["temporary"]),
        }

    def new(self, *shape: int, dtype: torch.dtype = _FLOAT32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def add(self, name: str) -> Tensor:
        self.tables[name] = self.new(self.count * self.directions * self.layout.pitches[name])
        return self.tables[name]

    def start(self, saved: Tensor, y: Tensor, given_y: Tensor | None, initial: Sequence[Tensor | None]) -> None:
        """The table `y` takes `given_y`, or zeros."""
        tables, x, lengths = self.tables, self.call.operands["x"], self.call.operands.get("lengths")
        tables["record"] = saved[SAVED_HEADER:]
        tensors = [saved, self.flags, self.lengths, self.lengths if lengths is None else lengths]
        tensors += [tables["states"], tables["x"], y]
        numbers = [self.rows, self.step_count, self.directions, x.shape[1], self.groups * self.directions]
        numbers += [-1 if lengths is None else lengths.stride(0), self.count * (tables["x"] is not x)]
        numbers.append(self.count * self.directions * (y is not given_y))
        for given in (x, given_y, *initial):
            tensors.append(tables["states"] if given is None else given)
            numbers += (0, 0, 0, 0) if given is None else (1, *given.stride())
        for weight, parts in zip(self.weights, self.parts, strict=False):
            tensors += (weight, *parts)
        blocks = -(-max(map(Tensor.numel, tensors[4:])) // START_BLOCK)
        grid = min(blocks, _OCCUPANCY * self.card.multiprocessors), self.kernels.jobs, 1
        self.kernels.start(grid, tensors, numbers)

    def chunks(self) -> None:
        """Run the stages that take all steps at once."""
        tensors = [*self._pointers(TABLES), *self.weights]
        for run, tile in self.kernels.chunks:
            run((-(-self.count // tile.rows) * tile.parts, self.directions, 1), tensors, (self.count,))

    def sum_steps(self) -> None:
        if (sums := self.kernels.sums).tiles:
            wanted = _OCCUPANCY * self.card.multiprocessors // (sums.tiles * self.directions)
            self.splits = min(max(wanted, 1), -(-self.count // SUMMED_STEPS))
            self.tables["partials"] = self.new(self.splits * self.directions * sums.pitch)
            tensors = [*self._pointers((*SUMMED_TABLES, "partials")), self.lengths]
            self.kernels.sum_steps((sums.tiles, self.splits, self.directions), tensors, self._sizes())

    def gather(self, results: list[Tensor]) -> list[Tensor]:
        # `y` is written only after a wait gave up, so it does not size the launch.
        blocks = -(-max(map(Tensor.numel, results[not self.is_backward :] or results)) // RESULT_BLOCK)
        grid = min(blocks, 2 * _OCCUPANCY * self.card.multiprocessors), len(results), 1
        tensors = [*self._pointers((*SUMMED_TABLES, "partials")), self.lengths, self.tables["states"], self.flags]
        numbers = *self._sizes(), self.directions, self.splits, int(self.call.is_trial)
        self.kernels.results(grid, [*tensors, *results], numbers)
        return results

    def steps(self) -> None:
        call, tile, resets, segments = self.call, self.tile, self.call.operands.get("resets"), self.kernels.segments
        marks = (self.lengths if resets is None else resets.contiguous()).view(torch.uint8)
        tensors = [*self._pointers(TABLES), *self.weights, self.lengths, marks, self.flags]
        strides = (self.step_count, 1) if call.seq_axis else (1, self.rows)
        numbers, per_step = (self.rows, *strides, int(call.reverse), int(resets is not None)), len(segments.runs)
        total = self.step_count * per_step
        # A launch ends wherever a cooperative one would wait.
        waits = [k for k in range(1, total) if k % per_step or segments.ends_in_barrier] if tile.stepwise else []
        # Programs that wait for each other must all be running, so a large batch goes in waves.
        teams_at_once = self.card.multiprocessors // (tile.parts * self.directions)
        wave = max(teams_at_once, 1) if tile.is_cooperative else 2**15
        for group in range(0, self.groups, wave):
            grid = tile.parts, min(wave, self.groups - group), self.directions
            for first, last in itertools.pairwise([0, *waits, total]):
                self.kernels.steps(grid, tensors, (*numbers, group, first, last))

    def _pointers(self, names: Sequence[str]) -> list[Tensor]:
        """`x` stands in for a table that this pass does not have."""
        tables, x = self.tables, self.tables["x"]
        return [tables.get(name, x) for name in names]

    def _sizes(self) -> tuple[int, int, int]:
        return self.rows, self.step_count, self.call.seq_axis


class _Kernels:
    """Those of one pass, for any rows and steps. Each is compiled at its first launch."""

    def __init__(self, cell: Cell, tile: Tile, dot: str, backward: bool, saving: bool, weight_parts: int) -> None:
        program = _tables(cell).program
        text, self.jobs = start_source(program, backward=backward, weight_parts=weight_parts)
        self.start, self.segments = kernel(text, **ASSERTING), step_segments(program, tile, backward)
        text = steps_source(program, tile, backward=backward, saving=saving, dot=dot)
        self.steps = kernel(text, num_warps=tile.warps, num_stages=1, launch_cooperative_grid=tile.is_cooperative)
        stages = [
            own for own in (program.after_loop if backward else program.before_loop) if not isinstance(own, OuterSum)
        ]
        tiles = zip(stages, map(chunk_tile, stages), strict=True)
        self.chunks = [(kernel(chunk_source(program, stage, dot), num_warps=own.warps), own) for stage, own in tiles]
        self.sums, self.sum_steps = Sums(program), kernel(sums_source(program, dot), num_warps=8)
        self.results = kernel(results_source(program, backward=backward), **ASSERTING)


_kernels = functools.lru_cache(maxsize=512)(_Kernels)


@functools.lru_cache(maxsize=256)
def _tables(cell: Cell) -> Tables:
    program = program_for(cell)
    assert not isinstance(program, str)
    return Tables(program)
