"""`with_gradient` where PyTorch takes none of our custom operators: in forward mode, and under TorchScript's tracer.

Its decomposition passes the values through, and would be differentiated as if no gradient had been given.
"""

from typing import Any

import torch
from torch import Tensor

from opforge.core.replay import replay
from opforge.core.subgraphs import Subgraph
from opforge.core.tape import linearize


class GivenGradient(torch.autograd.Function):
    """It takes the operator's attributes, then its operands: the outputs, the inputs and the residuals."""

    generate_vmap_rule = True

    @staticmethod
    def forward(backward: Subgraph, outputs: int, *operands: Tensor) -> tuple[Tensor, ...]:
        return tuple([y.clone() for y in operands[:outputs]])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        backward, ctx.outputs, *operands = inputs
        ctx.graph, ctx.first_residual = backward.graph, ctx.outputs + len(backward.graph.outputs)
        ctx.save_for_backward(*operands)
        ctx.save_for_forward(*operands)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        residuals = ctx.saved_tensors[ctx.first_residual :]
        return *[None] * (2 + ctx.outputs), *replay(ctx.graph, [*residuals, *cotangents]), *[None] * len(residuals)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        """The backward graph is linear in the cotangents, so its own gradient is its transpose."""
        operands = ctx.saved_tensors
        residuals, zeros = operands[ctx.first_residual :], [torch.zeros_like(y) for y in operands[: ctx.outputs]]
        wanted = [y.is_floating_point() for y in zeros]
        _, pullback = linearize(lambda *cotangents: replay(ctx.graph, [*residuals, *cotangents]), zeros, wanted)
        return tuple(pullback(tangents[2:][ctx.outputs : ctx.first_residual]))
