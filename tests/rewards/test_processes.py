"""No process that a reward function starts outlives the run."""

import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from storyray import StoryrayError
from storyray.config.rewards import Reward
from storyray.rewards.functions import RewardFunctions
from storyray.rewards.process import FunctionProcess, closing_functions
from tests.command import storyray
from tests.faults.harness import survivors
from tests.local import ON_CPU, TINY, TINY_NARRATIVE, train_locally

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can find daemons")

NAME = "tests.rewards.functions:starts_processes"
REWARD = f"rewards.messy.function={NAME}"


@pytest.fixture
def running(tmp_path, monkeypatch):
    """Gives a function that lists the reward's processes that are still running."""
    monkeypatch.setenv("REWARD_PIDS", str(file := tmp_path / "pids"))

    def listed():
        pids = set(map(int, file.read_text().split()))
        assert len(pids) >= 4
        return [process for process in psutil.process_iter() if process.pid in pids]

    yield listed
    for process in listed():
        with suppress(psutil.NoSuchProcess):  # it had died, and has just been reaped
            process.kill()


@pytest.mark.parametrize("then", ["raises", "sleeps", "dies"])
def test_none_outlives_a_function_that_fails(running, then):
    with closing_functions():
        function = FunctionProcess(NAME, 1.5)
        function(["Hi."])
        assert len(running()) == 4
        with pytest.raises(StoryrayError):
            function([then])

    assert running() == []


def test_none_outlives_a_smoke_test_in_which_another_reward_fails(running):
    bad = Reward(function="tests.rewards.functions:raises")
    functions = RewardFunctions({"messy": Reward(function=NAME), "bad": bad})

    with pytest.raises(StoryrayError, match="'bad'"):
        functions.smoke_test()

    assert running() == []


def test_none_outlives_a_caller_that_is_killed_with_its_children_in_mid_call(running, tmp_path):
    code = f"from storyray.rewards.process import *; FunctionProcess({NAME!r}, 600)(['sleeps'])"
    (pids := tmp_path / "pids").touch()
    with psutil.Popen([sys.executable, "-c", code], stdin=subprocess.DEVNULL) as caller:
        while not pids.read_text() and caller.poll() is None:
            time.sleep(0.02)
        for process in (*caller.children(), caller):  # as Ray ends a worker
            process.kill()

    assert survivors(running()) == []


@pytest.mark.parametrize(("recipe", "last"), [("smoke", "adversarial"), ("narrative", "ddpg")])
def test_none_outlives_ctrl_c_though_its_traceback_is_kept(
    running, tmp_path, request, recipe, last
):
    def stop(progress):
        if progress.phase == last:
            assert running()
            raise KeyboardInterrupt

    overrides, source = (
        (TINY, "tiny") if recipe == "smoke" else (TINY_NARRATIVE, "tiny_narrative_run")
    )
    options = {"recipe": recipe, "source": request.getfixturevalue(source), "report": stop}
    with pytest.raises(KeyboardInterrupt) as kept:
        train_locally(tmp_path / "run", *overrides, REWARD, **options)

    assert kept.tb is not None
    assert running() == []


@pytest.mark.ray
@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["smoke", "narrative"])
def test_none_outlives_a_run_on_ray(running, tmp_path, recipe):
    overrides = (*TINY, *ON_CPU) if recipe == "smoke" else TINY_NARRATIVE

    storyray("train", recipe, "--data", "sample", "--out", tmp_path / "run", *overrides, REWARD)

    assert survivors(running()) == []
