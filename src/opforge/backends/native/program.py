"""The interpreter: a graph as a flat list of steps."""

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opforge.backends.native.binding import BY_ATTRIBUTES, BY_OPERANDS, Operand
from opforge.backends.native.nesting import nested_origins
from opforge.backends.native.splitting import FRAME
from opforge.core import dims, plans
from opforge.core.graph import Graph, Node, Value
from opforge.core.operator import Attrs, Operator
from opforge.core.origins import Origins
from opforge.core.plans import PlanCache, Runner
from opforge.core.program import Program
from opforge.core.types import Array
from opforge.ops.control import COND, branch_operands
from opforge.ops.loops import LOOP, SCAN, WHILE_LOOP, loop_by_calls, scan_by_calls, while_by_calls

_PLANS_PER_NODE = 64
# Roughly a runner's closure, with the shapes and slices in it.
_BYTES_PER_RUNNER = 512
# The first slot holds the values of the symbols, which grow as data-dependent sizes appear.
_SIZES = 0
_BY_CALLS: dict[Operator, Callable[..., Any]] = {SCAN: scan_by_calls, WHILE_LOOP: while_by_calls, LOOP: loop_by_calls}


class _Step(NamedTuple):
    run: Runner
    fetch: Callable[[list[Any]], Sequence[Any]]
    target: int | slice
    dead: tuple[int, ...]


class NativeProgram(Program):
    """A flat list of steps over numbered slots. Each call has its own slots, so calls share no mutable data."""

    def __init__(self, graph: Graph, origins: Origins | None = None) -> None:
        super().__init__(graph, origins)
        self._late = frozenset(name for name, (value, _) in graph.sources.items() if value.producer is not None)
        slots = {value: position for position, value in enumerate(graph.inputs, _SIZES + 1)}
        for node in graph.nodes:
            for value in (*node.inputs, *node.outputs):
                slots.setdefault(value, len(slots) + 1)
        self._initial = [value.constant for value in slots][len(graph.inputs) :]
        last_use = {value: node for node in graph.nodes for value in (*node.inputs, *node.outputs)}
        kept = set(graph.outputs)
        self._steps: list[_Step] = []
        self._symbolic: list[tuple[int, Node]] = []
        for node in graph.nodes:
            operands, first = [slots[value] for value in node.inputs], slots[node.outputs[0]]
            if self._late.isdisjoint(node.symbols) and not self._defined_sizes(node):
                run = self._runner(node, node.attrs)
                if node.symbols or (self._binds_operands(node) and any(dims.symbols_of(v.shape) for v in node.inputs)):
                    self._symbolic.append((len(self._steps), node))
                else:
                    run = self._bound(node, node.attrs, {}) or run
            else:
                run, operands = self._late_runner(node), [_SIZES, *operands]
            done = {slots[v] for v in (*node.inputs, *node.outputs) if last_use[v] is node and v not in kept}
            target = slice(first, first + len(node.outputs)) if node.operator.multiple else first
            self._steps.append(_Step(run, _fetcher(operands), target, tuple(done)))
        self._results = list(zip([slots[value] for value in graph.outputs], _shared_outputs(graph), strict=True))
        if self._symbolic:
            self._state_bytes = sys.getsizeof(self._steps) + _BYTES_PER_RUNNER * len(self._symbolic)

    def _specialize(self, sizes: dict[str, int]) -> tuple[list[_Step], dict[str, int]]:
        steps = list(self._steps) if self._symbolic else self._steps
        for position, node in self._symbolic:
            attrs = dims.substitute_in_attrs(node.attrs, sizes)
            run = self._bound(node, attrs, sizes) or (self._runner(node, attrs) if node.symbols else None)
            if run is not None:
                steps[position] = steps[position]._replace(run=run)
        return steps, sizes

    # A runtime reports overflow and NaN in its results, not as warnings.
    @np.errstate(all="ignore")
    def _execute(self, inputs: list[Array], state: tuple[list[_Step], dict[str, int]]) -> tuple[Array, ...]:
        steps, sizes = state
        slots: list[Any] = [dict(sizes) if self._late else None, *inputs, *self._initial]
        for run, fetch, target, dead in steps:
            slots[target] = run(*fetch(slots))
            for slot in dead:
                slots[slot] = None
        return tuple(
            [slots[slot].copy() if shared else np.asarray(slots[slot], order="C") for slot, shared in self._results]
        )

    def _runner(self, node: Node, attrs: Attrs) -> Runner:
        op = node.operator
        if op is FRAME:
            return attrs["frame"]  # type: ignore[no-any-return]
        if op is COND or op in _BY_CALLS:
            programs = [NativeProgram(attrs[name], own) for name, own in nested_origins(node, self._origins).items()]
            if op is COND:
                return _conditional(programs)
            return lambda *operands: _BY_CALLS[op](*programs, operands, **attrs)
        if op.kernel is None and all(map(self._is_verified, node.inputs)) and self._late.isdisjoint(node.symbols):
            return plans.with_value_check(op, plans.reference_runner(op, attrs, [v.type for v in node.outputs]), attrs)
        return _planned(node, attrs)

    def _binds_operands(self, node: Node) -> bool:
        return node.op in BY_OPERANDS and all(map(self._is_verified, node.inputs))

    def _bound(self, node: Node, attrs: Attrs, sizes: dict[str, int]) -> Runner | None:
        """A runner from `binding`, where one applies."""
        if self._binds_operands(node):
            operands = [Operand(v.dtype, dims.substitute(v.shape, sizes), v.constant) for v in node.inputs]
            return BY_OPERANDS[node.op](*operands, **attrs)
        if node.op in BY_ATTRIBUTES and all(map(self._is_verified, node.inputs)):
            return BY_ATTRIBUTES[node.op](**attrs)
        return None

    def _is_verified(self, value: Value) -> bool:
        """Whether checking the program's inputs has settled every rule about this value's shape."""
        return value.shape is not None and (not self._late or self._late.isdisjoint(dims.symbols_of(value.shape)))

    def _defined_sizes(self, node: Node) -> list[tuple[str, int, int]]:
        """The symbols that this node's outputs define, each with its output and axis."""
        return [
            (str(size), position, axis)
            for position, value in enumerate(node.outputs if self._late else ())
            for axis, size in enumerate(value.shape or ())
            if str(size) in self._late and self.graph.sources[str(size)][0] is value
        ]

    def _late_runner(self, node: Node) -> Runner:
        """For a node that uses or defines a size known only once earlier nodes have run."""
        op, defined = node.operator, self._defined_sizes(node)
        fixed = None if node.symbols else self._runner(node, node.attrs)
        conditions = [c for c in self.graph.conditions if any(name in c.size.symbols for name, _, _ in defined)]

        def run(sizes: dict[str, int], *arrays: Array) -> Any:
            result = op(*arrays, **dims.substitute_in_attrs(node.attrs, sizes)) if fixed is None else fixed(*arrays)
            for name, position, axis in defined:
                sizes[name] = op.unpack(result)[position].shape[axis]
            if conditions:
                # At once, since a later node would fail with a message that says less.
                self._check_conditions(conditions, sizes)
            return result

        return run


def _fetcher(slots: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(slots) > 1:
        return operator.itemgetter(*slots)
    return operator.itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))


def _planned(node: Node, attrs: Attrs) -> Runner:
    """Check and plan for each layout met, as an eager call does: a kernel never relies on symbolic inference."""
    constants = frozenset(position for position, value in enumerate(node.inputs) if value.constant is not None)
    varying = [position for position in range(len(node.inputs)) if position not in constants]
    plan = functools.partial(plans.plan, node.operator, attrs=attrs, constants=constants, memo={})
    cache = PlanCache(_PLANS_PER_NODE)

    def run(*arrays: Array) -> Any:
        key: tuple[Any, ...] = ()
        for position in varying:
            x = arrays[position]
            key += (x.shape, x.strides, x.dtype)
        return (cache.get(key) or cache.keep(key, plan(arrays)))(*arrays)

    return run


def _conditional(programs: Sequence[Program]) -> Runner:
    if_true = programs[0].graph

    def run(predicate: Array, *operands: Array) -> tuple[Array, ...]:
        branch = 0 if predicate.item() else 1
        return programs[branch](*branch_operands(operands, if_true)[branch])

    return run


def _shared_outputs(graph: Graph) -> list[bool]:
    """For each output, whether it may be a view of an input, a constant or another output, and so needs a copy."""
    owners: set[Value] = set()
    shared = []
    for value in graph.outputs:
        broadcast = False
        while value.producer is not None and value.producer.operator.view:
            broadcast |= value.producer.op == "broadcast_to"
            value = value.producer.inputs[0]
        shared.append(broadcast or value.producer is None or value in owners)
        owners.add(value)
    return shared
