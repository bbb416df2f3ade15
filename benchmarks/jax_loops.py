"""The loops of `loop_workloads.py` as a JAX user would write them. Jitted, `lax.scan` is their fastest general peer.

Each takes the `scan` to use, then the workload's arguments and parameters.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.loop_workloads import Workload

FORMS: dict[str, Callable[..., Any]] = {}


def form(function):
    FORMS[function.__name__] = function
    return function


def jitted(function: Callable[..., Any], scan: Callable[..., Any], workload: Workload, job: str) -> Callable[[], Any]:
    """A call that does the work of `workload.infer` or `workload.train`, as `job` says."""
    arrays = [jnp.asarray(tensor.detach().numpy()) for tensor in workload.tensors]
    run = functools.partial(function, scan)

    def loss(*arrays):
        return sum(jnp.mean(result**2) for result in run(*arrays))

    leaves = tuple(position for position, tensor in enumerate(workload.tensors) if tensor.requires_grad)
    call = jax.jit(run if job == "infer" else jax.grad(loss, leaves))
    return lambda: jax.block_until_ready(call(*arrays))


@form
def selective_scan(scan, u, dt, log_rate, b, c):
    rate = -jnp.exp(log_rate)

    def step(state, now):
        u, dt, b, c = now
        state = jnp.exp(rate * dt[..., None]) * state + (dt * u)[..., None] * b[:, None]
        return state, (state * c[:, None]).sum(-1)

    steps = u.transpose(2, 0, 1), dt.transpose(2, 0, 1), b.swapaxes(0, 1), c.swapaxes(0, 1)
    state, y = scan(step, jnp.zeros((len(u), *rate.shape)), steps)
    return y.transpose(1, 2, 0), state


@form
def delta_rule(scan, q, k, v, log_decay, beta):
    def step(memory, now):
        q, k, v, log_decay, beta = now
        memory = memory * jnp.exp(log_decay)[..., None, None]
        surprise = (v - jnp.einsum("bhkv,bhk->bhv", memory, k)) * beta[..., None]
        memory = memory + k[..., None] * surprise[..., None, :]
        return memory, jnp.einsum("bhkv,bhk->bhv", memory, q)

    q, k = (a / jnp.linalg.norm(a, axis=-1, keepdims=True) for a in (q, k))
    start = jnp.zeros((*q.shape[:2], q.shape[-1], v.shape[-1]))
    memory, y = scan(step, start, [jnp.moveaxis(a, 2, 0) for a in (q, k, v, log_decay, beta)])
    return jnp.moveaxis(y, 0, 2), memory


@form
def kalman(scan, seen, present, move, noise):
    def step(state, now):
        (mean, spread, total), (z, here) = state, now
        mean, spread = mean @ move.T, move @ spread @ move.T + jnp.diag(noise[:4])
        error, doubt = z - mean[:, :2], spread[:, :2, :2] + jnp.diag(noise[4:])
        (a, b), (c, d) = doubt.transpose(1, 2, 0)
        determinant = a * d - b * c
        inverse = (jnp.array([[d, -b], [-c, a]]) / determinant).transpose(2, 0, 1)
        gain = (inverse @ spread[:, :2]).mT * here[:, None, None]
        mean, spread = mean + (gain * error[:, None]).sum(-1), spread - gain @ spread[:, :2]
        distance = (error[:, :, None] * inverse * error[:, None]).sum((1, 2))
        return (mean, spread, total - 0.5 * here * (distance + jnp.log(determinant))), mean

    rows = seen.shape[1]
    start = jnp.zeros((rows, 4)), jnp.tile(jnp.eye(4), (rows, 1, 1)), jnp.zeros(rows)
    state, means = scan(step, start, (seen, present))
    return means, state[2]


@form
def crf(scan, emissions, mask, transitions):
    def step(score, now):
        following = jax.nn.logsumexp(score[:, :, None] + transitions + now[0][:, None], 1)
        return jnp.where(now[1][:, None], following, score), None

    return (jax.nn.logsumexp(scan(step, emissions[0], (emissions[1:], mask[1:]))[0], 1),)


@form
def biquad(scan, x, b, a):
    def step(state, sample):
        y = b[:, 0] * sample + state[0]
        return (b[:, 1] * sample - a[:, 0] * y + state[1], b[:, 2] * sample - a[:, 1] * y), y

    return (scan(step, (jnp.zeros(len(x)),) * 2, x.T)[1].T,)


@form
def buckets(scan, rain, heat, p):
    melt_rate, capacity, shape, drain = 4 * p[:, 0], 50 + 200 * p[:, 1], 1 + 2 * p[:, 2], 0.3 * p[:, 3]

    def step(state, now):
        (snow, soil, ground), (rain, heat) = state, now
        snow = snow + rain * (heat < 0)
        melt = jnp.minimum(jnp.maximum(melt_rate * heat, 0), snow)
        water = rain * (heat >= 0) + melt
        recharge = water * jnp.clip(soil / capacity, 1e-4, 1) ** shape
        soil = jnp.maximum(soil + water - recharge - 0.02 * soil * jnp.maximum(heat, 0) / 10, 1e-3)
        flow = drain * (ground + recharge)
        return (snow - melt, soil, ground + recharge - flow), flow

    return (scan(step, (jnp.zeros_like(drain), capacity / 2, jnp.ones_like(drain)), (rain, heat))[1],)


@form
def advantages(scan, rewards, values, done, last_value):
    def step(running, now):
        running = now[0] + 0.99 * 0.95 * now[1] * running
        return running, running

    errors = rewards + 0.99 * jnp.concatenate([values[1:], last_value[None]]) * (1 - done) - values
    return (scan(step, jnp.zeros_like(last_value), (errors, 1 - done), reverse=True)[1],)


@form
def neural_ode(scan, y, grid, w1, b1, w2, b2):
    def field(y):
        return jnp.tanh(y @ w1.T + b1) @ w2.T + b2

    def step(y, dt):
        k1 = field(y)
        k2 = field(y + dt / 2 * k1)
        k3 = field(y + dt / 2 * k2)
        y = y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + field(y + dt * k3))
        return y, y

    return (jnp.concatenate([y[None], scan(step, y, jnp.diff(grid))[1]]),)


@jax.custom_jvp
def _spike(excess):
    return (excess > 0).astype(excess.dtype)


_spike.defjvps(lambda tangent, _, excess: tangent / (1 + (jnp.pi * excess) ** 2))


@form
def spiking(scan, x, leak1, w1, b1, leak2, w2, b2):
    def neurons(currents, leak):
        def step(voltage, current):
            voltage = jnp.clip(leak, 0, 1) * voltage + current
            spikes = _spike(voltage - 1)
            voltage -= jax.lax.stop_gradient(spikes)
            return voltage, (spikes, voltage)

        return scan(step, jnp.zeros_like(currents[0]), currents)[1]

    return neurons(neurons(x @ w1.T + b1, leak1)[0] @ w2.T + b2, leak2)


def _gru(x, h, w_ih, w_hh, b_ih, b_hh):
    (xr, xz, xn), (hr, hz, hn) = jnp.split(x @ w_ih.T + b_ih, 3, 1), jnp.split(h @ w_hh.T + b_hh, 3, 1)
    keep = jax.nn.sigmoid(xz + hz)
    return keep * h + (1 - keep) * jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn)


@form
def attention_decoder(scan, tokens, memory, padding, table, w_ih, w_hh, b_ih, b_hh, w_key, b_key, w_query, w_score):
    keys = memory @ w_key.T + b_key

    def step(h, embedded):
        energy = jnp.tanh(keys + (h @ w_query.T)[:, None]) @ w_score[0]
        weights = jax.nn.softmax(jnp.where(padding, -jnp.inf, energy))
        x = jnp.concatenate([embedded, jnp.einsum("bs,bsh->bh", weights, memory)], -1)
        h = _gru(x, h, w_ih, w_hh, b_ih, b_hh)
        return h, (h, weights)

    return tuple(a.swapaxes(0, 1) for a in scan(step, memory.mean(1), table[tokens.T])[1])


def world_model(scan, actions, seen, is_first, w_in, b_in, gain, shift, w_ih, w_hh, b_ih, b_hh, *heads):
    """It draws other numbers than PyTorch, so it is not among the `FORMS`, whose results agree with the workloads'."""
    w_prior, b_prior, w_posterior, b_posterior = heads

    def step(state, now):
        action, seen, is_first, (dropping, choosing) = now
        memory, code = (value * (1 - is_first[:, None]) for value in state)
        x = jax.nn.silu(jax.nn.standardize(jnp.concatenate([code, action], -1) @ w_in.T + b_in) * gain + shift)
        x = x * jax.random.bernoulli(dropping, 0.9, x.shape) / 0.9
        memory = _gru(x, memory, w_ih, w_hh, b_ih, b_hh)
        logits = (jnp.concatenate([memory, seen], -1) @ w_posterior.T + b_posterior).reshape(-1, 8, 8)
        odds = jax.nn.softmax(logits)
        code = jax.nn.one_hot(jax.random.categorical(choosing, logits), 8) + odds - jax.lax.stop_gradient(odds)
        code = code.reshape(-1, 64)
        return (memory, code), (code, memory, logits)

    start = jnp.zeros_like(seen[0]), jnp.zeros((seen.shape[1], 64))
    keys = jax.random.split(jax.random.key(0), (len(seen), 2))
    codes, memories, logits = scan(step, start, (actions, seen, is_first, keys))[1]
    return codes, memories @ w_prior.T + b_prior, logits
