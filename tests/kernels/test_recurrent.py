"""The recurrent kernels against PyTorch's packed layers and the float64 reference."""

import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opforge as of
from opforge.core.operator import registry
from opforge.core.threads import using_threads
from opforge.kernels.cpu.recurrent import sharing
from opforge.kernels.cpu.runtime import processor
from opforge.kernels.cpu.runtime.source import compiler
from opforge.ops.recurrent.cells import GRU_CELL, LSTM_CELL, RNN_CELL
from opforge.ops.recurrent.samples import random_operands
from opforge.ops.recurrent.signature import Operands
from opforge.ops.sampling import values
from tests.kernels.guarded import always_packed, guarded, guarded_kernels, never_packed, patched

CELLS = {"gru": GRU_CELL, "lstm": LSTM_CELL, "rnn": RNN_CELL}
VARIANTS = [
    ("gru", {"reset_after": True}),
    ("gru", {"reset_after": False}),
    ("lstm", {}),
    ("rnn", {"activation": "tanh"}),
]


def layer(name, given, **options):
    return lambda *arrays: getattr(of, name)(**{"lengths": None, **dict(zip(given, arrays, strict=True))}, **options)


def cotangents_for(results):
    return [values(*y.shape, dtype=y.dtype, seed=7) for y in results]


def ours(name, operands, **options):
    results, pullback = of.vjp(layer(name, operands.given, **options), *operands.present)
    return results, [g for g in pullback(cotangents_for(results)) if g is not None]


def exact(name, operands, **options):
    defaults = {"seq_axis": 1, "reverse": False} | {"gru": {"reset_after": True}, "rnn": {"activation": "tanh"}}.get(
        name, {}
    )
    dtype, options = operands.x.dtype, defaults | options
    wide = Operands(*(o if o is None or o.dtype.kind == "i" else o.astype(np.float64) for o in operands))
    results = registry[name].reference(*wide.present, given=wide.given, **options)
    seeds = [g.astype(np.float64) for g in cotangents_for([y.astype(dtype) for y in results])]
    return results, registry[f"{name}_backward"].reference(*wide.present, None, *seeds, given=wide.given, **options)


def packed_torch(name, operands):
    # Imported here because `make test-arm` loads this file without PyTorch.
    import torch
    from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

    x, lengths, *weights = (torch.tensor(o, requires_grad=o.dtype.kind == "f") for o in operands.present)
    directions, _, hidden = operands.w_hh.shape
    module = getattr(torch.nn, name.upper())(x.shape[2], hidden, batch_first=True, bidirectional=directions == 2)
    parameters = {
        f"{kind}_l0{'_reverse' * d}": weight[d]
        for kind, weight in zip(("weight_ih", "weight_hh", "bias_ih", "bias_hh"), weights, strict=False)
        for d in range(directions)
    }
    states = tuple(weights[4:]) if name == "lstm" else weights[4]
    packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    y, finals = torch.func.functional_call(module, parameters, (packed, states))
    results = [pad_packed_sequence(y, True, total_length=x.shape[1])[0], *(finals if name == "lstm" else [finals])]
    arrays = [r.detach().numpy() for r in results]
    gradients = torch.autograd.grad(results, [x, *weights], [torch.tensor(g) for g in cotangents_for(arrays)])
    return arrays, [g.numpy() for g in gradients]


def assert_accurate(actual, expected, outputs=1e-5, gradients=1e-4):
    for have, want in zip(actual[0], expected[0], strict=True):
        np.testing.assert_allclose(have, want, rtol=0, atol=outputs * max(1, np.abs(want).max(initial=0)))
    for have, want in zip(actual[1], expected[1], strict=True):
        np.testing.assert_allclose(have, want, rtol=0, atol=gradients * np.abs(want).max(initial=0))


@pytest.mark.parametrize("name", CELLS)
@pytest.mark.parametrize(
    ("rows", "steps", "features", "hidden", "directions"),
    [(32, 40, 128, 128, 2), (7, 30, 37, 100, 1), (210, 6, 5, 16, 2), (2, 2000, 8, 24, 2)],
)
def test_matches_packed_pytorch(name, rows, steps, features, hidden, directions):
    lengths = [steps, *np.random.default_rng(0).integers(1, steps + 1, rows - 1)]
    operands = random_operands(CELLS[name], lengths, steps, features, hidden, directions)
    assert_accurate(ours(name, operands), packed_torch(name, operands))


@pytest.mark.parametrize(("name", "options"), VARIANTS)
@pytest.mark.parametrize(("steps", "bias"), [(2000, 1), (60, 40)])
def test_long_and_saturated_match_float64(name, options, steps, bias):
    operands = random_operands(CELLS[name], [steps, steps // 3], steps, 6, 20, directions=1)
    operands = operands._replace(b_ih=operands.b_ih * bias)
    assert_accurate(ours(name, operands, **options), exact(name, operands, **options))


@pytest.mark.parametrize(("name", "options"), VARIANTS)
@pytest.mark.parametrize("steps", [1, 3])
def test_absent_states_are_zeros_even_to_an_infinite_weight(name, options, steps):
    operands = random_operands(CELLS[name], [steps] * 11, steps, 6, 70, directions=1)
    operands.w_hh[0, 5, 3] = np.inf
    zeros = {key: np.zeros_like(state) for key in ("h0", "c0") if (state := getattr(operands, key)) is not None}
    given, absent = (operands._replace(**states) for states in (zeros, dict.fromkeys(zeros)))
    expected, found = (layer(name, own.given, **options)(*own.present)[0] for own in (given, absent))
    assert np.isnan(found[:, 0, 5]).all()
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", CELLS)
def test_real_sentence_lengths(name, external_data):
    sentences = (external_data / "data/ewt/dev.tsv").read_text(encoding="utf-8").strip().split("\n\n")
    lengths = [len(sentence.splitlines()) for sentence in sentences]
    operands = random_operands(CELLS[name], lengths, max(lengths), 16, 24)
    assert_accurate(ours(name, operands), packed_torch(name, operands))


def any_sharing(data):
    """In place of the planner's choice, which would keep small calls on one thread."""
    thread_groups, members = data.draw(st.integers(1, 3)), data.draw(st.sampled_from([1, 1, 2, 3, 7]))

    def choose(costs, rows, steps, directions, threads, training, groups=0):
        groups = groups or min(max(thread_groups, -(-rows // sharing._MOST_GROUP_ROWS)), rows)
        return sharing.Sharing(groups, min(thread_groups, groups), members)

    return {"choose": choose}


@pytest.mark.arm
@pytest.mark.skipif(sys.platform == "win32", reason="guard pages need mprotect")
@settings(max_examples=120)
@given(st.data(), st.sampled_from(VARIANTS), st.booleans(), st.integers(1, 5), st.integers(0, 1), st.integers(1, 2))
def test_random_calls_between_guard_pages(data, variant, at_end, threads, seq_axis, directions):
    (name, options), steps = variant, data.draw(st.integers(1, 9))
    lengths = data.draw(st.lists(st.integers(0, steps), min_size=1, max_size=15))
    sizes = data.draw(st.integers(0, 40)), data.draw(st.integers(1, 70))
    operands = random_operands(CELLS[name], lengths, steps, *sizes, directions, seq_axis)
    absent = data.draw(st.sets(st.sampled_from(["lengths", "b_ih", "b_hh", "h0", "c0"])))
    if data.draw(st.booleans()):
        operands = operands._replace(x=np.ascontiguousarray(operands.x[::-1].swapaxes(0, 1)).swapaxes(0, 1)[::-1])
    operands = Operands(
        *(None if o is None else guarded(o, at_end) for o in operands._replace(**dict.fromkeys(absent)))
    )
    options = {**options, "seq_axis": seq_axis, "reverse": directions == 1 and data.draw(st.booleans())}
    small = {"_FORWARD_CHUNK": 7, "_BACKWARD_CHUNK": 9, "_MOST_GROUP_ROWS": data.draw(st.sampled_from([3, 96]))}
    small |= {"_reuse": data.draw(st.sampled_from([always_packed, never_packed])), **any_sharing(data)}
    with guarded_kernels(at_end), patched(**small), using_threads(threads):
        actual = ours(name, operands, **options)
        inference = layer(name, operands.given, **options)(*operands.present)
    assert_accurate(actual, exact(name, operands, **options))
    np.testing.assert_equal(inference, actual[0])


@pytest.mark.parametrize(
    ("unit", "name", "dtype"), [("avx512", "gru", "float32"), ("neon", "lstm", "float32"), ("sse", "gru", "float64")]
)
def test_other_vector_units(unit, name, dtype):
    operands = random_operands(CELLS[name], list(range(19)), 18, 37, 100, dtype=dtype)
    with patched(vector_unit=lambda: processor.UNITS[unit]), guarded_kernels(True):
        assert_accurate(ours(name, operands), exact(name, operands))


@pytest.mark.skipif(not processor.host().is_x86, reason="needs LLVM's x86 target")
@pytest.mark.parametrize(("unit", "cpu", "register"), [("avx2", "haswell", "ymm"), ("avx512", "skylake-avx512", "zmm")])
def test_tiles_stay_in_registers(unit, cpu, register):
    target = processor.Processor(processor.host().triple, cpu, "")
    module = compiler.optimised_module("products.packed", ("float32", processor.UNITS[unit]), target)
    assembly = processor.target_machine(target).emit_assembly(module)
    tiles = [part.partition(".Lfunc_end")[0] for part in assembly.split("\ntile_")[1:]]
    assert len(tiles) >= processor.UNITS[unit].tile_rows
    for tile in tiles:
        assert any("vfmadd" in line and register in line for line in tile.splitlines())
        assert not any("%rsp" in line and "mm" in line for line in tile.splitlines())


@pytest.mark.arm
@pytest.mark.parametrize(("name", "options"), VARIANTS)
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_non_finite_steps_propagate_as_in_the_reference(name, options, poison):
    operands = random_operands(CELLS[name], [5, 3, 4], 5, 3, 5)
    operands.x[0, 2, 1] = operands.x[1, 4, 0] = poison
    (results, gradients), (want_results, want_gradients) = (
        ours(name, operands, **options),
        exact(name, operands, **options),
    )
    for have, want in zip([*results, gradients[0]], [*want_results, want_gradients[0]], strict=True):
        np.testing.assert_allclose(have, want, rtol=0, atol=1e-5)


def test_inference_and_training_round_alike():
    operands = random_operands(LSTM_CELL, [8] * 5, 8, 25, 46)
    np.testing.assert_equal(layer("lstm", operands.given)(*operands.present), ours("lstm", operands)[0])


def test_results_repeat_and_the_thread_count_may_change_before_backward():
    operands = random_operands(LSTM_CELL, list(range(40)), 40, 64, 64, directions=1)
    with using_threads(3):
        first = ours("lstm", operands)
        np.testing.assert_equal(ours("lstm", operands), first)
        results, pullback = of.vjp(layer("lstm", operands.given), *operands.present)
    with using_threads(2):
        assert_accurate((results, [g for g in pullback(cotangents_for(results)) if g is not None]), first)


def test_eager_calls_see_edited_weights_and_graphs_keep_their_own():
    # Long enough for the eager call to pack its weights as the program does, and so to round alike.
    x, lengths, w_ih, w_hh, *_ = random_operands(GRU_CELL, [400, 2], 400)
    program = of.compile(of.trace(lambda x: of.gru(x, lengths, w_ih, w_hh), of.TensorType("float32", x.shape)))
    before = of.gru(x, lengths, w_ih, w_hh)
    w_hh *= 2
    np.testing.assert_equal(of.gru(x, lengths, w_ih, w_hh), of.gru(x, lengths, w_ih, w_hh.copy()))
    assert not np.allclose(of.gru(x, lengths, w_ih, w_hh)[0], before[0])
    for _ in range(2):
        np.testing.assert_equal(program(x), before)


def test_memory_follows_real_steps():
    operands = random_operands(GRU_CELL, [4000, *[10] * 15], 4000, 32, 32)
    function = layer("gru", operands.given)
    for run, per_real_step in ((function, 0), (lambda *arrays: of.vjp(function, *arrays), 2 * 8 * 32 * 4)):
        run(*operands.present)
        tracemalloc.start()
        run(*operands.present)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 16 * 4000 * 64 * 4 + per_real_step * operands.lengths.sum() + 200_000


def test_the_callers_floating_point_mode_is_restored():
    of.gru(*random_operands(GRU_CELL, [4])[:4])
    assert np.float32(1e-38) / np.float32(100) > 0
