"""A run that is stopped after a phase's last checkpoint, and before its results, resumes."""

import pytest

from storyray.runs.checkpoints import Checkpoints
from storyray.runs.run import Run
from storyray.systems.local_training import train_in_process
from storyray.systems.opening import open_for_training
from storyray.systems.recipes import load_settings
from storyray.systems.runs import RUNS
from tests.local import TINY, TINY_NARRATIVE, train_locally

REWARD = "rewards.short.function=tests.rewards.functions:brevity"
_SLOW = pytest.mark.slow, pytest.mark.ci
RECIPES = {"smoke": (TINY, "tiny"), "narrative": (TINY_NARRATIVE, "tiny_narrative_run")}


def stop_after_the_last_checkpoint(patch, phase, steps):
    def save(self, checkpoint, save=Checkpoints.save):
        save(self, checkpoint)
        if (checkpoint.phase, checkpoint.step) == (phase, steps):
            raise KeyboardInterrupt

    patch.setattr(Checkpoints, "save", save)


def stop_after_saving_the_models(patch, phase, steps):
    def finish(self, name, figures):
        assert self.model_file(phase).exists()
        raise KeyboardInterrupt

    patch.setattr(Run, "finish", finish)


def outcome(run):
    """All that a run leaves, apart from its timings."""

    def untimed(figures):
        return {k: v for k, v in figures.items() if not k.startswith(("seconds", "time", "idle"))}

    return (
        {file.relative_to(run.path): file.read_bytes() for file in run.path.glob("models/**/*.*")},
        {phase: untimed(figures) for phase, figures in run.results.items()},
        [(row["phase"], row["step"]) for row in run.metrics.rows()],
    )


@pytest.mark.parametrize(
    ("recipe", "extra"),
    [
        ("smoke", ()),  # its last step falls between two validations, and the next one's does not
        pytest.param("smoke", (REWARD, "adversarial.check_every=2"), marks=_SLOW),
        ("narrative", ()),
        ("narrative", (REWARD,)),
        pytest.param("narrative", (REWARD, "ddpg.check_every=4"), marks=_SLOW),
    ],
    ids=["endings", "endings-reward", "narrative", "narrative-reward", "narrative-between-checks"],
)
def test_a_run_stopped_at_the_end_of_every_phase_equals_an_unbroken_one(
    recipe, extra, tmp_path, request, monkeypatch
):
    overrides, fixture = RECIPES[recipe]
    overrides, unbroken = (*overrides, *extra), request.getfixturevalue(fixture)
    if extra:
        unbroken = train_locally(tmp_path / "unbroken", *overrides, recipe=recipe, source=unbroken)
    settings = load_settings(recipe, overrides)
    run = RUNS[settings.system].at(tmp_path / "run")

    with open_for_training(run, settings, "sample", None) as train_data:
        for phase in settings.PHASES:
            for stop in (stop_after_the_last_checkpoint, stop_after_saving_the_models):
                with monkeypatch.context() as patch:
                    stop(patch, phase, getattr(settings, phase).steps)
                    with pytest.raises(KeyboardInterrupt):
                        train_in_process(run, train_data, True, lambda progress: None)
                assert run.unfinished_phases()[0] == phase
    train_locally(run.path, *overrides, recipe=recipe)

    assert outcome(run) == outcome(unbroken)
