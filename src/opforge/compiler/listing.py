"""A cell's stages and source as text for a person. The source comes from the calls that the drivers compile."""

from collections.abc import Iterator, Sequence

import numpy as np

from opforge.compiler.llvm.staged import numba_source
from opforge.compiler.staged.blocks import Matrix
from opforge.compiler.staged.memory import Spot
from opforge.compiler.staged.program import OuterSum, Program, program_for
from opforge.compiler.staged.stages import Loop, Product, Stage
from opforge.compiler.triton import results as triton_results
from opforge.compiler.triton import source as triton_source
from opforge.compiler.triton import tiles
from opforge.ops.recurrent.cell import Cell


def listing(cell: Cell | str, target: str, dot: str, directions: int) -> str:
    """`cell` may be the reason why there is none. `dot` is as in `triton_source.steps_source`."""
    program = cell if isinstance(cell, str) else program_for(cell)
    if isinstance(cell, str) or isinstance(program, str):
        return f"Not fused: {program}"
    if target == "triton" and cell.graph.inputs[0].dtype != np.float32:
        return "Not fused: a GPU runs float64 step by step"
    sections = list(_Stages(cell, program).sections())
    sections += _numba(program) if target == "cpu" else _triton(program, dot, directions)
    return "\n\n".join(section.rstrip() for section in sections)


def _numba(program: Program) -> Iterator[str]:
    for backward, title in ((False, "Forward"), (True, "Backward")):
        text, tables = numba_source(program, backward)
        yield "\n".join([f"# {title} source", *[f"# loop_{k}: n = {table}" for k, table in enumerate(tables)], text])


def _triton(program: Program, dot: str, directions: int) -> Iterator[str]:
    tile = tiles.candidates(program, tiles.Card(), directions, dot)[0]
    for backward, title in ((False, "Forward"), (True, "Backward")):
        source = triton_source.steps_source(program, tile, backward=backward, saving=not backward, dot=dot)
        yield f"# {title} source of the steps, for {tile}\n{source}"
        names = {loop: f"loop_{k}" for k, loop in enumerate(program.loops(backward))}
        for stage in program.behind if backward else program.ahead:
            if not isinstance(stage, OuterSum):
                name = names[stage] if isinstance(stage, Loop) else "a product"
                yield f"# {title} source of {name}\n{triton_source.chunk_source(program, stage, dot)}"
        if backward and program.shares:
            yield f"# {title} source of the sums\n{triton_results.sums_source(program, dot)}"
        yield f"# {title} source of the results\n{triton_results.results_source(program, backward=backward)}"


class _Stages:
    def __init__(self, cell: Cell, program: Program) -> None:
        self.cell, self.program = cell, program
        self.loop_names = {loop: f"loop_{k}" for back in (False, True) for k, loop in enumerate(program.loops(back))}
        named = {"x": program.x, "dy": program.dy, "dx": program.dx}
        named |= {cell.weights[weight]: span for weight, span in program.vectors.items()}
        self.names = {(span.spot.slot, span.spot.within, span.width): name for name, span in named.items()}

    def sections(self) -> Iterator[str]:
        program = self.program
        inputs = [f"  {value.name}: {value.type}".replace("?rows", "rows") for value in self.cell.graph.inputs]
        yield "\n".join(["Inputs of a step", *inputs])
        phases: dict[str, Sequence[Stage | OuterSum]] = {
            "Forward, on many steps at once": program.ahead,
            "Forward, on each step": program.step,
            "Backward, on each step": program.step_back,
            "Backward, on many steps at once": program.behind,
        }
        for title, stages in phases.items():
            if stages:
                yield "\n".join([title, *[f"  {self._stage(stage)}" for stage in stages]])

    def _stage(self, stage: Stage | OuterSum) -> str:
        if isinstance(stage, Loop):
            return self._loop(stage)
        if isinstance(stage, Product):
            depth, columns = stage.matrix.shape
            product = f"{self._at(stage.operand, depth)} @ {self._matrix(stage.matrix)}"
            start = "" if stage.start is None else f" + {self._at(stage.start, columns)}"
            return f"product: {self._at(stage.result, columns)} = {product}{start}"
        owners = [matrix._replace(transposed=False) for matrix, sums in self.program.shares if sums == stage.sums]
        gradient, right = f"gradient of {' and '.join(map(self._matrix, owners))}", self._at(*stage.right)
        if stage.left is None:
            return f"sum: {gradient} += {right}"
        return f"product: {gradient} += {self._at(*stage.left)}.T @ {right}"

    def _loop(self, loop: Loop) -> str:
        computed = [block.op for block in loop.blocks if block not in loop.loads]
        work = ", ".join(dict.fromkeys(op for op in computed if op not in ("number", "spread"))) or "copy"
        reads = [self._at(spot, block.width or 1) for block, spot in loop.loads.items()]
        writes = [self._at(store.spot, block.width or 1) for block, own in loop.stores.items() for store in own]
        head = f"{self.loop_names[loop]} over {loop.width} units: {work}"
        return f"{head}\n    reads {', '.join(reads) or 'nothing'}\n    writes {', '.join(writes)}"

    def _at(self, spot: Spot, width: int) -> str:
        columns = f"{spot.place.name.lower()}[{spot.offset}:{spot.offset + width}]"
        return self.names.get((spot.slot, spot.within, width), columns)

    def _matrix(self, matrix: Matrix) -> str:
        name, size = self.cell.weights[matrix.weight], self.program.weight_sizes[matrix.weight]
        if matrix.rows * matrix.columns < size:
            rows = f"{matrix.row}:{matrix.row + matrix.rows}, " if matrix.pitch < size else ""
            name += f"[{rows}{matrix.column}:{matrix.column + matrix.columns}]"
        return name + ".T" * matrix.transposed
