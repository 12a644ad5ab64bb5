"""Restarts actors that have stalled. Ray detects a dead actor, but not a frozen one."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psutil
import ray

from storyray.distributed import compat
from storyray.distributed.cluster.capacity import on_node

log = logging.getLogger(__name__)

_SAMPLE_SECONDS, _PROBE_TIMEOUT = 2, 120
_KILL_SECONDS = 10  # Ray waits five seconds before it kills a frozen process by force
_BUSY = 0.05  # of a core; Ray's own threads take a fifth of that


@contextmanager
def restarting_if_stalled(actors: Sequence[Any], seconds: float, who: str) -> Iterator[None]:
    """Watches `actors` while the block waits for them. Their calls must be safe to repeat.

    No deadline could tell a stall from a large batch. So every `seconds` this checks whether any
    of them is using CPU time, and restarts them all if none is.
    """
    answered = threading.Event()

    def watch() -> None:
        while not answered.wait(seconds):
            if _all_idle(actors) and not answered.is_set():
                log.warning(f"The {who} have stalled, with no answer and no work. Restarting them.")
                for actor in actors:
                    ray.kill(actor, no_restart=False)
                answered.wait(_KILL_SECONDS)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        answered.set()


def _all_idle(actors: Sequence[Any]) -> bool:
    """Says if no actor is working. Starting actors and silent nodes are left to Ray."""
    with suppress(ray.exceptions.RayError):
        records = [compat.actor_record(actor) for actor in actors]
        if all(record["State"] == "ALIVE" for record in records):
            pids: dict[str, list[int]] = {}
            for record in records:
                pids.setdefault(record["Address"]["NodeID"], []).append(record["Pid"])
            probe: Any = ray.remote(_busy_probe())
            busy = [probe.options(**on_node(node)).remote(own) for node, own in pids.items()]
            return not any(ray.get(busy, timeout=_PROBE_TIMEOUT))
    return False


def _busy_probe() -> Any:
    """Returns a closure, which is pickled by value, so that its worker need not import torch."""

    def is_busy(pids: list[int]) -> bool:
        def cpu_seconds() -> list[float]:
            families = [[each, *each.children(True)] for each in map(psutil.Process, pids)]
            return [sum(sum(p.cpu_times()[:2]) for p in family) for family in families]

        before = cpu_seconds()
        time.sleep(_SAMPLE_SECONDS)
        return any(
            b - a > _BUSY * _SAMPLE_SECONDS for a, b in zip(before, cpu_seconds(), strict=True)
        )

    return is_busy
