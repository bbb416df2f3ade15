"""`cond` as an If node, with results that OpenVINO cannot lose.

OpenVINO 2026.5 sizes the buffers of a whole stretch of nodes before it runs them, and growing a buffer frees it. A
stretch ends at a node whose shape depends on data, and tensors that are alive there get buffers of their own. An If is
such a node, but its results count as born after it, so a later and larger tensor takes their buffer away before they
are read. A Slice whose start comes out of the If ends another stretch while they are alive.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opforge import ops
from opforge.backends.common.lowering import Rule, Translation, shape_of
from opforge.backends.common.rules import SliceInputs, vector
from opforge.core import dims
from opforge.core.dims import Dim, Size
from opforge.core.graph import Graph, Value
from opforge.core.types import Tensor
from opforge.ops.control import branch_operands


def held(t: Translation, slice_inputs: SliceInputs, y: Value, zero: Value) -> Tensor:
    """`y`, a result of an If or a Loop, through a Slice that starts at `zero`, another of its results."""
    axis = next((axis for axis, size in enumerate(shape_of(y)) if isinstance(size, Dim)), None)
    if axis is None:
        return y
    inputs = slice_inputs(y, zero, *map(vector, ([np.iinfo(np.int64).max], [1], [axis])))
    return t.emit("Slice", inputs, {}, [(y.dtype, y.shape)])[0]


def _tested_sizes(predicate: Value) -> list[Size]:
    """The sizes that are positive if `predicate` is true."""
    node = predicate.producer
    if node is not None and node.op == "logical_and":
        return [size for part in node.inputs for size in _tested_sizes(part)]
    if node is None or node.op != "greater":
        return []
    sizes, bound = node.inputs[0].entries, node.inputs[1].constant
    return [] if sizes is None or bound is None or (bound < 0).any() else list(sizes.flat)


def conditional(slice_inputs: SliceInputs, reshape: dict[str, Any]) -> Rule:
    """`reshape` holds the attributes of a plain Reshape."""

    def rule(t: Translation, predicate: Value, *operands: Value, if_true: Graph, if_false: Graph) -> Sequence[Tensor]:
        """The call's inputs are the predicate, those of `then_branch`, then those of `else_branch`."""
        types = [(value.dtype, shape_of(value)) for value in t.node.outputs]

        def finish(inner: Translation, outputs: list[Value]) -> list[Tensor]:
            # A buffer of known size never grows, but the runtime may not be able to work that size out.
            pinned = [
                inner.emit("Reshape", [y, vector(shape)], reshape, [(y.dtype, shape)])[0]
                if shape and y.constant is None and not dims.symbols_of(shape)
                else y
                for y, (_, shape) in zip(outputs, types, strict=True)
            ]
            outcome = np.zeros((), np.float32) if inner.outcome is None else inner.outcome
            return [*pinned, np.zeros(1, np.int64), *[outcome] * t.reports]

        for_true, for_false = branch_operands(operands, if_true)
        branches = {
            "then_branch": t.branch(if_true, for_true, finish, filled=_tested_sizes(predicate)),
            "else_branch": t.branch(if_false, for_false, finish),
        }
        inputs = [predicate if predicate.shape == () else ops.reshape(predicate, ()), *operands]
        results = t.emit("If", inputs, branches, [*types, (np.int64, (1,)), *[(np.float32, ())] * t.reports])
        if any(branch.checks for branch in branches.values()):
            t.report(results[-1])
        return [held(t, slice_inputs, y, results[len(types)]) for y in results[: len(types)]]

    return rule
