"""Joins a Ray cluster, or starts a private one that only this machine can reach."""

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
import torch

from storyray.cores import openmp_variables, usable_cores
from storyray.distributed import compat
from storyray.distributed.address import cluster_address
from storyray.errors import StoryrayError
from storyray.runs.files import staged
from storyray.storage import StoragePath, writing

_SCRATCH = "STORYRAY_PRIVATE_RAY"
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def private_folder() -> Path | None:
    """Returns a private Ray's folder, which only this user can enter, or None on a cluster."""
    return Path(os.environ[_SCRATCH]) if _SCRATCH in os.environ else None


def usable_gpus() -> int:
    """Counts the GPUs that torch can use: none with a CPU build, or with too old a driver."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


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
    taken = compat.job_env_vars()
    variables = {name: value for name, value in openmp_variables().items() if name not in taken}
    try:
        _init(address=address, runtime_env={"env_vars": variables})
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
        variables = {
            _SCRATCH: str(scratch),
            # Without these two, Ray listens on the machine's own address and reports its usage.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            # Loopback is open to the machine's other users. This token never reaches a disk.
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "GLOO_SOCKET_IFNAME": _LOOPBACK,
            "NCCL_SOCKET_IFNAME": _LOOPBACK,
            # Prestarted workers never match our runtime_env, and cost a small machine seconds.
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            # Nothing reads these reports without a dashboard, and each one interrupts all the
            # threads of a matrix product. So does a daemon with a higher priority than the workers.
            "RAY_enable_metrics_collection": "0",
            "RAY_task_events_report_interval_ms": "0",
            "RAY_TRAIN_METRICS_ENABLED": "0",
            "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
            "RAY_worker_niceness": "0",
        }
        stack.enter_context(environment(variables))
        stack.enter_context(compat.loopback_only())

        # A head asks the cloud metadata addresses where it is, even with usage reports off,
        # unless it finds this file in its home. So it gets a home of its own, and workers get
        # the real one back.
        (scratch / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        home = "USERPROFILE" if os.name == "nt" else "HOME"
        runtime_env = {"env_vars": {home: str(Path.home())}}
        # Ray's own counts ignore the CPU affinity, and include GPUs that torch cannot use.
        counts = {"num_cpus": usable_cores(), "num_gpus": usable_gpus()}
        stack.callback(_shut_down, scratch)
        with environment({home: str(scratch), "PYTHONUSERBASE": site.getuserbase()}):
            _start(temp_dir=str(scratch), runtime_env=runtime_env, **counts)
        yield


def _start(**options: Any) -> None:
    try:
        _init(address="local", include_dashboard=False, **options)
    except Exception as error:  # Ray raises a bare Exception when its processes start too slowly
        raise StoryrayError(
            "Ray could not start on this machine. If it is overloaded, stop some other work and "
            f"give the same command again. Ray said: {error}"
        ) from error


def _shut_down(scratch: Path) -> None:
    """Stops a private Ray, and kills what it leaves behind.

    Ray forgets its processes if it fails to start, and any worker that is exiting as it stops.
    """
    started = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if any(str(scratch) in argument for argument in child.cmdline()):
                started += [child, *child.children(recursive=True)]
    ray.shutdown()
    for process in started:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _init(**options: Any) -> None:
    handler, logger = signal.getsignal(signal.SIGTERM), logging.getLogger(ray.__name__)
    diverted = list(logger.handlers)
    compat.init(configure_logging=False, log_to_driver=False, **options)
    logger.handlers = diverted  # Ray clears them, and its warnings would go to standard error
    if callable(handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)  # Ray's own dumps a stack and skips our clean-up


def _keep_logs(scratch: Path, logs: Path) -> None:
    for session in scratch.glob("session_2*"):
        with suppress(OSError):  # on a full disk, the run's own error is the one to show
            shutil.copytree(session / "logs", logs / session.name, dirs_exist_ok=True)


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables for the length of a block."""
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
    """A log that silently drops lines on a full disk, so that the run's own error is shown."""

    def handleError(self, record: logging.LogRecord) -> None:
        pass

    def close(self) -> None:
        with suppress(OSError):
            super().close()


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
        stack.enter_context(compat.redirected_notices(logging.getLogger("ray").warning))
        yield
