"""Running out of memory names the setting to lower, and the advice can be followed."""

import numpy as np
import pytest
import torch

from storyray.errors import OutOfMemory, StoryrayError, catching_memory_errors
from storyray.systems.out_of_memory import advising_on_memory, how_to_continue, memory_advice
from storyray.systems.recipes import load_settings
from storyray.systems.runs import RUNS
from tests.local import TINY, TINY_NARRATIVE, train_locally

MORE_THAN_ANY_MACHINE_HAS = 2**58


def fail(error):
    raise error


@pytest.mark.parametrize(
    ("allocate", "memory"),
    [
        (lambda: bytearray(MORE_THAN_ANY_MACHINE_HAS), "memory"),
        (lambda: np.empty(MORE_THAN_ANY_MACHINE_HAS), "memory"),
        (lambda: torch.empty(MORE_THAN_ANY_MACHINE_HAS), "memory"),
        (lambda: fail(torch.OutOfMemoryError("CUDA out of memory. Tried 2 GiB")), "GPU memory"),
        (lambda: fail(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")), "GPU memory"),
    ],
)
def test_each_librarys_allocation_error_is_recognised(allocate, memory):
    message = rf"^The trainer ran out of {memory}\.$"
    with pytest.raises(OutOfMemory, match=message), catching_memory_errors("trainer"):
        allocate()


def test_other_errors_pass_unchanged():
    with pytest.raises(RuntimeError, match="size of tensor"), catching_memory_errors():
        torch.ones(2) + torch.ones(3)


@pytest.mark.parametrize(
    ("role", "credit", "advice"),
    [
        ("trainer", "token", "adversarial.batch_size (now 16)"),
        ("sampler", "token", "adversarial.rollouts (now 2) or adversarial.batch_size (now 16)"),
        ("scorer", "group", "adversarial.batch_size (now 16)"),
    ],
)
def test_the_advice_names_what_that_role_spends_memory_on(role, credit, advice):
    settings = load_settings("smoke", [f"adversarial.credit={credit}"])

    assert memory_advice(OutOfMemory(role), settings, "adversarial") == (
        f"The {role} ran out of memory in the adversarial phase. Lower {advice}."
    )


@pytest.mark.parametrize(
    ("recipe", "phase", "key", "kept"),
    [
        pytest.param("smoke", "mle", "mle.batch_size", [], marks=pytest.mark.slow),
        ("smoke", "adversarial", "adversarial.batch_size", ["mle", "discriminator"]),
        pytest.param("narrative", "ddpg", "ddpg.replay", ["skipgram"], marks=pytest.mark.slow),
    ],
)
def test_following_the_advice_loses_no_finished_phase(tmp_path, recipe, phase, key, kept):
    def report(progress):
        if progress.phase == phase:
            raise MemoryError

    overrides = TINY if recipe == "smoke" else TINY_NARRATIVE
    run = RUNS[load_settings(recipe).system].at(tmp_path / "run")
    with (
        pytest.raises(StoryrayError, match=f"in the {phase} phase. Lower .*{key}") as caught,
        advising_on_memory(run, lambda: how_to_continue(run.path, run)),
    ):
        train_locally(run.path, *overrides, recipe=recipe, report=report)

    advice = f"--from {run.path} and a new --out" if kept else "the corrected command can use it"
    assert advice in str(caught.value)
    out, source = (tmp_path / "new", run) if kept else (run.path, None)
    again = train_locally(out, *overrides, f"{key}=4", recipe=recipe, source=source)
    assert again.unfinished_phases() == []
    assert [again.results[name] for name in kept] == [run.results[name] for name in kept]
