from dataclasses import replace

import numpy as np
import pytest
import torch.nn.functional as F
from torch.testing import assert_close

from storyray.endings.settings import AdversarialSettings
from storyray.endings.training.adversarial import PolicyGradientTrainer
from storyray.endings.training.base import TrainContext
from storyray.endings.training.batches import Batch, repeat_in_groups
from storyray.endings.training.rollout_workers import Experience
from storyray.models.randomness import example_keys
from storyray.models.weights import flatten_weights
from storyray.systems.recipes import load_settings
from storyray.training.data_parallel import DistContext
from storyray.training.meter import Meter
from tests import toy
from tests.local import TINY, column, train_locally, weights

TWO_ROLLOUTS = AdversarialSettings(rollouts=2)


def make_trainer(policy, device, *overrides, length=toy.LENGTH):
    settings = load_settings(
        "paper", [f"data.max_ending_tokens={length}", *(f"adversarial.{o}" for o in overrides)]
    )
    dist = DistContext(device)
    ctx = TrainContext(settings, None, None, None, dist, toy.hardware(device), Meter(dist))
    return PolicyGradientTrainer(ctx, policy)


def loss_of(trainer, batch, experience):
    inputs = trainer.inputs(batch, experience, trainer.advantages(batch, experience))
    return trainer.objective(inputs, trainer._settings).value


def experience(policy, network, copies, device, step=0, how=TWO_ROLLOUTS):
    contexts = toy.make_contexts(device).repeat_interleave(copies, dim=0)
    human = toy.every_ending(device)[[2, 5, 6]].repeat_interleave(copies, dim=0)
    rng_keys = example_keys(len(contexts), "reinforce", step)
    batch = repeat_in_groups(Batch(contexts, human, contexts, human, rng_keys), how.group_size)
    drawn, rewards = toy.sample_and_score(
        *(
            policy,
            network,
            batch.contexts,
            batch.rng_keys,
            min(how.effective_rollouts, 2),
            toy.hardware(device),
        ),
        temperature=how.temperature,
        stride=how.effective_stride,
    )
    return batch, Experience(drawn.endings.long(), drawn.log_probs, 0, 0, rewards)


def expected_reward(policy, network, device, temperature=1.0):
    """J of equation 2, by enumeration."""
    return (
        sum(
            toy.exact_probabilities(policy, context, temperature)
            @ toy.exact_scores(network, context)
            for context in toy.make_contexts(device)
        )
        / 3
    )


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, "baseline=prefix") for kind in toy.KINDS),
        ("lstm", "baseline=running_mean temperature=0.7"),
        ("lstm", "baseline=prefix credit=stride stride=2"),
        ("lstm", "credit=group group=2"),
    ],
)
def test_the_mean_gradient_is_the_exact_one(device, kind, options):
    policy, network = toy.make_policy(device, kind=kind), toy.make_discriminator(device)
    trainer = make_trainer(policy, device, *options.split())
    how = trainer._settings

    loss = loss_of(trainer, *experience(policy, network, 15_000, device, how=how))

    exact = toy.gradient(-expected_reward(policy, network, device, how.temperature), policy)
    estimate = toy.gradient(loss / (45_000 * how.group_size), policy)
    assert (estimate - exact).norm() < 0.08 * exact.norm()


def test_normalised_advantages_do_not_depend_on_the_rewards_unit(device):
    policy, how = toy.make_policy(device), AdversarialSettings(credit="group")
    batch, drawn = experience(policy, toy.make_discriminator(device), 10, device, how=how)
    plain, normalising = (
        make_trainer(policy, device, "credit=group", f"normalize={on}") for on in (False, True)
    )

    advantages = plain.advantages(batch, drawn)
    normalised = normalising.advantages(batch, replace(drawn, rewards=100 * drawn.rewards))

    assert_close(normalised, advantages / advantages[drawn.mask].square().mean().sqrt())


def test_clipping_bounds_how_far_many_epochs_move_the_policy(device):
    def moved(*overrides):
        policy = toy.make_policy(device)
        batch, drawn = experience(policy, toy.make_discriminator(device), 30, device)
        make_trainer(policy, device, "learning_rate=0.001", *overrides).update(batch, drawn)
        after = policy(batch.contexts, drawn.endings)
        return (after - drawn.log_probs)[drawn.mask].abs().mean()

    clipped = moved("epochs=40", "clip=0.05")
    assert 2 * moved("epochs=1") < clipped < moved("epochs=40", "clip=0.9") / 2


def test_real_rewards_teach_and_shuffled_ones_do_not(kind, device):
    network = toy.make_discriminator(device)

    def gain(turn, *overrides):
        policy = toy.make_policy(device, kind=kind)
        before = expected_reward(policy, network, device).item()
        trainer = make_trainer(policy, device, "learning_rate=0.004", "baseline=prefix", *overrides)
        for step in range(30):
            trainer.update(*experience(policy, network, 64, device, 30 * turn + step))
        return expected_reward(policy, network, device).item() - before

    # Adam makes full-sized steps out of noise, so one control wanders, in no direction.
    # It takes many to show that, so the next test, which is exact, does it for transformers.
    assert (real := gain(0)) > 0.1
    if kind == "lstm":
        assert abs(np.mean([gain(turn, "shuffle_rewards=true") for turn in range(6)])) < real / 4


@pytest.mark.parametrize("kind", ["lstm", *toy.SLOW_KINDS])
def test_the_controls_mean_gradient_is_zero(kind, device):
    policy, network = toy.make_policy(device, kind=kind), toy.make_discriminator(device)
    trainer = make_trainer(policy, device, "shuffle_rewards=true")

    loss = loss_of(trainer, *experience(policy, network, 15_000, device))

    exact = toy.gradient(expected_reward(policy, network, device), policy)
    assert toy.gradient(loss / 45_000, policy).norm() < 0.1 * exact.norm()


def test_padding_changes_no_part_of_the_loss(kind, device):
    policy = toy.make_policy(device, kind=kind)
    batch, drawn = experience(policy, toy.make_discriminator(device), 10, device)
    endings, log_probs, rewards = (
        F.pad(t, (0, 3)) for t in (drawn.endings, drawn.log_probs, drawn.rewards)
    )
    terms = ("baseline=prefix", "teacher_forcing=0.3", "kl=0.2")
    narrow, wide = (make_trainer(policy, device, *terms, length=n) for n in (4, 7))
    toy.nudge(policy)

    plain, padded = (
        loss_of(narrow, batch, drawn),
        loss_of(wide, batch, Experience(endings, log_probs, 0, 0, rewards)),
    )

    assert_close(plain, padded)
    assert_close(toy.gradient(plain, policy), toy.gradient(padded, policy), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("counterweight", ["teacher_forcing=0.05", "kl=0.2"])
def test_the_reward_scale_changes_the_direction_of_adams_update(device, counterweight):
    def update(scale):
        policy = toy.make_policy(device)
        trainer = make_trainer(policy, device, counterweight, f"reward_scale={scale}")
        policy.generator.output_bias.data[toy.A] += 1  # away from the anchor
        before = flatten_weights(policy)
        trainer.update(*experience(policy, toy.make_discriminator(device), 40, device))
        return flatten_weights(policy) - before

    assert F.cosine_similarity(update(1), update(1), dim=0) > 0.999
    assert F.cosine_similarity(update(0.2), update(5), dim=0) < 0.8


@pytest.mark.parametrize(("max_lag", "d_steps", "g_steps"), [(0, 2, 3), (1, 1, 1), (2, 0, 2)])
def test_batches_lag_by_the_bound_and_no_more(tmp_path, max_lag, d_steps, g_steps):
    steps = [f"adversarial.{name}_steps={n}" for name, n in (("d", d_steps), ("g", g_steps))]
    run = train_locally(
        tmp_path, *TINY, *steps, f"adversarial.max_lag={max_lag}", "adversarial.learning_rate=0.003"
    )

    assert max(column(run, "adversarial", "lag")) == max_lag
    assert (column(run, "adversarial", "log_prob_gap")[-1] > 1e-3) == (max_lag > 0)
    state = run.checkpoints.latest("adversarial").tensors
    assert state["generator.optimizer.0.step"] == 4 * g_steps
    assert state.get("discriminator.optimizer.0.step", 0) == 4 * d_steps
    assert np.isfinite(weights(run).numpy()).all()


@pytest.mark.parametrize("kind", toy.SLOW_KINDS)
@pytest.mark.parametrize("max_lag", [0, 1])
def test_a_pretrained_sampler_lags_by_the_bound_and_no_more(
    tmp_path, pretrained_run, kind, max_lag
):
    source, overrides = pretrained_run(kind)
    changes = f"adversarial={{steps: 2, rollouts: 1, max_lag: {max_lag}, learning_rate: 0.01}}"

    run = train_locally(tmp_path, *overrides, changes, source=source)

    assert column(run, "adversarial", "lag") == [0, max_lag]
    assert (column(run, "adversarial", "log_prob_gap")[-1] > 1e-3) == (max_lag > 0)
