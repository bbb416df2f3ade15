"""The recurrent PPO example."""

import pytest
import torch
from torch.testing import assert_close

from examples import ppo


def test_it_learns_to_remember_the_cue():
    rewards, *_ = ppo.train(True, 12, 0)
    assert rewards[0] < 0.35 and rewards[-1] > 0.9


def test_resets_give_the_gradients_of_the_loop():
    fused, loop = ppo.Agent(True), ppo.Agent(False)
    loop.load_state_dict(fused.state_dict())
    rollout, *_ = ppo.play(fused, ppo.Games(), torch.zeros(1, ppo.GAMES, ppo.HIDDEN))
    assert rollout.first[1:].any()
    assert_close(
        *[torch.autograd.grad(ppo.loss_of(agent, rollout), list(agent.parameters())) for agent in (fused, loop)]
    )


def test_the_command_times_both_and_refuses_no_updates(capsys):
    ppo.main(["--updates", "1"])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["resets=", "loop", "resets="]
    with pytest.raises(SystemExit):
        ppo.main(["--updates", "0"])
