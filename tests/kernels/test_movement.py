"""The reversal and cross kernels on seeded random shapes and strides, between guard pages."""

import sys
import threading
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opforge as of
from opforge.compiler.llvm.staged import loops_source
from opforge.compiler.staged.program import program_for
from opforge.core.threads import using_threads
from opforge.kernels.cpu import warmup
from opforge.kernels.cpu.runtime import cache, launch, memory, processor
from opforge.ops.recurrent.built_in import GRU, LSTM, RNN
from opforge.ops.sampling import values
from opforge.testing import assert_matches
from tests.kernels.guarded import guarded, guarded_kernels, patched

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="guard pages need mprotect")


def row_by_row(x, lengths, seq_axis, batch_axis):
    rows = np.moveaxis(x, (batch_axis, seq_axis), (0, 1))
    flipped = [np.concatenate([row[:n][::-1], row[n:]]) for row, n in zip(rows, lengths, strict=True)]
    return np.moveaxis(np.stack(flipped), (0, 1), (batch_axis, seq_axis))


def noise(shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.random.default_rng(size).integers(0, 256, size, np.uint8).view(dtype).reshape(shape)


@st.composite
def shapes(draw, least_rank):
    sizes = draw(st.lists(st.integers(1, 5), min_size=least_rank, max_size=4))
    sizes[draw(st.integers(0, len(sizes) - 1))] = draw(st.integers(1, 150))
    return tuple(sizes)


def with_any_strides(draw, x):
    if draw(st.booleans()):
        return x
    order = draw(st.permutations(range(x.ndim)))
    steps = [draw(st.sampled_from([1, 1, -1, 2])) for _ in order]
    backing = np.zeros([x.shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)], x.dtype)
    view = backing[tuple(slice(None, None, step) for step in steps)].transpose(np.argsort(order))
    view[...] = x
    return view


ELEMENTS = st.sampled_from(["uint8", "float32", "complex128"])


@settings(max_examples=300)
@given(st.data(), shapes(1), ELEMENTS, st.booleans(), st.integers(1, 3))
def test_reverse(data, shape, dtype, at_end, threads):
    x = guarded(with_any_strides(data.draw, noise(shape, dtype)), at_end)
    axes = tuple(data.draw(st.sets(st.integers(0, len(shape) - 1))))
    with guarded_kernels(at_end), using_threads(threads):
        result = of.reverse(x, axes)
    assert_matches(result, np.flip(x, axes), exact=True)


@settings(max_examples=500)
@given(st.data(), shapes(2), ELEMENTS, st.booleans(), st.integers(1, 3), st.sampled_from(["new", "out", "in place"]))
def test_reverse_sequence(data, shape, dtype, at_end, threads, target):
    x = guarded(with_any_strides(data.draw, noise(shape, dtype)), at_end)
    seq_axis, batch_axis = data.draw(st.permutations(range(len(shape))))[:2]
    lengths = np.random.default_rng(data.draw(st.integers(0, 9))).integers(0, shape[seq_axis] + 1, shape[batch_axis])
    expected = row_by_row(x, lengths, seq_axis, batch_axis)
    out = {"new": None, "in place": x}.get(target, guarded(with_any_strides(data.draw, np.zeros(shape, dtype)), at_end))
    with guarded_kernels(at_end), using_threads(threads):
        result = of.reverse_sequence(x, guarded(lengths, at_end), seq_axis=seq_axis, batch_axis=batch_axis, out=out)
    assert out is None or result is out
    assert_matches(result, expected, exact=True)


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype", "seq_axis"),
    [
        pytest.param((37, 700), "int32", 0, marks=pytest.mark.arm),  # staged
        ((9, 333, 3), "float32", 0),
        pytest.param((300, 5), "uint8", 1, marks=pytest.mark.arm),  # shuffled
        ((300, 4), "float32", 1),
        pytest.param((50, 9), "float32", 1, marks=pytest.mark.arm),  # blended
        ((50, 127), "int16", 1),
        ((50, 5), "float32", 1),
        ((7, 700), "float32", 1),
        pytest.param((9, 100, 3), "uint8", 1, marks=pytest.mark.arm),  # several blocks per shuffle
        ((9, 100, 7), "uint8", 1),
        pytest.param((300, 50, 25), "float32", 0, marks=pytest.mark.arm),  # tiled columns
        ((3, 5000), "int16", 1),  # lines split between threads
        ((1, 2, 3001), "uint8", 1),
    ],
)
def test_each_method(shape, dtype, seq_axis, at_end):
    x = guarded(noise(shape, dtype), at_end)
    lengths = np.random.default_rng(0).integers(0, shape[seq_axis] + 1, shape[1 - seq_axis])
    expected, axes = row_by_row(x, lengths, seq_axis, 1 - seq_axis), {"seq_axis": seq_axis, "batch_axis": 1 - seq_axis}
    with guarded_kernels(at_end), using_threads(2):
        assert_matches(of.reverse(x, seq_axis), np.flip(x, seq_axis), exact=True)
        assert_matches(of.reverse_sequence(x, lengths, **axes), expected, exact=True)
        assert_matches(of.reverse_sequence(x, lengths, out=x, **axes), expected, exact=True)


@pytest.mark.parametrize("unit", ["avx512", "neon"])
def test_other_register_widths(unit):
    with patched(vector_unit=lambda: processor.UNITS[unit]):
        for steps in (5, 17, 100, 1000):
            x, lengths = guarded(noise((30, steps), "int32"), True), np.arange(30) * 7 % (steps + 1)
            assert_matches(of.reverse_sequence(x, lengths), row_by_row(x, lengths, 1, 0))


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("unit", ["avx512", "neon"])
def test_every_length_of_lines_of_a_few_registers(unit, at_end):
    shapes = [(steps, 1) for steps in range(15, 131)] + [(6, 3), (5, 13), (16, 4), (17, 4), (32, 4), (2, 64), (3, 42)]
    with patched(vector_unit=lambda: processor.UNITS[unit]), guarded_kernels(at_end):
        for steps, width in shapes:
            x = guarded(noise((steps + 1, steps, width), "uint8"), at_end)
            lengths = np.arange(steps + 1)[:: 1 if at_end else -1]
            assert_matches(of.reverse_sequence(x, lengths), row_by_row(x, lengths, 1, 0), exact=True)
            assert_matches(of.reverse(x, 1), np.flip(x, 1), exact=True)


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize(("unit", "widths"), [("avx512", (3, 9, 12, 15, 21, 31)), ("neon", (3,))])
def test_every_remainder_of_a_shuffle_of_several_blocks(unit, widths, at_end):
    with patched(vector_unit=lambda: processor.UNITS[unit]), guarded_kernels(at_end):
        for width in widths:
            x, lengths = guarded(noise((46, 45, width), "uint8"), at_end), np.arange(46)[:: 1 if at_end else -1]
            assert_matches(of.reverse_sequence(x, lengths), row_by_row(x, lengths, 1, 0), exact=True)


@pytest.mark.parametrize("dtype", [pytest.param("float32", marks=pytest.mark.arm), "int16"])
@settings(max_examples=100)
@given(st.data(), shapes(1), st.booleans(), st.integers(1, 3))
def test_cross(dtype, data, shape, at_end, threads):
    axis = data.draw(st.integers(0, len(shape)))
    full = (*shape[:axis], 3, *shape[axis:])
    a, b = (
        values(
            *[size if i == axis or data.draw(st.integers(0, 3)) else 1 for i, size in enumerate(full)],
            dtype=dtype,
            seed=seed,
        )
        for seed in (0, 1)
    )
    a, b = (guarded(with_any_strides(data.draw, x), at_end) for x in (a, b))
    with guarded_kernels(at_end), using_threads(threads):
        result = of.cross(a, b, axis=axis)
    assert_matches(result, np.cross(a, b, axis=axis), exact=True)


@pytest.mark.parametrize(("shape", "seq_axis"), [((64, 300), 1), ((300, 4), 1), ((40, 600), 0), ((40, 8, 32), 0)])
def test_lengths_changed_by_another_thread_stay_in_bounds(shape, seq_axis):
    x = guarded(np.ones(shape, np.float32), True)
    lengths, done, calls = np.zeros(shape[1 - seq_axis], np.int64), threading.Event(), 0

    def scribble():
        while not done.is_set():
            for value in (2**40, -(2**40), 2):
                lengths[:] = value

    other = threading.Thread(target=scribble)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    other.start()
    try:
        with guarded_kernels(True):
            while calls < 40:
                try:
                    result = of.reverse_sequence(x, lengths, seq_axis=seq_axis, batch_axis=1 - seq_axis)
                except of.LengthError:
                    continue
                calls += 1
                assert (result == 1).all()
    finally:
        done.set()
        other.join()
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("order", ["C", "F"])
def test_no_temporary_the_size_of_the_input(order):
    x, lengths = np.zeros((512, 2048), np.int32, order), np.full(2048, 100)
    for out, allowed in ((None, 1.2), (x, 0.2)):
        of.reverse_sequence(x, lengths, seq_axis=0, batch_axis=1, out=out)
        tracemalloc.start()
        of.reverse_sequence(x, lengths, seq_axis=0, batch_axis=1, out=out)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < allowed * x.nbytes


def test_memory_of_a_large_result_is_reused_only_once_nothing_refers_to_it():
    x = np.arange(5 << 20, dtype=np.int32).reshape(5, -1)
    first = of.reverse(x, 0)
    place, view = first.ctypes.data, first[1:, ::2].T
    del first
    second = of.reverse(x, 1)
    assert not np.shares_memory(second, view)
    assert_matches(view, x[::-1][1:, ::2].T)
    del view
    assert place in [result.ctypes.data for result in [of.reverse(x, 1) for _ in range(13)]]
    assert sum(map(len, memory._idle.values())) <= memory._MOST_IDLE


def test_more_than_2_to_the_31_elements():
    steps = 2**30 + 8
    x = np.zeros((2, steps), np.uint8)
    x[1, [0, steps - 3, steps - 1]] = 1, 2, 3
    result = of.reverse_sequence(x, [5, steps - 1])
    assert result[1, [1, steps - 2, steps - 1]].tolist() == [2, 1, 3]
    del result
    assert of.reverse(x.reshape(-1), 0)[[0, 2, steps - 1]].tolist() == [3, 2, 1]


def test_warmup_lists_every_kernel_in_use():
    of.reverse(np.zeros((4, 5, 3), np.int16), 1)
    of.cross(np.zeros((9, 3), np.int32), np.zeros(3, np.int32))
    unit, listed = processor.vector_unit(), set(warmup.variants())
    # Other tests have left the loops of their own cells, which no warm-up can know.
    for key in [key for key in launch._kernels if key[0] != cache.GENERATED]:
        if key[0] == "cross.cross" or key[-1] in (unit, unit.register_bytes):
            assert key in listed


@pytest.mark.parametrize(("features", "hidden", "shown"), [(1, 1, 1), (7, 7, 7), (37, 100, 20), (200, 50, 25)])
@pytest.mark.parametrize("biases", [(), ("b_ih",), ("b_ih", "b_hh")])
def test_warmup_lists_the_loops_of_built_in_layers_at_any_size(features, hidden, shown, biases):
    listed = {variant[1] for variant in warmup.variants() if variant[0] == cache.GENERATED}
    for layer, gates, attrs, projection in [
        (RNN, 1, {"activation": "tanh"}, {}),
        (GRU, 3, {"reset_after": True}, {}),
        (GRU, 3, {"reset_after": False}, {}),
        (LSTM, 4, {}, {}),
        (LSTM, 4, {}, {"w_hr": (1, shown, hidden)}),
    ]:
        width = gates * hidden
        shapes = {
            "x": (1, 1, features),
            "w_ih": (1, width, features),
            "w_hh": (1, width, shown if projection else hidden),
        }
        shapes |= dict.fromkeys(biases, (1, width)) | projection
        operands = {name: of.TensorType("float32", shape) for name, shape in shapes.items()}
        program = program_for(layer.cell(operands, {"given": tuple(shapes), **attrs}))
        lanes = processor.vector_unit().panel_bytes // 4
        assert {loops_source(program, backward, "float32", lanes).text for backward in (False, True)} <= listed
