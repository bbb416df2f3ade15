"""Fluid programs over ragged (LoD) tensors. Paddle 2.6 has their kernels, though no longer their Python functions."""

import paddle
import paddle.nn.functional as F
from building import parameter, raw
from paddle.static import nn as sequences

LENGTHS = [[5, 2], [1, 4, 3]]
WITH_EMPTY = [[0, 3], [2, 0, 4]]
UNARY = {
    **{name: {} for name in ("abs", "exp", "gelu", "hard_sigmoid", "hard_swish", "leaky_relu", "relu", "relu6")},
    **{name: {} for name in ("softplus", "sqrt", "square", "swish", "tanh", "assign")},
    "cast": {"in_dtype": 5, "out_dtype": 5},
    "clip": {"min": 0.2, "max": 0.6},
}


def projected(x, width):
    product = raw("mul", {"X": x, "Y": parameter(x.shape[1], width)})
    return raw("elementwise_add", {"X": product, "Y": parameter(width)}, axis=1)


def gru(x, h0=None, bias=True, **attrs):
    inputs = {"Input": x, "Weight": parameter(4, 12)}
    inputs |= ({"Bias": parameter(1, 12)} if bias else {}) | ({} if h0 is None else {"H0": h0})
    return raw("gru", inputs, "Hidden", ("BatchGate", "BatchResetHiddenPrev", "BatchHidden"), **attrs)


def lstm(x, output="Hidden", states=None, use_peepholes=False, **attrs):
    inputs = {"Input": x, "Weight": parameter(3, 12), "Bias": parameter(1, 21 if use_peepholes else 12)}
    others = [slot for slot in ("Hidden", "Cell", "BatchGate", "BatchCellPreAct") if slot != output]
    return raw("lstm", inputs | (states or {}), output, others, use_peepholes=use_peepholes, **attrs)


def crf(emissions, **more):
    inputs = {"Emission": emissions, "Transition": parameter(emissions.shape[-1] + 2, emissions.shape[-1])}
    return raw("crf_decoding", inputs | more, "ViterbiPath", dtype="int64")


def ragged_tagger(data):
    """Shaped as Baidu's LAC is."""
    ids = data.ragged(1, lengths=LENGTHS, dtype="int64", low=0, high=9)
    x = raw("lookup_table", {"Ids": ids, "W": parameter(9, 5)})
    for _ in range(2):
        x = paddle.concat([gru(projected(x, 12), is_reverse=reverse) for reverse in (False, True)], 1)
    yield "features", x
    yield "tags", crf(projected(x, 4))


def ragged_recurrent(data):
    x = data.ragged(12, lengths=LENGTHS, low=-1, high=1)
    h, states = data("B", 4), {"H0": data("B", 3), "C0": data("B", 3)}
    yield "gru", gru(projected(x, 12), h)
    yield "gru, origin mode, backwards", gru(projected(x, 12), h, origin_mode=True, is_reverse=True)
    yield "gru of its input", gru(x, h, bias=False, is_reverse=True)
    yield "gru, other activations", gru(projected(x, 12), activation="relu", gate_activation="tanh", origin_mode=True)
    yield "lstm", lstm(projected(x, 12), states=states)
    yield "lstm, backwards", lstm(projected(x, 12), is_reverse=True)
    yield "lstm, peepholes", lstm(projected(x, 12), states=states, use_peepholes=True, is_reverse=True)
    yield "lstm, cell", lstm(x, "Cell", cell_activation="identity", candidate_activation="relu")


def ragged_sequences(data):
    x, y = data.ragged(3, lengths=WITH_EMPTY), data.ragged(3, lengths=LENGTHS)
    for kind in ("average", "sum", "sqrt", "max", "first", "last"):
        yield f"pool, {kind}", sequences.sequence_pool(x, kind, pad_value=0.5)
    yield "reverse", sequences.sequence_reverse(x)
    for start, length in ((-1, 3), (0, 2), (-4, 3), (1, 2)):
        inputs = {"X": x, "Filter": parameter(3 * length, 2)}
        yield f"conv from {start}", raw("sequence_conv", inputs, contextStart=start, contextLength=length)
    inputs = {"X": y, "Filter": parameter(12, 2), "PaddingData": parameter(3, 3)}
    yield "conv, trained padding", raw("sequence_conv", inputs, contextStart=-2, contextLength=4, paddingTrainable=True)
    yield "softmax", sequences.sequence_softmax(projected(y, 1))
    padded, lengths = sequences.sequence_pad(y, paddle.full([1], 7.0))
    yield "pad", padded
    yield "pad, lengths", lengths
    yield "pad to 6", sequences.sequence_pad(y, parameter(3), 6)[0]
    yield "unpad", sequences.sequence_reverse(sequences.sequence_unpad(padded * 2, lengths))
    yield "expand_as", sequences.sequence_expand_as(data("B", 2), y)
    yield "expand", sequences.sequence_expand(data("B", 2), x)
    yield "concat", sequences.sequence_concat([x, y, x])
    yield (
        "im2sequence",
        raw("im2sequence", {"X": data("B", 2, 3, "W")}, kernels=[3, 2], strides=[2, 3], paddings=[1, 0, 1, 2]),
    )
    other = data.ragged(1, lengths=[[3, 4], [2, 6]])
    yield "lod_reset", sequences.sequence_reverse(raw("lod_reset", {"X": y, "Y": other}))
    offsets = data("B", dtype="int32", values=[[0, 7], [0, 5, 8]])
    yield "lod_reset to offsets", raw("lod_reset", {"X": y, "Y": offsets})
    yield "lod_reset to constants", raw("lod_reset", {"X": data(4, 2)}, target_lod=[0, 1, 4])
    yield "crf", crf(x)
    labels = data.ragged(1, lengths=WITH_EMPTY, dtype="int64", low=0, high=3)
    yield "crf, labels", crf(x, Label=labels)
    yield (
        "crf, padded",
        crf(data("B", "T", 4), Length=data("B", 1, dtype="int64", values=[[[5], [2]], [[1], [4], [0]]])),
    )
    yield "steps alone", F.softmax(paddle.log(y * y) * parameter(3))
    for name in sorted(UNARY):
        yield name, raw(name, {"X": F.sigmoid(y)}, **UNARY[name])
    for name in ("add", "sub", "div", "max", "min"):
        yield name, raw(f"elementwise_{name}", {"X": y, "Y": F.sigmoid(y)})
    yield "dropout", F.dropout(y, 0.2, training=False, mode="downscale_in_infer")
    yield "sum", paddle.add_n([y, y])
    yield "layer_norm", F.layer_norm(y, 3)
    yield "matmul", raw("matmul", {"X": y, "Y": parameter(3, 2)})
    yield "matmul_v2", y @ parameter(3, 2)
    yield "embedding", F.embedding(data.ragged(lengths=LENGTHS, dtype="int64", low=0), parameter(4, 2))
    yield "joined rows", paddle.concat([y, y * 2], 0).sum(0)
    yield "over all steps", paddle.mean(y, 0)
    yield "softmax over all steps", F.softmax(y, 0)
    yield "argmax", paddle.argmax(y, 1)
    yield "two inputs", sequences.sequence_pool(x + data.ragged(3, lengths=[[1, 2], [3, 2, 1]]), "sum")
