"""Random networks as frames, beside the interpreter. `python -m tests.frames.test_random_networks FIRST COUNT`."""

import numpy as np
import pytest

from opforge import ops
from opforge.core.tracing import trace
from opforge.core.types import TensorType
from tests.frames.seeds import Seeded, print_failures

WIDTHS = (1, 2, 3, 4, 8, 12, 16, 33)


class Network(Seeded):
    """Calling it makes the same choices each time. Values are [N, C, *spatial], and earlier ones are used again."""

    def __init__(self, seed):
        super().__init__(seed)
        shape = (self.pick(1, 1, 2), self.pick(*WIDTHS), *[self.pick(1, 2, 5, 9, 17) for _ in range(self.pick(1, 2))])
        self.x = self.random.standard_normal(shape).astype(self.pick("float32", "float32", "float32", "float64"))

    def __call__(self, x):
        self.random, values = np.random.default_rng(self.seed + 1), [x]
        kinds = self.conv, self.conv, self.transposed, self.pool, self.product, self.layer, self.moved, self.moved
        for _ in range(self.pick(2, 4, 7)):
            x = self.pick(*kinds, self.joined, self.joined, self.norm, self.branch)(self.pick(*values[-2:]))
            values.append(self.pick(lambda x: x, ops.tanh, ops.relu)(x[:, :40, :24]))
        return values[-1], self.pick(*values)

    def weights(self, *shape):
        return (self.random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(self.x.dtype)

    def windows(self, x):
        rank = x.ndim - 2
        kernel, strides, dilations = (
            [self.pick(*own) for _ in range(rank)] for own in ((1, 2, 3, 5), (1, 1, 2, 3), (1, 1, 2))
        )
        spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilations, strict=True)]
        groups = self.pick(*[count for count in (1, 1, 2, x.shape[1]) if x.shape[1] % count == 0])
        return kernel, spans, groups, {"strides": strides, "dilations": dilations}

    def conv(self, x):
        kernel, spans, groups, options = self.windows(x)
        before = [self.pick(0, span // 2, span - 1, span + 1) for span in spans]
        pads = [
            (a, max(self.pick(0, 1), span - a - size)) for a, span, size in zip(before, spans, x.shape[2:], strict=True)
        ]
        filters = groups * self.pick(*((1, 1, 2) if groups > 2 else (*WIDTHS, 130)))
        w, bias = self.weights(filters, x.shape[1] // groups, *kernel), self.pick(None, self.weights(filters))
        return ops.conv(x, w, bias, pads=pads, groups=groups, **options)

    def transposed(self, x):
        kernel, spans, groups, options = self.windows(x)
        pads = [(self.pick(0, (span - 1) // 2), self.pick(0, (span - 1) // 2)) for span in spans]
        filters, extra = self.pick(1, 2, 8), [self.pick(0, stride - 1) for stride in options["strides"]]
        w, bias = self.weights(x.shape[1], filters, *kernel), self.pick(None, self.weights(groups * filters))
        return ops.conv_transpose(x, w, bias, pads=pads, groups=groups, output_padding=extra, **options)

    def pool(self, x):
        kernel = [min(self.pick(2, 3), size) for size in x.shape[2:]]
        options = self.pick({}, {"count_pads": True}, {"count_pads": False})
        pads = [(self.pick(0, size - 1), 0) for size in kernel]
        return (ops.avg_pool if options else ops.max_pool)(x, kernel, strides=self.pick(1, 2), pads=pads, **options)

    def product(self, x):
        w = self.weights(self.pick(*WIDTHS, 300), x.shape[-1])
        return self.pick(lambda: x @ w.T, lambda: w @ x.mT, lambda: x @ x.mT / 8, lambda: ops.softmax(x.mT @ x, -1))()

    def layer(self, x):
        rows = ops.reshape(x, (x.shape[0], x.shape[1], -1))[:, :, : self.pick(1, 6)].mT
        (function, gates), hidden, directions = (
            self.pick((ops.gru, 3), (ops.lstm, 4), (ops.rnn, 1)),
            self.pick(4, 7, 40),
            self.pick(1, 2),
        )
        weights = [self.weights(directions, gates * hidden, size) * 4 for size in (rows.shape[2], hidden)]
        lengths = self.pick(None, self.random.integers(0, rows.shape[1] + 1, x.shape[0]))
        return function(rows, lengths, *weights)[0].mT

    def moved(self, x):
        size, axis = x.shape[-1], self.pick(*range(x.ndim))
        widths = [(0, 0)] * (x.ndim - 1) + [(min(2, size - 1), min(1, size - 1))]
        return self.pick(
            lambda: ops.transpose(x, self.random.permutation(x.ndim).tolist())[:2],
            lambda: ops.reshape(
                x, self.pick((1, -1, size), (x.shape[0], x.shape[1], -1), (1, size, -1), (1, -1, 1, size))
            ),
            lambda: ops.pad(x, widths, mode=self.pick("reflect", "edge", "wrap")),
            lambda: ops.pad(x, widths, value=0.3),
            lambda: ops.slice(x, self.pick(0, x.shape[axis] // 2), None, self.pick(1, 2, -1), axis=axis),
            lambda: ops.gather(x, self.random.integers(-size, size, 5), -1),
            lambda: ops.gather(x, np.arange(min(size, 3))[:, None] + np.arange(max(size - 2, 1)), -1).sum(
                self.pick(-1, -2)
            ),
        )()

    def joined(self, x):
        axis = self.pick(*range(1, x.ndim))
        if self.pick(True, False):
            return ops.slice(
                ops.concat([x, x * 2, ops.sin(x)][: self.pick(2, 3)], axis), self.pick(0, 1), None, axis=axis
            )
        first = [self.pick(0, size // 2) for size in x.shape]
        extent = [self.pick(1, size - start) for size, start in zip(x.shape, first, strict=True)][: axis + 1]
        places = np.moveaxis(np.indices(extent), 0, -1) + first[: axis + 1]
        places = self.pick(places, places[:, ::-1].copy())
        return ops.scatter_nd(x, places, ops.cos(x[tuple(map(slice, extent))]))

    def norm(self, x):
        axis = self.pick(*range(1, x.ndim))
        return self.pick(
            lambda: x - x.mean(axis, keepdims=True),
            lambda: ops.cumulative_sum(x, axis) / 4,
            lambda: ops.log_softmax(x, axis),
        )()

    def branch(self, x):
        w, limit = self.weights(x.shape[-1], x.shape[-1]), self.pick(-50, 50)
        return ops.cond(x.mean() > limit, lambda: x @ w, lambda: ops.reverse(x, 1) + 1)[0]


class LoopedNetwork(Network):
    """In place of a branch it has a scan, whose steps read their own weights, and their row beside all rows."""

    def branch(self, x):
        steps, channels, width = self.pick(2, 3), x.shape[1], x.shape[-1]
        rows, test = ops.stack([x * (step + 1) for step in range(steps)]), x.mean() > self.pick(-50, 50)
        filters, w = self.weights(steps, channels, channels, *[1] * (x.ndim - 3), 3), self.weights(steps, width, width)
        pads = [(0, 0)] * (x.ndim - 3) + [(2, 0)]

        def step(carry, own):
            row, filters, w = own
            y = self.pick(
                lambda: ops.conv(carry + row, filters, pads=pads),
                lambda: ops.conv_transpose(carry, filters, pads=pads),
                lambda: self.pick(carry, row) @ self.pick(w, w.T),
                lambda: ops.softmax(row * rows, 0)[-1] + self.norm(carry),
                lambda: ops.cond(test, lambda: carry @ w, lambda: row - carry)[0],
            )()
            return ops.tanh(y), self.pick(y, carry)

        last, ys = ops.scan(step, x, (rows, filters, w), reverse=self.pick(True, False))
        return self.pick(last, ys[0] + ys[-1])

    pool = layer = branch


def network_of(seed):
    return (LoopedNetwork if seed % 1000 >= 500 else Network)(seed)


def graph_of(seed):
    network = network_of(seed)
    return trace(network, TensorType(network.x.dtype, network.x.shape))


def check_seed(seed):
    network = network_of(seed)
    network.check_as_frame(network.x)


@pytest.mark.parametrize("seed", [*range(40), 98, 210, *range(500, 508)])
def test_random_network(seed):
    check_seed(seed)


if __name__ == "__main__":
    print_failures(check_seed, graph_of)
