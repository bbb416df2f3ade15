"""Rewriting what is local in time but does not look so, for a signal that is not empty.

where(T > 0, h, h0)                           becomes    h
where(arange(T) >= 0, x, 0)                   becomes    x
gru(x, lengths=[T, T])                        becomes    gru(x)
size_carrier(ceil(8.0 * T / 8.0))             becomes    a tensor of T rows
"""

import contextlib
import functools
import itertools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from opforge import ops
from opforge.core import dims
from opforge.core.dims import Size
from opforge.core.dispatch import apply
from opforge.core.errors import UndecidableError
from opforge.core.folding import entries_of
from opforge.core.graph import Graph, Value
from opforge.core.operator import Attrs, Operator, Trait
from opforge.core.replay import rebuild
from opforge.core.tracing import Trace
from opforge.core.types import Array
from opforge.ops.loops import SCAN
from opforge.ops.loops.counting import Scalars
from opforge.transforms.decompose import decompose_where
from opforge.transforms.reads import lift_reads
from opforge.transforms.simplify import simplify
from opforge.transforms.streaming.indexing import along_one_axis, as_slices
from opforge.transforms.streaming.rules import has_rule
from opforge.transforms.streaming.sizes import at_least, quotient

_KEEP_NUMBERS = ("astype", "bound_lengths", "broadcast_to", "full", "identity", "reshape")


def prepared(graph: Graph, length: Size, filled: Collection[str]) -> Graph:
    """`filled` are the symbols in the shapes of the inputs that arrive in chunks."""
    graph = decompose_where(simplify(graph), lambda op, inputs, attrs: not has_rule(op))
    rewrite = functools.partial(_rewrite, length, sorted(filled))
    # One round takes a loop out of the branch that guards it, and the next turns what it gathers into slices.
    for _ in range(3 if any(node.operator is SCAN for node in graph.walk()) else 2):
        graph = simplify(lift_reads(simplify(rebuild(graph, rewrite))))
    return graph


def _rewrite(length: Size, filled: Sequence[str], op: Operator, inputs: Sequence[Value], attrs: Attrs) -> Any:
    for symbol in map(dims.symbol, filled):
        attrs = {name: at_least(attr, symbol, 1) for name, attr in attrs.items()}
    if Trait.JUMPS in op.traits and (known := _decided(op, inputs, filled)) is not None:
        return Trace.active().constant(known)
    if (flag := _flag_from(op, inputs)) is not None:
        (result,) = op.output_types([x.type for x in inputs], attrs)
        if result.shape is not None:
            return Trace.active().lift(ops.full(result.shape, flag, dtype=bool, like=inputs[0]))
    if op.key == "where" and (flag := _flag_in(inputs[0])) is not None:
        (result,), chosen = op.output_types([x.type for x in inputs], attrs), inputs[1 if flag else 2]
        if result.shape is not None:
            return ops.broadcast_to(chosen, result.shape)
    if op.key == "take" and (slices := as_slices(inputs[0], inputs[1], attrs["axis"], length)) is not None:
        return slices
    if op.key == "scatter_nd" and (scattered := along_one_axis(*inputs)) is not None:
        return scattered
    if op.key == "split":
        # Exporters crop with a split. As slices, the parts that nothing reads are dropped.
        spans = itertools.pairwise(itertools.accumulate(attrs["sizes"], initial=0))
        return tuple([ops.slice(inputs[0], *span, axis=attrs["axis"]) for span in spans])
    if op.key == "size_carrier" and (count := _count_in(inputs[0])) is not None and dims.bounds(count)[0] >= 0:
        return ops.zeros((count, 0), dtype="float32", like=inputs[0])
    if "lengths" in attrs.get("given", ()) and op.lengths is not None:
        lengths, steps = op.lengths(inputs, attrs) or (None, None)
        if lengths is not None and steps is not None and _number_in(lengths) == steps:
            given = tuple([name for name in attrs["given"] if name != "lengths"])
            return apply(op, [x for x in inputs if x is not lengths], {**attrs, "given": given})
    return apply(op, inputs, attrs)


def _number_in(x: Value) -> Size | None:
    """The size that every element of `x` holds, if that is known."""
    while (known := entries_of(x)) is None and x.producer is not None and x.producer.op in _KEEP_NUMBERS:
        if x.dtype.kind != "i" or x.dtype.itemsize < 4:
            return None
        x = x.producer.inputs[0]
    sizes: set[Size] = set() if known is None else set(known.flat)
    return sizes.pop() if len(sizes) == 1 else None


def _count_in(x: Value) -> Size | None:
    """The length of a range of floats, which is computed from the range's bounds."""
    node = x.producer
    if node is None or node.op not in ("astype", "ceil", "divide", "maximum") or x.dtype.itemsize < 4:
        return Scalars({}).number(x)
    first, *rest = map(_count_in, node.inputs)
    if first is None or not rest:
        return first
    if rest[0] is None:
        return None
    return quotient(first, rest[0]) if node.op == "divide" else dims.maximum(first, rest[0])


def _flag_in(x: Value) -> bool | None:
    """The truth value that every element of a mask holds, if that is known."""
    data = (x.producer.inputs[0] if x.producer is not None and x.producer.op == "full" else x).constant
    return bool(data.all()) if data is not None and data.dtype == bool and data.all() == data.any() else None


def _flag_from(op: Operator, inputs: Sequence[Value]) -> bool | None:
    """The same for a call's result. A loop that is exported without lengths may still compute masks for them."""
    if op.key == "greater_equal":
        counts, least = inputs
        while counts.producer is not None and counts.producer.op in ("broadcast_to", "reshape"):
            counts = counts.producer.inputs[0]
        counts_up = counts.producer is not None and counts.producer.op == "arange"
        return True if counts_up and least.constant is not None and (least.constant <= 0).all() else None
    flags = [_flag_in(x) for x in inputs if x.dtype == bool and 0 not in (x.shape or ())]
    if not flags or None in flags or op.multiple:
        return None
    if op.key.startswith("logical_") and len(flags) == len(inputs):
        return bool(op.reference(*map(np.array, flags)))
    return flags[0] if Trait.MOVES in op.traits and op.key != "where" and len(set(flags)) == 1 else None


def _decided(op: Operator, inputs: Sequence[Value], filled: Sequence[str]) -> Array | None:
    """A comparison of sizes whose result is the same for all signals that are not empty."""
    if op.fold is None or any(x.shape != () for x in inputs):
        return None
    sizes, positive = tuple(map(_number_in, inputs)), {name: dims.symbol(name) + 1 for name in filled}
    if all(size is not None for size in sizes):
        with contextlib.suppress(UndecidableError):
            result = op.fold(*[np.array([size], object) for size in dims.substitute(sizes, positive)])
            return np.array(result[0]) if isinstance(result[0], bool) else None
    return None
