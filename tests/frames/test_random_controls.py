"""Random programs of integers and bools, in nested scans and branches, as frames beside the interpreter.

Their results are exact. `python -m tests.frames.test_random_controls FIRST COUNT`.
"""

import numpy as np
import pytest

from opforge import ops
from tests.frames.guarded_frames import check
from tests.frames.seeds import Seeded, print_failures


class Program(Seeded):
    """Calling it makes the same choices each time. All values have one shape, so any can take another's place."""

    def __init__(self, seed):
        super().__init__(seed)
        self.shape = (self.pick(1, 2, 3, 5), self.pick(1, 3, 4, 9, 70))
        self.dtype = self.pick("int8", "uint8", "int32", "int32", "int64", "uint64")
        self.inputs = self.numbers(*self.shape), self.numbers(*self.shape)

    def __call__(self, x, y):
        self.random, self.tests = np.random.default_rng(self.seed + 1), []
        values = self.block([x, y], 0)
        return values[-1], self.pick(*values), self.pick(*values) > 3

    def numbers(self, *shape):
        return self.random.integers(-100, 100, shape).astype(self.dtype)

    def block(self, values, depth):
        values, outer = list(values), self.tests
        self.tests = [*outer, values[-1][0, 0] > values[0][-1, -1]]
        for _ in range(self.pick(1, 2, 5) if depth else self.pick(3, 8)):
            x, y = self.pick(*values[-3:]), self.pick(*values)
            kind = self.pick(
                self.arithmetic, self.moved, self.moved, self.indexed, *[self.scan, self.cond] * (depth < 3)
            )
            values += kind(x, y, values, depth + 1) if kind in (self.scan, self.cond) else [kind(x, y)]
        self.tests = outer
        return values

    def arithmetic(self, x, y):
        axis = self.pick(0, 1)
        return self.pick(
            lambda: x * y + self.numbers(self.shape[1]),
            lambda: x // y - ops.bitwise_right_shift(x, y % 9),
            lambda: ops.where((x > y) ^ (x % 3 == 0), x, y + 1),
            lambda: ops.maximum(x, y) - ops.sum(x, axis, keepdims=True, dtype=self.dtype),
            lambda: ops.cumulative_sum(x, axis, dtype=self.dtype) ^ ops.min(y, axis, keepdims=True),
            lambda: x @ self.pick(y.T @ x, self.numbers(self.shape[1], self.shape[1])),
            lambda: self.numbers(self.shape[0], self.shape[0]) @ x + y,
        )()

    def moved(self, x, y):
        axis = self.pick(0, 1)
        size = self.shape[axis]
        cut = self.pick(0, 1, size // 2, size)
        return self.pick(
            lambda: ops.concat([ops.slice(x, cut, None, axis=axis), ops.slice(y, 0, cut, axis=axis)], axis),
            lambda: ops.reshape(x.T, self.shape),
            lambda: ops.reshape(ops.stack([x, y], self.pick(0, 1, 2)), (2, *self.shape))[self.pick(0, 1)],
            lambda: ops.reverse(x, axis),
            lambda: ops.broadcast_to(ops.slice(x, -1, None, axis=axis), self.shape),
            lambda: ops.gather(x, self.random.integers(-size, size, size), axis),
            lambda: ops.slice(ops.pad(x, [(cut * (axis == at), 0) for at in (0, 1)], value=7), 0, size, axis=axis),
        )()

    def indexed(self, x, y):
        axis = self.pick(0, 1)
        places = ops.astype(y, "int64") % (2 * self.shape[axis]) - self.shape[axis]
        line = places[0] if axis else places[:, 0]
        return self.pick(
            lambda: ops.gather(x, line, axis),
            lambda: ops.take_along_axis(x, places, axis),
            lambda: ops.scatter_add(x, line, y, axis),
            lambda: ops.scatter_nd(x, ops.argsort(y[:, 0])[:1, None], y[:1]),
            lambda: ops.sort(x, axis, descending=self.pick(True, False)),
            lambda: x + ops.astype(ops.argmax(y, axis, keepdims=True), self.dtype),
        )()

    def scan(self, x, y, values, depth):
        def step(carry, row):
            own = self.block([*values, *carry, carry[0] + row], depth)
            return (self.pick(own[-1], carry[1]), self.pick(*own)), self.pick(*own)[self.pick(0, -1)]

        carry, rows = ops.scan(step, (x, y), self.pick(*values), reverse=self.pick(True, False))
        return [*carry, rows]

    def cond(self, x, y, values, depth):
        def branch():
            own = self.block(values, depth)
            return own[-1], self.pick(*own)

        return list(ops.cond(self.pick(x[0, -1] > y[-1, 0], *self.tests), branch, branch))


@np.errstate(all="ignore")
def check_seed(seed):
    program = Program(seed)
    program.check_as_frame(*program.inputs)


@pytest.mark.parametrize("seed", range(8))
def test_random_program(seed):
    check_seed(seed)


def test_a_step_reads_its_own_row_and_the_whole_sequence():
    x = np.arange(40).reshape(5, 8)
    check(lambda x: ops.scan(lambda total, row: (total + x * row, (x @ row)[:2]), x, x), x)


def test_a_branch_in_a_loop_keeps_a_condition_from_before_the_loop():
    def function(x):
        test = x[0, 0] > 0

        def step(total, row):
            return ops.cond(test, lambda: total + row, lambda: total - row)[0], None

        return ops.scan(step, ops.cumulative_sum(x[1] * 0), ops.cumulative_sum(x * 0, 1) + x)[0]

    check(function, np.arange(1, 1201).reshape(4, 300))


if __name__ == "__main__":
    print_failures(check_seed)
