"""The layer whose cell is an attribute. `of.recurrent`, PyTorch's cell modules and the readers all end here."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from opforge import ops
from opforge.core.bodies import fixed_type
from opforge.core.errors import LengthError
from opforge.core.kinds import dtype_of
from opforge.core.operator import Attrs, Sample
from opforge.core.types import Tensor, TensorType, known_shape
from opforge.ops.recurrent.cell import Cell, Recipe, States, Step
from opforge.ops.recurrent.layer import Given, Layer
from opforge.ops.recurrent.signature import MARKS, Named, Sizes, cell_sizes, named
from opforge.ops.sampling import ints, values

# The symbol for a cell's rows. No graph that a user traces has an anonymous symbol that is not a number.
ROWS = "?rows"


class _CustomLayer(Layer):
    borrowing = True

    def sizes(self, types: Named, attrs: Attrs) -> Sizes:
        return cell_sizes(attrs["cell"], types, attrs["seq_axis"], attrs["reverse"])

    def cell(self, operands: Named, attrs: Attrs) -> Cell:
        cell: Cell = attrs["cell"]
        return cell

    def samples(self) -> Iterator[Sample]:
        def sample(lengths: list[int], directions: int, *without: str, steps: int = 4, **keywords: Any) -> Sample:
            rows = len(lengths)
            operands = {
                "x": values(rows, steps, 3),
                "lengths": ints(lengths),
                "resets": values(rows, steps, seed=3) > 1,
                "h": values(directions, rows, 5, seed=1),
                "w": values(directions, 8, 10, seed=2),
                "gain": values(directions, 10, seed=4),
            }
            given = tuple([name for name in operands if name not in without])
            return Sample(*map(operands.__getitem__, given), given=given, **keywords)

        yield sample([4, 0, 2], 2)
        yield sample([3, 4], 1, "resets", reverse=True)
        yield sample([4, 4, 4], 1, "lengths", "resets")
        yield sample([], 2)
        yield sample([0, 0], 2, steps=0)
        yield sample([4, 5, 2], 2, error=LengthError, match="row 1")

    def call_sample(self, *inputs: Tensor, given: Given, reverse: bool = False, **keywords: Any) -> Sequence[Tensor]:
        def step(x: Tensor, states: States, w: Mapping[str, Tensor]) -> tuple[Tensor, States]:
            gate, new = ops.split(ops.layer_norm(ops.concat([x, *states], 1) @ w["w"], w["gain"]), 2, 1)
            h = states[0] + ops.sigmoid(gate) * (ops.tanh(new) - states[0])
            return h, (h,)

        return run_step(step, named(inputs, given), ("h",), seq_axis=1, reverse=reverse)


RECURRENT = _CustomLayer("recurrent")


def run_cell(cell: Cell, operands: Named, *, seq_axis: int, reverse: bool, **precision: str) -> Sequence[Tensor]:
    """`y` and the final states. `operands` hold `x`, any marks, and each direction's states and weights."""
    given = ("x", *[name for name in MARKS if name in operands], *cell.states, *cell.weights)
    attrs = {"given": given, "seq_axis": seq_axis, "reverse": reverse, "cell": cell, **precision}
    return RECURRENT.run([operands[name] for name in given], attrs)


def run_step(
    step: Step, operands: Named, states: Sequence[str], *, seq_axis: int, reverse: bool, recipe: Recipe | None = None
) -> Sequence[Tensor]:
    """`run_cell` for a step of our own, which keeps to the rules of `Cell`."""
    dtype = "float32" if dtype_of(operands["x"]).itemsize == 2 else dtype_of(operands["x"])

    def type_of(name: str, skip: int, *leading: str) -> TensorType:
        known_shape("recurrent", operands[name])
        return TensorType(dtype, (*leading, *(fixed_type(operands[name], skip).shape or ())))

    weights = {name: type_of(name, 1) for name in operands if name not in ("x", *MARKS, *states)}
    cell = Cell.trace(step, type_of("x", 2, ROWS), {name: type_of(name, 2, ROWS) for name in states}, weights)
    cell.recipe = recipe
    return run_cell(cell, operands, seq_axis=seq_axis, reverse=reverse)
