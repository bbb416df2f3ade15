"""The cost of graphs themselves: running a node, building a program, and repeating `of.vjp`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import opforge as of
from benchmarks.harness import OURS, Contender, Result, Row

NODES = 1000
RUNNING = f"run {NODES:,} nodes on float32 [4]"


def chain(xp: Any, x: Any, nodes: int) -> Any:
    y = x
    for _ in range(nodes // 2):
        y = xp.add(xp.tanh(y), x)
    return y


def build(nodes: int) -> of.Program:
    return of.compile(of.trace(lambda x: chain(of.ops, x, nodes), of.TensorType("float32", ("N",))))


def training_step_row() -> Row:
    rng = np.random.default_rng(0)
    x, first, second = (rng.standard_normal(shape, np.float32) / 8 for shape in ((64, 128), (128, 128), (128, 10)))

    def loss(first: Any, second: Any) -> Any:
        y = of.ops.tanh(x @ first) @ second
        return (y * y).sum()

    def by_hand() -> Any:
        hidden = np.tanh(x @ first)
        dy = 2 * (hidden @ second)
        return x.T @ (dy @ second.T * (1 - hidden * hidden)), hidden.T @ dy

    ours = Contender(lambda: of.vjp(loss, first, second)[1](1.0))
    return Row(
        "of.vjp of a two-layer network", ours, {}, baselines={"gradient written out in NumPy": Contender(by_hand)}
    )


def rows() -> Iterator[Row]:
    x, program = np.ones(4, np.float32), build(NODES)
    yield Row(RUNNING, Contender(lambda: program(x)), {}, baselines={"NumPy": Contender(lambda: chain(np, x, NODES))})
    shorter = {f"{NODES:,} nodes": Contender(lambda: build(NODES))}
    yield Row(f"trace and compile {10 * NODES:,} nodes", Contender(lambda: build(10 * NODES)), {}, baselines=shorter)
    yield training_step_row()


def notes(results: Sequence[Result]) -> str:
    extra = [(r.seconds[OURS] - r.seconds["NumPy"]) / NODES * 1e6 for r in results if r.name == RUNNING]
    return "".join(f"Overhead per node: {overhead:.2f} us (target 2 us)." for overhead in extra)
