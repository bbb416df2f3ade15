"""Gradients, `torch.func`, and PyTorch's other modes, for opforge's operators and for a user's own."""

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import opforge as of
from opforge.arrays.torch import constant
from opforge.ops.recurrent.cells import GRU_CELL, LSTM_CELL
from opforge.ops.recurrent.samples import random_operands

LENGTHS = torch.tensor([3, 0, 2])


def random(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype)


def layer_case(function, cell, **options):
    operands = random_operands(cell, [3, 0, 2], 3, 2, 2, options.pop("directions", 2), options.get("seq_axis", 1))
    x, _, *others = (constant(operand, None).double() for operand in operands.present)
    return lambda x, *rest: function(x, LENGTHS, *rest, **options), [x, *others]


def cube_vjp(back, *, scale):
    return [back.cotangent * back.inputs[0] * back.inputs[0] * (3 * scale)]


CUBE = of.Operator("cube", lambda x, scale: x, lambda x, scale: x**3 * scale, gradient=of.Gradient(cube_vjp))
SQUARE = of.Operator("square", lambda x: x, np.square, decompose=lambda x: of.ops.multiply(x, x))

CASES = {
    "reverse": lambda: (lambda x: of.reverse(x, (0, -1)), [random(2, 3, 2)]),
    "reverse_sequence": lambda: (lambda x: of.reverse_sequence(x, LENGTHS), [random(3, 4, 2)]),
    "time-major": lambda: (lambda x: of.reverse_sequence(x, [3, 1], seq_axis=0, batch_axis=-1), [random(3, 2)]),
    "cross": lambda: (of.cross, [random(2, 1, 3), random(2, 3)]),
    "complex cross": lambda: (
        lambda a, b: of.cross(a, b, axis=None),
        [random(3, 2, dtype=torch.complex128), random(3, 1, dtype=torch.complex128)],
    ),
    "gru": lambda: layer_case(of.gru, GRU_CELL),
    "gru backwards": lambda: layer_case(of.gru, GRU_CELL, directions=1, reverse=True, reset_after=False),
    "lstm": lambda: layer_case(of.lstm, LSTM_CELL, seq_axis=0),
    "a user's rule": lambda: (lambda x: CUBE(x, scale=0.5), [random(3, dtype=torch.complex128)]),
    "a user's decomposition": lambda: (SQUARE, [random(3)]),
}
every_case = pytest.mark.parametrize("case", CASES)


def as_loss(function):
    def loss(*inputs):
        results = function(*inputs)
        outputs = results if isinstance(results, tuple) else (results,)
        return sum((y.flatten() * torch.arange(y.numel())).sin().sum().real for y in outputs)

    return loss


def eager_gradients(loss, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    return torch.autograd.grad(loss(*leaves), leaves)


@every_case
def test_first_and_second_derivatives(case):
    function, inputs = CASES[case]()
    inputs = [x.requires_grad_() for x in inputs]
    assert gradcheck(function, inputs, fast_mode=True, check_batched_grad=case != "a user's rule")
    assert gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("case", [case for case in CASES if case != "a user's rule"])
def test_forward_mode(case):
    function, inputs = CASES[case]()
    inputs = [x.requires_grad_() for x in inputs]
    assert gradcheck(function, inputs, fast_mode=True, check_forward_ad=True, check_backward_ad=False)


@every_case
def test_func_grad_and_vjp(case):
    function, inputs = CASES[case]()
    loss = as_loss(function)
    expected = eager_gradients(loss, inputs)
    assert_close(torch.func.grad(loss, tuple(range(len(inputs))))(*inputs), expected)
    value, pullback = torch.func.vjp(loss, *inputs)
    assert_close(pullback(torch.ones_like(value)), expected)


@every_case
@pytest.mark.parametrize("mapped", ["first", "last", "all"])
def test_vmap_matches_a_loop(case, mapped):
    function, inputs = CASES[case]()
    chosen = {"first": [0], "last": [len(inputs) - 1], "all": range(len(inputs))}[mapped]
    axes = tuple(1 if position in chosen else None for position in range(len(inputs)))
    stacked = [x if axis is None else torch.stack([x, x / 2], 1) for x, axis in zip(inputs, axes, strict=True)]
    slices = [[x if a is None else x.select(1, i) for x, a in zip(stacked, axes, strict=True)] for i in range(2)]
    loss = as_loss(function)

    def looped(*arguments):
        return sum(
            loss(*[x if a is None else x.select(1, i) for x, a in zip(arguments, axes, strict=True)]) for i in (0, 1)
        )

    assert_close(torch.vmap(loss, axes)(*stacked), torch.stack([loss(*part) for part in slices]))
    per_sample = torch.vmap(torch.func.grad(loss), axes)(*stacked)
    assert_close(per_sample, torch.stack([eager_gradients(loss, part)[0] for part in slices]))
    total = eager_gradients(lambda *arguments: torch.vmap(loss, axes)(*arguments).sum(), stacked)
    assert_close(total, eager_gradients(looped, stacked))


def test_vmap_over_lengths():
    x, lengths = random(2, 3, 4, 2), torch.tensor([[4, 0, 2], [1, 3, 3]])
    w_ih, w_hh = random(2, 6, 2), random(2, 6, 2)

    def function(x, lengths):
        return of.gru(of.reverse_sequence(x, lengths), lengths, w_ih, w_hh)

    expected = [torch.stack(parts) for parts in zip(*map(function, x, lengths), strict=True)]
    assert_close(torch.vmap(function)(x, lengths), expected)
    assert [y.shape for y in torch.vmap(function)(x[:0], lengths[:0])] == [(0, 3, 4, 4), (0, 2, 3, 2)]
    with pytest.raises(of.LengthError):
        torch.vmap(function)(x, lengths + 1)


def test_hessian():
    function, inputs = CASES["gru"]()

    def loss(x):
        return as_loss(function)(x, *inputs[1:])

    assert_close(torch.func.hessian(loss)(inputs[0]), torch.autograd.functional.hessian(loss, inputs[0]))


@pytest.mark.parametrize("case", ["a user's rule", "a user's decomposition"])
def test_a_users_operator_compiles(case):
    function, _ = CASES[case]()
    loss, x = as_loss(function), random(3)
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    assert_close(eager_gradients(compiled, [x]), eager_gradients(loss, [x]))


def test_compiled_code_tells_operators_apart():
    compiled = torch.compile(lambda op, x: op(x), backend="aot_eager", fullgraph=True)
    for reference in (np.sin, np.cos):
        op = of.Operator("mine", lambda x: x, reference)
        assert_close(compiled(op, torch.zeros(2)), torch.from_numpy(reference(np.zeros(2, np.float32))))


def test_one_compiled_graph_holds_two_of_a_users_operators():
    sin, cos = (of.Operator("mine", lambda x: x, reference) for reference in (np.sin, np.cos))
    x = random(3)
    assert_close(torch.compile(lambda x: sin(cos(x)), backend="aot_eager", fullgraph=True)(x), x.cos().sin())


def test_an_operator_without_a_gradient_says_so():
    y = of.Operator("opaque", lambda x: x, np.sin)(random(3).requires_grad_())
    with pytest.raises(of.GradientError, match="opaque has no gradient"):
        y.sum().backward()


def test_a_reference_that_returns_its_input_makes_no_hidden_alias():
    x = random(3)
    assert of.Operator("same", lambda x: x, lambda x: x[::1])(x).data_ptr() != x.data_ptr()


@every_case
def test_inference_mode_and_meta_tensors(case):
    function, inputs = CASES[case]()
    expected = as_loss(function)(*inputs)
    with torch.inference_mode():
        assert_close(as_loss(function)(*[x.clone() for x in inputs]), expected)
    results = [function(*[x.to(device) for x in inputs]) for device in ("cpu", "meta")]
    real, meta = (result if isinstance(result, tuple) else (result,) for result in results)
    assert [(y.shape, y.dtype, True) for y in real] == [(y.shape, y.dtype, y.is_meta) for y in meta]


@every_case
def test_checkpointing(case):
    function, inputs = CASES[case]()
    loss = as_loss(function)
    found = eager_gradients(lambda *xs: torch.utils.checkpoint.checkpoint(loss, *xs, use_reentrant=False), inputs)
    assert_close(found, eager_gradients(loss, inputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_results_may_be_changed_in_place(dtype):
    x = torch.ones(3, 4, dtype=dtype, requires_grad=True)
    of.reverse_sequence(x, LENGTHS).mul_(2).sum().backward()
    assert (x.grad == 2).all()


def test_lengths_may_change_before_the_backward_pass():
    for lengths in (np.array([2]), torch.tensor([2])):
        x = torch.zeros(1, 3, requires_grad=True)
        y = of.reverse_sequence(x, lengths)
        lengths[0] = 3
        y.backward(torch.tensor([[1.0, 2.0, 3.0]]))
        assert x.grad.tolist() == [[2, 1, 3]]


def test_autocast_leaves_dtypes_to_the_operators():
    a = torch.randn(3, 3)
    with torch.autocast("cpu"):
        product, mixed = of.ops.matmul(a, a), of.cross(a.bfloat16(), a)
    assert_close((product, mixed), (a @ a, of.cross(a.bfloat16().float(), a)))
