"""An LSTM with 8-bit weights, in the layout of ONNX Runtime's DynamicQuantizeLSTM.

It means the float layer on the weights that the integers stand for. ONNX Runtime also rounds inputs and states to 8
bits, over ranges that depend on the padding and on its number of threads, so it agrees only to that rounding. That is
why the operator is not in the registry, whose checks hold every backend to float32's.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opforge import ops
from opforge.core import dtypes
from opforge.core.operator import Attrs, Operator, Trait
from opforge.core.types import Tensor, TensorType, require_rank
from opforge.ops.quantized.linear import BYTES, centred
from opforge.ops.recurrent.signature import Named, named, require_shape

# Where our gates stand among ONNX's (input, output, forget, cell).
_GATE_ORDER = (0, 2, 3, 1)


def quantized_lstm(operands: Named, direction: str) -> Sequence[Tensor]:
    """`y` [T, D, B, H] and the final states, for `x` [T, B, I], `w` [D, I, 4*H] and `r` [D, H, 4*H].

    Each weight has a `_scale` and a `_zero_point`, [D] or [D, 4*H]. `bias` [D, 8*H], `lengths`, `h0` and `c0` may be
    left out.
    """
    results: Sequence[Tensor] = QUANTIZED_LSTM(*operands.values(), given=tuple(operands), direction=direction)
    return results


def real_weights(operands: Named, name: str) -> Tensor:
    """`w` or `r` as float32, with the gates along axis 1."""
    scale, zero_point = (operands[f"{name}_{part}"] for part in ("scale", "zero_point"))
    scale, zero_point = (ops.expand_dims(part, range(1, 4 - part.ndim)) for part in (scale, zero_point))
    return ops.matrix_transpose(centred(operands[name], zero_point) * scale)


def _infer(*inputs: TensorType, given: Sequence[str], direction: str) -> tuple[TensorType, ...]:
    types, count = named(inputs, given), 2 if direction == "bidirectional" else 1
    (steps, rows, features), hidden = require_rank("x", types["x"], 3), require_rank("r", types["r"], 3)[1]
    state = (count, rows, hidden)
    shapes = {"w": (count, features, 4 * hidden), "r": (count, hidden, 4 * hidden), "bias": (count, 8 * hidden)}
    shapes |= {"lengths": (rows,), "h0": state, "c0": state}
    for name, x in types.items():
        is_stored = name in ("w", "r") or name.endswith("zero_point")
        dtypes.require_dtype(name, x.dtype, BYTES if is_stored else ("int32" if name == "lengths" else "float32",))
        if name in shapes:
            require_shape(name, x, shapes[name], "")
        elif name != "x":
            per_column = types[f"{name[0]}_scale"].ndim == 2
            require_shape(name, x, (count, 4 * hidden) if per_column else (count,), "")
    return TensorType(np.float32, (steps, *state)), *[TensorType(np.float32, state)] * 2


def _in_our_order(parameter: Tensor) -> Tensor:
    gates = ops.split(parameter, 4, 1)
    return ops.concat([gates[position] for position in _GATE_ORDER], 1)


def _decompose(*inputs: Tensor, given: Sequence[str], direction: str) -> tuple[Tensor, ...]:
    operands = named(inputs, given)
    biases = ops.split(operands["bias"], 2, 1) if "bias" in operands else ()
    parameters = map(_in_our_order, (real_weights(operands, "w"), real_weights(operands, "r"), *biases))
    states: dict[str, Any] = {name: operands.get(name) for name in ("h0", "c0")}
    y, h, c = ops.lstm(
        operands["x"], operands.get("lengths"), *parameters, **states, seq_axis=0, reverse=direction == "reverse"
    )
    y = ops.reshape(y, (*y.shape[:2], h.shape[0], h.shape[2]), allowzero=True)
    return ops.transpose(y, (0, 2, 1, 3)), h, c


def _lengths(inputs: Sequence[Tensor], attrs: Attrs) -> tuple[Tensor, Any] | None:
    operands = named(inputs, attrs["given"])
    shape = operands["x"].shape
    return (operands["lengths"], None if shape is None else shape[0]) if "lengths" in operands else None


QUANTIZED_LSTM = Operator(
    "quantized_lstm",
    _infer,
    _decompose,
    inputs=lambda attrs: attrs["given"],
    decompose=_decompose,
    multiple=True,
    costly=True,
    host_inputs=("lengths",),
    lengths=_lengths,
    traits=Trait.QUANTIZED,
)
