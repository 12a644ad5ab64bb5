"""Joining a Ray cluster, or starting a private one that only this machine can reach."""

import json
import logging
import os
import secrets
import shutil
import signal
import site
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import ray
from ray._private import ray_constants, worker
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

from storyray.cores import openmp_variables, usable_cores
from storyray.distributed.address import cluster_address
from storyray.errors import StoryrayError
from storyray.runs.files import staged
from storyray.storage import StoragePath, writing

_SCRATCH = "STORYRAY_PRIVATE_RAY"
_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def private_folder() -> Path | None:
    """A folder that only this user can enter, when the Ray in use is storyray's own."""
    return Path(os.environ[_SCRATCH]) if _SCRATCH in os.environ else None


@contextmanager
def connect(address: str | None = None, logs: StoragePath | None = None) -> Iterator[None]:
    """Uses the Ray that is already connected, or `address`, or a Ray job's; else starts its own.

    Ray's own messages go to files under `logs`.
    """
    with ExitStack() as stack:
        folder = None if logs is None else stack.enter_context(staged(logs))[0]
        stack.enter_context(_diverted_logging(folder))
        if not ray.is_initialized():
            joined = cluster_address(address)
            stack.enter_context(_private(folder) if joined is None else _joined(joined))
        yield


@contextmanager
def _joined(address: str) -> Iterator[None]:
    if address.startswith(("http://", "https://", "ray://")):
        raise StoryrayError(
            f"{address} is a dashboard or client address. From outside a cluster use `ray job "
            "submit`; on one of its nodes give --address auto, or the head's HOST:PORT."
        )
    try:
        # A job's own runtime_env is merged with this one, and Ray refuses a variable set twice.
        given = json.loads(os.environ.get(_JOB_CONFIG, "{}")).get("runtime_env", {})
        variables = openmp_variables().items()
        unset = {name: value for name, value in variables if name not in given.get("env_vars", {})}
        _init(address=address, runtime_env={"env_vars": unset})
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise StoryrayError(f"Cannot join the Ray cluster at {address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _private(logs: Path | None) -> Iterator[None]:
    with ExitStack() as stack:
        # Ray puts sockets here, and their paths must be short; macOS's own folder is too deep.
        parent = "/tmp" if os.name == "posix" else None
        folder = tempfile.TemporaryDirectory(prefix="sr-", dir=parent, ignore_cleanup_errors=True)
        scratch = Path(stack.enter_context(folder))
        if logs is not None:
            stack.callback(_keep_logs, scratch, logs)
        closed = {
            _SCRATCH: str(scratch),
            # Without these two, Ray listens on the machine's own address and reports its usage.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            # Loopback is open to the machine's other users. This token never reaches a disk.
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "GLOO_SOCKET_IFNAME": _LOOPBACK,
            "NCCL_SOCKET_IFNAME": _LOOPBACK,
            # Workers started ahead of need never match ours, and take seconds of a small machine.
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            # Nothing reads these without a dashboard, and each time that one wakes it stalls all
            # the threads of a matrix product. So does any daemon that outranks the workers.
            "RAY_enable_metrics_collection": "0",
            "RAY_task_events_report_interval_ms": "0",
            "RAY_TRAIN_METRICS_ENABLED": "0",
            "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
            "RAY_worker_niceness": "0",
        }
        stack.enter_context(environment(closed))
        # Ray read the first of them when it was imported, which may have been long ago.
        stack.callback(
            setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER
        )
        ray_constants.ENABLE_RAY_CLUSTER = False

        # A head asks the cloud metadata addresses where it is, even with usage reports off,
        # unless it finds this file in its home. So it gets a home of its own, and workers get
        # the real one back.
        (scratch / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        home = "USERPROFILE" if os.name == "nt" else "HOME"
        workers = {"env_vars": {home: str(Path.home())}}
        stack.callback(_shut_down)
        with environment({home: str(scratch), "PYTHONUSERBASE": site.getuserbase()}):
            _init(
                address="local",
                num_cpus=usable_cores(),  # Ray would ignore the affinity
                include_dashboard=False,
                runtime_env=workers,
                _temp_dir=str(scratch),
            )
        yield


def _shut_down() -> None:
    """Ray leaves behind a worker that was already on its way out when its raylet stopped."""
    node = worker._global_node
    raylets: list[Any] = (
        node.all_processes.get(ray_constants.PROCESS_TYPE_RAYLET, []) if node else []
    )
    started = []
    for raylet in raylets:
        with suppress(psutil.NoSuchProcess):
            started += psutil.Process(raylet.process.pid).children(recursive=True)
    ray.shutdown()
    for process in started:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _init(**options: Any) -> None:
    # Ray keeps its first authentication mode and token for the life of the process.
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()
    handler, logger = signal.getsignal(signal.SIGTERM), logging.getLogger(ray.__name__)
    diverted = list(logger.handlers)
    ray.init(configure_logging=False, log_to_driver=False, **options)
    logger.handlers = diverted  # Ray clears them, and its warnings would go to standard error
    if callable(handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)  # Ray's own dumps a stack and skips our clean-up


def _keep_logs(scratch: Path, logs: Path) -> None:
    for session in scratch.glob("session_2*"):
        with suppress(OSError):  # on a full disk, the run's own error is the one to show
            shutil.copytree(session / "logs", logs / session.name, dirs_exist_ok=True)


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


class _LogFile(logging.FileHandler):
    """On a full disk it loses lines in silence. The writes that matter say what is wrong."""

    def handleError(self, record: logging.LogRecord) -> None:
        pass

    def close(self) -> None:
        with suppress(OSError):
            super().close()


def _log_lines(data: Any, ignore_prefix: bool) -> None:
    logging.getLogger("ray").warning("\n".join(data["lines"]))


@contextmanager
def _diverted_logging(logs: Path | None) -> Iterator[None]:
    import ray.train  # which sets up a logger of its own as it is imported

    handler: logging.Handler = logging.NullHandler()
    if logs is not None:
        with writing(logs):
            logs.mkdir(parents=True, exist_ok=True)
            handler = _LogFile(logs / "driver.log", encoding="utf-8")
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    with ExitStack() as stack:
        stack.callback(handler.close)
        for logger in map(logging.getLogger, (ray.__name__, ray.train.__name__, "ray.rllib")):
            stack.callback(setattr, logger, "handlers", logger.handlers)
            logger.handlers = [handler]
        # Even with log_to_driver off, Ray prints a worker's death on standard output.
        stack.callback(setattr, worker, "print_to_stdstream", worker.print_to_stdstream)
        worker.print_to_stdstream = _log_lines
        yield
