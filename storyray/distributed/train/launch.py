"""Runs a function on Ray Train's workers, and relays its messages to the driver."""

import logging
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from logging.handlers import QueueHandler
from typing import Any

import ray
import ray.train
import torch
from ray.actor import ActorHandle
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import TorchTrainer, get_device
from ray.train.v2.api.config import FailureConfig
from ray.util.queue import Empty, Queue

from storyray.config.settings import seconds_to_stall
from storyray.distributed import compat
from storyray.distributed.actors.memory_kills import watching_memory
from storyray.distributed.actors.pool import Actors, RayRolloutWorkers
from storyray.distributed.cluster.capacity import live_nodes, on_node, read_capacity
from storyray.distributed.cluster.placement import Plan, fits, make_plan
from storyray.distributed.session import environment
from storyray.distributed.train.process_group import torch_config
from storyray.endings.settings import EndingSettings
from storyray.endings.training.rollout_workers import ScorerSpec
from storyray.errors import StoryrayError, catching_memory_errors
from storyray.models.policy import Policy
from storyray.training.data_parallel import DistContext

log = logging.getLogger(__name__)

_SECONDS_TO_ABORT = 10


@dataclass(frozen=True)
class TrainWorker:
    """What a job is given on each trainer: its rank, its resources and a line to the driver."""

    dist: DistContext
    plan: Plan
    settings: EndingSettings
    send: Callable[[Any], None]
    """Sends a message to the driver. `ray.train.report` would allow only one in two seconds."""

    def start_workers(self, policy: Policy, spec: ScorerSpec) -> RayRolloutWorkers:
        """Starts the actors. Every trainer must call it.

        They start after the trainers, so their GPU fractions pack around the trainers' and not
        the other way, and they hold nothing during maximum likelihood.
        """
        dist, settings, actors = self.dist, self.settings, None
        if dist.is_main:
            timeout = settings.resources.wait_seconds
            actors = Actors.start(policy, spec, self.plan, settings.precision, timeout)
        if dist.world_size > 1:
            actors = broadcast_from_rank_zero(actors)
        assert actors is not None
        torch.set_num_threads(self.plan.trainers.threads)
        return RayRolloutWorkers(
            actors.shard(dist.rank, dist.world_size), seconds_to_stall(settings)
        )


def launch(
    job: Callable[[TrainWorker], None], settings: EndingSettings, receive: Callable[[Any], None]
) -> None:
    """Runs `job` on each trainer of the connected cluster, and again if a trainer dies.

    If the roles no longer fit after a node is lost, they are planned again for the rest.
    """
    while True:
        try:
            with watching_memory() as check_memory:
                return _launch(job, settings, receive, check_memory)
        except _ClusterShrank:
            log.warning("The cluster has lost a node. Fitting the roles to what is left.")


class _ClusterShrank(Exception):
    pass


def _launch(
    job: Callable[[TrainWorker], None],
    settings: EndingSettings,
    receive: Callable[[Any], None],
    check_memory: Callable[[], None],
) -> None:
    resources, known = settings.resources, live_nodes()
    plan = make_plan(resources, read_capacity(), take_turns=settings.adversarial.max_lag == 0)
    log.info(f"Starting {plan}.")

    def check() -> None:
        """Raises if the run cannot go on. Ray would wait for ever to restart a lost actor."""
        nonlocal known
        check_memory()
        live = live_nodes()
        if known.keys() - live.keys() and not fits(plan, read_capacity()):
            raise _ClusterShrank
        known = live

    messages = Queue(actor_options=on_node(ray.get_runtime_context().get_node_id()))
    timeouts = {
        "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": str(resources.wait_seconds),
        # A trainer answers Train from another thread, which copying a large model can hold up.
        "RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S": str(4 * resources.stall_seconds),
    }
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as storage, environment(timeouts):
        trainer = TorchTrainer(
            lambda: _work(job, plan, settings, messages),
            torch_config=torch_config(plan.trainers),
            scaling_config=ray.train.ScalingConfig(
                num_workers=plan.trainers.count,
                use_gpu=plan.trainers.gpus > 0,
                resources_per_worker={"CPU": plan.trainers.cpus, "GPU": plan.trainers.gpus}
                | plan.trainers.custom,
            ),
            # Checkpoints go to the run folder, in a format that outlasts a version of Ray.
            run_config=ray.train.RunConfig(
                storage_path=storage,
                callbacks=[compat.controller_callback(messages.put)],
                failure_config=FailureConfig(
                    max_failures=resources.max_failures, controller_failure_limit=0
                ),
            ),
        )
        try:
            _supervise(_fit_in_background(trainer), messages, receive, check)
        except ray.train.ControllerError as error:
            raise StoryrayError(
                f"Ray could not start the trainers ({plan}). Ask for less, free the cluster, or "
                f"raise resources.wait_seconds. Ray said: {error.controller_failure}"
            ) from None
        finally:
            messages.shutdown(force=True)


def _fit_in_background(trainer: TorchTrainer) -> "Future[Any]":
    """Calls `fit()` off the main thread, where Train would leave its Ctrl-C handler installed."""
    outcome: Future[Any] = Future()

    def fit() -> None:
        try:
            outcome.set_result(trainer.fit())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=fit, daemon=True).start()
    return outcome


def _supervise(
    fit: "Future[Any]", messages: Queue, receive: Callable[[Any], None], check: Callable[[], None]
) -> None:
    """Relays messages until the fit ends, and aborts the fit on any error."""
    controller = None
    try:
        while not (fit.done() and messages.empty()):
            try:
                message = messages.get(timeout=1)
            except Empty:
                check()
                continue
            if isinstance(message, StoryrayError):
                raise message
            if isinstance(message, ActorHandle):
                controller = message
            elif isinstance(message, logging.LogRecord):
                logging.getLogger(message.name).log(message.levelno, message.getMessage())
            else:
                receive(message)
        fit.result()
    finally:
        if controller is not None and not fit.done():
            compat.abort_fit(controller)
            wait([fit], timeout=_SECONDS_TO_ABORT)


def _work(
    job: Callable[[TrainWorker], None], plan: Plan, settings: EndingSettings, messages: Queue
) -> None:
    context = ray.train.get_context()
    device = get_device() if plan.trainers.gpus else torch.device("cpu")
    dist = DistContext(device, context.get_world_rank(), context.get_world_size())
    torch.set_num_threads(plan.mle_threads)
    if dist.is_main:
        logging.getLogger("storyray").addHandler(QueueHandler(messages))
        logging.getLogger("storyray").setLevel(logging.INFO)
    try:
        with catching_memory_errors("trainer"):
            job(TrainWorker(dist, plan, settings, messages.put))
    except StoryrayError as error:
        messages.put(error)  # if it were raised, Train would retry the job in vain
