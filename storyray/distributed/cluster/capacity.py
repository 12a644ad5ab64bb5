"""What the connected cluster has, and what it could grow to.

Ray has no public call for an autoscaler's limits. Its second autoscaler leaves them in the
cluster's store; its first leaves only a status report.
"""

import json
from typing import Any

import ray
from ray._private import ray_constants, state
from ray.autoscaler._private.util import format_readonly_node_type
from ray.experimental import internal_kv
from ray.util.placement_group import placement_group, remove_placement_group

from storyray.distributed.cluster.placement import POOLS, Capacity, Node
from storyray.distributed.session import private_folder
from storyray.errors import StoryrayError

_MOST_NODES_OF_A_KIND = 256


def read_capacity() -> Capacity:
    live = [_node(node["Resources"]) for node in ray.nodes() if node["Alive"]]
    if private_folder() is not None:
        return Capacity(live, private=True)
    config = state.state.get_cluster_config()
    allowed = [
        _node(group.resources)
        for group in (config.node_group_configs if config else ())
        for number in range(_MOST_NODES_OF_A_KIND)
        if number < group.max_count or group.max_count < 0
    ]
    if allowed:
        return Capacity(max(allowed, live, key=lambda nodes: sum(node.cpus for node in nodes)))
    return Capacity(live, may_grow=_first_autoscaler_manages_nodes())


def await_room(bundles: list[dict[str, float]], seconds: float, who: str, settings: str) -> None:
    """Until the cluster has these resources free at once. It does not keep them."""
    room = placement_group(bundles)
    try:
        if not room.wait(seconds):
            raise StoryrayError(
                f"{who} was not placed within {seconds:g} seconds. Lower {settings}, free the "
                "cluster, or raise resources.wait_seconds."
            )
    finally:
        remove_placement_group(room)


def _first_autoscaler_manages_nodes() -> bool:
    """It also reports on clusters that were started by hand, with a made-up type for each node."""
    status = json.loads(
        internal_kv._internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS) or "{}"
    )
    made_up = tuple(format_readonly_node_type(node["NodeID"]) for node in ray.nodes())
    kinds = status.get("autoscaler_report", {}).get("active_nodes", {})
    return any(kind not in made_up for kind in kinds)


def _node(resources: dict[str, float]) -> Node:
    pools = frozenset(POOLS.values()) & set(resources)
    return Node(resources.get("CPU", 0), int(resources.get("GPU", 0)), pools)


def on_node(node_id: str) -> dict[str, Any]:
    """The options that put a task or an actor on a node, however busy it is."""
    return {"num_cpus": 0, "label_selector": {"ray.io/node-id": node_id}}
