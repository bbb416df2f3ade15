"""Random loops with no batch axis: each value has some of four axes, and a step may reduce any of them.

`python -m tests.compiler.loose_loops FIRST COUNT` checks any number of them.
"""

from typing import NamedTuple

import numpy as np
import torch

from opforge.compiler.loops import require_fusable, run_loop
from opforge.core.dims import symbol
from opforge.core.types import TensorType
from opforge.ops.loops import LoopBody
from tests.compiler.random_loops import ALONG, BINARY, SIZES, UNARY, Library, main

LARGEST = 4000


class Named(NamedTuple):
    """`axes` are numbers of the loop's four axes, in rising order."""

    x: object
    axes: tuple


class LooseLoop:
    def __init__(self, seed):
        self.seed, r = seed, np.random.default_rng([seed, 2])
        self.steps, self.reverse = int(r.choice([1, 2, 5, 17, 35])), bool(r.integers(2))
        self.dtype, self.threads = str(r.choice(["float32", "float32", "float64"])), int(r.integers(1, 4))
        self.is_symbolic, self.sizes = r.random() < 0.3, [int(size) for size in r.choice(SIZES, 4)]
        while np.prod(self.sizes) > LARGEST:
            self.sizes[int(np.argmax(self.sizes))] //= 2
        self.groups = [
            [tuple(axis for axis in range(4) if r.random() < 0.55) for _ in range(r.integers(least, 4))]
            for least in (1, 1, 0)
        ]
        self.outputs, self.operations = int(r.integers(3)), int(r.integers(2, 10))
        self.operands = [
            r.standard_normal([*steps, *[self.sizes[axis] for axis in axes]]).astype(self.dtype)
            for steps, group in zip(([], [self.steps], []), self.groups, strict=True)
            for axes in group
        ]
        self.wanted, self.random = [r.random() < 0.7 for _ in self.operands], r

    def step(self, xp, *groups):
        r = np.random.default_rng([self.seed, 3])
        states, xs, constants = (list(map(Named, *pair)) for pair in zip(groups, self.groups, strict=True))
        pool = [*constants, *states, *xs]

        def any_of(items):
            return items[int(r.integers(len(items)))]

        def fitted(value, axes):
            """Something of a value that broadcasts to these axes."""
            x, sizes = value.x, dict(zip(value.axes, value.x.shape, strict=True))
            if dropped := tuple(at for at, axis in enumerate(value.axes) if axis not in axes):
                x = x.mean(dropped) if r.integers(3) else x.sum(dropped) * 0.05
            return x.reshape(tuple(sizes.get(axis, 1) for axis in axes))

        def operation(value):
            kind, other = int(r.integers(8)), any_of(pool)
            both = tuple(sorted({*value.axes, *other.axes}))
            if kind < 3:
                axes = both if kind else value.axes
                return Named(any_of(BINARY)(xp, fitted(value, axes), fitted(other, axes)), axes)
            if kind == 3 or not value.axes:
                return Named(any_of(UNARY)(xp, value.x), value.axes)
            at = int(r.integers(len(value.axes)))
            if kind == 4:
                kept = tuple(axis for axis in both if axis != value.axes[at])
                return Named(fitted(Named(fitted(value, both) * fitted(other, both), both), kept), kept)
            if kind == 5 and len(value.axes) > 1:
                return Named(value.x @ (value.x.mT @ xp.tanh(value.x)) * 0.02, value.axes)
            y = any_of(ALONG)(xp, value.x, at)
            return Named(y, value.axes if y.ndim == value.x.ndim else value.axes[:at] + value.axes[at + 1 :])

        for _ in range(self.operations):
            pool.append(operation(pool[-1] if r.integers(2) else any_of(pool)))
        following = [
            x * 0.6 + xp.tanh(fitted(any_of(pool[-4:]), axes)) * 0.2 if r.random() < 0.85 else x for x, axes in states
        ]
        return [*following, *[any_of(pool[-3:]).x for _ in range(self.outputs)]]

    def fused(self, operands):
        sizes = [symbol("B") if self.is_symbolic else self.sizes[0], *self.sizes[1:]]
        types = [[TensorType(self.dtype, tuple(sizes[axis] for axis in axes)) for axes in own] for own in self.groups]
        body = LoopBody.trace(lambda *groups: self.step(Library(False), *groups), *types)
        require_fusable(body, has_lengths=False)
        return run_loop(body, operands, axes=[0] * (body.sequences + self.outputs), reverse=self.reverse)

    def plain(self, operands):
        given = iter(operands)
        (states, xs, constants), ys = ([next(given) for _ in group] for group in self.groups), {}
        for t in range(self.steps)[:: -1 if self.reverse else 1]:
            results = self.step(Library(True), states, [x[t] for x in xs], constants)
            states, ys[t] = results[: len(states)], results[len(states) :]
        return [*states, *map(torch.stack, zip(*map(ys.get, sorted(ys)), strict=True))]


if __name__ == "__main__":
    main(LooseLoop)
