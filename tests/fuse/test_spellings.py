"""The ways in which people write a loop over time."""

import collections
import dataclasses
import functools
import math

import pytest
import torch
from torch import nn

from tests.fuse.comparing import assert_fused, sequence

# Dynamo instantiates one itself.
pytestmark = pytest.mark.filterwarnings("ignore:.*autograd.function.Function.> should not be instantiated")

CASES = []
Pair = collections.namedtuple("Pair", "first second")
SCALE = torch.tensor([0.5, 0.25, 0.75], dtype=torch.float64)


@dataclasses.dataclass
class Belief:
    mean: torch.Tensor
    spread: torch.Tensor
    name: str = "belief"


def case(target=None, **options):
    if target is None:
        return functools.partial(case, **options)
    CASES.append(pytest.param(target, options, id=target.__name__))
    return target


@case
def from_the_middle(x):
    h = x[0]
    for t in range(3, len(x) - 1):
        h = 0.5 * h + x[t + 1] * x[t - 1]
    return h


@case
def backwards_in_twos(x):
    h, ys = x[0], []
    for t in range(len(x) - 1, 0, -2):
        h = torch.tanh(h + x[t] - x[len(x) - 1 - t])
        ys.append(h)
    return torch.stack(ys[::-1])


@case
def wrapping_around(x):
    ys = []
    for t in range(len(x)):
        ys.append(x[t - 1] * x[-1 - t])
    return torch.stack(ys, dim=-1)


@case
def pieces(x):
    h, ys = 0, []
    for piece in x.split(3):
        h = 0.5 * h + piece.mean(0)
        ys += [piece * h]
    return torch.cat(ys)


@case
def chunks_named_before(x):
    h, ys, parts = x[0], [], x.transpose(0, 1).chunk(len(x), dim=1)
    for t in range(len(parts)):
        h = h.sin() + parts[t].squeeze(1)
        ys.extend([h[:, None]])
    return torch.cat(ys, 1)


@case
def windows(x):
    h = x[0]
    for t in range(len(x) - 3):
        h = 0.5 * h + (x[t : t + 3] * SCALE[:, None, None]).sum(0) + x.narrow(0, t, 1)[0] + x.select(0, t)
    return h


@case
def uneven_indices(x):
    h = x[0]
    for t in range(len(x)):
        h = 0.5 * h + x[t // 2] * SCALE[t % 3] + x[min(t + 1, len(x) - 1)]
    return h


@case
def zipped_and_counted(x):
    h, ys = x[0], []
    for t, (a, b) in enumerate(zip(x[1:], reversed(torch.unbind(x, dim=0)), strict=False), start=1):
        h = h + (a * b - h) / t + math.sin(0.1 * t) * 0.9**t
        ys.append(h)
    return ys, t, a


@case
def reversed_pairs(x):
    h, ys = 0.0, []
    for a, b in reversed(list(zip(x, x.cos(), strict=True))):
        h = a + b * h
        ys.insert(0, h)
    return torch.stack(ys)


@case(loops=2)
def an_earlier_list(x):
    h, ys = x[0], [x[0]]
    for a in x:
        h = torch.tanh(h + a)
        ys.append(h)
    g, zs = 0, []
    for y in reversed(ys):
        g = 0.5 * g + y
        zs.append(g)
    zs.reverse()
    return torch.stack(zs), ys[-1], len(ys)


@case(loops=2)
def an_earlier_list_by_index(x):
    ys, total = [], 0
    for a in x:
        ys.append(a.sin())
    for t in range(1, len(ys)):
        total += (ys[t] * ys[t - 1]).sum()
    return total


@case
def layers_outside(x):
    inputs = x.unbind()
    for scale in SCALE[:2]:
        h, outputs = torch.zeros_like(x[0]), []
        for a in inputs:
            h = torch.tanh(scale * h + a)
            outputs.append(h)
        inputs = outputs
    return torch.stack(inputs)


@case
def layers_inside(x):
    states, log = [torch.zeros_like(x[0]) for _ in range(3)], [[] for _ in range(3)]
    for a in x:
        for layer in range(3):
            a = states[layer] = torch.tanh(SCALE[layer] * states[layer] + a)
            log[layer].append(a)
    return [torch.stack(own) for own in log], states


@case
def the_last_of_a_list(x):
    ys = [x[0], x[1]]
    for a in x:
        ys.append(0.5 * ys[-1] - 0.25 * ys[-2] + a)
    return torch.stack(ys[2:], 1), sum(ys)


@case
def a_list_by_the_number(x):
    ys = [x[0]]
    for t in range(len(x)):
        ys.append(0.5 * ys[t] + x[t])
    return torch.stack(ys)


@case
def several_for_each_step(x):
    ys, pairs, times = [], [], []
    for t, a in enumerate(x):
        ys += [a, a.exp()]
        pairs.append((a, {"twice": 2 * a}))
        times.append(0.5 * t)
    return torch.stack(ys), pairs, times


@case(spare=3)
def branches_on_the_number(x):
    ys = []
    for t in range(len(x)):
        if t == 0:
            h = x[t]
        elif t < len(x) // 2:
            h = 0.5 * h + x[t]
        else:
            h = torch.tanh(h) * x[t]
        if t == len(x) - 1:
            continue
        ys.append(h)
    return h, torch.stack(ys) if ys else None


@case
def after_a_warm_up(x):
    h, ys = x[0], []
    for t in range(len(x)):
        h = 0.5 * h + x[t]
        if t >= 5:
            ys.append(h)
    return ys


@case(spare=4)
def every_third(x):
    h, ys = x[0], []
    for t in range(len(x)):
        h = 0.5 * h + x[t]
        if t % 3 == 2:
            ys.append(h)
            h = -h
    return torch.stack(ys), h


@case(spare=3, lengths=(40, 40, 330))
def truncated(x):
    h = x[0]
    for t, a in enumerate(x):
        h = 0.9 * (h.detach() if t % 150 == 20 else h) + a
    return h


@case(spare=4)
def a_break_on_the_number(x):
    h = x[0]
    for t, a in enumerate(x):
        if t > len(x) - 4:
            break
        h = 0.5 * h + a
    else:
        h = None
    return h, t


@case(spare=4)
def at_a_few_steps(x):
    h, ys = x[0], []
    for t in range(len(x)):
        h = torch.tanh(h + x[t])
        if t in (5, 30):
            ys.append(h)
    return h, ys


@case(make=lambda steps: [sequence(steps, 2, 40), sequence(40, 40)])
def a_product_that_is_an_output(x, weight):
    h, ys = x[0], []
    for a in x:
        ys.append(h @ weight)
        h = torch.tanh(0.1 * ys[-1] + a)
    return torch.stack(ys)


@case
def none_at_first(x):
    state = None
    for a in x:
        state = Pair(a, a) if state is None else Pair(state.second * 0.5, state.first + a)
    return state


@case
def a_shape_that_broadcasts(x):
    h = x.new_zeros(1, 3)
    for a in x:
        h = torch.tanh(h) + a
    return h


@case
def a_dataclass(x):
    belief = Belief(x[0], x[0].exp())
    for a in x:
        belief = Belief(belief.mean + (a - belief.mean) / (1 + belief.spread), 0.5 * belief.spread + 0.1)
    return belief.mean, belief.spread


@case
def a_dict_changed_in_place(x):
    def update(state, a):
        state["slow"], state["fast"] = 0.9 * state["slow"] + state["fast"], a
        return state

    state = first = {"slow": x[0], "fast": x[0], "size": 3}
    for a in x:
        state = update(state, a)
    return state, first is state


@case
def a_queue(x):
    recent, ys = collections.deque([x[0]] * 3, maxlen=3), []
    for a in x:
        recent.append(a + 0.5 * recent[0])
        ys.append(sum(recent))
    return torch.stack(ys)


@case
def counters(x):
    count, place, h = 0, len(x), x[0]
    for _ in range(len(x)):
        count += 1
        place -= 1
        h = h + (x[place] - h) / count
    return h, count, place


@case
def python_floats(x):
    total, discount, time = 0, 1.0, 0.0
    for a in x:
        total = total + discount * a + time * a
        discount *= 0.9
        time += 0.1
    return total, discount, time


@case
def a_running_sum_in_place(x):
    total = first = torch.zeros_like(x[0])
    other = torch.zeros_like(x[0])
    for a in x:
        total += a
        other.add_(a.sin(), alpha=0.5)
    return total, first, other


@case
def in_place_then_anew(x):
    h = first = x[0].clone()
    for a in x:
        h += a
        h = 0.5 * h
    return h, first


@case(trains=False)
def a_recurrence_in_its_output(x):
    out = torch.ones_like(x).transpose(0, 1)
    for t in range(2, len(x)):
        out[:, t] = out[:, t - 1] * x[t] - 0.5 * out[:, t - 2] + out[:, t]
    return out


@case
def returns_in_their_output(x):
    out = x.new_zeros(len(x) + 1, 2, 3)
    for t in reversed(range(len(x))):
        out[t] = x[t] + 0.9 * out[t + 1]
    return out


@case
def parts_of_an_output(x):
    out = x.new_zeros(2, len(x) + 1, 2, 3)
    for t in range(len(x)):
        out[0, t + 1] = 0.5 * out[1, t] + x[t]
        out[1, t + 1, :, 1:] += out[0, t + 1, :, :2]
        out[1, t, 0] -= 1
    return out


@case
def blocks_of_an_output(x):
    out, h = torch.zeros_like(x), x[0]
    for start in range(0, len(x) - 1, 2):
        h = 0.5 * h + x[start : start + 2].sum(0)
        out[start : start + 2] = h
    return out


@case
def a_state_that_is_a_view_of_the_output(x):
    out = torch.ones_like(x)
    h = out[0]
    for t in range(len(x)):
        out[t] = h + x[t]
        out[t] += h
        h = out[t]
    return out


@case
def a_ring(x):
    ring, ys = x.new_zeros(4, 2, 3), []
    for t in range(len(x)):
        ys.append(ring[t % 4] + x[t])
        ring[t % 4] = 0.5 * ys[-1]
    return torch.stack(ys), ring


@case
def its_input_in_place(x):
    for t in range(1, len(x)):
        x[t] += 0.5 * x[t - 1]
    return x


@case
def a_list_of_the_right_length(x):
    h, ys = x[0], [None] * len(x)
    for t in reversed(range(len(x))):
        h = 0.5 * h + x[t]
        ys[t] = h
    return torch.stack(ys)


@case
def a_while_loop(x):
    h, t = x[0], 0
    while t < len(x):
        h = 0.5 * h + x[t]
        t += 1
    return h, t


@case
def a_state_changed_after_the_loop(x):
    h, ys = x[0], []
    for a in x:
        h = h + a
        ys.append(h)
    h += 1
    first, second = torch.stack(ys), torch.stack(ys)
    first += 1
    return first, second, ys


@case
@torch.enable_grad()
def decorated(x):
    h = x[0]
    for a in x:
        with torch.no_grad():
            gate = (h > 0) * 0.5
        h = gate * h + a
    return h


@case(trains=False, make=lambda steps: [sequence(steps, 40, 1), sequence(steps, 1, 50)])
def large_producers(a, b):
    decay = torch.exp(-(a * b).abs()).double()
    drive = torch.einsum("ti,tj->tij", a[..., 0], b[:, 0])
    a *= 2
    h = decay.new_zeros(decay.shape[1:])
    for t, own in enumerate(drive):
        h = decay[t] * h + own
    decay[0] = 0
    return h, decay


@case(trains=False, make=lambda steps: [sequence(steps, 40, 1), sequence(steps, 1, 50)])
def a_write_to_a_producer(a, b):
    product = a * b
    for t in range(len(a)):
        own = product[t]
        own += t
    return product


class Leak(nn.Module):
    def __init__(self):
        super().__init__()
        self.rate, self.calls, self.last = nn.Parameter(SCALE.clone()), 0, None
        self.register_buffer("level", torch.zeros(0), persistent=False)

    def forward(self, a):
        if self.level.shape != a.shape:
            self.level = torch.zeros_like(a)
        self.calls += 1
        self.was_called = True
        self.last, self.level = self.level, self.rate * self.level + a
        return self.level


class Base(nn.Module):
    def step(self, x, t):
        return self.leak(self.linear(x[t]))


@case
class Attributes(Base):
    def __init__(self):
        super().__init__()
        self.leak, self.linear = Leak(), nn.utils.parametrizations.weight_norm(nn.Linear(3, 3).double())

    def forward(self, x):
        self.leak.level, self.history = self.leak.level.detach(), []
        return self.__run(x)

    def __run(self, x):
        for t in range(len(x)):
            self.history.append(super().step(x, t))
        return torch.stack(self.history)


@case
class InsideOtherModules(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(3, 3).double(), Attributes())
        self[1].register_forward_hook(lambda module, inputs, y: 2 * y)


@pytest.mark.parametrize(("target", "options"), CASES)
def test_it_is_fused_and_gives_what_the_plain_loop_gives(target, options):
    assert_fused(target() if isinstance(target, type) else target, **options)


def test_a_function_whose_code_was_renamed_is_fused():
    def loop(x):
        h = x[0]
        for a in x:
            h = 0.5 * h + a
        return h

    loop.__code__ = loop.__code__.replace(co_name="other", co_qualname="other")
    assert_fused(loop)
