"""`python -m benchmarks.gpu_host`: the host's time for a GPU's training call. It needs Triton, and no card.

Small CPU tensors take a card's route, and launches do nothing. A card adds the driver's time for each launch.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch

import opforge.torch
from benchmarks.cells import SLSTM
from benchmarks.loop_workloads import TINY, WORKLOADS
from opforge.kernels.gpu import cell_routes, emitted


class _IdleKernel:
    launches = 0

    def __getitem__(self, grid: Any) -> Any:
        return self

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        self.launches += 1
        return self


def _trained(forward: Callable[[], Sequence[torch.Tensor]], leaves: Sequence[torch.Tensor]) -> Callable[[], Any]:
    seeds = [torch.ones_like(y) for y in forward() if y.requires_grad]
    return lambda: (
        torch.autograd.grad([y for y in forward() if y.requires_grad], leaves, seeds) if leaves else forward()
    )


def _calls() -> Iterator[tuple[str, Callable[[], Any]]]:
    x, lengths = torch.randn(4, 5, 64, requires_grad=True), torch.tensor([5, 4, 3, 2])
    make = {"bidirectional": True, "batch_first": True}
    own = opforge.torch.Recurrent(SLSTM(64, 64), SLSTM(64, 64), batch_first=True)
    layers = {"GRU": opforge.torch.GRU(64, 128, **make), "LSTM": opforge.torch.LSTM(64, 128, **make), "sLSTM": own}
    for name, layer in layers.items():
        states = (torch.zeros(2, 4, 64),) * 4 if layer is own else None
        yield name, _trained(lambda: layer(x, states, lengths)[:1], [x, *layer.parameters()])  # noqa: B023
    for name, sizes in TINY.items():
        workload = WORKLOADS[name](**sizes)
        for through, form in (("scan", workload.scanned), ("fuse", opforge.torch.fuse(workload.plain))):
            yield f"{name}, {through}", _trained(lambda: workload.results(form), workload.leaves)  # noqa: B023


def main() -> None:
    kernel = _IdleKernel()
    torch.set_num_threads(1)
    with (
        mock.patch.object(emitted.Kernel, "_function", kernel),
        mock.patch("opforge.arrays.torch.modes.is_host", lambda device: False),
        mock.patch("opforge.kernels.gpu.launch.supports", lambda device: True),
        mock.patch("opforge.kernels.gpu.resident._passes_trial", lambda *call: True),
        mock.patch.object(cell_routes, "_tune", lambda call, *rest: cell_routes.candidates(call)[0]),
        mock.patch.object(cell_routes, "_store", lambda path, route: None),
    ):
        for name, call in _calls():
            times = []
            for _ in range(200):
                kernel.launches, start = 0, time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
            print(f"{name}: {sorted(times)[100] * 1e3:.2f} ms, {kernel.launches} launches of ours")


if __name__ == "__main__":
    main()
