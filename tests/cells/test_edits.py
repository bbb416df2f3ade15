"""A proof is kept between calls, so whatever a user changes between them must end it, or reach the kernel as data."""

import collections
import copy
import dataclasses
import enum
import functools
import gc
import math
import os
import sys
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close

import opforge as of
from opforge.torch import Recurrent
from opforge.torch.capture import cache
from tests.cells.modules import plain_loop

GAIN, EPOCH = 0.5, 1


def shifted(z, by=0.25, *, times=1.5):
    return (z + by) * times


def or_zero(read):
    try:
        return read()
    except (AttributeError, KeyError):
        return 0


class Kind(enum.Enum):
    SOFT, HARD = 0.5, 0.75


@dataclasses.dataclass
class Settings:
    leak: float = 0.5


class Helper:
    gain = 0.5

    def scaled(self, z):
        return z * self.gain

    @property
    def offset(self):
        return 0.125

    @staticmethod
    def squashed(z):
        return z.tanh()


class Base(nn.Module):
    def forward(self, x, h):
        return self.linear(x) + h


class Cell(Base):
    """It reads Python values in as many ways as we could think of."""

    def __init__(self):
        super().__init__()
        rate = 0.75
        self.linear, self.parts = nn.Linear(3, 3), nn.Sequential(nn.Tanh())
        self.methods, self.function, self.closure = [torch.Tensor.tanh], torch.sin, lambda z: z * rate
        self.partial, self.helper = functools.partial(functional.leaky_relu, negative_slope=0.25), Helper()
        self.settings, self.kind, self.table, self.rates = Settings(), Kind.SOFT, {"a": 0.5}, [0.5, 0.25]
        self.space, self.queue, self.flags = types.SimpleNamespace(rate=0.5), collections.deque([0.5]), {"on"}
        self.array, self.scalar, self.optional = np.full(3, 0.5, np.float32), np.float64(0.5), None
        self.register_buffer("decay", torch.full((3,), 0.5))

    def mixed(self, z):
        return z * 0.75

    def forward(self, x, h):
        z = self.closure(self.function(self.methods[0](self.parts(super().forward(x, h)))))
        z = self.helper.squashed(self.helper.scaled(self.mixed(self.partial(z)))) + self.helper.offset
        numbers = self.settings.leak + self.kind.value + self.table.get("a") + self.table.get("b", 0) + sum(self.rates)
        numbers += (
            or_zero(lambda: self.table["c"]) + or_zero(lambda: self.helper.late) + int(os.getenv("CELL_GAIN", "0"))
        )
        numbers += self.space.rate + self.queue[0] + ("on" in self.flags) + GAIN + EPOCH + getattr(self, "extra", 0)
        z = (
            shifted(z)
            * numbers
            * self.decay
            * torch.as_tensor(self.array)
            * self.scalar
            * (0.5 if self.training else 1)
        )
        return functional.softsign(z if self.optional is None else z + self.optional)


class Doubled(nn.Module):
    def forward(self, weight):
        return weight * 2


def halved(module, arguments, result):
    return result * 0.5


ENDS = []
THIS = sys.modules[__name__]
EDITS = {
    "method of tensors": lambda cell, patch: setattr(cell, "methods", [torch.Tensor.sigmoid]),
    "function": lambda cell, patch: setattr(cell, "function", torch.cos),
    "closure": lambda cell, patch: setattr(cell.closure.__closure__[0], "cell_contents", 0.3),
    "partial": lambda cell, patch: setattr(cell, "partial", functools.partial(functional.leaky_relu, negative_slope=3)),
    "method of the class": lambda cell, patch: patch(Cell, "mixed", lambda self, z: -z),
    "method of the object": lambda cell, patch: setattr(cell, "mixed", lambda z: -z),
    "forward of the class": lambda cell, patch: patch(Cell, "forward", lambda self, x, h: self.linear(x + h)),
    "forward of the base": lambda cell, patch: patch(Base, "forward", lambda self, x, h: self.linear(x - h)),
    "forward of a part": lambda cell, patch: setattr(cell.linear, "forward", torch.sin),
    "forward of PyTorch's class": lambda cell, patch: patch(nn.Tanh, "forward", lambda self, z: z.sin()),
    "PyTorch's function": lambda cell, patch: patch(functional, "softsign", torch.sin),
    "helper's method": lambda cell, patch: patch(Helper, "scaled", lambda self, z: -z),
    "helper's class attribute": lambda cell, patch: patch(Helper, "gain", 0.3),
    "helper's own attribute": lambda cell, patch: setattr(cell.helper, "gain", 0.3),
    "property": lambda cell, patch: patch(Helper, "offset", property(lambda self: 0.3)),
    "static method": lambda cell, patch: patch(Helper, "squashed", staticmethod(torch.sin)),
    "global function": lambda cell, patch: patch(THIS, "shifted", lambda z: -z),
    "global numbers": lambda cell, patch: (patch(THIS, "GAIN", 0.3), patch(THIS, "EPOCH", 2)),
    "defaults": lambda cell, patch: patch(shifted, "__defaults__", (0.3,)),
    "keyword defaults": lambda cell, patch: patch(shifted, "__kwdefaults__", {"times": 0.3}),
    "dataclass": lambda cell, patch: setattr(cell.settings, "leak", 0.3),
    "enum": lambda cell, patch: setattr(cell, "kind", Kind.HARD),
    "new key": lambda cell, patch: cell.table.update(b=0.3),
    "list": lambda cell, patch: cell.rates.append(0.3),
    "namespace": lambda cell, patch: setattr(cell.space, "rate", 0.3),
    "deque": lambda cell, patch: cell.queue.appendleft(0.3),
    "set": lambda cell, patch: cell.flags.clear(),
    "new attribute": lambda cell, patch: setattr(cell, "extra", 0.3),
    "NumPy's values": lambda cell, patch: (cell.array.fill(0.3), setattr(cell, "scalar", np.float64(0.3))),
    "None": lambda cell, patch: setattr(cell, "optional", torch.ones(3)),
    "mode": lambda cell, patch: cell.eval(),
    "buffer's shape": lambda cell, patch: setattr(cell.decay, "data", torch.full((4, 3), 0.3).triu()),
    "part": lambda cell, patch: cell.parts.append(nn.Sigmoid()),
    "hook": lambda cell, patch: cell.linear.register_forward_hook(halved),
    "hook before": lambda cell, patch: cell.register_forward_pre_hook(lambda module, given: (-given[0], given[1])),
    "backward hook": lambda cell, patch: cell.parts.register_full_backward_hook(lambda m, g, _: (g[0] * 0.5,)),
    "global hook": lambda cell, patch: ENDS.append(nn.modules.module.register_module_forward_hook(halved).remove),
    "key that was missing": lambda cell, patch: cell.table.update(c=0.3),
    "attribute that was missing": lambda cell, patch: setattr(cell.helper, "late", 0.3),
    "environment": lambda cell, patch: (
        os.environ.update(CELL_GAIN="3"),
        ENDS.append(lambda: os.environ.pop("CELL_GAIN")),
    ),
    "pruning": lambda cell, patch: prune.l1_unstructured(cell.linear, "weight", 0.5),
    "parametrization": lambda cell, patch: parametrize.register_parametrization(cell.linear, "weight", Doubled()),
}


def problem(rows=4):
    torch.manual_seed(0)
    return torch.randn(5, rows, 3, requires_grad=True), torch.randn(1, rows, 3)


def with_gradient(y, x):
    return y, torch.autograd.grad(y.sin().sum(), x)[0]


@pytest.fixture(autouse=True)
def undoing():
    yield
    while ENDS:
        ENDS.pop()()


@pytest.fixture
def traces(monkeypatch):
    found, trace = [], cache.trace
    monkeypatch.setattr(cache, "trace", lambda *arguments: found.append(None) or trace(*arguments))
    return found


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_takes_effect(name, monkeypatch):
    layer, (x, h) = Recurrent(Cell()), problem()
    before = with_gradient(layer(x, h)[0], x)
    EDITS[name](layer.cell, monkeypatch.setattr)
    expected = with_gradient(plain_loop(layer.cell, x, h[0]), x)
    assert not torch.allclose(before[1], expected[1], atol=1e-5)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore" if name == "backward hook" else "error", ".* is not fused")
        # A hook for all modules is the layer's too.
        assert_close(with_gradient(layer.forward(x, h)[0], x), expected)


class Scheduled(nn.Linear):
    def __init__(self, use):
        super().__init__(3, 3)
        self.use, self.value = use, None

    def forward(self, x, h):
        return self.use(super().forward(x) + h, self.value, self).tanh()


USES = {
    "temperature": (lambda z, t, _: z / t, lambda k: 3 * 0.9**k),
    "NumPy's scalar": (lambda z, t, _: z / t, lambda k: np.exp(-0.1 * k)),
    "NumPy's function": (lambda z, t, _: z * np.exp(-1 / t) if t > 0 else z, lambda k: np.float64(2 + k)),
    "NumPy's function as a float": (lambda z, t, _: z * float(np.exp(-1 / t)), lambda k: 2.0 + k),
    "arithmetic": (lambda z, t, _: z * (1 - max(t, 0.1) ** 2) + min(t, 5.0), lambda k: 0.9 ** (k + 1)),
    "math": (lambda z, t, _: z * math.exp(-1 / t) * math.sqrt(t) + math.log(t) * math.cos(t), lambda k: 2.0 + k),
    "count of epochs": (lambda z, n, _: z / (1 + 0.1 * n), lambda k: k + 2),
    "global count": (lambda z, n, _: z / EPOCH, lambda k: setattr(THIS, "EPOCH", k + 2)),
    "slope": (lambda z, t, _: functional.leaky_relu(z, t), lambda k: 0.9 ** (k + 1)),
    "bound": (lambda z, t, _: torch.where(z > t, t, z.clamp(min=-t)), lambda k: 0.9 ** (k + 1)),
    "blend": (lambda z, t, _: torch.add(z.lerp(z.sin(), t), torch.full_like(z, t), alpha=t), lambda k: 0.9 ** (k + 1)),
    "on weights": (lambda z, t, cell: z @ (cell.weight / t).softmax(0), lambda k: 0.9 ** (k + 1)),
    "tensor": (lambda z, t, _: z * torch.tensor(t), lambda k: 0.9 ** (k + 1)),
}


@pytest.mark.parametrize("name", USES)
def test_a_number_that_keeps_changing_becomes_data(name, traces, monkeypatch):
    monkeypatch.setattr(THIS, "EPOCH", 1)
    (use, schedule), (x, h) = USES[name], problem()
    layer = Recurrent(Scheduled(use))
    for k in range(8):
        layer.cell.value = schedule(k)
        assert_close(with_gradient(layer(x, h)[0], x), with_gradient(plain_loop(layer.cell, x, h[0]), x))
    assert len(traces) <= 2


@pytest.mark.parametrize("name", ["temperature", "NumPy's scalar", "arithmetic", "count of epochs"])
def test_a_changing_number_takes_effect_when_compiled(name):
    torch.compiler.reset()
    (use, schedule), (x, h) = USES[name], problem()
    layer = Recurrent(Scheduled(use))
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for k in range(4):
        layer.cell.value = schedule(k)
        assert_close(with_gradient(compiled(x, h)[0], x), with_gradient(plain_loop(layer.cell, x, h[0]), x))


def test_what_compiled_code_assigns_before_the_layer_takes_effect():
    torch.compiler.reset()
    layer, (x, h) = Recurrent(Scheduled(lambda z, t, _: z * t[0] * t[1])), problem()
    layer.cell.value = 1.0, torch.ones(())

    @torch.compile(backend="aot_eager", fullgraph=True)
    def model(x):
        layer.cell.value = 0.25, x[0].sigmoid()
        return layer(x, h)[0]

    found = with_gradient(model(x), x)
    layer.cell.value = 0.25, x[0].sigmoid()
    assert_close(found, with_gradient(plain_loop(layer.cell, x, h[0]), x))


def test_new_sizes_masks_and_copies_need_no_new_trace(traces):
    layer = Recurrent(type("Masked", (Scheduled,), {})(lambda z, mask, _: z * mask))
    for rows in (4, 6, 3, 9, 2, 7):
        layer, (x, h) = copy.deepcopy(layer) if rows % 3 == 0 and rows != 6 else layer, problem(rows)
        layer.cell.value = torch.rand(rows, 3)
        assert_close(layer(x[: rows + 1], h)[0], plain_loop(layer.cell, x[: rows + 1], h[0]))
    assert len(traces) == 2


def test_a_value_that_cannot_become_data_stops_being_traced(traces, monkeypatch):
    monkeypatch.setattr(cache, "_FREE_TRACES", 2)
    layer, (x, h) = Recurrent(Scheduled(lambda z, text, _: z / len(text + "."))), problem()
    with pytest.warns(UserWarning, match="keeps changing"):
        for k in range(6):
            layer.cell.value = "a" * k
            assert_close(layer(x, h)[0], plain_loop(layer.cell, x, h[0]))
    assert len(traces) == 2


def test_a_cell_is_fused_again_once_its_obstacle_is_gone():
    layer, (x, h), log = Recurrent(Scheduled(lambda z, t, _: z)), problem(), []
    hook = layer.cell.register_forward_hook(lambda *arguments: log.append(arguments[2]))
    assert "Not fused" in of.explain_cell(layer, x, h)
    hook.remove()
    assert "Not fused" not in of.explain_cell(layer, x, h)


def test_a_proof_keeps_no_cell_alive():
    layer, (x, h) = Recurrent(Scheduled(lambda z, t, _: z * 0.3)), problem()
    layer(x, h)
    references = [weakref.ref(item) for item in (layer.cell, layer.cell.weight, x)]
    del layer, x
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
