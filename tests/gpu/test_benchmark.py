"""The logic of `make gpu-check`, on tiny tensors."""

import time

import pytest
import torch

from benchmarks import gpu, gpu_check

TINY = gpu.Workloads(
    {"time-major": ((5, 2, 4), torch.float32, 0), "audio": ((2, 9), torch.int16, 1)},
    {"planes": ((2, 3, 4), 1)},
    {"tagger": (2, 4, 3, 2)},
    {},
    {"T": 5, "B": 2},
)


class HostEvent:
    def __init__(self, enable_timing):
        self.synchronize = lambda: None

    def record(self):
        self.seconds = time.perf_counter()

    def elapsed_time(self, later):
        return (later.seconds - self.seconds) * 1e3


@pytest.mark.triton
def test_the_benchmark_checks_and_times_every_row(triton_device, as_on_a_gpu, monkeypatch):
    if triton_device.type == "cpu":
        monkeypatch.setattr(torch.cuda, "Event", HostEvent)
    tables = [table.splitlines()[2:] for table in gpu.run(triton_device, TINY, rounds=1)]
    assert [len(lines) for lines in tables] == list(range(1, 18))
    lines = tables[-1]
    assert "copy (0.85x" in lines[0] and "torch.gather (2x" in lines[0] and "loop (10x" in lines[-1]
    assert "inference" in lines[9]
    assert "packed (2x" in lines[8] and "padded (1x" in lines[8] and "float16" in lines[8]
    monkeypatch.setattr("opforge.reverse_sequence", lambda x, lengths, **axes: x + 1)
    with pytest.raises(AssertionError, match=r"torch\.gather disagrees"):
        next(gpu.run(triton_device, TINY, rounds=1))


@pytest.mark.triton
@pytest.mark.filterwarnings("ignore:.* encountered in :RuntimeWarning")
@pytest.mark.thorough
def test_the_benchmark_checks_and_times_loops(card, monkeypatch):
    if card.type == "cpu":
        monkeypatch.setattr(torch.cuda, "Event", HostEvent)
    loops = {"biquad": {"T": 5, "B": 2}, "neural_ode": {"T": 5, "B": 2}}
    *_, table = gpu.run(card, gpu.Workloads({}, {}, {}, loops, TINY.long_loops), rounds=1)
    assert table.count("loop (20x") == 2


def test_without_a_gpu_it_says_so(kernel_modules, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "finds no GPU" in gpu_check.main()
