"""A scan whose body is a cell, as a recurrent layer. What is stacked, side by side, is the layer's `x`."""

from collections.abc import Sequence

from opforge import ops
from opforge.compiler.loaded.parts import ScanParts, shape_of
from opforge.compiler.staged.hoisting import ONE_DTYPE, hoist
from opforge.core import dims
from opforge.core.bodies import Body
from opforge.core.dims import Dim, Size
from opforge.core.dtypes import DType
from opforge.core.graph import Node, Value
from opforge.core.kinds import dtype_of
from opforge.core.types import Shape, Tensor, TensorType
from opforge.ops.recurrent.custom import run_cell
from opforge.ops.reshape import with_shape
from opforge.transforms.refusals import Unfusable
from opforge.transforms.simplify import simplify


class AsLayer(ScanParts):
    @property
    def dtype(self) -> DType:
        return dtype_of(self._first_state)

    @property
    def rows(self) -> Size:
        return _rows(shape_of(self._first_state))

    @property
    def _first_state(self) -> Tensor:
        if not self.states:
            raise Unfusable("it has no state", ONE_DTYPE)
        return self.initial[self.states[0]]

    def is_better_inside(self, node: Node) -> bool:
        values = [*[x for x in node.inputs if x in self.stacked], *node.outputs]
        return all(x.ndim == 2 and x.dtype in (self.dtype, bool) for x in values)

    def run(self, ys: Sequence[Value]) -> tuple[list[Tensor], list[Tensor]]:
        after = [self.body.outputs[position] for position in self.states]
        read = [*[x for node in self.nodes for x in node.inputs], *after]
        columns = list(dict.fromkeys(x for x in read if x in self.stacked))
        parts = [self._as_columns(self.stacked[x]) for x in columns]
        x = ops.concat(parts, 2) if parts else ops.zeros((self.steps, self.rows, 1), dtype=self.dtype, like=self.index)
        states = [self._as_matrix(self.initial[position]) for position in self.states]
        # Exporters give each input a name of its own for the batch.
        batches = {_rows(shape_of(self.stacked[column])[1:]) for column in columns}
        sizes = {name: self.rows if size in batches else size for name, size in self.sizes.items()}

        with Body() as trace:
            joined = trace.input("x", TensorType(self.dtype, shape_of(x)[1:]))
            given = [trace.input(f"state_{position}", state.type) for position, state in enumerate(states)]
            given += (
                ops.split(joined, [part.shape[2] for part in parts], 1) if len(parts) > 1 else [joined][: len(parts)]
            )
            found: dict[Value, Tensor] = {}
            for value, flat in zip([*[self.before[i] for i in self.states], *columns], given, strict=True):
                flat = flat != 0 if value.dtype == bool else flat
                found[value] = with_shape(flat, dims.substitute(shape_of(value), sizes))

            def lookup(value: Value) -> Tensor:
                return found[value] if value in found else trace.lift(self.shared_value(value))

            for node in self.nodes:
                results = trace.record(
                    node.operator, list(map(lookup, node.inputs)), dims.substitute_in_attrs(node.attrs, sizes)
                )
                found.update(zip(node.outputs, node.operator.unpack(results), strict=True))
            shown = [self._as_matrix(lookup(y)) for y in ys or after[:1]]
            y = ops.concat(shown, 1) if len(shown) > 1 else shown[0]
            step = trace.finish([y, *[self._as_matrix(lookup(state)) for state in after]])

        hoisted = hoist(simplify(step), len(states))
        x, *weights = hoisted.operands(x, trace.operands, 0)
        named = zip((*hoisted.cell.states, *hoisted.cell.weights), (*states, *weights), strict=True)
        operands = {"x": x, **{name: ops.expand_dims(tensor) for name, tensor in named}}
        y, *finals = run_cell(hoisted.cell, operands, seq_axis=0, reverse=self.reverse)
        stacked = ops.split(y, [part.shape[1] for part in shown], 2) if len(shown) > 1 else [y]
        return (
            [
                with_shape(a, (self.steps, *dims.substitute(shape_of(b), self.sizes)))
                for a, b in zip(stacked, ys, strict=False)
            ],
            [with_shape(final, shape_of(self.initial[i])) for final, i in zip(finals, self.states, strict=True)],
        )

    def _as_matrix(self, x: Tensor) -> Tensor:
        if x.dtype != self.dtype or _rows(shape_of(x)) != self.rows:
            raise Unfusable(f"{x} has no row of {self.dtype} for each row of the state", ONE_DTYPE)
        return with_shape(x, (self.rows, shape_of(x)[-1]))

    def _as_columns(self, x: Tensor) -> Tensor:
        """As [steps, rows, width]. A mask is passed as numbers."""
        rows, width = _rows(shape_of(x)[1:]), shape_of(x)[-1]
        may_agree = rows == self.rows or (isinstance(rows, Dim) and isinstance(self.rows, Dim))
        if x.dtype not in (self.dtype, bool) or not may_agree:
            raise Unfusable(f"{x} has no row of {self.dtype} for each row of the state", ONE_DTYPE)
        x = with_shape(ops.astype(x, self.dtype), (self.steps, rows, width))
        return x if rows == self.rows else ops.broadcast_to(x, (self.steps, self.rows, width))


def _rows(shape: Shape) -> Size:
    """The batch of a [B, width] value, which may have more axes of size 1, as PyTorch's states do."""
    if len(shape) < 2 or sum(size != 1 for size in shape[:-1]) > 1:
        raise Unfusable("a value is no matrix", ONE_DTYPE)
    return dims.product(shape[:-1])
