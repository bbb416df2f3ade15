"""Running a cell on a card: one launch for all the steps of a pass, and a few for what needs no state.

Nothing here waits for the card, so a pass can be captured in a CUDA graph.
"""

import functools
import hashlib
import itertools
import linecache
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from opforge.compiler.staged.memory import ALIGNMENT
from opforge.compiler.staged.program import OuterSum, Program, program_for
from opforge.compiler.staged.stages import Stage
from opforge.compiler.triton import results as triton_results
from opforge.compiler.triton import source as triton_source
from opforge.compiler.triton.results import RESULT_BLOCK, SUMMED_STEPS, SUMMED_TABLES, Sums
from opforge.compiler.triton.source import TABLES, Tables
from opforge.compiler.triton.teams import Segments
from opforge.compiler.triton.tiles import Card, Tile, chunk_tile, step_segments
from opforge.kernels.gpu import cell_functions, cell_sums
from opforge.kernels.gpu.launch import ASSERTING
from opforge.ops.recurrent.cell import Cell

# Programs for each multiprocessor, in launches that may choose their number.
_OCCUPANCY = 4
# Triton's default depends on its version.
_OPTIONS = {"enable_fp_fusion": True}


class Call(NamedTuple):
    """`operands` are float32 tensors by name. `dot` is as in `triton_source.steps_source`."""

    cell: Cell
    operands: Mapping[str, Tensor]
    seq_axis: int
    reverse: bool
    dot: str

    @property
    def program(self) -> Program:
        return _tables(self.cell).program

    @property
    def directions(self) -> int:
        return len(self.operands[(*self.cell.weights, *self.cell.states)[0]])

    @property
    def saved_size(self) -> int:
        return math.prod(self.operands["x"].shape[:2]) * self.directions * _tables(self.cell).pitches["record"]


def forward(call: Call, tile: Tile, *, saving: bool) -> list[Tensor]:
    """`y`, the final states, and the saved values."""
    run, program = _Pass(call, tile, [call.operands.get(name) for name in call.cell.states]), call.program
    saved = run.add("record")
    y = run.tables["y"] = run.x.new_zeros(*run.x.shape[:2], call.directions * program.y.width)
    run.chunk(program.before_loop)
    run.steps(backward=False, saving=saving)
    return [*run.gather([y, *run.new_states()], backward=False), saved]


def backward(call: Call, tile: Tile, saved: Tensor, cotangents: Sequence[Tensor]) -> dict[str, Tensor]:
    """The gradients by name."""
    run, cell = _Pass(call, tile, cotangents[1:]), call.cell
    run.tables |= {"record": saved.contiguous(), "dy": cotangents[0].contiguous()}
    run.add("gradients")
    run.add("sums")
    run.steps(backward=True, saving=False)
    run.chunk(call.program.after_loop)
    run.sum_steps()
    results = [torch.empty_like(run.x), *run.new_states(), *map(torch.empty_like, run.weights)]
    return dict(zip(("x", *cell.states, *cell.weights), run.gather(results, backward=True), strict=True))


def bare_steps(call: Call, tile: Tile, *, training: bool) -> Callable[[], None]:
    """Launches of all that depends on the tile, for timing. They compute on whatever their tables happen to hold."""
    run = _Pass(call, tile, [None] * len(call.cell.states))
    for name in ("record", "y", *("dy", "gradients", "sums") * training):
        run.add(name)

    def launch() -> None:
        for backward in (False, True)[: 1 + training]:
            run.flags.zero_()
            run.steps(backward=backward, saving=training and not backward)

    return launch


class _Pass:
    """On short sequences a pass takes as long as the host needs to launch it, so it makes few calls."""

    def __init__(self, call: Call, tile: Tile, initial: Sequence[Tensor | None]) -> None:
        self.call, self.tile, self.layout, self.directions = call, tile, _tables(call.cell), call.directions
        self.x = x = call.operands["x"].contiguous()
        self.rows, self.step_count = x.shape[1 - call.seq_axis], x.shape[call.seq_axis]
        self.count, self.card, self.splits = self.rows * self.step_count, card_of(x.device), 0
        self.weights = [call.operands[name].contiguous() for name in call.cell.weights]
        if "lengths" in call.operands:
            self.given_lengths = call.operands["lengths"].contiguous()
            self.lengths = self._within_axis(self.given_lengths)
        else:
            self.given_lengths = self.lengths = x.new_full((self.rows,), self.step_count, dtype=torch.int32)
        self.groups = triton.cdiv(self.rows, tile.rows)
        # The first says that a wait gave up. Each team's counter then has a cache line of its own.
        self.flags = self.lengths.new_zeros((1 + self.groups * self.directions) * ALIGNMENT)
        pitches, lanes = self.layout.pitches, (self.directions, self.rows)
        # Two tables, one of which a step reads while it writes the other.
        states = (x.new_zeros if any(state is None for state in initial) else x.new_empty)(2, *lanes, pitches["state"])
        for (spot, width), state in zip(self.layout.program.states, initial, strict=True):
            if state is not None:
                states.narrow(3, spot.offset, width).copy_(state)
        self.tables = {"x": x, "states": states, "temporary": x.new_empty(*lanes, pitches["temporary"])}

    def add(self, name: str) -> Tensor:
        self.tables[name] = self.x.new_empty(self.count * self.directions * self.layout.pitches[name])
        return self.tables[name]

    def new_states(self) -> list[Tensor]:
        return [self.x.new_empty(self.directions, self.rows, width) for _, width in self.layout.program.states]

    def chunk(self, stages: Sequence[Stage | OuterSum]) -> None:
        """Run stages on all steps at once."""
        for stage in stages:
            if not isinstance(stage, OuterSum):
                kernel = self._kernel(triton_source.chunk_source, stage=stage, dot=self.call.dot)
                tile = chunk_tile(stage)
                grid = triton.cdiv(self.count, tile.rows) * tile.parts, self.directions
                kernel[grid](*self._pointers(TABLES), *self.weights, self.count, num_warps=tile.warps, **_OPTIONS)

    def sum_steps(self) -> None:
        if (sums := _sums(self.call.cell)).tiles:
            wanted = _OCCUPANCY * self.card.multiprocessors // (sums.tiles * self.directions)
            self.splits = min(max(wanted, 1), triton.cdiv(self.count, SUMMED_STEPS))
            self.tables["partials"] = self.x.new_empty(self.splits, self.directions, sums.pitch)
            kernel = self._kernel(triton_results.sums_source, dot=self.call.dot)
            kernel[sums.tiles, self.splits, self.directions](
                *self._pointers((*SUMMED_TABLES, "partials")), self.lengths, *self._sizes(), num_warps=8, **_OPTIONS
            )

    def gather(self, results: list[Tensor], *, backward: bool) -> list[Tensor]:
        # `y` is written only after a wait gave up, so it does not size the launch.
        blocks = triton.cdiv(max(result.numel() for result in results[not backward :] or results), RESULT_BLOCK)
        grid = min(blocks, 2 * _OCCUPANCY * self.card.multiprocessors), len(results)
        tables = self._pointers((*SUMMED_TABLES, "partials"))
        pointers = *tables, self.lengths, self.given_lengths, self.tables["states"], self.flags
        kernel = self._kernel(triton_results.results_source, backward=backward)
        kernel[grid](*pointers, *results, *self._sizes(), self.directions, self.splits, **_OPTIONS, **ASSERTING)
        return results

    def steps(self, *, backward: bool, saving: bool) -> None:
        call, tile, resets = self.call, self.tile, self.call.operands.get("resets")
        kernel, segments = _steps_kernel(call.cell, tile, backward, saving, call.dot, triton.knobs.runtime.interpret)
        marks = self.lengths.view(torch.uint8) if resets is None else resets.contiguous().view(torch.uint8)
        strides = (self.step_count, 1) if call.seq_axis else (1, self.rows)
        leading = (
            *self._pointers(TABLES),
            *self.weights,
            self.lengths,
            marks,
            self.flags,
            self.rows,
            *strides,
            int(call.reverse),
            int(resets is not None),
        )
        is_cooperative, per_step = tile.parts > 1 and not tile.stepwise, len(segments.runs)
        total = self.step_count * per_step
        # A launch ends wherever a cooperative one would wait.
        waits = [k for k in range(1, total) if k % per_step or segments.ends_in_barrier] if tile.stepwise else []
        # Programs that wait for each other must all be running, so a large batch goes in waves.
        teams_at_once = self.card.multiprocessors // (tile.parts * self.directions)
        wave = max(teams_at_once, 1) if is_cooperative else 2**15
        for group in range(0, self.groups, wave):
            launch = kernel[tile.parts, min(wave, self.groups - group), self.directions]
            for first, last in itertools.pairwise([0, *waits, total]):
                launch(
                    *leading,
                    group,
                    first,
                    last,
                    num_warps=tile.warps,
                    num_stages=1,
                    launch_cooperative_grid=is_cooperative,
                    **_OPTIONS,
                )

    def _within_axis(self, lengths: Tensor) -> Tensor:
        """A bad length is reported at the end of the pass, which until then must stay inside its tables."""
        # `clamp` does not take every dtype.
        usual = lengths if lengths.dtype in (torch.int32, torch.int64) else lengths.long()
        return usual.clamp(0, self.step_count).to(torch.int32)

    def _pointers(self, names: Sequence[str]) -> list[Tensor]:
        """`x` stands in for a table that this pass does not have."""
        return [self.tables.get(name, self.x) for name in names]

    def _sizes(self) -> tuple[int, int, int]:
        return self.rows, self.step_count, self.call.seq_axis

    def _kernel(self, source: Callable[..., str], **options: Any) -> Any:
        return _other_kernel(self.call.cell, source, triton.knobs.runtime.interpret, **options)


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card()
    shared_memory = triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
    return Card(int(shared_memory), int(torch.cuda.get_device_properties(device).multi_processor_count))


@functools.lru_cache(maxsize=256)
def _sums(cell: Cell) -> Sums:
    return Sums(_tables(cell).program)


@functools.lru_cache(maxsize=256)
def _tables(cell: Cell) -> Tables:
    program = program_for(cell)
    assert not isinstance(program, str)
    return Tables(program)


# Triton chooses the interpreter when a kernel is defined, so that choice is part of these keys.
@functools.lru_cache(maxsize=256)
def _steps_kernel(
    cell: Cell, tile: Tile, backward: bool, saving: bool, dot: str, interpret: bool
) -> tuple[Any, Segments]:
    program = _tables(cell).program
    text = triton_source.steps_source(program, tile, backward=backward, saving=saving, dot=dot)
    return _defined(text), step_segments(program, tile, backward)


@functools.lru_cache(maxsize=1024)
def _other_kernel(cell: Cell, source: Callable[..., str], interpret: bool, **options: Any) -> Any:
    return _defined(source(_tables(cell).program, **options))


def _defined(text: str) -> Any:
    """Triton reads a kernel's source through `inspect`, which finds it in the line cache."""
    name = f"<opforge cell {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    namespace, defined = {**vars(cell_functions), **vars(cell_sums)}, dict[str, Any]()
    exec(compile(text, name, "exec"), namespace, defined)
    (kernel,) = defined.values()
    return kernel
