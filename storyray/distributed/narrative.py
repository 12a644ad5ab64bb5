"""Training a narrative run on RLlib."""

import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from ray.util.placement_group import placement_group, remove_placement_group

from storyray.config.narrative import NarrativeSettings
from storyray.data.anthology import Anthology
from storyray.distributed.capacity import read_capacity
from storyray.distributed.ddpg import DDPG, DDPGConfig
from storyray.distributed.placement import runner_cpus
from storyray.errors import StoryrayError
from storyray.runs.narrative import NarrativeRun
from storyray.training.ddpg.engine import MakeEnvs
from storyray.training.narrative.loop import train_narrative
from storyray.training.progress import Progress

log = logging.getLogger(__name__)


def train_on_rllib(
    run: NarrativeRun,
    anthology: Anthology,
    resumed: bool,
    report: Callable[[Progress], None],
    until: str | None = None,
) -> None:
    with ExitStack() as stack:

        def start(make_envs: MakeEnvs) -> DDPG:
            return stack.enter_context(running(run.settings, make_envs))

        train_narrative(run, anthology, start, report, resumed, until)


@contextmanager
def running(settings: NarrativeSettings, make_envs: MakeEnvs) -> Iterator[DDPG]:
    """The algorithm as a recipe sets it up, on the connected cluster."""
    resources = settings.resources
    cpus = runner_cpus(resources.runners, read_capacity())
    log.info(f"Starting env runners {resources.runners} x {cpus:g} CPU.")
    _await_room(resources.runners, cpus, resources.wait_seconds)
    config = DDPGConfig().vector_environment(make_envs)
    config.training(seed=settings.seed, **settings.ddpg.model_dump())
    config.env_runners(num_env_runners=resources.runners, num_cpus_per_env_runner=cpus)  # type: ignore[arg-type]
    config.fault_tolerance(delay_between_env_runner_restarts_s=0)
    config.threads, config.wait_seconds = resources.threads, resources.wait_seconds
    config.debugging(log_sys_usage=False)
    with _stderr_logged():
        algorithm = DDPG(config)
    try:
        yield algorithm
    finally:
        algorithm.stop()  # type: ignore[no-untyped-call]


def _await_room(runners: int, cpus: float, seconds: float) -> None:
    """RLlib would wait for ever."""
    if not runners:
        return
    room = placement_group([{"CPU": cpus}] * runners)
    try:
        if not room.wait(seconds):
            raise StoryrayError(
                f"The env runners were not placed within {seconds:g} seconds. Lower "
                "resources.runners, free the cluster, or raise resources.wait_seconds."
            )
    finally:
        remove_placement_group(room)


@contextmanager
def _stderr_logged() -> Iterator[None]:
    """As it builds any algorithm, RLlib warns of its own internals, from C++ too."""
    with tempfile.TemporaryFile() as caught, os.fdopen(os.dup(2)) as real:
        os.dup2(caught.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(real.fileno(), 2)
            caught.seek(0)
            logging.getLogger("ray").info(caught.read().decode(errors="replace"))
