"""A `time_loop`, or a layer that ONNX has no node for, as a Scan in the file that `torch.onnx.export` writes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from opforge import ops
from opforge.arrays.torch import buffers, native
from opforge.arrays.torch.onnx_hoisting import with_lean_scans
from opforge.arrays.torch.routes import Tensors
from opforge.core import dims
from opforge.core.dispatch import apply
from opforge.core.graph import Graph
from opforge.core.operator import Attrs, Operator
from opforge.core.replay import replay
from opforge.core.subgraphs import descendants, part
from opforge.core.tracing import trace
from opforge.core.types import Array, TensorType
from opforge.ops.loops import SCAN, scan_operands
from opforge.transforms.carry_copies import copied, needs_copy
from opforge.transforms.decompose import decompose_where
from opforge.transforms.simplify import simplify


def lower_by_steps(by_steps: Callable[..., Any], tensors: Tensors, attrs: Attrs) -> Tensors:
    """The steps are traced on sizes of our own, because a loop's body would fix PyTorch's to those of the example."""
    types = [
        TensorType(type.dtype, [str(size) if dims.is_foreign(size) else size for size in type.shape or ()])
        for type in map(buffers.type_of, tensors)
    ]
    graph = simplify(trace(lambda *operands: by_steps(*operands, **attrs), *types))
    return tuple(replay(with_lean_scans(graph), tensors, _keeping_loops))


def _keeping_loops(op: Operator, inputs: Sequence[torch.Tensor], attrs: Attrs) -> Any:
    if op.key == "slice" and (attrs["start"] or 0, attrs["stop"], attrs["step"]) == (0, 1, 1):
        return _first(inputs[0], attrs["axis"])
    return _scan(*inputs, **attrs) if op is SCAN else apply(op, inputs, attrs)


def _first(x: torch.Tensor, axis: int) -> torch.Tensor:
    """The first entry, if there is one.

    PyTorch would declare a slice to hold 1, and ONNX Runtime fails on an empty one when it reuses that buffer.
    """
    return x.index_select(axis, torch.arange(1 - 1 // (x.shape[axis] + 1), device=x.device))


def _scan(*operands: torch.Tensor, body: Graph, carries: int, sequences: int, reverse: bool) -> Tensors:
    body, arrays = _without_arrays(body)
    operands += tuple([buffers.constant(array, operands[0]) for array in arrays])
    # PyTorch 2.13 fails to differentiate a scan of symbolic sizes, and a file needs no gradient.
    carried, xs, closed = scan_operands([x.detach() for x in operands], carries, sequences)
    steps = xs[0].shape[0]
    # ONNX Runtime's Scan needs a step. PyTorch takes its sizes to be positive, and would drop `max(1 - steps, 0)`.
    more = 1 // (steps + 1)
    xs = [_padded(x.flip(0) if reverse else x, more) for x in xs]
    # OpenVINO 2026.5 takes one step of a Scan in which no result that is used reads a sequence, so each is made to.
    unread = _reading_no_sequence(body, carries, sequences)
    xs += [torch.ones(xs[0].shape[0], dtype=torch.bool, device=xs[0].device)] if unread else []
    # OpenVINO 2026.5 cannot read a Scan whose body uses values from outside, so those are carried too.
    # PyTorch refuses operands that share memory.
    initial = [x.clone(memory_format=torch.contiguous_format) for x in (*carried, *closed)]
    step = functools.partial(_step, body, carries, len(initial), unread)
    results = torch.ops.higher_order.scan(step, initial, xs, ())
    ran = torch.full((), steps, dtype=torch.int64, device=xs[0].device) > 0
    ys = [torch.ops.aten.slice(y, 0, 0, steps) for y in results[len(initial) :]]
    finals = [ops.where(ran, new, old) for new, old in zip(results, carried, strict=False)]
    return *finals, *[y.flip(0) if reverse else y for y in ys]


def _without_arrays(body: Graph) -> tuple[Graph, list[Array]]:
    """The body with its constant arrays as further inputs. PyTorch 2.13 cannot export a scan that holds one."""
    body = decompose_where(body, lambda op, inputs, attrs: not native.covers(op))
    arrays = {x: x.constant for node in body.nodes for x in node.inputs if x.constant is not None and x.ndim}
    return part(body, list(arrays), body.outputs), list(arrays.values())


def _reading_no_sequence(body: Graph, carries: int, sequences: int) -> list[int]:
    """The positions of the results that no sequence reaches, in any number of steps."""
    before, slices, _ = scan_operands(body.inputs, carries, sequences)
    reached, count = descendants(body, slices), -1
    while count < (count := len(reached)):
        reached = descendants(
            body, [*reached, *[x for x, y in zip(before, body.outputs, strict=False) if y in reached]]
        )
    return [position for position, y in enumerate(body.outputs) if y not in reached]


def _step(body: Graph, carries: int, states: int, unread: list[int], *inputs: torch.Tensor) -> list[torch.Tensor]:
    """With `unread` results, the last input is a step of a sequence that is always true."""
    carried, closed, slices = scan_operands(inputs[:-1] if unread else inputs, carries, states - carries)
    results = replay(body, [*carried, *slices, *closed], _keeping_loops)
    for position in unread:
        results[position] = ops.where(inputs[-1], results[position], results[position].new_zeros(()))
    overwritten = set(body.inputs[: carries + len(slices)])
    for position, (before, after) in enumerate(zip(body.inputs[:carries], body.outputs, strict=False)):
        results[position] = copied(results[position]) if needs_copy(before, after, overwritten) else results[position]
    # PyTorch refuses results that share memory.
    return [y.clone(memory_format=torch.contiguous_format) for y in (*results[:carries], *closed, *results[carries:])]


def _padded(x: torch.Tensor, more: int) -> torch.Tensor:
    return functional.pad(x, (*[0] * (2 * x.dim() - 1), more))
