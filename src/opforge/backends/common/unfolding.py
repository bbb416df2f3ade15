"""Writing large folded constants as the calls that made them, which a runtime folds again when it loads the file.

MatMul(x, <float32[1024, 256]>)    becomes    MatMul(x, Mul(Cast(<int8[1024, 256]>), <float32[256]>))
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from opforge.backends.common.calls import Lowered, TargetCall
from opforge.backends.common.lowering import Target, Translation
from opforge.core.graph import Value
from opforge.core.recipes import Recipe, Step
from opforge.core.types import Array
from opforge.ops.quantized.linear import BYTES, WIDEN

# The operands may take this share of their results' bytes. They must save so many in the model, and for each call.
_MOST_SHARE, _LEAST_SAVING, _BYTES_PER_STEP = 0.6, 1 << 14, 1 << 9


def unfolded(lowered: Lowered, target: Target) -> Lowered:
    """A constant whose recipe the target cannot follow stays as it is."""
    nested = [x for call in lowered.walk() for x in call.attributes.values() if isinstance(x, Lowered)]
    read = [x for each in (lowered, *nested) for x in _read(each)]
    groups = _sharing_operands({x: x.recipe for x in read if x.recipe is not None})
    paying = [group for group in groups if _saving(group)]
    return _unfolded(lowered, paying, target) if sum(map(_saving, paying)) >= _LEAST_SAVING else lowered


def _read(lowered: Lowered) -> list[Value]:
    return [*[x for call in lowered.calls for x in call.inputs if x is not None], *lowered.outputs]


def _unfolded(lowered: Lowered, groups: Sequence[dict[Value, Recipe]], target: Target) -> Lowered:
    read = set(_read(lowered))
    calls: list[TargetCall] = []
    computed: dict[Any, Value] = {}
    for whole in groups:
        if group := {x: recipe for x, recipe in whole.items() if x in read}:
            translation = Translation(target, None, {})
            part = translation.without_folding(functools.partial(_followed, list(group.values())))
            if not translation.problems:
                calls += part.calls
                computed.update(zip(group, part.outputs, strict=True))
    for call in lowered.calls:
        nested = {key: _unfolded(x, groups, target) for key, x in call.attributes.items() if isinstance(x, Lowered)}
        inputs = tuple([computed.get(x, x) for x in call.inputs])
        calls.append(call._replace(inputs=inputs, attributes=call.attributes | nested))
    return lowered._replace(calls=calls, outputs=[computed.get(y, y) for y in lowered.outputs])


def _arrays(recipe: Recipe) -> dict[int, Array]:
    return {id(x): x for step in recipe.steps() for x in step.operands if not isinstance(x, Recipe)}


def _sharing_operands(recipes: dict[Value, Recipe]) -> list[dict[Value, Recipe]]:
    """The parts of one matrix are each smaller than the bytes that they all come from, so they are judged together."""
    groups: list[tuple[set[int], dict[Value, Recipe]]] = []
    for value, recipe in recipes.items():
        arrays, members = {key for key, x in _arrays(recipe).items() if x.nbytes > _BYTES_PER_STEP}, {value: recipe}
        apart = []
        for other in groups:
            if arrays.isdisjoint(other[0]):
                apart.append(other)
            else:
                arrays, members = arrays | other[0], other[1] | members
        groups = [*apart, (arrays, members)]
    return [members for _, members in groups]


def _saving(group: dict[Value, Recipe]) -> int:
    folded = sum(x.constant.nbytes for x in group if x.constant is not None)
    stored = sum({key: x.nbytes for recipe in group.values() for key, x in _arrays(recipe).items()}.values())
    steps = len({step for recipe in group.values() for step in recipe.steps()})
    return max(folded - stored - _BYTES_PER_STEP * steps, 0) if stored <= _MOST_SHARE * folded else 0


def _followed(recipes: Sequence[Recipe], translation: Translation) -> list[Value]:
    def call(step: Step, operands: list[Any]) -> Any:
        values = [x if isinstance(x, Value) else translation.constant(x, copy=False) for x in operands]
        # A runtime may take a plain cast of bytes as leave to round the other operand of a product.
        if step.operator.key == "astype" and step.attrs["dtype"] == np.float32 and values[0].dtype.name in BYTES:
            return translation.record(WIDEN, values, {})
        return translation.record(step.operator, values, step.attrs)

    done: dict[Step, Any] = {}
    return [recipe.follow(call, done) for recipe in recipes]
