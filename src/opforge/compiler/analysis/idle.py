"""Keeping a backward sweep exact while the cotangent of an unused final state has not yet begun.

    dh = dc * w      ->      dh = where(turn >= 1, dc * w, 0)

Such a cotangent starts as zeros, where the plain loop has none at all. Zero times infinity would be NaN. The CPU looks
for NaN afterwards, which costs its steps nothing; a GPU cannot look without making the host wait.
"""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from opforge.compiler.analysis.independence import LINEAR
from opforge.compiler.analysis.sweeps import Role, State, Sweep
from opforge.core.graph import Node, Value
from opforge.core.operator import registry
from opforge.core.types import TensorType


@functools.lru_cache(maxsize=128)
def with_idle_cotangents(sweep: Sweep) -> Sweep:
    first_turns = _first_turns(sweep)
    late = {node for node in sweep.nodes if first_turns.get(node.outputs[0], 0) and node.op not in LINEAR}
    if not late:
        return sweep
    nodes, trace = list[Node](), sweep.states[0].value.trace

    def number(value: int, dtype: Any) -> Value:
        return Value(trace, "number", TensorType(dtype, ()), np.array(value, dtype))

    def add(op: str, result: Value, *inputs: Value) -> Value:
        nodes.append(Node(registry[op], inputs, (result,), {}))
        return result

    def like(x: Value) -> Value:
        return Value(trace, x.name, x.type)

    turn = Value(trace, "turn", TensorType("int32", ()))
    has_begun = {
        first: add("greater_equal", Value(trace, "has begun", TensorType(bool, ())), turn, number(first, "int32"))
        for first in sorted({first_turns[node.outputs[0]] for node in late})
    }
    for node in sweep.nodes:
        y = node.outputs[0]
        if node not in late:
            nodes.append(node)
        elif node.op == "matmul":
            # A weight's gradient must stay a product, which is summed over a chunk at once.
            flag, data = has_begun[first_turns[y]], [x in sweep.varying and x not in first_turns for x in node.inputs]
            operands = [
                add("where", like(x), flag, x, number(0, x.dtype)) if is_data else x
                for x, is_data in zip(node.inputs, data, strict=True)
            ]
            nodes.append(node._replace(inputs=tuple(operands)))
        else:
            nodes.append(node._replace(outputs=(raw := like(y),)))
            add("where", y, has_begun[first_turns[y]], raw, number(0, y.dtype))
    counter = State(turn, add("add", like(turn), turn, number(1, "int32")))
    return replace(sweep, nodes=tuple(nodes), states=(*sweep.states, counter))


def _first_turns(sweep: Sweep) -> dict[Value, int]:
    """For each float that follows from a cotangent, how many steps of the sweep pass before one reaches it."""
    found = {port.value: 0 for port in sweep.ports if port.group == "cotangent"}
    given, count = set(sweep.values(Role.INITIAL)), -1
    while count < (count := len(found)):
        for node in sweep.nodes:
            y, turns = node.outputs[0], [found[x] for x in node.inputs if x in found]
            if turns and y.dtype.kind == "f" and node.op != "count":
                found[y] = min(turns)
        for value, following, is_replayed in sweep.states:
            if not is_replayed and value not in given and following in found:
                found[value] = found[following] + 1
    return found
