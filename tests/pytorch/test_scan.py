"""The arguments of `opforge.torch.scan`, its proofs, and the loop that runs as written."""

import collections
import contextlib
import functools
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import opforge as of
from opforge.arrays.torch import modes
from opforge.torch import scan
from opforge.torch.capture import cache
from tests.pytorch.scanning import assert_alike, assert_like_loop, normal, plain_scan, scan_by_rows

Pair = collections.namedtuple("Pair", "first second")
LENGTHS = [5, 0, 2, 4]


@pytest.fixture
def traces(monkeypatch):
    found, trace = [], cache.trace
    monkeypatch.setattr(cache, "trace", lambda *arguments: found.append(None) or trace(*arguments))
    return found


@pytest.fixture(params=["fused", "as written"])
def through(request):
    """A function that changes no value, and either does or does not keep a step from being fused."""
    is_fused = request.param == "fused"
    with contextlib.nullcontext() if is_fused else pytest.warns(UserWarning, match="is not fused.*sort"):
        yield (lambda x: x) if is_fused else lambda x: x[..., None].sort().values[..., 0]


def test_trees_of_any_rank_and_dtype(through):
    def step(carry, x):
        (matrix, count), total = carry["pair"], carry["total"]
        matrix = through(matrix * x["gate"][0] + x["row"].first[:, None] * w)
        count = count + x["row"].second
        new = {"total": total + matrix.sum().float(), "nothing": None, "pair": Pair(matrix, count)}
        return new, [matrix.sum(1), {"odd": count % 2 == 1, "none": None}, (total,)]

    w, gates, rows, matrix = normal(4), normal(5), normal(5, 3), normal(3, 4)
    xs = {"gate": [gates], "row": Pair(rows, torch.rand(5, 3) < 0.5)}
    carry = {"pair": Pair(matrix, torch.arange(3, dtype=torch.int32)), "nothing": None, "total": torch.zeros(())}
    assert_like_loop(lambda scan: scan(step, carry, xs), w, gates, rows, matrix)
    final, ys = scan(step, carry, xs)
    assert list(final) == list(carry) and type(final["pair"]) is Pair and type(ys) is list and type(ys[2]) is tuple


def test_the_axis_and_the_direction(through):
    def step(h, x):
        h = through(h * 0.5 + x[0] * x[1].sum(-1, keepdim=True))
        return h, (h, h[:, :, None] * h[:, None])

    h = normal(2, 3)
    for dim, reverse in ((0, True), (1, False), (2, True), (-1, False)):
        xs = [normal(4, 2, 3).detach().movedim(0, dim).requires_grad_() for _ in range(2)]
        assert_like_loop(
            functools.partial(lambda scan, **given: scan(step, h, **given), xs=xs, dim=dim, reverse=reverse), h, *xs
        )
        assert all(y.is_contiguous() for y in scan(step, h, xs, dim=dim)[1])


def test_without_xs_carry_or_ys(through):
    x, h = normal(4, 3), normal(3)
    assert_like_loop(lambda scan: scan(lambda h, _: (through(h.cos()), h), h, None, length=3), h)
    assert_like_loop(lambda scan: scan(lambda _, x: (None, through(x.cos())), None, x), x)
    assert_like_loop(lambda scan: scan(lambda h, x: (through(h * x), None), h, x, length=4), h, x)


def test_numbers_as_carries_and_results(through):
    def step(carry, x):
        t, total, last, before, _ = carry
        return (t + 1, through(total * 0.5 + x * t), x + last, last, True), x + before

    x = normal(4, 3)
    (t, *others, done), ys = scan(step, (0, 0.1, 0, 2.0, False), x)
    (_, *expected, _), wanted = plain_scan(step, (0, 0.1, 0, 2.0, False), x)
    assert (t.item(), t.dtype, done.item()) == (4, torch.int64, True)
    assert_alike([others, ys], [expected, wanted], [x])
    assert scan(lambda c, x: (through(c + x), 2), 0.0, x)[1].tolist() == [2] * 4


def test_a_number_that_is_not_simply_broadcast_has_a_first_step_of_its_own():
    x, w = normal(4, 2, 3), normal(3)
    assert_like_loop(lambda scan: scan(lambda c, x: (x + (c * w).sum(), x * c), 1.0, x), x, w)


def test_no_steps_and_no_rows(through):
    def step(h, x):
        h = through(h + x @ w)
        return h, {"y": h[:, :, None] * x[:, None]}

    w = normal(3, 2)
    for steps, rows in ((0, 4), (3, 0), (0, 0), (1, 4)):
        x, h = normal(rows, steps, 3), normal(rows, 2)
        final, ys = scan(step, h, x, dim=1)
        assert ys["y"].shape == (rows, steps, 2, 3)
        assert_close(final, h + x.sum(1) @ w)
        assert_close(torch.autograd.grad(final.sum(), h)[0], torch.ones_like(h))


def test_lengths_and_resets(through):
    def step_for(rows):
        own = memory[rows]

        def step(carry, x):
            h = through(
                carry[0] * 0.5 + (own * x["v"][:, None]).softmax(1).sum(2, keepdim=True) * table[x["k"]][:, None]
            )
            return (h, carry[1] + 1), (h.sum(1) / x["v"], carry[1])

        return step

    memory, table, v, k = normal(4, 2, 3), normal(6, 3), normal(5, 4, 3), torch.randint(6, (5, 4))
    carry, resets, is_padding = (
        (normal(4, 2, 3), torch.arange(4)),
        torch.rand(5, 4) < 0.3,
        torch.arange(5)[:, None] >= torch.tensor(LENGTHS),
    )
    for lengths, marks, reverse, dim in (
        (LENGTHS, None, False, 0),
        (LENGTHS, resets, True, 1),
        (None, resets, False, 1),
    ):
        xs = {"v": v, "k": k} if lengths is None else {"v": v.masked_fill(is_padding[..., None], torch.nan), "k": k}
        expected = scan_by_rows(step_for, carry, xs, reverse=reverse, lengths=lengths, resets=marks)
        given = {name: x.transpose(0, dim) for name, x in xs.items()}
        options = {"lengths": lengths, "resets": None if marks is None else marks.transpose(0, dim)}
        final, ys = scan(step_for(slice(None)), carry, given, dim=dim, reverse=reverse, **options)
        assert all(y.is_contiguous() for y in ys)
        leaves = [memory, table, v, carry[0]]
        assert_close(*[[y.detach() for y in found] for found in ([y.transpose(0, dim) for y in ys], expected[1])])
        assert_close(final, expected[0])
        gradients = [
            torch.autograd.grad(c[0].sin().sum() + y[0].sin().sum(), leaves, retain_graph=True)
            for c, y in ((final, ys), expected)
        ]
        assert_close(*gradients)


def test_lengths_with_numbers_and_without_xs(through):
    x = normal(5, 4, 3)
    final, _ = scan(lambda total, x: (through(total + x), None), 0.0, x, lengths=LENGTHS)
    assert_close(final, torch.stack([x[:n, row].sum(0) for row, n in enumerate(LENGTHS)]))
    final, ys = scan(lambda h, _: (through(h * 2), h), torch.ones(4), None, length=5, lengths=LENGTHS)
    assert final.tolist() == [32, 1, 4, 16] and ys[:, 2].tolist() == [1, 2, 0, 0, 0]


def test_a_statistic_sees_only_live_rows():
    x = normal(5, 4)
    with pytest.warns(UserWarning, match="across the rows"):
        _, ys = scan(lambda c, x: (c, x - x.mean()), None, x, lengths=LENGTHS)
    assert_close(ys[3, [0, 3]], x[3, [0, 3]] - x[3, [0, 3]].mean())


def attend(rows, places, steps=3, gain=0.5):
    memory, x = normal(rows, places, 4), normal(steps, rows, 2, 2)

    def step(h, x):
        weights = torch.bmm(memory, h[:, :, None]).view(rows, -1).softmax(1)
        mixed = (x.view(-1, 2, 1) @ h.view(-1, 1, 2)).view(len(h), 8)
        return (weights[:, :, None] * memory).sum(1) * gain + mixed[:, 2:6] / len(h), weights

    assert_like_loop(lambda scan: scan(step, torch.ones(rows, 4, dtype=x.dtype), x), memory, x)
    return weakref.ref(memory), weakref.ref(x)


def test_a_new_closure_finds_its_proof_and_only_a_first_change_is_traced(traces):
    references = [*attend(3, 5), *attend(3, 5, steps=7)]
    assert len(traces) == 1
    references += [*attend(4, 6, gain=0.3), *attend(7, 2, gain=0.9), *attend(2, 9), *attend(3, 5)]
    assert len(traces) == 2
    attend(1, 1)
    gc.collect()
    assert all(reference() is None for reference in references)


class Scaling(nn.Linear):
    def forward(self, h, x):
        return super().forward(h + x).tanh(), h

    def halved(self, h, x, by=2):
        return self(h / by, x)


def test_modules_methods_and_partial_functions_are_steps(traces):
    x, h = torch.randn(4, 2, 3), torch.randn(2, 3)
    for _ in range(2):
        module = Scaling(3, 3)
        for step in (module, module.halved, functools.partial(module.halved, by=3)):
            assert_like_loop(lambda scan, step=step: scan(step, h, x), *module.parameters())
    assert len(traces) == 3


def test_an_edit_to_what_a_step_closes_over_takes_effect():
    x, settings = normal(3, 2), {"use": torch.sin, "twice": False, "shift": 1}

    def step(h, x):
        h = settings["use"](h + x).roll(settings["shift"])
        return h * 2 if settings["twice"] else h, h

    for edit in ({}, {"use": torch.cos}, {"twice": True}, {"shift": 2}, {"shift": 3}):
        settings.update(edit)
        assert_like_loop(lambda scan: scan(step, x[0], x), x)


def test_a_step_with_an_effect_runs_as_written_and_warns_once():
    log, x = [], torch.ones(3, 2)

    def run():
        return scan(lambda h, x: (log.append(None) or h + x * len(log), h), x[0] * 0, x)[0].tolist()

    with pytest.warns(UserWarning, match=rf"scan: the step <lambda> is not fused.*\({__file__}:\d+\)") as caught:
        assert (run(), run()) == ([6, 6], [15, 15])
    assert len(caught) == 1 and caught[0].filename == __file__


def test_a_step_may_write_to_its_arguments(through):
    x, h = torch.ones(3, 2), torch.zeros(2)
    final, ys = scan(lambda h, x: (h.add_(through(x.mul_(2))), h), h, x)
    assert ys[:, 0].tolist() == [2, 4, 6] and final.tolist() == [6, 6] and (x == 1).all() and not h.any()


def test_a_write_to_a_copy_of_a_constant_leaves_the_constant():
    def step(h, x):
        copy = w.clone()
        copy[0] = x + h
        return (copy * w).sum(0).sin(), copy.max(0)

    x, w = normal(4, 3), normal(2, 3)
    assert_like_loop(lambda scan: scan(step, x[0], x), x, w)


def test_a_loop_within_a_step_is_fused_by_itself():
    def run(scan):
        return scan(lambda h, chunk: scan(lambda h, x: (h.sin() + x, h), h, chunk), x[0, 0], x)

    x = normal(3, 4, 2)
    with pytest.warns(UserWarning, match="an operator of opforge's") as caught:
        assert_like_loop(run, x)
    assert len(caught) == 1


def test_a_step_that_fills_a_cache_is_fused():
    kept, x = {}, normal(4, 3)
    assert_like_loop(lambda scan: scan(lambda h, x: (h * kept.setdefault(0, torch.full((3,), 0.5)) + x, h), x[0], x), x)


def test_a_mistake_in_a_step_is_its_own_error_and_is_not_remembered():
    def run(rows):
        return scan(lambda h, x: (h + x, None), torch.ones(rows), torch.ones(3, 4))[0]

    for rows in (2, 3, 5):
        with pytest.raises(RuntimeError, match="must match"):
            run(rows)
    assert run(4).tolist() == [4] * 4


def test_half_precision_is_computed_in_float32():
    x, w = torch.randn(9, 2, 3).bfloat16(), torch.randn(3).bfloat16()
    found = scan(lambda h, x: (h * w.sigmoid() + x, h), x[0], x)
    wide = plain_scan(lambda h, x: (h * w.sigmoid().float() + x, h), x[0].float(), x.float())
    assert_close(found, tuple([y.bfloat16() for y in wide]))


def test_another_device_fuses_flat_steps_and_runs_others_as_written(monkeypatch):
    monkeypatch.setattr(modes, "is_host", lambda device: False)
    x, h, w = normal(2, 4, 3), normal(2, 3), normal(3, 3)
    assert_like_loop(lambda scan: scan(lambda h, x: ((h @ w + x).tanh(), [h[:, 1:]]), h, x, dim=1), x, h, w)
    assert_like_loop(lambda scan: scan(lambda h, x: (h * x + 1, None), 0.0, x, dim=1, reverse=True), x)
    with pytest.warns(UserWarning, match="this device has kernels only for"):
        assert_like_loop(lambda scan: scan(lambda m, x: (m + x[:, None], m.sum(1)), h[:, None] * w, x, dim=1), x, w)


def add(h, x):
    return h + x, h


@pytest.mark.parametrize(
    ("arguments", "keywords", "error", "match"),
    [
        ((None, 0.0, torch.ones(3)), {}, of.DTypeError, "step must be callable"),
        ((add, "0", torch.ones(3)), {}, of.DTypeError, "carry must hold tensors and numbers, got str"),
        ((add, 0.0, [1.0, 2.0]), {}, of.DTypeError, "xs must hold dense tensors, got float"),
        ((add, 0.0, None), {}, of.ArgumentError, "length must give"),
        ((add, 0.0, None), {"length": -1}, of.ArgumentError, "from 0 up"),
        ((add, 0.0, torch.ones(3)), {"length": 2}, of.ShapeError, "agree in the number of steps"),
        ((add, 0.0, (torch.ones(3), torch.ones(2))), {}, of.ShapeError, r"agree .* \[3, 2\]"),
        ((add, 0.0, torch.ones(3)), {"dim": 1}, of.ShapeError, "dim=1 is not an axis"),
        ((lambda h, x: (h, x.sum()), 0.0, torch.ones(2, 3)), {"dim": 1}, of.ShapeError, "dim=1 is not an axis"),
        ((add, torch.ones(1), torch.ones(3, 2)), {}, of.ShapeError, r"changes carry from float32\[1\]"),
        ((add, torch.ones(2).int(), torch.ones(3, 2)), {}, of.DTypeError, "changes carry from int32"),
        ((lambda c, x: (c[0], x), (0.0, 0.0), torch.ones(3)), {}, of.ShapeError, "must return"),
        ((lambda c, x: c + x, 0.0, torch.ones(3, 2)), {}, of.DTypeError, r"the pair \(carry, y\)"),
        ((lambda c, x: (c, "y"), 0.0, torch.ones(3)), {}, of.DTypeError, "y must hold tensors"),
        ((add, torch.ones(2), torch.ones(3, 2)), {"lengths": [1, 4]}, of.LengthError, "row 1"),
        ((add, torch.ones(2), torch.ones(3, 2)), {"lengths": [1]}, of.ShapeError, "lengths has 1 entries"),
        ((add, torch.ones(()), torch.ones(3, 2)), {"lengths": [1, 2]}, of.ShapeError, "rows as its first axis"),
        ((lambda c, x: (c, x.sum()), None, torch.ones(3, 2)), {"lengths": [1, 2]}, of.ShapeError, "rows as its first"),
        ((add, torch.ones(2), torch.ones(3, 2)), {"resets": torch.ones(3, 2)}, of.DTypeError, "resets must be bool"),
        ((add, torch.ones(2), torch.ones(3, 2)), {"resets": torch.ones(2, 3) > 0}, of.ShapeError, r"must be \[3, 2\]"),
        ((add, 1.0, torch.ones(3, 2)), {"resets": torch.ones(3, 2) > 0}, of.ArgumentError, "must be 0"),
    ],
)
def test_bad_calls(arguments, keywords, error, match):
    with pytest.raises(error, match=match):
        scan(*arguments, **keywords)
