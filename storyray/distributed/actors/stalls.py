"""Restarting actors that have stalled. Ray notices an actor's death, and never its silence."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psutil
import ray
from ray._private import state

from storyray.distributed.cluster.capacity import on_node

log = logging.getLogger(__name__)

_SECONDS_TO_LISTEN, _SECONDS_TO_ASK = 2, 120
_SECONDS_TO_DIE = 10  # Ray asks a frozen process politely for five
_BUSY = 0.05  # of a core; Ray's own threads take a fifth of that


@contextmanager
def restarting_if_stalled(actors: Sequence[Any], seconds: float, who: str) -> Iterator[None]:
    """Around a wait for `actors`, whose calls must be safe to repeat.

    No deadline could tell a stall from a large batch. So every `seconds` it looks at whether any
    of them is using its processor, and restarts them all when none is.
    """
    answered = threading.Event()

    def watch() -> None:
        while not answered.wait(seconds):
            if _all_idle(actors) and not answered.is_set():
                log.warning(f"The {who} have stalled, with no answer and no work. Restarting them.")
                for actor in actors:
                    ray.kill(actor, no_restart=False)
                answered.wait(_SECONDS_TO_DIE)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        answered.set()


def _all_idle(actors: Sequence[Any]) -> bool:
    """An actor that Ray is starting, or a node that does not answer, is Ray's to see to."""
    with suppress(ray.exceptions.RayError):
        found = [state.actors(actor._actor_id.hex()) for actor in actors]
        if all(each["State"] == "ALIVE" for each in found):
            pids: dict[str, list[int]] = {}
            for each in found:
                pids.setdefault(each["Address"]["NodeID"], []).append(each["Pid"])
            look: Any = ray.remote(num_cpus=0)(_work_on_a_node())
            looks = [look.options(**on_node(node)).remote(own) for node, own in pids.items()]
            return not any(ray.get(looks, timeout=_SECONDS_TO_ASK))
    return False


def _work_on_a_node() -> Any:
    """A closure, which travels whole: a worker that imported this package would load torch."""

    def is_busy(pids: list[int]) -> bool:
        def spent() -> list[float]:
            families = [[each, *each.children(True)] for each in map(psutil.Process, pids)]
            return [sum(sum(p.cpu_times()[:2]) for p in family) for family in families]

        before = spent()
        time.sleep(_SECONDS_TO_LISTEN)
        return any(b - a > _BUSY * _SECONDS_TO_LISTEN for a, b in zip(before, spent(), strict=True))

    return is_busy
