import itertools

import pytest
import torch

from storyray import StoryrayError, evaluate, narrate
from storyray.evaluation.estimates import Estimate
from storyray.narrative.features import PARSER
from storyray.narrative.resemblance import Resemblance
from storyray.narrative.run import NarrativeRun
from tests.local import TINY_NARRATIVE, column, narrate_locally
from tests.scripts import LEARNS, step_of


def assert_same_state(one, other):
    actual, expected = (dict(run.checkpoints.latest("ddpg").tensors) for run in (one, other))
    del actual["seconds"], expected["seconds"]
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    assert one.model_file("ddpg").read_bytes() == other.model_file("ddpg").read_bytes()


def test_ddpg_learns_the_order_and_the_topics_that_an_untrained_actor_lacks(narrative_run, scripts):
    metrics = evaluate(narrative_run.path, gold=scripts, stories=200)
    agent, untrained = metrics["agent"], metrics["untrained"]

    assert agent["order"] > max(0.95, untrained["order"] + 0.1)
    assert agent["topic"] > max(0.95, untrained["topic"] + 0.1)
    assert 4 < agent["length"] < 9
    assert agent["topics"] == 3


@pytest.mark.parametrize(("phase", "step"), [("skipgram", 5), ("ddpg", 5)])
def test_a_resumed_run_equals_an_unbroken_one_with_its_replay_and_noise(
    tmp_path, tiny_narrative_run, caplog, phase, step
):
    def die(progress):
        if (progress.phase, progress.step) == (phase, step):
            raise KeyboardInterrupt

    caplog.set_level("INFO")
    with pytest.raises(KeyboardInterrupt):
        narrate_locally(tmp_path, *TINY_NARRATIVE, "logging.checkpoint_seconds=0", report=die)
    run = narrate_locally(tmp_path, *TINY_NARRATIVE)

    assert f"Resuming from {phase} step {step - 1}." in caplog.text
    assert_same_state(run, tiny_narrative_run)
    assert column(run, "ddpg", "noise") == column(tiny_narrative_run, "ddpg", "noise")
    assert tiny_narrative_run.checkpoints.latest("ddpg").tensors["student.replay.added"] > 60


def test_a_run_from_anothers_embeddings_and_given_more_steps_equals_an_unbroken_one(
    tmp_path, tiny_narrative_run
):
    narrate_locally(tmp_path, *TINY_NARRATIVE, "ddpg.steps=3", source=tiny_narrative_run)
    assert_same_state(narrate_locally(tmp_path, *TINY_NARRATIVE), tiny_narrative_run)

    with pytest.raises(StoryrayError, match=r"reward\.order=4\.0 there, 1\.0 here"):
        narrate_locally(tmp_path, *TINY_NARRATIVE, "reward.order=1")
    with pytest.raises(StoryrayError, match=r"skipgram\.width=8 there"):
        narrate_locally(
            tmp_path / "other", *TINY_NARRATIVE, "skipgram.width=4", source=tiny_narrative_run
        )


def test_a_run_of_the_other_system_is_not_resumed(tiny):
    with pytest.raises(StoryrayError, match="is a run of the endings system"):
        narrate_locally(tiny.path, *TINY_NARRATIVE)


def test_divergence_stops_the_run_and_reaches_no_saved_weight(tmp_path, tiny_narrative_run):
    with pytest.raises(StoryrayError, match="diverged"):
        narrate_locally(tmp_path, *TINY_NARRATIVE, "reward.order=1e38", source=tiny_narrative_run)
    assert not (tmp_path / "models" / "actor.safetensors").exists()


def test_the_papers_recipe_trains_and_tells_from_an_unseen_sentence(tmp_path):
    pytest.importorskip(PARSER)
    run = narrate_locally(tmp_path, *TINY_NARRATIVE, recipe="narrative-paper")

    (story,) = narrate(run.path, start="Nobody baked this cake.")
    assert story[0] == "Nobody baked this cake."
    assert story[1:]
    assert set(story[1:]) <= set(run.corpus.training_events)
    assert not any(column(run, "ddpg", "reward/order") + column(run, "ddpg", "reward/theme"))


def test_three_short_stories_are_enough_to_run(tmp_path):
    (tmp_path / "few.json").write_text('["他来了。他走了。", "One came. It left.", ["!!!", "???"]]')
    run = narrate_locally(tmp_path / "run", *TINY_NARRATIVE, data=tmp_path / "few.json")
    assert set(narrate(run.path)[0]) <= set(run.corpus.training_events)


@pytest.mark.slow
def test_an_authors_goal_is_reached_more_often(tmp_path, narrative_run, scripts):
    def reached(run):
        stories = narrate(run.path, 200, start="Ana saw the kettle.")
        return sum(("garden", 4) in map(step_of, story) for story in stories) / 200

    goal = ("reward.goal_event=Bo planted seeds.", "reward.goal=50")
    run = narrate_locally(tmp_path, *LEARNS, *goal, data=scripts, source=narrative_run)

    assert reached(run) > 0.5 > 0.1 > reached(narrative_run)


def test_a_resumed_run_takes_topics_that_were_edited(tmp_path):
    for topic in ("cats", "dogs"):
        rows = (f"{topic},Bo ran {miles} miles. He fell." for miles in range(9))
        (tmp_path / "s.csv").write_text("\n".join(["topic,text", *rows]))
        run = narrate_locally(tmp_path / "run", *TINY_NARRATIVE, data=tmp_path / "s.csv")

        assert NarrativeRun.open(run.path).corpus.topics == [topic]


def test_equal_rewards_are_named_and_the_untrained_actor_is_kept(
    tmp_path, tiny_narrative_run, caplog
):
    terms = ("expected", "aim", "unexpected", "order", "theme", "repeat", "ending")
    run = narrate_locally(
        tmp_path, *TINY_NARRATIVE, *(f"reward.{t}=0" for t in terms), source=tiny_narrative_run
    )

    assert caplog.text.count("The rewards were flat up to step 2") == 1
    assert run.results["ddpg"]["kept_step"] == 0


def test_an_actor_that_earns_more_with_stories_less_like_peoples_is_not_kept(
    tmp_path, tiny_narrative_run, monkeypatch
):
    def train(later_resemblance):
        scores = itertools.chain([0.2], itertools.repeat(later_resemblance))
        monkeypatch.setattr(Resemblance, "__call__", lambda *_: Estimate.mean([next(scores)] * 2))
        learning = (*TINY_NARRATIVE, "ddpg={actor_learning_rate: 0.02, tau: 0.2}")
        out = tmp_path / str(later_resemblance)
        return narrate_locally(out, *learning, source=tiny_narrative_run)

    sound, run = train(0.3), train(0.1)

    assert column(run, "ddpg", "validation/degenerate") == [1, 1, 1]
    assert run.results["ddpg"]["kept_step"] == 0 < sound.results["ddpg"]["kept_step"]
