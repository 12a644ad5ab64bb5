"""Training a run of either system on Ray. This module itself imports no Ray."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from storyray.storage import Place


def trainer_for(system: str) -> Callable[..., None]:
    """Ray Train and RLlib each take seconds to import."""
    if system == "narrative":
        from storyray.distributed.narrative import train_on_rllib

        return train_on_rllib
    from storyray.distributed.training import train_on_ray

    return train_on_ray


def cluster_address(address: str | None) -> str | None:
    """Of the cluster to join: `address`, or a Ray job's. None means a private Ray."""
    address = address or os.environ.get("RAY_ADDRESS")  # which Ray sets inside a job
    return None if address in ("", "local") else address


def starts_private_ray(address: str | None) -> bool:
    """Whether storyray will start a Ray of its own on this machine."""
    connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return not connected and cluster_address(address) is None


@contextmanager
def fit_for(out: Place, address: str | None) -> Iterator[None]:
    """Joins the cluster, if there is one, and refuses an `out` that will not do there.

    A private Ray is started later, so that a mistake is refused without waiting for it.
    """
    if starts_private_ray(address):
        yield
        return
    from storyray.distributed.reach import require_lasting, require_shared
    from storyray.distributed.session import connect

    require_lasting(out)
    with connect(address):
        require_shared(out)
        yield
