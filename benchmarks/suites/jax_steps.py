"""opforge inside JAX: a jitted training step, and both routes of the operators that have two."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import opforge as of
from benchmarks.harness import Contender, Row, Target
from benchmarks.recurrent_peers import scan_layer
from benchmarks.workloads import LAYERS, random_lengths
from opforge.arrays import jax as adapter
from opforge.ops.cross import CROSS
from opforge.ops.recurrent.cells import GRU_CELL, LSTM_CELL, BuiltIn
from opforge.ops.recurrent.samples import random_operands
from opforge.ops.reverse import REVERSE
from opforge.ops.reverse_sequence import REVERSE_SEQUENCE
from opforge.ops.sampling import values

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
    for name in ("single", "tagger", "speech"):
        for cell in (GRU_CELL, LSTM_CELL):
            yield _training(name, cell, *LAYERS[name])
    for name, (shape, dtype, seq_axis) in SEQUENCES.items():
        x, lengths = values(*shape, dtype=dtype), random_lengths(shape[1 - seq_axis], shape[seq_axis])
        yield from _routes(name, REVERSE_SEQUENCE, [x, lengths], {"seq_axis": seq_axis, "batch_axis": 1 - seq_axis})
        if name in ("small", "time-major", "audio"):
            yield from _routes(name, REVERSE, [x], {"axes": (seq_axis,)})
    for name, (shape, axis) in VECTORS.items():
        yield from _routes(name, CROSS, [values(*shape), values(*shape, seed=1)], {"axis": axis})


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


def _training(name: str, cell: BuiltIn, rows: int, steps: int, features: int, hidden: int) -> Row:
    operands = random_operands(cell, random_lengths(rows, steps).tolist(), steps, features, hidden, seq_axis=0)
    x, lengths, *weights = map(jnp.asarray, operands[:6])
    target = jnp.asarray(values(steps, rows, 2 * hidden))

    def step(layer: Callable[..., Any]) -> Contender:
        def loss(x: Any, weights: Any, lengths: Any, target: Any) -> Any:
            return jnp.sum((layer(x, lengths, *weights) - target) ** 2)

        return _contender(jax.jit(jax.value_and_grad(loss, (0, 1))), x, weights, lengths, target)

    ours = step(lambda *operands: getattr(of, cell.name)(*operands, seq_axis=0)[0])
    peers = {"lax.scan": step(functools.partial(scan_layer, cell.name))}
    return Row(f"JAX {cell.name} step: {name}", ours, peers, [Target("lax.scan", 1.7)], tolerance=1e-4)
