"""A jitted training step of `opforge.flax`'s layers against Flax's own, and `vmap` over examples against a batch."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from benchmarks.harness import Contender, Row, Target
from benchmarks.workloads import LAYERS, random_lengths
from opforge.flax import GRU, LSTM
from opforge.ops.sampling import values

CELLS = {GRU: nnx.GRUCell, LSTM: nnx.OptimizedLSTMCell}


def rows() -> Iterator[Row]:
    for name in ("tagger", "speech"):
        for layer, cell in CELLS.items():
            yield _against_flax(name, layer, cell)
    yield _mapped("tagger")


def _against_flax(name: str, layer: type[GRU | LSTM], cell: type) -> Row:
    rngs = nnx.Rngs(0)
    cells = [cell(*LAYERS[name][2:], rngs=rngs) for _ in range(2)]
    ours = _step(name, layer.from_cells(*cells), lambda model, x, lengths: model(x, lengths=lengths)[0])
    flax = _step(name, nnx.Bidirectional(*map(nnx.RNN, cells)), lambda model, x, lengths: model(x, seq_lengths=lengths))
    targets = [Target("nnx.RNN", 2.5)] if name == "tagger" else []
    return Row(f"Flax {layer.__name__} step: {name}", ours, {"nnx.RNN": flax}, targets, tolerance=1e-4)


def _mapped(name: str) -> Row:
    model = GRU(*LAYERS[name][2:], bidirectional=True, rngs=nnx.Rngs(0))

    def call(model: GRU, x: Any, lengths: Any) -> Any:
        return model(x, lengths=lengths)[0]

    ours, peers = _step(name, model, jax.vmap(call, (None, 0, 0))), {"one batch": _step(name, model, call)}
    return Row(f"Flax GRU step under vmap: {name}", ours, peers, [Target("one batch", 0.9)], tolerance=1e-5)


def _step(name: str, model: nnx.Module, call: Callable[..., Any]) -> Contender:
    """The loss, and the gradients of the input and the weights. Flax leaves its padded outputs unmasked."""
    rows, steps, features, hidden = LAYERS[name]
    x, target = (jnp.asarray(values(rows, steps, width)) for width in (features, 2 * hidden))
    lengths = jnp.asarray(random_lengths(rows, steps))
    structure, weights, others = nnx.split(model, nnx.Param, ...)

    def loss(x: Any, weights: Any, lengths: Any, target: Any) -> Any:
        y = call(nnx.merge(structure, weights, others, copy=True), x, lengths)
        return jnp.sum(jnp.where((jnp.arange(steps) < lengths[:, None])[..., None], y - target, 0) ** 2)

    step = jax.jit(jax.value_and_grad(loss, (0, 1)))
    # The two lay their weights out differently, so the loss and the input's gradient are compared.
    return Contender(lambda: jax.block_until_ready(step(x, weights, lengths, target)), lambda r: [r[0], r[1][0]])
