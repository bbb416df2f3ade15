"""Recurrent PPO on a memory task, with `resets=` and then with the loop that it replaces.

An episode shows one of four cues, waits a few steps, and pays 1 for naming the cue. Guessing earns 0.25. Episodes end
in the middle of a rollout, where the state must restart. It needs `pip install '.[torch]'` in a clone.
"""

import argparse
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

from opforge import MissingExtraError

try:
    from opforge.torch import convert
except MissingExtraError as error:
    sys.exit(f"ppo: {error}")

import torch
from torch import Tensor, nn
from torch.distributions import Categorical

CUES, SHORTEST, LONGEST = 4, 4, 8
GAMES, STEPS, HIDDEN = 32, 64, 64
EPOCHS, MINIBATCHES, CLIP, DISCOUNT, SMOOTHING = 4, 2, 0.2, 0.99, 0.95


class Games:
    """Episodes side by side. An observation is the cue at the first step, a flag at the last, and zeros between."""

    def __init__(self) -> None:
        self.cue = self.left = torch.zeros(GAMES, dtype=torch.int64)
        self._start(torch.ones(GAMES, dtype=torch.bool))

    def observe(self) -> Tensor:
        shown = nn.functional.one_hot(self.cue, CUES) * self.first[:, None]
        return torch.cat([shown, self.left[:, None] == 1], 1).float()

    def step(self, action: Tensor) -> Tensor:
        self.left = self.left - 1
        reward = (self.left == 0) & (action == self.cue)
        self._start(self.left == 0)
        return reward.float()

    def _start(self, first: Tensor) -> None:
        self.first = first
        self.cue = torch.where(first, torch.randint(CUES, (GAMES,)), self.cue)
        self.left = torch.where(first, torch.randint(SHORTEST, LONGEST + 1, (GAMES,)), self.left)


class Agent(nn.Module):
    def __init__(self, fused: bool) -> None:
        super().__init__()
        self.embed, self.gru, self.heads = (
            nn.Linear(CUES + 1, HIDDEN),
            nn.GRU(HIDDEN, HIDDEN),
            nn.Linear(HIDDEN, CUES + 1),
        )
        self.fused = fused
        if fused:
            convert(self)

    def forward(self, seen: Tensor, first: Tensor, h: Tensor) -> tuple[Categorical, Tensor, Tensor]:
        """The policy and the value at each of [steps, games], and the last state."""
        x = self.embed(seen)
        if self.fused:
            y, h = self.gru(x, h, resets=first)
        else:
            outputs = []
            for x_t, first_t in zip(x.split(1), first, strict=True):
                y_t, h = self.gru(x_t, h * ~first_t[:, None])
                outputs.append(y_t)
            y = torch.cat(outputs)
        scores = self.heads(y)
        return Categorical(logits=scores[..., :CUES], validate_args=False), scores[..., CUES], h


class Rollout(NamedTuple):
    """Each has the games on its second axis."""

    h: Tensor
    seen: Tensor
    first: Tensor
    action: Tensor
    log_chance: Tensor
    advantage: Tensor
    target: Tensor


@torch.no_grad()
def play(agent: Agent, games: Games, h: Tensor) -> tuple[Rollout, Tensor, float]:
    """A rollout, the state after it, and the mean reward of its episodes."""
    start, steps = h, []
    for _ in range(STEPS):
        seen, first = games.observe(), games.first
        policy, value, h = agent(seen[None], first[None], h)
        action = policy.sample()
        steps.append((seen, first, action[0], policy.log_prob(action)[0], value[0], games.step(action[0]), games.first))
    seen, first, action, log_chance, value, reward, ended = map(torch.stack, zip(*steps, strict=True))
    following = torch.cat([value[1:], agent(games.observe()[None], games.first[None], h)[1]])
    advantage = reward + DISCOUNT * following * ~ended - value
    for t in reversed(range(STEPS - 1)):
        advantage[t] += DISCOUNT * SMOOTHING * ~ended[t] * advantage[t + 1]
    rollout = Rollout(start, seen, first, action, log_chance, advantage, advantage + value)
    return rollout, h, float(reward.sum() / ended.sum())


def loss_of(agent: Agent, rollout: Rollout) -> Tensor:
    policy, value, _ = agent(rollout.seen, rollout.first, rollout.h)
    ratio = (policy.log_prob(rollout.action) - rollout.log_chance).exp()
    advantage = (rollout.advantage - rollout.advantage.mean()) / (rollout.advantage.std() + 1e-8)
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    return (0.5 * (value - rollout.target).square() - gain - 0.01 * policy.entropy()).mean()


def learn(agent: Agent, optimizer: torch.optim.Optimizer, rollout: Rollout) -> None:
    for _ in range(EPOCHS):
        for chosen in torch.randperm(GAMES).chunk(MINIBATCHES):
            optimizer.zero_grad()
            loss_of(agent, Rollout(*[part[:, chosen] for part in rollout])).backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()


def train(fused: bool, updates: int, seed: int) -> tuple[list[float], float, float]:
    """The reward before each update, and the seconds spent playing and learning."""
    torch.manual_seed(seed)
    agent, games, h = Agent(fused), Games(), torch.zeros(1, GAMES, HIDDEN)
    optimizer, rewards, playing, learning = torch.optim.Adam(agent.parameters(), 3e-3), [], 0.0, 0.0
    for _ in range(updates):
        start = time.perf_counter()
        rollout, h, reward = play(agent, games, h)
        middle = time.perf_counter()
        learn(agent, optimizer, rollout)
        rewards.append(reward)
        playing, learning = playing + middle - start, learning + time.perf_counter() - middle
    return rewards, playing, learning


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args(argv)
    if arguments.updates < 1:
        parser.error(f"--updates must be at least 1, got {arguments.updates}")
    if not 0 <= arguments.seed < 2**64:
        parser.error(f"--seed must be in [0, 2**64), got {arguments.seed}")
    print("preparing the layer, which compiles its kernels on first use", file=sys.stderr)
    totals = []
    for name, fused in (("resets=", True), ("loop", False)):
        train(fused, 1, arguments.seed)
        rewards, playing, learning = train(fused, arguments.updates, arguments.seed)
        totals.append(playing + learning)
        report = f"reward {rewards[0]:.2f} to {rewards[-1]:.2f}; {playing:.2f} s playing, {learning:.2f} s learning"
        print(f"{name:8}{report}", flush=True)
    print(f"resets= ran at {totals[1] / totals[0]:.1f}x the speed of the loop")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
