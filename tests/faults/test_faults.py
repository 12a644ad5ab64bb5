"""Whatever dies, and whenever, the run ends with the weights of an unbroken one, bit for bit."""

import functools
import itertools
import random
import re
from signal import SIGINT, SIGKILL, SIGSTOP, SIGTERM

import pytest
import torch

from storyray.distributed.cluster.placement import ROLES
from storyray.endings.run import EndingRun
from storyray.narrative.run import NarrativeRun
from tests.command import storyray
from tests.faults.harness import Fault, run_with_faults
from tests.local import (
    ON_CPU,
    TINY,
    TINY_NARRATIVE,
    column,
    train_locally,
    weights,
    with_pretrained,
)

pytestmark = pytest.mark.ray

STEPS = 24
OFTEN = ("logging.checkpoint_seconds=0", "resources.stall_seconds=3")
ENDINGS = (
    *TINY,
    *ON_CPU,
    *OFTEN,
    *(f"{phase}.steps={STEPS}" for phase in ("mle", "discriminator", "adversarial")),
    *(f"resources.{role}.threads=1" for role in ROLES),  # as the unbroken run has
)
NARRATIVE = (*TINY_NARRATIVE, *OFTEN, f"skipgram.steps={3 * STEPS}", f"ddpg.steps={STEPS}")

EVERY_FAULT = [
    *(
        (victim, signal, phase, False)
        for victim in ("sampler", "scorer")
        for signal in (SIGKILL, SIGSTOP)
        for phase in ("discriminator", "adversarial")
        if (victim, signal, phase)
        != ("scorer", SIGSTOP, "discriminator")  # where it is never asked
    ),
    *itertools.product(
        ("trainer", "driver"), [SIGKILL], ("mle", "discriminator", "adversarial"), (False, True)
    ),
    *(("driver", SIGTERM, phase, False) for phase in ("mle", "discriminator", "adversarial")),
    *(("terminal", SIGINT, phase, False) for phase in ("mle", "discriminator", "adversarial")),
    ("trainer", SIGSTOP, "adversarial", False),
]


def seeded_fault(seed):
    victim, signal, phase, mid_checkpoint = EVERY_FAULT[seed % len(EVERY_FAULT)]
    return Fault(victim, signal, phase, random.Random(seed).randint(2, STEPS // 2), mid_checkpoint)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    @functools.cache
    def run(*overrides, recipe="smoke"):
        return train_locally(tmp_path_factory.mktemp("unbroken") / "run", *overrides, recipe=recipe)

    return run


def check(run, recipe, overrides, faults, record_property):
    command = ("train", recipe, "--data", "sample", "--out", run.path, *overrides)
    fault_log = run_with_faults(command, run, faults, run.path.with_name("stderr.txt"))
    stderr = "\n".join(fault_log.stderr)

    restarts = [f for f in faults if f.victim in ("driver", "terminal", "trainer")]
    resumed = re.findall(r"^Resuming from (\w+) step (\d+)\.$", stderr, re.MULTILINE)
    assert len(resumed) == len(restarts), stderr
    for fault, (phase, step) in zip(restarts, resumed, strict=True):
        if fault.mid_checkpoint:
            assert (phase, int(step)) == (fault.phase, fault.step - 1)
        elif fault.before_results:
            assert (phase, int(step)) == (fault.phase, fault.step)
        else:  # a graceful stop may let the phase finish
            assert int(step) >= fault.step or phase != fault.phase
    stalls = [f for f in faults if f.signal == SIGSTOP and f.victim != "trainer"]
    assert stderr.count("have stalled") == len(stalls), stderr
    assert "Traceback" not in stderr
    assert len(list(run.checkpoints.folder.iterdir())) == 2
    record_property("seconds_to_stop", fault_log.seconds_to_stop)


def check_endings(tmp_path, unbroken, overrides, faults, record_property):
    run, expected = EndingRun.at(tmp_path / "run"), unbroken(*overrides)

    check(run, "smoke", overrides, faults, record_property)

    assert torch.equal(weights(run), weights(expected))
    assert column(run, "adversarial", "reward") == column(expected, "adversarial", "reward")


@pytest.mark.slow
@pytest.mark.ci
def test_a_run_outlives_one_fault_of_each_kind(tmp_path, unbroken, record_property):
    faults = [
        Fault("driver", SIGKILL, "mle", 9, mid_checkpoint=True),
        Fault("sampler", SIGKILL, "discriminator", 2),
        Fault("trainer", SIGKILL, "discriminator", 18, mid_checkpoint=True),
        Fault("scorer", SIGSTOP, "adversarial", 2),
        Fault("terminal", SIGINT, "adversarial", 12),
    ]
    check_endings(tmp_path, unbroken, ENDINGS, faults, record_property)


@pytest.mark.slow
@pytest.mark.parametrize("fault", list(map(seeded_fault, range(30))), ids=str)
def test_thirty_trials(tmp_path, unbroken, fault, record_property):
    check_endings(tmp_path, unbroken, ENDINGS, [fault], record_property)


@pytest.mark.slow
def test_a_pretrained_run_with_a_reward_function_does_too(tmp_path, unbroken, hub, record_property):
    overrides = (*ENDINGS, *with_pretrained(hub, "llama", lora=True, encoder=True))
    overrides += ("rewards.short.function=tests.rewards.functions:brevity",)
    faults = [
        Fault("trainer", SIGKILL, "mle", 9, mid_checkpoint=True),
        Fault("sampler", SIGKILL, "discriminator", 2),
        Fault("scorer", SIGKILL, "adversarial", 2),
        Fault("driver", SIGTERM, "adversarial", 10),
    ]
    check_endings(tmp_path, unbroken, overrides, faults, record_property)


@pytest.mark.slow
def test_a_run_outlives_a_death_before_each_phases_results(tmp_path, unbroken, record_property):
    faults = [
        Fault("trainer", SIGKILL, "mle", STEPS, before_results=True),
        Fault("trainer", SIGKILL, "discriminator", STEPS, before_results=True),
        Fault("driver", SIGKILL, "adversarial", STEPS, before_results=True),
    ]
    check_endings(tmp_path, unbroken, ENDINGS, faults, record_property)


@pytest.mark.slow
def test_the_narrative_agent_keeps_its_replay_and_its_noise(tmp_path, unbroken, record_property):
    run, expected = NarrativeRun.at(tmp_path / "run"), unbroken(*NARRATIVE, recipe="narrative")
    faults = [
        Fault("driver", SIGKILL, "skipgram", 9, mid_checkpoint=True),
        Fault("driver", SIGKILL, "skipgram", 3 * STEPS, before_results=True),
        Fault("runner", SIGKILL, "ddpg", 2),
        Fault("runner", SIGSTOP, "ddpg", 7),
        Fault("driver", SIGTERM, "ddpg", 12),
        Fault("driver", SIGKILL, "ddpg", 21, mid_checkpoint=True),
        Fault("driver", SIGKILL, "ddpg", STEPS, before_results=True),
    ]

    check(run, "narrative", NARRATIVE, faults, record_property)

    actual, reference = (dict(each.checkpoints.latest("ddpg").tensors) for each in (run, expected))
    torch.testing.assert_close(actual | {"seconds": 0}, reference | {"seconds": 0}, atol=0, rtol=0)
    assert column(run, "ddpg", "noise") == column(expected, "ddpg", "noise")


@pytest.mark.slow
def test_a_run_resumes_on_other_numbers_of_workers(tmp_path, unbroken):
    def stop(progress):
        if (progress.phase, progress.step) == ("discriminator", 20):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_locally(tmp_path / "run", *ENDINGS, report=stop)
    more = (f"resources.{role}.count=2" for role in ROLES)

    done = storyray(
        "train", "smoke", "--data", "sample", "--out", tmp_path / "run", *ENDINGS, *more
    )

    assert "Resuming from discriminator step 19." in done.stderr
    actual, reference = (
        weights(run) - weights(run, "mle")
        for run in (EndingRun.at(tmp_path / "run"), unbroken(*ENDINGS))
    )
    assert (actual - reference).norm() < 0.05 * reference.norm()


@pytest.mark.slow
@pytest.mark.parametrize("signal", [SIGKILL, SIGTERM], ids=lambda signal: signal.name)
def test_a_sweep_outlives_its_driver(tmp_path, unbroken, signal, record_property):
    (sweep := tmp_path / "sweep.yaml").write_text(
        "{recipe: smoke, space: {adversarial.rollouts: [2]}, asha: {grace: 1}}"
    )
    longer = (*ENDINGS, f"adversarial.steps={4 * STEPS}")
    command = ("tune", sweep, "--data", "sample", "--out", tmp_path / "out", *longer)
    trial = EndingRun.at(tmp_path / "out" / "trials" / "000")

    fault_log = run_with_faults(
        command, trial, [Fault("driver", signal, "adversarial", 3)], tmp_path / "stderr.txt"
    )

    assert "Trial 0 resumes" in fault_log.stderr[-1]
    assert "Traceback" not in "".join(fault_log.stderr)
    assert torch.equal(weights(trial), weights(unbroken(*longer, "adversarial.rollouts=2")))
    record_property("seconds_to_stop", fault_log.seconds_to_stop)
