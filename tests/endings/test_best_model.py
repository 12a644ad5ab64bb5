import itertools

import numpy as np
import pytest
import torch

from storyray.endings.training import validation
from storyray.evaluation.estimates import Estimate
from storyray.models.weights import trainable
from storyray.training.train_state import TrainState
from tests import toy
from tests.degenerate import WRITERS, spoil
from tests.local import TINY, TRAINED, column, train_locally, weights, with_pretrained

BEST = "adversarial.keep=best"
CHECKED = (*TRAINED, BEST, "adversarial.check_every=2", "logging.every=1")


def start_of(run, name):
    (first,) = (row for row in run.metrics.rows() if row["step"] == 0)
    return first[f"validation/{name}"]


def scripted(monkeypatch, scores):
    """Closeness takes these values, from the MLE model's on. Each is sure to within 0.04."""
    scores, noise = iter(scores), np.tile([-0.2, 0.2], 50)
    monkeypatch.setattr(validation, "closeness", lambda *texts: Estimate.mean(next(scores) + noise))


def test_a_forced_collapse_is_named_and_the_model_kept_is_from_before_it(
    tmp_path, trained, monkeypatch, caplog
):
    update, updates = TrainState.update, []
    scripted(monkeypatch, itertools.repeat(0))

    def collapse_in_the_fifth(learner, loss, rate):
        updates.append(loss)
        if len(updates) == 5:
            learner.network.generator.output_bias.data[-1] += 30
        return update(learner, loss, rate)

    settings = (*CHECKED, "adversarial.d_steps=0")
    sound = train_locally(tmp_path / "sound", *settings, "adversarial.steps=4", source=trained)
    monkeypatch.setattr(TrainState, "update", collapse_in_the_fifth)

    run = train_locally(tmp_path / "run", *settings, "adversarial.steps=8", source=trained)

    assert caplog.text.count("The generator collapsed by step 6") == 1
    assert column(run, "adversarial", "validation/collapsed") == [0, 0, 1, 1]
    assert "collapsed by step 6" in run.metrics.problems()[0]
    assert 0 < run.results["adversarial"]["kept_step"] <= 4
    assert torch.equal(weights(run), weights(sound))
    for figure in ("perplexity", "discriminator_accuracy"):  # of the model kept, not of the last
        assert run.results["adversarial"][figure] == sound.results["adversarial"][figure]


def test_when_no_check_is_passed_the_mle_model_stays_unless_the_last_is_asked_for(
    tmp_path, trained, caplog
):
    wild = (*CHECKED, "adversarial.learning_rate=0.3")

    best = train_locally(tmp_path / "best", *wild, source=trained)
    last = train_locally(tmp_path / "last", *wild, "adversarial.keep=last", source=trained)

    assert "drifted from human text by step 2" in caplog.text
    assert column(best, "adversarial", "validation/perplexity")[0] > 1.5 * start_of(
        best, "perplexity"
    )
    assert torch.equal(weights(best), weights(best, "mle"))
    assert not torch.equal(weights(last), weights(last, "mle"))
    assert [run.results["adversarial"]["kept_step"] for run in (best, last)] == [0, 2]


@pytest.mark.parametrize(
    ("scores", "kept"),
    [([0.2, 0.1, 0.3, 0.28, 0.25], 3), ([0.3, 0.29, 0.1, 0.28, 0.29], 0)],
    ids=["a tie goes to the later", "the MLE model competes"],
)
def test_the_latest_model_as_close_as_the_best_is_kept_unless_it_is_below_the_mle_model(
    tmp_path, tiny, monkeypatch, scores, kept
):
    scripted(monkeypatch, scores)

    run = train_locally(tmp_path, *TINY, BEST, "adversarial.check_every=1", source=tiny)

    assert run.results["adversarial"]["kept_step"] == kept
    assert torch.equal(weights(run), weights(run, "mle")) == (kept == 0)


def test_a_resumed_run_remembers_its_best_model(tmp_path, tiny, monkeypatch):
    def stop_after_step_2(progress):
        if progress.step == 3:
            raise KeyboardInterrupt

    settings = (*TINY, BEST, "adversarial.check_every=1", "logging.checkpoint_seconds=0")
    scripted(monkeypatch, [0.2, 0.5, 0.1, 0.1, 0.3, 0.3])
    with pytest.raises(KeyboardInterrupt):
        train_locally(tmp_path / "run", *settings, source=tiny, report=stop_after_step_2)
    run = train_locally(tmp_path / "run", *settings)
    scripted(monkeypatch, [0, 0])
    first = train_locally(tmp_path / "first", *settings, "adversarial.steps=1", source=tiny)

    assert run.results["adversarial"]["kept_step"] == 1
    assert torch.equal(weights(run), weights(first))


@pytest.mark.parametrize("writer", sorted(WRITERS.keys() - {"pad with a name"}))
def test_a_degenerate_writer_is_never_kept(tmp_path, trained, monkeypatch, writer):
    closeness, checks = validation.closeness, []

    def spoil_after_step_0(space, endings, stories):
        checks.append(endings)
        spoilt = spoil(writer, [story[:-1] for story in stories], checks[0])
        return closeness(space, spoilt if checks[1:] else endings, stories)

    monkeypatch.setattr(validation, "closeness", spoil_after_step_0)
    run = train_locally(tmp_path, *TRAINED, BEST, "adversarial.steps=1", source=trained)

    assert run.results["adversarial"]["kept_step"] == 0


@pytest.mark.parametrize("credit", ["token", "group"])
def test_equal_rewards_are_named_and_nothing_is_kept_of_them(tmp_path, tiny, caplog, credit):
    flat = "rewards={discriminator: {weight: 0}, same.function: 'tests.rewards.functions:constant'}"
    sizes = f"adversarial={{credit: {credit}, batch_size: 8}}"

    run = train_locally(tmp_path, *TINY, BEST, flat, sizes, source=tiny)

    assert caplog.text.count("The rewards were flat up to step 3") == 1
    assert "flat up to step 3" in run.metrics.problems()[-1]
    assert run.results["adversarial"]["kept_step"] == 0
    assert column(tiny, "adversarial", "validation/flat") == [0, 0]


@pytest.mark.parametrize("kind", ["lstm", *toy.SLOW_KINDS])
def test_a_saturated_discriminator_is_named(tmp_path, caplog, pretrained_run, kind):
    strong = "discriminator={steps: 40, batch_size: 32, learning_rate: 0.02, mismatched: 0}"
    run = train_locally(
        tmp_path, *pretrained_run(kind)[1], "mle.steps=1", strong, "discriminator.encoder=null"
    )

    assert "The discriminator saturated by step 3" in caplog.text
    assert column(run, "adversarial", "validation/saturated")[0] == 1


@pytest.mark.parametrize("kind", toy.KINDS[1:])
def test_a_pretrained_generators_ruin_is_named_and_not_kept(tmp_path, hub, kind, monkeypatch):
    update, updates = TrainState.update, []
    scripted(monkeypatch, itertools.repeat(0))

    def ruin_in_the_second(learner, loss, rate):
        updates.append(update(learner, loss, rate))
        for parameter in trainable(learner.network).values() if len(updates) == 2 else ():
            parameter.data.fill_(1)
        return updates[-1]

    watched = "adversarial={steps: 2, d_steps: 0, check_every: 1, keep: best}"
    family, *lora = kind.split()
    varied = (*TINY, *with_pretrained(hub, family, bool(lora)), "mle.steps=100", watched)
    source = train_locally(tmp_path / "source", *varied)
    monkeypatch.setattr(TrainState, "update", ruin_in_the_second)

    run = train_locally(tmp_path / "run", *varied, source=source)

    assert column(run, "adversarial", "validation/drifted") == [0, 1]
    assert "by step 2" in run.metrics.problems()[0]
    assert run.results["adversarial"]["kept_step"] == 1
