"""Running a function on Ray Train's workers, with its messages brought back to the driver."""

import logging
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
import ray.train
import torch
from ray.actor import ActorHandle
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import TorchConfig, TorchTrainer, get_device
from ray.train.v2._internal.execution.callback import ControllerCallback
from ray.train.v2.api.config import FailureConfig
from ray.util.queue import Empty, Queue

from storyray.config.settings import seconds_to_stall
from storyray.distributed.actors.memory_kills import watching_memory
from storyray.distributed.actors.pool import Actors, RayRolloutWorkers
from storyray.distributed.cluster.capacity import on_node, read_capacity
from storyray.distributed.cluster.placement import Plan, fits, make_plan
from storyray.distributed.session import environment, private_folder
from storyray.distributed.train.process_group import FileRendezvous, NodeInterface
from storyray.endings.settings import EndingSettings
from storyray.endings.training.rollout_workers import ScorerSpec
from storyray.errors import StoryrayError, catching_memory_errors
from storyray.models.policy import Policy
from storyray.training.data_parallel import DistContext

log = logging.getLogger(__name__)

_SECONDS_TO_ABORT = 10


@dataclass(frozen=True)
class TrainWorker:
    """What a job has to work with on each trainer."""

    dist: DistContext
    plan: Plan
    settings: EndingSettings
    send: Callable[[Any], None]
    """To the driver. `ray.train.report` would hold the loop to one call in two seconds."""

    def start_workers(self, policy: Policy, spec: ScorerSpec) -> RayRolloutWorkers:
        """Starts the actors. Every trainer must call it.

        They start after the trainers, so their GPU fractions pack around the trainers' and not
        the other way, and they hold nothing during maximum likelihood.
        """
        dist, settings, actors = self.dist, self.settings, None
        if dist.is_main:
            timeouts = settings.resources.wait_seconds
            actors = Actors.start(policy, spec, self.plan, settings.precision, timeouts)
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

    When a node is lost that the roles cannot do without, they are fitted to the rest.
    """
    while True:
        try:
            with watching_memory() as check_memory:
                return _launch(job, settings, receive, check_memory)
        except _Shrunk:
            log.warning("The cluster has lost a node. Fitting the roles to what is left.")


class _Shrunk(Exception):
    pass


def _live_nodes() -> set[str]:
    return {node["NodeID"] for node in ray.nodes() if node["Alive"]}


def _launch(
    job: Callable[[TrainWorker], None],
    settings: EndingSettings,
    receive: Callable[[Any], None],
    check_memory: Callable[[], None],
) -> None:
    resources, known = settings.resources, _live_nodes()
    plan = make_plan(resources, read_capacity(), take_turns=settings.adversarial.max_lag == 0)
    log.info(f"Starting {plan}.")

    def check() -> None:
        """Ray would keep a lost node's actors waiting for ever for room that is gone."""
        check_memory()
        live = _live_nodes()
        if known - live and not fits(plan, read_capacity()):
            raise _Shrunk
        known.clear()
        known.update(live)

    messages = Queue(actor_options=on_node(ray.get_runtime_context().get_node_id()))
    timeouts = {
        "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": str(resources.wait_seconds),
        # A trainer answers Train from another thread, which copying a large model can hold up.
        "RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S": str(4 * resources.stall_seconds),
    }
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as storage, environment(timeouts):
        trainer = TorchTrainer(
            lambda: _work(job, plan, settings, messages),
            torch_config=_torch_config(plan),
            scaling_config=ray.train.ScalingConfig(
                num_workers=plan.trainers.count,
                use_gpu=plan.trainers.gpus > 0,
                resources_per_worker={"CPU": plan.trainers.cpus, "GPU": plan.trainers.gpus}
                | plan.trainers.custom,
            ),
            # Checkpoints go to the run folder, in a format that outlasts a version of Ray.
            run_config=ray.train.RunConfig(
                storage_path=storage,
                callbacks=[_ControllerHandleCallback(messages)],  # type: ignore[list-item]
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


def _torch_config(plan: Plan) -> TorchConfig:
    backend, folder = "nccl" if plan.trainers.gpus else "gloo", private_folder()
    if folder is None and plan.trainers.count > 1:
        return NodeInterface(backend)  # the trainers may be on different nodes
    return FileRendezvous(backend, folder=folder or Path())


def _fit_in_background(trainer: TorchTrainer) -> "Future[Any]":
    """Off the main thread, Train does not install its Ctrl-C handler, which would outlive it."""
    outcome: Future[Any] = Future()

    def fit() -> None:
        try:
            outcome.set_result(trainer.fit())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=fit, daemon=True).start()
    return outcome


def _supervise(
    fitting: "Future[Any]",
    messages: Queue,
    receive: Callable[[Any], None],
    idle: Callable[[], None],
) -> None:
    """Relays messages until the fit ends. However this is left, no trainer goes on after it."""
    controller = None
    try:
        while not (fitting.done() and messages.empty()):
            try:
                message = messages.get(timeout=1)
            except Empty:
                idle()
                continue
            if isinstance(message, StoryrayError):
                raise message
            if isinstance(message, ActorHandle):
                controller = message
            elif isinstance(message, logging.LogRecord):
                logging.getLogger(message.name).log(message.levelno, message.getMessage())
            else:
                receive(message)
        fitting.result()
    finally:
        if controller is not None and not fitting.done():
            controller.abort.remote()
            wait([fitting], timeout=_SECONDS_TO_ABORT)


class _ControllerHandleCallback(ControllerCallback):
    """Hands the driver Train's controller. Train has no public way to stop a fit but Ctrl-C."""

    def __init__(self, messages: Queue) -> None:
        self._messages = messages

    def after_controller_start(self, train_run_context: Any) -> None:
        self._messages.put(ray.get_runtime_context().current_actor)


class _Forwarding(logging.Handler):
    def __init__(self, send: Callable[[Any], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send(record)


def _work(
    job: Callable[[TrainWorker], None], plan: Plan, settings: EndingSettings, messages: Queue
) -> None:
    context = ray.train.get_context()
    device = get_device() if plan.trainers.gpus else torch.device("cpu")
    dist = DistContext(device, context.get_world_rank(), context.get_world_size())
    torch.set_num_threads(plan.threads_alone)
    if dist.is_main:
        logging.getLogger("storyray").addHandler(_Forwarding(messages.put))
        logging.getLogger("storyray").setLevel(logging.INFO)
    try:
        with catching_memory_errors("trainer"):
            job(TrainWorker(dist, plan, settings, messages.put))
    except StoryrayError as error:
        messages.put(error)  # raised, it would be retried, and it would only happen again
