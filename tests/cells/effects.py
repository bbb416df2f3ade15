"""Things that people do inside a step. Each takes an object from `equip` and an array, and returns an array."""

import collections
import dataclasses
import functools
import itertools
import random
import types

import numpy as np
import torch


@dataclasses.dataclass
class Clock:
    t: int = 0

    def tick(self):
        self.t += 1
        return self.t


def equip(m, seed):
    """Give `m` all that the effects below work on."""
    calls = 0

    def count_calls():
        nonlocal calls
        calls += 1
        return calls

    m.count, m.time, m.flip, m.seen, m.last, m.voltage, m.cached = 0, 0.0, False, False, None, None, None
    m.clock, m.space, m.count_calls, m.shared = (
        Clock(),
        types.SimpleNamespace(t=0),
        count_calls,
        type("C", (), {"n": 0}),
    )
    m.log, m.table, m.window, m.counter = [], {}, collections.deque(maxlen=2), collections.Counter()
    m.ticks, m.cycle, m.items = itertools.count(), itertools.cycle([0.3] * 4 + [0.7]), iter([0.3, 0.3, 0.3, 0.6] * 99)
    m.generator, m.tally = (0.3 + (k % 5 == 4) for k in range(999)), np.zeros(40)
    m.python_rng, m.numpy_rng = random.Random(seed), np.random.default_rng(seed)
    m.torch_rng, m.is_logging, m.rate = torch.Generator().manual_seed(seed), False, 0.9
    return m


def state_of(m):
    """All that the effects can change. It advances the iterators and generators."""
    held = [m.count, m.time, m.flip, m.seen, m.last, m.voltage, m.cached, m.clock.t, m.space.t, m.shared.n, m.log]
    drawn = [m.python_rng.random(), m.numpy_rng.random(), torch.rand((), generator=m.torch_rng)]
    stepped = [m.count_calls(), *map(next, (m.ticks, m.cycle, m.items, m.generator))]
    return [*held, m.table, list(m.window), dict(m.counter), m.tally.copy(), *drawn, *stepped]


def late(z, count):
    """The first steps look alike."""
    return z * (0.7 if count % 5 == 4 else 0.3)


def counting(m, z):
    m.count += 1
    return late(z, m.count)


def timing(m, z):
    m.time += 0.25
    return z * (0.3 if m.time < 1 else 0.7)


def flipping(m, z):
    m.flip = not m.flip
    return z * (0.3 if m.flip else 0.7)


def marking(m, z):
    m.seen = True
    return z


def first_time(m, z):
    factor, m.seen = 0.3 if m.seen else 0.7, True
    return z * factor


def in_namespace(m, z):
    m.space.t += 1
    return late(z, m.space.t)


def on_class(m, z):
    m.shared.n += 1
    return late(z, m.shared.n)


def in_counter(m, z):
    m.counter["steps"] += 1
    return late(z, m.counter["steps"])


def in_array(m, z):
    m.tally[3] += 1
    return late(z, int(m.tally[3]))


def remembering(m, z):
    m.last = z
    return z


def logging(m, z):
    m.log.append(z)
    return z


def logging_if_asked(m, z):
    return logging(m, z) if m.is_logging else z


def logging_unless_compiled(m, z):
    return z if torch.compiler.is_compiling() else logging(m, z)


def in_table(m, z):
    m.table["z"] = z
    return z


def windowed(m, z):
    m.window.append(z.sum())
    return z * (0.3 * len(m.window))


def caching(m, z):
    if m.cached is None:
        m.cached = m.rate / 3
    return z * m.cached


def on_locals(m, z):
    parts = {"all": []}
    parts["all"].append(z)
    return parts["all"].pop() * 0.3


def swallowing(m, z):
    try:
        return z * (0.3 if float((z * z).sum() > 1e-9) else 0.7)
    except Exception:
        return z * 0.6


@functools.lru_cache
def constant(n):
    return 1 / n


EFFECTS = [
    *(counting, timing, flipping, marking, first_time, in_namespace, on_class, in_counter, in_array, remembering),
    *(logging, logging_if_asked, logging_unless_compiled, in_table, windowed, caching, on_locals, swallowing),
    lambda m, z: late(z, m.clock.tick()),
    lambda m, z: late(z, m.count_calls()),
    lambda m, z: late(z, next(m.ticks)),
    lambda m, z: z * next(m.cycle),
    lambda m, z: z * next(m.items),
    lambda m, z: z * next(m.generator),
    lambda m, z: z * (0.7 if random.random() < 0.1 else 0.3),
    lambda m, z: z * (0.7 if np.random.rand() < 0.1 else 0.3),
    lambda m, z: z * (0.7 if torch.rand(()) < 0.1 else 0.3),
    lambda m, z: z * (0.7 if m.python_rng.random() < 0.1 else 0.3),
    lambda m, z: z * (0.7 if m.numpy_rng.random() < 0.1 else 0.3),
    lambda m, z: z * (0.7 if torch.rand((), generator=m.torch_rng) < 0.1 else 0.3),
    lambda m, z: z * (0.7 if m.is_logging and random.random() < 0.1 else 0.3),
    lambda m, z: z * m.rate,
    lambda m, z: z * constant(3),
    lambda m, z: z * (0.7 if z.shape[1] == 4 else 0.3),
    lambda m, z: z * (0.7 if z.sum() > 0 else 0.3),
    lambda m, z: z * (0.7 if isinstance(z, np.ndarray | torch.Tensor) else 0.3),
]


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def next_draws():
    return [random.random(), np.random.rand(), torch.rand(())]


def live_loop(step, x, lengths, state, backwards, stack):
    """Time-major, and each step is given the rows that reach it. `stack` joins rows, and then steps."""
    rows, outputs = list(state), [[state[0] * 0] * len(state) for _ in x]
    for t in range(max(lengths))[:: -1 if backwards else 1]:
        live = [row for row, length in enumerate(lengths) if t < length]
        for row, new in zip(live, step(x[t][live], stack([rows[row] for row in live])), strict=True):
            rows[row] = outputs[t][row] = new
    return stack([stack(step) for step in outputs]), stack(rows)
