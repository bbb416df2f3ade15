"""The record that defines an operator, and the registry of records."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from numbers import Number
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opforge.core.dims import is_foreign
from opforge.core.errors import ArgumentError, DTypeError, OpforgeError
from opforge.core.types import Array, Tensor, TensorType

Attrs: TypeAlias = Mapping[str, Any]


def exact_key(attr: Any) -> Any:
    """An attribute as a key that tells apart what `==` does not: 1, 1.0 and True, or 0.0 and -0.0."""
    if isinstance(attr, tuple):
        return type(attr), *[item if type(item) is int else exact_key(item) for item in attr]
    if isinstance(attr, frozenset):
        return frozenset(map(exact_key, attr))
    if type(attr) is not int and isinstance(attr, Number | np.generic):
        return type(attr), repr(attr)
    if is_dataclass(attr) and not isinstance(attr, type) and "__eq__" in vars(type(attr)):
        parts = [getattr(attr, part.name) for part in fields(attr) if part.compare]
        return attr, *[exact_key(part) for part in parts if isinstance(part, Hashable)]
    return attr


class Sample:
    """One call of an operator's public function, for the generic tests.

    Positional arguments are NumPy arrays. A bad input gives `error`, its exception type, and `match`, a fragment of
    the message. `smooth=False` marks a sample at which finite differences say nothing about the gradient.
    """

    def __init__(
        self,
        *inputs: Array,
        error: type[Exception] | None = None,
        match: str = "",
        smooth: bool = True,
        **keywords: Any,
    ) -> None:
        self.inputs, self.keywords = inputs, keywords
        self.error, self.match, self.smooth = error, match, smooth

    def __repr__(self) -> str:
        types = [f"{x.dtype}{list(x.shape)}" for x in self.inputs]
        return f"Sample({', '.join([*types, *(f'{key}={value!r}' for key, value in self.keywords.items())])})"


class Backward(NamedTuple):
    """What a gradient rule is given. An input or output that was not saved has only `.dtype` and `.shape`."""

    cotangents: tuple[Tensor, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    wanted: tuple[bool, ...]

    @property
    def cotangent(self) -> Tensor:
        return self.cotangents[0]


class Gradient(NamedTuple):
    """A vector-Jacobian product written in opforge's operators. Complex rules do not conjugate.

    `rule(backward, **attrs)` returns one gradient or None per input. `inputs` and `outputs` are the positions whose
    data the rule reads; None means all of them. With `takes_none`, the cotangent of an unused output may be None in
    place of zeros.

    `forward` is an operator to run in place of the original while differentiating. It has one more output, the
    *saved values*, which the backward pass reads. They have no cotangent and are always kept.
    `in_saved` names inputs whose data the rule takes from the saved values, so that they need no defensive copy.
    """

    rule: Callable[..., Sequence[Tensor | None]]
    inputs: tuple[int, ...] | None = None
    outputs: tuple[int, ...] | None = None
    forward: Operator | None = None
    in_saved: tuple[int, ...] = ()
    takes_none: bool = False


class Trait(enum.Flag):
    """Facts about an operator's mathematics, from which passes and backends work out how to treat it."""

    NONE = 0
    # Every element of the result is a copy of an operand's, so the dtype does not matter.
    MOVES = enum.auto()
    # Arithmetic that can give exact operands an exact result.
    KEEPS_EXACT = enum.auto()
    # The last bit of an operand can change the result altogether.
    JUMPS = enum.auto()
    # Elementwise arithmetic whose integer result can overflow.
    WRAPS = enum.auto()
    # It sums or multiplies many terms. The same call on their magnitudes bounds every partial result.
    ACCUMULATES = enum.auto()
    # It finds the largest or smallest of many elements.
    RANKS = enum.auto()
    # An integer quotient or remainder.
    DIVIDES = enum.auto()
    # It would take the upper half of uint64 for negative numbers, if it were given the same bits as int64.
    READS_SIGN = enum.auto()
    # A convolution or matrix product.
    LAYER = enum.auto()
    # A runtime can merge it into the layer before it.
    FUSIBLE = enum.auto()
    # Equal calls give different results. A node is never folded, merged with another or moved out of a loop.
    RANDOM = enum.auto()
    # It reads 8-bit weights, which files keep as they are. The native backend decomposes it, and so widens them once.
    QUANTIZED = enum.auto()
    # Each element of the result depends only on the operands' elements at its place, after broadcasting.
    ELEMENTWISE = enum.auto()


@dataclass(frozen=True, eq=False, repr=False, slots=True, weakref_slot=True)
class Operator:
    """Everything that defines one operator. Each rule takes tensors by position and attributes by keyword.

    Call the record to apply it. Attributes must be hashable, and may hold symbolic dims inside tuples.
    """

    name: str
    # Input types to the output's type. The only place where shapes and dtypes are checked.
    infer: Callable[..., Any]
    # Plain NumPy. It must not write to its inputs.
    reference: Callable[..., Any]
    # Input names for messages, or a function from the attributes to them.
    inputs: tuple[str, ...] | Callable[[Attrs], Sequence[str]] = ()
    # Raises on bad NumPy data, such as an index out of range, before anything runs.
    check_values: Callable[..., None] | None = None
    # Without one, the decomposition is differentiated.
    gradient: Gradient | None = None
    # The same result from simpler operators; NotImplemented for a call that is already as simple as it gets.
    decompose: Callable[..., Any] | None = None
    samples: Callable[[], Iterable[Sample]] = tuple
    # What the samples are passed to; the record itself by default.
    function: Callable[..., Any] | None = None
    # "module:function" of a CPU kernel's planner, imported on first use. See `core.plans`.
    kernel: str | None = None
    # Whether the rules return a tuple of outputs.
    multiple: bool = False
    # Whether the result may share memory with an input.
    view: bool = False
    # Whether its time or scratch memory can far exceed the size of its tensors. Such a node is never folded.
    costly: bool = False
    # Names of inputs that may be host arrays whatever library the others come from: lengths and indices.
    host_inputs: tuple[str, ...] = ()
    # `(inputs, attrs)` to `(lengths, size of their axis)` or None, so that passes and backends can keep the check.
    lengths: Callable[[Sequence[Tensor], Attrs], tuple[Tensor, Any] | None] | None = None
    # The reference for small object arrays of dims, which turns shape arithmetic into symbolic sizes.
    fold: Callable[..., Any] | None = None
    # `(input types, output types, attrs)` to the attributes to store in a graph, with what inference found filled in.
    settle: Callable[[Sequence[TensorType], Sequence[TensorType], Attrs], Attrs] | None = None
    # The name in messages, where this record is a variant of a public operator.
    title: str | None = None
    traits: Trait = Trait.NONE
    # Whether the rules are opforge's. Our functions give each attribute one type; a user's may pass 2, and then 2.0.
    built_in: bool = field(init=False)

    def __post_init__(self) -> None:
        homes = [str(getattr(rule, "__module__", "numpy")).partition(".")[0] for rule in (self.infer, self.reference)]
        object.__setattr__(self, "built_in", homes[0] == "opforge" and homes[1] in ("opforge", "numpy"))

    def __call__(self, *inputs: Tensor, **attrs: Any) -> Any:
        from opforge.core.dispatch import apply

        for key, attr in attrs.items():
            try:
                # PyTorch's symbolic sizes have no hash, and never reach a cache.
                hash(tuple([item for item in (attr if type(attr) is tuple else (attr,)) if not is_foreign(item)]))
            except TypeError:
                problem = f"{key} must be hashable, got {type(attr).__name__}; use a tuple, or pass it as an input"
                raise DTypeError(f"{self.label}: {problem}") from None
        return apply(self, inputs, attrs)

    def __repr__(self) -> str:
        return f"<operator {self.name}>"

    @property
    def label(self) -> str:
        return self.title or self.name

    @property
    def key(self) -> str:
        """The name that passes file rules under. An unregistered operator may share a name with ours, not its rules."""
        return self.name if _operators.get(self.name, self) is self else f"user.{self.name}"

    def exact_attrs(self, attrs: Attrs) -> Any:
        """What a cache's key needs besides the attributes, to tell apart those that are merely equal."""
        return None if self.built_in else exact_key(tuple(attrs.items()))

    def input_names(self, attrs: Attrs, count: int) -> list[str]:
        names = list(self.inputs(attrs) if callable(self.inputs) else self.inputs)
        return names[:count] + [f"input {position}" for position in range(len(names), count)]

    def host_positions(self, attrs: Attrs, count: int) -> list[int]:
        names = self.input_names(attrs, count) if self.host_inputs else ()
        return [position for position, name in enumerate(names) if name in self.host_inputs]

    def leading_position(self, attrs: Attrs, count: int) -> int:
        """The first input that is not lengths or indices. It decides the library and the device."""
        if self.host_inputs:
            names = self.inputs(attrs) if callable(self.inputs) else self.inputs
            for position in range(count):
                if position >= len(names) or names[position] not in self.host_inputs:
                    return position
        return 0

    def pack(self, outputs: Sequence[Any]) -> Any:
        """A sequence of outputs in the form that this operator's rules return."""
        return tuple(outputs) if self.multiple else outputs[0]

    def unpack(self, result: Any) -> tuple[Any, ...]:
        return tuple(result) if self.multiple else (result,)

    def output_types(self, types: Sequence[TensorType], attrs: Attrs) -> tuple[TensorType, ...]:
        """Run inference, adding the operator and its input types to any error."""
        try:
            return self.unpack(self.infer(*types, **attrs))
        except OpforgeError as error:
            raise type(error)(self.explain(str(error), types, attrs)) from None

    def explain(self, problem: str, types: Sequence[TensorType], attrs: Attrs) -> str:
        shown = types[:10]
        described = [f"{name} is {t}" for name, t in zip(self.input_names(attrs, len(shown)), shown, strict=True)]
        return f"{self.label}: {problem}" + (f" ({', '.join(described)})" if described else "")


_operators: dict[str, Operator] = {}
registry: Mapping[str, Operator] = MappingProxyType(_operators)


def register(op: Operator) -> Operator:
    """Add an operator to the registry, which the generic tests and the support table walk."""
    if _operators.setdefault(op.name, op) is not op:
        raise ArgumentError(f"register: an operator named {op.name!r} already exists")
    return op
