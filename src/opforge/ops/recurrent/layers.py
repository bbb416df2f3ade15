"""`gru` and `lstm`. Each is three operators: the layer, the layer that also keeps a reserve, and its backward pass."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opforge import ops
from opforge.core import dtypes
from opforge.core.conditions import require_equal
from opforge.core.dispatch import apply
from opforge.core.dynamo import in_dynamo, record_function
from opforge.core.kinds import as_tensor, dtype_of
from opforge.core.lengths import check_lengths
from opforge.core.operator import Attrs, Backward, Gradient, Operator, Sample, register
from opforge.core.tape import linearize
from opforge.core.types import Array, Tensor, TensorType, as_int, require_rank
from opforge.ops.lengths import as_lengths
from opforge.ops.recurrent.cells import GRU_CELL, LSTM_CELL, Cell
from opforge.ops.recurrent.composed import from_one_way_layers, step_by_step
from opforge.ops.recurrent.reference import run_reference
from opforge.ops.recurrent.samples import layer_samples
from opforge.ops.recurrent.signature import Operands, direction_count, infer_sizes, reserve_bound, result_types

Given = tuple[str, ...]


def gru(
    x: Tensor,
    lengths: Any,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor = None,
    b_hh: Tensor = None,
    h0: Tensor = None,
    *,
    seq_axis: int = 1,
    reverse: bool = False,
    reset_after: bool = True,
) -> tuple[Tensor, Tensor]:
    """One GRU layer over a padded batch. Returns the outputs `y` and the final state `h`.

    `x` is [B, T, I], or [T, B, I] with `seq_axis=0`. `lengths` has one entry per row; None means full rows. Weights are
    [D, 3*H, I] and [D, 3*H, H] and biases [D, 3*H], in PyTorch's gate order (reset, update, new). D is 1, or 2 for
    forward then backward; `reverse` runs a single direction backwards. States are [D, B, H] and `y` ends in D*H.
    `reset_after=False` applies the reset gate before the hidden product, as ONNX's `linear_before_reset=0` does.

    Padded outputs are 0, padding is never read, and an empty row keeps its initial state.

    >>> x, w_ih, w_hh = np.ones((2, 5, 3)), np.ones((2, 12, 3)), np.ones((2, 12, 4))
    >>> y, h = gru(x, [5, 2], w_ih, w_hh)
    >>> y.shape, h.shape, bool(y[1, 2:].any())
    ((2, 5, 8), (2, 2, 4), False)
    """
    if in_dynamo():
        options = {"seq_axis": seq_axis, "reverse": reverse, "reset_after": reset_after}
        y, h = record_function("gru", x, lengths, w_ih, w_hh, b_ih, b_hh, h0, **options)
        return y, h
    operands = Operands(x, lengths, w_ih, w_hh, b_ih, b_hh, h0)
    y, h = _run(GRU, operands, seq_axis, reverse, reset_after=bool(reset_after))
    return y, h


def lstm(
    x: Tensor,
    lengths: Any,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor = None,
    b_hh: Tensor = None,
    h0: Tensor = None,
    c0: Tensor = None,
    *,
    seq_axis: int = 1,
    reverse: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """One LSTM layer over a padded batch. Returns the outputs `y` and the final states `h` and `c`.

    The rules are those of `gru`, with 4*H rows of weights in PyTorch's gate order (input, forget, cell, output).

    >>> y, h, c = lstm(np.ones((2, 5, 3)), [5, 0], np.ones((1, 16, 3)), np.ones((1, 16, 4)), c0=np.ones((1, 2, 4)))
    >>> c[0, 1].tolist()
    [1.0, 1.0, 1.0, 1.0]
    """
    if in_dynamo():
        options = {"seq_axis": seq_axis, "reverse": reverse}
        y, h, c = record_function("lstm", x, lengths, w_ih, w_hh, b_ih, b_hh, h0, c0, **options)
        return y, h, c
    y, h, c = _run(LSTM, Operands(x, lengths, w_ih, w_hh, b_ih, b_hh, h0, c0), seq_axis, reverse)
    return y, h, c


class Layer(NamedTuple):
    """The operators of one cell. Their attributes are `given`, `seq_axis` (0 or 1), `reverse` and the cell's options.

    `training` adds a last output, the reserve: a vector that only the CPU kernels interpret, and that may be empty. Its
    size follows the real steps, unless the attribute `padded=True` asks for one that follows from the shapes alone.
    `backward` takes the operands, the reserve, and a cotangent per output, and returns a gradient for each operand but
    the lengths.
    """

    cell: Cell
    forward: Operator
    training: Operator
    backward: Operator


def _run(layer: Layer, operands: Operands, seq_axis: int, reverse: bool, **options: bool) -> Sequence[Tensor]:
    name = layer.cell.name
    seq_axis = as_int(name, "seq_axis", seq_axis)
    x, lengths = as_tensor(operands.x), as_lengths(name, operands.lengths)
    operands = Operands(x, lengths, *operands[2:])
    attrs = {"given": operands.given, "seq_axis": {-3: 0, -2: 1}.get(seq_axis, seq_axis), "reverse": bool(reverse)}
    inputs = operands.present
    if x.dtype is _FLOAT32 or not _all_half(operands):
        results: Sequence[Tensor] = apply(layer.forward, inputs, attrs | options)
        return results
    inputs = [operand if operand is lengths else ops.astype(operand, "float32") for operand in inputs]
    return [ops.astype(result, dtype_of(x)) for result in apply(layer.forward, inputs, attrs | options)]


_FLOAT32 = np.dtype(np.float32)


def _all_half(operands: Operands) -> bool:
    """Whether the layer is in half precision throughout. Inference reports a mixture."""
    x = operands.x
    if type(x) is np.ndarray and x.itemsize != 2:
        return False
    dtype = dtype_of(x)
    return dtypes.is_half(dtype) and all(dtype_of(as_tensor(o)) == dtype for o in operands[2:] if o is not None)


def backward_by_steps(cell: Cell, inputs: Sequence[Tensor], *, given: Given, **attrs: Any) -> tuple[Tensor, ...]:
    """The backward operator from primitives, for any array library. It recomputes the forward pass."""
    _, pullback = linearize(
        lambda *operands: step_by_step(cell, Operands.of(operands, given), **attrs),
        inputs[: len(given)],
        [name != "lengths" for name in given],
    )
    return tuple([gradient for gradient in pullback(inputs[len(given) + 1 :]) if gradient is not None])


def _define(cell: Cell, function: Callable[..., Any]) -> Layer:
    def infer(*types: TensorType, given: Given, seq_axis: int, reverse: bool, **options: bool) -> Any:
        return result_types(cell, Operands.of(types, given), seq_axis, reverse)

    def infer_training(*types: TensorType, padded: bool = False, **attrs: Any) -> Any:
        sizes = infer_sizes(cell, Operands.of(types, attrs["given"]), attrs["seq_axis"], attrs["reverse"])
        return *infer(*types, **attrs), TensorType(types[0].dtype, (reserve_bound(cell, sizes) if padded else None,))

    def infer_backward(*types: TensorType, given: Given, **attrs: Any) -> Any:
        reserve, *cotangents = types[len(given) :]
        require_rank("reserve", reserve, 1)
        for result, cotangent in zip(infer(*types, given=given, **attrs), cotangents, strict=True):
            dtypes.require_same_dtype(x=result.dtype, reserve=reserve.dtype, cotangent=cotangent.dtype)
            for want, have in zip(result.shape, require_rank("a cotangent", cotangent, 3), strict=True):
                require_equal(want, have, lambda: "each cotangent must have the shape of its output")
        return tuple([t for name, t in zip(given, types, strict=False) if name != "lengths"])

    def lengths_of(inputs: Sequence[Tensor], attrs: Attrs) -> tuple[Tensor, Any] | None:
        if "lengths" not in attrs["given"]:
            return None
        return inputs[1], None if inputs[0].shape is None else inputs[0].shape[attrs["seq_axis"]]

    def check_values(*arrays: Array, given: Given, seq_axis: int, **attrs: Any) -> None:
        if given[1] == "lengths":
            check_lengths(cell.name, arrays[1], arrays[0].shape[seq_axis])

    def reference(*arrays: Array, given: Given, **attrs: Any) -> tuple[Array, ...]:
        return run_reference(cell, Operands.of(arrays, given), **attrs)

    def reference_training(*arrays: Array, padded: bool = False, **attrs: Any) -> tuple[Array, ...]:
        types = [TensorType(array.dtype, array.shape) for array in arrays]
        size = infer_training(*types, padded=True, **attrs)[-1].shape if padded else 0
        return *reference(*arrays, **attrs), np.zeros(size, arrays[0].dtype)

    def reference_backward(*arrays: Array, **attrs: Any) -> tuple[Array, ...]:
        with np.errstate(all="ignore"):
            return tuple([np.array(gradient, order="C") for gradient in backward_by_steps(cell, arrays, **attrs)])

    def decompose(*inputs: Tensor, given: Given, seq_axis: int, reverse: bool, **options: bool) -> Any:
        operands = Operands.of(inputs, given)
        if operands.lengths is None and not reverse and direction_count(cell.name, operands.w_hh) == 1:
            return NotImplemented

        def one_way(layer: Operands) -> Any:
            return function(**_keywords(layer._replace(lengths=None)), seq_axis=seq_axis, **options)

        return from_one_way_layers(cell, operands, one_way, seq_axis=seq_axis, reverse=reverse)

    def decompose_training(*inputs: Tensor, padded: bool = False, **attrs: Any) -> Any:
        if padded:
            return NotImplemented
        return *apply(forward, inputs, attrs), ops.zeros((0,), dtype=dtype_of(inputs[0]), like=inputs[0])

    def vjp(back: Backward, padded: bool = False, **attrs: Any) -> list[Tensor]:
        count = 1 + len(cell.states)
        gradients = iter(apply(backward, (*back.inputs, back.outputs[count], *back.cotangents[:count]), attrs))
        return [None if name == "lengths" else next(gradients) for name in attrs["given"]]

    def vjp_backward(back: Backward, **attrs: Any) -> list[Tensor]:
        _, pullback = linearize(lambda *inputs: backward_by_steps(cell, inputs, **attrs), back.inputs, back.wanted)
        return pullback(back.cotangents)

    def call(*inputs: Tensor, given: Given, **keywords: Any) -> Any:
        return function(**_keywords(Operands.of(inputs, given)), **keywords)

    def call_backward(*inputs: Tensor, given: Given, **keywords: Any) -> Any:
        wanted = [name != "lengths" for name in given]
        results, pullback = linearize(lambda *operands: call(*operands, given=given, **keywords), inputs, wanted)
        return tuple([gradient for gradient in pullback([ops.sin(y * 3 + 1) for y in results]) if gradient is not None])

    def backward_samples() -> Iterator[Sample]:
        for sample in layer_samples(cell):
            if sample.error is None and sample.inputs[0].dtype == np.float32:
                sample.smooth = sample.inputs[0].shape[0] == 2 and "reverse" in sample.keywords
                yield sample

    def record(suffix: str, infer: Any, reference: Any, **rules: Any) -> Operator:
        extra = ("reserve", "dy", "dh", "dc") if suffix == "_backward" else ()
        return register(
            Operator(
                cell.name + suffix,
                infer,
                reference,
                inputs=lambda attrs: (*attrs["given"], *extra),
                check_values=check_values,
                kernel=f"opforge.kernels.cpu.recurrent:plan_{cell.name}{suffix}",
                multiple=True,
                costly=True,
                host_inputs=("lengths",),
                lengths=lengths_of,
                title=None if extra else cell.name,
                **rules,
            )
        )

    backward = record(
        "_backward",
        infer_backward,
        reference_backward,
        gradient=Gradient(vjp_backward, outputs=()),
        samples=backward_samples,
        function=call_backward,
    )
    training = record(
        "_training",
        infer_training,
        reference_training,
        gradient=Gradient(vjp, outputs=(1 + len(cell.states),), in_reserve=(0,)),
        decompose=decompose_training,
        samples=backward_samples,
        function=call_backward,
    )
    forward = record(
        "",
        infer,
        reference,
        gradient=Gradient(vjp, outputs=(), forward=training, in_reserve=(0,)),
        decompose=decompose,
        samples=lambda: layer_samples(cell),
        function=call,
    )
    return Layer(cell, forward, training, backward)


def _keywords(operands: Operands) -> dict[str, Tensor]:
    return {"lengths": None} | dict(zip(operands.given, operands.present, strict=True))


GRU = _define(GRU_CELL, gru)
LSTM = _define(LSTM_CELL, lstm)
