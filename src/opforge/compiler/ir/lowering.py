"""From a sweep and its tiling to one tile's statements.

    h = h * decay + k * v
 -> for i < 64, lane < 32:  t1[32*i + lane] = state[32*i + lane] * x1[0] + x2[i] * x3[lane]

A value is stored if it is reduced, broadcast or used twice, and is otherwise computed where it is used. What follows a
sum over steps linearly is done once, on the sum.
"""

from collections import Counter
from dataclasses import replace
from typing import Any

from opforge.compiler.analysis.sweeps import Port, Role, State, Sweep, is_uniform
from opforge.compiler.ir.nodes import (
    CHUNK,
    LANE,
    SMALL_BUFFER,
    STEPS,
    Apply,
    Buffer,
    Element,
    Expression,
    Index,
    Number,
    Phase,
    Statement,
    TileProgram,
    Transfer,
    axes_of,
    parts,
)
from opforge.compiler.ir.tensors import (
    At,
    Reduction,
    Tensor,
    TensorWriter,
    element_of,
    filled,
    in_buffer,
    named_axes,
    usual_elements,
)
from opforge.compiler.ir.tiles import Tiling
from opforge.core import dims
from opforge.core.dtypes import name_of
from opforge.core.graph import Node, Value
from opforge.ops.loops.bodies import usual_size

# A sum over steps passes through these.
_AFTER_SUMS = frozenset(
    {"add", "broadcast_to", "concat", "negative", "pad", "reshape", "slice", "subtract", "transpose"}
)
_WIDE_RESULT = 16
_CHEAP = frozenset({"add", "multiply", "negative", "subtract"})


def lower(
    sweep: Sweep, tiling: Tiling, descends: bool, in_registers: bool = False
) -> tuple[TileProgram, dict[Buffer, Phase]]:
    """The program, and for each buffer that it does not compute in order, the phase from which that can be read.

    `descends` says whether the loop that the sweep belongs to visits its steps from the last. A tile that lies
    `in_registers`, as on a GPU, reads matrices in any order, and carries its replayed states from step to step.
    """
    lowering = _Lowering(sweep, tiling, descends, in_registers)
    lowering.run()
    return lowering.program, lowering.ready


def buffer_of(tensor: Tensor) -> Buffer:
    assert tensor.start is not None
    return tensor.start.buffer


class _Lowering:
    def __init__(self, sweep: Sweep, tiling: Tiling, descends: bool, in_registers: bool) -> None:
        self.sweep, self.tiling, self.descends, self.in_registers = sweep, tiling, descends, in_registers
        self.program, self.ready = TileProgram(), dict[Buffer, Phase]()
        self.writer = TensorWriter(self.program, checks=not sweep.is_backward)
        self.tensors: dict[Value, Tensor] = {}
        self.carried: dict[Value, Tensor] = {}
        # Where each replayed state's next value goes, until it is there.
        self.homes: dict[State, Tensor] = {}
        self.packed: dict[tuple[Value, bool], Tensor] = {}
        self.snapshots: dict[Buffer, Buffer] = {}
        self.in_step, self.on_sums, self.summed = _around_sums(sweep)
        roots = [*sweep.values(Role.WRITE), *[state.following for state in sweep.states], *self.summed]
        self.uses = Counter([x for node in self.in_step if node.op != "count" for x in node.inputs] + roots)
        self.uses.update(x for node in self.summed.values() if node for x in node.inputs)

    def run(self) -> None:
        sweep, writer = self.sweep, self.writer
        for port in sweep.ports:
            if port.role in (Role.CONSTANT, Role.READ):
                self._take_in(port)
        for state in sweep.states:
            (self._start_replayed if state.is_replayed else self._start_carried)(state)
        for node in self.in_step:
            self._define(node.outputs[0], writer.finished(self._apply(node, self._operands(node))))
        totals = {value: self._total(value, node) for value, node in self.summed.items()}
        for port in [port for port in sweep.ports if port.role is Role.WRITE]:
            out = writer.assign(self._new(port.value, "out"), self._tensor(port.value), phase=Phase.STEP)
            buffer_of(out).slots = CHUNK
            self._transfer(port, out, Phase.AFTER)
        self._advance()
        for node in self.on_sums:
            totals[node.outputs[0]] = writer.finished(self._apply(node, [totals[x] for x in node.inputs]))
            if sum(node.outputs[0] is x for other in self.on_sums for x in other.inputs) > 1:
                totals[node.outputs[0]] = writer.computed(totals[node.outputs[0]])
        for port in sweep.ports:
            if port.role is Role.SAVE:
                self._transfer(port, self.carried[port.value], Phase.BEFORE)
            elif port.role in (Role.SUM, Role.FINAL):
                last = (totals if port.role is Role.SUM else self.carried)[port.value]
                if last.start is None or usual_elements(last) <= SMALL_BUFFER:
                    last = writer.assign(self._new(port.value, "out"), last, phase=Phase.END)
                self._transfer(port, last, Phase.END)

    def _new(self, value: Value, name: str) -> Tensor:
        return self.writer.new(self.tiling.shape(value), self._lanes(value), name_of(value.dtype), name)

    def _lanes(self, value: Value) -> int:
        return self.tiling.width if self.tiling.has_lanes(value) else 1

    def _transfer(self, port: Port, tensor: Tensor, phase: Phase, slot: Any = 0) -> None:
        self.program.transfers.append(Transfer(port, buffer_of(tensor), phase, slot))
        if port.role.is_input:
            self.ready.setdefault(buffer_of(tensor), phase)

    def _take_in(self, port: Port) -> None:
        tensor = self.tensors[port.value] = self._new(port.value, "x" if port.role is Role.READ else "constant")
        is_tiled = any(port.value in axis.places for axis in self.tiling.axes)
        buffer_of(tensor).slots = CHUNK if port.role is Role.READ else None
        self._transfer(
            port, tensor, Phase.BEFORE if port.role is Role.READ else Phase.START if is_tiled else Phase.ONCE
        )

    def _port_of(self, state: State, role: Role) -> Port | None:
        return next((port for port in self.sweep.ports if port.role is role and port.value is state.value), None)

    def _start_carried(self, state: State) -> None:
        tensor = self.tensors[state.value] = self.carried[state.value] = self._new(state.value, "state")
        self.ready[buffer_of(tensor)], port = Phase.STEP, self._port_of(state, Role.INITIAL)
        if port is not None and usual_elements(tensor) > SMALL_BUFFER:
            return self._transfer(port, tensor, Phase.START)
        # A buffer that a transfer touches cannot live in registers, so a small state starts as a copy.
        first = filled(Number.of(0, tensor.dtype), tensor.shape) if port is None else self._new(state.value, "first")
        if port is not None:
            self._transfer(port, first, Phase.START)
        self.writer.assign(tensor, first, phase=Phase.START)
        return None

    def _start_replayed(self, state: State) -> None:
        """Set up a replayed state, with a history that has one slot for each step of a chunk.

        Slot k holds the state between steps k - 1 and k. In registers, it holds the state that step k is given.
        """
        history, port = self._new(state.value, "history"), self._port_of(state, Role.RESTORE)
        buffer = buffer_of(history)
        assert port is not None
        if self.in_registers:
            tensor = self.tensors[state.value] = self.carried[state.value] = self._new(state.value, "state")
            buffer.slots, self.ready[buffer], self.ready[buffer_of(tensor)] = CHUNK, Phase.STEP, Phase.STEP
            self.writer.assign(history, tensor, phase=Phase.REPLAY)
            self.writer.assign(tensor, history, phase=Phase.STEP)
            return self._transfer(port, tensor, Phase.BEFORE)
        buffer.slots, self.ready[buffer] = CHUNK + 1, Phase.STEP
        later = in_buffer(Element(buffer, Index((), buffer.pitch)), history.shape, history.lanes)
        self.tensors[state.value], self.homes[state] = (later, history) if self.descends else (history, later)
        return self._transfer(port, history, Phase.BEFORE, STEPS if self.descends else 0)

    def _advance(self) -> None:
        """All next states are computed before any is replaced. Fusion removes most of these copies."""
        writer = self.writer
        for state, home in self.homes.items():
            writer.assign(home, self._tensor(state.following), phase=Phase.REPLAY)
        moving = [
            state for state in self.sweep.states if state.value in self.carried and state.following is not state.value
        ]
        following = [writer.assign(self._new(s.value, "next"), self._tensor(s.following)) for s in moving]
        for state, tensor in zip(moving, following, strict=True):
            writer.assign(self.carried[state.value], tensor, phase=Phase.REPLAY if state.is_replayed else Phase.STEP)

    def _tensor(self, value: Value) -> Tensor:
        if value not in self.tensors and is_uniform(value):
            data = value.constant
            assert data is not None
            number = Number(data.flat[:1].tobytes() or bytes(data.itemsize), name_of(value.dtype))
            return filled(number, self.tiling.shape(value), self._lanes(value))
        return self.tensors[value]

    def _define(self, value: Value, tensor: Tensor) -> None:
        for state in [state for state in self.homes if state.following is value]:
            tensor = self.writer.assign(self.homes.pop(state), tensor, phase=Phase.REPLAY)
        is_shared = self.uses[value] > 1 and not self._is_cheap(tensor)
        self.tensors[value] = self.writer.computed(tensor) if is_shared else tensor

    def _is_cheap(self, tensor: Tensor) -> bool:
        """One operation on at most one large operand costs less than storing a large result and reading it back."""
        if tensor.cost != 1 or usual_elements(tensor) <= SMALL_BUFFER:
            return False
        expression = tensor.at(named_axes(tensor.shape)[0])
        large = [x for x in _elements(expression) if usual_size(x.buffer.size) >= usual_elements(tensor)]
        return isinstance(expression, Apply) and expression.op in _CHEAP and len(large) <= 1

    def _operands(self, node: Node) -> list[Tensor]:
        varying, tensors = self.sweep.varying, []
        for position, x in enumerate(node.inputs):
            if node.op == "count":
                # A mean divides by all of its terms, even where each tile has a share of them.
                tensors.append(filled(Number.of(0, name_of(x.dtype)), self.tiling.whole_shape(x)))
            elif x in varying or node.outputs[0] not in varying:
                tensors.append(self._tensor(x))
            elif node.op == "matmul" and not self.in_registers:
                # With lanes, one weight meets all of them. Without, a vector runs along the result.
                tensors.append(self._packed(x, self.tiling.has_lanes(node.outputs[0]) == bool(position)))
            else:
                tensors.append(self.writer.computed(self._tensor(x)))
        return tensors

    def _packed(self, value: Value, transposed: bool) -> Tensor:
        """A constant matrix, stored by rows or by columns."""
        if (value, transposed) not in self.packed:
            x, writer = self._tensor(value), self.writer
            at = named_axes(x.shape, x.lanes)
            is_broadcast = len({axis for e in _elements(x.at(at[0])) for axis, _ in e.at.terms}) < len(at[1])
            if is_broadcast or x.lanes > 1:
                x = writer.computed(x)
            else:
                x = _swapped(writer, writer.stored(_swapped(writer, x))) if transposed else writer.stored(x)
            self.packed[value, transposed] = x
        return self.packed[value, transposed]

    def _apply(self, node: Node, operands: list[Tensor]) -> Tensor | Reduction:
        y, writer = node.outputs[0], self.writer
        shape, lanes = self.tiling.shape(y), self._lanes(y)
        if 0 in shape:
            return filled(Number.of(0, name_of(y.dtype)), shape, lanes)
        attrs = {name: dims.substitute(attr, self.tiling.sizes) for name, attr in node.attrs.items()}
        return writer.applied(node.op, shape, lanes, name_of(y.dtype), operands, attrs)

    def _total(self, value: Value, node: Node | None) -> Tensor:
        """The sum of a value over all steps. With its `node`, the value itself is never formed."""
        writer = self.writer
        if value.constant is not None and not value.constant.any():
            return self._tensor(value)
        if node is not None and node.op == "scatter_add":
            _, indices, updates = self._operands(node)
            total = self._zeros(self._new(value, "sum"))
            return writer.scatter_into(total, indices, updates, node.attrs["axis"], phase=Phase.STEP)
        x = self._tensor(value) if node is None else self._apply(node, self._operands(node))
        if isinstance(x, Tensor):
            x = Reduction(x.shape, x.lanes, x.dtype, "add", (), x.lanes, lambda at, inner, x=x: x.at(at))  # type: ignore[misc]
        spread = usual_elements(x) // x.lanes * x.term_lanes
        loads = _elements(x.term(named_axes(x.shape)[0], named_axes(x.over, prefix="k")[0]))
        if spread > 4 * SMALL_BUFFER and 2 * sum(usual_size(e.buffer.size) for e in loads) < spread:
            # Its operands are much smaller than it is, so they are kept, and a chunk of steps is one product.
            writer.reduce_into(total := self._zeros(self._new(value, "sum")), x, continues=True, phase=Phase.AFTER)
            statement = self._on_snapshots(self.program.statements.pop())
            self.program.statements.append(statement if self.in_registers else self._with_lanes_outside(statement))
            return total
        total = self._zeros(writer.new(x.shape, x.term_lanes, x.dtype, "sum"))
        writer.reduce_into(total, x, continues=True, phase=Phase.STEP)

        def lane(at: At, inner: At) -> Expression:
            return total.at(at)

        return total if x.lanes == x.term_lanes else writer.finished(replace(x, over=(), term=lane))

    def _zeros(self, total: Tensor) -> Tensor:
        self.ready[buffer_of(total)] = Phase.END
        return self.writer.assign(total, filled(Number.of(0, total.dtype), total.shape), phase=Phase.START)

    def _with_lanes_outside(self, statement: Statement) -> Statement:
        """A product that sums over the lanes runs its vectors along the result, if one operand is turned that way."""
        value, sizes = statement.value, dict(statement.axes)
        last = next((axis for axis, stride in statement.target.at.terms if stride == 1), LANE)
        factors = value.operands if isinstance(value, Apply) and value.op == "multiply" else ()
        along = [x for x in factors if last in axes_of(x)]
        if LANE not in statement.reduced or last == LANE or usual_size(sizes[last]) < _WIDE_RESULT or len(along) != 1:
            return statement
        names = [*sorted(axes_of(along[0]) - {last}), last]
        # Rows of an odd number of cache lines spread over all sets of the cache.
        pitch = sizes[last] // 32 * 32 + 48 if isinstance(sizes[last], int) else sizes[last]
        turned = self.writer.new((*[sizes[axis] for axis in names[:-1]], pitch), 1, value.dtype)
        target, buffer_of(turned).slots = element_of(turned, tuple(map(Index.along, names))), CHUNK
        axes, self.ready[target.buffer] = tuple([(axis, sizes[axis]) for axis in names]), Phase.AFTER
        self.program.statements.append(Statement(target, along[0], axes, phase=Phase.AFTER))
        return replace(
            statement, value=Apply("multiply", tuple([target if x is along[0] else x for x in factors]), value.dtype)
        )

    def _on_snapshots(self, statement: Statement) -> Statement:
        """A carried state is overwritten by each step, so what runs after a chunk reads copies of it."""
        for state in self.carried.values():
            if buffer_of(state) not in self.snapshots and any(e.buffer is buffer_of(state) for e in statement.loads):
                self.snapshots[buffer_of(state)] = buffer_of(self.writer.copied(state))
        target, value = statement.reindexed(
            lambda e: e._replace(buffer=self.snapshots.get(e.buffer, e.buffer)) if isinstance(e, Element) else e
        )
        return replace(statement, target=target, value=value)


def _elements(expression: Expression) -> set[Element]:
    return {part for part in parts(expression) if isinstance(part, Element)}


def _swapped(writer: TensorWriter, x: Tensor) -> Tensor:
    rank = len(x.shape)
    shape = (*x.shape[:-2], x.shape[-1], x.shape[-2])
    return writer.transpose(shape, x.lanes, x, axes=(*range(rank - 2), rank - 1, rank - 2))


def _around_sums(sweep: Sweep) -> tuple[list[Node], list[Node], dict[Value, Node | None]]:
    """The nodes of each step, those that run once on sums over steps, and the values that are summed.

    A summed value comes with its node where that can add straight into the sum.
    """
    needed = {*sweep.values(Role.WRITE), *[state.following for state in sweep.states]}
    summed: dict[Value, Node | None] = dict.fromkeys(sweep.values(Role.SUM))
    producers = {node.outputs[0]: node for node in sweep.nodes}
    in_step, on_sums = [], []

    def is_zero(x: Value) -> bool:
        while x in producers and producers[x].op == "broadcast_to":
            x = producers[x].inputs[0]
        return x.constant is not None and not x.constant.any()

    for node in reversed([node for node in sweep.nodes if node.inputs]):
        y = node.outputs[0]
        only_summed = y in summed and y not in needed
        if only_summed and node.op in _AFTER_SUMS:
            on_sums.append(node)
            del summed[y]
            summed |= {x: None for x in node.inputs if x not in summed}
        elif only_summed and (node.op in ("matmul", "sum") or (node.op == "scatter_add" and is_zero(node.inputs[0]))):
            summed[y] = node
            needed.update(node.inputs)
        elif y in needed or y in summed:
            in_step.append(node)
            needed.update(node.inputs if node.op != "count" else ())
    return in_step[::-1], on_sums[::-1], summed
