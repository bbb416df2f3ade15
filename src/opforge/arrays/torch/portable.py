"""The built-in layers in PyTorch's own operators, for programs that must load without opforge.

`torch.jit.script` compiles these functions, and `torch.jit.trace` and `torch.fx` run them, so nothing branches on a
size or a value. Rows are gathered rather than packed: OpenVINO ignores a packed sequence's lengths.

`mode` is that of `torch.nn.RNNBase`, and `weights` are in its order. A layer without a `c` passes it through.
Pickled `torch.fx` graphs name this module, so it cannot move.
"""

import torch
from torch import Tensor
from torch.nn import functional

Results = tuple[Tensor, Tensor, Tensor]


def on_full_rows(
    mode: str,
    x: Tensor,
    h: Tensor,
    c: Tensor,
    weights: list[Tensor],
    bias: bool,
    training: bool,
    layers: int = 1,
    dropout: float = 0.0,
    bidirectional: bool = False,
) -> Results:
    """PyTorch's own call, on `x` of [T, B, I]. cuDNN needs `training` for a backward pass; OpenVINO refuses it."""
    if mode == "LSTM":
        three = torch.lstm(x, [h, c], weights, bias, layers, dropout, training, bidirectional, False)
        return three[0], three[1], three[2]
    if mode == "GRU":
        two = torch.gru(x, h, weights, bias, layers, dropout, training, bidirectional, False)
    elif mode == "RNN_TANH":
        two = torch.rnn_tanh(x, h, weights, bias, layers, dropout, training, bidirectional, False)
    else:
        two = torch.rnn_relu(x, h, weights, bias, layers, dropout, training, bidirectional, False)
    return two[0], two[1], c


def on_packed_rows(
    mode: str,
    x: Tensor,
    batch_sizes: Tensor,
    h: Tensor,
    c: Tensor,
    weights: list[Tensor],
    bias: bool,
    training: bool,
    layers: int,
    dropout: float,
    bidirectional: bool,
) -> Results:
    if mode == "LSTM":
        return torch.lstm(x, batch_sizes, [h, c], weights, bias, layers, dropout, training, bidirectional)
    if mode == "GRU":
        y, h = torch.gru(x, batch_sizes, h, weights, bias, layers, dropout, training, bidirectional)
    elif mode == "RNN_TANH":
        y, h = torch.rnn_tanh(x, batch_sizes, h, weights, bias, layers, dropout, training, bidirectional)
    else:
        y, h = torch.rnn_relu(x, batch_sizes, h, weights, bias, layers, dropout, training, bidirectional)
    return y, h, c


def on_ragged_rows(
    mode: str,
    x: Tensor,
    lengths: Tensor | None,
    resets: Tensor | None,
    h: Tensor,
    c: Tensor,
    weights: list[Tensor],
    bias: bool,
    training: bool,
    backwards: list[bool],
    layers: int = 1,
    dropout: float = 0.0,
) -> Results:
    """Layers by our rules, on `x` of [T, B, I]. `backwards` has an entry per direction."""
    steps, rows = x.size(0), x.size(1)
    ends = filled(checked_steps(x, lengths).sum(0), 0)
    x, h, c = filled(filled(x, 0), 1), filled(h, 1), filled(c, 1)
    real = real_steps(x, ends)
    if resets is not None:
        resets = filled(filled(resets.to(x.device), 0), 1) & real
    count = len(weights) // (layers * len(backwards))
    hs: list[Tensor] = []
    cs: list[Tensor] = []
    for layer in range(layers):
        if layer > 0 and dropout > 0:
            x = functional.dropout(x, dropout, training)
        ys: list[Tensor] = []
        for d in range(len(backwards)):
            k = layer * len(backwards) + d
            own, h0, c0 = weights[k * count : (k + 1) * count], h[k : k + 1], c[k : k + 1]
            results = _direction(mode, x, ends, real, resets, h0, c0, own, bias, training, backwards[d])
            ys.append(results[0])
            hs.append(results[1])
            cs.append(results[2])
        x = torch.cat(ys, 2)
    return x[:steps, :rows], torch.cat(hs)[:, :rows], torch.cat(cs)[:, :rows]


def filled(x: Tensor, axis: int) -> Tensor:
    """`x`, with a slice of zeros if `axis` is empty. ONNX Runtime aborts the process on a layer with an empty axis."""
    zeros = torch.zeros_like(x.sum(axis, keepdim=True), dtype=x.dtype)
    return torch.cat([x, zeros.narrow(axis, 0, 1 // (x.size(axis) + 1))], axis)


def checked_lengths(lengths: Tensor, steps: int) -> Tensor:
    """As int64. One outside [0, steps] is an error in PyTorch on any device, in ONNX Runtime and in OpenVINO.

    Tracing and exporting drop an assertion, but all of these refuse to write outside a tensor.
    """
    # OpenVINO cuts an input to 32 bits for every node but a cast.
    wide, rough = lengths.long(), lengths.float()
    is_outside_its_axis = ((rough < 0) | (rough >= 2.0**31) | (wide > steps)).long()
    return wide + wide.new_zeros([1]).scatter(0, is_outside_its_axis, is_outside_its_axis)


def checked_steps(x: Tensor, lengths: Tensor | None) -> Tensor:
    """`real_steps` for lengths that nothing has checked yet."""
    return real_steps(x, None if lengths is None else checked_lengths(lengths.reshape(-1), x.size(0)))


def real_steps(x: Tensor, lengths: Tensor | None) -> Tensor:
    """Whether each step of `x`, [T, B, ...], is within its row's length."""
    step = torch.arange(x.size(0), device=x.device).unsqueeze(1).expand(x.size(0), x.size(1))
    if lengths is None:
        return step >= 0
    # The reshape refuses a single length for several rows, which would broadcast.
    return step < lengths.to(x.device).long().reshape(x.size(1))


def reversed_rows(x: Tensor, real: Tensor) -> Tensor:
    """`reverse_sequence` of `x`, [T, B, ...], given its `real_steps`."""
    step = torch.arange(x.size(0), device=x.device).unsqueeze(1)
    # Not `where`: OpenVINO would select through float32, and round large positions.
    source = step + real.long() * (real.sum(0) - 1 - 2 * step)
    return _at_steps(x, source.flatten(), source.size(0)).reshape_as(x)


def _at_steps(x: Tensor, source: Tensor, count: int) -> Tensor:
    """For each of `count` * B entries of `source`, that step of its row."""
    row = torch.arange(x.size(1), device=x.device).repeat(count)
    return x.flatten(0, 1).index_select(0, source * x.size(1) + row)


def _direction(
    mode: str,
    x: Tensor,
    ends: Tensor,
    real: Tensor,
    resets: Tensor | None,
    h0: Tensor,
    c0: Tensor,
    weights: list[Tensor],
    bias: bool,
    training: bool,
    backwards: bool,
) -> Results:
    shown, ran = real.unsqueeze(2), (ends > 0).unsqueeze(1)
    x = _kept(shown, reversed_rows(x, real) if backwards else x)
    if mode == "LSTM" or mode == "RNN_RELU":
        x = torch.cat([x, (~shown).type_as(x)], 2)
        weights = [_with_freezing_column(mode, weights[0])] + weights[1:]  # noqa: RUF005
    # The state of an empty row is padding too: NaN in it must not reach the weights' gradients.
    h, c = _kept(ran, h0), _kept(ran, c0)
    if resets is None:
        results = on_full_rows(mode, x, h, c, weights, bias, training)
    else:
        if backwards:
            resets = reversed_rows(torch.cat([resets[1:], torch.zeros_like(resets[:1])]), real)
        results = _step_by_step(mode, x, ~resets.unsqueeze(2), h, c, weights, bias, training)
    y = results[0]
    h = _at_steps(y, ends - (ends > 0).long(), 1).unsqueeze(0)
    y = _kept(shown, reversed_rows(y, real) if backwards else y)
    return y, torch.where(ran, h, h0), torch.where(ran, results[2], c0)


def _kept(mask: Tensor, x: Tensor) -> Tensor:
    return torch.where(mask, x, torch.zeros_like(x))


def _with_freezing_column(mode: str, w_ih: Tensor) -> Tensor:
    """Weights for one more feature, 1 in the padding, that holds an LSTM's `c` and keeps a ReLU from overflowing."""
    # OpenVINO needs constant weights, and folds nothing that negates or reads a shape.
    zeros, level = w_ih[:, :1].detach() * 0, 3e4  # The level saturates a gate, and fits float16.
    if mode == "LSTM":
        gate = zeros.reshape(4, -1, 1)[0]
        return torch.cat([w_ih, torch.cat([gate - level, gate + level, gate, gate])], 1)
    return torch.cat([w_ih, zeros - level], 1)


@torch.jit.script_if_tracing  # type: ignore[untyped-decorator]
def _step_by_step(
    mode: str, x: Tensor, goes_on: Tensor, h: Tensor, c: Tensor, weights: list[Tensor], bias: bool, training: bool
) -> Results:
    outputs: list[Tensor] = []
    for t in range(x.size(0)):
        h, c = _kept(goes_on[t], h), _kept(goes_on[t], c)
        y, h, c = on_full_rows(mode, x[t].unsqueeze(0), h, c, weights, bias, training)
        outputs.append(y)
    return torch.cat(outputs), h, c


# A graph of `torch.fx` has no loops, so it calls this function.
torch.fx.wrap("_step_by_step")
