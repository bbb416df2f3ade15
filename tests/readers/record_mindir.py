"""Export small seeded networks with MindSpore, and record its outputs, for `test_mindir.py`.

Run it in an environment that has MindSpore: `python record_mindir.py tests/data/mindir/2.10`.
"""

import sys
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import nn, ops

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


class Arithmetic(nn.Cell):
    def construct(self, a, b):
        size = ops.abs(a) + 0.5
        y = a + b, a - b, a * b, a / b, ops.RealDiv()(a, b), ops.maximum(a, b), ops.minimum(a, b), ops.pow(size, b)
        y += -a, ops.exp(a), ops.log(size), ops.sqrt(size), ops.square(a), ops.relu(a), ops.sigmoid(a), ops.tanh(a)
        y += a < b, a <= b, a > b, a >= b, a == b, a != b, ops.select(a > b, a, a * 2)
        y += ops.logical_and(a > 0, b > 0), ops.logical_or(a > 0, b > 0), ops.logical_not(a > 0)
        y += (a * 4).astype(ms.int32), a.astype(ms.float16), (a > 0).astype(ms.float32), size.astype(ms.uint8)
        return y


class Axes(nn.Cell):
    def construct(self, x, indices):
        y = ops.CumSum(exclusive=True)(x, 1), ops.CumSum(reverse=True)(x, -1), ops.CumSum(True, True)(x, 0)
        y += ops.ReduceSum()(x, 1), ops.ReduceMean(True)(x, (0, 2)), ops.ReduceMax()(x, ()), ops.ReduceMin()(x, -1)
        y += ops.ReduceSum()(indices, 0), ops.CumSum()(indices, 1), ops.Softmax(1)(x), ops.LogSoftmax(-1)(x)
        y += ops.gather(x, indices, 1), ops.gather(x, indices, 2, 1), ops.gather_nd(x, indices)
        y += ops.ReverseV2((0, -1))(x), ops.stack([x, x * 2], -1), ops.concat([x, x[:, :1]], 1)
        y += ops.Split(-1, 2)(x)[1], ops.Unstack(1)(x)[2], ops.Squeeze()(x[:1, :, :1]), ops.expand_dims(x, -2)
        y += ops.broadcast_to(x[:, :1], (2, -1, 5, -1)), ops.transpose(x, (2, 0, 1)), ops.Flatten()(x)
        return y


class Slices(nn.Cell):
    def construct(self, x):
        y = x[1], x[:, -1], x[..., 1:3], x[::-1], x[:, :, ::2], x[None, 1:, ..., None], x[-9:9], x[:, 2:0:-1, -1]
        y += (ops.strided_slice(x, (1, 0, 2), (2, 2, 3), (1, 1, 1), begin_mask=1, end_mask=2, shrink_axis_mask=4),)
        y += (ops.strided_slice(x, (0, 0, 1), (0, 0, 3), (1, 1, 1), ellipsis_mask=2, new_axis_mask=1),)
        return y


class Layers(nn.Cell):
    def __init__(self):
        super().__init__()
        self.dense = nn.Dense(4, 5, ms.Tensor(floats(5, 4)), ms.Tensor(floats(5)))
        self.bias = ms.Parameter(ms.Tensor(floats(3)), name="shift")

    def construct(self, x):
        y = self.dense(x), self.dense(x[0]), ops.BiasAdd()(x, self.bias)
        y += ops.BatchMatMul(transpose_b=True)(x, x), ops.MatMul(transpose_a=True)(x[0], x[1])
        return y


class Sizes(nn.Cell):
    def construct(self, x):
        rows, steps, width = x.shape
        y = x.reshape((rows * steps, width)), x.reshape((rows, steps * width // 2, 2)), ops.zeros_like(x)
        y += ops.Zeros()((rows + 1, steps - 1), ms.int32), x[:, 1:], x[:, -1], ops.cross(x[..., :3], x[..., 1:])
        return y


class Edges(nn.Cell):
    def construct(self, x, n):
        y = (ops.strided_slice(x, (1, 2), (2, 3), (1, 1), begin_mask=1, shrink_axis_mask=1),)
        y += (ops.strided_slice(x, (1, -1, 1), (2, 3, 4), (1, 1, 2), begin_mask=6, shrink_axis_mask=3),)
        y += ops.Squeeze((0, 1))(x[:1]), ops.ReduceMax()(x[0, 0, 0], 0), ops.Pow()(n, n[::-1]), n.astype(ms.uint8) * 300
        return y


def record(folder, net, *cases, dynamic=None):
    folder.mkdir(parents=True, exist_ok=True)
    arrays = {}
    for case, inputs in enumerate(cases):
        arrays.update({f"{case}/in/{name}": x for name, x in inputs.items()})
        outputs = net(*map(ms.Tensor, inputs.values()))
        arrays.update({f"{case}/out/{position}": y.asnumpy() for position, y in enumerate(outputs)})
    examples = [ms.Tensor(shape=dynamic, dtype=ms.float32)] if dynamic else map(ms.Tensor, cases[0].values())
    ms.export(net, *examples, file_name=str(folder / "model"), file_format="MINDIR")
    np.savez_compressed(folder / "io.npz", **arrays)


def main(root):
    ms.set_context(mode=ms.GRAPH_MODE)
    a, b = floats(2, 3), floats(3)
    a[0, 0] = b[0]
    record(root / "arithmetic", Arithmetic(), {"a": a, "b": b})
    record(root / "axes", Axes(), {"x": floats(2, 3, 4), "indices": np.array([[1, 2], [0, 1]], np.int32)})
    record(root / "slices", Slices(), {"x": floats(2, 3, 4)})
    record(root / "layers", Layers(), {"x": floats(2, 3, 4)})
    if ms.__version__.startswith("2.0."):  # It cannot export these sizes.
        return
    record(root / "edges", Edges(), {"x": floats(2, 3, 4), "n": np.array([2, -1, 3, -3], np.int32)})
    record(root / "sizes", Sizes(), {"x": floats(2, 5, 4)}, {"x": floats(3, 2, 4)}, dynamic=(None, None, 4))
    # MindSpore stores weights beside the graph once they pass this many kilobytes, normally a gigabyte's worth.
    ms.train.serialization.TOTAL_SAVE = 0
    record(root / "external", Layers(), {"x": floats(2, 3, 4)})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
