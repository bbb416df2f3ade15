"""`reverse_sequence` and `reverse` beside a plain copy and five peers."""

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
from benchmarks.workloads import random_lengths, source_steps

NEAR_COPY = Target("copy", 1 / 1.1)
AHEAD = Target(FASTEST_PEER, 1.1)


def data(shape: tuple[int, ...], dtype: str) -> Any:
    # Small enough for every dtype, and for OpenVINO, which passes integers through float32.
    return np.random.default_rng(0).integers(0, 100, shape).astype(dtype)


def sequence_row(name: str, shape: tuple[int, ...], dtype: str, seq_axis: int, *targets: Target) -> Row:
    x, lengths = data(shape, dtype), random_lengths(shape[1 - seq_axis], shape[seq_axis])
    steps, batch_axis = shape[seq_axis], 1 - seq_axis

    def row_loop() -> Any:
        result = np.empty_like(x)
        for into, row, length in zip(
            result.swapaxes(0, batch_axis), x.swapaxes(0, batch_axis), lengths.tolist(), strict=True
        ):
            into[:length], into[length:] = row[:length][::-1], row[length:]
        return result

    def positions(xp: Any, lengths: Any) -> Any:
        source, row = source_steps(xp, lengths, steps, seq_axis), xp.arange(len(lengths))
        return (row[:, None] * steps + source if seq_axis else source * len(lengths) + row).reshape(-1)

    def numpy_take() -> Any:
        return x.reshape(-1, *shape[2:]).take(positions(np, lengths), 0).reshape(shape)

    tensor, tensor_lengths = torch.from_numpy(x), torch.from_numpy(lengths)

    def pytorch() -> Any:
        if x.ndim == 2:
            return tensor.gather(seq_axis, source_steps(torch, tensor_lengths, steps, seq_axis))
        return tensor.flatten(0, 1).index_select(0, positions(torch, tensor_lengths)).view(shape)

    @jax.jit
    def jax_gather(x: Any, lengths: Any) -> Any:
        source = jnp.expand_dims(source_steps(jnp, lengths, steps, seq_axis), range(2, x.ndim))
        return jnp.take_along_axis(x, source, seq_axis, mode="promise_in_bounds")

    on_jax, feed = (jnp.asarray(x), jnp.asarray(lengths)), {"x": x, "lengths": lengths}
    node = make_node("ReverseSequence", ["x", "lengths"], ["y"], time_axis=seq_axis, batch_axis=batch_axis)
    model = onnx_model([node], feed, ["y"])
    peers = {
        "NumPy loop": row_loop,
        "NumPy take": numpy_take,
        "PyTorch": pytorch,
        "JAX": lambda: jax_gather(*on_jax).block_until_ready(),
        "ONNX Runtime": on_onnxruntime(model, feed),
        "OpenVINO": on_openvino(model, feed),
    }
    ours = Contender(lambda: of.reverse_sequence(x, lengths, seq_axis=seq_axis, batch_axis=batch_axis))
    return row(name, x, ours, peers, targets)


def reverse_row(name: str, shape: tuple[int, ...], dtype: str, axis: int, *targets: Target) -> Row:
    x = data(shape, dtype)
    tensor, on_jax, jax_flip = torch.from_numpy(x), jnp.asarray(x), jax.jit(lambda x: jnp.flip(x, axis))
    bounds = {"start": np.array([-1]), "stop": np.array([-(2**31)]), "axis": np.array([axis]), "step": np.array([-1])}
    model = onnx_model([make_node("Slice", ["x", *bounds], ["y"])], {"x": x}, ["y"], bounds)
    peers = {
        "NumPy": lambda: np.flip(x, axis).copy(),
        "PyTorch": lambda: tensor.flip(axis),
        "JAX": lambda: jax_flip(on_jax).block_until_ready(),
        "ONNX Runtime": on_onnxruntime(model, {"x": x}),
        "OpenVINO": on_openvino(model, {"x": x}),
    }
    return row(f"reverse {name}", x, Contender(lambda: of.reverse(x, axis)), peers, targets)


def row(name: str, x: Any, ours: Contender, peers: dict[str, Any], targets: tuple[Target, ...]) -> Row:
    contenders = {peer: Contender(run) for peer, run in peers.items()}
    return Row(f"{name}, {x.dtype} {list(x.shape)}", ours, contenders, targets, {"copy": Contender(x.copy)})


def rows() -> Iterator[Row]:
    yield sequence_row("time-major", (256, 64, 512), "float32", 0, NEAR_COPY, AHEAD)
    yield sequence_row("batch-major", (64, 128, 128), "float32", 1, NEAR_COPY, AHEAD)
    yield sequence_row("tokens", (4096, 512), "int32", 1, NEAR_COPY, Target(FASTEST_PEER, 8))
    yield sequence_row("audio", (32, 160000), "int16", 1, NEAR_COPY, Target(FASTEST_PEER, 5))
    yield sequence_row("tiny", (8, 16, 32), "float32", 1, Target(FASTEST_PEER, 3))
    yield sequence_row("short rows", (40000, 30), "int32", 1, NEAR_COPY)
    yield sequence_row("64-byte steps", (200, 400, 16), "float32", 0, NEAR_COPY)
    yield sequence_row("trajectories", (512, 1000, 3), "float32", 1, AHEAD)
    yield sequence_row("time-major ids", (512, 4096), "int32", 0, AHEAD)
    yield reverse_row("rows", (2000, 1000), "float32", 0, NEAR_COPY)
    yield reverse_row("columns", (2000, 1000), "float32", 1, NEAR_COPY)
    yield reverse_row("channels", (1080, 1920, 3), "uint8", 2, NEAR_COPY)
    yield reverse_row("pixels", (1080, 1920, 3), "uint8", 1, AHEAD)
