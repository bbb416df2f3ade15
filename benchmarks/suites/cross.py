"""`cross` beside five peers."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from onnx.helper import make_node

import opforge as of
from benchmarks.harness import FASTEST_PEER, Contender, Row, Target
from benchmarks.runtimes import on_onnxruntime, on_openvino, onnx_model


def by_components(feed: dict[str, Any], axis: int) -> bytes:
    """ONNX has no Cross."""
    nodes = [make_node("Split", [x], [f"{x}{i}" for i in range(3)], axis=axis, num_outputs=3) for x in feed]
    for i, j, k in ((0, 1, 2), (1, 2, 0), (2, 0, 1)):
        nodes += [make_node("Mul", [f"a{m}", f"b{n}"], [f"p{m}{n}"]) for m, n in ((j, k), (k, j))]
        nodes.append(make_node("Sub", [f"p{j}{k}", f"p{k}{j}"], [f"y{i}"]))
    return onnx_model([*nodes, make_node("Concat", ["y0", "y1", "y2"], ["y"], axis=axis)], feed, ["y"])


def row(name: str, shape: tuple[int, ...], dtype: str, axis: int, *targets: Target) -> Row:
    a, b = (np.random.default_rng(seed).standard_normal(shape).astype(dtype) for seed in (0, 1))
    tensors, feed = (torch.from_numpy(a), torch.from_numpy(b)), {"a": a, "b": b}
    on_jax = jnp.asarray(a), jnp.asarray(b)
    jax_cross = jax.jit(lambda a, b: jnp.cross(a, b, axis=axis))
    model = by_components(feed, axis)
    peers = {
        "NumPy": lambda: np.cross(a, b, axis=axis),
        "PyTorch": lambda: torch.linalg.cross(*tensors, dim=axis),
        "JAX": lambda: jax_cross(*on_jax).block_until_ready(),
        "ONNX Runtime": on_onnxruntime(model, feed),
    }
    if dtype == "float32":  # OpenVINO would compute float64 in float32.
        peers["OpenVINO"] = on_openvino(model, feed)
    contenders = {peer: Contender(run) for peer, run in peers.items()}
    ours, tolerance = Contender(lambda: of.cross(a, b, axis=axis)), 10 * float(np.finfo(dtype).eps)
    return Row(f"cross {name}, {dtype} {list(shape)}", ours, contenders, targets, tolerance=tolerance)


def rows() -> Iterator[Row]:
    large = Target("JAX", 1), Target("NumPy", 8)
    yield row("points", (1000000, 3), "float32", -1, *large)
    yield row("planes", (16, 3, 256, 256), "float32", 1, *large)
    # JAX keeps float64 only while this is on, and the rows are timed before the generator resumes.
    with jax.enable_x64(True):
        yield row("mesh", (10000, 3), "float64", -1, Target(FASTEST_PEER, 4))
        yield row("single", (3,), "float64", -1, Target("NumPy", 6), Target("PyTorch", 0.6))
