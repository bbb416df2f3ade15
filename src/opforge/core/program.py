"""What compiled programs share on every backend: the calling convention and the checks on inputs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from numpy import ndarray

from opforge.core import dims
from opforge.core.conditions import Condition
from opforge.core.dims import Dim, Size
from opforge.core.errors import ArgumentError, DTypeError, ShapeError
from opforge.core.graph import Graph
from opforge.core.inputs import as_input, require_input_rank
from opforge.core.lengths import check_lengths, source_of_lengths
from opforge.core.origins import Origins
from opforge.core.plans import PlanCache
from opforge.core.streams import Stream
from opforge.core.types import Array, format_shape

MAX_BINDINGS = 128


class _LengthsInput(NamedTuple):
    op: str
    position: int
    steps: Size


class Program:
    """A compiled graph. It can be called from several threads at once, and its results belong to the caller.

    A backend implements `_execute`, and may implement `_specialize`.
    """

    def __init__(self, graph: Graph, origins: Origins | None = None) -> None:
        self.graph, self._origins = graph, origins or Origins(graph)
        self._dtypes = [value.dtype for value in graph.inputs]
        self._input_names = [value.name for value in graph.inputs]
        self._output_names = [value.name for value in graph.outputs]
        self._lengths = _lengths_inputs(graph)
        self._bindings = PlanCache(MAX_BINDINGS)
        # About how much each result of `_specialize` keeps.
        self._state_bytes = 0

    def __call__(self, *arrays: Any) -> tuple[Array, ...]:
        """The outputs, in the order of `graph.outputs`."""
        if len(arrays) != len(self._dtypes):
            raise ArgumentError(f"the program takes {len(self._dtypes)} inputs {self._input_names}, got {len(arrays)}")
        inputs = list(arrays)
        for position, dtype in enumerate(self._dtypes):
            x = inputs[position]
            if type(x) is not ndarray or x.dtype is not dtype:
                inputs[position] = as_input(self.graph.inputs[position], x)
        shapes = tuple([x.shape for x in inputs])
        lengths, state = self._bindings.get(shapes) or self._bindings.keep(
            shapes, self._bind(shapes), self._state_bytes
        )
        for op, position, steps, argument in lengths:
            check_lengths(op, inputs[position].reshape(-1), steps, argument)
        return self._execute(inputs, state)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """The outputs by name, for inputs by name."""
        if not isinstance(inputs, Mapping):
            raise DTypeError(f"run: inputs must be a dict from names to arrays, got {type(inputs).__name__}")
        missing = [name for name in self._input_names if name not in inputs]
        if missing or len(inputs) != len(self._input_names):
            unknown = [name for name in inputs if name not in self._input_names]
            problems = [f"{label} {names}" for label, names in (("missing", missing), ("unknown", unknown)) if names]
            raise ArgumentError(f"the program's inputs are {self._input_names}: {', '.join(problems)}")
        return dict(zip(self._output_names, self(*[inputs[name] for name in self._input_names]), strict=True))

    def stream(
        self, states: Mapping[str, str] | None = None, *, shapes: Mapping[str, Sequence[int]] | None = None
    ) -> Stream:
        """A new stream, which carries states from call to call. They start as zeros.

        `states` maps an input to the output that feeds it. Those that `of.streaming` has added are known. All
        compiling and loading is done now, if the graph or `shapes` fixes the shapes of the other inputs.

        >>> import opforge as of
        >>> pair = of.TensorType("int64", ())
        >>> stream = of.compile(of.trace(lambda x, last: (x - last, x), pair, pair)).stream({"last": "output_1"})
        >>> stream(3), stream(10)
        ((array(3),), (array(7),))
        """
        return Stream(self, states, shapes)

    def check_shapes(self, shapes: Sequence[tuple[int, ...]]) -> None:
        """Raise what a call with inputs of these shapes would, before it computes."""
        if (key := tuple(shapes)) not in self._bindings:
            self._bindings.keep(key, self._bind(key), self._state_bytes)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # Callers can change nothing in it, and a runtime's session cannot be copied.
        return self

    def _specialize(self, sizes: dict[str, int]) -> Any:
        """State for inputs whose symbols have these values. It is cached and passed to `_execute`."""
        return sizes

    def _execute(self, inputs: list[Array], state: Any) -> tuple[Array, ...]:
        """Run on checked inputs, which have the declared dtypes but any strides."""
        raise NotImplementedError

    def _bind(self, shapes: Sequence[tuple[int, ...]]) -> tuple[list[tuple[str, int, int, str]], Any]:
        graph, name = self.graph, self._origins.of_value
        given = dict(zip(graph.inputs, shapes, strict=True))
        for value, shape in given.items():
            require_input_rank(value, shape, name)
        sizes = {symbol: given[value][axis] for symbol, (value, axis) in graph.sources.items() if value in given}
        for value, shape in given.items():
            for declared, actual in zip(value.shape or (), shape, strict=False):
                if dims.substitute(declared, sizes) != actual:
                    reason = f", where {self._origins.of_size(declared, sizes)}" if isinstance(declared, Dim) else ""
                    raise ShapeError(f"{name(value)} must be {value.type}, got shape {format_shape(shape)}{reason}")
        self._check_conditions(graph.conditions, sizes)
        lengths = []
        for op, position, steps in self._lengths:
            limit = dims.substitute(steps, sizes)
            if isinstance(limit, int):
                lengths.append((op, position, limit, name(graph.inputs[position])))
        return lengths, self._specialize(sizes)

    def _check_conditions(self, conditions: Sequence[Condition], sizes: Mapping[str, int]) -> None:
        for condition in conditions:
            if condition.size.symbols <= sizes.keys() and not condition.holds(sizes):
                raise ShapeError(f"{condition.message}, where {self._origins.of_size(condition.size, sizes)}")


def _lengths_inputs(graph: Graph) -> list[_LengthsInput]:
    """The graph inputs that reach an operator as lengths, unchanged but for an integer cast or a reshape."""
    positions = {value: position for position, value in enumerate(graph.inputs)}
    found: dict[tuple[int, Size], _LengthsInput] = {}
    for node in graph.nodes:
        rule = node.operator.lengths
        use = rule(node.inputs, node.attrs) if rule is not None else None
        if use is None:
            continue
        lengths, steps = source_of_lengths(use[0]), use[1]
        if lengths in positions and steps is not None:
            op = node.attrs.get("owner", node.operator.label)
            found.setdefault((positions[lengths], steps), _LengthsInput(op, positions[lengths], steps))
    return list(found.values())
