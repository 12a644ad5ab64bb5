"""Fits the roles to a cluster, and refuses what can never fit, for which Ray would wait."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from storyray.endings.settings import ResourceSettings
from storyray.errors import StoryrayError

ROLES = ("trainers", "samplers", "scorers")

POOLS = {
    "trainers": "storyray_trainers",
    "samplers": "storyray_actors",
    "scorers": "storyray_actors",
}
"""Each role's custom resource. If any node has it, the role runs only on such nodes."""

# Roughly each role's part of an adversarial step's arithmetic.
_CPU_PARTS = {"trainers": 0.3, "samplers": 0.55, "scorers": 0.15}
# These networks gain little from more CPUs, so a shared cluster keeps the rest for others.
_MAX_SHARED_CPUS = 8
# More than half, because NCCL cannot have two trainers on one GPU.
_SHARED_TRAINER_GPU = 0.52


@dataclass(frozen=True)
class Node:
    cpus: float
    gpus: int
    pools: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Capacity:
    """The resources that a cluster can provide."""

    nodes: Sequence[Node]
    """The nodes that are up, and those that an autoscaler may add."""
    private: bool = False
    """Whether this is one machine, used by this run alone."""
    may_grow: bool = False
    """Whether an autoscaler with unknown limits may add nodes, so that nothing is ruled out."""


@dataclass(frozen=True)
class RoleResources:
    """What each process of a role gets."""

    count: int
    cpus: float
    gpus: float
    threads: int
    pool: str | None = None

    @property
    def custom(self) -> dict[str, float]:
        """The custom resources to ask Ray for."""
        return {self.pool: 0.001} if self.pool else {}


@dataclass(frozen=True)
class Plan:
    """The resources of every role in a run."""

    trainers: RoleResources
    samplers: RoleResources
    scorers: RoleResources
    mle_threads: int
    """A trainer's threads during maximum likelihood, when no actor has been started."""

    def __str__(self) -> str:
        shares = ((role, getattr(self, role)) for role in ROLES)
        return ", ".join(
            f"{role} {s.count} x ({s.cpus:g} CPU, {s.gpus:g} GPU, {s.threads} threads)"
            for role, s in shares
        )


def make_plan(resources: ResourceSettings, capacity: Capacity, take_turns: bool) -> Plan:
    """Divides the cluster among the roles.

    With `take_turns` only one role works at a time, so each may use the whole machine.
    """
    cores = max(1, int(sum(node.cpus for node in capacity.nodes)))
    gpus = _gpu_shares(resources, capacity.nodes)

    def scaled(scale: float) -> dict[str, RoleResources]:
        shares = {}
        for role in ROLES:
            asked, pool = getattr(resources, role), _pool(role, capacity.nodes)
            fair = _CPU_PARTS[role] * cores / asked.count
            if not capacity.private:
                largest = max(node.cpus for node in capacity.nodes if _admits(node, pool))
                fair = min(fair, _MAX_SHARED_CPUS, largest or 1)
            cpus = _grantable(fair * scale) if asked.cpus is None else asked.cpus
            whole_machine = capacity.private and take_turns and asked.cpus is None
            threads = asked.threads or max(1, cores // asked.count if whole_machine else int(cpus))
            shares[role] = RoleResources(asked.count, cpus, gpus[role], threads, pool)
        return shares

    # Shares that add up can still fail to pack into the nodes, so smaller ones are tried in turn.
    candidates = [scaled(2**-halvings) for halvings in range(8)]
    fitting = [shares for shares in candidates if not _shortfall(shares, capacity.nodes)]
    if not fitting and not capacity.may_grow:
        raise StoryrayError(_shortfall(candidates[-1], capacity.nodes))
    shares, trainers = (fitting or candidates)[0], resources.trainers
    alone = shares["trainers"].threads
    if capacity.private and trainers.threads is None and trainers.cpus is None:
        alone = max(1, cores // trainers.count)
    return Plan(**shares, mle_threads=alone)


def fits(plan: Plan, capacity: Capacity) -> bool:
    return not _shortfall({role: getattr(plan, role) for role in ROLES}, capacity.nodes)


def _pool(role: str, nodes: Sequence[Node]) -> str | None:
    return POOLS[role] if any(POOLS[role] in node.pools for node in nodes) else None


def _admits(node: Node, pool: str | None) -> bool:
    return pool is None or pool in node.pools


def runner_cpus(runners: int, capacity: Capacity) -> float:
    """Returns each env runner's CPUs: one, or an equal fraction if there are too few."""
    cores = sum(node.cpus for node in capacity.nodes)
    if capacity.may_grow or runners <= cores:
        return 1
    if not (share := _grantable(1 / math.ceil(runners / cores)) if cores else 0):
        raise StoryrayError(
            f"The cluster can have {cores:g} CPUs, which is too few for {runners} env runners. "
            "Lower resources.runners, or add CPUs."
        )
    return share


def trial_slots(cpus: float, gpus: float, capacity: Capacity) -> int:
    """Counts the trials of this size that can run at once. CPU trials avoid the GPU pools."""
    nodes = [node for node in capacity.nodes if gpus or not node.pools] or capacity.nodes
    slots = sum(
        int(min(node.cpus / cpus, node.gpus * int(1 / gpus) if gpus else math.inf) + 1e-6)
        for node in nodes
    )
    if not slots and not capacity.may_grow:
        raise StoryrayError(
            f"No node of this cluster has {cpus:g} CPUs and {gpus:g} GPUs for a trial. Lower "
            "trial.cpus or trial.gpus."
        )
    return max(slots, 1)


def _grantable(cpus: float) -> float:
    """Rounds down to what Ray grants: whole CPUs, or a fraction of one."""
    return math.floor(cpus) if cpus >= 1 else math.floor(cpus * 100) / 100


def _gpu_shares(resources: ResourceSettings, nodes: Sequence[Node]) -> dict[str, float]:
    """Returns the GPUs for each process of each role, where the settings leave that open.

    A trainer gets a whole GPU if the actors still fit. They get the largest fraction that fits.
    """
    trainers, asked = resources.trainers, {role: getattr(resources, role) for role in ROLES}
    if trainers.count > 1 and trainers.gpus is not None and 0 < trainers.gpus <= 0.5:
        raise StoryrayError(
            "Two trainers cannot share a GPU (NCCL forbids it). Raise resources.trainers.gpus "
            "above 0.5, or set resources.trainers.count=1."
        )
    fractions = (percent / 100 for percent in range(100, 0, -1))
    has_gpus = any(node.gpus for node in nodes)
    candidates = product((1.0, _SHARED_TRAINER_GPU), fractions) if has_gpus else [(0.0, 0.0)]
    explicit = {role: asked[role].gpus for role in ROLES if asked[role].gpus is not None}
    for trainer, actor in candidates:
        gpus: dict[str, float] = dict.fromkeys(ROLES, actor) | {"trainers": trainer} | explicit
        shares = {r: RoleResources(asked[r].count, 0, gpus[r], 1, _pool(r, nodes)) for r in ROLES}
        if not _shortfall(shares, nodes):
            break
    return gpus


def _shortfall(shares: dict[str, RoleResources], nodes: Sequence[Node]) -> str | None:
    """Places the processes in the order that they start, and says why one does not fit, if any."""
    cpus = [node.cpus for node in nodes]
    gpus = [[1.0] * node.gpus or [0.0] for node in nodes]
    for role, share in shares.items():
        for _ in range(share.count):
            with_gpu = [
                (free, -cpus[node], node, slot)
                for node, slots in enumerate(gpus)
                for slot, free in enumerate(slots)
                if free >= share.gpus - 1e-6 and _admits(nodes[node], share.pool)
            ]
            fitting = [option for option in with_gpu if -option[1] >= share.cpus - 1e-6]
            if not fitting:
                return _explain(role, "cpus" if with_gpu else "gpus", shares, nodes)
            _, _, node, slot = min(fitting)  # as Ray does, the fullest GPU that has room
            cpus[node] -= share.cpus
            gpus[node][slot] -= share.gpus
    return None


def _explain(role: str, kind: str, shares: dict[str, RoleResources], nodes: Sequence[Node]) -> str:
    unit = kind[:3].upper()
    asked = ", ".join(f"{name} {s.count} x {getattr(s, kind):g}" for name, s in shares.items())
    have = [getattr(node, kind) for node in nodes if _admits(node, shares[role].pool)]
    return (
        f"The {role} can never be placed: the run asks for {unit}s as {asked}, and the cluster can "
        f"have {sum(have):g} in all, {max(have):g} on its largest node. Lower "
        f"resources.{role}.{kind} or resources.{role}.count (or another role's), or add {unit}s."
    )
