import logging
import math

import pytest
import torch

from storyray.endings.run import EndingRun
from storyray.errors import StoryrayError
from storyray.models.policy import Policy
from storyray.runs.files import read_tensors
from tests.local import TINY, TINY_NARRATIVE, column, train_locally, weights

EVERY_STEP = "logging.checkpoint_seconds=0"


class Interrupted(Exception):
    pass


def interrupt(out, phase, step, *overrides):
    """Stops after the step's metrics are written and before its checkpoint is."""

    def report(progress):
        if (progress.phase, progress.step) == (phase, step):
            raise Interrupted

    with pytest.raises(Interrupted):
        train_locally(out, *TINY, EVERY_STEP, *overrides, report=report)
    return EndingRun.open(out)


@pytest.mark.parametrize(
    ("phase", "step"), [("mle", 4), ("discriminator", 1), ("discriminator", 3), ("adversarial", 4)]
)
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, tiny, caplog, phase, step):
    caplog.set_level(logging.INFO)
    interrupt(tmp_path, phase, step)

    run = train_locally(tmp_path, *TINY)

    assert f"Resuming from {phase} step {step - 1}." in caplog.text
    assert torch.equal(weights(run), weights(tiny))
    for name in ("step", "reward"):
        assert column(run, "adversarial", name) == column(tiny, "adversarial", name)
    assert column(run, "mle", "loss") == column(tiny, "mle", "loss")


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[:-100], lambda b: b"", lambda b: b[:-9] + bytes([b[-9] ^ 1]) + b[-8:]],
    ids=["cut short", "emptied", "one bit changed"],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path, tiny, caplog, damage):
    caplog.set_level(logging.INFO)
    interrupt(tmp_path, "adversarial", 4)
    newest = tmp_path / "checkpoints" / "adversarial-0000003.safetensors"
    newest.write_bytes(damage(newest.read_bytes()))

    run = train_locally(tmp_path, *TINY)

    assert caplog.text.count("Going back") == 1
    assert "Resuming from adversarial step 2." in caplog.text
    assert torch.equal(weights(run), weights(tiny))
    assert len(list((tmp_path / "checkpoints").iterdir())) == 2


@pytest.mark.parametrize("file", ["checkpoints/.mle-0000004.safetensors.partial", "metrics.jsonl"])
def test_a_full_disk_is_named_and_leaves_the_last_checkpoint(tmp_path, tiny, file):
    def fill(progress):
        if (progress.phase, progress.step) == ("mle", 3):
            (tmp_path / file).unlink(missing_ok=True)
            (tmp_path / file).symlink_to("/dev/full")

    with pytest.raises(StoryrayError, match=r"Cannot write .*: No space left on device"):
        train_locally(tmp_path, *TINY, EVERY_STEP, report=fill)

    assert EndingRun.open(tmp_path).checkpoints.latest("mle").step == 3
    (tmp_path / file).unlink(missing_ok=True)
    assert torch.equal(weights(train_locally(tmp_path, *TINY)), weights(tiny))


@pytest.mark.parametrize("rate", [1e20, 1e39])
@pytest.mark.parametrize(
    "setting",
    [
        "mle.learning_rate",
        "mle.steps=1 mle.learning_rate",
        "discriminator.learning_rate",
        "adversarial.learning_rate",
        "adversarial.steps=1 adversarial.keep=last adversarial.learning_rate",
        "adversarial.discriminator_learning_rate",
        "skipgram.learning_rate",
        "ddpg.critic_learning_rate",
    ],
)
def test_any_divergence_is_named_and_no_file_holds_it(tmp_path, setting, rate):
    narrative = setting.startswith(("skipgram", "ddpg"))
    recipe, sizes = ("narrative", TINY_NARRATIVE) if narrative else ("smoke", TINY)

    with pytest.raises(StoryrayError, match=r"^Training diverged"):
        train_locally(tmp_path, *sizes, EVERY_STEP, *f"{setting}={rate}".split(), recipe=recipe)

    for file in tmp_path.rglob("*.safetensors"):
        assert all(t.isfinite().all() for t in read_tensors(file)[0].values() if t.dim())


def test_more_steps_extend_a_finished_run_exactly(tmp_path, tiny):
    train_locally(tmp_path, *TINY, "adversarial.steps=2")
    assert torch.equal(weights(train_locally(tmp_path, *TINY)), weights(tiny))


def test_logging_settings_do_not_change_the_weights(tmp_path, tiny):
    run = train_locally(tmp_path, *TINY, "logging.every=3", "logging.validations=4")
    assert torch.equal(weights(run), weights(tiny))


def test_reusing_pretraining_equals_doing_it_again(tmp_path, tiny):
    seen = set()
    run = train_locally(tmp_path, *TINY, source=tiny, report=lambda p: seen.add(p.phase))

    assert seen == {"adversarial"}
    assert torch.equal(weights(run), weights(tiny))


def test_another_seed_reuses_pretraining_and_then_differs(tmp_path, tiny):
    run = train_locally(tmp_path, *TINY, "seed=1", source=tiny)

    assert torch.equal(weights(run, "mle"), weights(tiny, "mle"))
    assert not torch.equal(weights(run), weights(tiny))


def test_another_discriminator_is_pretrained_afresh_on_the_reused_generator(tmp_path, tiny):
    seen = set()
    train_locally(
        tmp_path,
        *TINY,
        "discriminator.hidden=6",
        source=tiny,
        report=lambda p: seen.add(p.phase),
    )
    assert seen == {"discriminator", "adversarial"}


def test_a_loss_that_is_not_finite_never_reaches_saved_weights(tmp_path, monkeypatch):
    run = interrupt(tmp_path, "mle", 3)
    forward = Policy.forward
    monkeypatch.setattr(Policy, "forward", lambda *a, **k: forward(*a, **k) * math.nan)

    with pytest.raises(StoryrayError, match="diverged"):
        train_locally(tmp_path, *TINY, EVERY_STEP)

    saved = run.checkpoints.latest("mle")
    assert saved.step == 2
    assert all(tensor.isfinite().all() for tensor in saved.tensors.values())


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_every_phase_trains_on_the_device(tmp_path, device, precision):
    run = train_locally(tmp_path, *TINY, "mle.steps=20", f"precision={precision}", device=device)

    losses = column(run, "mle", "loss")
    assert losses[-1] < losses[0] - 1
    assert max(column(run, "adversarial", "log_prob_gap")) < 0.03
    assert weights(run).isfinite().all()


def test_a_steps_time_is_accounted_for(tiny):
    row = tiny.metrics.rows()[-1]
    parts = sum(
        row[f"seconds/{name}"] for name in ("publishing", "waiting", "discriminator", "generator")
    )

    assert 0 < parts <= row["seconds/step"]
    assert row["idle/trainers"] == pytest.approx(row["seconds/waiting"] / row["seconds/step"])
    assert row["idle/samplers"] == pytest.approx(1 - row["seconds/sampling"] / row["seconds/step"])
    assert {"reward_spread", "validation/discriminator_accuracy"} <= row.keys()
    assert b"adversarial/reward_spread" in next((tiny.path / "tensorboard").iterdir()).read_bytes()
