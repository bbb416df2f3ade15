"""Keeping a quantised cell's matrices in int8, although its step multiplies them by their scales.

u, v = split(bytes * scales)    becomes    (u, v), (u_scales, v_scales) = split(bytes), split(scales)
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opforge.compiler.staged.hoisting import Hoisted
from opforge.core.graph import before_identity
from opforge.core.plans import PlanCache
from opforge.core.types import replace_axis
from opforge.ops.recurrent.custom import ROWS
from opforge.ops.recurrent.quantized import multiplied_weights
from opforge.torch.capture.step import AtenCall, Ref
from opforge.torch.capture.translation import Translation
from opforge.torch.int8_weights import Factors, widened

# These leave each row of a matrix with one scale.
_PARTS = ("alias", "detach", "slice", "split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")
_analyses = PlanCache(256)


class _Unmultiplied(NamedTuple):
    """The `translation` that has the factors of each kept matrix among its weights, in place of their product.

    `spans` has the place there of each old weight. `kept` maps the position of a kept one to that in the cell.
    """

    translation: Translation
    spans: list[slice]
    kept: dict[int, int]


def int8_operands(translation: Translation, found: Sequence[Any], x: Tensor, seq_axis: int) -> list[Any] | None:
    """`Hoisted.operands`, with `Factors` for each matrix that reaches the products unchanged. None if none does."""
    key, hoisted = id(translation), translation.hoisted
    assert hoisted is not None
    # The entry holds the translation, so that no other can have its id.
    _, own = _analyses.get(key) or _analyses.keep(key, (translation, _unmultiplied(translation, hoisted)), 0)
    if own is None or x.dtype != torch.float32:
        return None
    flat = own.translation.weights_from(found, x, {ROWS: x.shape[1 - seq_axis]})
    weights: list[Any] = [Factors(*flat[at]) if k in own.kept else flat[at.start] for k, at in enumerate(own.spans)]
    if hoisted.picks is not None and all(k in own.kept or weights[k].dtype == x.dtype for k in hoisted.picks):
        return [x, *[weights[k] for k in hoisted.picks]]
    # The scales stand in for a matrix that is kept, which the prelude does not read.
    given = [w.scales.expand_as(w.values) if k in own.kept else w for k, w in enumerate(weights)]
    operands = hoisted.operands(x, given, seq_axis)
    for k, position in own.kept.items():
        operands[1 + position] = weights[k]
    return operands


def for_direct_call(operands: Sequence[Sequence[Any]]) -> tuple[list[Tensor], Any, Any] | None:
    """`weights`, `int8` and `scaled` for `direct.run_cell`, from each direction's operands. None if those differ."""
    weights, forms = list[Tensor](), set()
    for _, *own in operands:
        int8 = [k for k, weight in enumerate(own) if type(weight) is Factors]
        scaled = [k for k in int8 if own[k].column_scales is not None]
        weights += [weight.values if type(weight) is Factors else weight for weight in own] if int8 else own
        weights += [own[k].column_scales for k in scaled] + [own[k].scales for k in int8]
        forms.add((tuple(int8), tuple(scaled)))
    return (weights, *forms.pop()) if len(forms) == 1 else None


def _unmultiplied(translation: Translation, hoisted: Hoisted) -> _Unmultiplied | None:
    factors: dict[Ref, tuple[Ref, ...]] = {}
    calls, numbers = list(translation.step.calls), itertools.count(-1, -1)
    for call in translation.step.calls:
        if call.origin is widened and call.name == "mul" and call.operands[1].dtype == torch.float32:
            matrix, scales = call.operands
            factors[call.results[0]] = (*factors.get(matrix, (matrix,)), scales)
        elif call.name in _PARTS and (first := call.operands[0]) in factors:
            parts = [_parts(call, factor, position, calls, numbers) for position, factor in enumerate(factors[first])]
            factors.update(zip(call.results, zip(*parts, strict=True), strict=True))
    kept = {k: position for k, position in _only_multiplied(hoisted).items() if translation.weights[k] in factors}
    if not kept:
        return None
    groups = [factors[ref] if k in kept else (ref,) for k, ref in enumerate(translation.weights)]
    weights = tuple(itertools.chain(*groups))
    step = translation.step._replace(calls=tuple(calls)).only_for(weights, [call for call in calls if not call.results])
    spans = [slice(*pair) for pair in itertools.pairwise(itertools.accumulate(map(len, groups), initial=0))]
    return _Unmultiplied(translation._replace(step=step, weights=weights), spans, kept)


def _parts(call: AtenCall, factor: Ref, position: int, calls: list[AtenCall], numbers: Iterator[int]) -> Sequence[Ref]:
    """The parts of one of a matrix's `Factors`, from a copy of the call that is added to `calls`.

    Scales are cut only along the axis that they lie on. Expanded to the matrix, an exporter would store them so.
    """
    axis = (call.argument("dim") or 0) % 2
    if position not in (0, 1 + axis):
        return [factor] * len(call.results)
    shapes = [replace_axis(factor.shape, axis, part.shape[axis]) for part in call.results]
    results = tuple([Ref(next(numbers), shape, factor.dtype) for shape in shapes])
    calls.append(call._replace(arguments=(factor, *call.arguments[1:]), results=results))
    return results


def _only_multiplied(hoisted: Hoisted) -> dict[int, int]:
    """For each weight of the step that only the cell's products read, its position among the cell's own weights."""
    prelude, allowed = hoisted.prelude, multiplied_weights(hoisted.cell)
    sources = [before_identity(y) for y in prelude.outputs]
    readers = Counter([*sources, *[value for node in prelude.nodes if node.op != "identity" for value in node.inputs]])
    places = {x: k for k, (x, name) in enumerate(zip(sources, hoisted.cell.weights, strict=False)) if name in allowed}
    return {k: places[x] for k, x in enumerate(prelude.inputs[2:]) if x in places and readers[x] == 1}
