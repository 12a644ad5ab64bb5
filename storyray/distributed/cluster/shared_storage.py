"""Refusing, before any work, an --out that would be lost or that the cluster cannot share."""

import uuid
from pathlib import Path
from typing import Any

import psutil
import ray

from storyray.distributed.cluster.capacity import on_node, read_capacity
from storyray.errors import StoryrayError
from storyray.storage import RemotePath, StoragePath

_CURE = "Give --out as s3://BUCKET/NAME, as gs://BUCKET/NAME, or as a path on a shared mount."
_NETWORK_MOUNTS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "fuse", "weka", "9p")
_SECONDS_TO_LOOK = 120


def require_lasting(folder: StoragePath) -> None:
    if isinstance(folder, Path) and "runtime_resources" in folder.parts:
        raise StoryrayError(
            f"{folder} is in the job's copy of its working folder, which Ray throws away. {_CURE}"
        )


def require_shared(folder: StoragePath) -> None:
    """Among the nodes of the connected cluster. It leaves nothing behind."""
    if isinstance(folder, RemotePath) or (capacity := read_capacity()).private:
        return
    nearest = next(each for each in (folder, *folder.parents) if each.is_dir())
    here = ray.get_runtime_context().get_node_id()
    if others := [node for node in ray.nodes() if node["Alive"] and node["NodeID"] != here]:
        if blind := _blind_to(nearest, others):
            raise StoryrayError(f"The node at {', '.join(blind)} cannot see {folder}. {_CURE}")
    elif (capacity.may_grow or len(capacity.nodes) > 1) and not _is_network_mount(nearest):
        raise StoryrayError(
            f"{folder} is on this node's own disk, and the cluster may add other nodes. {_CURE}"
        )


def _blind_to(folder: Path, nodes: list[dict[str, Any]]) -> list[str]:
    marker = folder / f".storyray-{uuid.uuid4().hex}"
    try:
        marker.touch()
    except OSError as error:
        raise StoryrayError(f"Cannot write to {folder}: {error.strerror}. {_CURE}") from None
    try:
        look: Any = ray.remote(lambda: marker.exists())  # a lambda, so that nodes import nothing
        looks = [look.options(**on_node(node["NodeID"])).remote() for node in nodes]
        answered, _ = ray.wait(looks, num_returns=len(looks), timeout=_SECONDS_TO_LOOK)
        return [
            node["NodeManagerAddress"]
            for node, each in zip(nodes, looks, strict=True)
            if each in answered and not ray.get(each)
        ]
    finally:
        marker.unlink()


def _is_network_mount(folder: Path) -> bool:
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    kind: str = max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype
    return kind.startswith(_NETWORK_MOUNTS)
