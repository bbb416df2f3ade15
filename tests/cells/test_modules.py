"""`opforge.torch.Recurrent` against a float64 loop over the same modules. A warning, and so a fallback, is an error."""

import copy
import io
import random
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import opforge as of
from opforge.kernels.cpu import launch
from opforge.torch import Recurrent
from tests.cells.modules import CELLS, IndRNN, LayerNormLSTM, LightGRU, by_loop

LENGTHS = [6, 0, 3, 5, 1]


def problem(make, features=3, hidden=5, directions=2, states=None):
    torch.manual_seed(0)
    layer = Recurrent(*[make(features, hidden) for _ in range(directions)], batch_first=True)
    x = torch.randn(5, 6, features)
    x[torch.arange(6) >= torch.tensor(LENGTHS)[:, None]] = torch.nan
    hx = tuple([torch.randn(directions, 5, hidden) for _ in range(states or layer.cell.states)])
    return layer, x, hx if len(hx) > 1 else hx[0], torch.rand(5, 6) < 0.3


def results_and_gradients(run, module, x, hx, *marks):
    dtype = next(module.parameters()).dtype
    x, *states = (t.to(dtype).detach().requires_grad_() for t in (x, *([hx] if torch.is_tensor(hx) else hx)))
    y, final = run(x, states[0] if torch.is_tensor(hx) else tuple(states), *marks)
    results = [y, *([final] if torch.is_tensor(hx) else final)]
    seeds = [torch.randn(r.shape, generator=torch.Generator().manual_seed(1)).to(dtype) for r in results]
    gradients = torch.autograd.grad(results, [x, *states, *module.parameters()], seeds, materialize_grads=True)
    return [t.detach().double() for t in (*results, *gradients)]


def assert_like_loop(layer, x, hx, lengths, resets, run=None):
    wide = copy.deepcopy(layer).double()
    cells = [cell for cell in (wide.cell, wide.reverse_cell) if cell is not None]
    expected = results_and_gradients(lambda *inputs: by_loop(cells, *inputs), wide, x, hx, lengths, resets)
    found = results_and_gradients(layer if run is None else run, layer, x, hx, lengths, resets)
    for have, want in zip(found, expected, strict=True):
        assert_close(have, want, rtol=0, atol=1e-4 * max(1, want.abs().max()))


@pytest.mark.parametrize("cell", CELLS)
def test_cells_are_fused_and_new_sizes_compile_nothing(cell):
    layer, x, hx, resets = problem(cell)
    assert_like_loop(layer, x, hx, LENGTHS, resets)
    kernels = len(launch._kernels)
    for features, hidden, directions in ((64, 64, 1), (19, 37, 2)):
        layer, x, hx, _ = problem(cell, features, hidden, directions)
        assert_like_loop(layer, x, hx, LENGTHS, None)
    assert len(launch._kernels) == kernels


class Applied(nn.Module):
    states = 1

    def __init__(self, features, hidden, function):
        super().__init__()
        self.linear, self.function = nn.Linear(features + hidden, hidden), function

    def forward(self, x, h):
        return self.function(self.linear(torch.cat([x, h], 1)) * 3, h).tanh()


def applying(function):
    return lambda features, hidden: Applied(features, hidden, function)


def total_of(*functions):
    return lambda z, h: sum(function(z + position / 7) for position, function in enumerate(functions)) / 5


FUSED = {
    "smooth activations": total_of(
        *(functional.silu, functional.mish, functional.elu, functional.selu, functional.softsign, nn.CELU(2)),
        *(nn.GELU("tanh"), nn.Softplus(2, 3), functional.tanhshrink),
    ),
    "kinked activations": total_of(
        *(functional.hardtanh, functional.hardsigmoid, functional.hardswish, functional.relu6, nn.LeakyReLU(0.2)),
        *(nn.Threshold(0.3, -1), nn.ReLU(inplace=True), lambda z: z.clamp(min=-0.5), torch.sign, torch.floor),
    ),
    "mathematics": total_of(
        *(torch.sin, torch.cos, torch.erf, lambda z: z.abs().log1p(), lambda z: (z / 9).expm1(), lambda z: z**3 / 50),
        *(lambda z: (z * z + 1).rsqrt(), lambda z: (z * z + 1) ** 0.3, lambda z: z % 0.7, lambda z: 1.1**z),
    ),
    "reductions": lambda z, h: (
        (z - z.mean(1, keepdim=True)) / (z.std(1, keepdim=True) + 1)
        + functional.log_softmax(h, -1) * z.amax(-1)[:, None]
        - z.min(1, keepdim=True).values / z.logsumexp(1, keepdim=True).exp()
    ),
    "masks and moves": lambda z, h: (
        torch.addcmul(z.masked_fill((z > 0) & ~(h < 0), 0.5), (z <= h).to(z.dtype), h.roll(2, 1))
        + functional.glu(z.repeat(1, 2))
        + functional.pad(z, (1, -1)) * torch.tensor(0.5)
    ),
}


@pytest.mark.parametrize("name", FUSED)
def test_functions_are_fused(name):
    layer, x, hx, resets = problem(applying(FUSED[name]), directions=1)
    assert_like_loop(layer, x, hx, LENGTHS, resets)


class Surrogate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        return (z > 0).to(z.dtype)

    @staticmethod
    def backward(ctx, g):
        return g * 0.3


def with_hook(z, h):
    z.register_hook(lambda g: g * 0.5)
    return z


def without_gradient(z, h):
    with torch.no_grad():
        scale = z.exp()
    return z / scale


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda z, h: z.cumsum(1), "cumsum"),
        (lambda z, h: z.sort(1).values, "sort"),
        (lambda z, h: z + h.detach(), "detach"),
        (lambda z, h: z + h.data, "detach|data"),
        (lambda z, h: z * 2 if z.isfinite().all() else z, "control flow depends on the data"),
        (lambda z, h: z * (z.tolist()[0][0] * 0 + 1), "cannot be traced"),
        (lambda z, h: Surrogate.apply(z), "autograd function"),
        (with_hook, "hook on a tensor"),
        (without_gradient, "no_grad"),
        (lambda z, h: (z / h.norm(dim=1, keepdim=True)).cumsum(1), "cumsum"),
    ],
)
def test_other_cells_are_right_and_warn_once(function, cause):
    layer, x, hx, _ = problem(applying(function), directions=1)
    with pytest.warns(UserWarning, match=cause) as caught:
        assert_like_loop(layer, x, hx, LENGTHS, None)
        layer(x, hx, LENGTHS)
    assert len(caught) == 1


def test_the_plain_loop_keeps_the_rules_for_resets_and_directions():
    layer, x, hx, resets = problem(applying(lambda z, h: z.cumsum(1)))
    with pytest.warns(UserWarning, match="cumsum"):
        assert_like_loop(layer, x, hx, LENGTHS, resets)
        with pytest.raises(of.LengthError, match="row 1"):
            layer(x, hx, [1, 7, 1, 1, 1])


class Counting(Applied):
    count = 0

    def forward(self, x, h):
        self.count += 1
        return super().forward(x, h) * self.count


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (applying(lambda z, h: functional.dropout(z, 0.5)), "random numbers"),
        (applying(lambda z, h: z - z.mean(0)), "across the rows"),
        (lambda *sizes: LightGRU(*sizes).train(), "changes one of its|statistics of the batch"),
        (lambda *sizes: Counting(*sizes, lambda z, h: z), "changes its attribute 'count'"),
    ],
)
def test_what_varies_between_steps_is_never_frozen(make, cause):
    layer, x, h, _ = problem(make, directions=1)
    twin, x, expected = copy.deepcopy(layer.cell), x.nan_to_num(), [h[0]]
    torch.manual_seed(3)
    for x_t in x.unbind(1):
        expected.append(twin(x_t, expected[-1]))
    torch.manual_seed(3)
    with pytest.warns(UserWarning, match=cause):
        assert_close(layer(x, h)[0], torch.stack(expected[1:], 1))
    assert_close(layer.cell.state_dict(), twin.state_dict())


def test_a_coin_tossed_in_python_is_noticed():
    layer, x, h, _ = problem(applying(lambda z, h: h if random.random() < 1e-9 else z), directions=1)
    with pytest.warns(UserWarning, match="random numbers"):
        layer(x, h)


class Adjustable(IndRNN):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.settings, self.mask = {"leak": 0.25}, torch.ones(())

    def forward(self, x, h):
        return super().forward(x, h) * self.mask * (3 if self.training else 0.7) + self.settings["leak"] * h


@pytest.mark.parametrize("compiled", [False, True])
def test_edits_take_effect(compiled):
    torch.compiler.reset()
    layer, x, hx, resets = problem(Adjustable, directions=1)
    run = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    for edit in (
        lambda cell: None,
        lambda cell: cell.w.data.mul_(0.5),
        lambda cell: cell.eval(),
        lambda cell: cell.settings.update(leak=0.125),
        lambda cell: setattr(cell, "u", nn.Parameter(torch.rand(5))),
        lambda cell: setattr(cell, "mask", torch.tensor(0.3)),
    ):
        edit(layer.cell)
        assert_like_loop(layer, x, hx, LENGTHS, resets, run)


def test_a_mask_for_each_row_is_fused():
    layer, x, h, _ = problem(Adjustable, directions=1)
    layer.cell.mask, expected = torch.rand(5, 5), [h[0]]
    for x_t in x.nan_to_num().unbind(1):
        expected.append(layer.cell(x_t, expected[-1]))
    assert_close(layer(x.nan_to_num(), h)[0], torch.stack(expected[1:], 1))


def test_directions_may_differ_and_the_layout_may_be_time_major():
    layer, x, hx, resets = problem(IndRNN)
    layer.reverse_cell, layer.batch_first = nn.GRUCell(3, 5), False

    def run(x, hx, lengths, resets):
        y, h = layer(x.transpose(0, 1), hx, torch.tensor(lengths), resets.T)
        return y.transpose(0, 1), h

    assert_like_loop(layer, x, hx, LENGTHS, resets, run)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiles_whole_at_any_size(backend):
    torch.compiler.reset()
    layer, x, hx, resets = problem(LayerNormLSTM)
    run = torch.compile(layer, backend=backend, fullgraph=True, dynamic=True)
    assert_like_loop(layer, x, hx, torch.tensor(LENGTHS), resets, run)


def test_a_cell_that_is_not_fused_compiles_as_its_loop():
    torch.compiler.reset()
    layer, x, hx, resets = problem(applying(lambda z, h: z.cumsum(1)), directions=1)
    with pytest.warns(UserWarning, match="cumsum"):
        run = torch.compile(layer, backend="aot_eager", fullgraph=True)
        assert_like_loop(layer, x, hx, torch.tensor(LENGTHS), resets, run)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_runs_in_another_process_at_other_sizes(strict, tmp_path):
    layer, x, hx, resets = problem(LayerNormLSTM)
    rows, steps = torch.export.Dim("rows"), torch.export.Dim("steps")
    shapes = {0: rows, 1: steps}, ({1: rows}, {1: rows}), {0: rows}, {0: rows, 1: steps}
    program = torch.export.export(layer, (x, hx, torch.tensor(LENGTHS), resets), dynamic_shapes=shapes, strict=strict)
    assert [node.args[0] for node in program.graph.nodes if "opforge" in str(node.target)] == ["recurrent"]
    inputs = x[:3, :4].nan_to_num(), tuple([state[:, :3] for state in hx]), torch.tensor([4, 0, 2]), resets[:3, :4]
    torch.export.save(program, tmp_path / "layer.pt2")
    torch.save((inputs, layer(*inputs)), tmp_path / "case.pt")
    script = """import torch, opforge.torch
inputs, expected = torch.load("case.pt")
torch.testing.assert_close(torch.export.load("layer.pt2").module()(*inputs), expected)"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_modes_around_the_layer():
    layer, x, hx, resets = problem(LayerNormLSTM)
    expected = layer(x, hx, LENGTHS, resets)
    with torch.inference_mode():
        assert_close(layer(x, hx, LENGTHS, resets), expected)
    with torch.autocast("cpu"):
        assert_close(layer(x, hx, LENGTHS, resets), expected)
    saved = io.BytesIO()
    torch.save(layer, saved)
    assert_close(torch.load(io.BytesIO(saved.getvalue()), weights_only=False)(x, hx, LENGTHS, resets), expected)

    def loss(parameters):
        return torch.func.functional_call(layer, parameters, (x, hx, LENGTHS, resets))[0].sin().sum()

    parameters = dict(layer.named_parameters())
    assert_close(
        list(torch.func.grad(loss)(parameters).values()), torch.autograd.grad(loss(parameters), [*parameters.values()])
    )
    half = copy.deepcopy(layer).bfloat16()
    y, _ = half(x.bfloat16(), tuple([state.bfloat16() for state in hx]), LENGTHS, resets)
    wide, _ = half.float()(x.bfloat16().float(), tuple([state.bfloat16().float() for state in hx]), LENGTHS, resets)
    assert_close(y, wide.bfloat16())


def test_second_derivatives():
    layer, x, h, resets = problem(lambda *sizes: nn.GRUCell(*sizes), 2, 2, 1, states=1)
    layer, x, h = layer.double(), x[:2, :3].nan_to_num().double().requires_grad_(), h[:, :2].double()
    assert torch.autograd.gradgradcheck(lambda x: layer(x, h, [3, 2], resets[:2, :3])[0], x, fast_mode=True)


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 0, 3)])
def test_empty_input(shape):
    x = torch.ones(shape, requires_grad=True)
    y, h = Recurrent(nn.GRUCell(3, 5), batch_first=True)(x)
    y.sum().backward()
    assert (y.shape, h.shape, x.grad.shape) == ((*shape[:2], 5), (1, shape[0], 5), shape)


class Returning(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, state):
        return self.function(*state)


@pytest.mark.parametrize(
    ("function", "error", "match"),
    [
        (lambda h, c: (h, c[:, :2]), of.ShapeError, r"changes hx\[1\] from float32\[2, 3\] to float32\[2, 2\]"),
        (lambda h, c: (h.double(), c), of.DTypeError, r"changes hx\[0\] from float32"),
        (lambda h, c: (h, (h, c)), of.ShapeError, r"must return \['hx\[0\]', 'hx\[1\]'\]"),
    ],
)
def test_a_changed_state_is_named(function, error, match):
    with pytest.raises(error, match=match):
        Recurrent(Returning(function))(torch.ones(4, 2, 3), (torch.ones(1, 2, 3),) * 2)


def test_bad_calls():
    layer, x, hx, _ = problem(LayerNormLSTM)
    for arguments, error, match in (
        ((x,), of.DTypeError, "hx is needed"),
        ((x, (hx[0][0], hx[1])), of.ShapeError, r"hx\[0\] must start with \[D, B\] = \[2, 5\]"),
        ((x[0], hx), of.ShapeError, "axes for steps, rows and features"),
        ((x, hx, [7] * 5), of.LengthError, "row 0"),
        ((x, hx, None, torch.ones(5, 6)), of.DTypeError, "resets must be bool"),
    ):
        with pytest.raises(error, match=match):
            layer(*arguments)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        layer(x[..., :2], hx)
