"""Every private name of Ray's that storyray uses, each with what would break without it.

Read this file first when upgrading Ray: tests/distributed/test_compat.py names whatever has moved.
Ray Train is imported inside functions and RLlib not at all, because each takes seconds to load.
"""

import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray._common import utils
from ray._private import ray_constants, state, worker
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]
from ray.autoscaler._private.util import format_readonly_node_type
from ray.core.generated import common_pb2, gcs_pb2
from ray.experimental import internal_kv

# The memory limit as Ray sees it. Without it, preflight checks would ignore a container's limit.
get_system_memory = utils.get_system_memory


def init(temp_dir: str | None = None, **options: Any) -> None:
    """Calls `ray.init` with the current authentication mode and token, and files in `temp_dir`.

    Ray caches its first mode and token, so a process could otherwise connect only once.
    """
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()
    ray.init(_temp_dir=temp_dir, **options)


@contextmanager
def loopback_only() -> Iterator[None]:
    """Keeps a new Ray off the network. Ray reads the variable for this only when it is imported."""
    with _patched(ray_constants, "ENABLE_RAY_CLUSTER", False):
        yield


@contextmanager
def redirected_notices(write: Callable[[str], None]) -> Iterator[None]:
    """Passes notices such as a worker's death to `write`. Ray would print them among results."""

    def redirect(data: dict[str, Any], ignore_prefix: bool) -> None:
        write("\n".join(data["lines"]))

    with _patched(worker, "print_to_stdstream", redirect):
        yield


@contextmanager
def _patched(module: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, original)


def job_env_vars() -> Any:
    """Returns the variables that the enclosing Ray job sets. Ray refuses one that is set twice."""
    config = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    return config.get("runtime_env", {}).get("env_vars", {})


def autoscaler_v2_node_groups() -> Any:
    """Returns the node types that may be added. Without them, such nodes would not be counted."""
    config = state.state.get_cluster_config()
    return config.node_group_configs if config else ()


def autoscaler_v1_manages_nodes() -> bool:
    """Says if the older autoscaler may add nodes. Without it, runs that need them are refused.

    It also reports on clusters that were started by hand, with a placeholder type for each node.
    """
    status = internal_kv._internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS)
    types = json.loads(status or "{}").get("autoscaler_report", {}).get("active_nodes", {})
    return bool(types.keys() - {format_readonly_node_type(node["NodeID"]) for node in ray.nodes()})


def when_ready(actor: Any) -> Any:
    """Returns a reference that resolves once `actor` is up. Without it, placement has no limit."""
    return actor.__ray_ready__.remote()


def actor_record(actor: Any) -> Any:
    """Returns an actor's state, node and process id. Without them, stalls go unnoticed.

    Ray's public state API needs the dashboard, which a private Ray does not run.
    """
    return state.actors(actor._actor_id.hex())


def kill_actors(is_target: Callable[[str], bool]) -> None:
    """Kills this job's actors by class name. Ray would restart them into the same memory kill."""
    job = ray.get_runtime_context().get_job_id()
    for actor_id, actor in state.actors().items():
        if actor["JobID"] == job and is_target(actor["ActorClassName"]):
            worker.global_worker.core_worker.kill_actor(ray.ActorID.from_hex(actor_id), True)  # type: ignore[attr-defined]


def memory_kill_reports() -> dict[bytes, str]:
    """Returns the memory monitor's reports by worker id. Without them, a kill is a plain crash."""
    table = state.state._connect_and_get_accessor().get_worker_table()
    return {
        row.worker_address.worker_id: row.exit_detail
        for row in map(gcs_pb2.WorkerTableData.FromString, table)  # type: ignore[attr-defined]
        if row.exit_type == common_pb2.NODE_OUT_OF_MEMORY  # type: ignore[attr-defined]
    }


def join_process_group(backend: str, rank: int, world_size: int, url: str) -> None:
    """Joins a trainer to its group at `url`. Train's own choice of URL opens a public port."""
    from ray.train.torch.config import _setup_torch_process_group

    _setup_torch_process_group(backend, rank, world_size, url)


def controller_callback(send: Callable[[Any], None]) -> Any:
    """Returns a Train callback that sends the controller's handle, which `abort_fit` needs."""
    from ray.train.v2._internal.execution.callback import ControllerCallback

    class SendController(ControllerCallback):
        def after_controller_start(self, train_run_context: Any) -> None:
            send(ray.get_runtime_context().current_actor)

    return SendController()


def abort_fit(controller: Any) -> None:
    """Stops a `fit()`. Without it, only Ctrl-C could, and trainers would outlive an error."""
    controller.abort.remote()


def env_runner_actors(group: Any) -> Any:
    """Returns an `EnvRunnerGroup`'s actors by id. Without them, a stalled one is not restarted."""
    return group._worker_manager.actors()


def has_connectors(config: Any) -> bool:
    """Says if an `AlgorithmConfig` sets a connector. Without it, DDPG would silently ignore one."""
    connectors = config._env_to_module_connector, config._module_to_env_connector
    return any((*connectors, config._learner_connector))


class TemporaryLogdirMixin:
    """For an `Algorithm`, which outside Tune would leave a folder in ~/ray_results every time."""

    _logdir: Any
    _storage: Any

    def _setup_logdir(self) -> None:
        if self._storage is None:
            self.temporary_logdir = tempfile.TemporaryDirectory(prefix="storyray-")
            self._logdir = self.temporary_logdir.name
        else:
            super()._setup_logdir()  # type: ignore[misc]
