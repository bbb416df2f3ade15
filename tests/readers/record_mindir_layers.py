"""Export seeded convolutional and recurrent networks with MindSpore, and record its outputs.

Run it in an environment that has MindSpore: `python record_mindir_layers.py tests/data/mindir/2.10`. A second argument
names the folder for the zoo's recogniser.
"""

import sys
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from mindspore.nn.layer import rnns
from record_mindir import floats, record

IS_OLD = ms.__version__.startswith("2.0.")


def seeded(net):
    for parameter in net.get_parameters():
        data = floats(*parameter.shape) * min(0.5, 1.5 / np.sqrt(np.prod(parameter.shape[1:])))
        is_scale = "variance" in parameter.name or "gamma" in parameter.name
        parameter.set_data(ms.Tensor((abs(data) + 0.5 if is_scale else data).astype(np.float32)))
    return net


class Each(nn.Cell):
    """Every layer's results for one input."""

    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.CellList(list(layers))

    def construct(self, x):
        y = ()
        for layer in self.layers:
            result = layer(x)
            y += result if isinstance(result, tuple) else (result,)
        return y


class Wrapped(nn.Cell):
    def __init__(self, operator):
        super().__init__()
        self.operator = operator

    def construct(self, x):
        return self.operator(x)


def free_windows():
    return [
        nn.Conv2d(4, 3, (2, 3), (2, 3), "same", dilation=2, has_bias=True),
        nn.Conv2d(4, 6, 3, 1, "pad", (1, 2, 0, 3), (2, 1), 2),
        nn.Conv2d(4, 4, 2, 2, "valid", group=4),
        nn.BatchNorm2d(4, eps=1e-3),
        nn.MaxPool2d((2, 4), (2, 3), "same"),
        nn.MaxPool2d((2, 3), (2, 1)),
        nn.AvgPool2d((2, 4), (2, 3), "same"),
        nn.AvgPool2d(3, 2),
    ]


def windows():
    return Each(
        *free_windows(),
        nn.BatchNorm2d(4, use_batch_statistics=True),
        nn.MaxPool2d(2, (2, 1), "pad", (0, 1)),
        nn.MaxPool2d(2, 2, "pad", 1, (1, 2), return_indices=True, ceil_mode=True),
        nn.AvgPool2d(3, 2, "pad", 1, ceil_mode=True),
        nn.AvgPool2d(2, 2, "pad", 1, ceil_mode=True, count_include_pad=False),
        nn.AvgPool2d(2, 2, "pad", ceil_mode=True, divisor_override=3),
        nn.AdaptiveAvgPool2d((3, None)),
        nn.AdaptiveMaxPool2d((3, 2)),
        nn.Pad(((0, 0), (0, 0), (1, 2), (0, 1))),
        Wrapped(ops.Argmax(1)),
        # MindSpore 2.0 counts these indices across the channels.
        *[] if IS_OLD else [Wrapped(ops.MaxPoolWithArgmaxV2(3, 2, 1, (1, 2), True, ms.int32))],
    )


def lines():
    pools = nn.MaxPool1d(2, 2, "same"), nn.AvgPool1d(3, 2), nn.AvgPool1d(8, 2)
    return Each(nn.Conv1d(4, 3, 3, 2, "pad", 1, has_bias=True), nn.BatchNorm1d(4), *pools)


def volumes():
    return Each(
        nn.Conv3d(2, 3, (2, 3, 2), (2, 1, 3), "same", has_bias=True),
        nn.Conv3d(2, 3, (2, 1, 2), (2, 1, 3), "pad", (0, 1, 0, 0, 1, 1), (1, 1, 2)),
        nn.BatchNorm3d(2),
        nn.MaxPool3d(2, 2, "same"),
        Wrapped(ops.MaxPool3D(3, 2, "pad", (1, 0, 1, 1, 0, 1), True)),
        nn.AvgPool3d(2, 2, "same"),
    )


class Fused(nn.Cell):
    def __init__(self):
        super().__init__()
        self.stacked = nn.LSTM(4, 3, 2, bidirectional=True)
        self.bare = nn.LSTM(4, 3, has_bias=False, batch_first=True)

    def construct(self, x):
        y, (h, c) = self.stacked(x)
        return y, h, c, self.bare(x)[0]


class Packed(nn.Cell):
    """The operator itself, with several layers, both directions or a projection."""

    def __init__(self):
        super().__init__()
        self.deep, self.both = ops.LSTM(4, 4, 2, True, False, 0.0), ops.LSTM(4, 4, 1, True, True, 0.0)
        self.projected = ops.LSTM(4, 4, 1, True, True, 0.0, 2)
        self.w, self.narrow = (ms.Parameter(ms.Tensor(floats(n, 1, 1)), name=f"w{n}") for n in (288, 240))

    def construct(self, x, h, c):
        y = self.deep(x, h, c, self.w)[:3] + self.both(x, h, c, self.w)[:3]
        return y + self.projected(x, h[:, :, :2], c, self.narrow)[:3]


class Unrolled(nn.Cell):
    def __init__(self):
        super().__init__()
        self.gru, self.rnn = nn.GRU(4, 3, has_bias=False), nn.RNN(4, 3, nonlinearity="relu")
        self.both, self.lstm = nn.GRU(4, 3, bidirectional=True), nn.LSTM(4, 3)

    def construct(self, x, h, lengths):
        y, (last, c) = self.lstm(x, (h, h * 2), lengths)
        return self.gru(x, h, lengths) + self.rnn(x) + self.both(x) + (y, last, c)


class ForDevices(nn.Cell):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(4, 3, bidirectional=True), nn.GRU(4, 3)

    def construct(self, x, lengths):
        y, (h, c) = self.lstm(x)
        return (y, h, c) + self.gru(x, None, lengths)  # noqa: RUF005


def record_for(device, folder, case):
    """The graph that nn.LSTM and nn.GRU export on another device, with their outputs on the CPU."""
    net, other = seeded(ForDevices()), ForDevices()
    record(folder, net, case)
    ms.load_param_into_net(other, {parameter.name: parameter for parameter in net.get_parameters()})
    if device == "gpu":
        other.lstm.rnn.is_gpu = other.gru.rnn.is_gpu = True
    else:
        other.lstm.rnn, other.gru.rnn = rnns._DynamicLSTMAscend(), rnns._DynamicGRUAscend()
    (folder / "model.mindir").unlink()
    ms.export(other, *map(ms.Tensor, case.values()), file_name=str(folder / "model"), file_format="MINDIR")


def normed(channels, filters, kernel, stride=1):
    return nn.SequentialCell(nn.Conv2d(channels, filters, kernel, stride, "pad", kernel // 2), nn.BatchNorm2d(filters))


class Recogniser(nn.Cell):
    """A small CRNN: convolutions, a residual block that halves the height, two LSTM layers, and CTC's classes."""

    def __init__(self):
        super().__init__()
        self.stem = nn.SequentialCell(normed(3, 8, 3), nn.ReLU(), nn.MaxPool2d(3, 2, "same"))
        self.block = nn.SequentialCell(normed(8, 12, 3, (2, 1)), nn.ReLU(), normed(12, 12, 3))
        self.shortcut = nn.SequentialCell(nn.AvgPool2d((2, 1), (2, 1), "same"), normed(8, 12, 1))
        pools = nn.MaxPool2d(2, 2, "same"), nn.MaxPool2d((2, 1), (2, 1), "same")
        self.neck = nn.SequentialCell(nn.ReLU(), *pools, nn.Conv2d(12, 16, 2, pad_mode="valid", has_bias=True))
        self.lstm, self.head = nn.LSTM(16, 12, 2, bidirectional=True), nn.Dense(24, 37)

    def construct(self, image):
        x = self.stem(image)
        x = self.neck(self.block(x) + self.shortcut(x))
        y, _ = self.lstm(ops.transpose(ops.squeeze(x, 2), (2, 0, 1)))
        return (ops.transpose(ops.softmax(self.head(y), 2), (1, 0, 2)),)


def main(root, zoo=None):
    ms.set_context(mode=ms.GRAPH_MODE)
    # Rounded, so that a window has several equal maxima.
    record(root / "windows", seeded(windows()), {"x": np.round(floats(2, 4, 7, 9) * 4) / 4})
    record(root / "lstm", seeded(Fused()), {"x": floats(5, 3, 4)})
    # A length may be 0, or more than the steps.
    case = {"x": floats(3, 4, 4), "h": floats(1, 4, 3), "lengths": np.array([3, 0, 2, 7], np.int32)}
    record(root / "unrolled", seeded(Unrolled()), case)
    case = {"x": floats(5, 3, 4), "lengths": np.array([5, 1, 3], np.int32)}
    record_for("ascend", root / "ascend", case)
    if IS_OLD:
        return
    record_for("gpu", root / "gpu", case)
    record(root / "lines", seeded(lines()), {"x": floats(2, 4, 9)})
    record(root / "volumes", seeded(volumes()), {"x": floats(1, 2, 5, 6, 7)})
    record(root / "packed", seeded(Packed()), {"x": floats(5, 3, 4), "h": floats(2, 3, 4), "c": floats(2, 3, 4)})
    cases = [{"x": floats(*shape)} for shape in ((1, 4, 6, 8), (2, 4, 7, 9))]
    record(root / "free_windows", seeded(Each(*free_windows())), *cases, dynamic=(None, 4, None, None))
    if zoo is not None:
        cases = [{"image": np.round(floats(rows, 3, 32, width) * 4) / 4} for rows, width in ((1, 100), (2, 37))]
        record(zoo, seeded(Recogniser()), *cases, dynamic=(None, 3, 32, None))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
