"""One sweep on a card, for known shapes and strides: one launch, and a second where tiles share a gradient."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from opforge.compiler.analysis.idle import with_idle_cotangents
from opforge.compiler.analysis.independence import independence
from opforge.compiler.analysis.sweeps import Port, Role, Sweep
from opforge.compiler.formulas.problems import ASSERTED
from opforge.compiler.ir.nodes import CHUNK
from opforge.compiler.ir.tiles import Tiling
from opforge.compiler.triton.resident.arrays import TIMED, stride_symbol
from opforge.compiler.triton.resident.blocks import CHUNK_STEPS
from opforge.compiler.triton.resident.lines import ONE
from opforge.compiler.triton.resident.source import LINE, SHARES_BLOCK, shares_source, sweep_source, tiling_for
from opforge.core import dims
from opforge.core.dims import Dim
from opforge.core.dtypes import name_of
from opforge.core.operator import Attrs, Operator
from opforge.core.types import TensorType
from opforge.kernels import gpu
from opforge.kernels.gpu import launch
from opforge.kernels.gpu.emitted import kernel
from opforge.kernels.sweep_calls import Layout, SweepCall, error_for, known
from opforge.ops.loops.bodies import replayed_chunk
from opforge.transforms.refusals import Unfusable

# Warps for each multiprocessor, and the bytes that their workspaces and shares may take. Further tiles wait their turn.
_WARPS, _MOST_BYTES = 64, 256 << 20
# One program takes about as long for this many operations as the host does for one call of a plain loop.
_WORK_OF_A_CALL = 1 << 18
_UNDIVIDED = Unfusable("too much of its work is tied together for one program of a GPU", "compute each row by itself")


class SweepPlan:
    """Raises `Unfusable`. Nothing is compiled before the first call."""

    def __init__(self, op: Operator, inputs: Sequence[Tensor], attrs: Attrs) -> None:
        self.device = inputs[0].device
        types = [TensorType(np.dtype(str(x.dtype).removeprefix("torch.")), x.shape) for x in inputs]
        call = SweepCall(op, attrs, types, op.output_types(types, attrs), with_idle_cotangents)
        sweep, tiling = call.sweep, tiling_for(call.sweep, dict(call.fixed))
        nodes = [node for node in sweep.nodes if node.outputs[0] in sweep.varying]
        if sum(map(tiling.work, nodes)) > _WORK_OF_A_CALL * len(nodes):
            raise _UNDIVIDED.at("")
        found = call.layouts([tuple([stride * x.element_size() for stride in x.stride()]) for x in inputs])
        layouts = [_in_elements(found[port.group, port.position], port) for port in sweep.ports]
        strides = tuple([_lasting(sweep, tiling, *pair) for pair in zip(sweep.ports, layouts, strict=True)])
        source = self.source = sweep_source(sweep, call.fixed, attrs["reverse"], strides)
        self.outputs = [(known(type), getattr(torch, name_of(type.dtype))) for type in call.outputs]
        self.literals = [
            torch.empty_strided(
                x.shape, [stride // x.itemsize for stride in x.strides], dtype=y.dtype, device=self.device
            ).copy_(y)
            for x, y in [(x, torch.from_numpy(x.copy())) for x in call.literals]
        ]
        self.nbytes = sum(x.nbytes for x in call.literals)

        sizes = _sizes(call, tiling, layouts, source.has_chunks)
        shared = [array for array in source.arrays if array.has_shares]
        lines = {array: math.prod(layouts[array.number].shape) * array.itemsize // LINE + 1 for array in shared}
        parts, workspace = math.prod(source.counts), dims.substitute(source.workspace, sizes)
        per_group = parts * workspace + sum(lines[x] * source.shares(x, 1) for x in shared if 0 in x.lacks)
        room = launch.card_of(self.device).multiprocessors * _WARPS // (source.warps * parts)
        groups = max(min(sizes["tiles"], room, _MOST_BYTES // LINE // max(per_group, 1)), 1)
        end, sums = groups * parts * workspace, list[int]()
        for array in shared:
            sizes[f"offset{array.number}"] = end
            sums += [source.shares(array, groups), sizes[f"elements{array.number}"], end]
            end += lines[array] * source.shares(array, groups)
        self.workspace_bytes = max(end, 1) * LINE
        # Among the inputs, the outputs, the literals and the workspace.
        self.positions = [-1 if array.has_shares else layouts[array.number].position for array in source.arrays]
        self.summed = [layouts[array.number].position for array in shared]

        self.steps, self.grid = kernel(source.text, num_warps=source.warps, **launch.ASSERTING), (parts, groups, 1)
        self.numbers = [dims.substitute(source.numbers, {**sizes, "waits": waits}) for waits in (0, 1)]
        self.always_waits = not ASSERTED.issuperset(source.problems)
        if shared:
            blocks = min(-(-max(sums[1::3]) // SHARES_BLOCK), 4 * launch.card_of(self.device).multiprocessors)
            self.sums, self.sums_grid, self.sums_numbers = kernel(shares_source(source)), (blocks, len(shared), 1), sums

    def __call__(self, inputs: Sequence[Tensor], raises: bool = False) -> tuple[Tensor, ...]:
        """If it `raises`, bad data is an error of the host's, and never an assertion."""
        device, problems = self.device, self.source.problems
        outputs = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in self.outputs]
        workspace = torch.empty(self.workspace_bytes, dtype=torch.uint8, device=device)
        waits = (
            bool(problems) and (raises or self.always_waits or gpu.raising.get()) and not launch.is_capturing(device)
        )
        fault = torch.zeros(1, dtype=torch.int32, device=device) if waits else workspace
        arrays = [*inputs, *outputs, *self.literals, workspace]
        self.steps(self.grid, [workspace, fault, *[arrays[at] for at in self.positions]], self.numbers[waits])
        if self.summed:
            self.sums(self.sums_grid, [workspace, *[arrays[at] for at in self.summed]], self.sums_numbers)
        if waits and (number := int(fault)):
            raise error_for(problems[number - 1])
        return tuple(outputs)


def _in_elements(layout: Layout, port: Port) -> Layout:
    return layout._replace(strides=tuple([stride // port.value.dtype.itemsize for stride in layout.strides]))


def _lasting(sweep: Sweep, tiling: Tiling, port: Port, layout: Layout) -> tuple[int | None, ...]:
    """The strides that are the same for any number of rows and steps: those of a contiguous core of fixed size."""
    rows, is_timed = independence(sweep).rows, port.role in TIMED
    fixed = [False] * is_timed + [
        isinstance(dims.substitute(size, tiling.sizes), int) for size in port.value.shape or ()
    ]
    if rows is not None and port.value in rows.places:
        fixed[rows.places[port.value].dim + is_timed] = False
    found: list[int | None] = [
        0 if flag and size == 1 else None for flag, size in zip(fixed, layout.shape, strict=True)
    ]
    following = 1
    for dim in sorted(range(len(found)), key=layout.strides.__getitem__):
        if fixed[dim] and found[dim] is None and layout.strides[dim] == following:
            found[dim], following = following, following * layout.shape[dim]
    return tuple(found)


def _sizes(call: SweepCall, tiling: Tiling, layouts: Sequence[Layout], has_chunks: bool) -> dict[str, int]:
    """The values of a source's symbols, but for the offsets of shares."""
    symbols: Mapping[str, int] = call.symbols
    sizes = {str(size): symbols[name] for name, size in tiling.sizes.items() if isinstance(size, Dim)}
    first = int(dims.substitute(tiling.axes[0].size, symbols)) if tiling.axes else 1
    width = tiling.width if tiling.axes[:1] == (tiling.lanes,) else 1
    is_saved = any(port.role in (Role.SAVE, Role.RESTORE) for port in call.sweep.ports)
    chunk = replayed_chunk(call.steps) if is_saved else CHUNK_STEPS if has_chunks else min(call.steps, 1 << 30)
    sizes |= {str(ONE): 1, "rows": first, "tiles": -(-first // width), "total": call.steps, str(CHUNK): chunk}
    for number, layout in enumerate(layouts):
        sizes |= {f"offset{number}": layout.offset // LINE, f"elements{number}": math.prod(layout.shape)}
        sizes |= {str(stride_symbol(number, dim)): stride for dim, stride in enumerate(layout.strides)}
    return sizes
