"""Gradients beyond the first backward pass in PyTorch: a penalty, one for each sample, and PPO's over resets."""

import copy
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.harness import Contender, Row, Target
from examples import ppo
from opforge.torch import convert

ROWS, STEPS, FEATURES, HIDDEN = 32, 100, 32, 64


def pair(name: str) -> tuple[torch.nn.Module, torch.nn.Module]:
    theirs = getattr(torch.nn, name)(FEATURES, HIDDEN, batch_first=True)
    return convert(copy.deepcopy(theirs)), theirs


def penalty_row(name: str) -> Row:
    (ours, theirs), x = pair(name), torch.randn(ROWS, STEPS, FEATURES, requires_grad=True)

    def penalty(layer: torch.nn.Module) -> Contender:
        def run() -> Any:
            (slope,) = torch.autograd.grad(layer(x)[0].sum(), x, create_graph=True)
            return torch.autograd.grad(slope.square().sum(), list(layer.parameters()))

        return Contender(run)

    peers = {"torch.nn": penalty(theirs)}
    return Row(f"{name} gradient penalty", penalty(ours), peers, [Target("torch.nn", 1)], tolerance=1e-3)


def per_sample_row(name: str) -> Row:
    (ours, theirs), x = pair(name), torch.randn(ROWS, STEPS, FEATURES)
    parameters = {key: parameter.detach() for key, parameter in ours.named_parameters()}
    gradient = torch.func.grad(lambda weights, row: torch.func.functional_call(ours, weights, row)[0].square().sum())

    def loop(layer: torch.nn.Module) -> Contender:
        def run() -> Any:
            found = [torch.autograd.grad(layer(row)[0].square().sum(), list(layer.parameters())) for row in x]
            return [torch.stack(parts) for parts in zip(*found, strict=True)]

        return Contender(run)

    mapped = Contender(lambda: list(torch.vmap(gradient, (None, 0))(parameters, x).values()))
    peers = {"loop over torch.nn": loop(theirs), "loop over opforge": loop(ours)}
    return Row(f"{name} per-sample gradients", mapped, peers, [Target("loop over torch.nn", 1)], tolerance=1e-3)


def ppo_row() -> Row:
    fused, loop = ppo.Agent(True), ppo.Agent(False)
    loop.load_state_dict(fused.state_dict())
    rollout, *_ = ppo.play(fused, ppo.Games(), torch.zeros(1, ppo.GAMES, ppo.HIDDEN))

    def gradients(agent: ppo.Agent) -> Contender:
        return Contender(lambda: torch.autograd.grad(ppo.loss_of(agent, rollout), list(agent.parameters())))

    return Row("PPO gradients with resets", gradients(fused), {"PyTorch loop": gradients(loop)}, tolerance=1e-4)


def rows() -> Iterator[Row]:
    torch.manual_seed(0)
    for name in ("GRU", "LSTM"):
        yield penalty_row(name)
        yield per_sample_row(name)
    yield ppo_row()
