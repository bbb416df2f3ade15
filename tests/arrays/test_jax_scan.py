"""`opforge.jax.scan` against `lax.scan`: its arguments, whole models, transformations, padding and falling back."""

import functools
import re
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn, random

import opforge as of
from opforge import ops
from opforge.jax import bodies, loops, scan
from opforge.ops.sampling import values
from opforge.testing import assert_matches
from tests.arrays.jax_checks import assert_like_lax_scan, assert_trees_match, plain_layer, quickly, tangents_for

pytestmark = pytest.mark.usefixtures("small_loops_fused")
XS, H, W = values(5, 3, 4), values(3, 4, seed=1), values(4, 4, seed=2) / 2
LENGTHS, RESETS = np.array([5, 0, 2], np.int32), values(5, 3, seed=3) > 0.5


@jax.custom_jvp
def spike(x):
    return jnp.tanh(3 * x)


# The rule calls the function, so each order of derivative meets the rule again.
spike.defjvp(lambda primals, tangents: (spike(*primals), tangents[0] * (2 + spike(*primals))))


def rnn(scan, xs, h, w, **options):
    def step(h, x):
        h = spike(h @ jnp.sin(w) + x) / 2
        return h, h * x

    return scan(step, h, xs, **options)


def loss(scan, *inputs, **options):
    h, ys = rnn(scan, *inputs, **options)
    return jnp.sin(ys).sum() + (h * h).sum()


def kernels_in(function, *inputs):
    return len(re.findall("custom_call @xla_buffer_python", jax.jit(function).lower(*inputs).as_text()))


def mlstm(scan, q, k, gates):
    def step(state, now):
        (memory, norm, peak), (q, k, (enter, forget)) = state, now
        higher = jnp.maximum(nn.log_sigmoid(forget) + peak, enter)
        enter, forget = jnp.exp(enter - higher), jnp.exp(nn.log_sigmoid(forget) + peak - higher)
        memory = forget[..., None, None] * memory + enter[..., None, None] * jnp.einsum("bhk,bhv->bhkv", k, k**2)
        norm = forget[..., None] * norm + enter[..., None] * k
        scale = jnp.maximum(jnp.abs((norm * q).sum(-1)), jnp.exp(-higher))
        return (memory, norm, higher), jnp.einsum("bhkv,bhk->bhv", memory, q) / scale[..., None]

    return scan(step, (jnp.zeros((3, 2, 4, 4)), jnp.zeros((3, 2, 4)), jnp.zeros((3, 2))), (q, k, gates))


def kalman(scan, seen, move, noise):
    def step(state, z):
        mean, spread, total = state
        mean, spread = move @ mean, move @ spread @ move.T + jnp.diag(jnp.exp(noise))
        doubt, error = spread[:2, :2] + jnp.eye(2), z - mean[:2]
        gain = jnp.linalg.solve(doubt, spread[:2]).T
        total += error @ jnp.linalg.solve(doubt, error) + jnp.linalg.slogdet(doubt)[1]
        return (mean + gain @ error, spread - gain @ spread[:2], total), mean

    return scan(step, (jnp.zeros(3), jnp.eye(3), 0.0), seen)


def viterbi(scan, emissions, transitions):
    def step(score, emission):
        paths = score[:, :, None] + transitions
        return paths.max(1) + emission, paths.argmax(1)

    score, pointers = scan(step, emissions[0], emissions[1:])
    return score, scan(lambda tag, back: (back[jnp.arange(3), tag], tag), score.argmax(1), pointers, reverse=True)


def sampler(scan, h, table, w):
    def step(state, _):
        h, token, key, total = state
        key, draw = random.split(key)
        h = jnp.tanh(h @ w + table[token])
        token = random.categorical(draw, h)
        return (h, token, key, total + nn.log_softmax(h)[jnp.arange(3), token].mean()), token

    return scan(step, (h, jnp.zeros(3, int), random.key(1), 0), length=6)


def located(scan, queries, memory, filters):
    def step(weights, query):
        nearby = lax.conv(weights[:, None], filters, (1,), "SAME").mT
        weights = nn.softmax(jnp.tanh(memory + nearby + query[:, None]).sum(-1))
        return weights, jnp.einsum("bs,bsh->bh", weights, memory)

    return scan(step, jnp.ones((3, 6)) / 6, queries)


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        (mlstm, (values(5, 3, 2, 4), values(5, 3, 2, 4, seed=1), (values(5, 3, 2), values(5, 3, 2, seed=1)))),
        (kalman, (values(5, 2), values(3, 3, seed=1) / 2, values(3))),
        (
            lambda scan, seen, *xs: jax.vmap(lambda z, move: kalman(scan, z, move, xs[1]))(seen, xs[0]),
            (values(2, 5, 2), values(2, 3, 3) / 2, values(3)),
        ),
        (viterbi, (XS, W)),
        (sampler, (H, W, W.T)),
        (located, (XS, values(3, 6, 4, seed=1), values(4, 1, 3))),
    ],
    ids=lambda item: getattr(item, "__name__", ""),
)
def test_models(model, inputs):
    assert_like_lax_scan(model, *inputs)


def test_float64():
    with jax.enable_x64():
        assert_like_lax_scan(functools.partial(rnn, reverse=True), *[x.astype(np.float64) for x in (XS, H, W)])


def test_half_precision_is_computed_in_float32():
    inputs = [jnp.asarray(x, jnp.bfloat16) for x in (XS, H, W)]
    step = lambda h, x: (h * x[0] + x, h)  # noqa: E731
    expected = lax.scan(step, inputs[1].astype(float), inputs[0].astype(float))
    assert_trees_match(scan(step, inputs[1], inputs[0]), jax.tree.map(lambda y: y.astype(jnp.bfloat16), expected))
    assert jax.grad(lambda w: loss(scan, *inputs[:2], w))(inputs[2]).dtype == jnp.bfloat16


def test_a_module_of_equinox():
    def by_example(scan, cell):
        return jax.vmap(lambda xs, h: scan(lambda state, x: (cell(x, state), state[0]), (h, h), xs), (1, 0))(XS, H)

    assert_like_lax_scan(by_example, eqx.nn.LSTMCell(4, 4, key=random.key(0)))


@pytest.mark.parametrize(
    ("step", "carry", "xs", "options"),
    [
        (lambda c, x: (c + x["a"].sum(), (None, {"b": x["a"], "c": 1})), 0, {"a": XS, "none": None}, {}),
        (lambda c, _: ((c[0] + 1, c[1] * 2), c), (0, 1.0), None, {"length": 4, "reverse": True, "unroll": 2}),
        (lambda c, x: ([c[0] @ c[1] + x, c[1]], x), [H, W], XS, {"length": 5}),
        (lambda c, x: (c + x, c), H, XS[:0], {}),
        (lambda c, x: (c + x, c), H[:0], XS[:, :0], {}),
        (lambda c, x: (c, None), (), XS, {}),
    ],
)
def test_trees_numbers_and_empty_axes(step, carry, xs, options):
    found, expected = scan(f=step, init=carry, xs=xs, **options), lax.scan(step, carry, xs, **options)
    assert_trees_match(found, expected)
    traced = [jax.eval_shape(functools.partial(f, step, **options), carry, xs) for f in (scan, lax.scan)]
    assert jax.tree.leaves(traced[0]) == jax.tree.leaves(traced[1])


@pytest.mark.parametrize(
    "arguments",
    [
        (lambda c, x: (c[:2], x), H, XS),
        (lambda c, x: (c.astype(int), x), H, XS),
        (lambda c, x: ((c, c), x), H, XS),
        (lambda c, x: c, H, XS),
        (lambda c, x: (c, x), H, (XS, XS[1:])),
        (lambda c, x: (c, x), H, XS, 4),
        (lambda c, x: (c, x), H, None),
        (lambda c, x: (c, x), H, 3.0),
        (lambda c, x: (c, x), H, XS, None, False, -1),
        (None, H, XS),
    ],
)
def test_errors_are_those_of_lax_scan(arguments):
    with pytest.raises((TypeError, ValueError)) as expected:
        lax.scan(*arguments)
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        scan(*arguments)


def test_a_step_that_is_defined_anew_is_translated_once_and_stays_current():
    def run(scale, w):
        return scan(lambda h, x: (nn.relu(h * w[0] + x) * scale, None), H, XS)[0]

    run(0.5, jnp.asarray(W))
    with mock.patch.object(loops, "translate", wraps=bodies.translate) as translate:
        for scale, w, count in ((0.5, 2 * W, 0), (0.25, W, 1)):
            expected = lax.scan(lambda h, x: (nn.relu(h * w[0] + x) * scale, None), H, XS)[0]  # noqa: B023
            assert_matches(run(scale, jnp.asarray(w)), expected)
            assert translate.call_count == count


def test_equal_steps_keep_their_own_rules():
    def gradient(slope):
        function = jax.custom_jvp(lambda x: x * 1)
        function.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))
        return jax.grad(lambda xs: scan(lambda c, x: (c + function(x), None), 0.0, xs)[0])(jnp.ones(3))

    assert [gradient(slope).tolist() for slope in (2.0, 3.0)] == [[2.0] * 3, [3.0] * 3]


def test_work_on_constants_may_use_any_primitive():
    assert_like_lax_scan(lambda scan, w: scan(lambda h, x: (h * jnp.sort(w)[0] + x, h), H, XS), W)


def test_an_unused_output_is_not_computed():
    def first(xs):
        return scan(lambda h, x: (h * x, (h, jnp.ones((3, 77)) * h[:, :1])), H, xs)[1][0]

    assert "x77x" not in jax.jit(first).lower(XS).as_text()
    assert_matches(jax.jit(first)(XS)[1], H * XS[0])


def test_jaxs_debugging_modes():
    expected = jax.grad(functools.partial(loss, lax.scan), 2)(XS, H, W)
    for mode in (jax.checking_leaks, jax.disable_jit, jax.debug_nans, jax.enable_checks):
        with mode() if mode is jax.checking_leaks else mode(True):
            assert_matches(jax.jit(jax.grad(functools.partial(loss, scan), 2))(XS, H, W), expected)


def test_an_unused_result_adds_nothing_to_a_gradient():
    def total(xs):
        return scan(lambda c, x: (c + x, jnp.sqrt(x - x)), H, xs)[0].sum()

    assert_matches(jax.grad(total)(XS), np.ones_like(XS))


TRANSFORMATIONS = {
    "jvp": (lambda f: lambda *xs: jax.jvp(f, xs, tangents_for(xs)), False),
    "hessian": (lambda f: jax.hessian(f, 2), False),
    "third order": (
        lambda f: jax.grad(lambda *xs: jax.grad(lambda *ys: jax.grad(f, 2)(*ys).var(), 2)(*xs).var()),
        None,
    ),
    "remat": (lambda f: jax.grad(jax.checkpoint(f), (0, 1, 2)), True),
    "vmap": (lambda f: lambda xs, h, w: jax.vmap(f, (2, None, None))(jnp.stack([xs, -xs], 2), h, w), True),
    "vmap of weights": (lambda f: lambda xs, h, w: jax.vmap(lambda w: f(xs, h, w))(jnp.stack([w, w.T])), True),
    "vmap of grad": (lambda f: lambda xs, h, w: jax.vmap(lambda h: jax.grad(f, 2)(xs, h, w))(jnp.stack([h, -h])), True),
    "jacrev": (lambda f: jax.jacrev(lambda *xs: f(*xs) * jnp.arange(2), 1), True),
    "in a scan": (lambda f: jax.grad(lambda xs, h, w: lax.map(lambda a: f(xs * a, h, w), jnp.arange(2)).sum()), None),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformations(name):
    transform, is_all_kernels = TRANSFORMATIONS[name]
    function = transform(functools.partial(loss, scan))
    assert_trees_match(quickly(function, XS, H, W), quickly(transform(functools.partial(loss, lax.scan)), XS, H, W))
    if is_all_kernels:
        assert "stablehlo.while" not in jax.jit(function).lower(XS, H, W).as_text()


def test_vmap_leaves_shared_results_unmapped():
    def count(xs):
        return scan(lambda c, x: ((c[0] + 1, c[1] + x), c[0]), (0, jnp.zeros(4)), xs)

    (steps, total), counts = jax.vmap(count, 1, ((None, 0), None))(XS)
    assert_matches([steps, total, counts], [np.int32(5), XS.sum(0), np.arange(5, dtype=np.int32)])


def test_a_second_derivative_through_a_custom_vjp():
    @jax.custom_vjp
    def square(x):
        return x * x

    square.defvjp(lambda x: (x * x, x), lambda x, g: (3 * x * g,))

    def second(scan):
        return jax.hessian(lambda h: scan(lambda h, x: (square(h) * x / 4, None), h, XS[:2, 0])[0].sum())

    assert_matches(quickly(second(scan), H[0]), quickly(second(lax.scan), H[0]))


@pytest.mark.parametrize("shapes", [("T, B, 4", "B, 4", "4, 4"), ("5, 3, 4", "3, 4", "4, 4")])
def test_export_with_gradients(shapes):
    specs = jax.export.symbolic_args_specs((XS, H, W), shapes)
    exported = jax.export.export(jax.jit(jax.value_and_grad(functools.partial(loss, scan), 2)))(*specs)
    assert_trees_match(exported.call(XS, H, W), jax.value_and_grad(functools.partial(loss, lax.scan), 2)(XS, H, W))


def test_export_with_lengths():
    def run(xs, h, lengths):
        return rnn(scan, xs, h, W, lengths=lengths)

    for _ in range(2):
        specs = jax.export.symbolic_args_specs((XS, H, LENGTHS), ("T, B, 4", "B, 4", "B"))
        exported = jax.export.export(jax.jit(run))(*specs)
    assert_trees_match(exported.call(XS, H, LENGTHS), run(XS, H, LENGTHS))


def test_vmap_over_keys():
    def walk(scan, key, scale):
        def step(state, _):
            key, draw = random.split(state[0])
            return (key, state[1] * scale + random.uniform(draw, (4,))), state[1]

        return scan(step, (key, jnp.zeros(4)), length=3)

    keys = random.split(random.key(0), 3)
    assert_like_lax_scan(lambda scan, scale: jax.vmap(functools.partial(walk, scan), (0, None))(keys, scale), H[0])


@pytest.mark.parametrize("steps", [2, 20])
def test_a_scan_in_a_scan_needs_no_warning(steps):
    def layers(scan, xs, weights):
        return scan(lambda xs, w: rnn(scan, xs, H, w)[::-1], xs, weights)

    assert_like_lax_scan(layers, values(steps, 3, 4), np.stack([W, W.T]))


def test_a_reference_is_written_as_in_lax_scan():
    total = jax.new_ref(jnp.zeros((3, 4)))
    with pytest.warns(UserWarning, match=r"is not fused.*a reference"):
        scan(lambda c, x: (c, jax.ref.addupdate(total, (), x)), (), XS)
    assert_matches(total[...], XS.sum(0))


def test_other_platforms_get_lax_scan():
    def text(scan):
        lowered = jax.jit(lambda *xs: rnn(scan, *xs)).trace(XS, H, W).lower(lowering_platforms=("cuda",))
        return re.findall(r"stablehlo\.\w+", lowered.as_text())

    assert sorted(text(scan)) == sorted(text(lax.scan))


def test_a_small_loop_is_left_to_xla_until_vmap_makes_it_large(monkeypatch):
    monkeypatch.undo()
    function = functools.partial(loss, scan)
    assert kernels_in(function, XS, H, W) == kernels_in(jax.grad(function), XS, H, W) == 0
    assert kernels_in(jax.vmap(function, (None, 0, None)), XS, np.zeros((4096, 3, 4), np.float32), W) == 1


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("way", ["fused", "plain", "mapped"])
def test_lengths_and_resets(way, reverse, monkeypatch):
    def cell(x, state, w):
        return jnp.tanh(state[0] @ w + x / jnp.linalg.norm(x, axis=1, keepdims=True)), state[1] + 1

    def ours(xs, h, w, lengths):
        def step(state, x):
            state = cell(x, state, w)
            return state, state[0]

        state, ys = scan(step, (h, jnp.ones((3, 1), int)), xs, reverse=reverse, lengths=lengths, resets=RESETS)
        return ys, state

    def plain(xs, h, w, lengths):
        x = jnp.where(jnp.isnan(xs), 1, xs).swapaxes(0, 1)
        y, state = plain_layer(functools.partial(cell, w=w), x, lengths, RESETS.T, (h, jnp.ones((3, 1), int)), reverse)
        return y.swapaxes(0, 1), state

    def mapped(*inputs):
        return jax.tree.map(lambda y: y[1], jax.vmap(ours)(*[jnp.stack([x, x]) for x in inputs]))

    def with_gradients(function):
        def total(*inputs):
            ys, state = function(*inputs)
            return jnp.sin(ys).sum() + state[0].sum(), (ys, state)

        return jax.grad(total, (0, 1, 2), has_aux=True)

    monkeypatch.setattr("opforge.arrays.jax.devices.on_cpu", lambda arrays: way != "plain")
    inputs = np.where((np.arange(5)[:, None] < LENGTHS)[..., None], XS, np.nan), H, W, LENGTHS
    found = quickly(with_gradients(mapped if way == "mapped" else ours), *inputs)
    assert_trees_match(found, quickly(with_gradients(plain), *inputs))


def test_an_empty_row_may_have_nothing_to_attend_to(monkeypatch):
    def total(w, lengths, rows):
        def step(h, x):
            return nn.softmax(jnp.where(np.arange(4) < LENGTHS[rows, None], h @ w + x, -jnp.inf)), None

        return jnp.sin(scan(step, H[rows], XS[:, rows], lengths=lengths)[0]).sum()

    monkeypatch.undo()
    assert_matches(jax.grad(total)(W, LENGTHS, slice(None)), jax.grad(total)(W, LENGTHS[::2], slice(None, None, 2)))


def test_bad_lengths_and_resets():
    run = functools.partial(rnn, scan, XS, H, W)
    with pytest.raises(of.LengthError, match="row 1"):
        run(lengths=[5, 6, 0])
    h, ys = jax.jit(lambda lengths: run(lengths=lengths))(jnp.array([5, -1, 0]))
    assert np.isnan(h).all(1).tolist() == np.isnan(ys).all((0, 2)).tolist() == [False, True, False]
    with pytest.raises(of.ShapeError, match="lengths has 2 entries"):
        run(lengths=[1, 1])
    with pytest.raises(of.ShapeError, match="resets must be shaped"):
        run(resets=RESETS.T)
    with pytest.raises(of.ShapeError, match="rows must be the first axis"):
        scan(lambda c, x: (c + x.sum(), x), 0.0, XS, lengths=LENGTHS)


def test_a_batch_statistic_sees_the_live_rows():
    def run(lengths, constant=0):
        return scan(lambda h, x: (h + x.mean(0) + constant, None), H, XS, lengths=lengths)[0]

    real = (np.arange(5)[:, None] < LENGTHS)[..., None]
    expected = H + ((XS * real).sum(1, keepdims=True) / real.sum(1, keepdims=True) * real).sum(0).astype(np.float32)
    with pytest.warns(UserWarning, match=r"is not fused.*across the rows"):
        assert_matches([run(LENGTHS), quickly(run, LENGTHS)], [expected] * 2)
    with pytest.raises(of.TracingError, match=r"fails on . of the 3 rows"):
        run(LENGTHS, H)


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda x: jnp.sort(x), "primitive sort"),
        (lambda x: x + x.view(jnp.int32) % 2, "a bitcast"),
        (lambda x: jnp.abs(x + 1j), "complex64"),
        (lambda x: x * lax.while_loop(lambda n: n < lax.stop_gradient(x[0, 0]), lambda n: n + 1, 0), "while loop"),
        (lambda x: lax.fori_loop(0, 100, lambda _, x: jnp.sin(x), x), "inner loop of 100 steps"),
        (lambda x: x * random.uniform(random.key(x.argmax(), impl="rbg")), "keys of the type"),
        (lambda x: (jax.debug.callback(id, x), x)[1], "calls back"),
    ],
)
def test_other_steps_run_in_lax_scan_and_warn_once(use, cause):
    def step(h, x):
        return use(h + x), h

    # Each case is a step of its own.
    step.__code__ = step.__code__.replace(co_name=cause)
    with pytest.warns(UserWarning, match=f"is not fused.*{cause}.*To fuse it") as caught:
        found = [scan(step, H, XS), quickly(jax.grad(lambda h: scan(step, h, XS)[1].sum()), H)]
    assert len(caught) == 1 and f"({__file__}:{use.__code__.co_firstlineno})" in str(caught[0].message)
    assert_trees_match(found, [lax.scan(step, H, XS), jax.grad(lambda h: lax.scan(step, h, XS)[1].sum())(H)])


def test_recurrent_takes_a_step_in_jax_numpy():
    def step(x, h, w):
        h = jnp.tanh(h @ w + x)
        return h, h

    def ours(x, w):
        return of.recurrent(step, x, LENGTHS, jnp.asarray(H), w, resets=RESETS.T, reverse=True)

    def plain(x, w):
        y, (h,) = plain_layer(lambda x, state: step(x, *state, w)[:1], x, LENGTHS, RESETS.T, (H,), True)
        return y, h

    inputs = jnp.asarray(XS.swapaxes(0, 1)), jnp.asarray(W)
    assert_trees_match(ours(*inputs), plain(*inputs))
    gradients = [jax.grad(lambda *xs, f=f: jnp.sin(f(*xs)[0]).sum(), (0, 1)) for f in (ours, plain)]
    assert_trees_match(quickly(gradients[0], *inputs), quickly(gradients[1], *inputs))
    assert kernels_in(gradients[0], *inputs) == 2


def test_a_body_may_hold_64_bit_integers_without_x64():
    def step(x, state, _):
        h = ops.gather(state[0], ops.argmax(x, 1)[0], 1)[:, None] * x
        return ops.argmax(h, 1), (h, ops.argmin(h, 1))

    def total(x, xp=jnp):
        y, (h, last) = of.recurrent(step, x, None, (xp.asarray(H), xp.zeros(3, int)), (), seq_axis=0)
        return ops.sum(h), y, last

    (expected, y, last), pullback = of.vjp(functools.partial(total, xp=np), XS)
    assert_matches(jax.jit(total)(XS), [expected, y.astype(np.int32), last.astype(np.int32)])
    found = jax.jit(jax.vmap(jax.grad(lambda x: total(x)[0])))(np.stack([XS, XS]))
    assert_matches(found[1], pullback((np.float32(1), None, None))[0])
