"""How a GPU's programs share the rows and units of a step, and which of those ways suit a card."""

import math
from typing import NamedTuple

from opforge.compiler.staged.memory import ALIGNMENT, round_up
from opforge.compiler.staged.program import Program
from opforge.compiler.staged.stages import Product, Stage
from opforge.compiler.triton.staged.teams import Segments, segments

# A reduction's slot has room for a share from each program of a team.
MAX_PARTS = ALIGNMENT
# The least side of a tensor-core product, and the greatest depth that one takes at a time.
_LEAST, _DEPTH = 16, 128
# The registers of a thread that may hold what the next step reads.
_REGISTERS_AHEAD = 32
# The bytes of one block of a product whose weights are not resident. Three are in shared memory at once.
_STREAMED_BYTES = 32 << 10
# Shared memory for what is neither a resident weight nor a product's operand.
_SPARE_BYTES = 8 << 10


class Card(NamedTuple):
    """`shared_memory` is the most bytes for one program. The defaults, a small card's, stand in where there is none."""

    shared_memory: int = 99 << 10
    multiprocessors: int = 64


class Tile(NamedTuple):
    """`parts` programs share the units of `rows` rows, and take `units` at a time.

    `resident` weights are loaded once for all steps. A `stepwise` team meets at the end of a launch, not at a barrier.
    """

    rows: int
    units: int
    parts: int
    warps: int
    resident: bool
    stepwise: bool = False

    def split(self, width: int) -> tuple[int, int]:
        """The units in a tile of a range this wide, and the tiles for each program."""
        units = side(-(-width // self.parts), self.units)
        return units, -(-width // (units * self.parts))

    def streamed_depth(self, depth: int, columns: int, dot: str) -> int:
        """How much of a product's depth is fetched at a time: if it can, a block that divides the depth."""
        line = 4 * (self.rows + self.split(columns)[0]) * (2 if dot == "tf32x3" else 1)
        most = side(_STREAMED_BYTES // line + 1) // 2
        return side(depth, min(most, max(depth & -depth, 2 * _LEAST)))

    @property
    def is_cooperative(self) -> bool:
        return self.parts > 1 and not self.stepwise

    @property
    def room_ahead(self) -> int:
        """How many units of each row may be fetched a step early. Streamed weights need those registers."""
        return _REGISTERS_AHEAD * 32 * self.warps // self.rows if self.resident else 0


def chunk_tile(stage: Stage) -> Tile:
    """For a stage that takes all steps at once."""
    if isinstance(stage, Product):
        return Tile(rows=128, units=128, parts=-(-stage.matrix.shape[1] // 128), warps=8, resident=False)
    return Tile(rows=16, units=64, parts=1, warps=4, resident=False)


def candidates(program: Program, card: Card, directions: int, dot: str) -> list[Tile]:
    """The likeliest first: one program that holds all weights, then a team that does, then those that reload them."""
    size = {"float16": 2, "bfloat16": 2, "tf32": 4}.get(dot, 8)

    def fits(tile: Tile) -> bool:
        return _shared_bytes(program, tile, size) + _SPARE_BYTES <= card.shared_memory

    most = min(MAX_PARTS, card.multiprocessors // directions)
    widest = max(span.width for span in program.states)
    teams = [parts for parts in (1, 2, 4, 8, 16, 32) if parts == 1 or (parts <= most and 16 * parts < widest)]
    tiles = [Tile(16, 128, parts, 8 if 32 * parts < widest else 4, resident=True) for parts in teams]
    resident = [tile for tile in tiles if fits(tile)]
    streaming = tiles[-1]._replace(resident=False, units=8 * tiles[-1].warps)
    found = [*resident[:1], *resident[1:][-1:], streaming, streaming._replace(stepwise=True)]
    return found if len(teams) > 1 else found[:-1]


def step_segments(program: Program, tile: Tile, backward: bool) -> Segments:
    shared = segments(program.step_back if backward else program.step)
    return shared if tile.parts > 1 else Segments([[stage for run in shared.runs for stage in run]], False)


def side(size: int, most: int = 1 << 30) -> int:
    """A side of a tile is a power of two."""
    return min(max(1 << (size - 1).bit_length(), _LEAST), most)


def depth_blocks(depth: int) -> list[int]:
    """The parts of its depth that a resident product takes at a time. Only the last is padded, and by little."""
    blocks = []
    while depth:
        blocks.append(depth if side(depth, _DEPTH) == round_up(depth, _LEAST) else min(side(depth) // 2, _DEPTH))
        depth -= blocks[-1]
    return blocks


def _shared_bytes(program: Program, tile: Tile, size: int) -> int:
    """A program's weights, which all lie in shared memory at once, and its deepest operand, in the pass with more."""

    def of_pass(backward: bool) -> int:
        runs = step_segments(program, tile, backward).runs
        shapes = [stage.matrix.shape for run in runs for stage in run if isinstance(stage, Product)]
        padded = [(sum(map(side, depth_blocks(depth))), math.prod(tile.split(columns))) for depth, columns in shapes]
        operand = tile.rows * max([depth for depth, _ in padded], default=0)
        return sum(map(math.prod, padded)) * size + operand * min(size, 4)

    return max(of_pass(False), of_pass(True))
