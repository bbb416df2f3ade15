"""Small loops in opforge's operators, for tests that need neither PyTorch nor JAX."""

import math
from typing import NamedTuple

import numpy as np

import opforge as of
from opforge import ops
from opforge.compiler.analysis.sweeps import backward_sweep, forward_sweep
from opforge.compiler.formulas import linalg
from opforge.compiler.vectors.functions import ELEMENTWISE
from opforge.core.operator import registry
from opforge.core.types import TensorType
from opforge.ops.loops import LoopBody
from opforge.ops.loops.timed import reached_inputs

LOOPS = {}


class Loop(NamedTuple):
    """Sequences are time-major."""

    body: LoopBody
    operands: list

    @classmethod
    def of(cls, step, states, sequences, constants=()):
        states, sequences, constants = ([np.asarray(x) for x in group] for group in (states, sequences, constants))
        groups = [(states, 0), (sequences, 1), (constants, 0)]
        types = [[TensorType(x.dtype, x.shape[skip:]) for x in group] for group, skip in groups]
        return cls(LoopBody.trace(lambda s, x, c: step(*s, *x, *c), *types), [*states, *sequences, *constants])

    @property
    def attrs(self):
        count = self.body.sequences + len(self.body.graph.outputs) - self.body.states
        return {"body": self.body, "axes": (0,) * count, "reverse": False}

    @property
    def flags(self):
        given = tuple(y.dtype.kind == "f" for y in self.body.graph.outputs)
        reached = reached_inputs(self.body, given)
        return {
            "given": given,
            "wanted": tuple(x.dtype.kind == "f" and r for x, r in zip(self.operands, reached, strict=True)),
        }

    def sweep(self, backward=False):
        return (
            backward_sweep(self.body, *self.flags.values(), None) if backward else forward_sweep(self.body, False, None)
        )


def normal(*shape, scale=1.0):
    return (scale * np.random.default_rng(shape).standard_normal(shape)).astype(np.float32)


def loop(make):
    LOOPS[make.__name__] = make
    return make


@loop
def selective_scan(steps=20, rows=2, channels=72, order=16):
    def step(h, u, dt, b, c, rate):
        h = ops.exp(rate * ops.abs(dt)[..., None]) * h + (dt * u)[..., None] * b[:, None]
        return h, (h @ c[..., None])[:, :, 0]

    wide, narrow = normal(2, steps, rows, channels), normal(2, steps, rows, order)
    return Loop.of(step, [normal(rows, channels, order)], [*wide, *narrow], [-np.abs(normal(channels, order))])


@loop
def delta_rule(steps=35, rows=2, heads=3, width=40):
    def step(memory, q, k, v):
        memory = memory * 0.9
        memory = memory + k[..., None] * (v - (memory * k[..., None]).sum(-2))[:, :, None]
        return memory, (q.reshape(-1, 1, width) @ memory.reshape(-1, width, width)).reshape(q.shape)

    return Loop.of(step, [normal(rows, heads, width, width)], normal(3, steps, rows, heads, width, scale=0.1))


@loop
def biquad(steps=70, rows=19):
    def step(first, second, x, a):
        y = x + first
        return second - a[:, 0] * y, -a[:, 1] * y, y

    return Loop.of(step, normal(2, rows), [normal(steps, rows)], [normal(rows, 2, scale=0.2)])


@loop
def small_solves(steps=6, rows=11):
    def step(spread, x, move):
        gain, _ = linalg.solve(spread @ spread.mT + np.eye(3, dtype=np.float32), move @ spread + x[..., None])
        return ops.tanh(gain), gain[:, 0]

    return Loop.of(step, [normal(rows, 3, 3)], [normal(steps, rows, 3)], [normal(3, 3)])


@loop
def attention(steps=5, rows=9, source=11, width=40):
    def step(h, token, memory, padding, table, w):
        weights = ops.softmax(ops.where(padding, -math.inf, (memory @ (h @ w)[..., None])[..., 0]))
        h = ops.tanh((weights[:, None] @ memory)[:, 0] + ops.take(table, token, 0))
        return h, weights, ops.argmax(memory[:, :, 0] + h[:, :1], 1)

    tokens, padding = np.arange(steps * rows).reshape(steps, rows) % 7 - 2, normal(rows, source) > 1
    padding[:, 0] = False
    constants = [normal(rows, source, width), padding, normal(7, width), normal(width, width, scale=0.1)]
    return Loop.of(step, [normal(rows, width)], [tokens], constants)


DTYPES = ["float32", "float64", "int32", "int64", "uint8", "int16", "bool"]
# Steps for a state and a sequence's item of [rows, 5, 6].
MOVEMENTS = [
    lambda h, x: [h + ops.max(x, 1, keepdims=True), ops.min(h, (1, 2)), ops.argmax(x, 2), ops.argmin(x, 1)],
    lambda h, x: [ops.pad(h, [(0, 0), (2, 1), (0, 3)], value=0.5)[:, 1:-2, 3:] * x],
    lambda h, x: [ops.cumulative_sum(x, 1) + ops.take(h, [4, 0, 0, -1, 2], 1) * 0.5],
    lambda h, x: [ops.scatter_add(h, np.array([1, 1]), x[:, :2], 1) * 0.5, ops.any(x > 1, 2), ops.sum(x > 0, 1)],
    lambda h, x: [x, h],
    lambda h, x: [h, h * x, ops.ones((2, 3), like=x)],
    lambda h, x: [h * ops.arange(6, dtype="float32", like=x) * 0.2 + x[:, :0].sum(1, keepdims=True)],
    lambda h, x: [(h - ops.mean(h, 0)) @ x.mT @ x * 0.05],
]


def every_function(dtype):
    def step(x, y):
        results = []
        for name in sorted(ELEMENTWISE.keys() - {"where"}):
            op = registry[name]
            try:
                results.append(op(*(x, y)[: len(op.inputs)]))
            except of.DTypeError:
                continue
        return [*results, ops.where(x == y, x, y), *[x.astype(other) for other in ("bool", "int8", "float64")]]

    return Loop.of(step, [], list((np.abs(normal(2, 3, 19, 2, scale=3)) + 0.1).astype(dtype)))
