"""`of.recurrent` on every kind of array, against the same step in a float64 loop that PyTorch differentiates."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import opforge as of
from opforge import ops
from opforge.compiler.staged.program import program_for
from opforge.core.threads import using_threads
from opforge.kernels.cpu.runtime import processor
from opforge.ops.sampling import values
from opforge.testing import assert_matches
from tests.kernels.guarded import guarded_kernels, patched

LENGTHS = np.array([6, 0, 3, 5, 1])
RESETS = values(5, 6, seed=9) > 1


def by_loop(step, x, lengths, state, weights, *, reverse=False, resets=None):
    rows, ends = [], []
    for row, length in enumerate(lengths):
        own, outputs = tuple([part[row : row + 1] for part in state]), {}
        for t in reversed(range(length)) if reverse else range(length):
            if resets is not None and t + reverse < length and resets[row, t + reverse]:
                own = tuple(map(torch.zeros_like, own))
            outputs[t], own = step(x[row, t][None], own, weights)
        rows.append(outputs)
        ends.append(own)
    zeros = torch.zeros_like(rows[0][0])
    y = torch.cat([torch.stack([outputs.get(t, zeros) for t in range(x.shape[1])], 1) for outputs in rows])
    return y, tuple([torch.cat(parts) for parts in zip(*ends, strict=True)])


def flat(run, step, carries, **options):
    def function(x, *others):
        y, state = run(step, x, LENGTHS, others[:carries], others[carries:], **options)
        return y, *state

    return function


def on_torch(function, arrays, seeds):
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    results = function(*tensors)
    pairs = zip(results, seeds(results), strict=True)
    loss = sum((y * torch.tensor(g).to(y.dtype)).sum() for y, g in pairs)
    return [t.detach().numpy() for t in (*results, *torch.autograd.grad(loss, tensors, materialize_grads=True))]


def on_numpy(function, arrays, seeds):
    results, pullback = of.vjp(function, *arrays)
    return [*results, *pullback(tuple([g.astype(arrays[0].dtype) for g in seeds(results)]))]


def on_jax(function, arrays, seeds):
    @jax.jit
    def both(*arrays):
        results, pullback = jax.vjp(function, *arrays)
        return [*results, *pullback(tuple(map(jnp.asarray, seeds(results))))]

    return both(*map(jnp.asarray, arrays))


def in_a_graph(function, arrays, seeds):
    graph = of.trace(
        lambda *inputs: on_numpy(function, inputs, seeds), *[of.TensorType(x.dtype, x.shape) for x in arrays]
    )
    return of.compile(graph)(*arrays)


def with_padding(features, dtype="float32"):
    x = values(5, 6, features, dtype=dtype, low=-1, high=1)
    x[np.arange(6) >= LENGTHS[:, None]] = np.nan
    return x


def assert_like_loop(step, arrays, carries, way=on_numpy, **options):
    def seeds(results):
        return [values(*y.shape, seed=7) for y in results]

    expected = on_torch(flat(by_loop, step, carries, **options), [x.astype(np.float64) for x in arrays], seeds)
    found = way(flat(of.recurrent, step, carries, **options), arrays, seeds)
    tolerance = 1e-4 if arrays[0].dtype == np.float32 else 1e-11
    for have, want in zip(found, expected, strict=True):
        assert np.isfinite(want).all()
        np.testing.assert_allclose(have, want, rtol=0, atol=tolerance * max(1, np.abs(want).max(initial=0)))


def norm_lstm(x, state, weights):
    (h, c), (w, gain, out) = state, weights
    enter, forget, new, output = ops.split(ops.layer_norm(ops.concat([x, h], 1) @ w.T, gain), 4, 1)
    c = ops.sigmoid(forget) * c + ops.sigmoid(enter) * ops.tanh(new)
    h = ops.sigmoid(output) * ops.tanh(c)
    return h @ ops.softmax(out, 0), (h, c)


def cumulative(x, state, weights, along_units=ops.cumulative_sum):
    """It is no cell, and on zeros it divides 0 by 0."""
    y, (h, c) = norm_lstm(x / ops.sqrt(ops.sum(x * x, 1, keepdims=True)), state, weights)
    return y, (along_units(h, 1) / ops.sum(ops.abs(state[0]) + ops.abs(x[:, :1]), 1, keepdims=True), c)


def lstm_arrays(features=3, hidden=5):
    shapes = [(5, hidden), (5, hidden), (4 * hidden, features + hidden), (4 * hidden,), (hidden, 2)]
    return [with_padding(features), *[values(*shape, seed=seed) / 2 for seed, shape in enumerate(shapes)]]


@pytest.mark.parametrize("way", [on_numpy, on_torch, on_jax, in_a_graph])
@pytest.mark.parametrize("reverse", [False, True])
def test_every_kind_of_array(way, reverse):
    assert_like_loop(norm_lstm, lstm_arrays(), 2, way, reverse=reverse, resets=RESETS)
    assert_like_loop(cumulative, lstm_arrays(), 2, way, reverse=reverse, resets=RESETS)
    with pytest.warns(UserWarning, match="it uses top_k"):
        assert_like_loop(lambda *xs: cumulative(*xs, ops.sort), lstm_arrays(), 2, way, reverse=reverse, resets=RESETS)


@pytest.mark.parametrize("way", [on_numpy, on_torch, on_jax, in_a_graph])
def test_a_matrix_state_an_integer_state_and_a_rows_constant(way):
    def step(x, state, weights):
        (memory, last), (table, keys) = state, weights
        x = ops.atan(x + ops.gather(table, last))
        memory = memory * 0.9 + x[:, :, None] * ops.softmax((keys @ x[:, :, None])[..., 0])[:, None]
        return ops.sum(memory, 1), (memory, ops.astype(ops.argmax(x, 1), last.dtype))

    def layer(run):
        def function(x, memory, *weights):
            last = ops.zeros((5,), dtype="int32", like=x)
            y, (memory, _) = run(x, (memory, last), weights)
            return y, memory

        return function

    def plain(x, state, weights):
        outputs = []
        for t in range(x.shape[1]):
            y, state = step(x[:, t], state, weights)
            outputs.append(y)
        return ops.stack(outputs, 1), state

    def seeds(results):
        return [values(*y.shape, seed=7) for y in results]

    arrays = [values(5, 6, 3), values(5, 3, 4, seed=1), values(3, 3, seed=2), values(5, 4, 3, seed=3)]
    found = way(layer(lambda x, state, weights: of.recurrent(step, x, None, state, weights)), arrays, seeds)
    assert_matches(list(map(np.asarray, found)), list(on_numpy(layer(plain), arrays, seeds)))


@pytest.mark.parametrize("way", [on_numpy, on_torch, on_jax, in_a_graph])
def test_what_the_step_closes_over_gets_its_gradient(way):
    def closing(run):
        def function(x, h, c, *weights):
            y, state = run(lambda x, state, _: norm_lstm(x, state, weights), x, LENGTHS, (h, c), ())
            return y, *state

        return function

    def seeds(results):
        return [values(*y.shape, seed=7) for y in results]

    pairs = zip(
        way(closing(of.recurrent), lstm_arrays(), seeds), on_torch(closing(by_loop), lstm_arrays(), seeds), strict=True
    )
    for have, want in pairs:
        np.testing.assert_allclose(have, want, rtol=0, atol=1e-4)


@pytest.mark.parametrize("way", [on_numpy, on_torch, on_jax, in_a_graph])
def test_no_gradient_passes_stop_gradient(way):
    def function(x, h):
        y, last = of.recurrent(lambda x, h, _: (x * ops.stop_gradient(x + h), h), x * ops.stop_gradient(x), None, h, ())
        return y, last

    x, h = values(2, 3, 4), values(2, 4, seed=1)
    *_, dx, dh = way(function, [x, h], lambda results: [np.ones(y.shape, np.float32) for y in results])
    assert_matches([np.asarray(dx), np.asarray(dh)], [x * (x * x + h[:, None]), np.ones_like(h)])


def test_a_symbolic_graph_holds_one_node_and_decomposes_to_a_scan():
    x, h, c, *weights = lstm_arrays()
    types = [of.TensorType("float32", shape) for shape in (("T", "B", 3), ("B", 5), ("B", 5))]

    def layer(lengths, x, h, c):
        return of.recurrent(norm_lstm, x, lengths, (h, c), weights, seq_axis=0)

    graph, inputs = of.trace(layer, of.TensorType("int64", ("B",)), *types), (LENGTHS, x.swapaxes(0, 1), h, c)
    y, state = layer(*inputs)
    for form, name in ((graph, "recurrent"), (of.decompose(graph), "scan")):
        assert [node.op for node in form.nodes].count(name) == 1
        assert_matches(of.compile(form)(*inputs), [y, *state])
    for backend in ("onnxruntime", "openvino"):
        assert_matches(of.compile(graph, backend)(*inputs), [y, *state])


def random_step(seed, features):
    """A step of random operations on rows of random widths, its states' widths and its weights' shapes."""
    rng = np.random.default_rng(seed)
    unit = int(rng.choice([3, 16, 37]))
    widths, shapes, plan = [int(unit * rng.integers(1, 3)) for _ in range(rng.integers(1, 4))], [], []
    pool = [features, *widths]

    def weight(*shape):
        shapes.append(shape)
        return len(shapes) - 1

    def add(function, width):
        plan.append(function)
        pool.append(width)
        return len(pool) - 1

    def product(source, width):
        if rng.random() < 0.5:
            w = weight(pool[source], width)
            return add(lambda v, ws: v[source] @ ws[w], width)
        w, b = weight(width + 1, pool[source]), weight(width)
        return add(lambda v, ws: v[source] @ ws[w][1:].T + ws[b], width)

    def fitted(width):
        source = len(pool) - 1 - min(int(rng.exponential(3)), len(pool) - 1)
        if pool[source] == width:
            return source
        if pool[source] > width and rng.random() < 0.7:
            first = int(rng.integers(pool[source] - width + 1))
            return add(lambda v, ws: v[source][:, first : first + width], width)
        return product(source, width)

    unary = [
        ops.tanh,
        ops.sigmoid,
        ops.silu,
        ops.softplus,
        ops.gelu,
        ops.softmax,
        ops.layer_norm,
        ops.elu,
        ops.negative,
    ]
    unary += [lambda a: a - ops.max(a, 1, keepdims=True), lambda a: a / ops.sqrt(ops.mean(a * a, 1, keepdims=True) + 1)]
    binary = [
        ops.add,
        ops.subtract,
        lambda a, b: a * ops.tanh(b),
        lambda a, b: a / (1 + b * b),
        lambda a, b: a * ops.tanh(b[:, :1]),
    ]
    binary += [
        lambda a, b: ops.where(a > 0, a, a * ops.sigmoid(b)),
        lambda a, b: ops.log(ops.exp(ops.tanh(a)) + ops.sigmoid(b)),
    ]
    for _ in range(rng.integers(3, 10)):
        kind, a = rng.integers(5), int(rng.integers(len(pool)))
        if kind == 0:
            add(lambda v, ws, a=a, f=unary[rng.integers(len(unary))]: f(v[a]), pool[a])  # noqa: B008
        elif kind == 1:
            b, f = fitted(pool[a]), binary[rng.integers(len(binary))]
            add(lambda v, ws, a=a, b=b, f=f: f(v[a], v[b]), pool[a])
        elif kind == 2:
            b = int(rng.integers(len(pool)))
            add(lambda v, ws, a=a, b=b: ops.concat([v[a], v[b]], 1), pool[a] + pool[b])
        elif kind == 3:
            w = weight(pool[a])
            add(lambda v, ws, a=a, w=w: v[a] * ops.cos(ws[w]), pool[a])
        else:
            product(a, int(unit * rng.integers(1, 4)))
    ends, y, squashed = [fitted(width) for width in widths], len(pool) - 1, rng.random(len(widths)) < 0.7

    def step(x, state, weights):
        known = [x, *state]
        for function in plan:
            known.append(function(known, weights))
        return known[y], tuple(
            [ops.tanh(known[end]) if squash else known[end] for end, squash in zip(ends, squashed, strict=True)]
        )

    return step, widths, shapes


def check_random_step(seed):
    features, dtype = 1 + seed * 7 % 40, "float64" if seed % 3 else "float32"
    step, widths, shapes = random_step(seed, features)
    states = [values(5, width, dtype=dtype, seed=i) / 2 for i, width in enumerate(widths)]
    weights = [values(*shape, dtype=dtype, seed=i) / (max(shape) ** 0.5 * 1.5) for i, shape in enumerate(shapes)]
    with guarded_kernels(seed % 2 == 0), patched(_FORWARD_CHUNK=4, _BACKWARD_CHUNK=5), using_threads(1 + seed % 3):
        arrays = [with_padding(features, dtype), *states, *weights]
        assert_like_loop(step, arrays, len(widths), reverse=seed % 4 == 0, resets=RESETS if seed % 5 else None)


@pytest.mark.parametrize("seed", range(12))
def test_random_steps_between_guard_pages(seed):
    check_random_step(seed)


def test_a_narrower_vector_unit():
    with patched(vector_unit=lambda: processor.UNITS["neon"]), guarded_kernels(True):
        assert_like_loop(norm_lstm, lstm_arrays(19, 21), 2, resets=RESETS)


def test_the_rarer_functions_are_fused():
    functions = (ops.atanh, ops.cosh, ops.expm1, ops.log1p, ops.sinh, ops.tan, lambda x: ops.log2(ops.log10(x + 3)))
    functions += (ops.asin, ops.acos, ops.atan, ops.asinh, lambda x: ops.acosh(x + 3), lambda x: ops.atan2(x, x - 2))
    x = np.concatenate([np.linspace(-0.99, 0.99, 50), np.geomspace(-1e-20, -0.1, 20)])[None, None]

    def apply_all(x):
        return ops.concat([function(x) for function in functions], -1)

    def fused(x):
        return (of.recurrent(lambda x, h, _: (apply_all(x), h), x, None, np.zeros((1, 1)), ())[0],)

    def seeds(results):
        return [values(*results[0].shape, low=1, high=2)]

    for have, want in zip(on_numpy(fused, [x], seeds), on_numpy(lambda x: (apply_all(x),), [x], seeds), strict=True):
        np.testing.assert_allclose(have, want, rtol=1e-12)


def test_products_of_the_input_leave_the_loop_and_little_is_saved():
    x, h, c, *weights = lstm_arrays(32, 64)
    graph = of.trace(lambda x: of.recurrent(norm_lstm, x, None, (h, c), weights)[0], of.TensorType("float32", x.shape))
    program = program_for(next(node.attrs["cell"] for node in graph.nodes if node.op == "recurrent"))
    assert [stage.matrix.shape for stage in program.before_loop] == [(32, 256)]
    assert program.pitches[0] < 32 + 16 * 64


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda x, h, w: (np.tanh(h), h + x), "cannot be traced"),
        (lambda x, h, w: (h, h + x if x.sum() > 0 else h - x), "cannot be traced"),
        (lambda x, h, w: (ops.argsort(h, 1), h + x), "it uses top_k"),
    ],
)
def test_other_steps_are_right_and_warn_once(step, cause):
    x, h, outputs = values(3, 4, 3), values(3, 3, seed=1), []
    with pytest.warns(UserWarning, match=cause) as caught:
        y, last = [of.recurrent(step, x, None, h, ()) for _ in range(2)][1]
    for t in range(4):
        outputs.append(step(x[:, t], h, ())[0])
        h = step(x[:, t], h, ())[1]
    assert len(caught) == 1 and caught[0].filename == __file__
    assert_matches([y, last], [np.stack(outputs, 1), h])


@pytest.mark.parametrize("step", [lambda x, h, w: (h, h + x - ops.mean(x, 0)), lambda x, h, w: (h, (h @ x.T) @ x)])
def test_a_step_across_rows_is_fused_without_lengths(step):
    x, h = values(3, 2, 3), values(3, 3, seed=1)
    assert_matches(of.recurrent(step, x, None, h, ())[1], step(x[:, 1], step(x[:, 0], h, ())[1], ())[1])
    with pytest.warns(UserWarning, match="across the rows"):
        of.recurrent(step, x, [2, 1, 2], h, ())


@pytest.fixture
def staged_only(monkeypatch):
    monkeypatch.setattr("opforge.compiler.steps.recurrent.is_unwieldy", lambda cell: False)


def test_a_finely_cut_step_takes_the_resident_schedule():
    def step(x, h, weights):
        return h, h + x[:, ::2]

    x, h = values(2, 3, 400), values(2, 200, seed=1)
    assert "loop_0" not in of.explain_cell(step, x, h)
    np.testing.assert_allclose(of.recurrent(step, x, None, h, ())[1], h + x[..., ::2].sum(1), atol=1e-5)


def test_the_staged_schedule_takes_hundreds_of_loops(staged_only):
    def step(x, h, weights):
        return h, ops.tanh(h + x[:, ::2])

    x, h = values(2, 3, 400), values(2, 200, seed=1)
    assert "loop_199 " in of.explain_cell(step, x, h)
    assert "the limit on a GPU is 60" in of.explain_cell(step, x, h, target="triton")
    last, pullback = of.vjp(lambda x: of.recurrent(step, x, None, h, ())[1], x)
    plain, plain_pullback = of.vjp(lambda x: step(x[:, 2], step(x[:, 1], step(x[:, 0], h, ())[1], ())[1], ())[1], x)
    assert_matches([last, *pullback(h)], [plain, *plain_pullback(h)])


def test_a_step_cut_into_too_many_pieces_is_still_right(staged_only):
    x, h = values(2, 3, 24000), values(2, 12000, seed=1)
    with pytest.warns(UserWarning, match="more than 20000 operations"):
        _, last = of.recurrent(lambda x, h, w: (h, h + x[:, ::2]), x, None, h, ())
    np.testing.assert_allclose(last, h + x[..., ::2].sum(1), atol=1e-5)


@pytest.mark.parametrize("shape", [(), (4,), (2, 4)])
def test_random_numbers_are_never_frozen(shape):
    rng, x = np.random.default_rng(0), np.zeros((2, 5, 4))

    def step(x, h, weights):
        return x + rng.standard_normal(shape), h

    with pytest.warns(UserWarning, match="random numbers"):
        y, _ = of.recurrent(step, x, None, np.zeros((2, 1)), ())
    assert len(set(y[0, :, 0])) == 5
    with pytest.raises(of.TracingError, match="random numbers"):
        of.trace(lambda x: of.recurrent(step, x, None, np.zeros((2, 1)), ()), of.TensorType("float64", x.shape))


def test_edits_to_what_the_step_closes_over_take_effect():
    scale, mask, x = [2.0], np.ones((2, 3)), np.ones((2, 4, 3))

    def step(x, h, weights):
        return h, h + x * scale[0] * mask

    for scale[0], mask[1] in ((2.0, 1), (3.0, 0.5)):
        np.testing.assert_equal(of.recurrent(step, x, None, np.zeros((2, 3)), {})[1], 4 * scale[0] * mask)


def test_half_precision_is_computed_in_float32():
    x, h, c, *weights = (array.astype(np.float16) for array in lstm_arrays())
    y, _ = of.recurrent(norm_lstm, x, LENGTHS, (h, c), weights)
    x, h, c, *weights = (array.astype(np.float32) for array in (x, h, c, *weights))
    np.testing.assert_equal(y, of.recurrent(norm_lstm, x, LENGTHS, (h, c), weights)[0].astype(np.float16))


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    ("result", "error", "match"),
    [
        (lambda h, c: (h, (h, c[:, :2])), of.ShapeError, r"changes state\[1\] from float32\[2, 3\] to float32\[2, 2\]"),
        (lambda h, c: (h, (ops.astype(h, "float64"), c)), of.DTypeError, r"changes state\[0\] from float32"),
        (lambda h, c: (h, c), of.ShapeError, r"must return \['state\[0\]', 'state\[1\]'\]"),
        (lambda h, c: h, of.DTypeError, r"the pair \(y, state\)"),
    ],
)
def test_a_changed_state_is_named(result, error, match, traced):
    def layer(x):
        return of.recurrent(lambda x, state, w: result(*state), x, None, (values(2, 3), values(2, 3)), ())

    with pytest.raises(error, match=match):
        of.trace(layer, of.TensorType("float32", (2, "T", 3))) if traced else layer(values(2, 4, 3))


@pytest.mark.parametrize(
    ("changes", "error", "match"),
    [
        ({"lengths": [7, 0, 0, 0, 0]}, of.LengthError, "row 0"),
        ({"state": (values(4, 5), values(5, 5))}, of.ShapeError, r"state\[0\] must have a row for each of the 5 rows"),
        ({"resets": RESETS.T}, of.ShapeError, "resets must be shaped like"),
        ({"seq_axis": 2}, of.ShapeError, "seq_axis must be"),
        ({"state": ()}, of.ArgumentError, "at least one array"),
    ],
)
@pytest.mark.parametrize("step", [norm_lstm, cumulative])
def test_bad_calls(step, changes, error, match):
    x, h, c, *weights = lstm_arrays()
    with pytest.raises(error, match=match):
        of.recurrent(**{"step": step, "x": x, "lengths": LENGTHS, "state": (h, c), "weights": weights, **changes})
