"""Translating a graph into the calls of another format, from a table of rules.

A rule may emit the target's nodes and may call our own operators, which are translated in turn. It runs inside a
trace, so whatever it computes from constants, such as reordered weights, is folded.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opforge import ops
from opforge.backends.common.accuracy import ExactForms, Sensitivity
from opforge.backends.common.calls import Lowered, TargetCall
from opforge.backends.common.emptiness import KnownSizes
from opforge.backends.common.ranks import ranked
from opforge.backends.common.recurrent import as_scans, needs_scans
from opforge.core import dims
from opforge.core.dims import Dim, Size
from opforge.core.dtypes import DType, is_half, name_of
from opforge.core.errors import ModelError, OpforgeError
from opforge.core.graph import Graph, Node, Value
from opforge.core.lengths import source_of_lengths
from opforge.core.operator import Attrs, Operator, registry
from opforge.core.replay import bind_sizes, replay
from opforge.core.tracing import Trace
from opforge.core.types import Tensor, TensorType, printable
from opforge.ops.loops.general import lasting_symbols
from opforge.ops.recurrent.layer import has_role
from opforge.transforms.length_check import is_bounded
from opforge.transforms.simplify import simplify

# `rule(translation, *inputs, **attrs)` gives the node's results, or NotImplemented to have it decomposed.
Rule: TypeAlias = Callable[..., Any]
# Changes the outputs of a nested graph, from inside its translation.
Finish: TypeAlias = Callable[["Translation", list[Value]], list[Tensor]]
# Makes the inputs of a nested model, and from them those of its graph.
Enter: TypeAlias = Callable[["Translation"], tuple[list[Value], list[Tensor]]]

# Their spatial output axes are never empty.
_WINDOWED = ("conv", "conv_transpose", "max_pool", "avg_pool")
# These make an empty tensor, or have an effect beyond it.
_MAKERS = ("full", "broadcast_to", "identity", "size_carrier", "cond", "scan", "while_loop", "loop")


class Refusal(Exception):
    """Raised by a rule with the reason why the target cannot compute a node faithfully."""


class Target(NamedTuple):
    """`screen` sees each node first: it refuses it, adds checks, or returns its results in place of NotImplemented."""

    name: str
    rules: Mapping[str, Rule]
    screen: Callable[[Translation, Node], Any]
    refused_dtypes: tuple[str, ...]
    # The operator that gives a shape as int64, with its attributes.
    shape: tuple[str, dict[str, Any]]
    # A division of floats whose result is correctly rounded, for a divisor that is no constant.
    divide: Callable[[Translation, Tensor, Tensor], Tensor]
    # The floor of a size over a positive constant.
    divide_size: Callable[[Translation, Tensor, int], Tensor] = lambda t, size, divisor: size // divisor
    # The version of ONNX's operators to write.
    opset: int = 19


_IN_FLOAT32 = ". To compute in float32 instead, pass float32=True to of.save, or --float32 to opforge convert"


def lower(graph: Graph, target: Target, *, for_program: bool = False) -> Lowered:
    """Translate a simplified graph, or raise one `ModelError` that lists everything in the way.

    A program, unlike a file, can raise an error, so it gets checks on values. It passes bfloat16 as float32, because
    neither runtime exchanges that dtype with NumPy.
    """
    translation = Translation(target, [] if for_program else None, {})
    lowered = translation.translate(graph)
    if translation.problems:
        found = "; ".join(translation.problems)
        remedy = _IN_FLOAT32 if not for_program and any("float64" in each for each in translation.problems) else ""
        raise ModelError(f"{target.name} cannot run this graph: {found}{remedy}")
    return lowered


def problems(graph: Graph, target: Target) -> list[str]:
    """What `lower` would refuse, with reasons."""
    translation = Translation(target, None, {})
    translation.translate(ranked(simplify(graph)).graph)
    return list(translation.problems)


def support_of(op: str | Operator, target: Target) -> str:
    record = registry[op] if isinstance(op, str) else op
    is_composite = record.decompose is not None or has_role(record, "backward")
    return "direct" if record.key in target.rules else "decomposed" if is_composite else "no"


class Translation(Trace):
    """A trace that translates each node as it is added. `node` is the one whose rule is running.

    `checks` collects a program's reasons for failing a call, and is None for a file. `problems` collects refusals.
    """

    node: Node
    _exact: ExactForms

    def __init__(self, target: Target, checks: list[str] | None, problems: dict[str, None]) -> None:
        super().__init__()
        self.target, self.problems = target, problems
        # Symbols whose value is a scalar in the graph, and need not be read from a shape.
        self.sizes: dict[str, Tensor] = {}
        self.known = KnownSizes(self._conditions.values())
        self._checks = checks
        # 0, or 1 plus the position of a check that failed. None until there is a check.
        self.outcome: Tensor = None
        self._calls: dict[Any, TargetCall] = {}
        self._makers: dict[Value, TargetCall] = {}
        # For each output of our nodes, the value that its rule gave.
        self._results: dict[Value, Value] = {}
        self._outermost: Node | None = None
        self._trusted = self._is_branch = False

    def translate(self, graph: Graph) -> Lowered:
        """A whole model. A program's last output is its `outcome`, if it has checks."""
        for role, values in (("input", graph.inputs), ("output", graph.outputs)):
            for value in values:
                if reason := self._objection(value):
                    self.problems[f"{role} '{printable(value.name)}': {reason}"] = None
        with self:
            inputs = [self.input(x.name, TensorType(self._exchanged(x.dtype), x.shape)) for x in graph.inputs]
            self.known.given = {size for x in inputs for size in x.shape or () if isinstance(size, Dim)}
            if self.reports:
                # A program answers calls with an empty input without the runtime.
                self.known.filled |= self.known.given
            operands = [ops.astype(x, own.dtype) for x, own in zip(inputs, graph.inputs, strict=True)]
            outputs = [self.lift(ops.astype(y, self._exchanged(y.dtype))) for y in self._replay(graph, operands, ())]
            if not self.reports:
                # OpenVINO 2026.5 would drop the casts, and then write results into the inputs of earlier calls.
                outputs = [ops.where(y == y, y, y) if _is_cast_back(y) else y for y in outputs]
            return self._lowered(inputs, outputs if self.outcome is None else [*outputs, self.outcome])

    def without_folding(self, build: Callable[[Translation], Sequence[Tensor]]) -> Lowered:
        """The calls that `build` makes on constants."""
        self.fold_budget.spend_all()
        with self, self.trusting():
            self._exact = ExactForms(Graph((), (), (), (), {}), functools.partial(self.target.divide, self), ())
            return self._lowered([], build(self))

    def branch(
        self,
        graph: Graph,
        operands: Sequence[Tensor],
        finish: Finish,
        enter: Enter | None = None,
        *,
        filled: Sequence[Size] = (),
    ) -> Lowered:
        """A nested graph, which runs only if the sizes in `filled` are positive.

        `finish` must add its `outcome` to the outputs, and the caller pass that to `report`.
        """
        sizes = bind_sizes(graph, [x.shape for x in operands])
        if self.node.op == "loop":
            sizes = {name: sizes[name] for name in lasting_symbols(graph, self.node.attrs["carries"])}
        with Translation(self.target, self._checks, self.problems) as inner:
            inner._trusted, inner._is_branch = self._trusted, True
            inner.known.outer, inner.known.binding = self.known.assuming(filled), sizes
            inputs, given = _same_inputs(inner, graph) if enter is None else enter(inner)
            outputs = finish(inner, inner._replay(graph, given, self._exact.ahead))
            return inner._lowered(inputs, outputs)

    def emit(
        self,
        op_type: str,
        inputs: Sequence[Tensor | None],
        attributes: dict[str, Any],
        outputs: Sequence[tuple[Any, Any]],
    ) -> tuple[Value, ...]:
        """A node of the target, with a (dtype, shape) for each result."""
        operands = tuple([None if x is None else self._resolved(x) for x in inputs])
        settings = [(key, id(item) if isinstance(item, Lowered) else repr(item)) for key, item in attributes.items()]
        key = (op_type, *map(id, operands), *settings)
        key += (len(self._calls),) if op_type.startswith("Random") else ()
        if key not in self._calls:
            results = tuple([Value(self, self._next_name(), TensorType(*type)) for type in outputs])
            self._calls[key] = TargetCall(op_type, operands, attributes, results)
            self._makers.update(dict.fromkeys(results, self._calls[key]))
        return self._calls[key].outputs

    def call(self, op_type: str, /, *inputs: Tensor | None, **attributes: Any) -> Value:
        """A node of the target whose one result has the type of the current node's."""
        (result,) = self.node.outputs
        return self.emit(op_type, inputs, attributes, [(result.dtype, result.shape)])[0]

    def call_behind(self, x: Value) -> TargetCall | None:
        """The node of the target that computes `x`. An input or a constant has none."""
        return self._makers.get(self._resolved(x))

    def measure(self, x: Value, axes: Any) -> Tensor:
        """The sizes that one axis or several have at run time, as int64."""
        op_type, attributes = self.target.shape
        (shape,) = self.emit(op_type, [x], attributes, [(np.int64, (x.ndim,))])
        with self.trusting():
            return ops.gather(shape, axes)

    def may_be_empty(self, *sizes: Size) -> bool:
        """Whether one of these sizes can be 0 for inputs that the graph accepts."""
        return any(map(self.known.may_be_empty, sizes))

    @property
    def checking(self) -> bool:
        """Whether the current node should `require` what it needs of its values."""
        return self._checks is not None and not self._trusted

    @property
    def trusted(self) -> bool:
        """Whether the current node's integers are known to be valid."""
        return self._trusted

    @property
    def reports(self) -> bool:
        """Whether this is for a program, which can fail a call."""
        return self._checks is not None

    @contextlib.contextmanager
    def trusting(self) -> Iterator[None]:
        """Add no checks for this block, whose integers are sizes or positions inside a tensor."""
        before, self._trusted = self._trusted, True
        try:
            yield
        finally:
            self._trusted = before

    def require(self, holds: Tensor, reason: str) -> None:
        """Make a call of the program fail unless every element of `holds` is true."""
        assert self._checks is not None
        known = self.lift(holds).constant
        if known is None or not known.all():
            self._checks.append(reason if self._outermost is None else f"{self._outermost.operator.label}: {reason}")
            count = ops.sum(ops.where(holds, np.float32(0), np.float32(1)))
            self.report(ops.where(count > 0, np.float32(len(self._checks)), np.float32(0)))

    def require_inside(self, indices: Tensor, size: Size) -> None:
        """Where there are checks, add one that these are positions along an axis of this size."""
        if self.checking:
            with self.trusting():
                indices = ops.astype(indices, "int64")
                self.require(
                    ops.less(indices, size) & ops.greater_equal(indices, -size), "an index is outside its axis"
                )

    def report(self, outcome: Tensor) -> None:
        self.outcome = outcome if self.outcome is None else ops.where(self.outcome > 0, self.outcome, outcome)

    def _exchanged(self, dtype: DType) -> Any:
        return "float32" if self.reports and name_of(dtype) == "bfloat16" else dtype

    def _replay(self, graph: Graph, operands: Sequence[Tensor], ahead: Collection[Sensitivity]) -> list[Value]:
        """Translate the graph's nodes. `ahead` is what its outputs go on to meet."""
        self._exact = ExactForms(graph, functools.partial(self.target.divide, self), ahead)
        operands = [ops.zeros_like(x) if 0 in (x.shape or ()) else x for x in operands]
        outputs = [self.lift(y) for y in replay(graph, operands, self._exact, traced=True)]
        for size, exact, message in list(self._conditions.values()) if self.checking else ():
            if not self._is_checked_beforehand(size):
                with self.trusting():
                    self.require(ops.from_dims(size) == 0 if exact else ops.from_dims(size) >= 0, message)
        return outputs

    def _is_checked_beforehand(self, size: Size) -> bool:
        """Before it runs, a program can check rules only outside branches, and on sizes that its inputs give."""
        return not self._is_branch and all(self.source_of(name).producer is None for name in dims.symbols_of(size))

    def _lowered(self, inputs: list[Value], outputs: Sequence[Tensor]) -> Lowered:
        checks = self._checks if self._checks is not None and self.outcome is not None else ()
        return Lowered(inputs, [self._resolved(y) for y in outputs], [], checks).with_calls([*self._calls.values()])

    def _resolved(self, x: Tensor) -> Value:
        value = self.lift(x)
        return self._results.get(value, value)

    def _objection(self, value: Value) -> str:
        if name_of(value.dtype) in self.target.refused_dtypes:
            return f"it does not compute in {value.dtype}"
        return "a value of unknown rank" if value.shape is None else ""

    def _add_node(
        self, op: Operator, inputs: tuple[Value, ...], attrs: Attrs, types: Sequence[TensorType]
    ) -> tuple[Value, ...]:
        if op.key == "pad" and self._pads_nothing(inputs[0], attrs["widths"]):
            return inputs[:1]
        outputs = super()._add_node(op, inputs, attrs, types)
        node, enclosing = self._nodes.pop(), self._outermost and self.node
        self.node, self._outermost = node, self._outermost or node
        if op.key in _WINDOWED:
            self.known.positive.update((outputs[0].shape or ())[2:])
        try:
            if enclosing is None and self.checking:
                self._check_lengths(node)
            for output, result in zip(outputs, op.unpack(self._lower(node)), strict=True):
                self._results[output] = self._resolved(result)
        except (Refusal, OpforgeError) as reason:
            if enclosing is not None:
                raise
            self.problems[f"{op.name}: {reason}"] = None
        finally:
            if enclosing is None:
                self._outermost = None
            else:
                self.node = enclosing
        return outputs

    def _pads_nothing(self, x: Value, widths: Sequence[Sequence[Size]]) -> bool:
        """Readers give an element to a reduced axis that may be empty. Here more is known about which ones can be."""
        return x.shape is not None and all(
            before == 0 and (after == 0 or (after == dims.maximum(1 - size, 0) and not self.may_be_empty(size)))
            for size, (before, after) in zip(x.shape, widths, strict=True)
        )

    def _check_lengths(self, node: Node) -> None:
        use = node.operator.lengths(node.inputs, node.attrs) if node.operator.lengths else None
        if use is None or use[1] is None:
            return
        lengths, steps = use
        source = source_of_lengths(lengths)
        is_input = source.producer is None and source.constant is None
        if not (is_input and self._is_checked_beforehand(steps)) and not is_bounded(lengths, steps):
            with self.trusting():
                lengths = ops.astype(lengths, "int64")
                self.require((lengths >= 0) & ops.less_equal(lengths, steps), "a length is outside its axis")

    def _lower(self, node: Node) -> Any:
        by_name = node.op == node.operator.name
        result = self.target.screen(self, node) if by_name else NotImplemented
        if result is not NotImplemented:
            return result
        for value in (*node.inputs, *node.outputs):
            if reason := self._objection(value):
                raise Refusal(reason)
        # Zeros of half precision are themselves made by a cast.
        is_maker = node.op in _MAKERS or (node.op == "astype" and is_half(node.outputs[0].dtype))
        if not is_maker and all(0 in shape_of(value) for value in node.outputs):
            if node.op in ("take", "scatter_add"):
                self.require_inside(node.inputs[1], shape_of(node.inputs[0])[node.attrs["axis"]])
            # OpenVINO divides by zero while it compiles some nodes that are always empty.
            return node.operator.pack([ops.zeros_like(value) for value in node.outputs])
        if by_name and node.op in self.target.rules:
            result = self.target.rules[node.op](self, *node.inputs, **node.attrs)
        if result is NotImplemented and needs_scans(node):
            with self.trusting():
                result = as_scans(node)
        if result is NotImplemented and node.operator.decompose is not None:
            result = node.operator.decompose(*node.inputs, **node.attrs)
        if result is NotImplemented:
            raise Refusal("no such operator")
        return result


def _same_inputs(inner: Translation, graph: Graph) -> tuple[list[Value], list[Tensor]]:
    inputs = [inner.input(x.name, x.type) for x in graph.inputs]
    return inputs, inputs


def _is_cast_back(y: Value) -> bool:
    """Whether `y` comes from an input of its own dtype through casts, and through nodes that may turn out neutral."""
    x, cast = y, False
    while x.producer is not None:
        sources = [operand for operand in x.producer.inputs if operand.constant is None]
        if len(sources) != 1:
            return False
        cast |= x.producer.op == "astype"
        x = sources[0]
    return cast and x.dtype == y.dtype


def shape_of(value: Value) -> tuple[Size, ...]:
    """The shape of an operand of a rule, whose rank is always known."""
    assert value.shape is not None
    return value.shape
