"""Programs on the edges of what operators accept, and with the operators whose meaning differs between releases."""

import itertools

import numpy as np
import paddle
import paddle.nn.functional as F
from building import LEGACY, RELEASE, parameter, raw


def fixed(data, values, dtype="float32"):
    return data(*np.shape(values), dtype=dtype, values=[values] * 2)


def element_types(data):
    for dtype in ("uint8", "int8", "int16", "int32"):
        x = fixed(data, [0, 3, 7, 100], dtype)
        for scale, bias in ((-1.0, 255.0), (1.0, -1.5), (300.0, 70000.0), (1.0, 3e9)):
            yield f"scale of {dtype} by {scale} and {bias}", paddle.scale(x, scale, bias)
        for value in (-1, 300) if dtype != "int16" else (3e9,):
            yield f"full of {value} as {dtype}", paddle.full([2], value, dtype)
    yield "full of a large integer", paddle.full([1], 2**53 + 1, "int64")
    for name, dtype in itertools.product(("any", "all"), ("float32", "int64")):
        yield f"{name} of {dtype}", getattr(paddle, name)(fixed(data, [[0, 0], [0, 3], [2, 1]], dtype), 1)
    bases, exponents = fixed(data, [2, -1, -1, 1, 3], "int32"), fixed(data, [-1, -3, -2, -5, 3], "int32")
    yield "negative powers of integers", paddle.pow(bases, exponents)
    yield "exp of integers", paddle.exp(bases)
    p, q = fixed(data, [0, 0, 1, 1], "bool"), fixed(data, [0, 1, 0, 1], "bool")
    yield "product of bools", paddle.multiply(p, q)
    yield "order of bools", paddle.less_than(p, q)
    yield "negative of bools", -p
    if RELEASE >= (3, 3):
        yield "floor of integers", paddle.floor(bases)


def edges(data):
    x, image = data("T", 4), data(1, 1, "T", 4)
    for axis, index in ((1, [[2, 0]]), (1, [[2, 0], [1, 1]]), (0, [[1], [3], [0]])):
        indices = fixed(data, index, "int64")
        yield f"take_along_axis {axis}, {index}", paddle.take_along_axis(data(4, 3), indices, axis, broadcast=False)
    yield "index by a size that turns out -1", x[paddle.shape(x)[0] - 5]
    for mode in ("constant", "reflect", "replicate", "circular"):
        yield f"negative pads, {mode}", F.pad(image, [-2, 3, 1, -1], mode, 0.5)
    yield "negative pads by data", F.pad(image, data(4, dtype="int32", values=[[-1, 2, 0, -1], [1, -3, -2, 1]]))
    # B is 2 in one run and 3 in the other, so the window fits in just one of them.
    for name, short in (("dynamic", data(1, 1, "B", "W")), ("static", data(1, 1, 2, 5))):
        for case, keywords in {
            "short": {"kernel_size": [3, 2]},
            "short and padded": {"kernel_size": [5, 2], "stride": 3, "padding": [1, 0]},
            "short and ceil": {"kernel_size": [5, 3], "stride": 3, "ceil_mode": True},
            "past the end": {"kernel_size": 1, "stride": 4, "ceil_mode": True},
        }.items():
            yield f"max, {name}, {case}", F.max_pool2d(short, **keywords)
            yield f"average, {name}, {case}", F.avg_pool2d(short, **keywords)
            yield f"inclusive average, {name}, {case}", F.avg_pool2d(short, exclusive=False, **keywords)
        yield f"conv2d, {name}, short", F.conv2d(short, parameter(2, 1, 3, 3), stride=2)
        for mode, factor in itertools.product(("nearest", "bilinear"), (1.15, [1.15, 2])):
            yield f"{mode}, {name}, by {factor}", F.interpolate(short, scale_factor=factor, mode=mode)
    weights = [parameter(3, low=0.2) for _ in range(4)]
    yield "batch_norm of one row while training", F.batch_norm(data(1, 3), *weights, training=True)
    yield "instance_norm of rows", F.instance_norm(data("B", 3), weight=parameter(3), bias=parameter(3))
    scalar = x.sum()
    yield "softmax of a scalar", F.softmax(scalar)
    yield "cumsum of a scalar", paddle.cumsum(scalar, 0)
    yield "sequence_mask of no lengths", F.sequence_mask(data(0, dtype="int64"))
    kink = fixed(data, [-1, 0, 1])
    differentiate = paddle.static.gradients if LEGACY else paddle.autograd.ir_backward.grad
    yield "gradient of leaky_relu at 0", differentiate(F.leaky_relu(kink, 0.3).sum(), [kink])[0]


def releases(data):
    halves, x = fixed(data, [-1.5, -0.5, 0.5, 2.5]), data("W")
    yield "round of halves", raw("round", {"X": halves}) if LEGACY else paddle.round(halves)
    for start, end in ((4, -1), (-20, -1), (4, -20), (20, 0)):
        yield f"backwards from {start} to {end}", paddle.strided_slice(x, [0], [start], [end], [-1])
    yield "backwards to a size that turns out -1", paddle.strided_slice(x, [0], [2], [paddle.shape(x)[0] - 7], [-1])
    static, dynamic = data(1, 1, 1, 90), data(1, 1, 1, "W")
    yield "scale of 0.7", F.interpolate(static, scale_factor=[1, 0.7])
    yield "scale of 0.7 as a tensor", F.interpolate(static, scale_factor=paddle.assign(np.float32([1, 0.7])))
    yield "scale of a dynamic size", F.interpolate(dynamic, scale_factor=[1, 7 / 3], mode="bilinear")
    yield "scale of a larger dynamic size", F.interpolate(dynamic.tile([1, 1, 1, 10]), scale_factor=[1, 0.7])
    yield "zeros in a dynamic shape", data("B", "T", 4).reshape([0, 0, 2, 2])
    yield "zeros in the shape of an empty tensor", paddle.shape(data(0, 3).reshape([0, 0]))
    if RELEASE >= (3, 2) and not LEGACY:
        yield "0 and -1 in the shape of an empty tensor", data(2, 0).reshape([0, -1])
        yield "logsumexp of nothing", paddle.logsumexp(data(0, "B"), 0)
    if not LEGACY or RELEASE < (3, 0):
        yield "argmax of a scalar, keeping the axis", paddle.argmax(x.sum(), 0, keepdim=True)
    if RELEASE >= (3, 0):
        yield "sum of two float types", paddle.add(halves, data(4, dtype="float64"))
    if LEGACY and RELEASE == (3, 0):
        matrix = data("B", 2, 3)
        flat = raw("flatten2", {"X": matrix}, extra=["XShape"], axis=2)
        yield "gradient of flatten2, which also names X", paddle.static.gradients(flat.sin(), [matrix])[0]
