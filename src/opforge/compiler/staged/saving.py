"""Choosing the values of a step that training keeps. The backward pass computes the others again from those."""

from collections.abc import Iterable, Set

from opforge.compiler.staged.blocks import PASSING, Block, Builder, Item
from opforge.compiler.vectors.functions import COSTS

# Rough cycles per vector. A saved value goes beyond the caches and back, while products hide part of the wait.
_SAVING = 16
_COSTS = {
    **{name: round(cost) for name, cost in COSTS.items() if cost >= _SAVING},
    **dict.fromkeys(("number", *PASSING), 0),
    **dict.fromkeys(("divide", "sqrt"), 8),
    **dict.fromkeys(("exp", "sigmoid", "tanh"), 14),
}


def cost_of(block: Block) -> int:
    return _COSTS.get(block.op, 1)


def choose_saved(builder: Builder, forward: Set[Item], roots: Iterable[Item]) -> list[Block]:
    """Start from what the backward `roots` read of the `forward` items, and drop what is cheaper to compute again."""
    blocks = [item for item in builder.order if isinstance(item, Block) and item.op not in ("number", "spread")]
    at_hand = {block for block in blocks if (block.buffer if block.op == "view" else block) in forward}
    # A product is never repeated, and a number per row costs nothing to keep.
    fixed = {block for block in at_hand if block.op == "view" or block.width is None}
    saved = at_hand.intersection(builder.needed_by(roots, at_hand))
    known = fixed | saved
    # Try wide blocks first. Dropping one may save a whole product in its place, and narrower blocks that read parts of
    # that product can then be dropped at no cost.
    for block in sorted(saved - fixed, key=lambda block: (block.units, builder.order[block]), reverse=True):
        chain = [item for item in builder.needed_by(block.args, known) if isinstance(item, Block)]
        loads = fixed.intersection(chain) - saved
        again = [block, *[item for item in chain if item not in known]]
        if sum(map(cost_of, again)) + sum(_price(load, saved) for load in loads) < _SAVING:
            saved = saved - {block} | loads
            known.update(again)
    return sorted(saved, key=builder.order.__getitem__)


def _price(load: Block, saved: Set[Block]) -> int:
    if load.width is None or load.buffer.kind in ("x", "vector"):
        return 0
    spans = [
        range(view.detail, view.detail + view.units + 1)
        for view in saved
        if view.op == "view" and view.buffer is load.buffer
    ]
    if any(load.detail in span and load.detail + load.units in span for span in spans):
        return 0
    # Saving a product costs less, because the forward pass writes it to memory anyway.
    return _SAVING - 3 * (load.buffer.kind == "product")
