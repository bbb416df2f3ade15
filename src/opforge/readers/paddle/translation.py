"""From a parsed program to a graph: the operations that the outputs need are traced one by one."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from opforge import ops
from opforge.core.errors import ModelError
from opforge.core.graph import Graph, Value
from opforge.core.tracing import Trace
from opforge.core.types import Tensor
from opforge.readers.limits import check_shape
from opforge.readers.nodes import converting, require_supported
from opforge.readers.outputs import choose_outputs, finish_graph
from opforge.readers.paddle.differentiation import Linearized, call
from opforge.readers.paddle.program import ABSENT, Operation, Program
from opforge.readers.paddle.table import GRAD, TABLES, Rule, bind, named_slots
from opforge.readers.paddle.weights import read_weights


def translate(program: Program, path: Path, outputs: Sequence[str] | None) -> Graph:
    names = choose_outputs(program.outputs, outputs, program.names)
    variables = [program.names[name] for name in names]
    operations = _needed(program.operations, variables)
    require_supported("Paddle", (operation.type for operation in operations), TABLES[program.generation])
    weights = read_weights(path, program.parameters)
    with Trace() as trace:
        values = {name: trace.constant(array, copy=False) for name, array in weights.items()}
        values |= {name: trace.input(name, type) for name, type in program.inputs.items()}
        translator = _Translator(trace, program, values, operations)
        for operation in operations:
            with converting(f"{operation.type} operator that writes {next(iter(operation.writes), '')!r}"):
                translator.run(operation)
        results = [translator.read(variable) for variable in variables]
        return finish_graph(trace, names, results, drop_unused_inputs=outputs is not None)


def _needed(operations: Sequence[Operation], outputs: Iterable[str]) -> list[Operation]:
    live, needed = set(outputs), []
    for operation in reversed(operations):
        if operation.has_blocks or not live.isdisjoint((*operation.writes, *operation.overwrites)):
            live.difference_update(operation.writes)
            live.update(operation.reads)
            needed.append(operation)
    return needed[::-1]


class _Translator:
    def __init__(
        self, trace: Trace, program: Program, values: Mapping[str, Value], operations: Sequence[Operation]
    ) -> None:
        self._trace, self._singletons, self._table = trace, program.singletons, TABLES[program.generation]
        self._release = program.release
        # A result that is not computed has the reason in place of a value.
        self._values: dict[str, Value | str] = dict(values)
        # A `_grad` operator that reads a forward result, such as `Out`, finds its forward operator through it.
        self._saved = {name for operation in operations for name in self._forward_results(operation)}
        self._origins: dict[str, Linearized] = {}

    def read(self, name: str) -> Value:
        value = self._values.get(name, "is read before anything writes it")
        if isinstance(value, str):
            raise ModelError(f"the variable {name!r} {value}")
        return value

    def run(self, operation: Operation) -> None:
        rule = self._table[operation.type]
        slots, origin = named_slots(operation.inputs, rule.operands), None
        if rule.forward is not None:
            results = self._gradients(operation, rule.forward, slots)
        elif self._saved.isdisjoint(operation.writes):
            results = call(rule, self._arguments(operation, rule, slots))
        else:
            origin = Linearized(rule, self._arguments(operation, rule, slots))
            results = origin.results
        for slot, names in named_slots(operation.outputs, rule.results).items():
            tensors = results.get(slot, [None] * len(names))
            if len(tensors) != len(names):
                raise ModelError(f"{slot} has {len(names)} variables for {len(tensors)} results")
            for name, tensor in zip(names, tensors, strict=True):
                reason = f"is the {slot} of a {operation.type} operator, which is not supported"
                self._values[name] = reason if tensor is None else self._as_declared(name, tensor)
                self._origins.pop(name, None)
                if origin is not None:
                    self._origins[name] = origin
        if operation.overwrites:
            self._values[operation.overwrites[0]] = self.read(operation.writes[0])

    def _arguments(self, operation: Operation, rule: Rule, slots: Mapping[str, Sequence[str]]) -> dict[str, Tensor]:
        unused = {source for parameter in rule.parameters if parameter.convert is None for source in parameter.sources}
        operands = {
            slot: [self.read(name) for name in names]
            for slot, names in slots.items()
            if slot not in unused and names != [ABSENT]
        }
        return bind(rule, operands, operation.attrs, self._release)

    def _forward_results(self, operation: Operation) -> list[str]:
        rule = self._table[operation.type]
        if rule.forward is None:
            return []
        slots = named_slots(operation.inputs, rule.operands)
        return [name for slot in rule.forward.results for name in slots.get(slot, ())]

    def _gradients(
        self, operation: Operation, forward: Rule, slots: Mapping[str, Sequence[str]]
    ) -> dict[str, list[Tensor]]:
        origins = (self._origins.get(name) for name in self._forward_results(operation))
        origin = next((found for found in origins if found is not None and found.rule is forward), None)
        if origin is None:
            # The operator has the forward operands instead. What this traces a second time is dropped if unused.
            operands = {s: names for s, names in slots.items() if s.removesuffix(GRAD) not in forward.results}
            origin = Linearized(forward, self._arguments(operation, forward, operands))
        return origin.pull(
            {
                slot: [None if name == ABSENT else self.read(name) for name in slots[slot + GRAD]]
                for slot in forward.results
                if slot + GRAD in slots
            }
        )

    def _as_declared(self, name: str, tensor: Tensor) -> Value:
        check_shape(repr(name), tensor.shape or ())
        if tensor.shape == () and name in self._singletons:
            tensor = ops.reshape(tensor, (1,))
        return self._trace.lift(tensor)
