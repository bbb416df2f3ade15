"""The programs to record. Each function declares inputs with `data` and yields `(case, output)` pairs."""

import itertools

import numpy as np
import paddle
import paddle.nn.functional as F
from building import LEGACY, parameter, raw
from control import arrays, branches, cell_loops, loops
from edges import edges, element_types, releases
from grids import grid_sampling, grid_ties, scattering
from networks import Classifier, Detector, Recogniser
from paddle import nn
from ragged import ragged_recurrent, ragged_sequences, ragged_tagger
from selection import assignment, decoding, pixels, selection
from training import gradients, recurrent, recurrent_gradients


def arithmetic(data):
    x, y, positive = data("B", 3, 2), data(3, 1), data("B", 3, 2, low=0.5)
    i, j = data("B", 6, dtype="int64", low=-9, high=9), data(6, dtype="int64", values=[[2, -2, 3, -3, 5, -5]] * 2)
    for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum", "remainder"):
        yield name, getattr(paddle, name)(x, y)
        yield f"{name} of integers", getattr(paddle, name)(i, j)
    yield "floor_divide", paddle.floor_divide(i, j)
    yield "elementwise_pow", paddle.pow(positive, y)
    yield "pow", paddle.pow(positive, 1.5)
    yield "pow of integers", paddle.pow(i, 2)
    for name in ("equal", "not_equal", "less_than", "less_equal", "greater_than", "greater_equal"):
        yield name, getattr(paddle, name)(i, j)
    for name in ("logical_and", "logical_or", "logical_xor"):
        yield name, getattr(paddle, name)(x > 0, y > 0)
    yield "logical_and of numbers", paddle.logical_and(i, j)
    yield "logical_not", paddle.logical_not(i)
    for name in ("bitwise_and", "bitwise_or", "bitwise_xor"):
        yield name, getattr(paddle, name)(x > 0, positive > 2)
    yield "bitwise_not", ~(x > 0)
    yield "where", paddle.where(x > 0, x, positive)
    yield "scale", paddle.scale(x, 2.5, 1.0)
    yield "scale with the bias first", paddle.scale(x, 2.5, 1.0, bias_after_scale=False)
    yield "scale by a tensor", paddle.scale(x, data(1), 0.5)
    yield "scale of integers", paddle.scale(i, 2.5, 1.5)
    yield "clip", paddle.clip(x, -1.0, 2.0)
    yield "clip below", paddle.clip(x, min=0.5)
    yield "clip of integers", paddle.clip(i, max=3)
    yield "clip by a tensor", paddle.clip(x, data(1, high=0), 1.0)
    yield "add_n", paddle.add_n([x, positive, x])
    for dtype in ("int32", "bool"):
        yield f"cast to {dtype}", x.astype(dtype)
    a, b = data("B", 3, 3), data("B", 3, 3)
    for first, second in itertools.product((False, True), repeat=2):
        yield f"matmul, transposing {first} and {second}", paddle.matmul(a, b, first, second)
    yield "matmul by a vector", paddle.matmul(a, data(3))
    yield "bmm", paddle.bmm(a, b)
    yield "linear", F.linear(x, parameter(2, 3), parameter(3))
    yield "cross", paddle.cross(a, b, axis=2)
    yield "cross on the default axis", paddle.cross(a, b)
    if LEGACY:
        rows = data("B")
        yield "axis 0", raw("elementwise_mul", {"X": x, "Y": rows}, axis=0)
        yield "axis 1", raw("elementwise_sub", {"X": a, "Y": data(3)}, axis=1)
        yield "axis 1 of the second operand", raw("elementwise_div", {"X": data(3), "Y": positive}, axis=1)
        yield "matmul v1", raw("matmul", {"X": a, "Y": b}, transpose_X=True, alpha=0.5)
        yield "mul", raw("mul", {"X": x, "Y": parameter(6, 2)})
        yield "mul over one axis", raw("mul", {"X": x, "Y": parameter(2, 4)}, x_num_col_dims=2)


def activations(data):
    x, positive = data("B", 3, 4, low=-8, high=8), data("B", 4, low=0.1)
    for name in ["abs", "ceil", "cos", "erf", "exp", "floor", "round", "sign", "sin", "square", "tanh"]:
        yield name, getattr(paddle, name)(x)
    yield "round of halves", paddle.round(data(4, values=[[-1.5, -0.5, 0.5, 2.5]] * 2))
    for name in ("log", "reciprocal", "rsqrt", "sqrt"):
        yield name, getattr(paddle, name)(positive)
    for name in [
        "celu",
        "elu",
        "gelu",
        "hardsigmoid",
        "hardswish",
        "hardtanh",
        "leaky_relu",
        "log_sigmoid",
        "log_softmax",
        "mish",
        "relu",
        "relu6",
        "selu",
        "sigmoid",
        "silu",
        "softmax",
        "softplus",
        "softsign",
        "swish",
        "tanhshrink",
    ]:
        yield name, getattr(F, name)(x)
    yield "celu with alpha", F.celu(x, 2.0)
    yield "elu with alpha", F.elu(x, 0.5)
    yield "approximate gelu", F.gelu(x, approximate=True)
    yield "hardsigmoid with a slope", F.hardsigmoid(x, 0.2, 0.4)
    yield "leaky_relu with a slope", F.leaky_relu(x, 0.3)
    yield "softplus with a threshold", F.softplus(x, 0.5, 1.0)
    yield "softmax on axis 1", F.softmax(x, 1)
    yield "log_softmax on axis 0", F.log_softmax(x, 0)
    yield "prelu", F.prelu(x, parameter(1))
    yield "prelu by channel", F.prelu(x, parameter(3))
    yield "prelu by last axis", F.prelu(x, parameter(4), "NLC")
    if LEGACY:
        yield "prelu by element", raw("prelu", {"X": x, "Alpha": parameter(1, 3, 4)}, mode="element")
    else:
        yield "prelu by element", paddle._C_ops.prelu(x, parameter(1, 3, 4), "NCHW", "element")
    for mode in ("upscale_in_train", "downscale_in_infer"):
        yield f"dropout, {mode}", F.dropout(x, 0.25, training=False, mode=mode)


def reductions(data):
    x, i = data("B", 3, "T", low=-2, high=2), data("B", 3, dtype="int32")
    for name in ("sum", "mean", "max", "min", "prod", "logsumexp", "all", "any"):
        operand = x > 0 if name in ("all", "any") else x
        yield name, getattr(paddle, name)(operand)
        yield f"{name} over two axes", getattr(paddle, name)(operand, [0, -1])
        yield f"{name}, keeping the axis", getattr(paddle, name)(operand, 1, keepdim=True)
    yield "sum of int32", paddle.sum(i, 1)
    yield "sum of bools", paddle.sum(x > 0, 1)
    yield "prod of int32", paddle.prod(i, 1)
    for name in ("argmax", "argmin"):
        yield name, getattr(paddle, name)(x)
        yield f"{name} along an axis", getattr(paddle, name)(x, -1, keepdim=True, dtype="int32")
    yield "argmax of everything, keeping the axes", paddle.argmax(x, keepdim=True)
    yield "cumsum", paddle.cumsum(x, 1)
    yield "cumsum of everything", paddle.cumsum(x)
    for order in (0, 1, 2, 3, np.inf, -np.inf):
        yield f"norm of order {order}", paddle.linalg.norm(x, order, axis=1)
    yield "normalize", F.normalize(x)
    scores, labels = data("B", 4, "T"), data("B", 1, "T", dtype="int64", low=0, high=4)
    yield "cross entropy", F.softmax_with_cross_entropy(scores, labels, ignore_index=2, axis=1)
    soft = F.softmax(data("B", 4, "T"))
    yield "cross entropy of soft labels", F.softmax_with_cross_entropy(scores, soft, soft_label=True)
    rows, classes = data("B", 4), data("B", 1, dtype="int64", low=0, high=4)
    yield "cross entropy of probabilities", F.cross_entropy(F.softmax(rows), classes, use_softmax=False)
    if LEGACY:
        yield "mean v1", raw("mean", {"X": x})
        yield "exclusive reverse cumsum", raw("cumsum", {"X": x}, axis=2, exclusive=True, reverse=True)
    else:
        yield "mean_all", paddle._C_ops.mean_all(x)
        yield "exclusive reverse cumsum", paddle._C_ops.cumsum(x, 2, False, True, True)


def shapes(data):
    x, single = data("B", "T", 6), data("B", 1, 3, 1)
    rows, steps = paddle.shape(x)[0], paddle.shape(x)[1]
    count = data(1, dtype="int32", values=[[2], [3]])
    yield "shape", paddle.shape(x)
    yield "numel", paddle.numel(x)
    yield "reshape by computed sizes", x.reshape([rows * steps, 6 // 2, -1])
    yield "reshape by a quotient", x.reshape([rows, steps * 6 // 3, 3])
    yield "reshape by data", x.reshape([0, count, -1])
    yield "transpose", x.transpose([2, 0, 1])
    yield "flatten", x.flatten(1, -1)
    yield "flatten a scalar", x.sum().flatten()
    yield "squeeze", single.squeeze([1, -1])
    yield "squeeze everything", data(2, 1, 3).squeeze()
    yield "squeeze an axis that is not 1", single.squeeze([1, 2])
    yield "unsqueeze", x.unsqueeze([0, 2])
    yield "unsqueeze one after another", x.unsqueeze([2, 0, -1])
    yield "flip", x.flip([0, 2])
    yield "roll", paddle.roll(x, [1, -8], [1, 2])
    yield "roll everything", paddle.roll(x, 4)
    yield "concat", paddle.concat([x, x * 2], -1)
    yield "stack", paddle.stack([x, x * 2], 1)
    yield "split evenly", paddle.split(x, 3, 2)[1]
    yield "split by sizes", paddle.split(x, [1, -1, 2], 1)[1]
    yield "unstack", paddle.unstack(x, 2)[4]
    yield "unbind", paddle.unbind(x, 2)[1]
    yield "expand", single.expand([2, -1, 2, -1, steps])
    yield "expand_as", data(6).expand_as(data(2, 6))
    yield "tile", single.tile([2, 1, 2])
    yield "tile to a higher rank", single.tile([2, 1, steps, 1, 1])
    yield "tril", paddle.tril(x, 1)
    yield "triu", paddle.triu(x, -1)
    yield "assign", paddle.assign(x)
    yield "assign values", paddle.assign(np.array([[1.5, -2], [0, np.inf]], "float32"))
    yield "assign integers", paddle.assign(np.array([3, -7], "int64"))
    yield "full", paddle.full([rows, 2], -np.inf)
    yield "full by data", paddle.full([count, 2], 7, "int64")
    yield "full of a tensor", paddle.full([2], data(1))
    yield "full_like", paddle.full_like(x, 2.0, "int32")
    yield "zeros_like", paddle.zeros_like(x)
    yield "arange", paddle.arange(1, steps, 2, dtype="int32")
    yield "arange of floats", paddle.arange(0.5, 2.0, 0.25, dtype="float32")
    yield "arange by data", paddle.arange(count, dtype="int32")
    if LEGACY:
        yield "fill_zeros_like", raw("fill_zeros_like", {"X": x})
        yield "reverse", raw("reverse", {"X": x}, axis=[1])
        yield "share_data", raw("share_data", {"X": x})
        yield "expand v1", raw("expand", {"X": x}, expand_times=[1, 2, 1])
        yield "flatten2", raw("flatten2", {"X": x}, extra=["XShape"], axis=2)
        yield (
            "batch size like",
            raw("fill_constant_batch_size_like", {"Input": x}, shape=[2, 3, -1], input_dim_idx=1, output_dim_idx=2),
        )
    else:
        yield "share_data_", x.detach()
        yield "shape in int32", paddle._C_ops.shape(x)
        yield (
            "batch size like",
            paddle._C_ops.full_batch_size_like(x, [2, 3, -1], x.dtype, 0.5, 1, 2, paddle.CPUPlace()),
        )


def indexing(data):
    x, image = data("B", "T", 6), data(1, 2, 3, 3)
    bound = data(1, dtype="int32", values=[[2], [-1]])
    ids, picks = data("B", "T", dtype="int64", low=0, high=4), data(3, dtype="int64", low=0, high=4)
    yield "slice", paddle.slice(x, [1, 2], [1, -4], [100, -1])
    yield "slice to the end", x[:, 2:]
    yield "slice by a size", x[:, :, : paddle.shape(x)[1]]
    yield "slice by data", paddle.slice(x, [1], [0], [bound])
    yield "index", x[:, -1, 2]
    yield "index by data", x[:, bound.reshape([])]
    yield "stride", x[:, ::2, 1:5:3]
    yield "stride backwards", x[:, ::-1, 4:0:-2]
    yield "stride and index", x[0, ::2]
    yield "stride backwards to -1", paddle.strided_slice(x, [2], [4], [-1], [-2])
    yield "gather", paddle.gather(x, picks, 2)
    yield "gather by a column", paddle.gather(x, picks.reshape([3, 1]), 1)
    yield "index_select", paddle.index_select(x, picks, 1)
    yield "gather_nd", paddle.gather_nd(x, data(3, 2, dtype="int64", low=0, high=2))
    yield "take_along_axis", paddle.take_along_axis(data(3, 4), picks.reshape([3, 1]), 1)
    yield "embedding", F.embedding(ids, parameter(4, 2))
    yield "embedding with padding", F.embedding(ids, parameter(4, 2), padding_idx=1)
    yield "one_hot", F.one_hot(ids, 4)
    yield "sequence_mask", F.sequence_mask(picks, 5, "float32")
    yield "sequence_mask to the longest", F.sequence_mask(picks + 1)
    yield "pad", F.pad(x, [0, 1, 2, 0, 1, 1], value=0.5)
    for mode, layout in itertools.product(("constant", "reflect", "replicate", "circular"), ("NCHW", "NHWC")):
        yield f"pad, {mode}, {layout}", F.pad(image, [1, 2, 0, 1], mode, 0.5, data_format=layout)
    if LEGACY:
        yield "lookup_table", raw("lookup_table", {"Ids": ids.unsqueeze(-1), "W": parameter(4, 2)})


def convolutions(data):
    x, last = data(1, 4, "H", "W"), data(1, "H", "W", 4)
    for case, keywords in {
        "plain": {},
        "padded and strided": {"padding": [1, 2], "stride": [2, 3]},
        "padded unevenly": {"padding": [0, 1, 2, 0], "stride": 2},
        "dilated": {"dilation": [2, 1], "padding": 1, "stride": 2},
        "same": {"padding": "SAME", "stride": 2},
        "same and dilated": {"padding": "SAME", "dilation": 2, "stride": [1, 3]},
        "valid": {"padding": "VALID", "stride": 2},
    }.items():
        yield f"conv2d, {case}", F.conv2d(x, parameter(1, 4, 3, 2), **keywords)
    yield "groups", F.conv2d(x, parameter(2, 2, 3, 3), parameter(2), groups=2, stride=2)
    yield "depthwise", F.conv2d(x, parameter(8, 1, 3, 3), groups=4, stride=3)
    yield "channels last", F.conv2d(last, parameter(2, 4, 3, 2), parameter(2), 2, [1, 0], data_format="NHWC")
    yield "conv1d", F.conv1d(data("B", 2, "W"), parameter(2, 2, 3), parameter(2), padding=1, dilation=2)
    yield "conv3d", F.conv3d(data(1, 1, 3, "T", 4), parameter(2, 1, 2, 2, 2), stride=2, padding=[1, 0, 1])
    small = data(1, 2, "B", 3)
    for case, keywords in {
        "plain": {"stride": 2},
        "padded": {"stride": 2, "padding": [1, 0], "output_padding": 1},
        "dilated, in groups": {"dilation": 2, "groups": 2, "padding": [0, 1, 1, 0]},
    }.items():
        yield f"conv2d_transpose, {case}", F.conv2d_transpose(small, parameter(2, 1, 3, 2), **keywords)
    yield "conv2d_transpose, same", F.conv2d_transpose(data(1, 2, 3, 4), parameter(2, 1, 3, 3), None, 2, "SAME")
    fixed = data(1, 3, 3, 2)
    yield (
        "conv2d_transpose to a size",
        F.conv2d_transpose(fixed, parameter(2, 1, 3, 3), stride=2, output_size=[8, 7], data_format="NHWC"),
    )


def pooling(data):
    x, last, fixed = data(1, 2, "H", "W"), data(1, "H", "W", 2), data(1, 1, 6, 8)
    for case, keywords in {
        "plain": {"kernel_size": [3, 2]},
        "padded": {"kernel_size": 3, "stride": 2, "padding": 1},
        "ceil": {"kernel_size": 2, "ceil_mode": True},
        "padded and ceil": {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True},
        "padded unevenly": {"kernel_size": 3, "stride": 2, "padding": [0, 1, 1, 0]},
        "padded unevenly and ceil": {"kernel_size": 3, "stride": 2, "padding": [0, 1, 1, 0], "ceil_mode": True},
        "same": {"kernel_size": [2, 3], "stride": 2, "padding": "SAME"},
        "valid": {"kernel_size": 3, "stride": 2, "padding": "VALID"},
    }.items():
        yield f"max, {case}", F.max_pool2d(x, **keywords)
        yield f"average, {case}", F.avg_pool2d(x, **keywords)
        yield f"inclusive average, {case}", F.avg_pool2d(x, exclusive=False, **keywords)
    yield "max, same and ceil", F.max_pool2d(x, 2, 1, "SAME", ceil_mode=True)
    yield "max of a window past the end", F.max_pool2d(x, 2, 2, 1, ceil_mode=True)
    yield "channels last", F.max_pool2d(last, [3, 2], padding=[1, 0], data_format="NHWC")
    yield "max, with indices", F.max_pool2d(x, 3, 2, 1, return_mask=True)[0]
    for size in ([1, 1], [1, 4], [3, 5], [10, 2]):
        yield f"adaptive average to {size}", F.adaptive_avg_pool2d(x, size)
        yield f"adaptive max to {size}", F.adaptive_max_pool2d(x, size)
    yield "adaptive average, dividing evenly", F.adaptive_avg_pool2d(fixed, [2, 4])
    yield "adaptive average, channels last", F.adaptive_avg_pool2d(last, [2, 1], "NHWC")
    yield "pool1d", F.avg_pool1d(data("B", 2, "W"), 3, 2, 1)
    yield "pool3d", F.max_pool3d(data(1, 1, 4, "T", 4), 2)
    if LEGACY:
        yield "global", raw("pool2d", {"X": x}, ksize=[2, 2], paddings=[1, 1], global_pooling=True, pooling_type="avg")
    small = data(1, 1, "B", "T")
    for case, keywords in {
        "doubled": {"scale_factor": 2},
        "by 1.5": {"scale_factor": 1.5},
        "to 4x3": {"size": [4, 3]},
    }.items():
        yield f"nearest, {case}", F.interpolate(small, mode="nearest", **keywords)
        yield f"bilinear, {case}", F.interpolate(small, mode="bilinear", **keywords)
        yield f"bilinear, aligned, {case}", F.interpolate(small, mode="bilinear", align_corners=True, **keywords)
        yield f"bilinear, mode 1, {case}", F.interpolate(small, mode="bilinear", align_mode=1, **keywords)
    yield "nearest, to another's size", F.interpolate(small, paddle.shape(x)[2:])
    yield "nearest, channels last", F.interpolate(last, [3, 4], data_format="NHWC")


def normalization(data):
    x = data("B", 4, 2, 3)

    def statistics(channels):
        return parameter(channels), parameter(channels, low=0.2), parameter(channels), parameter(channels)

    yield "batch_norm", F.batch_norm(x, *statistics(4), epsilon=0.001)
    yield "batch_norm, channels last", F.batch_norm(x, *statistics(3), data_format="NHWC")
    yield "batch_norm of rows", F.batch_norm(data("B", 3), *statistics(3), data_format="NC")
    yield "batch_norm while training", F.batch_norm(x, *statistics(4), training=True)
    yield "layer_norm", F.layer_norm(x, 3, parameter(3), parameter(3), 0.001)
    yield "layer_norm over two axes", F.layer_norm(x, [2, 3], parameter(6), parameter(6))
    yield "layer_norm without weights", F.layer_norm(x, [4, 2, 3])
    yield "instance_norm", F.instance_norm(x, weight=parameter(4), bias=parameter(4))
    yield "group_norm", nn.GroupNorm(2, 4, weight_attr=nn.initializer.Uniform(), bias_attr=nn.initializer.Uniform())(x)
    yield "group_norm, channels last", nn.GroupNorm(3, 3, weight_attr=nn.initializer.Uniform(), data_format="NHWC")(x)


def networks(data):
    for network, x in (
        (Classifier(), data("B", 3, 8, "W")),
        (Recogniser(), data("B", 3, 8, "W")),
        (Detector(), data(1, 3, 8, 12)),
    ):
        network.eval()
        yield type(network).__name__, network(x)


def fluid(data):
    yield "two layers", nn.Linear(4, 2)(F.relu(nn.Linear(3, 4)(data("B", 3))))


def functions(data):
    x, small, large = data("B", 4), data("B", 4, low=-0.9, high=0.9), data("B", 4, low=1.1)
    counts, special = data("B", 4, dtype="int64", low=1), paddle.log(data(4, values=[[-1, 0, 1, np.inf]] * 2))
    for names, operand in (("asinh atan cosh expm1 sinh", x), ("acos asin atanh tan", small), ("acosh", large)):
        for name in names.split():
            yield name, getattr(paddle, name)(operand)
    for name in ("log10", "log1p", "log2"):
        yield name, getattr(paddle, name)(large)
        yield f"{name} of integers", getattr(paddle, name)(counts)
    for name in ("isfinite", "isinf", "isnan"):
        yield name, getattr(paddle, name)(special)
        yield f"{name} of integers", getattr(paddle, name)(counts)
    for name in ("softshrink", "thresholded_relu"):
        yield name, getattr(F, name)(x)
        yield f"{name} at its threshold", getattr(F, name)(paddle.floor(x), 2.0)
    if not LEGACY:
        yield "thresholded_relu with a value", F.thresholded_relu(x, 0.5, -3.0)
    yield "amax", paddle.amax(x, 1, keepdim=True)
    yield "amin", paddle.amin(counts)
    yield "addmm", paddle.addmm(data(1, 3), x, parameter(4, 3), beta=0.5, alpha=-2.0)
    yield "dot", paddle.dot(data(4), parameter(4))
    yield "dot of rows", paddle.dot(counts, counts)
    yield "bilinear", F.bilinear(x, data("B", 2), parameter(3, 4, 2), parameter(1, 3))
    yield "bilinear without a bias", F.bilinear(x, small, parameter(2, 4, 4))


def refused(data):
    """Valid programs that we must not read wrongly."""
    x = data("B", 2, "H", "W")
    yield "digamma", paddle.digamma(x)
    yield "cumprod", paddle.cumprod(paddle.lgamma(x), 1)
    yield "random dropout", F.dropout(x, 0.5)
    yield "random dropout between layers", nn.GRU(3, 2, 2, dropout=0.5)(data("B", "T", 3))[0]
    yield "pooling indices", F.max_pool2d(x, 2, return_mask=True)[1]
    yield "squeeze of unknown sizes", x.squeeze()


FAMILIES = {
    family.__name__: family
    for family in (
        *(arithmetic, activations, reductions, shapes, indexing, convolutions, pooling, normalization),
        *(recurrent, recurrent_gradients, gradients, networks, refused, edges, element_types, releases),
        *(loops, cell_loops, branches, arrays, selection, assignment, decoding, pixels, functions),
        *(grid_sampling, grid_ties, scattering),
        *([fluid, ragged_tagger, ragged_recurrent, ragged_sequences] if LEGACY else []),
    )
}
