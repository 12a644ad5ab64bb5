"""Detects that Ray's memory monitor has killed one of this job's processes.

Ray restarts such a process as it does any other that dies, and records the reason only in its
table of workers.
"""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import ray

from storyray.distributed import compat
from storyray.errors import OutOfMemory, role_named_in

_POLL_SECONDS = 3


@contextmanager
def watching_memory() -> Iterator[Callable[[], None]]:
    """Yields a check that raises `OutOfMemory` once an actor has been killed for its memory.

    Its role is also stopped for good, which ends any wait for it. An error in the block is
    checked too, since Ray reports the kill under many other names.
    """
    earlier, done = set(_kills(set())), threading.Event()

    def stop_restarts() -> None:
        while not done.wait(_POLL_SECONDS):
            if roles := set(map(role_named_in, _kills(earlier).values())) - {None}:
                compat.kill_actors(lambda name: role_named_in(name) in roles)

    check = partial(_raise_for_kills, earlier)
    (watcher := threading.Thread(target=stop_restarts, daemon=True)).start()
    try:
        yield check
    except Exception:
        check()
        raise
    finally:
        done.set()
        watcher.join(_POLL_SECONDS)


def _raise_for_kills(earlier: set[bytes]) -> None:
    for name in _kills(earlier).values():
        raise OutOfMemory(role_named_in(name))


def _kills(earlier: set[bytes]) -> dict[bytes, str]:
    """Returns the name of each killed task or actor of this job, by its worker's id."""
    job = ray.get_runtime_context().get_job_id()
    pattern = rf"Selected to kill: .*?job ID={job},.*? name=([^,]*)"
    return {
        worker_id: match[1]
        for worker_id, report in compat.memory_kill_reports().items()
        if worker_id not in earlier and (match := re.search(pattern, report))
    }
