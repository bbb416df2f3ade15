"""A sweep is one run over all steps: the forward pass, the training pass that also saves values, or the backward pass.

    forward:   h = tanh(h * w + x)             carries h,  reads x,  keeps w
    backward:  dx = dh * (1 - tanh(h * w + x) ** 2);  dh = dx * w;  dw += dx * h
                                               carries dh, reads x and the saved h, keeps w, writes dx, sums dw

The backward graph comes from the operators' own rules, through the one tape.
"""

import enum
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from opforge.compiler.analysis.axes import Links
from opforge.compiler.analysis.canonical import canonical
from opforge.core.dtypes import is_inexact
from opforge.core.graph import Graph, Node, Value
from opforge.core.replay import replay
from opforge.core.subgraphs import nodes_for
from opforge.core.tape import linearize
from opforge.core.tracing import Trace
from opforge.core.types import TensorType
from opforge.ops.loops import LoopBody
from opforge.ops.loops.timed import Flags, reached_inputs
from opforge.transforms.refusals import Unfusable

# A step that trains takes about a second to compile for each 50 operations.
MAX_OPERATIONS = 2000

Group = Literal["operand", "result", "saved", "cotangent", "gradient", "literal"]
Types = tuple[TensorType, ...] | None


class Role(enum.Enum):
    """When a value comes from an array, or goes to one."""

    CONSTANT = "keeps"
    INITIAL = "starts with"
    FINAL = "ends with"
    READ = "reads"
    WRITE = "writes"
    SUM = "sums"
    # A large state at the start of each chunk of steps.
    SAVE = "saves"
    RESTORE = "restores"

    @property
    def is_input(self) -> bool:
        return self in (Role.CONSTANT, Role.INITIAL, Role.READ, Role.RESTORE)


class Port(NamedTuple):
    """The array is number `position` of its `group`."""

    role: Role
    value: Value
    group: Group
    position: int


class State(NamedTuple):
    """One that `is_replayed` runs forwards through each chunk of a backward sweep. Without a port, it starts at 0."""

    value: Value
    following: Value
    is_replayed: bool = False


@dataclass(frozen=True, eq=False)
class Sweep:
    """`sources` gives the operand and the axis of a step that define each symbol."""

    nodes: tuple[Node, ...]
    states: tuple[State, ...]
    ports: tuple[Port, ...]
    sources: dict[str, tuple[int, int]]
    is_backward: bool = False

    @functools.cached_property
    def links(self) -> Links:
        return Links(self.nodes, [(state.value, state.following) for state in self.states])

    @functools.cached_property
    def varying(self) -> frozenset[Value]:
        """The values that differ from step to step."""
        found = {state.value for state in self.states} | set(self.values(Role.READ))
        for node in self.nodes:
            if node.op != "count" and not found.isdisjoint(node.inputs):
                found.update(node.outputs)
        return frozenset(found)

    def values(self, *roles: Role) -> list[Value]:
        return [port.value for port in self.ports if port.role in roles]


@functools.lru_cache(maxsize=128)
def canonical_step(body: LoopBody, types: Types) -> Graph:
    """The body, whose outputs are followed by its saved products. `types` replace those of its inputs."""
    graph = body.graph
    if (count := len(graph.nodes)) > MAX_OPERATIONS:
        cause = f"it has {count} operations, and the limit is {MAX_OPERATIONS}"
        raise Unfusable(cause, "split it into several loops, or replace an inner loop by an axis")
    return canonical(Graph(graph.inputs, [*graph.outputs, *body.saved_products], graph.nodes, (), graph.sources), types)


@functools.lru_cache(maxsize=128)
def forward_sweep(body: LoopBody, is_training: bool, types: Types) -> Sweep:
    graph, count = canonical_step(body, types), len(body.graph.outputs)
    states = graph.inputs[: body.states]
    ports = [Port(Role.INITIAL, x, "operand", i) for i, x in enumerate(states)] + _operand_ports(body, graph.inputs)
    ports += [Port(Role.FINAL, x, "result", i) for i, x in enumerate(states)]
    ports += [Port(Role.WRITE, graph.outputs[i], "result", i) for i in range(body.states, count)]
    if is_training:
        ports += [Port(Role.SAVE if body.replays else Role.WRITE, x, "saved", i) for i, x in enumerate(states)]
        ports += [Port(Role.WRITE, y, "saved", i) for i, y in enumerate(graph.outputs[count:], body.states)]
    return _finished(graph, [State(*pair) for pair in zip(states, graph.outputs, strict=False)], ports, False)


@functools.lru_cache(maxsize=128)
def backward_sweep(body: LoopBody, given: Flags, wanted: Flags, types: Types) -> Sweep:
    step, count = canonical_step(body, types), len(body.graph.outputs)
    seeded = [*reached_inputs(body, given)[: body.states], *given[body.states :]]
    differentiated = [*seeded[: body.states], *wanted[body.states :]]
    with Trace() as trace:
        inputs = [trace.input(x.name, x.type) for x in step.inputs]
        seeds = {i: trace.input(f"cotangent {i}", step.outputs[i].type) for i in range(count) if seeded[i]}
        flags = [flag and is_inexact(x.dtype) for flag, x in zip(differentiated, inputs, strict=True)]
        outputs, pullback = linearize(lambda *xs: replay(step, xs, traced=True), inputs, flags)
        gradients = {i: g for i, g in enumerate(pullback([seeds.get(i) for i in range(len(outputs))])) if g is not None}
        graph = canonical(trace.finish([*outputs, *gradients.values()]))
    seeds = dict(zip(seeds, graph.inputs[len(inputs) :], strict=True))
    gradients = dict(zip(gradients, graph.outputs[len(outputs) :], strict=True))

    states, ports = list[State](), list[Port]()
    for i, seed in seeds.items():
        states += [State(seed, gradients[i])] if i < body.states else []
        ports += [Port(Role.INITIAL if i < body.states else Role.READ, seed, "cotangent", i)] if given[i] else []
    for i, x in enumerate(graph.inputs[: body.states]):
        states += [State(x, graph.outputs[i], is_replayed=True)] if body.replays else []
        ports.append(Port(Role.RESTORE if body.replays else Role.READ, x, "saved", i))
    products = {y: i for i, y in enumerate(graph.outputs[count : len(outputs)], body.states) if y.producer}
    ports += [Port(Role.READ, y, "saved", i) for y, i in products.items()]
    ports += _operand_ports(body, graph.inputs[: len(inputs)])
    for i in [i for i, want in enumerate(wanted) if want]:
        role = Role.FINAL if i < body.states else Role.WRITE if i < body.states + body.sequences else Role.SUM
        ports.append(Port(role, seeds[i] if role is Role.FINAL else gradients[i], "gradient", i))
    return _finished(graph, states, ports, True)


def _operand_ports(body: LoopBody, inputs: Sequence[Value]) -> list[Port]:
    _, sequences, constants = body.grouped(list(enumerate(inputs)))
    roles = ((Role.READ, sequences), (Role.CONSTANT, constants))
    return [Port(role, x, "operand", i) for role, group in roles for i, x in group]


def _finished(graph: Graph, states: list[State], ports: list[Port], is_backward: bool) -> Sweep:
    """Without copies, and without what no output needs. Each use of a constant gets a value of its own."""
    copies: dict[Value, Value] = {}
    literals: list[Value] = []

    def source(x: Value) -> Value:
        x = copies.get(x, x)
        if x.constant is None:
            return x
        literals.append(Value(x.trace, x.name, x.type, x.constant))
        return literals[-1]

    nodes = []
    for node in graph.nodes:
        if node.op in ("identity", "stop_gradient", "with_gradient"):
            copies |= {y: copies.get(x, x) for y, x in zip(node.outputs, node.inputs, strict=False)}
        else:
            nodes.append(node._replace(inputs=tuple(map(source, node.inputs))))
    states = [state._replace(following=source(state.following)) for state in states]
    ports = [port._replace(value=source(port.value)) for port in ports]
    whole, known = Graph((), (), nodes, (), {}), {port.value for port in ports if port.role.is_input}

    needed, count = {port.value for port in ports if not port.role.is_input}, -1
    while count < (count := len(needed)):
        needed |= {state.following for state in states if state.value in needed}
        nodes = nodes_for(whole, needed, known)
        needed.update(x for node in nodes for x in node.inputs)
    ports = [port for port in ports if port.value in needed]
    ports += [Port(Role.CONSTANT, x, "literal", i) for i, x in enumerate(_tables(literals, nodes, needed))]
    positions = {x: position for position, x in enumerate(graph.inputs)}
    return Sweep(
        tuple(nodes),
        tuple([state for state in states if state.value in needed]),
        tuple(ports),
        {name: (positions[x], axis) for name, (x, axis) in graph.sources.items()},
        is_backward,
    )


def _tables(constants: Iterable[Value], nodes: Sequence[Node], needed: set[Value]) -> list[Value]:
    """The values that the host supplies: constants that are not one number, and those that follow from sizes."""
    tables = [x for x in constants if x in needed and not is_uniform(x)]
    return tables + [node.outputs[0] for node in nodes if not node.inputs]


def is_uniform(x: Value) -> bool:
    data = x.constant
    return data is not None and data.tobytes() == data.flat[:1].tobytes() * data.size
