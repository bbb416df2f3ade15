"""Keeping to the dtypes that ONNX Runtime has kernels for."""

from dataclasses import dataclass
from typing import Any

from opforge.backends.common import rules
from opforge.backends.common.lowering import Refusal, Rule, Translation
from opforge.core import dtypes
from opforge.core.dtypes import name_of
from opforge.core.graph import Node
from opforge.core.operator import Trait

FLOAT32 = ("float32",)
FLOATS = (*FLOAT32, "float64")
COMMON = (*FLOATS, "int32", "int64")
ORDERED = (*COMMON, "uint64")

# The first of these that a node has stands in for a dtype. Integers wrap when they are cast back.
_WIDER = {
    **dict.fromkeys(dtypes.HALF, FLOAT32),
    **dict.fromkeys(("bool", "int8", "uint8", "int16", "uint16"), ("int32", "float32")),
    "int32": ("float64",),
    "uint32": ("int64", "float64"),
}


@dataclass(frozen=True)
class Limited:
    """A rule whose node runs in these dtypes only. Another rule's takes any but half precision."""

    dtypes: tuple[str, ...]
    rule: Rule
    # Whether ONNX Runtime computes integers in float64, and saturates.
    rounds: bool = False

    def __call__(self, *arguments: Any, **attrs: Any) -> Any:
        return self.rule(*arguments, **attrs)


def screen(t: Translation, node: Node) -> Any:
    rule = t.target.rules.get(node.op)
    if rule is None or not node.inputs:
        return NotImplemented
    dtype, traits = node.inputs[node.op == "where"].dtype, node.operator.traits
    name = name_of(dtype)
    if not isinstance(rule, Limited) or name in dtypes.COMPLEX:
        computes = not (Trait.MOVES in traits or node.op == "astype" or rules.holds_graphs(node))
        return rules.in_dtype(node, dtype, "float32") if computes and name in dtypes.HALF else NotImplemented
    if rule.rounds and name in ("int32", "uint64"):
        return rules.in_dtype(node, dtype, "int64")
    if name not in rule.dtypes:
        same_bits = ("int64",) if name == "uint64" and Trait.READS_SIGN not in traits else ()
        wider = [other for other in _WIDER.get(name, same_bits) if other in rule.dtypes]
        if not wider:
            raise Refusal(f"ONNX Runtime has no {name} kernel for it")
        return rules.in_dtype(node, dtype, wider[0])
    if name == "int64" and rule.rounds and t.checking:
        rules.require_small(t, node, "float64", 53)
    return NotImplemented
