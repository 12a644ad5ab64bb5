"""Entry points for training either system on Ray. Importing this module does not import Ray."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from storyray.config.rewards import Reward
from storyray.distributed.address import starts_private_ray
from storyray.storage import StoragePath


def trainer_for(system: str) -> Callable[..., None]:
    """Returns the function that trains `system`. Only its own Ray library is imported."""
    if system == "narrative":
        from storyray.distributed.ddpg.narrative import train_on_rllib

        return train_on_rllib
    from storyray.distributed.train.endings import train_on_ray

    return train_on_ray


@contextmanager
def checked_output(
    out: StoragePath, address: str | None, rewards: Mapping[str, Reward]
) -> Iterator[None]:
    """Joins the cluster, if there is one, and refuses an `out` that its nodes cannot share.

    They must see the folders of the `rewards` too. A private Ray is started later, so that a
    mistake is refused without waiting for it.
    """
    if starts_private_ray(address):
        yield
        return
    from storyray.distributed.cluster import shared_storage
    from storyray.distributed.session import connect
    from storyray.rewards.models import model_folders

    shared_storage.require_lasting(out)
    with connect(address):
        shared_storage.require_shared(out)
        for folder in model_folders(rewards).values():
            shared_storage.require_readable(folder)
        yield
