"""The Triton kernels against NumPy, through the launch code that a GPU uses."""

import math

import numpy as np
import pytest
import torch

from opforge.core.dtypes import name_of
from opforge.kernels import gpu
from opforge.ops.cross import CROSS
from opforge.ops.reverse import REVERSE
from opforge.ops.reverse_sequence import REVERSE_SEQUENCE
from opforge.ops.sampling import values
from opforge.testing import assert_matches
from opforge.testing.checks import reference_results, sample_graph

pytestmark = pytest.mark.triton

ALONG_ROWS = {"seq_axis": 1, "batch_axis": 0}
GUARD = 64


def put(array, device):
    data = torch.from_numpy(np.array(array, order="C").reshape(-1).view(np.uint8)).to(device)
    dtype = getattr(torch, name_of(array.dtype))
    return (data.view(dtype) if array.size else data.new_empty(0, dtype=dtype)).reshape(array.shape)


def get(tensor, dtype):
    data = tensor.cpu().clone(memory_format=torch.contiguous_format).reshape(-1)
    return (data.view(torch.uint8).numpy().view(dtype) if len(data) else np.empty(0, dtype)).reshape(tensor.shape)


def random_bits(rng, shape, dtype):
    return rng.integers(0, 256, math.prod(shape) * np.dtype(dtype).itemsize, np.uint8).view(dtype).reshape(shape)


def scattered(rng, array, device):
    """The same values in a random layout: axes permuted in memory, gaps, and an unaligned start."""
    order = rng.permutation(array.ndim) if rng.random() < 0.3 else np.arange(array.ndim)
    margins = rng.integers(0, 3, array.ndim) * (rng.random() < 0.4)
    backing = put(np.pad(array.transpose(order), [(margin, 0) for margin in margins]), device)
    return backing[tuple([slice(margin, None) for margin in margins])].permute(np.argsort(order).tolist())


@pytest.fixture
def run_guarded(triton_device, monkeypatch):
    """Run into a buffer between guard zones. In the interpreter, also check the address of every load."""
    allowed = []
    if triton_device.type == "cpu":
        from triton.runtime.interpreter import interpreter_builder

        load = interpreter_builder.create_masked_load

        def checked_load(pointers, mask, *rest, **keywords):
            width = pointers.get_element_ty().primitive_bitwidth // 8
            used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
            assert np.any([(low <= used) & (used + width <= high) for low, high in allowed], 0).all()
            return load(pointers, mask, *rest, **keywords)

        monkeypatch.setattr(interpreter_builder, "create_masked_load", checked_load)

    def run(op, inputs, attrs, expected):
        storages = [x.untyped_storage() for x in inputs]
        allowed[:] = [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]
        buffer = torch.full((expected.nbytes + 2 * GUARD,), 0xA5, dtype=torch.uint8, device=triton_device)
        out = buffer[GUARD:-GUARD].view(inputs[0].dtype).reshape(expected.shape)
        assert gpu.run(op, inputs, attrs, out) is out
        assert (buffer[:GUARD] == 0xA5).all() and (buffer[-GUARD:] == 0xA5).all()
        assert_matches(get(out, expected.dtype), expected, exact=op is not CROSS)

    return run


def flipped_rows(x, lengths, seq_axis, batch_axis):
    steps = np.arange(x.shape[seq_axis])
    index = np.where(steps < lengths[:, None], lengths[:, None] - 1 - steps, steps)
    moved = np.moveaxis(x, (batch_axis, seq_axis), (0, 1))
    return np.moveaxis(moved[np.arange(len(lengths))[:, None], index], (0, 1), (batch_axis, seq_axis))


@pytest.mark.parametrize("op", [REVERSE, REVERSE_SEQUENCE, CROSS], ids=lambda op: op.name)
def test_samples(op, triton_device):
    for sample in op.samples():
        if sample.error is None:
            (node,), (expected,) = sample_graph(op, sample).nodes, reference_results(op, sample)
            result = gpu.run(op, [put(x, triton_device) for x in sample.inputs], node.attrs)
            assert result.is_contiguous()
            assert_matches(get(result, expected.dtype), expected, exact=op is not CROSS)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "int64", "complex128"])
def test_innermost_reversal_at_every_alignment(dtype, triton_device, run_guarded):
    rng, lanes = np.random.default_rng(0), 16 // np.dtype(dtype).itemsize
    for steps in (1, 4 * lanes - 1, 4 * lanes, 4 * lanes + 1, 5 * lanes - 1):
        x, lengths = random_bits(rng, (steps + 2, steps), dtype), np.minimum(np.arange(steps + 2), steps)
        inputs = [put(x, triton_device), put(lengths, triton_device)]
        run_guarded(REVERSE_SEQUENCE, inputs, ALONG_ROWS, flipped_rows(x, lengths, 1, 0))
        for axes in ((1,), (0, 1)):
            run_guarded(REVERSE, inputs[:1], {"axes": axes}, np.flip(x, axes))


@pytest.mark.parametrize("seed", range(4))
def test_reversals_in_random_layouts(seed, triton_device, run_guarded):
    rng = np.random.default_rng(seed)
    for _ in range(12):
        shape = [*rng.integers(1, 5, rng.integers(1, 4)), rng.choice([1, 2, 6, 8, 35, 48, 77])]
        x = random_bits(rng, shape, rng.choice(["uint8", "int16", "float32", "float64", "complex128"]))
        tensor = scattered(rng, x, triton_device)
        axes = tuple(rng.permutation(x.ndim)[: rng.integers(0, x.ndim + 1)].tolist())
        run_guarded(REVERSE, [tensor], {"axes": axes}, np.flip(x, axes))
        seq_axis, batch_axis = rng.permutation(x.ndim)[:2].tolist()
        lengths = rng.integers(0, shape[seq_axis] + 1, shape[batch_axis])
        expected = flipped_rows(x, lengths, seq_axis, batch_axis)
        spaced = put(np.repeat(lengths, 2), triton_device)[::2]
        run_guarded(REVERSE_SEQUENCE, [tensor, spaced], {"seq_axis": seq_axis, "batch_axis": batch_axis}, expected)


@pytest.mark.parametrize("seed", range(2))
def test_cross_in_random_layouts(seed, triton_device, run_guarded):
    rng = np.random.default_rng(seed)
    for _ in range(12):
        shape = rng.choice([1, 2, 5, 8, 16], rng.integers(1, 4))
        axis = int(rng.integers(len(shape) + 1))
        dtype = rng.choice(["int8", "uint32", "float32", "float64", "complex64", "complex128"])
        shapes = [np.insert(np.where(rng.random(len(shape)) < 0.2, 1, shape), axis, 3) for _ in range(2)]
        a, b = (values(*sizes, dtype=dtype, seed=k) * 25 for k, sizes in enumerate(shapes))
        inputs = [scattered(rng, x, triton_device) for x in (a, b)]
        run_guarded(CROSS, inputs, {"axis": axis}, np.cross(a, b, axis=axis))


@pytest.mark.parametrize("points", [336, 337, 1000])
def test_cross_over_several_tiles(points, triton_device, run_guarded):
    a, b = values(points, 3), values(points, 3, seed=1)
    run_guarded(CROSS, [put(x, triton_device) for x in (a, b)], {"axis": -1}, np.cross(a, b))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_vector_times_itself_is_exactly_zero(axis, triton_device):
    assert not gpu.run(CROSS, [put(values(3, 3), triton_device)] * 2, {"axis": axis}).any()


def test_half_precision_is_rounded_once(triton_device):
    a, b = (torch.tensor([300, y, 300], dtype=torch.float16, device=triton_device) for y in (300, 301))
    assert gpu.run(CROSS, [a, b], {"axis": 0}).tolist() == [-300, 0, 300]


def test_a_lazy_conjugate_is_read_as_its_values(triton_device):
    a, b = (put(values(4, 3, dtype="complex64", seed=seed), triton_device) for seed in range(2))
    torch.testing.assert_close(gpu.run(CROSS, [a.conj(), b], {"axis": -1}), torch.linalg.cross(a.conj(), b))


@pytest.mark.parametrize("shape", [(3, 20), (3, 20, 4), (1100, 1), (600, 2, 4)])
@pytest.mark.parametrize(
    "bad", [*map(np.int64, (21, -1, -(2**63), 2**32 + 1)), np.uint64(2**64 - 1), np.uint32(2**32 - 1), np.int8(-128)]
)
def test_a_bad_length_fails_an_assertion(bad, shape, triton_device, run_guarded, failing_assertion):
    x, lengths = values(*shape), np.ones(shape[0], bad.dtype)
    lengths[-1] = bad
    with failing_assertion():
        run_guarded(REVERSE_SEQUENCE, [put(x, triton_device), put(lengths, triton_device)], ALONG_ROWS, x)


def test_an_out_that_overlaps_or_has_gaps(triton_device):
    x, lengths = torch.arange(8, device=triton_device).reshape(2, 4), torch.tensor([3, 2], device=triton_device)
    assert gpu.run(REVERSE_SEQUENCE, [x, lengths], ALONG_ROWS, x) is x
    assert x.tolist() == [[2, 1, 0, 3], [5, 4, 6, 7]]
    columns = torch.empty_like(x.T, memory_format=torch.contiguous_format).T
    gpu.run(REVERSE_SEQUENCE, [x, lengths], ALONG_ROWS, columns)
    assert columns.tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_offsets_past_32_bits(triton_device):
    # Only the pages that the view touches are ever committed.
    x = torch.empty(2**32 + 64, dtype=torch.uint8, device=triton_device).as_strided((3, 2, 16), (2**31, 32, 1))
    x.copy_(torch.arange(96).reshape(3, 2, 16))
    assert torch.equal(gpu.run(REVERSE, [x], {"axes": (0,)}), x.flip(0))


def test_division_by_multiplication_is_exact(kernel_modules):
    from opforge.kernels.gpu.indexing import Axis, pack_axes

    for size in (1, 2, 3, 7, 641, 2**31 - 1, 2**32 + 1, 2**40):
        _, multiplier, shift = ((number - 2**62) >> 1 for number in pack_axes([Axis(size, ())])[0])
        top = (2**56 - 1) // size * size
        for position in (0, size - 1, size, top - 1, top, 2**56 - 1):
            assert (position << 8) * multiplier >> 64 >> shift == position // size


def test_declines_what_it_cannot_run(kernel_modules):
    assert gpu.run(REVERSE, [torch.ones(3)], {"axes": (0,)}) is NotImplemented
    assert gpu.run(REVERSE, [torch.ones(3, device="meta")], {"axes": (0,)}) is NotImplemented
