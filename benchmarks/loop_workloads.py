"""Loops over time, each as people write it in PyTorch and as a `scan`, with inputs of a usual size.

`WORKLOADS[name](T=...)` takes the number of steps and other sizes. `jax_loops.py` has the same loops in JAX.
The plain forms are also what `fuse` is timed on, so each has its own spelling, and none is arranged around a step.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

import opforge.torch


class Workload(NamedTuple):
    """Two functions, or two modules that share their parameters, with the same arguments and results."""

    plain: Callable[..., Any]
    scanned: Callable[..., Any]
    arguments: tuple[torch.Tensor, ...]
    # The two forms draw different numbers.
    is_random: bool = False

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [*self.arguments, *(self.plain.parameters() if isinstance(self.plain, nn.Module) else ())]

    @property
    def leaves(self) -> list[torch.Tensor]:
        """What training differentiates."""
        return [tensor for tensor in self.tensors if tensor.requires_grad]

    def results(self, form: Callable[..., Any]) -> list[torch.Tensor]:
        found = form(*self.arguments)
        return [found] if isinstance(found, torch.Tensor) else list(found)

    def infer(self, form: Callable[..., Any]) -> list[torch.Tensor]:
        with torch.no_grad():
            return self.results(form)

    def train(self, form: Callable[..., Any]) -> list[torch.Tensor]:
        loss = sum(result.square().mean() for result in self.results(form) if result.requires_grad)
        return list(torch.autograd.grad(loss, self.leaves))


WORKLOADS: dict[str, Callable[..., Workload]] = {}
# Sizes at which a call is nearly all overhead.
TINY = {
    "selective_scan": {"T": 18, "B": 2, "D": 40},
    "delta_rule": {"T": 5, "B": 2, "H": 2, "K": 40},
    "kalman": {"T": 4, "B": 9},
    "crf": {"T": 5, "B": 2},
    "biquad": {"T": 5, "B": 19},
    "buckets": {"T": 5, "B": 19},
    "advantages": {"T": 6, "B": 19},
    "neural_ode": {"T": 5, "B": 2},
    "spiking": {"T": 5, "B": 2},
    "attention_decoder": {"T": 4, "B": 2, "S": 7},
    "world_model": {"T": 4, "B": 2},
}


def workload(make):
    WORKLOADS[make.__name__] = make
    return make


def normal(*shape, scale=1.0):
    return (scale * torch.randn(*shape)).requires_grad_()


def uniform(low, high, *shape):
    return (low + (high - low) * torch.rand(*shape)).requires_grad_()


def twins(plain, scanned):
    scanned.load_state_dict(plain.state_dict(keep_vars=True), assign=True)
    return plain, scanned


@workload
def selective_scan(T=256, B=2, D=512, N=16):
    """Mamba. The plain form builds two [B, D, T, N] tensors before its loop, which need never exist."""

    def plain(u, dt, log_rate, b, c):
        decay = torch.exp(-log_rate.exp()[None, :, None, :] * dt[..., None])
        drive = dt[..., None] * b[:, None] * u[..., None]
        state, outputs = u.new_zeros(u.shape[0], *log_rate.shape), []
        for t in range(u.shape[-1]):
            state = decay[:, :, t] * state + drive[:, :, t]
            outputs.append(torch.matmul(state, c[:, t].unsqueeze(-1))[:, :, 0])
        return torch.stack(outputs, dim=-1), state

    def scanned(u, dt, log_rate, b, c):
        rate = -log_rate.exp()

        def step(state, now):
            u, dt, b, c = now
            state = torch.exp(rate * dt[..., None]) * state + (dt * u)[..., None] * b[:, None]
            return state, torch.matmul(state, c.unsqueeze(-1))[:, :, 0]

        state, y = opforge.torch.scan(step, u.new_zeros(u.shape[0], *rate.shape), (u, dt, b.mT, c.mT), dim=2)
        return y, state

    arguments = normal(B, D, T), uniform(0.001, 0.1, B, D, T), uniform(0, 2.5, D, N), normal(B, T, N), normal(B, T, N)
    return Workload(plain, scanned, arguments)


@workload
def delta_rule(T=256, B=2, H=8, K=64):
    """Gated DeltaNet."""

    def step(memory, now):
        q, k, v, log_decay, beta = now
        key = k.unsqueeze(-1)
        memory = memory * log_decay.exp()[..., None, None]
        surprise = (v - (memory * key).sum(-2)) * beta[..., None]
        memory = memory + key * surprise.unsqueeze(-2)
        return memory, torch.einsum("bhkv,bhk->bhv", memory, q)

    def plain(q, k, v, log_decay, beta):
        q, k = F.normalize(q, dim=-1), F.normalize(k, dim=-1)
        memory, out = q.new_zeros(*q.shape[:2], q.shape[-1], v.shape[-1]), torch.zeros_like(v)
        for t in range(q.shape[2]):
            k_t, v_t, beta_t = k[:, :, t, :, None], v[:, :, t], beta[:, :, t].unsqueeze(-1)
            memory = memory * torch.exp(log_decay[:, :, t, None, None])
            recalled = (memory * k_t).sum(dim=-2)
            memory = memory + k_t * (beta_t * (v_t - recalled)).unsqueeze(-2)
            out[:, :, t] = torch.einsum("bhkv,bhk->bhv", memory, q[:, :, t])
        return out, memory

    def scanned(q, k, v, log_decay, beta):
        q, k = F.normalize(q, dim=-1), F.normalize(k, dim=-1)
        memory = q.new_zeros(*q.shape[:2], q.shape[-1], v.shape[-1])
        memory, out = opforge.torch.scan(step, memory, (q, k, v, log_decay, beta), dim=2)
        return out, memory

    arguments = *[normal(B, H, T, K) for _ in range(3)], uniform(-0.2, 0, B, H, T), uniform(0, 1, B, H, T)
    return Workload(plain, scanned, arguments)


@workload
def kalman(T=200, B=256):
    """A filter's log-likelihood: tiny matrices for each row, a solve, and missing observations."""

    def prepared(seen, move, noise):
        look, rows = torch.eye(2, 4, dtype=seen.dtype), seen.shape[1]

        def step(state, now):
            (mean, spread, total), (z, here) = state, now
            mean = move @ mean
            spread = move @ spread @ move.T + torch.diag(noise[:4])
            error = z.unsqueeze(-1) - look @ mean
            doubt = look @ spread @ look.T + torch.diag(noise[4:])
            gain = torch.linalg.solve(doubt, look @ spread).mT * here[:, None, None]
            mean, spread = mean + gain @ error, spread - gain @ look @ spread
            distance = (error.mT @ torch.linalg.inv(doubt) @ error).flatten()
            return (mean, spread, total - 0.5 * here * (distance + torch.logdet(doubt))), mean.squeeze(-1)

        spread = torch.eye(4, dtype=seen.dtype).expand(rows, 4, 4)
        return step, (seen.new_zeros(rows, 4, 1), spread, seen.new_zeros(rows))

    def plain(seen, present, move, noise):
        look, rows = torch.eye(2, 4, dtype=seen.dtype), seen.shape[1]
        mean, spread = seen.new_zeros(rows, 4, 1), torch.eye(4, dtype=seen.dtype).expand(rows, 4, 4)
        likelihood, track = 0.0, []
        for measure, is_present in zip(seen, present, strict=True):
            mean, spread = move @ mean, move @ spread @ move.T + torch.diag(noise[:4])
            residual = measure[..., None] - look @ mean
            covariance = look @ spread @ look.T + torch.diag(noise[4:])
            gain = torch.linalg.solve(covariance, look @ spread).mT * is_present[:, None, None]
            mean = mean + gain @ residual
            spread = spread - gain @ look @ spread
            distance = (residual.mT @ torch.linalg.inv(covariance) @ residual).flatten()
            likelihood = likelihood - 0.5 * is_present * (distance + torch.logdet(covariance))
            track.append(mean[..., 0])
        return torch.stack(track), likelihood

    def scanned(seen, present, move, noise):
        state, means = opforge.torch.scan(*prepared(seen, move, noise), (seen, present))
        return means, state[2]

    move = (0.95 * torch.eye(4) + 0.1 * torch.eye(4).roll(2, 1).triu()).requires_grad_()
    return Workload(plain, scanned, (normal(T, B, 2), torch.rand(T, B) < 0.9, move, uniform(0.1, 0.5, 6)))


@workload
def crf(T=100, B=32, K=17):
    """The normaliser of a linear-chain CRF. The loop starts at 1, and only its last state is used."""

    def plain(emissions, mask, transitions):
        score = emissions[0]
        for t in range(1, emissions.size(0)):
            paths = score.unsqueeze(2) + transitions + emissions[t].unsqueeze(1)
            score = torch.where(mask[t].unsqueeze(1), torch.logsumexp(paths, dim=1), score)
        return torch.logsumexp(score, dim=1)

    def scanned(emissions, mask, transitions):
        def step(score, now):
            emission, is_real = now
            paths = score.unsqueeze(2) + transitions + emission.unsqueeze(1)
            return torch.where(is_real.unsqueeze(1), torch.logsumexp(paths, dim=1), score), None

        score, _ = opforge.torch.scan(step, emissions[0], (emissions[1:], mask[1:]))
        return torch.logsumexp(score, dim=1)

    mask = torch.arange(T)[:, None] < torch.randint(T // 4 + 1, T + 1, (B,))
    return Workload(plain, scanned, (normal(T, B, K), mask, normal(K, K)))


@workload
def biquad(T=8000, B=16):
    """An audio filter with coefficients for each row."""

    def plain(x, b, a):
        first = second = torch.zeros_like(x[:, 0])
        ys = []
        for sample in x.unbind(1):
            y = b[:, 0] * sample + first
            first, second = b[:, 1] * sample - a[:, 0] * y + second, b[:, 2] * sample - a[:, 1] * y
            ys.append(y)
        return torch.stack(ys, 1)

    def scanned(x, b, a):
        def step(state, sample):
            first, second = state
            y = b[:, 0] * sample + first
            return (b[:, 1] * sample - a[:, 0] * y + second, b[:, 2] * sample - a[:, 1] * y), y

        return opforge.torch.scan(step, (x.new_zeros(x.shape[0]), x.new_zeros(x.shape[0])), x, dim=1)[1]

    return Workload(plain, scanned, (normal(B, T), normal(B, 3, scale=0.3), uniform(-0.45, 0.45, B, 2)))


@workload
def buckets(T=730, B=256):
    """A rainfall-runoff model: three stores, parameters for each basin, and thresholds."""

    def in_units(p):
        return 4 * p[:, 0], 50 + 200 * p[:, 1], 1 + 2 * p[:, 2], 0.3 * p[:, 3]

    def prepared(p):
        melt_rate, capacity, shape, drain = in_units(p)

        def step(state, now):
            (snow, soil, ground), (rain, heat) = state, now
            freezing = (heat < 0).to(rain.dtype)
            snow = snow + rain * freezing
            melt = torch.min(torch.clamp(melt_rate * heat, min=0), snow)
            water = rain * (1 - freezing) + melt
            recharge = water * (soil / capacity).clamp(1e-4, 1) ** shape
            soil = torch.clamp(soil + water - recharge - 0.02 * soil * heat.relu() / 10, min=1e-3)
            ground = ground + recharge
            flow = drain * ground
            return (snow - melt, soil, ground - flow), flow

        return step, (torch.zeros_like(drain), capacity / 2, torch.ones_like(drain))

    def plain(rain, heat, p):
        melt_rate, capacity, shape, drain = in_units(p)
        snow, soil, ground = torch.zeros_like(drain), capacity / 2, torch.ones_like(drain)
        flow = torch.zeros_like(rain)
        for t in range(rain.shape[0]):
            is_cold = (heat[t] < 0).to(rain.dtype)
            snow = snow + is_cold * rain[t]
            melt = torch.min((melt_rate * heat[t]).clamp(min=0), snow)
            snow, water = snow - melt, (1 - is_cold) * rain[t] + melt
            wetness = torch.clamp(soil / capacity, 1e-4, 1) ** shape
            recharge, evaporation = water * wetness, 0.02 * soil * F.relu(heat[t]) / 10
            soil = (soil + water - recharge - evaporation).clamp(min=1e-3)
            ground = ground + recharge
            flow[t] = drain * ground
            ground = ground - flow[t]
        return flow

    def scanned(rain, heat, p):
        return opforge.torch.scan(*prepared(p), (rain, heat))[1]

    return Workload(plain, scanned, (5 * torch.rand(T, B) ** 3, 5 + 8 * torch.randn(T, B), uniform(0.1, 0.9, B, 4)))


@workload
def advantages(T=512, B=16):
    """Generalised advantage estimation: backwards, and looking one step ahead."""

    @torch.no_grad()
    def plain(rewards, values, done, last_value, gamma=0.99, smoothing=0.95):
        result, running = torch.zeros_like(rewards), 0
        for t in reversed(range(len(rewards))):
            following = last_value if t == len(rewards) - 1 else values[t + 1]
            alive = 1.0 - done[t]
            error = rewards[t] + gamma * following * alive - values[t]
            result[t] = running = error + gamma * smoothing * alive * running
        return result

    @torch.no_grad()
    def scanned(rewards, values, done, last_value, gamma=0.99, smoothing=0.95):
        def step(state, now):
            (running, following), (reward, value, done) = state, now
            alive = 1.0 - done
            running = reward + gamma * following * alive - value + gamma * smoothing * alive * running
            return (running, value), running

        start = torch.zeros_like(last_value), last_value
        return opforge.torch.scan(step, start, (rewards, values, done), reverse=True)[1]

    done = (torch.rand(T, B) < 0.02).float()
    return Workload(plain, scanned, (torch.randn(T, B), torch.randn(T, B), done, torch.randn(B)))


@workload
def neural_ode(T=100, B=64):
    """Fixed-step Runge-Kutta on a small network: no input but the time grid."""

    class Plain(nn.Module):
        def __init__(self):
            super().__init__()
            self.field = nn.Sequential(nn.Linear(3, 48), nn.Tanh(), nn.Linear(48, 3))

        def advance(self, y, dt):
            k1 = self.field(y)
            k2 = self.field(y + dt / 2 * k1)
            k3 = self.field(y + dt / 2 * k2)
            return y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + self.field(y + dt * k3))

        def forward(self, y, grid):
            path = [y]
            starts, ends = grid[:-1], grid[1:]
            for t0, t1 in zip(starts, ends, strict=True):
                y = self.advance(y, t1 - t0)
                path.append(y)
            return torch.stack(path)

    class Scanned(Plain):
        def forward(self, y, grid):
            def step(y, dt):
                y = self.advance(y, dt)
                return y, y

            return torch.cat([y[None], opforge.torch.scan(step, y, grid[1:] - grid[:-1])[1]])

    return Workload(*twins(Plain(), Scanned()), (normal(B, 3), torch.linspace(0, 2, T + 1)))


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, excess):
        ctx.save_for_backward(excess)
        return (excess > 0).to(excess.dtype)

    @staticmethod
    def backward(ctx, gradient):
        (excess,) = ctx.saved_tensors
        return gradient / (1 + (math.pi * excess) ** 2)


class Neurons(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        self.synapses, self.leak = nn.Linear(inputs, width), nn.Parameter(torch.full((width,), 0.9))

    def forward(self, x, voltage):
        voltage = self.leak.clamp(0, 1) * voltage + self.synapses(x)
        spikes = Spike.apply(voltage - 1)
        return spikes, voltage - spikes.detach()


class StatefulNeurons(Neurons):
    """They keep their voltage in an attribute, as the neurons of spiking libraries do."""

    def reset(self):
        self.voltage = None

    def forward(self, x):
        if self.voltage is None:
            self.voltage = x.new_zeros(x.shape[0], len(self.leak))
        spikes, self.voltage = super().forward(x, self.voltage)
        return spikes


@workload
def spiking(T=100, B=32):
    """Two layers in one loop, with a surrogate gradient."""

    class Plain(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden, self.output = StatefulNeurons(64, 128), StatefulNeurons(128, 10)

        def forward(self, x):
            self.hidden.reset()
            self.output.reset()
            spike_record, voltage_record = [], []
            for t in range(x.size(0)):
                spike_record.append(self.output(self.hidden(x[t])))
                voltage_record.append(self.output.voltage)
            return torch.stack(spike_record), torch.stack(voltage_record)

    class Scanned(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden, self.output = Neurons(64, 128), Neurons(128, 10)

        def at_rest(self, x):
            return x.new_zeros(x.shape[1], 128), x.new_zeros(x.shape[1], 10)

        def step(self, voltages, x):
            spikes, hidden = self.hidden(x, voltages[0])
            spikes, output = self.output(spikes, voltages[1])
            return (hidden, output), (spikes, output)

        def forward(self, x):
            return opforge.torch.scan(self.step, self.at_rest(x), x)[1]

    return Workload(*twins(Plain(), Scanned()), (2.0 * (torch.rand(T, B, 64) < 0.3),))


@workload
def attention_decoder(T=50, B=16, S=40, H=128):
    """Teacher forcing with additive attention over a memory that each row has to itself."""

    class Plain(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.cell = nn.Embedding(50, 32), nn.GRUCell(32 + H, H)
            self.key, self.query, self.score = nn.Linear(H, 64), nn.Linear(H, 64, False), nn.Linear(64, 1, False)

        def decode(self, h, token, keys, memory, padding):
            energy = self.score(torch.tanh(keys + self.query(h)[:, None])).squeeze(-1)
            weights = energy.masked_fill(padding, -math.inf).softmax(-1)
            context = torch.bmm(weights[:, None], memory).squeeze(1)
            return self.cell(torch.cat([self.embed(token), context], -1), h), weights

        def forward(self, tokens, memory, padding):
            keys, h, states, alignments = self.key(memory), memory.mean(1), [], []
            for t in range(tokens.shape[1]):
                h, weights = self.decode(h, tokens[:, t], keys, memory, padding)
                states += [h.unsqueeze(1)]
                alignments += [weights]
            return torch.cat(states, 1), torch.stack(alignments, 1)

    class Scanned(Plain):
        def forward(self, tokens, memory, padding):
            keys = self.key(memory)

            def step(h, token):
                h, weights = self.decode(h, token, keys, memory, padding)
                return h, (h, weights)

            return opforge.torch.scan(step, memory.mean(1), tokens, dim=1)[1]

    padding = torch.arange(S) >= torch.randint(S // 2, S + 1, (B, 1))
    return Workload(*twins(Plain(), Scanned()), (torch.randint(50, (B, T)), normal(B, S, H), padding))


@workload
def world_model(T=64, B=16, H=128):
    """A recurrent state-space model. It samples in every step, and its state and results are dicts."""

    class Plain(nn.Module):
        def __init__(self):
            super().__init__()
            self.enter = nn.Sequential(nn.Linear(64 + 6, H), nn.LayerNorm(H), nn.SiLU(), nn.Dropout(0.1))
            self.cell, self.prior, self.posterior = nn.GRUCell(H, H), nn.Linear(H, 64), nn.Linear(2 * H, 64)

        def initial(self, seen):
            return {"memory": seen.new_zeros(seen.shape[1], H), "code": seen.new_zeros(seen.shape[1], 64)}

        def observe(self, state, now):
            action, seen, is_first = now
            state = {name: value * (1 - is_first[:, None]) for name, value in state.items()}
            memory = self.cell(self.enter(torch.cat([state["code"], action], -1)), state["memory"])
            logits = self.posterior(torch.cat([memory, seen], -1)).view(-1, 8, 8)
            code = torch.distributions.OneHotCategoricalStraightThrough(logits=logits).rsample().flatten(1)
            return {"memory": memory, "code": code}, {"code": code, "prior": self.prior(memory), "posterior": logits}

        def forward(self, actions, seen, is_first):
            state, log = self.initial(seen), {"code": [], "prior": [], "posterior": []}
            for t, action in enumerate(actions):
                state, entry = self.observe(state, (action, seen[t], is_first[t]))
                for name, value in entry.items():
                    log[name].append(value)
            return tuple(torch.stack(values) for values in log.values())

    class Scanned(Plain):
        def forward(self, actions, seen, is_first):
            _, log = opforge.torch.scan(self.observe, self.initial(seen), (actions, seen, is_first))
            return log["code"], log["prior"], log["posterior"]

    arguments = torch.randn(T, B, 6), normal(T, B, H), (torch.rand(T, B) < 0.03).float()
    return Workload(*twins(Plain(), Scanned()), arguments, is_random=True)
