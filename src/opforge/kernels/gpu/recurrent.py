"""A recurrent layer's operators on a card, where its cell runs fused."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opforge.compiler.staged.program import program_for
from opforge.compiler.triton.staged.source import too_large
from opforge.compiler.triton.staged.tiles import Tile
from opforge.core.operator import Attrs
from opforge.kernels.gpu import cell_passes, cell_routes, launch
from opforge.kernels.gpu.cell_passes import CellCall
from opforge.ops.recurrent.layer import LayerOperator, without_padded
from opforge.ops.recurrent.signature import MARKS, named
from opforge.transforms.refusals import FEWER_PIECES, Unfusable, warn_once

# `unfused(inputs, attrs, portable)` gives a layer's results from calls that autograd follows.
Unfused = Callable[[Sequence[Tensor], Attrs, bool], Sequence[Tensor]]


def route(
    op: LayerOperator, inputs: Sequence[Tensor], attrs: Attrs, unfused: Unfused, training: bool
) -> tuple[CellCall, Tile] | None:
    """The call and the tile with which it runs fused, if it does."""
    x, operands = inputs[0], named(inputs, attrs["given"])
    if x.dtype != torch.float32 or 0 in x.shape or not launch.accepts(x):
        return None
    cell = op.layer.cell(operands, attrs)
    program = program_for(cell)
    if isinstance(program, str) or any(0 in (value.shape or ()) for value in cell.graph.inputs):
        return None
    if reason := too_large(program):
        warn_once(cell, f"{op.label}: the step", Unfusable(reason, FEWER_PIECES))
        return None
    dot = attrs.get("products") or float32_products(attrs)
    call = CellCall(cell, operands, attrs["seq_axis"] % 3, attrs["reverse"], dot)

    def run_unfused(other: CellCall, portable: bool) -> Sequence[Tensor]:
        given = ("x", *[name for name in (*MARKS, *cell.states, *cell.weights) if name in other.operands])
        changed = {**without_padded(attrs), "given": given, "seq_axis": other.seq_axis}
        return unfused([other.operands[name] for name in given], changed, portable)

    with launch.on_device_of(x):
        tile = cell_routes.choose(call, run_unfused, training=training)
    return None if tile is None else (call, tile)


def float32_products(attrs: Attrs) -> str:
    """As PyTorch would: its layers follow cuDNN's setting, and a loop over a cell that of its products."""
    setting = torch.backends.cuda.matmul if "cell" in attrs else torch.backends.cudnn.rnn
    return "tf32" if setting.fp32_precision == "tf32" else "tf32x3"


def run(op: LayerOperator, inputs: Sequence[Tensor], attrs: Attrs, call: CellCall, tile: Tile) -> Any:
    with launch.on_device_of(inputs[0]):
        if op.role != "backward":
            results, saved, _ = cell_passes.forward(call, tile, saving=op.role == "training")
            return (*results, saved) if op.role == "training" else tuple(results)
        saved, *cotangents = inputs[len(attrs["given"]) :]
        # Reading the header would wait for the card, so the kernel asserts it.
        if len(saved) != call.saved_size:
            saved = cell_passes.forward(call, tile, saving=True).saved
        gradients = cell_passes.backward(call, tile, saved, cotangents)
    return tuple([gradients[name] for name in attrs["given"] if name not in MARKS])
