"""When a native program compiles frames, and how its streams use them."""

import copy
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opforge as of
from opforge import ops
from opforge.backends.native import NativeProgram
from opforge.compiler.frames import rewriting, schedule
from opforge.compiler.frames.lowering import lower
from opforge.compiler.frames.program import walk
from opforge.compiler.llvm.frame import frame_text
from opforge.compiler.schedule.blocking import Machine
from opforge.kernels.cpu import frames
from opforge.kernels.cpu.runtime import launch
from tests.frames.guarded_frames import assert_near, check
from tests.frames.models import STATES, signal, step, step_graph, whole, whole_graph

TOKEN, ZEROS = np.array(2), np.zeros((1, 1, 8), np.float32)


@pytest.fixture
def made(monkeypatch):
    """The graph of each frame that is made."""
    graphs, start = [], frames.Frame.__init__
    monkeypatch.setattr(frames.Frame, "__init__", lambda frame, graph: graphs.append(graph) or start(frame, graph))
    return graphs


def test_known_shapes_are_compiled_at_the_first_call_unless_interpreted(made):
    inputs = np.asfortranarray(signal(1, 3, 4)), TOKEN, signal(1, 1, 8)
    assert_near(of.compile(step_graph(), interpret=True)(*inputs), step(*inputs))
    assert not made
    assert_near(of.compile(step_graph())(*inputs), step(*inputs))
    assert len(made) == 1


def test_shapes_that_keep_changing_are_not_compiled_again_and_again(made):
    program = of.compile(step_graph("B", "T"))
    for steps in [*range(1, 30), *range(1, 30)]:
        program(signal(1, steps, 4), TOKEN, ZEROS)
    assert len(made) == 2
    for steps in np.repeat([1, *range(31, 60)], 10):
        program(signal(1, steps, 4), TOKEN, ZEROS)
    assert len(made) == 3


def test_the_same_inputs_always_give_the_same_bits():
    program, signals = of.compile(step_graph("B", "T")), [signal(1, steps, 4) for steps in range(5, 10)]
    first = [program(x, TOKEN, ZEROS) for x in signals]
    for x, expected in zip(signals, first, strict=True):
        program.stream(STATES, shapes={"x": x.shape})
        for _ in range(20):
            np.testing.assert_equal(program(x, TOKEN, ZEROS), expected)


def test_a_graph_is_split_around_what_a_frame_does_not_hold(made):
    def function(x):
        early = ops.tanh(x * 2 + 1) - ops.sin(x)
        best = ops.astype(ops.astype(early[:, 3:6], "complex64"), "float32")
        return ops.exp(best * early[:, :3] - 1) / 3 + 1, early

    x = signal(2, 9)
    assert_near(of.compile(of.trace(function, of.TensorType("float32", x.shape)))(x), function(x))
    assert len(made) == 2 and not any(node.op == "astype" for graph in made for node in graph.nodes)


@pytest.mark.parametrize("size", [lambda found: ops.nonzero(found)[0].shape[0], lambda found: ops.to_dim(found.sum())])
def test_a_size_from_the_data_is_used_only_after_the_frame_that_leads_to_it(size):
    def function(x):
        count = size(ops.tanh(ops.sin(x * 2 + 1) - x) > 0)
        return ops.arange(count, like=x), x[:count]

    x = signal(9)
    runner = of.compile(of.trace(function, of.TensorType("float32", x.shape))).runner_for((x.shape,))
    assert_near(runner(x), function(x))


def test_a_negative_power_of_an_integer_is_an_error(made):
    program = of.compile(of.trace(lambda x, y: (x + 1) ** (y - 1) * 2 + x, *[of.TensorType("int32", (2,))] * 2))
    assert program([1, 2], [3, 1])[0].tolist() == [9, 4] and made
    with pytest.raises(of.ArgumentError, match="negative power"):
        program([1, 2], [3, 0])


def test_empty_values_do_not_split_a_frame():
    def function(x, none):
        return x + ops.sum(ops.tanh(none), 0), ops.concat([x, none * x[0]]), none @ x.T

    check(function, signal(3, 4), signal(0, 4))


def test_a_long_chain_of_views_is_one_frame():
    def function(x):
        for turn in range(400):
            x = ops.reverse(x[1:], 0) if turn % 2 else ops.max(x[None, :-1], 0)
        return x

    check(function, signal(420, 3))


def test_large_products_stay_with_the_library(made):
    w = signal(512, 512) / 23
    of.compile(of.trace(lambda x: ops.tanh(ops.tanh(x @ w) @ w), of.TensorType("float32", (512, 512))))(w)
    assert not any(node.op == "matmul" for graph in made for node in graph.nodes)


@pytest.mark.parametrize("part", [lambda x: x[:2, :5], lambda x: x[:1] @ x])
def test_a_large_strided_input_is_not_copied(part):
    x = np.ones((1024, 1024), np.float32).T
    program = of.compile(of.trace(lambda x: ops.abs(part(x) * 2 + 1) - 3, of.TensorType("float32", x.shape)))
    program(x)
    tracemalloc.start()
    assert_near(program(x), [part(x) * 2 - 2])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 4


def test_bad_data_gets_the_interpreters_error(made):
    with pytest.raises(of.BoundsError, match="7"):
        of.compile(step_graph())(signal(1, 3, 4), 7, ZEROS)
    assert made


def test_a_branch_that_cannot_take_the_shapes_is_an_error_only_if_chosen(made):
    def function(x, wide):
        for _ in range(5):
            x = ops.sin(x) + 1
        return ops.cond(wide, lambda: ops.tanh(x @ signal(4, 2) + 1) * 2, lambda: ops.tanh(x @ signal(6, 2)))

    program, x = (
        of.compile(of.trace(function, of.TensorType("float32", (1, "N")), of.TensorType("bool", ()))),
        signal(1, 4),
    )
    for _ in range(4):
        assert_near(program(x, True), function(x, np.array(True)))
    assert len(made) == 1
    with pytest.raises(of.ShapeError, match="input 'x'"):
        program(x, False)


def test_denormal_numbers_are_kept():
    x = np.full(20, 1e-40, np.float32)
    program = of.compile(of.trace(lambda x: ops.log(ops.abs(x * 2 + x) + x), of.TensorType("float32", x.shape)))
    np.testing.assert_allclose(program(x)[0], np.log(4e-40), 1e-5)


def test_a_count_of_nonzero_elements_needs_no_coordinates():
    def function(x):
        return x * ops.astype(ops.shape_of(ops.nonzero(x)[0])[0], "float32")

    check(function, np.float32([[0, 2, 0], [np.nan, -0.0, 1]]))


def test_other_weights_reuse_the_cached_code_and_are_not_stored(monkeypatch, tmp_path):
    monkeypatch.setenv("OPFORGE_CACHE_DIR", str(tmp_path))
    x = signal(3, 40)
    for seed in (2, 3):
        monkeypatch.setattr(launch, "_kernels", {})
        w = signal(40, 50, seed=seed)
        check(lambda x: ops.tanh(x @ w + w[0]), x)  # noqa: B023
        monkeypatch.setattr(frames, "written", None)
    (stored,) = tmp_path.glob("frame-*")
    assert signal(40, 50, seed=2)[0, :4].tobytes() not in stored.read_bytes()


def test_constants_that_shape_the_code_are_part_of_its_key():
    for indices, power in (([0, 2, 4], 2), ([1, 3, 5], 2), ([1, 3, 5], 3)):
        check(lambda x: ops.gather(x, np.int8(indices)) ** power, signal(6))  # noqa: B023


def test_layers_that_are_alike_share_their_code_and_their_memory():
    def scheduled(depth):
        def function(x):
            for layer in range(depth):
                x = ops.tanh(x @ signal(48, 48, seed=layer))
            return x

        graph = rewriting.in_frame_operators(of.trace(function, of.TensorType("float32", (20, 48))))
        found = schedule.schedule(lower(graph, Machine(32, 16)), Machine(32, 16))
        assert sum(isinstance(item, schedule.Section) for item in walk(found.items)) == 2 * depth
        return frame_text(found, "").count("define "), found.arena_bytes

    assert scheduled(3) == scheduled(9)


def test_the_steps_of_an_unrolled_loop_share_their_code():
    def unrolled(x):
        states = [x[0]]
        for row in range(1, x.shape[0]):
            states.append(ops.tanh(states[-1] @ (signal(16, 16) / 4) + x[-row]))
        return ops.stack(states)

    def functions(steps):
        graph = rewriting.in_frame_operators(of.trace(unrolled, of.TensorType("float32", (steps, 2, 16))))
        return frames.written(graph, Machine(32, 16), "")[0].count("define ")

    check(unrolled, signal(30, 2, 16))
    assert functions(140) <= functions(70) + 3


def expected_chunks(chunks):
    h, ys = np.zeros((1, len(chunks[0]), 8), np.float32), []
    for x in chunks:
        y, h = step(x, TOKEN, h)
        ys.append(y)
    return ys


@pytest.mark.parametrize("sizes", [(1, 3), ("B", "T")])
def test_making_a_stream_does_all_the_compiling(sizes, made, monkeypatch):
    stream, chunks = of.compile(step_graph(*sizes)).stream(STATES, shapes={"x": (1, 3, 4)}), signal(5, 1, 3, 4)
    assert len(made) == 1
    monkeypatch.setattr(type(stream), "_through_program", None)
    for _ in range(2):
        assert_near([stream(x, 2)[0] for x in chunks], expected_chunks(chunks))
        stream.reset()


def test_a_stream_of_open_shapes_is_ready_for_ones_or_for_the_last_that_were_used(made, monkeypatch, tmp_path):
    monkeypatch.setenv("OPFORGE_CACHE_DIR", str(tmp_path))

    def compiled_by_calls(*shape):
        stream, chunks = of.compile(step_graph("B", "T")).stream(STATES), signal(3, *shape)
        made.clear()
        found = [stream(chunks[0], TOKEN)[0]]
        count = len(made)
        assert_near(found + [stream(x, TOKEN)[0] for x in chunks[1:]], expected_chunks(chunks))
        assert len(made) == count
        return count

    assert [compiled_by_calls(*shape, 4) for shape in ((1, 1), (2, 3), (2, 3), (1, 1))] == [0, 1, 0, 1]
    (note,) = tmp_path.glob("shapes-*")
    for text in ("", "[]", '{"x": [1, 1]}', '{"x": "a", "token": []}'):
        note.write_text(text)
        assert compiled_by_calls(2, 3, 4) == 1


def test_zeros_that_the_model_refuses_load_no_kernels(monkeypatch):
    types = of.TensorType("float32", (1, 3, 4)), of.TensorType("int64", ()), of.TensorType("float32", ZEROS.shape)
    program = of.compile(of.trace(lambda x, token, h: step(x, token - 9, h), *types))
    monkeypatch.setattr(NativeProgram, "_execute", None)
    assert_near(program.stream(STATES)(x := signal(1, 3, 4), 11), step(x, TOKEN, ZEROS)[:1])


@pytest.mark.parametrize(
    "shapes", [{"h": (1, 1, 8)}, {"x": (1, 3, 5)}, {"x": (1, -3, 4)}, {}, [1], {"x": 3}, {"x": "abc"}]
)
def test_bad_shapes_for_a_stream(shapes):
    with pytest.raises(of.OpforgeError):
        of.compile(step_graph("B", "T")).stream(STATES, shapes=shapes)


def test_a_stream_keeps_its_states_through_other_shapes_and_failures(made):
    stream, x = of.compile(step_graph("B", "T")).stream(STATES, shapes={"x": (2, 3, 4)}), signal(1, 40, 4)
    chunks, found = np.split(x, [3, 6, 7, 10, 13, 16, 18, 21, 24], 1), []
    for chunk in chunks:
        found.append(stream(chunk, TOKEN)[0])
        for wrong in ((chunk, 9), (chunk[..., :3], TOKEN), (chunk.astype(float), TOKEN), (chunk,)):
            with pytest.raises(of.OpforgeError):
                copy.copy(stream)(*wrong) if len(found) % 2 else stream(*wrong)
    assert_near(found, expected_chunks(chunks))
    assert len(made) <= 2


def test_a_copy_of_a_stream_goes_its_own_way_and_results_stay():
    stream, chunks = of.compile(step_graph()).stream(STATES), signal(4, 1, 3, 4)
    first = stream(chunks[0], TOKEN)[0]
    twins = stream, copy.copy(stream), copy.deepcopy(stream)
    for own in twins:
        assert_near([first, *[own(x, TOKEN)[0] for x in chunks[1:]]], expected_chunks(chunks))
    stream.reset({"h": (h := signal(1, 1, 8))})
    assert_near(stream(chunks[0], TOKEN), step(chunks[0], TOKEN, h)[:1])


def test_many_streams_share_their_weights_and_run_on_threads(made):
    program, x = of.compile(of.streaming(whole_graph(), {"x": 2})), signal(200, 1, 4, 24)
    streams = [program.stream(shapes={"x": (1, 4, 2)}) for _ in x]

    def run(stream, row):
        return np.concatenate([stream(chunk)[0] for chunk in np.split(row, 12, 2)], 1)

    with ThreadPoolExecutor(4) as pool:
        assert_near(list(pool.map(run, streams, x)), list(whole(x[:, 0])[:, None]))
    assert len(made) == 1


def test_frames_do_not_grow_memory():
    stream, x = of.compile(step_graph()).stream(STATES), signal(1, 3, 4)
    tracemalloc.start()
    for _ in range(20_000):
        stream(x, TOKEN)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000
