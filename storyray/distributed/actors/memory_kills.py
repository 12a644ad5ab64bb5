"""Noticing that Ray's memory monitor has killed one of this job's processes.

Ray restarts such a process as it does any other that dies, and records the reason only in its
table of workers.
"""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import ray
from ray._private import state, worker
from ray.core.generated import common_pb2, gcs_pb2

from storyray.errors import OutOfMemory, role_named_in

_SECONDS_BETWEEN_LOOKS = 3


@contextmanager
def watching_memory() -> Iterator[Callable[[], None]]:
    """Yields a check that raises `OutOfMemory` once an actor has been killed for its memory.

    Its role is also stopped for good, which ends any wait for it. An error in the block is
    checked too, since Ray reports the kill under many other names.
    """
    earlier, done = set(_kills(set())), threading.Event()

    def stop_restarts() -> None:
        while not done.wait(_SECONDS_BETWEEN_LOOKS):
            if roles := set(map(role_named_in, _kills(earlier).values())) - {None}:
                _stop_actors(roles)

    check = partial(_raise_for_kills, earlier)
    (watcher := threading.Thread(target=stop_restarts, daemon=True)).start()
    try:
        yield check
    except Exception:
        check()
        raise
    finally:
        done.set()
        watcher.join(_SECONDS_BETWEEN_LOOKS)


def _raise_for_kills(earlier: set[bytes]) -> None:
    for name in _kills(earlier).values():
        raise OutOfMemory(role_named_in(name))


def _stop_actors(roles: set[str | None]) -> None:
    job = ray.get_runtime_context().get_job_id()
    for number, actor in state.actors().items():
        if actor["JobID"] == job and role_named_in(actor["ActorClassName"]) in roles:
            worker.global_worker.core_worker.kill_actor(ray.ActorID.from_hex(number), True)  # type: ignore[attr-defined]


def _kills(earlier: set[bytes]) -> dict[bytes, str]:
    """Returns the name of each killed task or actor of this job, by its worker's id."""
    job = ray.get_runtime_context().get_job_id()
    ours = rf"Selected to kill: .*?job ID={job},.*? name=([^,]*)"
    table = state.state._connect_and_get_accessor().get_worker_table()
    return {
        each.worker_address.worker_id: found[1]
        for each in map(gcs_pb2.WorkerTableData.FromString, table)  # type: ignore[attr-defined]
        if each.exit_type == common_pb2.NODE_OUT_OF_MEMORY  # type: ignore[attr-defined]
        and each.worker_address.worker_id not in earlier
        and (found := re.search(ours, each.exit_detail))
    }
