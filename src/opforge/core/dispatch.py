"""Sending a call to a tracer, to another library's adapter, or to a cached NumPy plan."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from opforge.core import dims, plans
from opforge.core.errors import DTypeError, OpforgeError, TracingError
from opforge.core.kinds import Kind, as_host_array, as_tensor, kind_of, shared_kind
from opforge.core.operator import Attrs, Operator
from opforge.core.tracer import Tracer
from opforge.core.tracing import Trace
from opforge.core.types import Array, Tensor

_plans = plans.PlanCache()


def apply(op: Operator, inputs: Sequence[Tensor], attrs: Attrs) -> Any:
    """Apply an operator to tensors of any kind."""
    key: tuple[Any, ...] = (op, *attrs.items())
    for x in inputs:
        if type(x) is not ndarray:
            return _apply_to_others(op, inputs, attrs)
        key += (x.shape, x.dtype, x.strides)
    runner = _plans.get(key)
    if runner is None:
        if attrs and not op.built_in:
            key += (op.exact_attrs(attrs),)
            if (runner := _plans.get(key)) is not None:
                return runner(*inputs)
        if dims.symbols_of(tuple(attrs.values())):
            return Trace.active().record(op, inputs, attrs)
        runner = _plans.keep(key, plans.plan(op, inputs, attrs))
    return runner(*inputs)


def create(op: Operator, attrs: Attrs, like: Tensor = None) -> Any:
    """Apply an operator that has no inputs, giving a tensor of the same kind as `like`, on its device."""
    like = innermost(like)
    if isinstance(like, Tracer):
        return like.handle(op, (), attrs)
    kind = kind_of(like)
    return apply(op, (), attrs) if kind is None else kind.call(op, (), attrs, like)


def constant(data: Array, like: Tensor) -> Tensor:
    """Host data as a tensor that can be combined with `like`."""
    like = innermost(like)
    if isinstance(like, Tracer):
        return Trace.active().constant(data)
    kind = kind_of(like)
    return data if kind is None else kind.constant(data, like)


def innermost(x: Tensor) -> Tensor:
    """The array or graph value under any gradient tracers."""
    while isinstance(x, Tracer) and x.level:
        x = x.primal  # type: ignore[attr-defined]
    return x


def apply_into(op: Operator, inputs: Sequence[Tensor], attrs: Attrs, out: Tensor) -> Tensor:
    """Apply an operator and store the result in `out`."""
    if any(isinstance(x, Tracer) for x in (*inputs, out)):
        raise TracingError(f"{op.label}: out= cannot be used while tracing or differentiating")
    tensors, kind, _ = _of_one_kind(op, _as_tensors(op, inputs, attrs), attrs)
    if kind_of(out) is not kind or (kind is None and not isinstance(out, ndarray)):
        raise DTypeError(f"{op.label}: out must be an array of the same library as the inputs, got {_describe(out)}")
    if kind is not None:
        return kind.call_into(op, tensors, attrs, out)
    plans.run_into(op, tensors, attrs, as_host_array(out))
    return out


def _apply_to_others(op: Operator, inputs: Sequence[Tensor], attrs: Attrs) -> Any:
    if (kind := shared_kind(inputs)) is not None:
        return kind.call(op, inputs, attrs, inputs[op.leading_position(attrs, len(inputs))])
    handler = None
    for x in inputs:
        if isinstance(x, Tracer) and (handler is None or x.level > handler.level):
            handler = x
    tensors = _as_tensors(op, inputs, attrs)
    if handler is not None:
        return handler.handle(op, tensors, attrs)
    tensors, kind, like = _of_one_kind(op, tensors, attrs)
    return apply(op, tensors, attrs) if kind is None else kind.call(op, tensors, attrs, like)


def _as_tensors(op: Operator, inputs: Sequence[Any], attrs: Attrs) -> list[Tensor]:
    tensors: list[Tensor] = []
    try:
        for x in inputs:
            tensors.append(as_tensor(x))
    except OpforgeError as error:
        raise type(error)(f"{op.label}: {op.input_names(attrs, len(inputs))[len(tensors)]}: {error}") from None
    return tensors


def _of_one_kind(op: Operator, inputs: list[Tensor], attrs: Attrs) -> tuple[list[Tensor], Kind | None, Tensor]:
    """The inputs with foreign lengths and indices brought to the host, their kind, and the input that decided it."""
    on_host = op.host_positions(attrs, len(inputs))
    leader = op.leading_position(attrs, len(inputs))
    kind = kind_of(inputs[leader])
    tensors = []
    for position, x in enumerate(inputs):
        if kind_of(x) is not kind:
            if position not in on_host:
                names = op.input_names(attrs, len(inputs))
                raise DTypeError(
                    f"{op.label}: inputs must come from one array library, but {names[leader]} is "
                    f"{_describe(inputs[leader])} and {names[position]} is {_describe(x)}"
                )
            x = as_host_array(x)
        tensors.append(x)
    return tensors, kind, inputs[leader]


def _describe(x: Any) -> str:
    cls = np.ndarray if isinstance(x, ndarray) else type(x)
    return f"a {cls.__module__.partition('.')[0]}.{cls.__name__}".replace("builtins.", "")
