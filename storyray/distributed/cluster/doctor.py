"""Runs the health checks on every node of the connected cluster."""

import logging
import uuid
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
import yaml

from storyray.distributed.cluster.capacity import live_nodes, on_node, read_capacity, reserved
from storyray.distributed.cluster.node_checks import NodeChecker, versions
from storyray.distributed.cluster.shared_storage import require_lasting
from storyray.distributed.session import private_folder
from storyray.distributed.train.process_group import rendezvous_file
from storyray.errors import StoryrayError
from storyray.runs.files import write_atomically
from storyray.storage import StoragePath

log = logging.getLogger(__name__)

_SECONDS_TO_ANSWER, _SECONDS_TO_START = 180, 900
_SLIVER = 0.001


@dataclass(frozen=True)
class CheckResult:
    node: str
    check: str
    ok: bool
    detail: str
    """What the check saw or, if it failed, how to fix the problem."""


def check_cluster(storage: StoragePath | None) -> list[CheckResult]:
    with ExitStack() as stack:

        def start_checker(node: dict[str, Any]) -> tuple[Any, Any]:
            gpus = node["Resources"].get("GPU", 0)
            remote: Any = ray.remote(NodeChecker)
            remote = remote.options(**on_node(node["NodeID"]), num_gpus=_SLIVER if gpus else 0)
            stack.callback(ray.kill, actor := remote.remote(gpus))
            return node, actor

        results = _start_idle_pools(stack)
        nodes = list(live_nodes().values())
        results += _missing_machines(len(nodes))
        checkers = list(map(start_checker, nodes))
        for check, arguments in {"versions": [versions()], "cuda": [], "rollout": []}.items():
            calls = [(node, getattr(actor, check).remote(*arguments)) for node, actor in checkers]
            results += _gather(check, calls)
        if storage is not None:
            results += _check_storage(checkers, storage)
        ranks = checkers if len(checkers) > 1 else [*checkers, start_checker(nodes[0])]
        results += _all_reduce("gloo", ranks)[: len(checkers)]
        if len(with_gpus := [each for each in checkers if each[0]["Resources"].get("GPU")]) > 1:
            results += _all_reduce("nccl", with_gpus)
    return sorted(results, key=lambda result: result.node)


def _missing_machines(joined: int) -> list[CheckResult]:
    """Checks that every machine in the cluster file is up. `ray up` does not wait for workers."""
    file = Path.home() / "ray_bootstrap_config.yaml"
    if private_folder() is not None or not file.is_file():
        return []
    listed = 1 + len(yaml.safe_load(file.read_bytes()).get("provider", {}).get("worker_ips", ()))
    cure = "A worker takes minutes to install. If it stays away, `ray monitor` says why."
    detail = f"{joined} of {listed} machines are up. {cure}"
    return [CheckResult("autoscaler", "workers", False, detail)] if joined < listed else []


def _start_idle_pools(stack: ExitStack) -> list[CheckResult]:
    """Makes the autoscaler start a worker in each empty pool, and holds them on `stack`."""
    live = {name for node in live_nodes().values() for name in node["Resources"]}
    if idle := sorted({pool for node in read_capacity().nodes for pool in node.pools} - live):
        log.info(f"Starting a worker with each of {', '.join(idle)}. This takes minutes.")
        if not stack.enter_context(reserved([{pool: _SLIVER} for pool in idle], _SECONDS_TO_START)):
            cure = "Look for a quota or an image error in `ray monitor`."
            detail = f"None came in {_SECONDS_TO_START} s. {cure}"
            return [CheckResult("autoscaler", "workers", False, detail)]
    return []


def _check_storage(checkers: list[tuple[Any, Any]], storage: StoragePath) -> list[CheckResult]:
    marker = f".storyray-{uuid.uuid4().hex}"
    try:
        require_lasting(storage)
        write_atomically(storage / marker, "")
    except StoryrayError as error:
        return [CheckResult("driver", "storage", False, str(error))]
    try:
        calls = [(node, actor.storage.remote(storage, marker)) for node, actor in checkers]
        return _gather("storage", calls)
    finally:
        (storage / marker).unlink()


def _all_reduce(backend: str, ranks: list[tuple[Any, Any]]) -> list[CheckResult]:
    folder = private_folder()
    url = ranks[0][1].rendezvous_url.remote() if folder is None else rendezvous_file(folder)
    calls = [
        (node, actor.all_reduce.remote(backend, url, rank, len(ranks)))
        for rank, (node, actor) in enumerate(ranks)
    ]
    return _gather("all-reduce", calls)


def _gather(check: str, calls: list[tuple[dict[str, Any], Any]]) -> list[CheckResult]:
    ray.wait([call for _, call in calls], num_returns=len(calls), timeout=_SECONDS_TO_ANSWER)
    return [CheckResult(node["NodeManagerAddress"], check, *_answer(call)) for node, call in calls]


def _answer(call: Any) -> tuple[bool, str]:
    try:
        return True, ray.get(call, timeout=0)
    except ray.exceptions.GetTimeoutError:
        return False, "No answer. Its GPUs may all be in use: stop other jobs, and try again."
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", error)
        if isinstance(cause, StoryrayError):
            return False, str(cause)
        last = (str(cause).strip() or type(cause).__name__).splitlines()[-1]
        return False, f"{last}. Run `ray up` again, and submit with --working-dir."
