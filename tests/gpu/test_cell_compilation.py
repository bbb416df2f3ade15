"""What fused cells compile to for real cards, with the tiles that would be tried there."""

import re

import pytest
import torch

import opforge as of
from tests.gpu.cells import CARDS, problem, results_and_gradients
from tests.kernels.every_function import apply_all

pytestmark = pytest.mark.triton

ASSERTING = {"run_start", "run_results"}


@pytest.fixture
def compile_cell(compiling_for, as_on_a_gpu, monkeypatch):
    """The tile, and the kernels that run the steps forward and backward."""
    from opforge.kernels.gpu import cell_routes, launch

    def compile_cell(name, hidden, dtype, capability, candidate=0, rows=2, steps=2):
        compiled, tiles = compiling_for(capability), []

        def choose(call, unfused, training):
            tiles.append(cell_routes.candidates(call)[candidate])
            return tiles[0]

        monkeypatch.setattr(launch, "card_of", lambda device: CARDS[capability])
        monkeypatch.setattr(cell_routes, "choose", choose)
        monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "tf32")
        results_and_gradients(*problem(name, [steps] * rows, steps, 16, hidden), as_on_a_gpu, dtype)
        assert all(kernel.metadata.shared <= CARDS[capability].shared_memory for kernel in compiled)
        assert {kernel.name for kernel in compiled if "__assertfail" in kernel.asm["ptx"]} == ASSERTING
        return tiles[0], list({kernel.hash: kernel for kernel in compiled if kernel.name == "run_steps"}.values())

    return compile_cell


CASES = [
    ("lstm", 128, torch.bfloat16, 120, 0, 2),
    ("lstm", 512, torch.float16, 90, 0, 16),
    ("gru", 256, torch.float32, 90, 0, 8),
    ("sLSTM", 64, torch.float32, 80, 0, 1),
]
CASES += [
    pytest.param(*case, marks=pytest.mark.thorough)
    for case in [
        ("lstm", 128, torch.bfloat16, 86, 0, 2),
        ("lstm", 256, torch.float16, 90, 0, 4),
        ("gru", 512, torch.float16, 90, 0, 16),
        ("gru", 128, torch.float32, 86, 0, 4),
        ("lstm", 500, torch.float32, 80, -1, 16),
        ("layer-norm LSTM", 64, torch.float16, 90, 0, 1),
        ("sLSTM", 128, torch.float32, 86, -2, 4),
        ("odd one", 40, torch.float16, 86, -2, 2),
    ]
]


@pytest.mark.parametrize(("name", "hidden", "dtype", "capability", "candidate", "parts"), CASES)
def test_kernels_fit_the_card_and_use_tensor_cores(
    name, hidden, dtype, capability, candidate, parts, compile_cell, resources
):
    tile, kernels = compile_cell(name, hidden, dtype, capability, candidate)
    assert (tile.parts, tile.resident, len(kernels)) == (parts, candidate == 0, 2)
    for kernel in kernels:
        operands = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "tf32"}[dtype]
        assert re.search(rf"mma\S*\.f32\.{operands}\.{operands}", kernel.asm["ptx"])
        usage = resources(kernel)
        # Resident weights may push out a few addresses, but none of themselves.
        # A sine declares a small array of its own.
        declared = sum(map(int, re.findall(r"__local_depot\d+\[(\d+)\]", kernel.asm["ptx"])))
        assert usage["STACK"] <= -(-declared // 8) * 8 + 64 * tile.resident and usage["LOCAL"] == 0, usage


def test_every_elementwise_operator_compiles(compiling_for, as_on_a_gpu, monkeypatch):
    from opforge.kernels.gpu import cell_routes, launch

    compiled, x = compiling_for(80), torch.zeros(1, 2, 16, device=as_on_a_gpu)
    monkeypatch.setattr(launch, "card_of", lambda device: CARDS[80])
    monkeypatch.setattr(cell_routes, "choose", lambda call, unfused, training: cell_routes.candidates(call)[0])
    of.recurrent(lambda x, b, _: (apply_all(x, b), b), x, None, x[:, 0], ())
    assert "run_steps" in [kernel.name for kernel in compiled]


def test_rows_and_steps_are_no_reason_to_recompile(compile_cell):
    sizes = [(1, 1), (16, 3), (33, 16)]
    assert (
        len({k.hash for rows, steps in sizes for k in compile_cell("rnn", 16, torch.float32, 80, 0, rows, steps)[1]})
        == 2
    )
