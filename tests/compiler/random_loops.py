"""Random loops of random ranks, and their comparison with a plain PyTorch loop in float64.

`python tests/compiler/random_loops.py FIRST COUNT` checks any number of them.
"""

import sys

import numpy as np
import torch

from opforge import ops
from opforge.compiler.loops import require_fusable, run_loop
from opforge.core.dims import symbol
from opforge.core.types import TensorType
from opforge.ops.loops import LoopBody

SIZES = (1, 2, 3, 4, 5, 8, 9, 16, 17, 33)
# The most elements of a value in one row.
LARGEST = 700


class Library:
    """The same calls on traced values and, as the oracle, on PyTorch's own operators."""

    def __init__(self, is_torch):
        self.is_torch = is_torch

    def __getattr__(self, name):
        return getattr(torch if self.is_torch else ops, name)

    def pick(self, ours, theirs):
        return theirs() if self.is_torch else ours()


def _normalised(xp, x, axis):
    return xp.pick(lambda: ops.softmax(x, axis), lambda: x.softmax(axis))


UNARY = [
    lambda xp, x: xp.tanh(x),
    lambda xp, x: xp.sigmoid(x),
    lambda xp, x: xp.sin(x),
    lambda xp, x: xp.exp(xp.tanh(x)),
    lambda xp, x: xp.log(x * x + 1),
    lambda xp, x: xp.atan(x) ** 2,
    lambda xp, x: -x * 0.5,
    lambda xp, x: xp.pick(lambda: ops.stop_gradient(x), lambda: x.detach()) + x,
]
BINARY = [
    lambda xp, a, b: a + b,
    lambda xp, a, b: a - b * 0.5,
    lambda xp, a, b: a * b,
    lambda xp, a, b: a / (b * b + 1),
]
# These take a tensor and one of its axes.
ALONG = [
    _normalised,
    lambda xp, x, axis: xp.pick(lambda: ops.cumulative_sum(x, axis), lambda: x.cumsum(axis)) * 0.2,
    lambda xp, x, axis: xp.pick(lambda: ops.reverse(x, axis), lambda: x.flip(axis)),
    lambda xp, x, axis: x - xp.pick(lambda: ops.mean(x, axis, keepdims=True), lambda: x.mean(axis, keepdim=True)) * 0.5,
    lambda xp, x, axis: x.sum(axis) * 0.2,
    lambda xp, x, axis: x.mean(axis),
    lambda xp, x, axis: (xp.tanh(x) * 0.2 + 1).prod(axis),
]


class RandomLoop:
    """Its step is drawn again from the seed for each library, so both see the same program."""

    def __init__(self, seed, most_rows=35, most_steps=70):
        self.seed, r = seed, np.random.default_rng(seed)
        self.rows, self.steps = int(r.choice([1, 2, 3, 7, 8, 19, 35])), int(r.choice([1, 2, 5, 17, 35, 70]))
        self.rows, self.steps = min(self.rows, most_rows), min(self.steps, most_steps)
        self.reverse, self.dtype = bool(r.integers(2)), str(r.choice(["float32", "float32", "float64"]))
        self.is_symbolic, self.threads = bool(r.integers(2)), int(r.integers(1, 4))
        self.mixes_rows = r.random() < 0.15
        sizes = [int(size) for size in r.choice(SIZES, 3)]
        while np.prod(sizes) > LARGEST:
            sizes[int(np.argmax(sizes))] //= 2

        def shape():
            return tuple(size for size in sizes if r.random() < 0.55)

        self.state_shapes = [shape() for _ in range(r.integers(1, 4))]
        self.x_shapes = [shape() for _ in range(r.integers(1, 3))]
        self.row_shapes = [shape() for _ in range(r.integers(2))]
        self.outputs, self.operations = int(r.integers(3)), int(r.integers(3, 14))
        self.axes = [int(r.integers(len(own) + 2)) for own in self.x_shapes]
        self.output_axis = int(r.integers(2))
        self.weight_shapes, self.lengths, self.resets = [], None, None
        self.step(Library(True), *[[torch.zeros(self.rows, *own) for own in group] for group in self._shapes()], None)
        if not self.mixes_rows and r.random() < 0.3:
            self.lengths = r.integers(self.steps + 1, size=self.rows)
        if not self.mixes_rows and r.random() < 0.2:
            self.resets = r.random((self.steps, self.rows)) < 0.2
        states, xs, own = ([r.standard_normal((self.rows, *s)) for s in group] for group in self._shapes())
        xs = [
            np.stack([r.standard_normal(x.shape) for _ in range(self.steps)], a)
            for x, a in zip(xs, self.axes, strict=True)
        ]
        weights = [np.array(r.standard_normal(s) / np.sqrt(s[-2] if len(s) > 1 else 1)) for s in self.weight_shapes]
        self.operands = [x.astype(self.dtype) for x in (*states, *xs, *own, *weights)]
        self.wanted = [r.random() < 0.8 for _ in self.operands]
        self.random = r

    def _shapes(self):
        return self.state_shapes, self.x_shapes, self.row_shapes

    def step(self, xp, states, xs, own, weights):
        """Without `weights`, it notes the shapes of those that it needs."""
        r, given = np.random.default_rng([self.seed, 1]), iter(weights or ())
        rows, pool = states[0].shape[0], [*own, *xs, *states]

        def weight(*shape):
            if weights is not None:
                return next(given)
            self.weight_shapes.append(tuple(shape))
            return torch.zeros(shape)

        def any_of(items):
            return items[int(r.integers(len(items)))]

        def fitted(x, shape):
            """Something of `x` that broadcasts to a row of this shape."""
            place, kept = 0, []
            for axis in range(1, x.ndim):
                if x.shape[axis] in shape[place:]:
                    place = shape.index(x.shape[axis], place) + 1
                    kept.append((axis, place - 1))
            if dropped := tuple(axis for axis in range(1, x.ndim) if axis not in dict(kept)):
                x = x.mean(dropped)
            return x.reshape(rows, *[size if at in dict(kept).values() else 1 for at, size in enumerate(shape)])

        def operation(x):
            shape, kind = tuple(x.shape[1:]), int(r.integers(12))
            axis = int(r.integers(len(shape))) + 1 if shape else None
            if kind < 3:
                return any_of(BINARY)(xp, x, fitted(any_of(pool), shape))
            if kind == 3:
                return any_of(BINARY)(xp, x, weight(*[size if r.random() < 0.7 else 1 for size in shape]))
            if kind == 4 or axis is None:
                return any_of(UNARY)(xp, x)
            if kind == 5:
                return any_of(ALONG)(xp, x, axis)
            if kind == 6:
                flat = x.reshape(-1, shape[-1]) if r.integers(2) else x
                return (flat @ weight(shape[-1], shape[-1])).reshape(rows, *shape)
            if kind == 7 and len(shape) > 1:
                own = x @ x.mT * 0.2 if shape[-2] <= shape[-1] else x.mT @ x * 0.2
                return own if r.integers(2) else x @ weight(*shape[:-2], shape[-1], shape[-1])
            if kind == 8:
                return x.mT if len(shape) > 1 and r.integers(2) else x.reshape(rows, int(np.prod(shape)))
            if kind == 9:
                cut, before = int(r.integers(shape[axis - 1])) + 1, (slice(None),) * axis
                pieces = [xp.tanh(x[(*before, slice(cut, None))]), x[(*before, slice(0, cut, int(r.integers(1, 3))))]]
                return xp.concat(pieces, axis)
            if kind == 10:
                # No rounding moves the largest entry of a sequence.
                chosen = flattened(any_of(xs))
                return x * fitted(weight(chosen.shape[1], shape[-1])[chosen.argmax(1)], shape)
            other = fitted(any_of(xs), shape)
            return xp.where(other > 0, x, fitted(any_of(pool), shape) * 0.5)

        def flattened(x):
            return x.reshape(rows, int(np.prod(x.shape[1:])))

        for _ in range(self.operations):
            pool.append(operation(pool[-1] if r.integers(2) else any_of(pool)))
        if self.mixes_rows:
            pool.append(pool[-1] - pool[-1].mean(0) * 0.5)
        following = [
            state * 0.6 + xp.tanh(fitted(pool[-1] if i == 0 else any_of(pool), tuple(state.shape[1:]))) * 0.2
            if i == 0 or r.random() < 0.8
            else any_of([other for other in states if other.shape == state.shape])
            for i, state in enumerate(states)
        ]
        return [*following, *[any_of([*pool[-3:], *following, *states]) for _ in range(self.outputs)]]

    def body(self):
        rows = symbol("B") if self.is_symbolic else self.rows
        states, xs, own = ([TensorType(self.dtype, (rows, *s)) for s in group] for group in self._shapes())

        def step(states, xs, constants):
            return self.step(Library(False), states, xs, constants[: len(own)], constants[len(own) :])

        return LoopBody.trace(step, states, xs, [*own, *[TensorType(self.dtype, s) for s in self.weight_shapes]])

    def fused(self, operands):
        body = self.body()
        require_fusable(body, has_lengths=self.lengths is not None)
        axes = [*self.axes, *[self.output_axis] * self.outputs]
        return run_loop(body, operands, axes=axes, reverse=self.reverse, lengths=self.lengths, resets=self.resets)

    def plain(self, operands):
        counts = np.cumsum([len(group) for group in self._shapes()])
        states, xs, own, weights = (operands[a:b] for a, b in zip([0, *counts], [*counts, None], strict=True))
        lengths = torch.tensor(np.full(self.rows, self.steps) if self.lengths is None else self.lengths)

        def on(mask, a, b):
            return torch.where(mask.reshape(-1, *[1] * (a.ndim - 1)), a, b)

        ys = {}
        for t in range(self.steps)[:: -1 if self.reverse else 1]:
            given, mark = states, t + self.reverse
            if self.resets is not None and mark < self.steps:
                given = [on(~torch.tensor(self.resets[mark]) | (mark >= lengths), state, 0.0) for state in states]
            slices = [x.select(axis, t) for x, axis in zip(xs, self.axes, strict=True)]
            results = self.step(Library(True), given, slices, own, weights)
            states = [on(t < lengths, new, old) for new, old in zip(results, states, strict=False)]
            ys[t] = [on(t < lengths, y, 0.0) for y in results[len(states) :]]
        return [*states, *[torch.stack(own, self.output_axis) for own in zip(*map(ys.get, sorted(ys)), strict=True)]]


def results_and_gradients(loop, run, dtype, used, device="cpu"):
    operands = [
        torch.tensor(x).to(device, dtype).requires_grad_(w) for x, w in zip(loop.operands, loop.wanted, strict=True)
    ]
    results, wanted = run(operands), [x for x in operands if x.requires_grad]
    seeds = [torch.tensor(np.random.default_rng(i).standard_normal(y.shape)).to(y) for i, y in enumerate(results)]
    losses = [(y * seed).sum() for y, seed, flag in zip(results, seeds, used, strict=False) if flag and y.requires_grad]
    if not losses:
        return [*results, *map(torch.zeros_like, wanted)]
    return [*results, *torch.autograd.grad(sum(losses), wanted, materialize_grads=True, allow_unused=True)]


def check(loop):
    # A GPU's tests draw these loops too, where the CPU's compilers need not be installed.
    from opforge.kernels.cpu import resident

    used, dtype = [loop.random.random() < 0.7 for _ in range(6)], getattr(torch, loop.dtype)
    expected = results_and_gradients(loop, loop.plain, torch.float64, used)
    declined, plan, before = [], resident.plan, torch.get_num_threads()
    resident.plan = lambda call: declined.append(runner) or runner if isinstance(runner := plan(call), str) else runner
    torch.set_num_threads(loop.threads)
    try:
        found = results_and_gradients(loop, loop.fused, dtype, used)
        inferred = loop.fused([torch.tensor(x) for x in loop.operands])
    finally:
        resident.plan = plan
        torch.set_num_threads(before)
    assert not declined, declined
    assert_near(loop, [*found, *inferred], [*expected, *expected[: len(inferred)]])


def assert_near(loop, found, expected):
    tolerance = 1e-9 if loop.dtype == "float64" else 1e-4
    for have, want in zip(found, expected, strict=True):
        scale = max(1.0, float(want.detach().abs().max())) if want.numel() else 1.0
        torch.testing.assert_close(have.double().cpu(), want, rtol=0, atol=tolerance * scale)


def main(kind):
    failures = []
    for seed in range(int(sys.argv[1]), int(sys.argv[1]) + int(sys.argv[2])):
        try:
            check(kind(seed))
        except Exception as error:
            failures.append(seed)
            print(seed, type(error).__name__, " ".join(str(error).split())[:200], flush=True)
    sys.exit(f"{len(failures)} failed: {failures}" if failures else 0)


if __name__ == "__main__":
    main(RandomLoop)
