"""Running the checks on every node of the connected cluster."""

import logging
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
import yaml
from ray.util.placement_group import placement_group, remove_placement_group

from storyray.distributed.cluster.capacity import on_node, read_capacity
from storyray.distributed.cluster.node_checks import NodeChecker, versions
from storyray.distributed.cluster.shared_storage import require_lasting
from storyray.distributed.session import private_folder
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
    """What was seen or, when it is not ok, how to mend it."""


def check_cluster(storage: StoragePath | None) -> list[CheckResult]:
    with ExitStack() as stack:
        findings = list(stack.enter_context(_pools_awake()))
        nodes = [node for node in ray.nodes() if node["Alive"]]
        findings += _missing_machines(len(nodes))
        checkers = [(node, stack.enter_context(_examiner(node))) for node in nodes]
        for check, arguments in {"versions": [versions()], "cuda": [], "rollout": []}.items():
            findings += _gather(
                check, [(n, getattr(e, check).remote(*arguments)) for n, e in checkers]
            )
        if storage is not None:
            findings += _check_storage(checkers, storage)
        dist = (
            checkers
            if len(checkers) > 1
            else [*checkers, (nodes[0], stack.enter_context(_examiner(nodes[0])))]
        )
        findings += _all_reduce("gloo", dist)[: len(checkers)]
        if len(with_gpus := [each for each in checkers if each[0]["Resources"].get("GPU")]) > 1:
            findings += _all_reduce("nccl", with_gpus)
    return sorted(findings, key=lambda finding: finding.node)


def _missing_machines(joined: int) -> list[CheckResult]:
    """`ray up` succeeds before any worker has started, and leaves its file on the head."""
    file = Path.home() / "ray_bootstrap_config.yaml"
    if private_folder() is not None or not file.is_file():
        return []
    listed = 1 + len(yaml.safe_load(file.read_bytes()).get("provider", {}).get("worker_ips", ()))
    cure = "A worker takes minutes to install. If it stays away, `ray monitor` says why."
    found = CheckResult(
        "autoscaler", "workers", False, f"{joined} of {listed} machines are up. {cure}"
    )
    return [found] if joined < listed else []


@contextmanager
def _pools_awake() -> Iterator[list[CheckResult]]:
    """An autoscaler has no workers until they are asked for, so one of each pool is."""
    live = {name for node in ray.nodes() if node["Alive"] for name in node["Resources"]}
    asleep = sorted({pool for node in read_capacity().nodes for pool in node.pools} - live)
    if not asleep:
        yield []
        return
    log.info(f"Starting a worker with each of {', '.join(asleep)}. This takes minutes.")
    room = placement_group([{pool: _SLIVER} for pool in asleep])
    try:
        cure = "Look for a quota or an image error in `ray monitor`."
        late = CheckResult(
            "autoscaler", "workers", False, f"None came in {_SECONDS_TO_START} s. {cure}"
        )
        yield [] if room.wait(_SECONDS_TO_START) else [late]
    finally:
        remove_placement_group(room)


@contextmanager
def _examiner(node: dict[str, Any]) -> Iterator[Any]:
    gpus = node["Resources"].get("GPU", 0)
    kind: Any = ray.remote(NodeChecker)
    actor = kind.options(**on_node(node["NodeID"]), num_gpus=_SLIVER if gpus else 0).remote(gpus)
    try:
        yield actor
    finally:
        ray.kill(actor)


def _check_storage(checkers: list[tuple[Any, Any]], storage: StoragePath) -> list[CheckResult]:
    marker = f".storyray-{uuid.uuid4().hex}"
    try:
        require_lasting(storage)
        write_atomically(storage / marker, "")
    except StoryrayError as error:
        return [CheckResult("driver", "storage", False, str(error))]
    try:
        return _gather(
            "storage", [(n, each.storage.remote(storage, marker)) for n, each in checkers]
        )
    finally:
        (storage / marker).unlink()


def _all_reduce(backend: str, dist: list[tuple[Any, Any]]) -> list[CheckResult]:
    if (folder := private_folder()) is not None:
        place = (folder / f"group-{uuid.uuid4().hex}").as_uri()
    else:
        place = dist[0][1].meeting_place.remote()
    calls = [
        (node, each.all_reduce.remote(backend, place, rank, len(dist)))
        for rank, (node, each) in enumerate(dist)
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
