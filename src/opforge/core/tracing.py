"""Building a graph by running a function on typed values."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from opforge.core import conditions, dims, folding
from opforge.core.conditions import Condition
from opforge.core.dims import Dim
from opforge.core.errors import ArgumentError, DTypeError, ShapeError, TracingError
from opforge.core.graph import Graph, Node, Value
from opforge.core.kinds import as_host_array
from opforge.core.operator import Attrs, Operator, registry
from opforge.core.recipes import Recipe
from opforge.core.tracer import Tracer
from opforge.core.types import Array, Tensor, TensorType

# A longer expression costs more than it tells, so the size is read from the data at run time.
_LONGEST_DIM = 2000

_active: ContextVar[Trace | None] = ContextVar("trace", default=None)


class Trace:
    """A graph under construction, and a context in which operators add to it.

    With a `parent` it is a branch: values of enclosing traces that it uses become extra inputs, listed in `captured`.
    """

    def __init__(self, parent: Trace | None = None) -> None:
        self.parent = parent
        # Values under tapes of a lower level are operands here. See `Body`.
        self.level: int = parent.level if parent else 0
        self.captured: dict[Value, Value] = {}
        self.fold_budget: folding.Budget = parent.fold_budget if parent else folding.Budget()
        # Whether the traced code has asked for the data of a value.
        self.needed_data = False
        # The node of a model file that new values stand for, in a reader's words.
        self.place: str = parent.place if parent else ""
        self._inputs: dict[str, Value] = {}
        self._nodes: list[Node] = []
        self._conditions: dict[tuple[Dim, bool], Condition] = {}
        self._sources: dict[str, tuple[Value, int]] = {}
        self._constants: dict[Any, Value] = {}
        self._count = 0

    @staticmethod
    def current() -> Trace | None:
        return _active.get()

    @staticmethod
    def active() -> Trace:
        trace = _active.get()
        if trace is None:
            raise TracingError("a traced value or symbolic dim was used outside of.trace; compile the graph to run it")
        return trace

    def __enter__(self) -> Self:
        self._tokens = _active.set(self), conditions.recorder.set(self.add_condition)
        return self

    def __exit__(self, *exception: object) -> None:
        _active.reset(self._tokens[0])
        conditions.recorder.reset(self._tokens[1])
        del self._tokens
        # Values keep their trace alive, and must not keep dead constants alive through it.
        self._constants, self._nodes, self._sources = {}, [], {}

    def input(self, name: str, type: TensorType) -> Value:
        if name in self._inputs:
            raise ArgumentError(f"two inputs are named {name!r}")
        value = self._inputs[name] = Value(self, name, type)
        for axis, size in enumerate(type.shape or ()):
            if isinstance(size, Dim) and size.name is not None:
                self._sources.setdefault(size.name, (value, axis))
        return value

    def constant(self, data: Any, *, copy: bool = True) -> Value:
        """A constant holding a snapshot of `data`. With `copy=False` the caller promises never to change it."""
        array, known = as_host_array(data), len(self._constants)
        value = self._constant(array, copy)
        if self.parent is None and len(self._constants) > known:
            self.fold_budget.given += array.size
        return value

    def _constant(self, array: Array, copy: bool) -> Value:
        small = array.size <= folding.MAX_ENTRIES
        key = (array.dtype, array.shape, array.tobytes()) if small else id(array)
        known = self._constants.get(key)
        if known is not None and (small or _same_data(known.constant, array)):
            return known
        type = TensorType(array.dtype, array.shape)
        frozen = np.array(array, type.dtype, order="C", copy=True if copy else None)
        frozen = frozen.view() if frozen.flags.writeable else frozen
        frozen.flags.writeable = False
        value = self._constants[key] = Value(self, self._next_name(), type, frozen)
        return value

    def lift(self, x: Tensor) -> Value:
        """`x` as a value of this trace."""
        if not isinstance(x, Value):
            if isinstance(x, Tracer):
                raise TracingError("a value being differentiated cannot be captured by a trace; pass it as an input")
            return self.constant(x)
        if x.trace is self:
            return x
        if x.constant is not None:
            return _with_recipe(self.constant(x.constant, copy=False), x.recipe)
        if self.parent is None:
            raise TracingError(f"the traced value {x} belongs to another trace")
        if x.entries is not None:
            return self._from_entries(x.entries, x.type)
        return self.capture(self.parent.lift(x))

    def capture(self, outer: Value) -> Value:
        if outer not in self.captured:
            self.captured[outer] = self.input(self._next_name(), outer.type)
        return self.captured[outer]

    def source_of(self, name: str) -> Value:
        """The value whose shape defines a symbol, captured from an enclosing trace if need be."""
        if name not in self._sources:
            if self.parent is None:
                raise ShapeError(f"the dim {name} is not the size of any input axis, so nothing gives it a value")
            self.capture(self.parent.source_of(name))
        return self._sources[name][0]

    def add_condition(self, condition: Condition) -> None:
        self._conditions.setdefault((condition.size, condition.exact), condition)

    def record(self, op: Operator, inputs: Sequence[Tensor], attrs: Attrs) -> Any:
        """Apply an operator: fold it where its result is known already, else add a node."""
        values = tuple([self.lift(x) for x in inputs])
        input_types = [value.type for value in values]
        undecided: list[Condition] = []
        token = conditions.recorder.set(undecided.append)
        try:
            types = op.output_types(input_types, attrs)
        finally:
            conditions.recorder.reset(token)
        for condition in undecided:
            # The others concern an input of unknown rank, whose node repeats inference when it runs.
            if all(map(self._knows, condition.size.symbols)):
                self.add_condition(condition._replace(message=op.explain(condition.message, input_types, attrs)))
        if op.settle is not None:
            attrs = op.settle(input_types, types, attrs)
        folding.check_constant_lengths(op, values, attrs)
        arrays = folding.fold_constants(op, values, attrs, types, self.fold_budget)
        if arrays is not None:
            results = [self._constant(as_host_array(array), copy=False) for array in arrays]
            return op.pack(list(map(_with_recipe, results, folding.recipes_for(op, values, attrs, arrays))))
        entries = folding.fold_entries(op, values, attrs, types)
        if entries is not None:
            return self._from_entries(entries, types[0])
        return op.pack(self._add_node(op, values, attrs, types))

    def finish(self, outputs: Sequence[Tensor], names: Sequence[str] | None = None) -> Graph:
        """The graph, with each output a distinct, named result of a node. Call it inside the `with` block."""
        names = [f"output_{position}" for position in range(len(outputs))] if names is None else names
        if len(set(names)) != len(names):
            raise ArgumentError(f"output names must differ, got {list(names)}")
        results: dict[Value, None] = {}
        for name, output in zip(names, outputs, strict=True):
            value = self.lift(output)
            if value.producer is None or value in results:
                (value,) = self._add_node(registry["identity"], (value,), {}, (value.type,))
            value.name = name
            results[value] = None
        used = [node.symbols for node in self._nodes] + [size.symbols for size, _ in self._conditions]
        for name in sorted(set().union(*used)):
            self.source_of(name)
        # Capturing a symbol's source adds an input, whose type may use further symbols.
        while missing := dims.symbols_of(tuple(v.shape for v in self._inputs.values())) - self._sources.keys():
            self.source_of(min(missing))
        inputs = list(self._inputs.values())
        return Graph(inputs, list(results), self._nodes, list(self._conditions.values()), self._sources)

    def _next_name(self) -> str:
        self._count += 1
        return f"%{self._count}"

    def _from_entries(self, entries: Array, type: TensorType) -> Value:
        sizes = tuple(entries.flat)
        if not dims.symbols_of(sizes):
            wrapped = [int(size) % 2**64 for size in sizes]
            return self.constant(np.array(wrapped, np.uint64).astype(type.dtype).reshape(entries.shape))
        attrs = {"sizes": sizes, "shape": entries.shape, "dtype": type.dtype}
        (value,) = self._add_node(registry["from_dims"], (), attrs, (type,))
        value.entries = entries
        return value

    def _add_node(
        self, op: Operator, inputs: tuple[Value, ...], attrs: Attrs, types: Sequence[TensorType]
    ) -> tuple[Value, ...]:
        for name in sorted(dims.symbols_of(tuple(attrs.values()))):
            self.source_of(name)
        outputs = tuple([self._new_value(type) for type in types])
        node = Node(op, inputs, outputs, MappingProxyType(dict(attrs)))
        for value in outputs:
            value.producer = node
        self._nodes.append(node)
        return outputs

    def _new_value(self, type: TensorType) -> Value:
        """A node's output. A size that inference could not express in known symbols is defined by this value."""
        value = Value(self, self._next_name(), type)
        value.place, shape = self.place, list(type.shape or ())
        for axis, size in enumerate(shape):
            if not isinstance(size, Dim):
                continue
            if all(map(self._knows, size.symbols)) and (len(str(size)) < _LONGEST_DIM or size.name):
                continue
            shape[axis] = size = size if size.name else dims.fresh_symbol()
            self._sources[str(size)] = value, axis
            value.type = TensorType(type.dtype, shape)
        return value

    def _knows(self, name: str) -> bool:
        return name in self._sources or (self.parent is not None and self.parent._knows(name))


def _with_recipe(constant: Value, recipe: Recipe | None) -> Value:
    constant.recipe = constant.recipe or recipe
    return constant


def _same_data(frozen: Array | None, array: Array) -> bool:
    if frozen is None or frozen.shape != array.shape or frozen.dtype != array.dtype:
        return False
    bits = f"u{math.gcd(array.itemsize, 8)}"
    return frozen is array or np.array_equal(frozen.view(bits), np.ascontiguousarray(array).view(bits))


def trace(fn: Callable[..., Any], *types: TensorType) -> Graph:
    """Run `fn` once on values of these types, and return what it computed as a graph.

    Inputs take the names of `fn`'s parameters. Outputs are `output_0`, `output_1` and so on. Arrays that `fn`
    captures become constants, copied as they are now.

    >>> import opforge as of
    >>> of.trace(lambda x: of.reshape(x, (-1, 8)), of.TensorType("float32", ("B", "T", 8))).outputs
    (output_0: float32[B*T, 8],)
    """
    for position, type in enumerate(types):
        if not isinstance(type, TensorType):
            raise DTypeError(f"trace: argument {position + 1} must be a TensorType, got {type.__class__.__name__}")
    with Trace() as builder:
        named = zip(_parameter_names(fn, len(types)), _unrelated(types), strict=True)
        return builder.finish(as_outputs(fn(*[builder.input(name, t) for name, t in named])))


def _unrelated(types: Sequence[TensorType]) -> Iterator[TensorType]:
    """A size given as None equals no other, even where one type is passed for several inputs."""
    seen: set[int] = set()
    for t in types:
        if id(t) in seen and t.shape is not None:
            unnamed = [isinstance(size, Dim) and dims.is_anonymous(size.name or "") for size in t.shape]
            yield TensorType(t.dtype, [None if fresh else size for size, fresh in zip(t.shape, unnamed, strict=True)])
        else:
            yield t
        seen.add(id(t))


def as_outputs(result: Any) -> list[Tensor]:
    """A traced function's result as a flat list."""
    if result is None or isinstance(result, dict):
        raise TracingError(f"a traced function must return tensors, got {type(result).__name__}")
    if isinstance(result, Dim):
        return [registry["from_dims"](sizes=(result,), shape=(), dtype=np.dtype(np.int64))]
    return [x for part in result for x in as_outputs(part)] if isinstance(result, tuple | list) else [result]


def _parameter_names(fn: Callable[..., Any], count: int) -> list[str]:
    try:
        bound = inspect.signature(fn).bind(*range(count))
    except TypeError as error:
        raise DTypeError(f"trace: the function cannot take {count} input(s): {error}") from None
    except ValueError:  # Some built-in functions have no signature.
        return [f"input_{index}" for index in range(count)]
    names: list[str] = []
    for name, given in bound.arguments.items():
        names += [f"{name}_{index}" for index in range(len(given))] if isinstance(given, tuple) else [name]
    return names
