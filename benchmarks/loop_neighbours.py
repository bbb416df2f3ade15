"""Loops like those of `loop_workloads.py` that set no target, to show whether its speed carries over.

Each is written once, for PyTorch or `jax.numpy` as `xp`, and for any `scan`. Sequences are time-major.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import torch

import opforge.torch
from benchmarks.loop_workloads import Workload, normal, uniform


def mlstm(xp, scan, q, k, v, enter, log_forget):
    """xLSTM's matrix memory, with a normaliser and a stabiliser."""

    def step(state, now):
        (memory, normaliser, level), (q, k, v, enter, log_forget) = state, now
        new_level = xp.maximum(log_forget + level, enter)
        kept, key = xp.exp(log_forget + level - new_level)[..., None], xp.exp(enter - new_level)[..., None] * k
        memory, normaliser = kept[..., None] * memory + key[..., None] * v[..., None, :], kept * normaliser + key
        scale = xp.maximum(xp.abs((normaliser * q).sum(-1)), xp.exp(-new_level))
        return (memory, normaliser, new_level), (memory * q[..., None]).sum(-2) / scale[..., None]

    start = xp.zeros((*k.shape[1:], v.shape[-1])), xp.zeros(k.shape[1:]), xp.zeros(k.shape[1:-1])
    return (scan(step, start, (q, k, v, enter, log_forget))[1],)


def rwkv(xp, scan, r, k, v, decay, bonus):
    """RWKV-6: a decay for each channel and step, and a bonus for the present one."""

    def step(memory, now):
        r, k, v, decay = now
        outer = k[..., None] * v[..., None, :]
        return decay[..., None] * memory + outer, (r[..., None] * (memory + bonus[..., None] * outer)).sum(-2)

    return (scan(step, xp.zeros((*k.shape[1:], v.shape[-1])), (r, k, v, decay))[1],)


def hmm(xp, scan, likelihoods, moves):
    """A hidden Markov model's scaled forward pass, and its log-likelihood."""
    transitions = moves / moves.sum(1)[:, None]

    def step(state, likelihood):
        joint = (state[0] @ transitions) * likelihood
        evidence = joint.sum(1)
        belief = joint / evidence[:, None]
        return (belief, state[1] + xp.log(evidence)), belief

    _, rows, count = likelihoods.shape
    (_, total), beliefs = scan(step, (xp.ones((rows, count)) / count, xp.zeros((rows,))), likelihoods)
    return beliefs, total


def _by_steps(step, state, xs):
    ys = []
    for now in xs if isinstance(xs, torch.Tensor) else zip(*xs, strict=True):
        state, y = step(state, now)
        ys.append(y)
    return state, torch.stack(ys)


def _neighbour(function: Callable[..., Any], *arguments: torch.Tensor) -> tuple[Workload, Callable[..., Any]]:
    plain, scanned = (functools.partial(function, torch, scan) for scan in (_by_steps, opforge.torch.scan))
    return Workload(plain, scanned, arguments), functools.partial(function, jnp)


def _heads(count: int, *shape: int) -> list[torch.Tensor]:
    return [normal(*shape, scale=shape[-1] ** -0.5) for _ in range(count)]


# Each gives the workload and its JAX form.
NEIGHBOURS = {
    "mLSTM": lambda T=128: _neighbour(mlstm, *_heads(3, T, 4, 4, 32), normal(T, 4, 4), uniform(-0.3, 0, T, 4, 4)),
    "RWKV": lambda T=256: _neighbour(rwkv, *_heads(3, T, 2, 4, 64), uniform(0.8, 1, T, 2, 4, 64), normal(4, 64)),
    "HMM": lambda T=500: _neighbour(hmm, uniform(0.1, 1, T, 32, 12), uniform(0.1, 1, 12, 12)),
}
