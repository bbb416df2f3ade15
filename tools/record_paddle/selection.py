"""Sorting, selecting and storing elements; decoding; and moving pixels."""

import paddle
import paddle.nn.functional as F
from building import LEGACY, parameter, raw
from control import each


def selection(data):
    x, ties = data("B", "T", 4), data("B", 6, dtype="int64", low=0, high=3)
    yield from each("topk", paddle.topk(x, 2))
    yield from each("topk, smallest", paddle.topk(x, 3, axis=1, largest=False))
    yield from each("topk by data", paddle.topk(x, data(1, dtype="int32", values=[[1], [3]])))
    if LEGACY:
        yield "top_k", raw("top_k", {"X": x}, extra=["Indices"], k=2)
    yield "argsort", paddle.argsort(x, 1)
    yield "argsort, descending", paddle.argsort(x, descending=True)
    yield "sort", paddle.sort(ties, 0, descending=True)
    yield "nonzero", paddle.nonzero(ties)
    yield "masked_select", paddle.masked_select(x, x > 0)
    yield "masked_select, broadcast", paddle.masked_select(x, data(4) > 0)
    yield "masked_fill", paddle.masked_fill(x, data("T", 1) > 0, -2.5)
    yield "by a mask", x[x.sum(-1) > 0]
    yield "einsum", paddle.einsum("btd,bsd->bts", x, x)
    yield "einsum, implicit", paddle.einsum("...d,de", x, parameter(4, 2))
    yield "einsum of three", paddle.einsum("btd,de,e->tb", x, parameter(4, 2), parameter(2))
    yield from each("meshgrid", paddle.meshgrid(data("H"), data(2), data("B")))
    yield "linspace", paddle.linspace(-1, 2, 7)
    yield "linspace of integers", paddle.linspace(9, -2, 5, "int32")
    yield "linspace by data", paddle.linspace(data(1), data(1), data(1, dtype="int32", values=[[1], [6]]))
    yield "repeat_interleave", paddle.repeat_interleave(x, 2, 1)
    yield "repeat_interleave, flat", paddle.repeat_interleave(ties, 3)
    counts = data("B", dtype="int64", values=[[2, 1], [0, 3, 1]])
    yield "repeat_interleave by data", paddle.repeat_interleave(x, counts, 0)


def assignment(data):
    x, row = data("B", "T", 4), data(4)
    index, rows = data(1, dtype="int64", values=[[1], [2]]).sum(), data(2, dtype="int64", values=[[1, 0], [2, 0]])
    for case, (key, value) in {
        "a number": (0, 1.5),
        "a row": ((slice(None), -1), row),
        "a range": ((slice(None), slice(1, 3)), x[:, :2] * 2),
        "steps": ((..., slice(None, None, 2)), -1),
        "backwards": ((..., slice(None, None, -1)), row),
        "backwards by steps": ((slice(None), slice(3, 0, -2)), x[:, :2]),
        "two axes": ((slice(1, None), 2, slice(-3, -1)), row[:2]),
        "a new axis": ((slice(None), None, 1), x[:, :1]),
        "by data": ((slice(None), index), x[:, 0]),
        "up to data": ((slice(None), slice(None, index)), 0),
        "nothing": ((slice(None), slice(3, 3)), 9),
        "by a mask": (x > 0, 0.5),
        "by indices": (rows, row),
    }.items():
        yield case, paddle.static.setitem(x + 0, key, value)
    yield "added by indices", paddle.index_put(x, (rows * 0, rows * 0), row, accumulate=True)
    yield "integers", paddle.static.setitem(data("B", 3, dtype="int64") + 0, (slice(None), 1), 7)


def decoding(data):
    x, transitions = data("B", "T", 5, low=-2, high=2), parameter(5, 5)
    for case, lengths in {
        "full": [[5, 2], [1, 4, 3]],
        "short": [[3, 1], [1, 1, 1]],
        "empty": [[0, 4], [2, 0, 1]],
    }.items():
        given = data("B", dtype="int64", values=lengths)
        for tags in (False, True):
            # Paddle scores an empty row by its padding.
            yield from each(
                f"{case}, {tags}", paddle.text.viterbi_decode(x, transitions, given, tags)[case == "empty" :]
            )
    yield "gather_tree", F.gather_tree(*[data("T", "B", 3, dtype="int64", low=0, high=high) for high in (9, 3)])
    ties, whole = paddle.floor(x), data("B", dtype="int64", values=[[5, 4], [4, 4, 3]])
    yield from each("ties", paddle.text.viterbi_decode(ties, paddle.floor(transitions), whole, False))


def pixels(data):
    x, last = data("B", 8, 2, "T"), data(1, 2, "T", 8)
    yield "pixel_shuffle", F.pixel_shuffle(x, 2)
    yield "pixel_shuffle, channels last", F.pixel_shuffle(last, 2, "NHWC")
    yield "pixel_unshuffle", F.pixel_unshuffle(data("B", 2, 4, 2), 2)
    yield "pixel_unshuffle, channels last", F.pixel_unshuffle(data("B", 4, 2, 2), 2, "NHWC")
    image = data(1, 2, "H", "W")
    yield "unfold", F.unfold(image, [2, 3], 2)
    yield "unfold, padded and dilated", F.unfold(image, [3, 2], [3, 2], [1, 0, 2, 1], [1, 2])
    line, plane, volume = data(1, 2, "W"), data(1, 1, "B", "T"), data(1, 1, 2, "B", "T")
    for mode, source, size, layouts in (
        ("linear", line, [1], ("NCW", "NWC")),
        ("bicubic", plane, [4, 3], ("NCHW", "NHWC")),
        ("trilinear", volume, [3, 1, 4], ("NCDHW", "NDHWC")),
        ("nearest", volume, [3, 1, 4], ("NCDHW", "NDHWC")),
    ):
        for case, keywords in {"by 1.5": {"scale_factor": 1.5}, "to a size": {"size": size}}.items():
            keywords |= {"mode": mode, "data_format": layouts[0]}
            yield f"{mode}, {case}", F.interpolate(source, **keywords)
            if mode != "nearest":
                yield f"{mode}, aligned, {case}", F.interpolate(source, align_corners=True, **keywords)
                yield f"{mode}, mode 1, {case}", F.interpolate(source, align_mode=1, **keywords)
        yield f"{mode}, channels last", F.interpolate(source, size, mode=mode, data_format=layouts[1])
    yield "bicubic, to one row", F.interpolate(plane, [1, 7], mode="bicubic")
    yield "area", F.interpolate(image, [3, 2], mode="area")
    if LEGACY:
        for mode, source in {
            "nearest": plane,
            "linear": line,
            "bilinear": plane,
            "trilinear": volume,
            "bicubic": plane,
        }.items():
            attrs = {"scale": 1.5, "interp_method": mode, "align_corners": False, "align_mode": 0}
            yield f"old {mode}", raw(f"{mode}_interp", {"X": source}, **attrs)
