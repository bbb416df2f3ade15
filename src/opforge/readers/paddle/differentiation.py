"""Paddle's `_grad` operators from our gradient rules: each is the pullback of the function of its forward operator."""

from collections.abc import Mapping, Sequence
from typing import Any

from opforge import ops
from opforge.core.dtypes import is_inexact
from opforge.core.errors import ModelError
from opforge.core.tape import linearize
from opforge.core.types import Tensor
from opforge.readers.paddle.table import GRAD, Rule


def as_list(item: Any) -> list[Any]:
    return item if isinstance(item, list) else [item]


def call(rule: Rule, arguments: Mapping[str, Any]) -> dict[str, list[Tensor]]:
    """The results that the rule's function computes, by slot."""
    returned = rule.function(**arguments)
    items = returned if isinstance(returned, tuple) else (returned,)
    return {slot: as_list(item) for slot, item in zip(rule.results, items, strict=False) if item is not None}


class Linearized:
    """A forward operator's `results`, with the means to pull cotangents of them back to its operands."""

    def __init__(self, rule: Rule, arguments: Mapping[str, Any]) -> None:
        self.rule = rule
        varied = [p for p in rule.parameters if p.differentiable and p.name in arguments]
        self._operands = {p.sources[0] + GRAD: as_list(arguments[p.name]) for p in varied}
        tracked: dict[str, list[Tensor]] = {}

        def flat(*tensors: Tensor) -> list[Tensor]:
            given = dict(arguments)
            for parameter, items in zip(varied, _regroup(self._operands, tensors).values(), strict=True):
                given[parameter.name] = items if isinstance(arguments[parameter.name], list) else items[0]
            tracked.update(call(rule, given))
            return _flatten(tracked)

        inputs = _flatten(self._operands)
        outputs, self._pullback = linearize(flat, inputs, [is_inexact(x.dtype) for x in inputs])
        self.results = _regroup(tracked, outputs)

    def pull(self, cotangents: Mapping[str, Sequence[Tensor | None]]) -> dict[str, list[Tensor]]:
        """The operands' gradients by slot, for cotangents by the slot of their result. What is left out is zero."""
        if not cotangents.keys() <= self.results.keys():
            raise ModelError(f"a gradient of {', '.join(sorted(cotangents.keys() - self.results))} is not supported")
        seeds = []
        for slot, results in self.results.items():
            for y, g in zip(results, cotangents.get(slot, [None] * len(results)), strict=True):
                seeds.append(g if g is None or g.shape == y.shape else ops.reshape(g, y.shape, allowzero=True))
        return _regroup(self._operands, self._pullback(seeds))


def _flatten(groups: Mapping[str, list[Tensor]]) -> list[Tensor]:
    return [x for items in groups.values() for x in items]


def _regroup(like: Mapping[str, list[Tensor]], flat: Sequence[Tensor]) -> dict[str, list[Tensor]]:
    remaining = iter(flat)
    return {slot: [next(remaining) for _ in items] for slot, items in like.items()}
