"""Keeping a quantised cell's matrices in int8, although its step multiplies them by their scales."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opforge.ops.recurrent.custom import ROWS
from opforge.ops.recurrent.quantized import Int8, multiplied_weights
from opforge.torch.capture.step import Call, Ref, Step
from opforge.torch.capture.translation import Translation
from opforge.torch.int8_weights import widened

# These leave each row of a matrix with one scale.
_PARTS = ("alias", "detach", "slice", "split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")


class _Unmultiplied(NamedTuple):
    """Factors of one shape, so that a part of their product is the same part of each."""

    values: Tensor
    scales: Tensor
    column_scales: Tensor | None = None

    @property
    def factors(self) -> list[Tensor]:
        return [factor for factor in self if factor is not None]

    def as_int8(self) -> Int8:
        return Int8(self.values, self.scales[:, 0], None if self.column_scales is None else self.column_scales[0])


def int8_values(step: Step) -> frozenset[Ref]:
    return frozenset([call.arguments[0] for call in step.calls if call.origin is widened])


def int8_operands(
    translation: Translation, found: Sequence[Any], int8: frozenset[Ref], x: Tensor, seq_axis: int
) -> list[Any]:
    """`Hoisted.operands`, with an `Int8` for each matrix that reaches the cell's products unchanged."""

    def repeat(call: Call, value_of: Callable[[Ref], Any], *sizes: Any) -> Sequence[Any]:
        operands = list(map(value_of, call.operands))
        if call.name == "mul" and call.operands[0] in int8 and operands[1].dtype == x.dtype == torch.float32:
            matrix, scales = operands
            if isinstance(matrix, _Unmultiplied):
                return [matrix._replace(column_scales=scales.expand_as(matrix.values))]
            return [_Unmultiplied(matrix, scales.expand_as(matrix))]
        if call.name in _PARTS and isinstance(operands[0], _Unmultiplied):
            parts = [call.repeat(lambda _, whole=whole: whole, *sizes) for whole in operands[0].factors]  # type: ignore[misc]
            return list(map(_Unmultiplied, *parts))
        return call.repeat(lambda ref: _multiplied(value_of(ref)), *sizes)

    hoisted, weights = translation.hoisted, translation.weights_from(found, x, {ROWS: x.shape[1 - seq_axis]}, repeat)
    assert hoisted is not None
    prelude, allowed = hoisted.prelude, multiplied_weights(hoisted.cell)
    sources = [
        value.producer.inputs[0] if value.producer and value.producer.op == "identity" else value
        for value in prelude.outputs
    ]
    names = dict(zip(sources, hoisted.cell.weights, strict=False))
    readers = Counter([*sources, *[value for node in prelude.nodes if node.op != "identity" for value in node.inputs]])
    kept = {
        value: weight
        for value, weight in zip(prelude.inputs[2:], weights, strict=True)
        if isinstance(weight, _Unmultiplied) and names.get(value) in allowed and readers[value] == 1
    }
    # The scales stand in for a matrix that is kept, since they have its shape.
    given = [kept[v].scales if v in kept else _multiplied(w) for v, w in zip(prelude.inputs[2:], weights, strict=True)]
    x, *operands = hoisted.operands(x, given, seq_axis)
    pairs = zip(sources, operands, strict=False)
    return [x, *[kept[v].as_int8() if v in kept else operand for v, operand in pairs]]


def _multiplied(x: Any) -> Any:
    return widened(*x) if isinstance(x, _Unmultiplied) else x
