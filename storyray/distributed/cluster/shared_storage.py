"""Refuses, before any work, an --out that would be lost, and folders that a node cannot see."""

import uuid
from pathlib import Path
from typing import Any

import psutil
import ray

from storyray.distributed.cluster.capacity import live_nodes, on_node, read_capacity
from storyray.errors import StoryrayError
from storyray.storage import RemotePath, StoragePath

_CURE = "Give --out as s3://BUCKET/NAME, as gs://BUCKET/NAME, or as a path on a shared mount."
_NETWORK_MOUNTS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "fuse", "weka", "9p")
_PROBE_TIMEOUT = 120


def require_lasting(folder: StoragePath) -> None:
    if isinstance(folder, Path) and "runtime_resources" in folder.parts:
        raise StoryrayError(
            f"{folder} is in the job's copy of its working folder, which Ray throws away. {_CURE}"
        )


def require_shared(folder: StoragePath) -> None:
    """Raises unless every node of the connected cluster can see `folder`. It leaves no file."""
    if isinstance(folder, RemotePath) or (capacity := read_capacity()).private:
        return
    nearest = next(each for each in (folder, *folder.parents) if each.is_dir())
    here = ray.get_runtime_context().get_node_id()
    if others := [node for node_id, node in live_nodes().items() if node_id != here]:
        if addresses := _nodes_without(nearest, others):
            raise StoryrayError(f"The node at {', '.join(addresses)} cannot see {folder}. {_CURE}")
    elif (capacity.may_grow or len(capacity.nodes) > 1) and not _is_network_mount(nearest):
        raise StoryrayError(
            f"{folder} is on this node's own disk, and the cluster may add other nodes. {_CURE}"
        )


def require_readable(folder: Path) -> None:
    """Raises unless every live node has a reward model's `folder`, as a scorer may be on any."""
    if addresses := _nodes_missing(folder, list(live_nodes().values())):
        raise StoryrayError(
            f"The node at {', '.join(addresses)} cannot see the reward in {folder}. Put it on a "
            "shared mount, or at the same path on every node."
        )


def _nodes_without(folder: Path, nodes: list[dict[str, Any]]) -> list[str]:
    marker = folder / f".storyray-{uuid.uuid4().hex}"
    try:
        marker.touch()
    except OSError as error:
        raise StoryrayError(f"Cannot write to {folder}: {error.strerror}. {_CURE}") from None
    try:
        return _nodes_missing(marker, nodes)
    finally:
        marker.unlink()


def _nodes_missing(path: Path, nodes: list[dict[str, Any]]) -> list[str]:
    probe: Any = ray.remote(lambda: path.exists())  # a lambda, so that nodes import nothing
    probes = [probe.options(**on_node(node["NodeID"])).remote() for node in nodes]
    answered, _ = ray.wait(probes, num_returns=len(probes), timeout=_PROBE_TIMEOUT)
    return [
        node["NodeManagerAddress"]
        for node, each in zip(nodes, probes, strict=True)
        if each in answered and not ray.get(each)
    ]


def _is_network_mount(folder: Path) -> bool:
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    kind: str = max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype
    return kind.startswith(_NETWORK_MOUNTS)
