"""The factory behind operators that apply one expression to each element."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from opforge.core import dtypes
from opforge.core.dispatch import apply
from opforge.core.errors import DTypeError, ShapeError
from opforge.core.operator import Backward, Gradient, Operator, Sample, Trait, register
from opforge.core.types import Tensor, TensorType, as_float, broadcast_shapes
from opforge.ops.broadcasting import sum_like
from opforge.ops.operands import promote
from opforge.ops.sampling import strided, values

Unary = Callable[[Tensor], Tensor]
Binary = Callable[[Tensor, Tensor], Tensor]


def elementwise(
    name: str,
    doc: str,
    reference: Callable[..., Any],
    accepts: tuple[str, ...],
    partials: Sequence[Callable[..., Tensor]] = (),
    *,
    reads: str = "",
    arity: int = 1,
    result: str | None = None,
    decompose: Callable[..., Tensor] | None = None,
    fold: Callable[..., Any] | None = None,
    domain: tuple[float, float] = (-2.0, 2.0),
    traits: Trait = Trait.NONE,
    parameters: Mapping[str, float] | None = None,
) -> Callable[..., Tensor]:
    """Register an operator whose inputs share a dtype and broadcast, and return its public function.

    `partials[i](g, *inputs, y)` is the gradient of input `i` for cotangent `g` and output `y`. `reads` has an "x" if
    they read the inputs and a "y" if they read the output. `domain` bounds the samples. `parameters` are float
    attributes with their defaults, for an operator that is differentiated through its decomposition.
    """
    names = ("x",) if arity == 1 else ("x1", "x2")
    inexact = "int64" not in accepts and "float64" in accepts

    def plain(*operands: Tensor) -> Tensor:
        if len(operands) != arity:
            raise DTypeError(f"{name}: takes {arity} argument(s), got {len(operands)}")
        return apply(op, promote(name, *operands, inexact=inexact), {})

    def with_parameters(x: Tensor, **given: float) -> Tensor:
        attrs = {key: as_float(name, key, given.get(key, default)) for key, default in (parameters or {}).items()}
        return apply(op, promote(name, x, inexact=inexact), attrs)

    function: Callable[..., Tensor] = with_parameters if parameters else plain

    def infer(*types: TensorType, **attrs: float) -> TensorType:
        dtype = dtypes.require_same_dtype(**{argument: t.dtype for argument, t in zip(names, types, strict=True)})
        dtypes.require_dtype(names[0], dtype, accepts)
        return TensorType(result or dtype, broadcast_shapes(*[t.shape for t in types]))

    def vjp(back: Backward) -> list[Tensor]:
        parts = []
        for x, partial, wanted in zip(back.inputs, partials, back.wanted, strict=True):
            part = partial(back.cotangent, *back.inputs, *back.outputs) if wanted else None
            parts.append(part if part is None or arity == 1 else sum_like(part, x))
        return parts

    def samples() -> Iterator[Sample]:
        def operands(dtype: str, *shapes: tuple[int, ...]) -> list[np.ndarray[Any, Any]]:
            low, high = domain
            return [values(*shapes[i], dtype=dtype, seed=i, low=low, high=high) for i in range(arity)]

        usual = "float32" if "float32" in accepts else accepts[0]
        for dtype in ("bool", "int32", "int64", "uint8", "float16", "bfloat16", "float32", "float64", "complex64"):
            if dtype in accepts:
                yield Sample(*operands(dtype, (3, 4), (3, 4)))
        for shapes in (((), ()), ((2, 1, 3), (4, 1)), ((0, 3), (1,))):
            yield Sample(*map(strided, operands(usual, *shapes)))
        if parameters:
            yield Sample(*operands(usual, (3, 4), (3, 4)), **dict.fromkeys(parameters, 0.7))  # type: ignore[arg-type]
        if arity == 2:
            yield Sample(*operands(usual, (2, 3), (4,)), error=ShapeError, match="do not broadcast")
        if "complex64" not in accepts:
            yield Sample(*operands("complex64", (2,), (2,)), error=DTypeError, match="complex64")

    function.__name__ = function.__qualname__ = name
    function.__doc__, function.__module__ = doc, "opforge.ops"
    gradient = Gradient(vjp, None if "x" in reads else (), None if "y" in reads else ()) if partials else None
    op = register(
        Operator(
            name,
            infer,
            reference,
            inputs=names,
            gradient=gradient,
            decompose=decompose,
            samples=samples,
            function=function,
            fold=fold,
            traits=traits | Trait.ELEMENTWISE,
        )
    )
    return function


def no_slope(g: Tensor, *unused: Tensor) -> None:
    """The partial of a function that is constant between its steps."""


def per_entry(function: Callable[..., Any], arity: int = 2) -> Callable[..., Any]:
    """A `fold` rule from a function on dims."""
    rule: Callable[..., Any] = np.frompyfunc(function, arity, 1)
    return rule
