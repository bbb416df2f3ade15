"""How a program's errors name values and sizes: by its caller's inputs, even inside a branch or a loop."""

from collections.abc import Collection, Mapping, Sequence

from opforge.core.dims import Dim
from opforge.core.graph import Graph, Value
from opforge.core.subgraphs import nodes_for

_MOST_NAMES = 4


class Origins:
    """For a nested graph, `operands` are the values of the `outer` graph that its inputs start from.

    The `changing` symbols are sizes that a loop changes, so they are no longer those of an operand.
    """

    def __init__(
        self,
        graph: Graph,
        outer: "Origins | None" = None,
        operands: Sequence[Value] = (),
        changing: Collection[str] = (),
    ) -> None:
        self._graph, self._outer, self._changing = graph, outer, changing
        self._operands = dict(zip(graph.inputs, operands, strict=outer is not None))

    def of_value(self, value: Value) -> str:
        if self._outer is not None and value in self._operands:
            return self._outer.of_value(self._operands[value])
        if value in set(self._graph.inputs):
            return f"input {value.name!r}"
        names = [repr(name) for name in self._inputs_behind([value])]
        if not names:
            return "a constant of the model"
        listed = ", ".join(names[:_MOST_NAMES]) + ", ..." * (len(names) > _MOST_NAMES)
        return f"a value computed from input{'s' * (len(names) > 1)} {listed}"

    def of_size(self, size: Dim, sizes: Mapping[str, int]) -> str:
        """The value of each symbol in `size`, and the axis that gave it."""
        return " and ".join(f"{name} = {sizes[name]} from {self._of_symbol(name)}" for name in sorted(size.symbols))

    def _of_symbol(self, name: str) -> str:
        value, axis = self._graph.sources[name]
        if name in self._changing:
            return f"axis {axis} of what a loop has made of {self.of_value(value)}"
        return self._of_axis(value, axis)

    def _of_axis(self, value: Value, axis: int) -> str:
        if self._outer is not None and value in self._operands:
            operand = self._operands[value]
            # A step of a sequence lacks the first axis.
            skipped = 0 if operand.ndim is None or value.ndim is None else operand.ndim - value.ndim
            return self._outer._of_axis(operand, axis + skipped)
        size = value.shape[axis] if value.shape else None
        name = size.name if isinstance(size, Dim) and value.producer is not None else None
        if name is not None and name in self._graph.sources and self._graph.sources[name][0] is not value:
            return self._of_symbol(name)
        return f"axis {axis} of {self.of_value(value)}"

    def _inputs_behind(self, values: Sequence[Value]) -> list[str]:
        """The names of the caller's inputs whose data or sizes these values depend on."""
        graph, nodes = self._graph, nodes_for(self._graph, values)
        read = {*values, *[x for node in nodes for x in node.inputs]}
        read.update(graph.sources[name][0] for node in nodes for name in node.symbols)
        inputs = [x for x in graph.inputs if x in read]
        if self._outer is None:
            return [x.name for x in inputs]
        return self._outer._inputs_behind([self._operands[x] for x in inputs])
