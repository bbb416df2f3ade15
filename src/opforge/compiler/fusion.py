"""Fusing a graph's scans: as a recurrent layer where the body is a cell, and else as a `time_loop`."""

import contextlib
from collections.abc import Sequence
from typing import Any

from opforge.compiler.loaded.as_layer import AsLayer
from opforge.compiler.loaded.as_loop import AsLoop
from opforge.compiler.loaded.parts import ScanParts
from opforge.core.bodies import Body
from opforge.core.dispatch import apply
from opforge.core.errors import OpforgeError
from opforge.core.graph import Graph, Value
from opforge.core.operator import Attrs, Operator, Trait
from opforge.core.replay import rebuild, replay, with_nested
from opforge.ops.loops import SCAN
from opforge.transforms.refusals import Unfusable
from opforge.transforms.simplify import simplify


def fuse_loops(graph: Graph) -> Graph:
    """A scan that the compiler refuses stays as it is."""
    if not any(node.operator is SCAN and _forms(node.attrs["body"]) for node in graph.walk()):
        return graph

    def rewrite(op: Operator, inputs: Sequence[Value], attrs: Attrs) -> Any:
        for form in _forms(attrs["body"]) if op is SCAN else ():
            # In a trace of its own, so that an attempt that fails leaves nothing behind.
            with contextlib.suppress(Unfusable, OpforgeError):
                with Body() as trace:
                    fused = trace.finish(form([trace.lift(x) for x in inputs], **attrs).results())
                return tuple(replay(fused, trace.operands, traced=True))
        return apply(op, inputs, with_nested(attrs, fuse_loops))

    return rebuild(simplify(graph), rewrite)


def can_take_apart(body: Graph) -> bool:
    """Whether a scan's nodes may move: none draws random numbers, and no size depends on data."""
    has_known_sizes = all(value.producer is None for value, _ in body.sources.values())
    return has_known_sizes and not any(Trait.RANDOM in node.operator.traits for node in body.walk())


def _forms(body: Graph) -> list[type[ScanParts]]:
    """The fused forms to try, best first. A layer takes seconds to compile, which pays only for a product."""
    if not can_take_apart(body):
        return []
    return [AsLayer, AsLoop] if any(node.op == "matmul" for node in body.nodes) else [AsLoop]
