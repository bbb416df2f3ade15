"""opforge inside JAX: a jitted training step, and both routes of the operators that have two."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import opforge as of
from benchmarks.harness import Contender, Row, Target
from opforge.arrays import jax as adapter
from opforge.ops.cross import CROSS
from opforge.ops.recurrent.cells import GRU_CELL, LSTM_CELL, Cell
from opforge.ops.recurrent.samples import random_operands
from opforge.ops.reverse import REVERSE
from opforge.ops.reverse_sequence import REVERSE_SEQUENCE
from opforge.ops.sampling import values

# B, T, I, H
LAYERS = {"single": (1, 100, 128, 128), "tagger": (32, 100, 128, 128), "speech": (16, 400, 80, 256)}
# The shape, dtype and sequence axis.
SEQUENCES = {
    "tiny": ((8, 16, 32), "float32", 1),
    "small": ((16, 64, 64), "float32", 1),
    "batch-major": ((64, 128, 128), "float32", 1),
    "time-major": ((256, 64, 512), "float32", 0),
    "few tokens": ((64, 256), "int32", 1),
    "tokens": ((4096, 512), "int32", 1),
    "audio": ((32, 160000), "int16", 1),
}
VECTORS = {"mesh": ((10000, 3), -1), "points": ((1000000, 3), -1), "planes": ((16, 3, 256, 256), 1)}


def rows() -> Iterator[Row]:
    for name, sizes in LAYERS.items():
        for cell in (GRU_CELL, LSTM_CELL):
            yield _training(name, cell, *sizes)
    for name, (shape, dtype, seq_axis) in SEQUENCES.items():
        x, lengths = values(*shape, dtype=dtype), _lengths(shape[1 - seq_axis], shape[seq_axis])
        yield from _routes(name, REVERSE_SEQUENCE, [x, lengths], {"seq_axis": seq_axis, "batch_axis": 1 - seq_axis})
        if name in ("small", "time-major", "audio"):
            yield from _routes(name, REVERSE, [x], {"axes": (seq_axis,)})
    for name, (shape, axis) in VECTORS.items():
        yield from _routes(name, CROSS, [values(*shape), values(*shape, seed=1)], {"axis": axis})


def _lengths(rows: int, steps: int) -> np.ndarray[Any, Any]:
    return np.random.default_rng(0).integers(steps // 4, steps + 1, rows, np.int32)


def _contender(function: Callable[..., Any], *inputs: Any) -> Contender:
    return Contender(lambda: jax.block_until_ready(function(*inputs)), jax.tree.leaves)


def _routes(name: str, op: of.Operator, data: list[Any], attrs: dict[str, Any]) -> Iterator[Row]:
    """opforge's own choice, by `routes.KERNEL_FROM`, should be level with the faster route."""
    inputs = [jnp.asarray(x) for x in data]

    def call(kernel: bool | None, *arrays: Any) -> Any:
        return adapter.call(op, arrays, attrs, arrays[0], kernel=kernel)

    for mode, wrap in (("eager", lambda function: function), ("jit", jax.jit)):
        ours, kernel, composed = (_contender(wrap(functools.partial(call, k)), *inputs) for k in (None, True, False))
        title = f"JAX {op.name}: {name}, {data[0].nbytes // 1024} KiB, {mode}"
        yield Row(title, ours, {"kernel": kernel, "composed": composed}, tolerance=1e-6 * (op is CROSS))


def _training(name: str, cell: Cell, rows: int, steps: int, features: int, hidden: int) -> Row:
    operands = random_operands(cell, _lengths(rows, steps).tolist(), steps, features, hidden)
    x, lengths, *weights = map(jnp.asarray, operands[:6])
    target = jnp.asarray(values(rows, steps, 2 * hidden))

    def step(layer: Callable[..., Any]) -> Contender:
        def loss(x: Any, weights: Any, lengths: Any, target: Any) -> Any:
            return jnp.sum((layer(x, lengths, *weights) - target) ** 2)

        return _contender(jax.jit(jax.value_and_grad(loss, (0, 1))), x, weights, lengths, target)

    ours = step(lambda *operands: getattr(of, cell.name)(*operands)[0])
    peers = {"lax.scan": step(functools.partial(_masked_scan, cell.name))}
    return Row(f"JAX {cell.name} step: {name}", ours, peers, [Target("lax.scan", 1.7)], tolerance=1e-4)


def _masked_scan(kind: str, x: Any, lengths: Any, w_ih: Any, w_hh: Any, b_ih: Any, b_hh: Any) -> Any:
    """The bidirectional layer as it is written in plain JAX, with the input projection outside the loop."""
    x = x.swapaxes(0, 1)
    real = (jnp.arange(len(x))[:, None] < lengths)[..., None]

    def step(d: int, states: Any, inputs: Any) -> Any:
        (h, c), (projected, keep) = states, inputs
        recurrent = h @ w_hh[d].T + b_hh[d]
        if kind == "gru":
            (x_r, x_z, x_n), (h_r, h_z, h_n) = jnp.split(projected, 3, -1), jnp.split(recurrent, 3, -1)
            z = jax.nn.sigmoid(x_z + h_z)
            new = (1 - z) * jnp.tanh(x_n + jax.nn.sigmoid(x_r + h_r) * h_n) + z * h
        else:
            i, f, g, o = jnp.split(projected + recurrent, 4, -1)
            cell = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            new, c = jax.nn.sigmoid(o) * jnp.tanh(cell), jnp.where(keep, cell, c)
        return (jnp.where(keep, new, h), c), jnp.where(keep, new, 0)

    zeros = jnp.zeros((x.shape[1], w_hh.shape[2]), x.dtype)
    halves = [
        jax.lax.scan(functools.partial(step, d), (zeros, zeros), (x @ w_ih[d].T + b_ih[d], real), reverse=d == 1)[1]
        for d in range(2)
    ]
    return jnp.concatenate(halves, -1).swapaxes(0, 1)
