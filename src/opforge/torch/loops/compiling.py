"""A fused function inside a trace of Dynamo's."""

from typing import Any

import torch

from opforge.arrays.torch import internals
from opforge.transforms.refusals import Unfusable, users_place, warn_once

_ONE_GRAPH = Unfusable(
    "it is traced into one graph, which unrolls it", "compile without fullgraph, or export without strict"
)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _may_leave_the_graph() -> bool:
    """Whether a graph break is allowed: not under `fullgraph=True`, and not in the step of another loop."""
    translator = internals.current_translator()
    if vars(translator.output).get("opforge_provers"):
        return False
    if translator.one_graph:
        place = users_place([(frame.filename, frame.lineno) for frame in internals.TracingContext.extract_stack()])
        warn_once(translator.f_code, "fuse: each loop", _ONE_GRAPH.at(place))
    return not translator.one_graph


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _outside(run: Any, target: Any, arguments: Any, keywords: Any) -> Any:
    return run(target, arguments, keywords)


def call(run: Any, target: Any, arguments: Any, keywords: Any) -> Any:
    """Dynamo would unroll the loops, so the function runs between two of its graphs."""
    return _outside(run, target, arguments, keywords) if _may_leave_the_graph() else target(*arguments, **keywords)
