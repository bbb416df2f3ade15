"""What the resident schedule compiles to for real cards."""

import itertools

import pytest
import torch

from benchmarks.loop_workloads import WORKLOADS
from opforge.ops.loops.timed import TIME_LOOP
from tests.compiler.bodies import MOVEMENTS, Loop, every_function, normal
from tests.gpu.cells import CARDS

pytestmark = [
    pytest.mark.triton,
    pytest.mark.filterwarnings("ignore:.*autograd.function.Function.> should not be instantiated"),
]
# Bytes of a thread's stack, where a step needs more registers than there are. sm_80 takes the most.
SPILLS = {"kalman": 256, "spiking": 320, "attention_decoder": 640, "world_model": 704}


@pytest.fixture
def compile_for(compiling_for, as_on_a_gpu, monkeypatch):
    monkeypatch.delenv("OPFORGE_GPU_ROUTE")
    monkeypatch.setattr("opforge.kernels.gpu.resident._passes_trial", lambda *call: True)

    def compile_for(capability):
        monkeypatch.setattr("opforge.kernels.gpu.launch.card_of", lambda device: CARDS[capability])
        return compiling_for(capability)

    return compile_for


def train(name, **sizes):
    workload = WORKLOADS[name](**sizes)
    (workload.train if workload.leaves else workload.infer)(workload.scanned)
    return 1 + bool(workload.leaves)


# Compiling takes long, so the cards usually take turns, at the workloads that are quicker to compile.
USUAL = [case for case in zip(WORKLOADS, itertools.cycle(CARDS)) if case[0] not in SPILLS or case[0] == "spiking"]
CASES = [
    pytest.param(*case, marks=() if case in USUAL else pytest.mark.thorough)
    for case in itertools.product(WORKLOADS, CARDS)
]


@pytest.mark.parametrize(("name", "capability"), CASES)
def test_workloads_fit_the_card(name, capability, compile_for, resources):
    compiled = compile_for(capability)
    passes = train(name, T=20)
    assert len({kernel.hash for kernel in compiled if kernel.name == "run_sweep"}) >= passes
    for kernel in compiled:
        usage = resources(kernel)
        assert kernel.metadata.shared <= 48 << 10
        assert usage["STACK"] <= SPILLS.get(name, 0) and usage["LOCAL"] == 0, usage


def test_rows_and_steps_are_no_reason_to_recompile(compile_for):
    compiled = compile_for(90)
    for rows, steps in ((2, 17), (16, 32), (33, 49)):
        train("selective_scan", T=steps, B=rows, D=64)
    assert len({kernel.hash for kernel in compiled if kernel.name == "run_sweep"}) == 2


def compile_forward(loop):
    from opforge.kernels.gpu.sweep_plans import SweepPlan

    tensors = list(map(torch.tensor, loop.operands))
    SweepPlan(TIME_LOOP, tensors, loop.attrs)(tensors)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "uint8", "bool"])
def test_every_elementwise_operator_compiles(dtype, compile_for):
    compiled = compile_for(80)
    compile_forward(every_function(dtype))
    assert [kernel.name for kernel in compiled] == ["run_sweep"]


def test_movement_and_reductions_compile(compile_for):
    compiled = compile_for(86)
    for step in MOVEMENTS:
        compile_forward(Loop.of(step, [normal(3, 5, 6)], [normal(2, 3, 5, 6)]))
    assert len(compiled) == len(MOVEMENTS)
