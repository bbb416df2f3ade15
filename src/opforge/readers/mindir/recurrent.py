"""The fused layers: `LSTM` from a CPU or GPU, `CudnnGRU` from a GPU, `DynamicRNN` and `DynamicGRUV2` from Ascend."""

from collections.abc import Callable, Sequence
from typing import Any

from opforge import ops
from opforge.core import dims
from opforge.core.errors import ModelError
from opforge.core.types import Tensor, known_shape
from opforge.readers import limits
from opforge.readers.mindir.arguments import ANY, Unavailable

_SCRATCH = (Unavailable("a layer's scratch memory"),) * 2
_GATE = Unavailable("a layer's gates")


def _unpacked(w: Tensor, shapes: Sequence[tuple[int, ...]]) -> list[Tensor] | None:
    """The tensors that lie one after another in `w`. None if they do not fill it."""
    sizes = [dims.product(shape) for shape in shapes]
    if sum(sizes) != dims.product(known_shape("the weights", w)):
        return None
    parts = ops.split(ops.reshape(w, (-1,)), sizes)
    return [ops.reshape(part, shape, allowzero=True) for part, shape in zip(parts, shapes, strict=True)]


def _lstm(
    x: Tensor,
    h: Tensor,
    c: Tensor,
    w: Tensor,
    *,
    input_size: int,
    hidden_size: int,
    num_layers: int,
    has_bias: bool,
    bidirectional: bool,
    proj_size: int = 0,
) -> tuple[Any, ...]:
    """On a CPU, `w` holds all `w_ih`, all `w_hh`, all projections, then one bias for each layer and direction.

    A GPU has two biases, and keeps the matrices of each layer and direction together.
    """
    limits.check_result_count(num_layers)
    directions, width, out = 1 + bidirectional, 4 * hidden_size, proj_size or hidden_size
    is_single = (num_layers, directions) == (1, 1)
    if bidirectional and num_layers > 1:
        raise ModelError("MindSpore's devices disagree on several layers of both directions in one node; use nn.LSTM")
    if not (is_single or has_bias):
        raise ModelError("without biases, the file does not show in which device's order the weights are; use nn.LSTM")
    shapes: dict[str, Sequence[tuple[int, ...]]] = {
        "w_ih": [(directions, width, out if layer else input_size) for layer in range(num_layers)],
        "w_hh": [(directions, width, out)] * num_layers,
        "w_hr": [(directions, proj_size, hidden_size)] * num_layers * bool(proj_size),
        "b_ih": [(directions, width)] * num_layers * has_bias,
    }
    flat = [shape for group in shapes.values() for shape in group]
    parts = _unpacked(w, flat)
    if parts is None and is_single and has_bias:
        shapes["b_hh"] = shapes["b_ih"]
        parts = _unpacked(w, [*flat, flat[-1]])
    if parts is None:
        raise ModelError("its weights do not fit its sizes. From a GPU, only one layer of one direction is supported")
    names, finals = [name for name, group in shapes.items() if group], []
    for layer, (h0, c0) in enumerate(zip(ops.split(h, num_layers), ops.split(c, num_layers), strict=True)):
        weights = dict(zip(names, parts[layer::num_layers], strict=True))
        x, *states = ops.lstm(x, None, **weights, h0=h0, c0=c0, seq_axis=0)
        finals.append(states)
    return x, *[ops.concat(states) for states in zip(*finals, strict=True)], *_SCRATCH


def _cudnn_gru(x: Tensor, h: Tensor, w: Tensor, *, input_size: int, hidden_size: int, has_bias: bool) -> Any:
    width = 3 * hidden_size
    parts = _unpacked(w, [(1, width, input_size), (1, width, hidden_size), *[(1, width)] * 2 * has_bias])
    if parts is None:
        raise ModelError("its weights do not fit its sizes")
    weights = dict(zip(("w_ih", "w_hh", "b_ih", "b_hh"), parts, strict=False))
    return *ops.gru(x, None, **weights, h0=h, seq_axis=0), *_SCRATCH


def _in_float32(*tensors: Tensor | None) -> list[Any]:
    """Ascend's layers take float16 and float32 side by side."""
    return [None if x is None else ops.astype(x, "float32") for x in tensors]


def _reordered(gates: Tensor, order: Sequence[int]) -> Tensor:
    """A matrix or a bias with its gates along the last axis, as one direction of ours."""
    parts = ops.split(ops.transpose(gates), len(order))
    return ops.expand_dims(ops.concat([parts[position] for position in order]))


def _require_full_rows(seq_length: Tensor | None) -> None:
    if seq_length is not None:
        raise ModelError("seq_length must be None, as MindSpore documents")


def _dynamic_rnn(
    x: Tensor, w: Tensor, b: Tensor, seq_length: None, init_h: Tensor, init_c: Tensor, *, forget_bias: float = 0.0
) -> tuple[Any, ...]:
    """`y`, then `h` and `c` at every step. The gates of `w` and `b` are input, new, forget and output."""
    _require_full_rows(seq_length)
    features, own, half = known_shape("DynamicRNN", x)[2], b.dtype, x.dtype
    x, w, b, init_h, init_c = _in_float32(x, w, b, init_h, init_c)
    enter, new, forget, output = ops.split(b, 4)
    matrix, bias = _reordered(w, (0, 2, 1, 3)), ops.concat([enter, forget + forget_bias, new, output])
    w_ih, w_hh = matrix[:, :, :features], matrix[:, :, features:]
    y, _, _ = ops.lstm(x, None, w_ih, w_hh, bias[None], h0=init_h, c0=init_c, seq_axis=0)
    # The layer does not show `c` at each step, which follows from `y`. Where nothing reads it, this is dropped.
    inputs = ops.concat([x, ops.concat([init_h, y])[:-1]], 2)
    enter, forget, new, _ = ops.split(inputs @ matrix[0].mT + bias, 4, 2)
    steps = ops.sigmoid(forget), ops.sigmoid(enter) * ops.tanh(new)
    _, c = ops.scan(lambda c, step: (step[0] * c + step[1],) * 2, init_c[0], steps)
    return ops.astype(y, own), ops.astype(y, half), ops.astype(c, own), *[_GATE] * 5


def _dynamic_gru(
    x: Tensor,
    weight_input: Tensor,
    weight_hidden: Tensor,
    bias_input: Tensor | None,
    bias_hidden: Tensor | None,
    seq_length: None,
    init_h: Tensor,
    *,
    gate_order: str = "rzh",
    reset_after: bool = True,
) -> tuple[Any, ...]:
    """`y`, and `h` at every step, which is the same."""
    _require_full_rows(seq_length)
    order = {"rzh": (0, 1, 2), "zrh": (1, 0, 2)}[gate_order]
    own = next(each for each in (bias_input, bias_hidden, init_h) if each is not None).dtype
    x, h, *given = _in_float32(x, init_h, weight_input, weight_hidden, bias_input, bias_hidden)
    w_ih, w_hh, b_ih, b_hh = (None if each is None else _reordered(each, order) for each in given)
    y, _ = ops.gru(x, None, w_ih, w_hh, b_ih, b_hh, h[None], seq_axis=0, reset_after=reset_after)
    return *[ops.astype(y, own)] * 2, *[_GATE] * 4


CONVERTERS: dict[str, Callable[..., Any]] = {
    "LSTM": _lstm,
    "CudnnGRU": _cudnn_gru,
    "DynamicRNN": _dynamic_rnn,
    "DynamicGRUV2": _dynamic_gru,
}

_ASCEND = {
    "direction": "UNIDIRECTIONAL",
    "cell_depth": 1,
    "time_major": True,
    "activation": "tanh",
    "keep_prob": 1.0,
    "cell_clip": -1.0,
    "num_proj": 0,
    **dict.fromkeys(("is_training", "placeholder_index", "input_size", "hidden_size"), ANY),
}
# `dropout` acts only in training.
FIXED_ATTRIBUTES: dict[str, dict[str, Any]] = {
    "LSTM": {"dropout": ANY},
    "CudnnGRU": {"dropout": ANY, "num_layers": 1, "bidirectional": False},
    "DynamicRNN": _ASCEND | {"cell_type": "LSTM", "use_peephole": False},
    "DynamicGRUV2": _ASCEND,
}
