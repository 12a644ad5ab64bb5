import copy

import gymnasium
import pytest
import torch
from gymnasium.wrappers import TimeLimit

from storyray.narrative.ddpg.episodes import collect_episodes, noise_at
from storyray.narrative.ddpg.networks import AgentShape, Transitions, new_agent
from storyray.narrative.ddpg.replay import ReplayBuffer
from storyray.narrative.ddpg.trainer import DDPGTrainer
from storyray.narrative.settings import DdpgSettings

SHAPE = AgentShape(state=3, action=2, hidden=8)


class Countdown(gymnasium.Env):
    """Ends after `seed` steps. Its reward is the action that it was given."""

    observation_space = gymnasium.spaces.Box(0, 9, (1,))
    action_space = gymnasium.spaces.Box(10, 14, (1,))

    def reset(self, *, seed=None, options=None):
        self.left = seed or 9
        return [self.left], {}

    def step(self, action):
        self.left -= 1
        return [self.left], float(action[0]), self.left == 0, False, {}


def test_episodes_are_whole_truncation_is_not_termination_and_replay_holds_the_action_taken():
    envs = gymnasium.vector.SyncVectorEnv([lambda: TimeLimit(Countdown(), 3)] * 2)
    episodes = collect_episodes(envs, lambda states: torch.full((2, 1), 0.9), seeds=[2, 5], noise=1)

    states, actions, rewards, next_s, terminated = episodes.rows.T
    assert (states.tolist(), next_s.tolist()) == ([2, 1, 5, 4, 3], [1, 0, 4, 3, 2])
    assert terminated.tolist() == [0, 1, 0, 0, 0]
    assert actions.max() == 1 > actions.min()
    torch.testing.assert_close(rewards, 12 + 2 * actions)
    torch.testing.assert_close(
        episodes.totals["return"], torch.stack([r.sum() for r in rewards.split([2, 3])])
    )


def test_replay_keeps_the_latest_rows():
    replay, rows = ReplayBuffer(SHAPE, 5), torch.arange(20.0)[:, None].expand(-1, 10)
    for part, kept in ((rows[:3], range(3)), (rows[3:7], range(2, 7)), (rows[7:], range(15, 20))):
        replay.add(part)
        assert sorted(replay[torch.arange(len(replay))].rewards.tolist()) == list(kept)


def test_noise_decays_by_its_half_life():
    settings = DdpgSettings(noise=0.5, final_noise=0.1, noise_half_life=4)
    assert [noise_at(settings, n) for n in (0, 4, 4000)] == pytest.approx([0.5, 0.3, 0.1])


def test_an_update_equals_ddpg_as_a_textbook_writes_it():
    settings, agent, target = DdpgSettings(tau=0.1), new_agent(SHAPE, 0), new_agent(SHAPE, 1)
    trainer = DDPGTrainer(copy.deepcopy(agent), copy.deepcopy(target), settings, seed=0)
    actor_optimizer = torch.optim.Adam(agent.actor.parameters(), settings.actor_learning_rate)
    critic_optimizer = torch.optim.Adam(agent.critic.parameters(), settings.critic_learning_rate)
    torch.manual_seed(0)

    for _ in range(3):
        s, a, r, next_s = (torch.randn(16, *width) for width in ([3], [2], [], [3]))
        terminated = torch.rand(16).round()
        target_noise = torch.randn(16, 2)
        trainer.update(Transitions(s, a, r, next_s, terminated), target_noise, trainer.loss)

        next_q = target.critic(next_s, (target.actor(next_s) + target_noise).clamp(-1, 1))
        target_q = r + settings.discount * (1 - terminated) * next_q
        critic_optimizer.zero_grad()
        ((agent.critic(s, a) - target_q.detach()) ** 2).mean().backward()
        critic_optimizer.step()
        actor_optimizer.zero_grad()
        penalty = 1e-3 * agent.actor(s).atanh().square().sum(1)
        (penalty - agent.critic(s, agent.actor(s))).mean().backward()
        actor_optimizer.step()
        for old, new in zip(target.parameters(), agent.parameters(), strict=True):
            old.data = 0.9 * old.data + 0.1 * new.data

    torch.testing.assert_close(trainer.agent.state_dict(), agent.state_dict())
    torch.testing.assert_close(trainer.target.state_dict(), target.state_dict())
