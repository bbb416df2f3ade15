"""`opforge.torch.Recurrent` against a float64 loop over the same modules. A warning, and so a fallback, is an error."""

import copy
import functools
import io
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import opforge as of
from opforge.core.replay import replay
from opforge.kernels.cpu.runtime import launch
from opforge.ops.recurrent.custom import ROWS
from opforge.torch import Recurrent
from opforge.torch.steps import fusing
from tests.cells.checking import LENGTHS, Returning, applying, assert_like_loop, problem, writing
from tests.cells.modules import CELLS, IndRNN, LayerNormLSTM, by_loop


def own_kernels():
    """Without those that all cells share, and that the first short call or the first threaded one compiles."""
    return {key for key in launch._kernels if not key[0].startswith(("products.", "team."))}


@pytest.mark.parametrize("cell", CELLS)
def test_cells_are_fused_and_new_sizes_compile_nothing(cell):
    layer, x, hx, resets = problem(cell)
    assert_like_loop(layer, x, hx, LENGTHS, resets)
    kernels = own_kernels()
    for features, hidden, directions in ((64, 64, 1), (19, 37, 2)):
        layer, x, hx, _ = problem(cell, features, hidden, directions)
        assert_like_loop(layer, x, hx, LENGTHS, None)
    assert own_kernels() == kernels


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
        lambda z: z.fmod(-z[:, :1].repeat(1, 5).abs() - 0.3) + torch.heaviside(z.detach().round(), z.new_tensor(0.2)),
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
    "rarer functions": total_of(
        *(lambda z: (z / 9).sinh() + (z / 9).cosh() + (z / 99).tan(), lambda z: (z.tanh() / 2).atanh()),
        *(lambda z: (z * z + 1).log2() - (z * z + 1).log10(), lambda z: (-z.abs()).exp2(), nn.Softshrink()),
        *(nn.Hardshrink(), lambda z: z.nan_to_num(0, 9, -9), lambda z: torch.mul(*torch.std_mean(z, 1, keepdim=True))),
    ),
    "writes and literals": writing,
    "detached values and counts": lambda z, h: (
        (z + (z.round() - z).detach()) * h.data
        + z / (z.abs().amax(1, keepdim=True).detach() + 1)
        + (1 - 2 * (h > 0).int()) * (z > 0).sum(1, keepdim=True) * torch.where(z > 1, 1, 0) / 9
        + z.masked_fill(z.isinf(), 0).nan_to_num().frac() * (z / 4).sigmoid().logit(0.4)
    ),
}


@pytest.mark.parametrize("name", FUSED)
def test_functions_are_fused(name):
    layer, x, hx, resets = problem(applying(FUSED[name]), directions=1)
    assert_like_loop(layer, x, hx, LENGTHS, resets)


class Products(nn.Module):
    """Forms that move the batch off the first axis."""

    states = 1

    def __init__(self, features, hidden, form):
        super().__init__()
        self.linear, self.form = nn.Linear(features, hidden), form
        self.w, self.heads = nn.Parameter(torch.randn(hidden, hidden)), nn.Parameter(torch.randn(2, 3, 3))

    def forward(self, x, h):
        return (self.linear(x) + self.form(self, h) / 4).tanh()


ROW_WISE = [
    lambda m, h: torch.einsum("bi,ij->bj", h, m.w),
    lambda m, h: (m.w @ h.T).T * torch.zeros_like(h).add_(m.w[1]),
    lambda m, h: torch.einsum("bhi,hij->bhj", h.view(-1, 2, 3), m.heads).flatten(1),
    lambda m, h: torch.stack([h, h.sin(), m.w[0].expand_as(h)]).softmax(0)[1],
    lambda m, h: functional.layer_norm(functional.linear(h.view(-1, 3), m.heads[0], m.heads[1, 0]), [3]).view_as(h),
    lambda m, h: torch.einsum("bi,bi->b", h, h.cos())[:, None],
    lambda m, h: torch.baddbmm(m.w[0, :3], h[:, :3].expand(2, -1, -1), m.heads).permute(1, 0, 2).flatten(1),
]


@pytest.mark.parametrize("compiled", [False, True])
def test_the_batch_may_move_to_any_axis(compiled):
    torch.compiler.reset()
    make = functools.partial(Products, form=lambda m, h: sum(form(m, h) for form in ROW_WISE))
    layer, x, h, resets = problem(make, hidden=6, directions=1)
    run = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    assert_like_loop(layer, x, h, LENGTHS, resets, run)


@pytest.mark.parametrize("rows", [1, 2, 3, 6])
def test_rows_are_told_from_other_axes_of_their_size(rows):
    x, h = torch.randn(rows, 3), torch.randn(rows, 6)
    mixing = [
        lambda m, h: h.T.reshape(h.shape),
        lambda m, h: h.reshape(2, -1).softmax(0).view_as(h),
        lambda m, h: h.T.flip(1).T,
        lambda m, h: (h.T @ m.w[:rows, :rows]).T,
        lambda m, h: torch.cat([h, -h])[1 : rows + 1],
    ]
    for form in [*ROW_WISE, *mixing]:
        cell = Products(3, 6, form)
        fused = fusing.outcome_of(cell, None, x[None], [h[None]], 0)
        if form in mixing and rows > 1:
            assert "across the rows" in fused.reason.cause
            continue
        hoisted, weights = fused.translation.hoisted, fused.translation.weights_from(fused.found, x, {ROWS: rows})
        inputs, *weights = hoisted.operands(x[None], weights, 0)
        assert_close(replay(hoisted.cell.graph, [inputs[0], h, *weights])[0], cell(x, h))


class Interleaved(nn.Module):
    """An SRU, whose gates alternate in the columns of its products."""

    states = 1

    def __init__(self, features, hidden):
        super().__init__()
        self.w, self.u = nn.Linear(features, 4 * hidden), nn.Parameter(torch.randn(hidden, 4 * hidden) / hidden)
        self.bias = nn.Parameter(torch.randn(hidden))

    def forward(self, x, h):
        both = self.w(x) + h @ self.u
        new, forget = both[:, 2:].sigmoid()[:, ::4], both.view(len(x), -1, 4).permute(2, 0, 1)[1]
        return torch.lerp(new, h, (forget + self.bias.repeat(len(x), 1)).sigmoid()) * both.view(len(x), -1, 4)[..., 3]


@pytest.mark.parametrize("compiled", [False, True])
def test_interleaved_gates_are_fused(compiled):
    torch.compiler.reset()
    layer, x, h, resets = problem(Interleaved, hidden=70, directions=1)
    run = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    assert_like_loop(layer, x, h, LENGTHS, resets, run)


class Solving(IndRNN):
    def forward(self, x, h):
        mixing = torch.linalg.inv(torch.diag(self.u) + self.u[:, None] / 9)
        return super().forward(x, h @ mixing[torch.arange(4, -1, -1)] / 9)


def test_weights_may_be_solved_for_and_indexed():
    layer, x, h, resets = problem(Solving, directions=1)
    assert_like_loop(layer, x, h, LENGTHS, resets)
    layer.cell.u.data.zero_()
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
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
@pytest.mark.thorough(but_every=2)
def test_compiles_whole_at_any_size(backend):
    torch.compiler.reset()
    layer, x, hx, resets = problem(LayerNormLSTM)
    run = torch.compile(layer, backend=backend, fullgraph=True, dynamic=True)
    assert_like_loop(layer, x, hx, torch.tensor(LENGTHS), resets, run)


def test_a_cell_that_is_not_fused_compiles_as_its_loop():
    torch.compiler.reset()
    layer, x, hx, resets = problem(applying(lambda z, h: z.sort(1).values), directions=1)
    with pytest.warns(UserWarning, match="sort"):
        run = torch.compile(layer, backend="aot_eager", fullgraph=True)
        assert_like_loop(layer, x, hx, torch.tensor(LENGTHS), resets, run)


def test_an_exported_program_runs_in_another_process_at_other_sizes(tmp_path):
    layer, x, hx, resets = problem(LayerNormLSTM)
    rows, steps = torch.export.Dim("rows"), torch.export.Dim("steps")
    shapes = {0: rows, 1: steps}, ({1: rows}, {1: rows}), {0: rows}, {0: rows, 1: steps}
    example = x, hx, torch.tensor(LENGTHS), resets
    for strict in (False, True):
        program = torch.export.export(layer, example, dynamic_shapes=shapes, strict=strict)
        assert [node.args[0] for node in program.graph.nodes if "opforge" in str(node.target)] == ["recurrent"]
        torch.export.save(program, tmp_path / f"{strict}.pt2")
    inputs = x[:3, :4].nan_to_num(), tuple([state[:, :3] for state in hx]), torch.tensor([4, 0, 2]), resets[:3, :4]
    torch.save((inputs, layer(*inputs)), tmp_path / "case.pt")
    script = """import torch, opforge.torch
inputs, expected = torch.load("case.pt")
for strict in (False, True):
    torch.testing.assert_close(torch.export.load(f"{strict}.pt2").module()(*inputs), expected)"""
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


def test_a_detached_value_stays_detached_in_higher_derivatives():
    layer, x, h, _ = problem(applying(lambda z, h: z * (z + h).detach()), directions=1)
    layer, x, h = layer.double(), x[:1].double().requires_grad_(), h[:, :1].double()

    def penalty_gradients(run):
        (slope,) = torch.autograd.grad(run(x, h)[0].sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *layer.parameters()])

    assert_close(*map(penalty_gradients, (layer, functools.partial(by_loop, [layer.cell]))))


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 0, 3)])
def test_empty_input(shape):
    x = torch.ones(shape, requires_grad=True)
    y, h = Recurrent(nn.GRUCell(3, 5), batch_first=True)(x)
    y.sum().backward()
    assert (y.shape, h.shape, x.grad.shape) == ((*shape[:2], 5), (1, shape[0], 5), shape)


@pytest.mark.parametrize(
    ("function", "error", "match"),
    [
        (lambda h, c: (h, c[:, :2]), of.ShapeError, r"changes hx\[1\] from float32\[2, 3\] to float32\[2, 2\]"),
        (lambda h, c: (h.double(), c), of.DTypeError, r"changes hx\[0\] from float32"),
        (lambda h, c: (h, (h, c, c)), of.ShapeError, r"must return \['hx\[0\]', 'hx\[1\]'\]"),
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
