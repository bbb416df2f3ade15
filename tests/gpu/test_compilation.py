"""What the kernels compile to for real cards."""

import collections
import re

import pytest
import torch

from opforge.kernels import gpu
from opforge.ops.cross import CROSS
from opforge.ops.reverse import REVERSE
from opforge.ops.reverse_sequence import REVERSE_SEQUENCE

pytestmark = pytest.mark.triton


def sequences(shape, dtype, seq_axis=1):
    inputs = [torch.zeros(shape, dtype=dtype), torch.zeros(shape[1 - seq_axis], dtype=torch.int64)]
    return REVERSE_SEQUENCE, inputs, {"seq_axis": seq_axis, "batch_axis": 1 - seq_axis}


def vectors(shape, dtype, axis):
    return CROSS, [torch.zeros(shape, dtype=dtype)] * 2, {"axis": axis}


CALLS = {
    "time-major": sequences((7, 5, 24), torch.float32, seq_axis=0),
    "audio": sequences((5, 1001), torch.int16),
    "reverse rows": (REVERSE, [torch.zeros(7, 5, 48, dtype=torch.uint8)], {"axes": (1,)}),
    "reverse innermost": (REVERSE, [torch.zeros(5, 1001, dtype=torch.uint8)], {"axes": (1,)}),
    "points": vectors((1001, 3), torch.float32, -1),
    "planes": vectors((2, 3, 40), torch.bfloat16, 1),
    "complex planes": vectors((2, 3, 40), torch.complex64, 1),
}


@pytest.fixture
def compile_call(compiling_for):
    def compile_call(op, inputs, attrs, capability=80):
        compiled = compiling_for(capability)
        gpu.run(op, inputs, attrs)
        (kernel,) = compiled
        return kernel

    return compile_call


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("name", CALLS)
def test_wide_accesses_and_no_spills(name, capability, compile_call, resources):
    kernel = compile_call(*CALLS[name], capability)
    assert f"sm_{capability}" in kernel.asm["ptx"]
    widths = collections.defaultdict(set)
    for access, lanes, bits in re.findall(r"\b(ld|st)\.global(?:\.v(\d))?\.b(\d+)", kernel.asm["ptx"]):
        widths[access].add(int(lanes or 1) * int(bits) // 8)
    assert 16 in widths["ld"] and 16 in widths["st"], widths
    assert not re.search(r"\b(div|rem)\.[su]64|\bfma\.", kernel.asm["ptx"])
    usage = resources(kernel)
    assert usage["STACK"] == usage["LOCAL"] == 0, usage
    # Up to here a multiprocessor holds half of its most threads, which is enough to saturate memory.
    assert usage["REG"] <= 64, usage


@pytest.mark.parametrize("name", ["time-major", "audio", "no steps", "reverse rows"])
def test_the_only_assertion_is_that_on_lengths(name, compile_call):
    kernel = compile_call(*CALLS.get(name, sequences((5, 0), torch.int16)))
    assert kernel.asm["ttir"].count("tt.assert") == ("__assertfail" in kernel.asm["ptx"]) == (name != "reverse rows")


@pytest.mark.parametrize(("features", "dtype", "seq_axis"), [((24,), torch.float32, 0), ((), torch.int16, 1)])
def test_sizes_are_no_reason_to_recompile(features, dtype, seq_axis, compile_call):
    shapes = [(1, 1), (1, 16), (16, 1), (5, 1001), (32, 4096)]
    assert len({compile_call(*sequences((*shape, *features), dtype, seq_axis)).hash for shape in shapes}) == 1
