"""A `scan` beside kernels that were written by hand for that one loop, and a loaded loop beside ONNX Runtime."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import torch

import opforge as of
import opforge.torch
from benchmarks.harness import FASTEST_PEER, Contender, Row, Target
from benchmarks.loop_workloads import Workload, delta_rule, normal, uniform
from benchmarks.runtimes import on_onnxruntime, onnx_session


def all_pole_filter(order: int, T: int = 16000, B: int = 16) -> Workload:
    """Linear prediction with coefficients for each sample. Its plain form is torchlpc's."""
    import torchlpc

    def scanned(x, a):
        def step(past, now):
            y = now[0] - (now[1] * past).sum(1)
            return torch.cat([y[:, None], past[:, :-1]], 1), y

        return opforge.torch.scan(step, x.new_zeros(len(x), order), (x, a), dim=1)[1]

    return Workload(torchlpc.sample_wise_lpc, scanned, (normal(B, T), uniform(-0.9 / order, 0.9 / order, B, T, order)))


def gated_delta_net(**sizes: int) -> Row:
    """Each side takes its own layout, and normalises the queries and keys itself."""
    workload = delta_rule(**sizes)
    feed = {
        name: x.detach().transpose(1, 2).contiguous().numpy()
        for name, x in zip(("q", "k", "v", "decay", "beta"), workload.arguments, strict=True)
    }
    rows, _, heads, width = feed["q"].shape
    feed["start"] = np.zeros((rows, heads, width, width), np.float32)
    helper, inputs = onnx.helper, ["q", "k", "v", "", "decay", "beta", "start"]
    node = helper.make_node("GatedDeltaNet", inputs, ["y", "final"], domain="com.microsoft", scale=1.0, qk_l2_norm=1)
    typed = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, x.shape) for name, x in feed.items()]
    results = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in node.output]
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid(node.domain, 1)]
    model = helper.make_model(helper.make_graph([node], "row", typed, results), opset_imports=opsets, ir_version=9)
    theirs = Contender(
        on_onnxruntime(model.SerializeToString(), feed), lambda found: [found[0].swapaxes(1, 2), found[1].mT]
    )
    ours = Contender(functools.partial(workload.infer, workload.scanned))
    return Row(
        "delta_rule inference, beside its kernel",
        ours,
        {"GatedDeltaNet": theirs},
        [Target(FASTEST_PEER, 1)],
        tolerance=1e-4,
    )


def keras_gru(rows: int = 32, steps: int = 100) -> Iterator[Row]:
    """A Keras GRU that tf2onnx exported as a Loop. The row exists when OPFORGE_TEST_DATA names the model's folder."""
    if "OPFORGE_TEST_DATA" not in os.environ:
        return
    path = Path(os.environ["OPFORGE_TEST_DATA"], "zoo", "keras_gru_loop", "model.onnx")
    ids = np.random.default_rng(0).integers(0, 100, (rows, steps), np.int32)
    ours = Contender(functools.partial(of.compile(of.load(path)), ids))
    peers = {
        label: Contender(functools.partial(onnx_session(path, threads).run, None, {"ids": ids}))
        for label, threads in (("ONNX Runtime", of.get_num_threads()), ("ONNX Runtime, 1 thread", 1))
    }
    yield Row(f"Keras GRU loop, B={rows}, T={steps}", ours, peers, [Target(FASTEST_PEER, 2)], tolerance=1e-4)
