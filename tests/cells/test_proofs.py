"""What must be fused although it looks as if it could not be, what must not, and the surroundings of a capture."""

import copy
import functools
import inspect
import os
import subprocess
import sys
import threading
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import opforge as of
from opforge.arrays.torch import internals
from opforge.torch import Recurrent
from opforge.torch.capture import aten, cache, proof
from tests.cells.checking import LENGTHS, assert_like_loop
from tests.cells.modules import plain_loop


class Cell(nn.Linear):
    def __init__(self, use, **attributes):
        super().__init__(4, 4)
        self.use = use
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x, h):
        return self.use(self, super().forward(x + h)).tanh()


def problem():
    torch.manual_seed(0)
    return torch.randn(6, 3, 4, requires_grad=True), torch.randn(1, 3, 4)


def assert_like_plain_loop(make, run=lambda layer, x, h: layer(x, h)[0]):
    """`make` gives twins."""
    (x, h), found = problem(), []
    for is_layer in (True, False):
        torch.manual_seed(1)
        cell = make()
        y = run(Recurrent(cell), x, h) if is_layer else plain_loop(cell, x, h[0])
        found.append([y, *torch.autograd.grad(y.sin().sum(), [x, cell.weight], materialize_grads=True)])
    assert_close(*found, rtol=1e-4, atol=1e-5)


@functools.lru_cache
def halves(n):
    return torch.full((n,), 0.5)


def caching(m, z):
    if not hasattr(m, "gain"):
        m.gain = torch.full((4,), 0.5)
    return z * m.gain


def masking(m, z):
    """One dropout mask for a sequence, drawn in its first step."""
    if m.mask is None:
        m.mask = functional.dropout(torch.ones(4), 0.5)
    return z * m.mask


def first_time(m, z):
    gain, m.gain = m.gain, 0.5
    return z * gain


def remembering_the_first(m, z):
    m.table.setdefault("first", z.detach())
    return z


class Settings:
    @functools.cached_property
    def gain(self):
        return torch.full((4,), 0.5)


def old_weight_norm():
    with warnings.catch_warnings(action="ignore"):
        return nn.utils.weight_norm(nn.Linear(4, 4))


FUSED = {
    "lru_cache": lambda: Cell(lambda m, z: z * halves(4)),
    "a cache": lambda: Cell(caching),
    "a cache in a dict": lambda: Cell(lambda m, z: z * m.table.setdefault(4, m.bias.sigmoid()), table={}),
    "another first step": lambda: Cell(first_time, gain=0.3),
    "a mask": lambda: Cell(masking, mask=None),
    "cached_property": lambda: Cell(lambda m, z: z * m.settings.gain, settings=Settings()),
    "a lazy module": lambda: Cell(lambda m, z: m.lazy(z), lazy=nn.LazyLinear(4)),
    "weight_norm": lambda: Cell(lambda m, z: m.normed(z), normed=old_weight_norm()),
    "checkpoint": lambda: Cell(lambda m, z: checkpoint(torch.mul, z, 0.3, use_reentrant=False)),
    "NumPy's numbers": lambda: Cell(
        lambda m, z: z[:, : m.n].view(-1, np.prod(z.shape[1:])) / np.sqrt(3), n=np.int64(4)
    ),
    "Variable": lambda: Cell(lambda m, z: z * torch.autograd.Variable(halves(4))),
    "one step of a GRU": lambda: Cell(lambda m, z: m.gru(z[None])[0][0], gru=nn.GRU(4, 4)),
    "a test of the rows": lambda: Cell(lambda m, z: z * m.mask if len(m.mask) == len(z) else z, mask=torch.rand(3, 4)),
}


@pytest.mark.parametrize("name", FUSED)
def test_these_are_fused(name):
    assert_like_plain_loop(FUSED[name])


@pytest.mark.parametrize(
    "name", ["a cache", "a cache in a dict", "another first step", "weight_norm", "a test of the rows"]
)
def test_these_are_fused_when_compiled(name):
    torch.compiler.reset()
    compiled = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
    assert_like_plain_loop(FUSED[name], lambda layer, x, h: compiled(layer)(x, h)[0])


@pytest.mark.parametrize("name", ["a cache", "a lazy module"])
def test_a_first_step_of_its_own_may_be_checkpointed(name):
    assert_like_plain_loop(FUSED[name], lambda layer, x, h: checkpoint(layer, x, h, use_reentrant=False)[0])


def test_a_cell_that_fills_a_cache_is_compiled_and_exported_whole():
    torch.compiler.reset()
    (x, h), lengths, steps = problem(), torch.tensor([4, 0, 2]), torch.export.Dim("steps")
    layer = Recurrent(Cell(caching))
    compiled = torch.compile(copy.deepcopy(layer), backend="aot_eager", fullgraph=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*assigned during export")
        program = torch.export.export(copy.deepcopy(layer), (x, h, lengths), dynamic_shapes=({0: steps}, None, None))
    assert_close(
        [compiled(x, h, lengths), program.module()(x[:4], h, lengths)], [layer(x, h, lengths), layer(x[:4], h, lengths)]
    )


def test_what_a_first_step_keeps_is_that_of_the_real_first_step():
    layer, (x, h) = Recurrent(*[Cell(remembering_the_first, table={}) for _ in range(2)]), problem()
    layer(x, torch.cat([h, -h]))
    assert_close(layer.reverse_cell.table["first"], nn.Linear.forward(layer.reverse_cell, x[-1] - h[0]))


def test_a_first_step_of_its_own_keeps_the_rules_for_lengths_and_resets():
    torch.manual_seed(0)
    cells = [Cell(remembering_the_first, table={}) for _ in range(2)]
    layer, x, h = Recurrent(*cells, batch_first=True), torch.randn(5, 7, 4), torch.randn(2, 5, 4)
    resets = torch.rand(5, 7) < 0.3
    resets[0, 5] = True
    assert_like_loop(layer, x, h, LENGTHS, resets)


def test_an_assigned_weight_is_left_as_the_loop_leaves_it():
    layer, (x, h) = Recurrent(FUSED["weight_norm"]()), problem()
    for _ in range(2):
        layer.cell.normed.weight_g.data.mul_(2)
        layer(x, h)
        assert_close(layer.cell.normed.weight.norm(dim=1), layer.cell.normed.weight_g[:, 0])


@torch.library.custom_op("tests::round", mutates_args=())
def to_quarters(x: torch.Tensor) -> torch.Tensor:
    return (x * 4).round() / 4


to_quarters.register_fake(torch.empty_like)


class Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        ctx.mark_dirty(z)
        return z

    @staticmethod
    def backward(ctx, g):
        return g.clamp(-0.01, 0.01)


def binarised(m, z):
    z.data = z.data.sign()
    return z


@functools.lru_cache
def first_bias(m):
    return m.bias.detach().clone()


LOCAL = threading.local()
LOCAL.gain = 0.5
REFUSED = {
    "tests::round": lambda m, z: z + (to_quarters(z.detach()) - z).detach(),
    "bits of a tensor": lambda m, z: z + (z.detach().view(torch.int32) + (1 << 23)).view(torch.float32),
    "rounds to torch.bfloat16": lambda m, z: torch.empty_like(z, dtype=torch.bfloat16).copy_(z).float(),
    "autograd|cannot be traced": lambda m, z: Clip.apply(z),
    "to change a tensor|cannot be traced|uses": binarised,
    "linalg": lambda m, z: torch.linalg.matrix_exp(z.view(-1, 2, 2)).flatten(1),
    "lru_cache": lambda m, z: z * first_bias(m),
    "threading.local": lambda m, z: z * getattr(LOCAL, "gain", 1.0),
    "random numbers": lambda m, z: z * (np.random.rand() < 2),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_these_run_as_written_and_the_warning_has_their_line(cause):
    with pytest.warns(UserWarning, match=f"is not fused.*({cause}).*To fuse it, ") as caught:
        assert_like_plain_loop(lambda: Cell(REFUSED[cause]))
    (warning,), (lines, first) = caught, inspect.getsourcelines(REFUSED[cause])
    assert warning.filename == __file__
    assert any(f"({__file__}:{first + offset})" in str(warning.message) for offset in range(len(lines)))


def test_a_wrong_translation_is_caught_by_a_real_step(monkeypatch):
    monkeypatch.setitem(aten.RULES, "tan", lambda x: of.ops.stop_gradient(of.ops.tan(x)))
    with pytest.warns(UserWarning, match="a real step gives other results"):
        assert_like_plain_loop(lambda: Cell(lambda m, z: (z / 9).tan()))


@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize("use", [lambda m, z: z, lambda m, z: z * (2 if torch.is_autocast_enabled("cpu") else 1)])
@pytest.mark.filterwarnings("ignore:.* is not fused")
def test_autocast(use, steps):
    cell, (x, h) = Cell(use), problem()
    with torch.autocast("cpu", torch.bfloat16):
        y, final = Recurrent(cell)(x[:steps], h)
        assert y.dtype == final.dtype == torch.float32
        assert_close(y, plain_loop(cell, x[:steps], h[0]).float(), rtol=0, atol=0.05)


def test_a_mode_of_ones_own_sees_every_call():
    class Sines(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            return (torch.sin if function is torch.Tensor.tanh else function)(*arguments, **(keywords or {}))

    with Sines(), pytest.warns(UserWarning, match="a mode"):
        assert_like_plain_loop(lambda: Cell(lambda m, z: z))


@pytest.mark.parametrize("with_lengths", [False, True])
def test_a_step_with_an_effect_is_right_when_compiled(with_lengths):
    def counting(m, z):
        m.count += 1
        return z / m.count

    torch.compiler.reset()
    layer, (x, h), lengths = (
        Recurrent(Cell(counting, count=0)),
        problem(),
        torch.tensor([4, 1, 3]) if with_lengths else None,
    )
    twin, compiled = copy.deepcopy(layer), torch.compile(layer, backend="aot_eager", fullgraph=not with_lengths)
    with pytest.warns(UserWarning, match="its attribute .*count'"):
        for steps in (5, 4):
            assert_close(compiled(x[:steps], h, lengths), twin(x[:steps], h, lengths))
    assert layer.cell.count == twin.cell.count == (8 if with_lengths else 9)


def test_a_loop_with_lengths_compiles_for_a_second_number_of_steps():
    torch.compiler.reset()
    layer, (x, h), lengths = Recurrent(Cell(lambda m, z: z.sort(1).values)), problem(), torch.tensor([3, 1, 2])
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    with pytest.warns(UserWarning, match="sort"):
        for steps in (3, 4):
            assert_close(compiled(x[:steps], h, lengths), layer(x[:steps], h, lengths))


def test_a_counter_is_not_traced_again_on_every_call(monkeypatch):
    def counting(m, z):
        m.log.append(len(m.log))
        return z / len(m.log)

    layer, (x, h) = Recurrent(Cell(counting, log=[])), problem()
    with pytest.warns(UserWarning, match="its attribute 'log'"):
        layer(x, h)
    monkeypatch.setattr(cache, "trace", lambda *arguments: pytest.fail("it was traced again"))
    layer(x, h)
    assert layer.cell.log == list(range(12))


@pytest.mark.parametrize("used", [0, 1])
def test_a_state_that_the_loss_does_not_use_adds_nothing(used):
    class Travelling(nn.Linear):
        def forward(self, x, state):
            new = torch.where(x[:, :1] > 0, super().forward(x + state[used]).tanh(), state[used])
            distance = state[1 - used] * 1e30 + (new - state[used]).square().sqrt()
            return (distance, new) if used else (new, distance)

    cell, (x, h) = Travelling(4, 4), problem()
    state, (_, final) = (h[0], h[0]), Recurrent(cell)(x, (h, h))
    for x_t in x:
        state = cell(x_t, state)
    assert_close(*[torch.autograd.grad(last[used].sum(), [x, cell.weight]) for last in (final, state)])
    assert not final[1 - used].isfinite().any()


def test_ties_and_bounds_in_a_kernel():
    class Tied(nn.Module):
        def forward(self, x, h):
            top = torch.stack([x, h, x * 2, -h], 1).amax(1) + (x + h).clamp(min=0) + x.clamp(max=h)
            return top + torch.lerp(x + 1e4, h + 1e-4, x + 1) * 1e4 - 1

    x, h = torch.zeros(3, 2, 4, requires_grad=True), torch.zeros(1, 2, 4, requires_grad=True)
    ys = Recurrent(Tied())(x[:2], h)[0][0], Tied()(x[0], h[0])
    assert_close(*[[y, *torch.autograd.grad(y.sum(), [x, h])] for y in ys])


def test_an_edit_by_another_thread_during_a_trace_is_kept_and_takes_effect(monkeypatch):
    layer, (x, h), translate = (
        Recurrent(Cell(lambda m, z: z * (0.3 if m.training else 0.7))),
        problem(),
        proof.translate,
    )
    with monkeypatch.context() as patch:
        patch.setattr(proof, "translate", lambda *given: layer.eval() and translate(*given))
        layer(x, h)
    assert not layer.cell.training
    assert_close(layer(x, h)[0], plain_loop(layer.cell, x, h[0]))


def test_a_pytorch_that_has_moved_dynamos_names_runs_the_loop(monkeypatch):
    monkeypatch.setattr(internals, "compile_frame", None, raising=False)
    with pytest.warns(UserWarning, match="its capture fails on PyTorch"):
        assert_like_plain_loop(lambda: type("New", (Cell,), {})(lambda m, z: z))


def test_nested_tensors_are_refused():
    rows = torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(3, 4)], layout=torch.jagged)
    with pytest.raises(of.DTypeError, match="padded tensor"):
        Recurrent(nn.GRUCell(4, 3), batch_first=True)(rows)


SURROUNDINGS = """
import os, signal, sys, threading, time, torch
from opforge.torch import GRU, Recurrent
GRU(4, 4)(torch.ones(2, 1, 4))
assert "torch._dynamo" not in sys.modules
x, call = torch.randn(5, 3, 4), torch.nn.Module.__call__
signal.signal(signal.SIGALRM, signal.default_int_handler)

# Ctrl-C during the import of Dynamo, during traces, and during warm calls.
for width, delay in enumerate([0.3, 0.02, 0.05, 0.1], 1):
    layer = Recurrent(torch.nn.GRUCell(4, width))
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        for _ in range(20000):
            layer(x)
    except KeyboardInterrupt:
        pass
    signal.setitimer(signal.ITIMER_REAL, 0)
    assert type(torch.ones(2) + 1) is torch.Tensor and torch.is_grad_enabled() and torch.nn.Module.__call__ is call
    torch.testing.assert_close(layer(x)[0][0], layer.cell(x[0]))

# A fork while another thread traces.
thread = threading.Thread(target=Recurrent(torch.nn.GRUCell(4, 7)), args=(x,))
thread.start()
time.sleep(0.03)
if not (child := os.fork()):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(60)
    Recurrent(torch.nn.GRUCell(4, 8))(x)
    os._exit(0)
thread.join()
assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork and timers")
def test_a_capture_survives_ctrl_c_and_fork():
    subprocess.run([sys.executable, "-c", SURROUNDINGS], check=True, env={**os.environ, "OMP_NUM_THREADS": "1"})


SHORT_THREADS = """
import threading, torch
import opforge.torch.capture.own_trace

def use(size):
    opforge.torch.Recurrent(torch.nn.GRUCell(2, size))(torch.ones(3, 2, 2))

for size in range(2, 5):
    (thread := threading.Thread(target=use, args=(size,))).start()
    thread.join()
use(5)
"""


def test_traces_outlive_the_thread_that_asked_for_the_first():
    # Freed memory is overwritten, so that a use of it crashes.
    subprocess.run([sys.executable, "-c", SHORT_THREADS], check=True, env={**os.environ, "MALLOC_PERTURB_": "165"})


def test_a_trace_leaves_other_threads_warnings_alone(monkeypatch):
    layer, (x, h), translate = Recurrent(Cell(lambda m, z: z * 0.35)), problem(), proof.translate
    monkeypatch.setattr(proof, "translate", lambda *given: warnings.warn("mine", stacklevel=1) or translate(*given))
    with pytest.warns(UserWarning, match="mine"):
        layer(x, h)
