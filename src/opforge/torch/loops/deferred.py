"""Elementwise work whose result is far larger than its operands, and which a loop only reads step by step.

    decay = exp(rate[:, None] * dt[..., None]);  decay[:, t]   ->   exp(rate * dt[t, ..., None])

A `Deferred` holds the expression. Indexing it indexes the operands, so the whole result exists only if other code asks.
"""

import contextlib
import functools
import math
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opforge.arrays.torch import internals, modes

_POINTWISE = ("abs", "add", "clamp", "cos", "div", "exp", "expm1", "log", "log1p", "maximum", "minimum", "mul", "neg")
_POINTWISE += ("pow", "reciprocal", "relu", "rsqrt", "sigmoid", "sin", "sqrt", "square", "sub", "tanh")  # type: ignore[assignment]
_ACTIVATIONS = ("gelu", "logsigmoid", "relu", "sigmoid", "silu", "softplus", "tanh")
_FUNCTIONS = {getattr(owner, name) for owner in (torch, Tensor) for name in _POINTWISE}
_FUNCTIONS |= {getattr(functional, name) for name in _ACTIVATIONS}
CASTS = ("contiguous", "double", "float", "to", "type")
VIEWS = ("movedim", "permute", "transpose", "unsqueeze")
# The calls that may give a `Deferred`, and the attributes that a `Deferred` answers without being computed.
NAMES = (*_POINTWISE, *_ACTIVATIONS, *CASTS, *VIEWS, "einsum")
PROPERTIES = ("device", "dim", "dtype", "ndim", "new_empty", "new_full", "new_ones", "new_zeros", "shape", "size")

# The operands are copied, since the function may change them before the loop. That pays only where they are small.
_GROWTH, _FEWEST_ELEMENTS = 3, 1 << 14
_MOST_CALLS = 32
# A loop that takes more slices than this runs as written, and is quicker on the whole result.
_MOST_SLICES = 16
_NUMBERS = (int, float)


class Deferred:
    """`function(*arguments)`, not yet computed. Each argument is a number, or a tensor or `Deferred` of this rank."""

    def __init__(self, function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        self.function, self.arguments, self.keywords = function, arguments, keywords
        operands = [item for item in arguments if not isinstance(item, _NUMBERS)]
        self.shape = torch.Size(_broadcast([x.shape for x in operands]))
        self.dtype, self.device, self.ndim = operands[0].dtype, operands[0].device, len(self.shape)
        self.calls: int = 1 + sum(x.calls for x in operands if isinstance(x, Deferred))
        self.has_gradient = torch.is_grad_enabled()
        self._value: Tensor | None = None
        self._slices: list[tuple[Any, Tensor, int]] = []

    def __len__(self) -> int:
        return self.shape[0]

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def __getattr__(self, name: str) -> Any:
        if name not in PROPERTIES:
            raise AttributeError(name)
        return getattr(torch.empty(0, dtype=self.dtype, device=self.device), name)

    def __getitem__(self, key: Any) -> Any:
        if not _is_basic(key):
            return self.real()[key]
        if torch.compiler.is_dynamo_compiling():
            return read_only(self._computed(key))
        if self.settled() is not self or len(self._slices) >= _MOST_SLICES:
            return self.real()[key]
        with recording(torch.is_grad_enabled()), internals.without_autocast():
            part = self._computed(key)
        self._slices.append((key, part, internals.version_of(part)))
        return part

    def real(self) -> Tensor:
        if torch.compiler.is_dynamo_compiling():
            return read_only(self._computed(()))
        if self._value is None:
            with recording(self.has_gradient), internals.without_autocast():
                self._value = self._computed(())
                for key, part in self._written():
                    self._value[key] = part
                # The slices that were handed out now become real views of the result.
                for key, part, _ in self._slices if modes.is_eager([self._value]) else ():
                    part.data = self._value.detach()[key]
        return self._value

    def settled(self) -> "Deferred | Tensor":
        """The computed tensor, if it exists or a slice has been written to. Otherwise this object."""
        return self if self._value is None and not self._written() else self.real()

    def slices(self) -> list[Tensor]:
        """The slices that were handed out, and are not yet views of the result."""
        return [part for _, part, _ in self._slices if self._value is None]

    def viewed(self, view: Callable[[Tensor], Tensor]) -> "Deferred":
        parts = [
            x if isinstance(x, _NUMBERS) else x.viewed(view) if isinstance(x, Deferred) else view(x)
            for x in self.arguments
        ]
        return Deferred(self.function, parts, self.keywords)

    def _written(self) -> list[tuple[Any, Tensor]]:
        return [(key, part) for key, part, version in self._slices if internals.version_of(part) != version]

    def _computed(self, key: Any) -> Tensor:
        parts = [
            x
            if isinstance(x, _NUMBERS)
            else x._computed(self._key_for(x, key))
            if isinstance(x, Deferred)
            else x[self._key_for(x, key)]
            for x in self.arguments
        ]
        result: Tensor = self.function(*parts, **self.keywords)
        return result

    def _key_for(self, x: Any, key: Any) -> tuple[Any, ...]:
        """The index into the operand `x` that matches `key`. Along an axis that is broadcast, `x` has one entry."""
        items, axis, found = key if isinstance(key, tuple) else (key,), 0, []
        for item in items:
            if item is ...:
                axis += self.ndim - len([own for own in items if own is not None and own is not ...])
            elif item is not None:
                if x.shape[axis] == 1 and self.shape[axis] != 1:
                    item = slice(None) if isinstance(item, slice) else 0
                axis += 1
            found.append(item)
        return tuple(found)


@contextlib.contextmanager
def recording(has_gradient: bool) -> Iterator[None]:
    """Set the gradient mode and leave inference mode, in which a tensor does not count the writes to it."""
    with torch.inference_mode(False), torch.set_grad_enabled(has_gradient):
        yield


def read_only(x: Tensor) -> Tensor:
    """For a trace: `x` stands for a part of another tensor, which a write to `x` would not reach."""
    from opforge.torch.capture import written

    return written.read_only(x)


def _is_basic(key: Any) -> bool:
    items = key if isinstance(key, tuple) else (key,)
    others = [x for x in items if not (x is None or x is ... or isinstance(x, (int, slice, torch.SymInt)))]
    return not others and not [x for x in items if isinstance(x, bool)]


def _broadcast(shapes: Sequence[Sequence[Any]]) -> list[Any]:
    """The broadcast shape. A mismatch raises, so that the operator runs at once and gives its own error."""
    found = []
    for sizes in zip(*shapes, strict=True):
        wide = [size for size in sizes if not (isinstance(size, int) and size == 1)] or [1]
        if any(size != wide[0] for size in wide[1:]):
            raise _Mismatch
        found.append(wide[0])
    return found


class _Mismatch(Exception):
    pass


def _elements(shape: Sequence[Any]) -> int:
    return math.prod(map(internals.hint_of, shape))


class Copies:
    """Recent copies of operands. A tensor in two expressions is copied once, and so stays one sequence of the loop."""

    def __init__(self) -> None:
        self._last: list[tuple[Any, Any, Any]] = []

    def of(self, x: Tensor) -> Tensor:
        if x.is_inference() or not modes.is_eager([x]):
            return x.clone()
        base, mark = (
            internals.base_of(x),
            (internals.version_of(x), x.shape, x.stride(), x.storage_offset(), x.grad_fn is None),
        )
        for source, own, kept in self._last:
            if source() is base and own == mark and (found := kept()) is not None:
                return found  # type: ignore[no-any-return]
        copy = x.clone()
        self._last = [(weakref.ref(base), mark, weakref.ref(copy)), *self._last[:_MOST_CALLS]]
        return copy


def deferred_call(
    function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any], copies: Copies
) -> Deferred | None:
    """The call as a `Deferred`, or None if it is to be made now."""
    if function is torch.einsum and arguments and not keywords:
        return _outer_product(copies, *arguments)
    name = getattr(function, "__name__", "")
    if arguments and isinstance(first := arguments[0], Deferred) and first.settled() is first:
        if function is Tensor.contiguous and len(arguments) == 1 and not keywords:
            return Deferred(function, [first], {})
        if name in CASTS and all(isinstance(x, torch.dtype) for x in arguments[1:]) and not keywords:
            return (
                first if getattr(function(first.new_empty(0), *arguments[1:]), "dtype", None) == first.dtype else None
            )
        if name in VIEWS and function in (getattr(torch, name), getattr(Tensor, name)):
            return first.viewed(lambda x: function(x, *arguments[1:], **keywords))
    is_pointwise = function in _FUNCTIONS if name in NAMES else False
    if not is_pointwise or "inplace" in keywords or not all(isinstance(x, _NUMBERS) for x in keywords.values()):
        return None
    # An activation's second argument may be `inplace`.
    return None if any(x is True for x in arguments) else pointwise(function, arguments, keywords, copies)


def pointwise(function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any], copies: Copies) -> Deferred | None:
    arguments = [x.settled() if isinstance(x, Deferred) else x for x in arguments]
    operands = [x for x in arguments if not isinstance(x, _NUMBERS)]
    lazy = [x for x in operands if isinstance(x, Deferred)]
    if (len(operands) < 2 and not lazy) or sum(x.calls for x in lazy) >= _MOST_CALLS or internals.in_any_autocast():
        return None
    if not all(isinstance(x, Deferred) or (isinstance(x, Tensor) and is_plain(x)) for x in operands):
        return None
    if len({(x.dtype, x.device) for x in operands}) > 1 or not operands[0].dtype.is_floating_point:
        return None
    rank = max(x.ndim for x in operands)
    try:
        count = _elements(_broadcast([(*[1] * (rank - x.ndim), *x.shape) for x in operands]))
    except _Mismatch:
        return None
    if count < _FEWEST_ELEMENTS or any(x.has_gradient != torch.is_grad_enabled() for x in lazy):
        return None
    if any(_GROWTH * _elements(x.shape) > count for x in operands if isinstance(x, Tensor)):
        return None

    def aligned(x: Any) -> Any:
        widen = operator.itemgetter((None,) * (rank - x.ndim))
        return (x if x.ndim == rank else x.viewed(widen)) if isinstance(x, Deferred) else copies.of(widen(x))

    return Deferred(function, [x if isinstance(x, _NUMBERS) else aligned(x) for x in arguments], keywords)


def is_plain(x: Tensor) -> bool:
    """A subclass may give indexing a meaning of its own."""
    return type(x).__name__ in ("FakeTensor", "Parameter", "Tensor") and x.layout == torch.strided and not x.is_nested


def _outer_product(copies: Copies, equation: Any, *operands: Any) -> Deferred | None:
    """An `einsum` that sums over nothing."""
    inputs, _, output = equation.replace(" ", "").partition("->") if isinstance(equation, str) else ("", "", "")
    terms = inputs.split(",")
    if len(terms) != len(operands) or set("".join(terms)) != set(output) or len(set(output)) != len(output):
        return None
    factors = []
    for term, x in zip(terms, operands, strict=True):
        if not (isinstance(x, Tensor) and term.isalpha() and len(set(term)) == len(term) == x.ndim):
            return None
        ordered = x.permute([term.index(letter) for letter in output if letter in term])
        factors.append(ordered[tuple([slice(None) if letter in term else None for letter in output])])
    return pointwise(_product, factors, {}, copies)


def _product(*factors: Tensor) -> Tensor:
    return functools.reduce(operator.mul, factors)
