"""A fused function inside a trace of Dynamo's."""

from typing import Any

import torch

from opforge.arrays.torch import internals


@torch.compiler.assume_constant_result
def _may_leave_the_graph() -> bool:
    """Not under `fullgraph=True`, and not in the step of another loop."""
    return not internals.current_translator().one_graph


@torch.compiler.disable
def _outside(run: Any, target: Any, arguments: Any, keywords: Any) -> Any:
    return run(target, arguments, keywords)


def call(run: Any, target: Any, arguments: Any, keywords: Any) -> Any:
    """Dynamo would unroll the loops, so the function runs between two of its graphs."""
    return _outside(run, target, arguments, keywords) if _may_leave_the_graph() else target(*arguments, **keywords)
