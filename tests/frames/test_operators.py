"""Every operator's samples as frames, and the random programs that the other backends get."""

import os

import numpy as np
import pytest

import opforge as of
from opforge.core.operator import registry
from opforge.testing.checks import reference_results, sample_graph
from tests.backends import random_graphs
from tests.frames.guarded_frames import as_frame, assert_near

# They draw, loop for as long as the data says, or in their samples give sizes that depend on the data.
NOT_COMPILED = {"random_normal", "random_uniform", "loop", "while_loop", "viterbi"}
NOT_COMPILED |= {"cond", "nonzero", "reshape_dynamic", "size_carrier", "sum_to_shape"}
NAMES = [name for name in registry if not name.endswith(("_training", "_backward"))]


@pytest.mark.parametrize("name", NAMES)
def test_samples(name):
    op, compiled = registry[name], 0
    samples = [sample for sample in op.samples() if sample.error is None]
    for sample in samples if "OPFORGE_TEST_SEEDS" in os.environ else samples[:: 1 + len(samples) // 3]:
        graph = of.compile(sample_graph(op, sample)).graph
        if (found := as_frame(graph, sample.inputs)) is not None and name not in NOT_COMPILED:
            assert_near(found, reference_results(op, sample))
            compiled += 1
    assert compiled or name in NOT_COMPILED


@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("OPFORGE_TEST_SEEDS", "30").split())))
@np.errstate(all="ignore")
def test_random_programs(seed):
    program = random_graphs.random_program(seed)
    arrays = random_graphs.make_inputs(random_graphs.TRIAL, np.random.default_rng(seed))
    interpreter, inputs = of.compile(random_graphs.trace(program), interpret=True), [arrays[x] for x in program.inputs]
    try:
        expected = interpreter(*inputs)
    except of.OpforgeError:
        with pytest.raises(of.OpforgeError):
            as_frame(interpreter.graph, inputs) or interpreter(*inputs)
    else:
        assert_near(as_frame(interpreter.graph, inputs) or expected, expected, 1e-4)
