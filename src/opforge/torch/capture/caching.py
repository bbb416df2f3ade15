"""Telling that a first step differs from the next only in that it fills a cache.

    if self.table is None:          # the first step makes the table,
        self.table = make_table()   # and the second finds that very node
    return x @ self.table

Such a step needs to run once for its effect, on any data. The kernel can then take all steps, the first included.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from opforge.torch.capture.effects import Effects
from opforge.torch.capture.lowering import example_of
from opforge.torch.capture.step import Step


class Nodes(NamedTuple):
    """Those of one step in Dynamo's graph."""

    inputs: Sequence[Node]
    body: Sequence[Node]
    results: Sequence[Node]


def only_fills_a_cache(first: Nodes, second: Nodes, steps: tuple[Step, Step], effects: Effects) -> bool:
    """`effects` are those of the first step."""
    varying, kept = _varying(first), effects.kept()
    if kept is None or any(variable.as_proxy().node in varying for variable in kept):
        return False
    # A write to anything but its own values might come between two reads.
    if any(not step.written().keys() <= step.depending_on(step.inputs) for step in steps):
        return False
    numbers: dict[Any, int] = {}
    return _gradients(steps[0]) == _gradients(steps[1]) and _work(first, numbers) == _work(second, numbers)


def _varying(nodes: Nodes) -> dict[Node, int]:
    """The inputs and what depends on them, numbered in order."""
    found = {node: position for position, node in enumerate(nodes.inputs)}
    for node in nodes.body:
        if not _is_number(node) and any(operand in found for operand in node.all_input_nodes):
            found[node] = len(found)
    return found


def _is_number(node: Node) -> bool:
    return isinstance(example_of(node), torch.SymInt | torch.SymFloat | torch.SymBool)


def _gradients(step: Step) -> list[bool]:
    varying = step.depending_on(step.inputs)
    return [call.has_gradient for call in step.calls if not varying.isdisjoint(call.operands)]


def _work(nodes: Nodes, numbers: dict[Any, int]) -> list[Any]:
    """What the step does to its inputs. Any other operand is named by how it is computed, wherever that happens."""
    varying, names = _varying(nodes), dict[Node, Any]()

    def spelled(node: Node) -> Any:
        return node.op, node.target, repr(torch.fx.node.map_arg((node.args, node.kwargs), name))

    def name(node: Node) -> Any:
        if node in varying:
            return "varying", varying[node]
        if node not in names:
            is_number = _is_number(node)
            names[node] = str(example_of(node)) if is_number else numbers.setdefault(spelled(node), len(numbers))
        return names[node]

    return [*[spelled(node) for node in nodes.body if node in varying], *map(name, nodes.results)]
