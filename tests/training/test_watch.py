import numpy as np
import pytest
import torch

from storyray.evaluation.estimates import Estimate
from storyray.models.weights import learned
from storyray.training import watch
from storyray.training.learner import Learner
from tests import toy
from tests.local import TINY, TRAINED, borrowing, column, train_locally, weights

CHECKED = (*TRAINED, "adversarial.check_every=2", "logging.every=1")


def start_of(run, name):
    (first,) = (row for row in run.metrics.rows() if row["step"] == 0)
    return first[f"validation/{name}"]


def test_a_forced_collapse_is_named_and_the_model_kept_is_from_before_it(
    tmp_path, trained, monkeypatch, caplog
):
    update, updates = Learner.update, []

    def collapse_in_the_fifth(learner, loss, rate):
        updates.append(loss)
        if len(updates) == 5:
            learner.network.generator.output_bias.data[-1] += 30
        return update(learner, loss, rate)

    settings = (*CHECKED, "adversarial.d_steps=0")
    sound = train_locally(tmp_path / "sound", *settings, "adversarial.steps=4", source=trained)
    monkeypatch.setattr(Learner, "update", collapse_in_the_fifth)

    run = train_locally(tmp_path / "run", *settings, "adversarial.steps=8", source=trained)

    assert caplog.text.count("The generator collapsed by step 6") == 1
    assert column(run, "adversarial", "validation/collapsed") == [0, 0, 1, 1]
    assert "collapsed by step 6" in run.metrics.troubles()[0]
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


def test_the_latest_model_that_is_as_close_as_the_best_is_kept(tmp_path, trained, monkeypatch):
    # The first is the MLE model's, which does not compete. Each is sure to within 0.04.
    scores = iter([0.9, 0.1, 0.3, 0.28, 0.25])
    noise = np.tile([-0.2, 0.2], 50)
    monkeypatch.setattr(watch, "closeness", lambda *texts: Estimate.mean(next(scores) + noise))

    run = train_locally(tmp_path, *CHECKED, "adversarial.steps=8", source=trained)

    assert run.results["adversarial"]["kept_step"] == 6
    assert run.metrics.troubles() == []


def test_a_saturated_discriminator_is_named(tmp_path, caplog, borrowed, kind):
    strong = "discriminator={steps: 40, batch_size: 32, learning_rate: 0.02, mismatched: 0}"
    run = train_locally(
        tmp_path, *borrowed(kind)[1], "mle.steps=1", strong, "discriminator.encoder=null"
    )

    assert "The discriminator saturated by step 3" in caplog.text
    assert column(run, "adversarial", "validation/saturated")[0] == 1


@pytest.mark.parametrize("kind", toy.KINDS[1:])
def test_a_pretrained_generators_collapse_is_named_and_not_kept(tmp_path, hub, kind, monkeypatch):
    update, updates = Learner.update, []

    def collapse_in_the_second(learner, loss, rate):
        updates.append(update(learner, loss, rate))
        for parameter in learned(learner.network).values() if len(updates) == 2 else ():
            parameter.data.fill_(1)
        return updates[-1]

    watched = "adversarial={steps: 2, d_steps: 0, check_every: 1, keep: best}"
    family, *lora = kind.split()
    varied = (*TINY, *borrowing(hub, family, bool(lora)), "mle.steps=100", watched)
    source = train_locally(tmp_path / "source", *varied)
    monkeypatch.setattr(Learner, "update", collapse_in_the_second)

    run = train_locally(tmp_path / "run", *varied, source=source)

    assert column(run, "adversarial", "validation/collapsed") == [0, 1]
    assert "collapsed by step 2" in run.metrics.troubles()[0]
    assert run.results["adversarial"]["kept_step"] == 1
