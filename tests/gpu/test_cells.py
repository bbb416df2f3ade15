"""Fused cells on a card, or in the interpreter with every address checked, against the CPU's results."""

import numpy as np
import pytest
import torch

import opforge as of
import opforge.torch
from opforge.compiler.triton.staged.tiles import Card, Tile
from opforge.core import plans
from tests.gpu.cells import BUILT_IN, OWN, assert_near, problem, results_and_gradients
from tests.kernels.every_function import NAMES, apply_all, operands

# The interpreter computes on masked rows with NumPy, which warns.
pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore:.* encountered in :RuntimeWarning")]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

WHOLE, SPLIT = Tile(16, 32, 1, 4, resident=True), Tile(16, 16, 2, 4, resident=False, stepwise=True)
TEAM = SPLIT._replace(resident=True, stepwise=False)
LENGTHS = [3, 0, 2, 1]


@pytest.fixture
def pin(card, launches, monkeypatch):
    """Fix the tile, and list the grids of the launches that run steps."""
    from opforge.kernels.gpu import cell_routes

    def pin(tile):
        monkeypatch.setattr(cell_routes, "choose", lambda call, unfused, training: tile)
        monkeypatch.setattr(cell_routes, "known", lambda call, training: tile)
        return launches["run_steps"]

    return pin


@pytest.mark.parametrize("name", [*BUILT_IN, *OWN])
@pytest.mark.parametrize("tile", [WHOLE, SPLIT, pytest.param(TEAM, marks=needs_gpu)], ids=["whole", "split", "team"])
def test_every_cell_and_tile(name, tile, card, pin):
    grids = pin(tile)
    case = problem(name, LENGTHS, 3, 5, 21, seq_axis=int(tile is WHOLE), reverse=tile is SPLIT)
    assert_near(results_and_gradients(*case, card), results_and_gradients(*case))
    assert len(grids) == 2 or tile.stepwise


def test_a_cell_takes_every_elementwise_operator(card, pin):
    (a, b), grids = operands("float32"), pin(WHOLE._replace(units=256))
    x, state = torch.tensor(a[None], device=card), torch.tensor(b, device=card)
    y, _ = of.recurrent(lambda x, b, _: (apply_all(x, b), b), x, None, state, ())
    with np.errstate(all="ignore"):
        expected = apply_all(a, b).reshape(len(NAMES), -1)
    assert grids
    for name, have, want in zip(NAMES, y.cpu().numpy().reshape(expected.shape), expected, strict=True):
        np.testing.assert_allclose(have, want, 2e-5, 1e-36, err_msg=name)


def test_a_cell_of_too_many_loops_warns_and_runs_unfused(card, pin, monkeypatch):
    monkeypatch.setattr("opforge.compiler.steps.recurrent.is_unwieldy", lambda cell: False)
    grids, x = pin(WHOLE), torch.randn(2, 3, 140, device=card)
    with pytest.warns(UserWarning, match="the limit on a GPU is 60"):
        _, last = of.recurrent(lambda x, h, _: (h, h + x[:, ::2]), x, None, torch.zeros(2, 70, device=card), ())
    torch.testing.assert_close(last, x[..., ::2].sum(1))
    assert not grids


@needs_gpu
@pytest.mark.parametrize("hidden", [50, 200])
@pytest.mark.parametrize("name", ["gru", "gru that resets first", "lstm", "projected lstm", "layer-norm LSTM", "sLSTM"])
def test_every_candidate_is_right_and_repeats_on_many_rows(name, hidden, card, monkeypatch):
    from opforge.kernels.gpu import cell_routes

    case, tiles = problem(name, [row % 8 for row in range(300)], 7, 37, hidden), []

    def first_that_is_left(call, unfused, training):
        tiles[:] = tiles or cell_routes.candidates(call)
        return tiles[0]

    monkeypatch.setattr(cell_routes, "choose", first_that_is_left)
    expected = results_and_gradients(*case)
    while True:
        found = results_and_gradients(*case, card)
        assert_near(found, expected)
        for _ in range(10):
            np.testing.assert_equal(results_and_gradients(*case, card), found)
        del tiles[0]
        if not tiles:
            break


@pytest.mark.skipif(torch.cuda.is_available(), reason="a card chooses its own order")
@pytest.mark.parametrize("name", ["gru that resets first", "projected lstm", "layer-norm LSTM", "odd one"])
@pytest.mark.thorough(but_every=3)
def test_a_teams_programs_may_run_in_any_order(name, card, pin, monkeypatch):
    from triton.runtime.interpreter import interpreter_builder as builder

    pin(SPLIT._replace(resident=True))
    place = builder.set_grid_idx
    monkeypatch.setattr(builder, "set_grid_idx", lambda x, y, z: place(builder.grid_dim[0] - 1 - x, y, z))
    case = problem(name, LENGTHS, 3, 5, 21)
    assert_near(results_and_gradients(*case, card), results_and_gradients(*case))


@pytest.mark.parametrize("tile", [WHOLE, SPLIT._replace(parts=4, units=64)], ids=["whole", "split"])
def test_many_rows_deep_products_and_no_marks(tile, card, pin):
    pin(tile)
    function, _, arrays = problem("gru", [2] * 19, 2, 1, 70)
    case = function, (None, None), arrays
    assert_near(results_and_gradients(*case, card), results_and_gradients(*case))


@pytest.mark.parametrize("seq_axis", [0, 1])
def test_sums_span_several_tiles_splits_and_turns(seq_axis, card, pin, monkeypatch):
    pin(WHOLE._replace(rows=64))
    # 2 tiles of w_ih and 2 other sums in 2 directions, so 2 splits for 3 turns.
    monkeypatch.setattr("opforge.kernels.gpu.launch.card_of", lambda device: Card(multiprocessors=4))
    case = problem("rnn", [row % 10 for row in range(61)], 9, 131, 5, seq_axis=seq_axis)
    assert_near(results_and_gradients(*case, card), results_and_gradients(*case))


@pytest.mark.parametrize("name", ["rnn", "sLSTM"])
@pytest.mark.parametrize("bad", [np.int32(4), np.int64(-1), np.int64(2**32 + 1), np.uint64(2**64 - 1)], ids=str)
def test_a_bad_length_fails_an_assertion(name, bad, card, pin, failing_assertion):
    pin(WHOLE)
    function, (lengths, resets), arrays = problem(name, LENGTHS, 3, 2, 4)
    lengths = lengths.astype(bad.dtype)
    # A new step's first call starts as a plain loop, which reads the lengths on the host.
    results_and_gradients(function, (lengths, resets), arrays, card)
    lengths[-1] = bad
    with failing_assertion() as failure:
        results_and_gradients(function, (lengths, resets), arrays, card)
    assert any(entry.name == "start" for entry in failure.traceback)


@pytest.mark.parametrize("name", ["lstm", "sLSTM"])
@pytest.mark.parametrize("how", ["float16", "autocast"])
def test_products_run_in_half_precision(how, name, card, monkeypatch):
    dots = set()
    monkeypatch.setattr("opforge.kernels.gpu.cell_routes.choose", lambda call, *_, **__: dots.add(call.dot) or WHOLE)
    function, marks, arrays = problem(name, LENGTHS, 3, 5, 21)
    arrays = [x.astype(np.float16).astype(np.float32) for x in arrays]
    with torch.autocast(card.type, torch.float16, enabled=how == "autocast"):
        found = results_and_gradients(
            function, marks, arrays, card, torch.float32 if how == "autocast" else torch.float16
        )
    expected = results_and_gradients(function, marks, arrays)
    assert_near(found, expected, 1e-2)
    assert dots == {"float16"}


def test_a_module_trains_under_torch_compile(card, pin):
    grids = pin(WHOLE)
    layer, x = opforge.torch.Recurrent(torch.nn.GRUCell(3, 4)).to(card), torch.randn(3, 2, 3, device=card)
    states = [torch.zeros(2, 4, device=card)]
    for x_t in x:
        states.append(layer.cell(x_t, states[-1]))
    torch.compiler.reset()
    y, _ = torch.compile(layer, backend="aot_eager", fullgraph=True)(x)
    found, expected = (torch.autograd.grad(y.sin().sum(), [*layer.parameters()]) for y in (y, torch.stack(states[1:])))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert grids


@pytest.mark.parametrize("name", ["GRU", "LSTM"])
def test_a_compiled_backward_pass_does_not_repeat_the_forward_pass(name, card, pin):
    grids, x = pin(WHOLE), torch.randn(3, 2, 3, device=card, requires_grad=True)
    layer = getattr(opforge.torch, name)(3, 4, device=card)
    torch.compiler.reset()
    y = torch.compile(layer, backend="aot_eager", fullgraph=True)(x)[0]
    found = torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])
    assert len(grids) == 2
    torch.testing.assert_close(found, torch.autograd.grad(layer(x)[0].sin().sum(), [x, *layer.parameters()]))


def test_the_source_that_is_explained_is_the_source_that_runs(card, monkeypatch):
    from opforge.kernels.gpu import cell_routes
    from opforge.kernels.gpu.emitted import Kernel

    texts, launch = [], Kernel.__call__
    monkeypatch.setattr(Kernel, "__call__", lambda kernel, *call: texts.append(kernel.text) or launch(kernel, *call))
    monkeypatch.setattr(cell_routes, "choose", lambda call, unfused, training: cell_routes.candidates(call)[0])
    x, h, w = (torch.randn(shape, device=card, requires_grad=True) for shape in ((2, 2, 3), (2, 4), (3, 4)))

    def step(x, h, w):
        return h, h * of.ops.tanh(of.ops.sigmoid(x) @ w)

    of.recurrent(step, x, None, h, w)[0].sum().backward()
    explained = of.explain_cell(step, x, h, w, target="triton")
    assert explained.count("def run_") == len(texts) > 2 and all(text.strip() in explained for text in texts)


def gru_twins(device):
    layer, theirs = opforge.torch.GRU(3, 4, device=device), torch.nn.GRU(3, 4, device=device)
    theirs.load_state_dict(layer.state_dict())
    return layer, theirs


def test_a_fused_layer_has_a_second_derivative(card, pin, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    grids, x = pin(WHOLE), torch.randn(3, 2, 3, device=card, requires_grad=True)

    def penalty_gradients(layer):
        (slope,) = torch.autograd.grad(layer(x)[0].sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [*layer.parameters()])

    torch.testing.assert_close(*map(penalty_gradients, gru_twins(card)), rtol=1e-4, atol=1e-4)
    assert grids


def test_the_first_call_may_be_in_inference_mode(card, monkeypatch, tmp_path):
    monkeypatch.setenv("OPFORGE_GPU_ROUTE", "fused")
    layer, theirs = gru_twins(card)
    with torch.inference_mode():
        x = torch.randn(3, 2, 3, device=card)
        torch.testing.assert_close(layer(x), theirs(x), rtol=1e-4, atol=1e-4)
    assert [path.read_text() for path in tmp_path.glob("route-*")] == ["[16, 128, 1, 4, true, false]"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the interpreter runs a team's programs one after another")
def test_a_wait_that_gives_up_is_an_error(card, pin, monkeypatch):
    import triton.language as tl

    pin(TEAM)
    monkeypatch.setattr("opforge.kernels.gpu.collectives.SPINS", tl.constexpr(3))
    with pytest.raises(Exception, match="a wait between programs gave up"):
        results_and_gradients(*problem("gru", LENGTHS, 3, 2, 21), card)


def test_one_barrier_a_step_is_enough_for_an_lstm():
    from opforge.compiler.staged.program import program_for
    from opforge.compiler.triton.staged.teams import segments
    from opforge.ops.recurrent.built_in import LSTM

    weights = {"x": np.ones((1, 1, 8)), "w_ih": np.ones((1, 64, 8)), "w_hh": np.ones((1, 64, 16))}
    program = program_for(LSTM.cell(weights, {"given": tuple(weights)}))
    found = [segments(stages) for stages in (program.step, program.step_back)]
    assert [(len(runs), at_end) for runs, at_end in found] == [(1, True), (2, False)]


@pytest.mark.parametrize("backward", [False, True])
def test_a_lone_programs_lstm_step_waits_for_no_table(backward):
    from opforge.compiler.staged.program import program_for
    from opforge.compiler.triton.staged import source as triton_source
    from opforge.ops.recurrent.built_in import LSTM

    weights = {"x": np.ones((1, 1, 8)), "w_ih": np.ones((1, 128, 8)), "w_hh": np.ones((1, 128, 32))}
    program = program_for(LSTM.cell(weights, {"given": tuple(weights)}))
    source = triton_source.steps_source(program, WHOLE, backward=backward, saving=True, dot="tf32")
    loads = [line for line in source.partition("while turn")[2].splitlines() if "tl.load(" in line]
    assert loads and all("_ahead" in line for line in loads)


def tuned_layer(device):
    function, (lengths, _), arrays = problem("gru", [2, 1], 2, 2, 21)
    case = function, (lengths, None), arrays
    assert_near(results_and_gradients(*case, device), results_and_gradients(*case))


def test_tuning_keeps_its_choice_on_disk(card, monkeypatch, tmp_path):
    from opforge.kernels.gpu import cell_routes

    monkeypatch.setattr(cell_routes, "candidates", lambda call: [WHOLE])
    monkeypatch.setenv("OPFORGE_GPU_ROUTE", "fused")
    tuned_layer(card)
    assert [path.read_text() for path in tmp_path.glob("route-*")] == ["[16, 32, 1, 4, true, false]"]
    cell_routes._chosen.clear()
    monkeypatch.setattr(cell_routes, "_tune", None)
    tuned_layer(card)


def test_tuning_drops_bad_candidates_for_this_process_only(card, monkeypatch, tmp_path):
    from opforge.kernels.gpu import cell_passes, cell_routes

    wrong, broken, forward = WHOLE._replace(units=16), WHOLE._replace(rows=24), cell_passes.forward

    def spoiled(call, tile, saving):
        found = forward(call, tile, saving=saving)
        return found._replace(results=[y * (1.1 if tile is wrong else 1) for y in found.results])

    monkeypatch.setattr(cell_routes, "candidates", lambda call: [broken, wrong, WHOLE])
    monkeypatch.setattr(cell_passes, "forward", spoiled)
    monkeypatch.setenv("OPFORGE_GPU_ROUTE", "fused")
    with pytest.warns(RuntimeWarning, match="dropped 2 .*rows=24.* raised .*units=16.* disagreed") as caught:
        tuned_layer(card)
    assert sum("dropped" in str(warning.message) for warning in caught) == 1
    assert not list(tmp_path.glob("route-*"))
    monkeypatch.setattr(cell_routes, "_tune", None)
    tuned_layer(card)


def test_a_lack_of_memory_is_raised_and_decides_nothing(card, monkeypatch, tmp_path):
    from opforge.kernels.gpu import cell_passes, cell_routes

    def full(*call, saving):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(cell_passes, "forward", full)
    with pytest.raises(torch.OutOfMemoryError):
        tuned_layer(card)
    assert not cell_routes._chosen and not list(tmp_path.glob("route-*"))


def test_rocm_is_not_taken_for_cuda(kernel_modules, monkeypatch):
    from opforge.kernels.gpu import launch

    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    assert not launch._is_supported.__wrapped__(torch.device("cuda", 0))


def test_a_tile_that_does_not_fit_the_card_is_passed_over_quietly(card, monkeypatch):
    import triton

    from opforge.kernels.gpu import cell_passes, cell_routes

    large, forward = WHOLE._replace(units=64), cell_passes.forward

    def refusing(call, tile, saving):
        if tile is large:
            raise triton.OutOfResources(2, 1, "shared memory")
        return forward(call, tile, saving=saving)

    monkeypatch.setattr(cell_routes, "candidates", lambda call: [large, WHOLE])
    monkeypatch.setattr(cell_passes, "forward", refusing)
    monkeypatch.setenv("OPFORGE_GPU_ROUTE", "fused")
    tuned_layer(card)
    assert list(cell_routes._chosen.values()) == [WHOLE]


@pytest.mark.parametrize("deterministic", [False, True])
def test_the_fastest_route_wins_unless_results_must_repeat(deterministic, card, monkeypatch):
    from opforge.kernels.gpu import cell_routes

    times = iter([3, 2, 1])
    monkeypatch.setattr(cell_routes, "candidates", lambda call: [WHOLE])
    monkeypatch.setattr(cell_routes, "_seconds", lambda call, run: next(times))
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: deterministic)
    tuned_layer(card)
    assert list(cell_routes._chosen.values()) == [WHOLE if deterministic else None]
    monkeypatch.setenv("OPFORGE_GPU_ROUTE", "quick")
    with pytest.raises(of.ArgumentError, match="OPFORGE_GPU_ROUTE must be one of"):
        tuned_layer(card)


def test_without_a_c_compiler_there_is_a_warning_and_no_kernel(kernel_modules, monkeypatch):
    import triton

    from opforge.kernels.gpu import launch

    class Driver:
        def __getattr__(self, name):
            raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(triton.runtime.driver, "_active", Driver())
    with pytest.warns(RuntimeWarning, match="needs a C compiler"):
        assert not launch._is_supported.__wrapped__(torch.device("cuda", 0))


@pytest.mark.parametrize("name", ["gru", "lstm"])
def test_the_vendors_layer_splits_long_sequences_and_runs_half_precision(name, as_on_a_gpu, monkeypatch):
    function, (lengths, _), arrays = problem(name, [7, 0, 4], 7, 3, 5)
    case, seen, vendor = (function, (lengths, None), arrays), [], getattr(torch, name)
    monkeypatch.setattr("opforge.arrays.torch.vendor_recurrent.MOST_STEPS", 3)
    monkeypatch.setattr(
        torch, name, lambda x, *rest, **options: seen.append((len(x), x.dtype)) or vendor(x, *rest, **options)
    )
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert_near(results_and_gradients(*case, as_on_a_gpu, torch.float16), results_and_gradients(*case), 1e-2)
    assert seen == [(steps, torch.float16) for steps in (3, 3, 1)] * 2


def test_a_single_index_reaches_the_card_without_a_copy(as_on_a_gpu, monkeypatch):
    x = torch.arange(6.0, device=as_on_a_gpu)
    monkeypatch.setattr(
        torch.Tensor, "to", lambda x, *where: pytest.fail("copied") if isinstance(where[0], torch.device) else x
    )
    assert of.ops.gather(x, 4).item() == 4


@needs_gpu
@pytest.mark.parametrize("route", ["fused", "stepwise", "unfused"])
def test_training_can_be_captured_in_a_cuda_graph(route, card, monkeypatch):
    monkeypatch.setenv("OPFORGE_GPU_ROUTE", route)
    layer, lengths = opforge.torch.LSTM(8, 300, bidirectional=True, device=card), torch.tensor([9, 0, 4], device=card)
    x, graph, stream = (
        torch.randn(9, 3, 8, device=card, requires_grad=True),
        torch.cuda.CUDAGraph(),
        torch.cuda.Stream(),
    )

    def step():
        return torch.autograd.grad(layer(x, lengths=lengths)[0].sin().sum(), [x, *layer.parameters()])

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        captured = step()
    lengths.copy_(lengths.flip(0))
    graph.replay()
    torch.testing.assert_close(captured, step())


@needs_gpu
@pytest.mark.parametrize("library", ["jax", "cupy"])
def test_other_libraries_on_the_card(library, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    pytest.importorskip("array_api_compat")
    xp = pytest.importorskip({"jax": "jax.numpy"}.get(library, library))
    monkeypatch.setattr(plans, "choose_kernel", lambda op, call: "only references are wanted")
    function, marks, arrays = problem("layer-norm LSTM", LENGTHS, 3, 5, 21)
    found = function(*[xp.asarray(x) for x in (*marks, *arrays)])
    assert_near([y.get() if library == "cupy" else np.asarray(y) for y in found], function(*marks, *arrays), 1e-2)
