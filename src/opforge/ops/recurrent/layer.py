"""A recurrent layer is three operators: the layer, the layer that also saves values, and its backward pass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from opforge import ops
from opforge.core import dtypes
from opforge.core.conditions import require_equal
from opforge.core.dispatch import apply
from opforge.core.kinds import as_tensor, dtype_of, kind_of, type_of
from opforge.core.lengths import check_lengths
from opforge.core.operator import Attrs, Backward, Gradient, Operator, Sample, register
from opforge.core.tape import linearize
from opforge.core.types import Array, Tensor, TensorType, require_rank
from opforge.ops.recurrent.cell import Cell, States
from opforge.ops.recurrent.quantized import Int8, run_int8
from opforge.ops.recurrent.signature import MARKS, Named, Sizes, named
from opforge.ops.recurrent.stepping import by_steps

Given = tuple[str, ...]
Role = Literal["forward", "training", "backward"]
Padding = Callable[[Cell, Any], Any] | None
_FLOAT32 = np.dtype(np.float32)


@dataclass(frozen=True, eq=False, repr=False, slots=True, kw_only=True)
class LayerOperator(Operator):
    """One of a layer's three operators. Kernels and adapters know them by this type, whatever the cell."""

    layer: Layer
    role: Role

    def by_steps(self, *inputs: Tensor, **attrs: Any) -> States:
        """The results from primitives alone. The saved values stay unfilled, and the backward pass does without."""
        if self.role == "backward":
            return self.layer.backward_by_steps(*inputs, **attrs)
        results = self.layer.by_steps(*inputs, **without_padded(attrs))
        return results if self.role == "forward" else (*results, self.unfilled_saved(inputs, attrs))

    def unfilled_saved(self, inputs: Sequence[Tensor], attrs: Attrs) -> Tensor:
        shape = self.output_types([type_of(x) for x in inputs], attrs)[-1].shape if attrs.get("padded") else (0,)
        return ops.zeros(shape, dtype=dtype_of(inputs[0]), like=inputs[0])


def has_role(op: Operator, role: Role) -> bool:
    return isinstance(op, LayerOperator) and op.role == role


def precision_of(x: Tensor) -> dict[str, str]:
    """The attribute by which a layer on `x`, though computed in float32, keeps half-precision products."""
    has_half_products = getattr(kind_of(x), "has_half_products", None)
    is_half = has_half_products and dtypes.is_half(dtype_of(x)) and has_half_products(x, dtypes.name_of(dtype_of(x)))
    return {"products": dtypes.name_of(dtype_of(x))} if is_half else {}


class Layer:
    """The operators of a family of cells. Their attributes are `given`, `seq_axis` (0 or 1), `reverse`, and options.

    `training` adds a last output, the saved values: a vector that only kernels interpret, and that may be empty. Its
    size follows the real steps, unless the attribute `padded` is given: a function from the cell and the number of
    steps of all rows, padding included, to that size.
    `backward` takes the operands, the saved values, and a cotangent per output, and returns a gradient for each operand
    but the lengths and resets.
    The attribute `products` names a half dtype to which kernels may round what they multiply.
    """

    # Whether a step may make NaN from zeros. See `stepping.Batch`.
    borrowing = False

    def __init__(self, name: str) -> None:
        self.name = name
        self.backward = self._define(
            "backward",
            self._infer_backward,
            self._reference_backward,
            gradient=Gradient(self._vjp_backward, outputs=()),
            samples=self._backward_samples,
            function=self._call_backward,
        )
        self.training = self._define(
            "training",
            self._infer_training,
            self._reference_training,
            gradient=Gradient(self._vjp, in_saved=(0,)),
            decompose=self._decompose_training,
            samples=self._backward_samples,
            function=self._call_backward,
        )
        self.forward = self._define(
            "forward",
            self._infer,
            self.reference,
            gradient=Gradient(self._vjp, outputs=(), forward=self.training, in_saved=(0,)),
            decompose=self.decompose,
            samples=self.samples,
            function=self.call_sample,
        )

    def sizes(self, types: Named, attrs: Attrs) -> Sizes:
        """Check the operands' types."""
        raise NotImplementedError

    def cell(self, operands: Named, attrs: Attrs) -> Cell:
        """The step, for operands that have been checked. Only their dtypes and shapes are read."""
        raise NotImplementedError

    def samples(self) -> Iterable[Sample]:
        raise NotImplementedError

    def call_sample(self, *inputs: Tensor, given: Given, **keywords: Any) -> Sequence[Tensor]:
        raise NotImplementedError

    def reference(self, *arrays: Array, **attrs: Any) -> tuple[Array, ...]:
        with np.errstate(all="ignore"):
            return tuple([np.array(result, order="C") for result in self.by_steps(*arrays, **attrs)])

    def decompose(self, *inputs: Tensor, **attrs: Any) -> Any:
        return self.by_steps(*inputs, **attrs)

    def run(self, inputs: Sequence[Tensor], attrs: Attrs) -> Sequence[Tensor]:
        """Apply the layer. Half precision is computed in float32; inference reports a mixture of dtypes."""
        x, given = inputs[0], attrs["given"]
        if Int8 in map(type, inputs):
            return run_int8(self.name, inputs, attrs)
        if x.dtype is not _FLOAT32 and dtypes.is_half(dtype := dtype_of(x)):
            pairs = list(zip(given, map(as_tensor, inputs), strict=True))
            if all(name in MARKS or dtype_of(operand) == dtype for name, operand in pairs):
                wide = [operand if name in MARKS else ops.astype(operand, _FLOAT32) for name, operand in pairs]
                attrs = {**attrs, **precision_of(x)}
                return [ops.astype(result, dtype) for result in apply(self.forward, wide, attrs)]
        results: Sequence[Tensor] = apply(self.forward, inputs, attrs)
        return results

    def by_steps(self, *inputs: Tensor, needs_gradients: bool = True, **attrs: Any) -> States:
        """Without gradients, padded rows can compute on zeros, and a step then reads no other row."""
        operands, x = named(inputs, attrs["given"]), inputs[0]
        rows, _, directions, (_, *widths) = self.sizes({name: type_of(o) for name, o in operands.items()}, attrs)
        cell = self.cell(operands, attrs)
        for name, width in zip(cell.states, widths, strict=True):
            if name not in operands:
                operands[name] = ops.zeros((directions, rows, width), dtype=dtype_of(x), like=x)
        borrowing = self.borrowing and needs_gradients
        return by_steps(
            self.name, cell, operands, seq_axis=attrs["seq_axis"], reverse=attrs["reverse"], borrowing=borrowing
        )

    def backward_by_steps(self, *inputs: Tensor, **attrs: Any) -> States:
        given = attrs["given"]
        wanted = [name not in MARKS for name in given]
        _, pullback = linearize(functools.partial(self.by_steps, **attrs), inputs[: len(given)], wanted)
        return tuple([gradient for gradient in pullback(inputs[len(given) + 1 :]) if gradient is not None])

    def _define(self, role: Role, infer: Any, reference: Any, **rules: Any) -> LayerOperator:
        extra = ("saved", "dy") if role == "backward" else ()
        op = LayerOperator(
            self.name if role == "forward" else f"{self.name}_{role}",
            infer,
            reference,
            inputs=lambda attrs: (*attrs["given"], *extra),
            check_values=self._check_values,
            kernel="opforge.kernels.cpu.recurrent.planning:plan",
            multiple=True,
            costly=True,
            host_inputs=MARKS,
            lengths=_lengths_of,
            title=None if extra else self.name,
            layer=self,
            role=role,
            **rules,
        )
        register(op)
        return op

    def _infer(self, *types: TensorType, **attrs: Any) -> tuple[TensorType, ...]:
        return self.sizes(named(types, attrs["given"]), attrs).result_types(types[0].dtype, attrs["seq_axis"])

    def _infer_training(self, *types: TensorType, padded: Padding = None, **attrs: Any) -> tuple[TensorType, ...]:
        operands, size = named(types, attrs["given"]), None
        sizes = self.sizes(operands, attrs)
        if padded:
            records = sizes.directions * sizes.rows * sizes.steps
            size = padded(self.cell(operands, attrs), records)
        return *sizes.result_types(types[0].dtype, attrs["seq_axis"]), TensorType(types[0].dtype, (size,))

    def _infer_backward(self, *types: TensorType, **attrs: Any) -> tuple[TensorType, ...]:
        saved, *cotangents = types[len(attrs["given"]) :]
        require_rank("saved", saved, 1)
        for result, cotangent in zip(self._infer(*types, **attrs), cotangents, strict=True):
            dtypes.require_same_dtype(x=result.dtype, saved=saved.dtype, cotangent=cotangent.dtype)
            for want, have in zip(result.shape or (), require_rank("a cotangent", cotangent, 3), strict=True):
                require_equal(want, have, lambda: "each cotangent must have the shape of its output")
        return tuple([type for name, type in named(types, attrs["given"]).items() if name not in MARKS])

    def _check_values(self, *arrays: Array, given: Given, seq_axis: int, **attrs: Any) -> None:
        if given[1] == "lengths":
            check_lengths(self.name, arrays[1], arrays[0].shape[seq_axis])

    def _reference_training(self, *arrays: Array, **attrs: Any) -> tuple[Array, ...]:
        return *self.reference(*arrays, **without_padded(attrs)), self.training.unfilled_saved(arrays, attrs)

    def _reference_backward(self, *arrays: Array, **attrs: Any) -> tuple[Array, ...]:
        with np.errstate(all="ignore"):
            return tuple([np.array(gradient, order="C") for gradient in self.backward_by_steps(*arrays, **attrs)])

    def _decompose_training(self, *inputs: Tensor, padded: Padding = None, **attrs: Any) -> Any:
        if padded:
            return NotImplemented
        return *apply(self.forward, inputs, attrs), self.training.unfilled_saved(inputs, attrs)

    def _vjp(self, back: Backward, padded: Padding = None, **attrs: Any) -> list[Tensor]:
        *results, saved = back.outputs
        gradients = iter(apply(self.backward, (*back.inputs, saved, *back.cotangents[: len(results)]), attrs))
        return [None if name in MARKS else next(gradients) for name in attrs["given"]]

    def _vjp_backward(self, back: Backward, **attrs: Any) -> list[Tensor]:
        _, pullback = linearize(functools.partial(self.backward_by_steps, **attrs), back.inputs, back.wanted)
        return pullback(back.cotangents)

    def _call_backward(self, *inputs: Tensor, given: Given, **keywords: Any) -> Any:
        call = functools.partial(self.call_sample, given=given, **keywords)
        results, pullback = linearize(call, inputs, [name not in MARKS for name in given])
        return tuple([gradient for gradient in pullback([ops.sin(y * 3 + 1) for y in results]) if gradient is not None])

    def _backward_samples(self) -> Iterator[Sample]:
        for sample in self.samples():
            if sample.error is None and sample.inputs[0].dtype == np.float32:
                sample.smooth = sample.inputs[0].shape[0] == 2 and "reverse" in sample.keywords
                yield sample


def without_padded(attrs: Attrs) -> Attrs:
    return {name: attr for name, attr in attrs.items() if name != "padded"}


def _lengths_of(inputs: Sequence[Tensor], attrs: Attrs) -> tuple[Tensor, Any] | None:
    if "lengths" not in attrs["given"]:
        return None
    return inputs[1], None if inputs[0].shape is None else inputs[0].shape[attrs["seq_axis"]]
