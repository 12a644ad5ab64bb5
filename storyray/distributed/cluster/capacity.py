"""Reads the resources that the connected cluster has, and those that it could grow to."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group

from storyray.distributed import compat
from storyray.distributed.cluster.placement import POOLS, Capacity, Node
from storyray.distributed.session import private_folder
from storyray.errors import StoryrayError

_MAX_NODES_PER_TYPE = 256


def live_nodes() -> dict[str, Any]:
    """Returns Ray's record of each node that is up, by its id."""
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}


def read_capacity() -> Capacity:
    live = [_node(node["Resources"]) for node in live_nodes().values()]
    if private_folder() is not None:
        return Capacity(live, private=True)
    allowed = [
        _node(group.resources)
        for group in compat.autoscaler_v2_node_groups()
        for number in range(_MAX_NODES_PER_TYPE)
        if number < group.max_count or group.max_count < 0
    ]
    if allowed:
        return Capacity(max(allowed, live, key=lambda nodes: sum(node.cpus for node in nodes)))
    return Capacity(live, may_grow=compat.autoscaler_v1_manages_nodes())


@contextmanager
def reserved(bundles: list[dict[str, float]], seconds: float) -> Iterator[bool]:
    """Holds resources for the length of a block. Yields whether they came within `seconds`."""
    group = placement_group(bundles)
    try:
        yield group.wait(seconds)
    finally:
        remove_placement_group(group)


def await_resources(bundles: list[dict[str, float]], seconds: float, who: str, keys: str) -> None:
    """Waits until the cluster has these resources free at once. It does not keep them."""
    with reserved(bundles, seconds) as granted:
        if not granted:
            raise StoryrayError(
                f"{who} was not placed within {seconds:g} seconds. Lower {keys}, free the "
                "cluster, or raise resources.wait_seconds."
            )


def _node(resources: dict[str, float]) -> Node:
    pools = frozenset(POOLS.values()) & set(resources)
    return Node(resources.get("CPU", 0), int(resources.get("GPU", 0)), pools)


def on_node(node_id: str) -> dict[str, Any]:
    """Returns the options that put a task or an actor on a node, however busy it is."""
    return {"num_cpus": 0, "label_selector": {"ray.io/node-id": node_id}}
