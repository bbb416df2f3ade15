"""The benchmark of `make gpu-check`, timed with device events. It is no suite, because `make bench` needs no GPU."""

import itertools
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import opforge as of
from benchmarks import harness, report
from benchmarks.harness import Contender, Row, Target
from benchmarks.workloads import LAYERS, reverse_by_gather

COPY = Target("copy", 0.85)
_CALLS_PER_TURN = 5


class Workloads(NamedTuple):
    """Reversals are (shape, dtype, seq_axis), cross products (shape, axis), and layers (B, T, I, H)."""

    reversals: dict[str, tuple[tuple[int, ...], torch.dtype, int]]
    products: dict[str, tuple[tuple[int, ...], int]]
    layers: dict[str, tuple[int, int, int, int]]


# About half a gigabyte each: far more than a card's cache holds, and long enough to hide the cost of a launch.
FULL = Workloads(
    {
        "time-major": ((1024, 256, 512), torch.float32, 0),
        "batch-major": ((512, 1024, 512), torch.float16, 1),
        "tokens": ((32768, 4096), torch.int32, 1),
        "audio": ((1600, 160001), torch.int16, 1),
    },
    {"points": ((40_000_000, 3), -1), "planes": ((160, 3, 512, 512), 1)},
    {name: LAYERS[name] for name in ("tagger", "speech", "wide")},
)


def run(device: torch.device, workloads: Workloads = FULL, rounds: int = 5) -> str:
    """Check that the contenders agree, time them, and return a Markdown table."""
    torch.manual_seed(0)
    results = []
    for row in _rows(device, workloads):
        _check_agreement(row)
        seconds = harness.measure(row, rounds, lambda text: None, _time_on_device)
        results.append(harness.Result("gpu", row.name, seconds, list(row.peers), row.targets))
    return report.table(results)


def _rows(device: torch.device, workloads: Workloads) -> Iterator[Row]:
    for name, (shape, dtype, seq_axis) in workloads.reversals.items():
        yield from _reversals(name, torch.randint(2000, shape, dtype=dtype, device=device), seq_axis)
    for name, (shape, axis) in workloads.products.items():
        yield _product(name, torch.randn(shape, device=device), torch.randn(shape, device=device), axis)
    for name, sizes in workloads.layers.items():
        for layer in (torch.nn.GRU, torch.nn.LSTM):
            yield _training(name, layer, *sizes, device)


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


def _training(name: str, layer: Any, rows: int, steps: int, features: int, hidden: int, device: torch.device) -> Row:
    module = layer(features, hidden, batch_first=True, bidirectional=True, device=device)
    parameters = list(module.parameters())
    weights = [torch.stack(parameters[kind::4]).detach().requires_grad_() for kind in range(4)]
    x = torch.randn(rows, steps, features, device=device, requires_grad=True)
    seed, lengths = torch.randn(rows, steps, 2 * hidden, device=device), _lengths(rows, steps)
    function, on_device = getattr(of, layer.__name__.lower()), lengths.to(device)

    def ours() -> list[torch.Tensor]:
        y = function(x, on_device, *weights)[0]
        return [y, *torch.autograd.grad(y, [x, *weights], seed)]

    def packed() -> list[torch.Tensor]:
        outputs = module(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))[0]
        y = pad_packed_sequence(outputs, batch_first=True, total_length=steps)[0]
        return [y, *torch.autograd.grad(y, [x, *parameters], seed)]

    peer = Contender(packed, lambda found: [*found[:2], *[torch.stack(found[2 + kind :: 4]) for kind in range(4)]])
    # Both run at PyTorch's default precision, which for cuDNN is TF32.
    title = f"{layer.__name__} training: {name}"
    return Row(title, Contender(ours), {"packed": peer}, [Target("packed", 1)], tolerance=1e-2)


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
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_CALLS_PER_TURN + 1)]
    for event in events:
        run()
        event.record()
    events[-1].synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events)) / 1e3
