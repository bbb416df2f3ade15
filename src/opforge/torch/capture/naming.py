"""References for the fake tensors and symbolic numbers of a step, and our own names for its symbolic sizes.

A size can stay symbolic if it is an axis of an input or a leaf, or a polynomial in such sizes. Any other is fixed.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sympy  # type: ignore[import-untyped]
import torch
from torch import Tensor

from opforge.arrays.torch import internals
from opforge.core import dims
from opforge.ops.recurrent.custom import ROWS
from opforge.torch.capture.step import AtenCall, Backward, Ref

_DTYPES = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_SIZE_ARGUMENT = re.compile(r"SymInt\S* (\w+)")


class Freedom(NamedTuple):
    """What may change between loops: the first size of the first input, the other sizes, and Python numbers."""

    rows: bool = True
    others: bool = True
    numbers: bool = True


class Names:
    """`fixed` has Dynamo's symbolic value for each expression whose present value has been taken.

    The symbols in `moving` change from step to step. What follows from them is always data.
    """

    def __init__(
        self,
        shape_env: Any,
        given: Sequence[Tensor],
        aliases: Mapping[int, tuple[Tensor, Tensor]],
        freedom: Freedom,
        fixed: Mapping[Any, Any],
        moving: set[Any],
    ) -> None:
        self._moving = moving
        self._shape_env, self._aliases, self._freedom, self.fixed = shape_env, aliases, freedom, dict(fixed)
        self._tensors: dict[int, Ref] = {}
        self.numbers: dict[Any, Ref] = {}
        # For the expression of each named size, a symbol that has its name.
        self._named: dict[Any, Any] = {}
        self._sizes: dict[Any, dims.Size] = {}
        sizes = [self._expression(size) for x in given for size in x.shape]
        others = sorted(sizes[1:], key=lambda size: not size.is_Symbol) * freedom.others
        for position, size in enumerate(sizes[:1] + others if freedom.rows else []):
            if size.free_symbols and self._in_named_sizes(size) is None:
                self._named[size] = sympy.Symbol(f"?size_{len(self._named)}" if position else ROWS)

    def call(self, call: AtenCall) -> AtenCall:
        results = self.describe(call.results)
        if (rule := call.backward) is not None:
            rule = Backward(
                self.describe(rule.cotangents), tuple(map(self.call, rule.calls)), self.describe(rule.gradients)
            )
            return call._replace(
                arguments=(*self.describe(call.arguments), rule.residuals), results=results, backward=rule
            )
        schema = internals.schema_of(call.function)
        # The index of `select` may change between loops without changing a shape.
        moves = call.name == "select" or (call.name == "slice" and any(map(self._counts, call.arguments)))
        sized = () if moves else _SIZE_ARGUMENT.findall(str(schema))
        pairs = zip(schema.arguments, call.arguments, strict=False)
        arguments = [self.describe(item, argument.name in sized) for argument, item in pairs]
        keywords = [(name, self.describe(item, name in sized)) for name, item in call.keywords]
        return call._replace(arguments=tuple(arguments), keywords=tuple(keywords), results=results)

    def describe(self, item: Any, is_size: bool = False) -> Any:
        if isinstance(item, Tensor):
            while id(item) in self._aliases:
                item = self._aliases[id(item)][1]
            if id(item) not in self._tensors:
                self._tensors[id(item)] = self._new(self.describe(item.shape, True), item.dtype)
            return self._tensors[id(item)]
        if isinstance(item, list | tuple):
            return tuple([self.describe(part, is_size) for part in item])
        if not isinstance(item, SYMBOLIC):
            return item
        return self._size(item) if is_size else self._number(item)

    def _counts(self, item: Any) -> bool:
        return isinstance(item, SYMBOLIC) and not self._moving.isdisjoint(item.node.expr.free_symbols)

    def _expression(self, size: Any) -> Any:
        if isinstance(size, int):
            return sympy.Integer(size)
        value = size.node.expr
        return value.subs({symbol: self.fixed[symbol].node.hint for symbol in value.free_symbols & self.fixed.keys()})

    def _size(self, size: Any) -> dims.Size:
        key = size.node.expr
        while key not in self._sizes:
            value = self._expression(size)
            if (found := self._in_named_sizes(value)) is not None:
                self._sizes[key] = found
                break
            for symbol in value.free_symbols - self._named.keys() or value.free_symbols:
                if (number := self._shape_env.create_symintnode(symbol, hint=None)).node.hint is None:
                    # It depends on data, which the step is refused for.
                    return dims.symbol(f"?{symbol}")
                self.fixed[symbol] = number
        return self._sizes[key]

    def _in_named_sizes(self, size: Any) -> dims.Size | None:
        return int(size) if size.is_Integer else _polynomial(size.subs(self._named).expand())

    def _number(self, number: Any) -> Any:
        value = number.node.expr
        if not value.free_symbols:
            return number.node.pytype(number)
        if not self._counts(number) and (not self._freedom.numbers or isinstance(number, torch.SymBool)):
            self.fixed["number", value] = number
            return number.node.pytype(number.node.hint)
        if value not in self.numbers:
            self.numbers[value] = self._new((), _DTYPES[type(number)])
        return self.numbers[value]

    def _new(self, shape: tuple[dims.Size, ...], dtype: torch.dtype) -> Ref:
        return Ref(len(self._tensors) + len(self.numbers), shape, dtype)


def _polynomial(value: Any) -> dims.Size | None:
    """None unless it has whole coefficients, and only symbols of ours."""
    if value.is_Integer:
        return int(value)
    if value.is_Symbol:
        return dims.symbol(value.name) if dims.is_anonymous(value.name) else None
    is_power = value.is_Pow and value.exp.is_Integer and value.exp > 0
    if not (value.is_Add or value.is_Mul or is_power):
        return None
    parts: list[Any] = list(map(_polynomial, [value.base] * int(value.exp) if is_power else value.args))
    if any(part is None for part in parts):
        return None
    return dims.total(parts) if value.is_Add else dims.product(parts)
