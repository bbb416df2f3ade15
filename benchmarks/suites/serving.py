"""Layers as they are served, through `opforge.torch`: single steps, single rows, int8, and beside a busy process."""

import contextlib
import copy
import itertools
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import onnx
import torch
from onnxruntime.quantization import quantize_dynamic

import opforge as of
from benchmarks.drop_in import drop_in
from benchmarks.harness import FASTEST_PEER, Contender, Row, Target
from benchmarks.problems import make_problem
from benchmarks.recurrent_peers import torch_peers
from benchmarks.runtimes import layer_model, on_onnxruntime
from opforge.torch import convert

RUNTIME, ALONE = "ONNX Runtime", "one thread"


def step_row(cell: str, rows: int, hidden: int, projection: int = 0) -> Row:
    torch.manual_seed(0)
    layer = getattr(torch.nn, cell)(hidden, hidden, **{"proj_size": projection} if projection else {})
    layer.requires_grad_(False)
    ours, x = convert(copy.deepcopy(layer)), torch.randn(1, rows, hidden)
    state = ours(x)[1]
    peers = {"PyTorch": Contender(lambda: layer(x, state))}
    if not projection:
        one = getattr(torch.nn, f"{cell}Cell")(hidden, hidden).requires_grad_(False)
        one.load_state_dict({name.removesuffix("_l0"): weight for name, weight in layer.state_dict().items()})
        step, flat = x[0], state[0] if cell == "GRU" else (state[0][0], state[1][0])

        def as_layer(new: Any) -> Any:
            states = [part[None] for part in ([new] if cell == "GRU" else new)]
            return states[0], states

        peers["PyTorch's cell"] = Contender(lambda: one(step, flat), as_layer)
    name = f"one step, {cell} B={rows} H={hidden}" + f" P={projection}" * bool(projection)
    return Row(name, Contender(lambda: ours(x, state)), peers, [Target(FASTEST_PEER, 1.2)], tolerance=1e-5)


def one_way_row(name: str, sizes: tuple[int, int, int, int], speedup: float) -> Row:
    problem = make_problem("lstm", *sizes, directions=1, full=True)
    model, feed, as_ours = layer_model(problem)
    peers = {RUNTIME: Contender(on_onnxruntime(model, feed), as_ours), **torch_peers(problem, False)}
    return Row(name, drop_in(problem), peers, [Target(FASTEST_PEER, speedup)], tolerance=1e-5)


def bfloat16_row(rows: int, hidden: int, training: bool) -> Row:
    torch.manual_seed(0)
    theirs = torch.nn.LSTM(hidden, hidden).bfloat16().requires_grad_(training)
    x, seed = torch.randn(2, 100, rows, hidden).bfloat16()

    def contender(layer: torch.nn.Module) -> Contender:
        wrt = [x.requires_grad_(training), *layer.parameters()]
        # With gradients on, PyTorch keeps the gates for a backward pass even if no tensor needs one.
        infer = torch.no_grad()(lambda: layer(x)[:1])
        run = (lambda: torch.autograd.grad(layer(x)[0], wrt, seed)) if training else infer
        return Contender(run, lambda results: [own.float() for own in results])

    name = f"bfloat16 LSTM {'training' if training else 'forward'} B={rows} H={hidden}"
    ours, peers = contender(convert(copy.deepcopy(theirs))), {"PyTorch": contender(theirs)}
    return Row(name, ours, peers, [Target("PyTorch", 1.3)], tolerance=2**-5)


def int8_row(rows: int, hidden: int) -> Row:
    problem = make_problem("lstm", rows, 100, hidden, hidden, full=True)
    model, feed, as_ours = layer_model(problem)
    with tempfile.TemporaryDirectory() as folder:
        quantize_dynamic(onnx.load_from_string(model), path := Path(folder, "int8.onnx"))
        model = path.read_bytes()
    assert b"DynamicQuantizeLSTM" in model
    peers, floats = {RUNTIME: Contender(on_onnxruntime(model, feed), as_ours)}, {"float32": drop_in(problem)}
    # The two round differently, and ONNX Runtime saturates where there is no VNNI.
    return Row(
        f"int8 LSTM B={rows} H={hidden}", drop_in(problem, int8=True), peers, [Target(RUNTIME, 1.3)], floats, 0.2
    )


@contextlib.contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def busy_row(name: str, run: Callable[[], Any]) -> Row:
    """A turn's median would hide rare stalls, so a contender makes a long run of calls."""

    def many(threads: int) -> Contender:
        def calls() -> None:
            before = torch.get_num_threads()
            torch.set_num_threads(threads)
            for _ in range(1000):
                run()
            torch.set_num_threads(before)

        return Contender(calls)

    return Row(
        f"beside a busy process, 1,000 times {name}",
        many(torch.get_num_threads()),
        {},
        [Target(ALONE, 0.8)],
        {ALONE: many(1)},
    )


def rows() -> Iterator[Row]:
    yield step_row("GRU", 1, 512)
    yield step_row("LSTM", 1, 1024)
    yield step_row("GRU", 8, 256)
    yield step_row("LSTM", 1, 1024, 256)
    yield one_way_row("one row, LSTM T=200 H=512", (1, 200, 512, 512), 1.5)
    yield one_way_row("full rows, LSTM B=32 T=100 I=37 H=100", (32, 100, 37, 100), 1.3)
    for steps, hidden in itertools.product((1, 4), (32, 200)):
        yield one_way_row(f"short call, LSTM T={steps} H={hidden}", (1, steps, hidden, hidden), 1.1)
    for sizes, training in itertools.product(((32, 256), (64, 512)), (False, True)):
        yield bfloat16_row(*sizes, training)
    for sizes in ((1, 512), (32, 128), (16, 512)):
        yield int8_row(*sizes)
    x = torch.randn(1000, 1000)
    with busy_process():
        yield busy_row("reverse of 4 MB", lambda: of.reverse(x, 0))
        yield busy_row("GRU B=8 T=30 H=64", drop_in(make_problem("gru", 8, 30, 64, 64, full=True)).run)
