"""`opforge.torch.Recurrent` against a float64 loop over the same modules. A warning, and so a fallback, is an error."""

import collections
import contextlib
import copy
import functools
import io
import random
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import opforge as of
from opforge.core.replay import replay
from opforge.kernels.cpu import launch
from opforge.torch import Recurrent
from opforge.torch.fusing import Signature, fuse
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


def writing(z, h):
    z[z < -1] = 0
    z[:, 0] = 0.25
    return z * ((z > 0) * (h > 0)) + h * z.new_tensor(0.3) + torch.tensor([1.0, 2, 3, 4, 5], device=z.device) / 9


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
    "rarer functions": total_of(
        *(lambda z: (z / 9).sinh() + (z / 9).cosh() + (z / 99).tan(), lambda z: (z.tanh() / 2).atanh()),
        *(lambda z: (z * z + 1).log2() - (z * z + 1).log10(), lambda z: (-z.abs()).exp2(), nn.Softshrink()),
        *(nn.Hardshrink(), lambda z: z.nan_to_num(0, 9, -9), lambda z: torch.mul(*torch.std_mean(z, 1, keepdim=True))),
    ),
    "writes and literals": writing,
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
    signature = Signature.of(0, x[None], [h[None]])
    mixing = [
        lambda m, h: h.T.reshape(h.shape),
        lambda m, h: h.reshape(2, -1).softmax(0).view_as(h),
        lambda m, h: h.T.flip(1).T,
        lambda m, h: (h.T @ m.w[:rows, :rows]).T,
        lambda m, h: torch.cat([h, -h])[1 : rows + 1],
    ]
    for form in [*ROW_WISE, *mixing]:
        cell = Products(3, 6, form)
        fused = fuse(cell, signature, rows)
        if form in mixing and rows > 1:
            assert "across the rows" in fused
            continue
        hoisted, weights = fused.translation.hoisted, fused.translation.weights_from(fused.leaves, x.device)
        inputs, *weights = hoisted.operands(x[None], weights, 0)
        assert_close(replay(hoisted.cell.graph, [inputs[0], h, *weights])[0], cell(x, h))


class Leaky(nn.Module):
    def forward(self, x, v):
        return v.mul_(0.5).add_(x.neg_())


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("hooked", [False, True])
def test_a_cell_may_write_to_its_arguments(steps, hooked):
    layer, x, v, seen = Recurrent(Leaky()), torch.ones(steps, 2, 3), torch.zeros(1, 2, 3), []
    if hooked:
        layer.cell.register_forward_pre_hook(lambda cell, arguments: seen.append(arguments[0].sum().item()))
    with pytest.warns(UserWarning, match="forward hook") if hooked and steps > 1 else contextlib.nullcontext():
        y, _ = layer(x, v)
    assert y[:, 0, 0].tolist() == [-1, -1.5, -1.75][:steps]
    assert (x == 1).all() and (v == 0).all() and seen == [6] * steps * hooked


class Keeping(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.kept = function, {"log": collections.deque(), "counts": types.SimpleNamespace(steps=0)}

    def forward(self, x, h):
        return self.function(self.kept, h + x)


def caching(kept, h):
    return h * kept.setdefault("twos", torch.full((3,), 2.0, device=h.device))


def counting(kept, h):
    kept["counts"].steps += 1
    return h * kept["counts"].steps


def logging(kept, h):
    kept["log"].append(h)
    return h * len(kept["log"])


@pytest.mark.parametrize(
    ("function", "expected"), [(caching, [2, 6, 14]), (counting, [1, 4, 15]), (logging, [1, 4, 15])]
)
def test_tracing_leaves_nothing_in_a_cells_containers(function, expected):
    layer, x, h = Recurrent(Keeping(function)), torch.ones(3, 2, 3), torch.zeros(1, 2, 3)
    with contextlib.nullcontext() if function is caching else pytest.warns(UserWarning, match="attribute 'kept'"):
        assert layer(x, h)[0][:, 0, 0].tolist() == expected
    assert not layer.cell(x[0], h[0]).is_meta


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_torchscript():
    layer, x, h, resets = problem(IndRNN)
    scripted = Recurrent(torch.jit.script(layer.cell), torch.jit.script(layer.reverse_cell), batch_first=True)
    for _ in range(4):
        assert_like_loop(layer, x, h, LENGTHS, resets, scripted)
    traced = torch.jit.trace(layer, (x[:1], h[:, :1]))
    assert_close(traced(x[:, :4].nan_to_num(), h), layer(x[:, :4].nan_to_num(), h))


def test_threads_may_share_a_cell_that_assigns_its_weight():
    layer, x, h, _ = problem(IndRNN, directions=1)
    prune.l1_unstructured(layer.cell, "w", 0.3)
    expected, interval = layer(x, h, LENGTHS), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as pool:
            assert_close(list(pool.map(lambda _: layer(x, h, LENGTHS), range(60))), [expected] * 60)
    finally:
        sys.setswitchinterval(interval)


def test_a_log_outside_the_module_gets_every_step():
    log = []
    layer, x, h, _ = problem(applying(lambda z, h: log.append(z) or z), directions=1)
    with pytest.warns(UserWarning, match="keeps one of its tensors"):
        layer(x, h, LENGTHS)
    assert sum(not z.is_meta for z in log) == 6


def test_checkpointing_and_offloading_see_only_real_tensors():
    (layer, x, h, resets), saved = problem(IndRNN), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.is_meta) or t, lambda t: t):
        layer(x, h, LENGTHS)
    assert saved and not any(saved)
    assert_like_loop(layer, x, h, LENGTHS, resets, functools.partial(checkpoint, layer, use_reentrant=False))


def test_a_cell_that_stops_its_recording_is_exported_as_its_loop():
    layer, x, h, _ = problem(applying(lambda z, h: functional.dropout(z, 1e-12)), directions=1)
    with pytest.warns(UserWarning, match="random numbers"):
        assert_close(torch.export.export(layer, (x[:1], h[:, :1])).module()(x[:1], h[:, :1]), layer(x[:1], h[:, :1]))


def test_an_assigned_column_is_fused_for_any_number_of_rows():
    layer, x, h, _ = problem(applying(writing), directions=1)
    assert fuse(layer.cell, Signature.of(0, x, [h]), None).translation.hoisted.per_row == 0


def test_the_first_of_equal_maxima_gets_the_gradient():
    layer = Recurrent(Returning(lambda h, c: (h.max(1, keepdim=True).values.expand_as(h), c)))
    h = torch.tensor([[[0.0, 1, 1], [2, torch.nan, 3]]], requires_grad=True)
    y, _ = layer(torch.ones(2, 2, 3), (h, h.detach()))
    assert y[0, 1].isnan().all() and torch.autograd.grad(y[0, 0].sum(), h)[0][0, 0].tolist() == [0, 3, 0]


def test_each_state_keeps_its_dtype():
    layer = Recurrent(Returning(lambda h, c: (c.half(), c / 3)))
    y, (h, c) = layer(torch.ones(2, 2, 3).half(), (torch.ones(1, 2, 3).half(), torch.ones(1, 2, 3)))
    assert y.dtype == h.dtype == torch.float16
    assert_close(c, torch.full((1, 2, 3), 1 / 9))


def test_rounding_on_purpose_is_kept():
    layer = Recurrent(Returning(lambda h, c: (h.bfloat16().float(), c)))
    with pytest.warns(UserWarning, match="rounds to torch.bfloat16"):
        y, _ = layer(torch.ones(2, 2, 3), (torch.full((1, 2, 3), 1.001),) * 2)
    assert (y == 1).all()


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
