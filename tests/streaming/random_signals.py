"""Random models of a signal [B, 3, T], in chunks against the whole. `python -m tests.streaming.random_signals 0 2000`.

Each block keeps the signal's length. A causal model must stream. Another may look ahead: it must then be refused, or
else be right, as where a later delay makes up for it.
"""

import sys

import numpy as np

import opforge as of
from opforge import ops
from tests.streaming.chunks import chained

CHANNELS, STEPS = 3, 41


class Model:
    """Calling it makes the same choices each time, on arrays or on traced values."""

    def __init__(self, seed, is_causal):
        self.seed, self.is_causal = seed, is_causal

    def __call__(self, x):
        self.random = np.random.default_rng(self.seed)
        for _ in range(self.pick(1, 2, 3)):
            x = self.block(x)
        return x

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def weights(self, *shape):
        return self.random.uniform(-0.7, 0.7, shape).astype(np.float32)

    def block(self, x):
        blocks = (self.conv, self.pool, self.shift, self.resampled, self.layer, self.scan, self.rows, self.branches)
        return self.pick(*blocks, self.frames, self.totals, self.padded_block)(x)

    def split(self, total):
        """Padding before and after."""
        after = 0 if self.is_causal else self.pick(0, 0, *range(total + 1))
        return total - after, after

    def padded(self, x, before, after):
        how = self.pick("zeros", "value", "concat", "edge")
        if how == "concat":
            ends = [ops.broadcast_to(self.weights(x.shape[1], n), (*x.shape[:2], n)) for n in (before, after)]
            return ops.concat([ends[0], x, ends[1]], 2)
        options = {"zeros": {}, "value": {"value": 0.3}, "edge": {"mode": "edge"}}[how]
        return ops.pad(x, [(0, 0), (0, 0), (before, after)], **options)

    def window(self, x, reach, function):
        """`function(x, pads)` shortens its padded input by `reach`."""
        how, (before, after) = self.pick("pad", "own", "chomp", "afterwards"), self.split(reach)
        if how == "pad":
            return function(self.padded(x, before, after), (0, 0))
        if how == "own" or not reach:
            return function(x, (before, after))
        if how == "chomp":
            return function(x, (reach, reach))[:, :, after : after - reach or None]
        return ops.pad(function(x, (0, 0)), [(0, 0), (0, 0), (before, after)], value=self.pick(0, -0.2))

    def conv(self, x):
        size, dilation, groups = self.pick(1, 2, 3), self.pick(1, 1, 3), self.pick(1, CHANNELS)
        w, bias = self.weights(CHANNELS, CHANNELS // groups, size), self.weights(CHANNELS)
        options = {"dilations": dilation, "groups": groups}
        return self.window(
            x, (size - 1) * dilation, lambda x, pads: ops.tanh(ops.conv(x, w, bias, pads=[pads], **options))
        )

    def pool(self, x):
        size, options = self.pick(2, 3), self.pick({}, {"count_pads": True}, {"count_pads": False})
        pool = ops.avg_pool if options else ops.max_pool
        return self.window(x, size - 1, lambda x, pads: pool(x, size, strides=1, pads=[pads], **options))

    def shift(self, x):
        count = self.pick(1, 2, 4)
        if not self.is_causal and self.pick(True, False):
            return self.padded(x[:, :, count:], 0, count)
        if self.pick(True, False):
            return self.padded(x, count, 0)[:, :, : self.pick(-count, x.shape[2])]
        return ops.pad(x[:, :, :-count], [(0, 0), (0, 0), (count, 0)])

    def resampled(self, x):
        """Up by a transposed convolution, and down again by a stride."""
        stride, size, steps = self.pick(1, 2, 3), self.pick(1, 2, 5), x.shape[2]
        first = self.split(max(size - stride, 0))[1]
        up = ops.conv_transpose(
            x,
            self.weights(CHANNELS, CHANNELS, size),
            self.weights(CHANNELS),
            strides=stride,
            output_padding=max(stride - size, 0),
        )
        up, size = up[:, :, first : first + steps * stride], self.pick(1, 2, 4)
        pads = self.split(max(size - self.pick(1, stride), 0))
        return ops.conv(up, self.weights(CHANNELS, CHANNELS, size), strides=stride, pads=[pads])

    def layer(self, x, seq_axis=None):
        (function, gates), seq_axis = self.pick((of.gru, 3), (of.lstm, 4), (of.rnn, 1)), self.pick(0, 1)
        h0 = self.pick(None, ops.broadcast_to(self.weights(1, 1, CHANNELS), (1, x.shape[0], CHANNELS)))
        w_ih, w_hh = self.weights(2, 1, gates * CHANNELS, CHANNELS)
        y = function(ops.moveaxis(x, 2, seq_axis), None, w_ih, w_hh, h0=h0, seq_axis=seq_axis)[0]
        return ops.moveaxis(y, seq_axis, 2)

    def scan(self, x):
        decay, start = self.weights(CHANNELS), ops.full(x.shape[:2], self.pick(0, 0.5), dtype="float32", like=x)
        _, ys = ops.scan(lambda h, x: (h * decay + x, h - x), start, ops.transpose(x, (2, 0, 1)))
        return ops.transpose(ys, (1, 2, 0))

    def rows(self, x):
        """Frames as the rows of a layer that runs both ways along the channels."""
        batch, _, steps = x.shape
        order, sizes = self.pick(((0, 2, 1), (batch, steps)), ((2, 0, 1), (steps, batch)))
        if order[0] and isinstance(batch, of.Dim):
            order, sizes = (0, 2, 1), (batch, steps)
        frames = ops.reshape(ops.transpose(x, order), (batch * steps, CHANNELS, 1))
        h0 = ops.zeros((2, batch * steps, 2), dtype="float32", like=x)
        y = of.gru(frames, None, self.weights(2, 6, 1), self.weights(2, 6, 2), h0=h0)[0]
        return ops.transpose(ops.reshape(ops.sum(y, 2), (*sizes, CHANNELS)), np.argsort(order))

    def frames(self, x):
        y = ops.layer_norm(ops.transpose(x, (0, 2, 1)) @ self.weights(CHANNELS, 6), epsilon=0.1)
        return ops.transpose(ops.max(ops.softmax(y.reshape(*y.shape[:2], CHANNELS, 2), 2), 3), (0, 2, 1))

    def totals(self, x):
        """At a fixed length, a range would be a constant like any other."""
        counts = ops.arange(1, x.shape[2] + 1, dtype="float32", like=x) if self.seed % 5 else 8
        return ops.cumulative_sum(x, 2) / counts

    def branches(self, x):
        a, b = self.block(x), self.pick(self.shift, self.conv, ops.copy)(x)
        return a * b + a if self.pick(True, False) else ops.conv(ops.concat([a, b], 1), self.weights(CHANNELS, 6, 1))

    def padded_block(self, x):
        """A block that sees the padding too, and whose first or last results are dropped."""
        before, after = self.pick(1, 3), self.pick(0, 2)
        y, first = self.block(self.padded(x, before, after)), self.pick(0, 1, before)
        return y[:, :, first : first + x.shape[2]]


def check(seed, backend="native"):
    """Whether the model was accepted."""
    model, random = Model(seed, is_causal=seed % 3 > 0), np.random.default_rng(seed)
    x = random.standard_normal((2, CHANNELS, STEPS), np.float32)
    graph = of.trace(
        model, of.TensorType("float32", ("B" if seed % 2 else 2, CHANNELS, STEPS if seed % 5 == 0 else "T"))
    )
    expected = model(x)
    try:
        graph = of.streaming(graph, {"x": 2})
    except of.ModelError as error:
        assert not model.is_causal, f"seed {seed}: {error}"
        assert "ahead" in str(error), f"seed {seed}: {error}"
        return False
    (actual,) = chained(of.compile(graph, backend).stream(), [x], [2], [2], [*random.integers(0, 4, 5), 9])
    np.testing.assert_allclose(actual, expected, atol=2e-5, rtol=1e-4, err_msg=f"seed {seed}")
    return True


if __name__ == "__main__":
    seeds = range(int(sys.argv[1]), int(sys.argv[2]))
    print(sum(check(seed, *sys.argv[3:]) for seed in seeds), "of", len(seeds), "models stream")
