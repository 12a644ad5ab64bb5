"""Trains a narrative run with DDPG on RLlib."""

import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from storyray.config.settings import seconds_to_stall
from storyray.distributed.actors.memory_kills import watching_memory
from storyray.distributed.cluster.capacity import await_resources, read_capacity
from storyray.distributed.cluster.placement import runner_cpus
from storyray.distributed.ddpg import DDPG, DDPGConfig
from storyray.narrative.corpus import EventCorpus
from storyray.narrative.ddpg.backend import MakeEnvs
from storyray.narrative.run import NarrativeRun
from storyray.narrative.settings import NarrativeSettings
from storyray.narrative.training.trainer import train_narrative
from storyray.training.progress import Progress

log = logging.getLogger(__name__)


def train_on_rllib(
    run: NarrativeRun,
    corpus: EventCorpus,
    resumed: bool,
    report: Callable[[Progress], None],
    until: str | None = None,
) -> None:
    with ExitStack() as stack:

        def start(make_envs: MakeEnvs) -> DDPG:
            return stack.enter_context(running_ddpg(run.settings, make_envs))

        train_narrative(run, corpus, start, report, resumed, until)


@contextmanager
def running_ddpg(settings: NarrativeSettings, make_envs: MakeEnvs) -> Iterator[DDPG]:
    """Builds DDPG from a recipe's settings on the connected cluster, and stops it afterwards."""
    resources = settings.resources
    cpus = runner_cpus(resources.runners, read_capacity())
    log.info(f"Starting env runners {resources.runners} x {cpus:g} CPU.")
    if resources.runners:  # RLlib would wait for ever
        bundles = [{"CPU": cpus}] * resources.runners
        await_resources(bundles, resources.wait_seconds, "An env runner", "resources.runners")
    config = DDPGConfig().vector_environment(make_envs)
    config.training(**settings.ddpg.model_dump())
    config.default_seed = settings.seed
    config.env_runners(num_env_runners=resources.runners, num_cpus_per_env_runner=cpus)  # type: ignore[arg-type]
    config.fault_tolerance(delay_between_env_runner_restarts_s=0)
    config.threads, config.wait_seconds = resources.threads, resources.wait_seconds
    config.stall_seconds = seconds_to_stall(settings)
    config.debugging(log_sys_usage=False)
    with watching_memory() as check_memory:
        config.check_memory = check_memory
        with _stderr_logged():
            algorithm = DDPG(config)
        try:
            yield algorithm
        finally:
            algorithm.stop()  # type: ignore[no-untyped-call]


@contextmanager
def _stderr_logged() -> Iterator[None]:
    """Sends standard error to Ray's log. RLlib prints warnings there as it builds, from C++ too."""
    with tempfile.TemporaryFile() as captured, os.fdopen(os.dup(2)) as stderr:
        os.dup2(captured.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            captured.seek(0)
            logging.getLogger("ray").info(captured.read().decode(errors="replace"))
