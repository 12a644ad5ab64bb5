"""Rewards of the user's own, from the recipe to the report."""

import shutil
import sys

import pytest
import torch
from torch.testing import assert_close

import storyray
from storyray import StoryrayError
from storyray.config.rewards import Reward
from storyray.data.corpus import encode_contexts
from storyray.endings.training.rollout_workers import (
    LocalRolloutWorkers,
    RolloutRequest,
    ScorerSpec,
)
from storyray.models.inference import Sampler, Scorer
from storyray.models.policy import Sampling
from storyray.models.weights import flatten_weights
from storyray.narrative.ddpg.episodes import collect_episodes
from storyray.narrative.environment import OwnRewards, StoryVectorEnv
from storyray.narrative.narrator import Narrator
from storyray.systems.recipes import load_settings
from storyray.tuning.sweep import load_sweep
from tests import toy
from tests.local import TINY, TINY_NARRATIVE, TRAINED, column, narrate_locally, train_locally
from tests.rewards import functions
from tests.scripts import LEARNS

BREVITY = "rewards.short.function=tests.rewards.functions:brevity"


@pytest.mark.parametrize("stride", [1, 3])
def test_a_tokens_reward_is_the_weighted_sum_over_its_completions(trained, stride):
    story = (
        "rewards.stops={function: 'tests.rewards.functions:sentences', reads: story, weight: -2}"
    )
    rewards = load_settings("smoke", [BREVITY, story, "rewards.discriminator.weight=0.5"]).rewards
    policy, network = (
        trained.models.load_policy("mle"),
        trained.models.load_discriminator("mle"),
    )
    tokenizer, stories = trained.tokenizer, [["Mia ran."], ["Tom sat.", "He ate."]]
    contexts, keys, setup = (
        encode_contexts(stories, tokenizer, 96),
        torch.arange(2),
        toy.hardware("cpu"),
    )
    workers = LocalRolloutWorkers(policy, ScorerSpec(network, rewards, tokenizer), setup)
    generator, discriminator = (workers.publish(flatten_weights(m), 0) for m in (policy, network))

    found = workers.submit(
        RolloutRequest(contexts, keys, 7, 1.0, generator, 2, discriminator, stride)
    )()

    tokens = Sampler(policy, setup).sample(contexts, keys, 2, 7, Sampling(), stride).tokens
    total = 0.5 * Scorer(network, setup).scores(contexts, tokens, stride)
    for row, branches in enumerate(tokens.tolist()):
        texts = list(map(tokenizer.decode, branches))
        total[row] += torch.tensor(functions.brevity(texts))
        total[row] -= 2 * (torch.tensor(functions.sentences(texts)) + len(stories[row]))
        assert found.scores["short"][row] == pytest.approx(functions.brevity(texts)[0])
    for row, place in found.endings.nonzero().tolist():
        fork = place // stride
        chosen = slice(0, 1) if fork == 6 // stride else slice(1 + 2 * fork, 3 + 2 * fork)
        assert_close(found.rewards[row, place], total[row, chosen].mean())


def test_a_reward_steers_the_model_that_is_kept_and_its_control_does_not(trained, tmp_path):
    how = (
        "adversarial={steps: 30, check_every: 15, d_steps: 0, learning_rate: 0.003, credit: group}"
    )
    steered = (*TRAINED, how, "adversarial.max_drift=9", BREVITY, "rewards.discriminator.weight=0")

    def gain(name, *overrides):
        run = train_locally(
            tmp_path / name, *steered, "rewards.short.weight=10", *overrides, source=trained
        )
        assert column(run, "adversarial", "reward") == pytest.approx(
            [10 * score for score in column(run, "adversarial", "reward/short")]
        )
        done = run.results["adversarial"]
        return done["reward/short"] - done["reward/short_before"]

    steered_gain = gain("real")
    assert steered_gain > 0.05
    assert gain("control", "adversarial.shuffle_rewards=true") < steered_gain / 3


@pytest.mark.slow
def test_the_narrative_agent_is_steered_by_the_same_kind_of_function(
    narrative_run, scripts, tmp_path
):
    shun = "rewards.sea={function: 'tests.rewards.functions:voyages', weight: -20}"

    run = narrate_locally(tmp_path, *LEARNS, shun, data=scripts, source=narrative_run)

    steered, free = (
        sum(functions.voyages(map(" ".join, storyray.narrate(r.path, 200))))
        for r in (run, narrative_run)
    )
    assert steered < free / 2
    assert run.results["ddpg"]["reward/sea"] == pytest.approx(steered / 200, abs=0.15)


def test_a_narratives_gains_add_up_to_its_score_and_count_by_their_weight(tiny_narrative_run):
    narrator, scales = Narrator(tiny_narrative_run), tiny_narrative_run.settings.reward
    reward = Reward(function="tests.rewards.functions:brevity", weight=3)
    own = OwnRewards({"short": reward}, narrator.space.sentences)
    steered, plain = (StoryVectorEnv(narrator.env_spec, scales, 6, each) for each in (own, None))

    with_reward, without = (
        collect_episodes(envs, tiny_narrative_run.load_actor(), range(6), 1).totals
        for envs in (steered, plain)
    )

    texts = [" ".join(own.sentences[e] for e in story) for story in steered.story_state.stories()]
    assert_close(with_reward["reward/short"], torch.tensor(functions.brevity(texts)))
    assert_close(with_reward["return"], without["return"] + 3 * with_reward["reward/short"])


def test_using_a_run_imports_no_function_that_it_names(
    tiny, tiny_narrative_run, tmp_path, monkeypatch
):
    imported = tmp_path / "imported"
    (tmp_path / "theirs.py").write_text(
        f"open({str(imported)!r}, 'w')\ndef score(texts): return [len(t) for t in texts]"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    named = "rewards.theirs.function=theirs:score"
    ending_run = train_locally(tmp_path / "endings", *TINY, named, source=tiny).path
    narrative_run = narrate_locally(
        tmp_path / "narrative", *TINY_NARRATIVE, named, source=tiny_narrative_run
    ).path
    imported.unlink()

    list(storyray.generate(storyray.export(ending_run, tmp_path / "model"), "Mia ran."))
    storyray.narrate(narrative_run, ending=ending_run)
    page = storyray.report(ending_run, narrative_run, stories=5, temperatures=[]).read_text()
    storyray.bench_credit(ending_run, ["adversarial.batch_size=4"], seeds=0, batches=2)

    assert "its reward &#39;theirs&#39; went from" in page
    assert not imported.exists()
    assert "theirs" not in sys.modules


def test_a_bad_reward_is_refused_before_a_run_is_made(tmp_path):
    bad = "rewards.bad.function=tests.rewards.functions:too_few"

    with pytest.raises(StoryrayError, match="The reward 'bad'"):
        storyray.train("smoke", "sample", tmp_path / "run", [bad])
    assert not (tmp_path / "run").exists()


def test_a_run_does_not_resume_with_a_reward_more_or_less(tiny, tmp_path):
    shutil.copytree(tiny.path, tmp_path / "plain")
    train_locally(tmp_path / "steered", *TINY, BREVITY, source=tiny)

    with pytest.raises(StoryrayError, match=r"rewards.short.function=null there"):
        train_locally(tmp_path / "plain", *TINY, BREVITY)
    with pytest.raises(StoryrayError, match=r"brevity\" there, null here"):
        train_locally(tmp_path / "steered", *TINY)
    train_locally(tmp_path / "steered", *TINY, BREVITY, "rewards.short.timeout=5")
    with pytest.raises(StoryrayError, match=r"they differ in rewards\.short"):
        storyray.evaluate(tmp_path / "plain", tmp_path / "steered")


@pytest.mark.parametrize(
    ("recipe", "overrides", "message"),
    [
        ("smoke", ["rewards.short.weight=2"], "rewards.short needs a function or a classifier"),
        ("smoke", ["rewards.short.function=brevity.py"], "Write it as module:name"),
        ("smoke", ["rewards.short=a:b"], "is a section. Set one of: rewards.short.weight"),
        ("smoke", ["rewards.short.wieght=2"], "Did you mean 'rewards.NAME.weight'"),
        ("smoke", ["rewards.discriminator.weight=0"], "Every reward has weight 0"),
        ("smoke", ["rewards.discriminator.function=a:b"], "takes only a weight"),
        ("smoke", ["adversarial={credit: group, group: 5}"], "a multiple of group=5"),
        ("smoke", ["generator.lora_rank=4"], "needs generator.pretrained"),
        ("narrative", ["rewards.theme.function=a:b"], "'theme' cannot name a reward"),
    ],
)
def test_a_mistake_in_the_settings_is_explained(recipe, overrides, message):
    with pytest.raises(StoryrayError, match=message):
        load_settings(recipe, overrides)


def test_weights_can_be_swept_and_trials_ranked_by_a_reward(tmp_path):
    space = "space: {rewards.short.weight: {low: 0.1, high: 10, log: true}}"
    (tmp_path / "sweep.yaml").write_text(f"recipe: smoke\nsearch: random\n{space}")

    sweep = load_sweep(tmp_path / "sweep.yaml", [BREVITY, "metric=reward/short"])

    assert sweep.settings({"rewards.short.weight": 3}).rewards["short"].weight == 3
    assert (sweep.sign, sweep.swept_by("discriminator")) == (1, [])
