"""A cell's stages and source as text for a person. LLVM IR and Triton are the text that is compiled."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opforge.compiler.llvm.staged import loops_source
from opforge.compiler.staged.blocks import REDUCING, Block, Matrix, value_of
from opforge.compiler.staged.memory import Spot
from opforge.compiler.staged.program import OuterSum, Program, program_for
from opforge.compiler.staged.stages import Loop, Product, Stage
from opforge.compiler.triton.staged import results as triton_results
from opforge.compiler.triton.staged import source as triton_source
from opforge.compiler.triton.staged import tiles
from opforge.compiler.triton.staged.start import start_source
from opforge.ops.recurrent.cell import Cell

_PASSES = ((False, "Forward"), (True, "Backward"))


def listing(cell: Cell | str, target: str, dot: str, directions: int, panel_bytes: int) -> str:
    """`cell` may be the reason why there is none. `dot` is as in `triton_source.steps_source`."""
    program = cell if isinstance(cell, str) else program_for(cell)
    if isinstance(cell, str) or isinstance(program, str):
        return f"Not fused: {program}"
    if target == "triton" and cell.graph.inputs[0].dtype != np.float32:
        return "Not fused: a GPU runs float64 step by step"
    if target == "triton" and (reason := triton_source.too_large(program)):
        return f"Not fused: {reason}"
    sections = list(_Stages(cell, program).sections())
    if target == "llvm":
        sections += _llvm(program, cell.graph.inputs[0].dtype, panel_bytes)
    else:
        sections += _plain(program) if target == "cpu" else _triton(program, dot, directions)
    return "\n\n".join(section.rstrip() for section in sections)


def _plain(program: Program) -> Iterator[str]:
    for backward, title in _PASSES:
        loops = ["\n".join(_statements(program, loop, k)) for k, loop in enumerate(program.loops(backward))]
        yield f"# {title} source\n" + "\n\n".join(loops)


def _statements(program: Program, loop: Loop, number: int) -> Iterator[str]:
    """A line for each block, in the order in which `llvm.staged` emits them."""
    names = {block: f"{'v' if block.width else 's'}{position}" for position, block in enumerate(loop.blocks)}

    def at(spot: Spot, block: Block) -> str:
        return f"{spot.place.name.lower()}[{spot.offset}{' + j' if block.width else ''}]"

    before, inside, after = list[str](), list[str](), list[str]()
    for block, name in names.items():
        lines = inside if block.width else before
        if block in loop.loads:
            lines.append(f"{name} = {at(loop.loads[block], block)}")
        elif block.op == "number":
            lines.append(
                f"{name} = {at(program.numbers[block], block) if block in program.numbers else value_of(block)}"
            )
        else:
            lines = after if block.op in REDUCING else lines
            lines.append(f"{name} = {block.op}({', '.join(names[arg] for arg in block.args)})")
        for store in loop.stores.get(block, ()):
            lines.append("if training: " * store.only_training + f"{at(store.spot, block)} {'+' * store.adds}= {name}")
    yield f"def loop_{number}(row):"
    body = [*before, f"for j in range({loop.width}):", *[f"    {line}" for line in inside], *after]
    yield from (f"    {line}" for line in body)


def _llvm(program: Program, dtype: np.dtype[Any], panel_bytes: int) -> Iterator[str]:
    for backward, title in _PASSES:
        text, calls = loops_source(program, backward, dtype.name, panel_bytes // dtype.itemsize)
        notes = [f"# loop_{k}: @loop{function} on {table}" for k, (function, table) in enumerate(calls)]
        yield "\n".join([f"# {title} source", *notes, text])


def _triton(program: Program, dot: str, directions: int) -> Iterator[str]:
    tile = tiles.candidates(program, tiles.Card(), directions, dot)[0]
    for backward, title in _PASSES:
        source = triton_source.steps_source(program, tile, backward=backward, saving=not backward, dot=dot)
        yield f"# {title} source of the start\n{start_source(program, backward=backward, weight_parts=0)[0]}"
        yield f"# {title} source of the steps, for {tile}\n{source}"
        names = {loop: f"loop_{k}" for k, loop in enumerate(program.loops(backward))}
        for stage in program.after_loop if backward else program.before_loop:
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
            "Forward, on many steps at once": program.before_loop,
            "Forward, on each step": program.step,
            "Backward, on each step": program.step_back,
            "Backward, on many steps at once": program.after_loop,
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
