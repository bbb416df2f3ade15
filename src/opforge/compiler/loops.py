"""What every front end calls: whether a step can be fused, and the loop over it on tensors of any library."""

import functools
import operator
from collections.abc import Sequence

from opforge.compiler.analysis.hoisting import hoisted
from opforge.compiler.analysis.idle import with_idle_cotangents
from opforge.compiler.analysis.independence import independence
from opforge.compiler.analysis.padding import masked
from opforge.compiler.analysis.sinking import sunk
from opforge.compiler.analysis.sweeps import Role, Sweep, backward_sweep, forward_sweep
from opforge.compiler.ir.printing import sweep_lines
from opforge.compiler.ir.tiles import MOST_TILED_AXES, Tiling
from opforge.compiler.listing import listing
from opforge.compiler.llvm.moves import MOST_DIMS
from opforge.compiler.schedule.blocking import Machine
from opforge.compiler.schedule.listing import schedule_lines, summary
from opforge.compiler.schedule.resident import Schedule, schedules
from opforge.compiler.schedule.tiling import fixed_symbols
from opforge.compiler.staged.bodies import Staged, staged
from opforge.compiler.triton.resident.arrays import TIMED
from opforge.compiler.triton.resident.source import sweep_source
from opforge.core.dims import symbol
from opforge.core.errors import ShapeError
from opforge.core.types import Tensor
from opforge.ops.lengths import as_lengths, spoiled_with_gradient, unchecked_bad_rows
from opforge.ops.loops import LoopBody, time_loop
from opforge.ops.loops.bodies import usual_bytes, usual_size
from opforge.ops.loops.timed import reached_inputs
from opforge.transforms.refusals import Unfusable

# Thresholds, in multiplications for each row and step. Above the first, a flat step gains from the staged schedule's
# packed weights and its threads within a step. Above the second, the library's own products are as quick as the
# resident schedule's.
_STAGED_PRODUCTS, _LARGE_PRODUCTS = 1 << 14, 1 << 20
# A cell copies a row's constants into each step's input. Beside this many multiplications, the copy is negligible.
_HIDING_PRODUCTS = 1 << 17
LARGE_PRODUCTS = Unfusable("large products take nearly all of its time, so fusing gains nothing", "use smaller ones")
_LARGE_WEIGHTS = 32 << 10
# Products dominate a step where they outnumber its other operations by this much.
_DOMINATING = 16
# A move also has dims for the steps and the lanes, and a tiled axis may cut a dim in two.
MAX_RANK = MOST_DIMS - MOST_TILED_AXES - 2
# A listing shows the schedule for 256-bit vectors, and is the same on every processor.
_LISTED_MACHINE = Machine(vector_bytes=32, registers=16)


def require_fusable(body: LoopBody, *, has_lengths: bool = False) -> None:
    """Raise `Unfusable` for a step that must, or had better, run as written. Nothing is compiled."""
    if (reason := _obstacle(body, has_lengths)) is not None:
        raise reason.at("")


@functools.lru_cache(maxsize=256)
def _obstacle(body: LoopBody, has_lengths: bool) -> Unfusable | None:
    if any(len(x.shape or ()) > MAX_RANK for x in (*body.graph.inputs, *body.graph.outputs)):
        return Unfusable(f"it takes or returns a tensor of rank above {MAX_RANK}", "merge some of its axes")
    try:
        if _as_cell(body) is None and (_has_products(body, _LARGE_PRODUCTS) or _has_weights_per_step(body)):
            return LARGE_PRODUCTS
        if has_lengths:
            masked(_after_hoisting(body, False), True, False)
    except Unfusable as reason:
        return reason.at("")
    return None


def _after_hoisting(body: LoopBody, may_look_up: bool) -> LoopBody:
    moved = hoisted(body, may_look_up)
    return body if moved is None else moved.body


def _has_products(body: LoopBody, count: int) -> bool:
    """Whether products dominate a step, with at least so many multiplications for each row. Raises `Unfusable`."""
    sweep = forward_sweep(_after_hoisting(body, False), False, None)
    rows = independence(sweep).rows
    by_row, nodes = (
        Tiling((rows,) if rows else (), None, 1, {}, ()),
        [n for n in sweep.nodes if n.outputs[0] in sweep.varying],
    )
    products = sum(by_row.work(node) for node in nodes if node.op == "matmul")
    return products > max(count, _DOMINATING * (sum(map(by_row.work, nodes)) - products))


def _has_weights_per_step(body: LoopBody) -> bool:
    """As in a loop over stacked layers. Each tile would copy them all, to use each once."""
    sweep = forward_sweep(_after_hoisting(body, False), False, None)
    rows = independence(sweep).rows
    shared = [x for x in sweep.values(Role.READ) if rows is not None and x not in rows.places]
    return usual_bytes(shared) >= _LARGE_WEIGHTS and _has_products(body, _STAGED_PRODUCTS // 4)


@functools.lru_cache(maxsize=256)
def _as_cell(body: LoopBody) -> Staged | None:
    cell = staged(body) if _has_products(body, _STAGED_PRODUCTS) else None
    return cell if cell and (not cell.hoisted.per_row or _has_products(body, _HIDING_PRODUCTS)) else None


def schedule_of(body: LoopBody) -> str:
    """In a few words, for the forward pass."""
    if _as_cell(body) is not None:
        return "staged"
    body = _after_hoisting(body, True)
    sweep = forward_sweep(body if (parts := sunk(body)) is None else parts.first, False, None)
    return "resident, " + " or ".join(map(summary, _listed(sweep)))


def _usual_sizes(sweep: Sweep) -> tuple[tuple[str, int], ...]:
    return tuple([(name, usual_size(symbol(name))) for name in fixed_symbols(sweep)])


def _listed(sweep: Sweep) -> list[Schedule]:
    return schedules(sweep, _usual_sizes(sweep), False, _LISTED_MACHINE)


def _listed_source(sweep: Sweep) -> str:
    """For arrays of any strides."""
    strides = tuple([(None,) * (len(port.value.shape or ()) + (port.role in TIMED)) for port in sweep.ports])
    return sweep_source(with_idle_cotangents(sweep), _usual_sizes(sweep), False, strides).text


def explain(body: LoopBody, for_gpu: bool = False) -> str:
    """Each stage of the body's forward and backward passes, for reading. Nothing is compiled."""
    if (cell := _as_cell(body)) is not None:
        return listing(cell.hoisted.cell, "triton" if for_gpu else "cpu", "tf32x3", 1, 2 * _LISTED_MACHINE.vector_bytes)
    body, sections = _after_hoisting(body, True), []
    for own in (body,) if (parts := sunk(body)) is None else (parts.first, parts.second):
        given, wanted = (tuple([x.dtype.kind == "f" for x in group]) for group in (own.graph.outputs, own.graph.inputs))
        wanted = tuple(map(operator.and_, wanted, reached_inputs(own, given)))
        sweeps = {"Forward": forward_sweep(own, False, None)}
        sweeps |= {"Backward": backward_sweep(own, given, wanted, None)} if any(wanted) else {}
        for title, sweep in sweeps.items():
            sections.append([f"{title}, one step", *sweep_lines(sweep)])
            if for_gpu:
                sections.append([f"{title}, Triton source", *_listed_source(sweep).splitlines()])
            else:
                sections += [[f"{title}, resident, {summary(s)}", *schedule_lines(s)] for s in _listed(sweep)]
    return "\n\n".join("\n  ".join(lines) for lines in sections)


def run_loop(
    body: LoopBody,
    operands: Sequence[Tensor],
    *,
    axes: Sequence[int],
    reverse: bool = False,
    lengths: Tensor = None,
    resets: Tensor = None,
    owner: str = "scan",
) -> Sequence[Tensor]:
    """The final states, then the stacked outputs. `operands` and `axes` are as for `time_loop`.

    `lengths` is [B] and `resets` is [T, B]. With either, rows are the first axis of each state and output, and of each
    step of a sequence that has rows at all.
    """
    lengths = as_lengths(owner, lengths)
    if (cell := _as_cell(body)) is not None:
        return cell.run(operands, axes, reverse, lengths, resets)
    if (moved := hoisted(body, lengths is None)) is not None:
        body, (operands, axes) = moved.body, moved.operands(operands, axes)
    if lengths is not None or resets is not None:
        try:
            marked = masked(body, lengths is not None, resets is not None)
        except Unfusable as reason:
            raise ShapeError(f"{owner}: the step cannot take lengths or resets, because {reason.cause}") from None
        body, (operands, axes) = marked.body, marked.operands(owner, operands, axes, reverse, lengths, resets)
    if lengths is None and (parts := sunk(body)) is not None:
        return parts.run(operands, axes, reverse)
    results = time_loop(body, operands, axes=axes, reverse=reverse)
    bad = None if lengths is None else unchecked_bad_rows(lengths, operands[body.states].shape[axes[0]])
    if bad is None:
        return results
    time_axes = [None] * body.states + list(axes[body.sequences :])
    return [
        spoiled_with_gradient(y, bad, int(t in (0, -len(y.shape)))) for y, t in zip(results, time_axes, strict=True)
    ]
