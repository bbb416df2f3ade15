"""The benchmark of `make gpu-check`, timed with device events. It is no suite, because `make bench` needs no GPU."""

import functools
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import opforge as of
import opforge.torch
from benchmarks import gpu_loops, harness, report
from benchmarks.cells import SLSTM, calm_layer_norm_lstm
from benchmarks.harness import Contender, Row, Target
from benchmarks.loop_workloads import WORKLOADS
from benchmarks.workloads import LAYERS, reverse_by_gather
from examples.tagger import plain_loop

COPY = Target("copy", 0.85)
_CALLS_PER_TURN, _SECONDS_PER_TURN = 5, 0.2
# All run at PyTorch's default precision, which for cuDNN is TF32. In float16 the peers round their states too.
_TOLERANCES = {torch.float32: 1e-2, torch.float16: 3e-2}
_CELLS = {"layer-norm LSTM": (calm_layer_norm_lstm, 2), "sLSTM": (SLSTM, 4)}


class Workloads(NamedTuple):
    """Reversals are (shape, dtype, seq_axis), cross products (shape, axis), layers (B, T, I, H), loops by keyword."""

    reversals: dict[str, tuple[tuple[int, ...], torch.dtype, int]]
    products: dict[str, tuple[tuple[int, ...], int]]
    layers: dict[str, tuple[int, int, int, int]]
    loops: dict[str, dict[str, int]]
    long_loops: dict[str, int]


# About half a gigabyte each: far more than a card's cache holds, and long enough to hide the cost of a launch.
FULL = Workloads(
    {
        "time-major": ((1024, 256, 512), torch.float32, 0),
        "batch-major": ((512, 1024, 512), torch.float16, 1),
        "tokens": ((32768, 4096), torch.int32, 1),
        "audio": ((1600, 160001), torch.int16, 1),
    },
    {"points": ((40_000_000, 3), -1), "planes": ((160, 3, 512, 512), 1)},
    {**LAYERS, "crowd": (512, 200, 64, 64)},
    {name: {} for name in WORKLOADS},
    {"B": 8, "T": 2048},
)


def run(device: torch.device, workloads: Workloads = FULL, rounds: int = 3) -> Iterator[str]:
    """Check that the contenders agree and time them. After each row comes the Markdown table so far."""
    torch.manual_seed(0)
    results = []
    for row in _rows(device, workloads):
        _check_agreement(row)
        seconds = harness.measure(row, rounds, lambda text: None, _time_on_device)
        results.append(harness.Result("gpu", row.name, seconds, list(row.peers), row.targets))
        yield report.table(results)


def _rows(device: torch.device, workloads: Workloads) -> Iterator[Row]:
    for name, (shape, dtype, seq_axis) in workloads.reversals.items():
        yield from _reversals(name, torch.randint(2000, shape, dtype=dtype, device=device), seq_axis)
    for name, (shape, axis) in workloads.products.items():
        yield _product(name, torch.randn(shape, device=device), torch.randn(shape, device=device), axis)
    for make in _recurrent_rows(workloads):
        yield make(device=device)


def _recurrent_rows(workloads: Workloads) -> Iterator[Callable[..., Row]]:
    kinds = (_training, "training", ("GRU", "LSTM")), (_inference, "inference", ("GRU", "LSTM"))
    for make, mode, cells in (*kinds, (_own_cell, "training", _CELLS)):
        for dtype, (name, sizes), cell in itertools.product(_TOLERANCES, workloads.layers.items(), cells):
            yield functools.partial(make, f"{cell} {mode}, {dtype}: {name}", cell, *sizes, dtype=dtype)
    yield from gpu_loops.rows(workloads.loops, workloads.long_loops)


def compile_ahead(processes: int) -> None:
    """Fill Triton's cache from many processes. In one, compiling would take longer than all the timing."""
    short = FULL._replace(
        layers={name: (2, 2, *sizes[2:]) for name, sizes in FULL.layers.items() if name != "single"},
        loops={name: {"T": 20} for name in FULL.loops},
    )
    with multiprocessing.get_context("spawn").Pool(processes) as pool:
        pool.map(_run_once, list(_recurrent_rows(short))[::-1], chunksize=1)


def _run_once(make: Callable[..., Row]) -> None:
    # Routes that were timed on a busy card must not be kept.
    with tempfile.TemporaryDirectory() as folder:
        os.environ["OPFORGE_CACHE_DIR"] = folder
        make(device=torch.device("cuda")).ours.run()


def _lengths(rows: int, steps: int) -> torch.Tensor:
    return torch.randint(max(steps // 4, 1), steps + 1, (rows,))


def _copy(nbytes: int, device: torch.device) -> dict[str, Contender]:
    return {"copy": Contender(torch.empty(nbytes, dtype=torch.uint8, device=device).clone)}


def _reversals(name: str, x: torch.Tensor, seq_axis: int) -> Iterator[Row]:
    lengths = _lengths(x.shape[1 - seq_axis], x.shape[seq_axis]).to(x.device)

    copy = _copy(x.nbytes, x.device)
    ours = Contender(lambda: of.reverse_sequence(x, lengths, seq_axis=seq_axis, batch_axis=1 - seq_axis))
    peers = {"torch.gather": Contender(lambda: reverse_by_gather(torch, x, lengths, seq_axis))}
    yield Row(f"reverse_sequence: {name}", ours, peers, [COPY, Target("torch.gather", 2)], copy)
    peers = {"torch.flip": Contender(lambda: x.flip(seq_axis))}
    yield Row(f"reverse: {name}", Contender(lambda: of.reverse(x, seq_axis)), peers, [COPY], copy)


def _product(name: str, a: torch.Tensor, b: torch.Tensor, axis: int) -> Row:
    peers = {"torch.linalg.cross": Contender(lambda: torch.linalg.cross(a, b, dim=axis))}
    # Two tensors are read and one is written, which is the traffic of a copy of one and a half.
    copy = _copy(a.nbytes * 3 // 2, a.device)
    return Row(f"cross: {name}", Contender(lambda: of.cross(a, b, axis=axis)), peers, [COPY], copy, tolerance=1e-5)


def _trained(forward: Callable[[], torch.Tensor], x: torch.Tensor, module: torch.nn.Module, seed: Any) -> Contender:
    def step() -> list[torch.Tensor]:
        y = forward()
        return [y, *torch.autograd.grad(y, [x, *module.parameters()], seed)]

    return Contender(step)


def _batch(rows: int, steps: int, features: int, hidden: int, **placement: Any) -> tuple[torch.Tensor, ...]:
    """The input, the output's gradient, and the lengths on the host."""
    x = torch.randn(rows, steps, features, requires_grad=True, **placement)
    return x, torch.randn(rows, steps, 2 * hidden, **placement) / 8, _lengths(rows, steps)


def _twins(name: str, rows: int, steps: int, features: int, hidden: int, **placement: Any) -> tuple[Any, ...]:
    """Our layer, PyTorch's, the input, the output's gradient, and the calls: ours, packed and padded."""
    make = {"batch_first": True, "bidirectional": True, **placement}
    layer, theirs = (getattr(library, name)(features, hidden, **make) for library in (opforge.torch, torch.nn))
    theirs.load_state_dict(layer.state_dict())
    x, seed, lengths = _batch(rows, steps, features, hidden, **placement)
    on_device = lengths.to(x.device)

    def packed() -> torch.Tensor:
        outputs = theirs(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))[0]
        return pad_packed_sequence(outputs, batch_first=True, total_length=steps)[0]

    return layer, theirs, x, seed, (lambda: layer(x, lengths=on_device)[0], packed, lambda: theirs(x)[0])


def _beside_cudnn(title: str, dtype: torch.dtype, ours: Contender, packed: Contender, padded: Contender) -> Row:
    targets = [Target("packed", 2), Target("padded", 1)]
    return Row(title, ours, {"packed": packed}, targets, {"padded": padded}, tolerance=_TOLERANCES[dtype])


def _training(title: str, name: str, *sizes: int, **placement: Any) -> Row:
    layer, theirs, x, seed, calls = _twins(name, *sizes, **placement)
    pairs = zip(calls, (layer, theirs, theirs), strict=True)
    return _beside_cudnn(title, x.dtype, *[_trained(call, x, module, seed) for call, module in pairs])


def _inference(title: str, name: str, *sizes: int, **placement: Any) -> Row:
    *_, x, _, calls = _twins(name, *sizes, **placement)
    return _beside_cudnn(title, x.dtype, *[Contender(torch.no_grad()(call)) for call in calls])


def _own_cell(title: str, name: str, rows: int, steps: int, features: int, hidden: int, **placement: Any) -> Row:
    make, states = _CELLS[name]
    layer = opforge.torch.Recurrent(make(features, hidden), make(features, hidden), batch_first=True).to(**placement)
    x, seed, lengths = _batch(rows, steps, features, hidden, **placement)
    arguments = x, (x.new_zeros(2, rows, hidden),) * states, lengths.to(x.device)
    peers = {"loop": _trained(functools.partial(plain_loop, layer, *arguments), x, layer, seed)}
    ours = _trained(lambda: layer(*arguments)[0], x, layer, seed)
    return Row(title, ours, peers, [Target("loop", 10)], tolerance=_TOLERANCES[x.dtype])


def _check_agreement(row: Row) -> None:
    """On the device: at these sizes the host would take longer than all the timing."""

    def tensors(contender: Contender) -> list[torch.Tensor]:
        result = contender.arrays(contender.run())
        return result if isinstance(result, list) else [result]

    for name, peer in row.peers.items():
        for ours, theirs in zip(tensors(row.ours), tensors(peer), strict=True):
            limit = row.tolerance * max(ours.abs().max().item(), 1)
            torch.testing.assert_close(ours, theirs, rtol=0, atol=limit, msg=f"{row.name}: {name} disagrees")


def _time_on_device(run: Callable[[], Any]) -> float:
    """The first call warms up, and keeps the device busy while the next is being launched."""
    events, start = list[Any](), time.perf_counter()
    while len(events) < 2 or (len(events) <= _CALLS_PER_TURN and time.perf_counter() - start < _SECONDS_PER_TURN):
        events.append(torch.cuda.Event(enable_timing=True))
        run()
        events[-1].record()
    events[-1].synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events)) / 1e3
