"""Upper limits that catch typing mistakes in settings.

They are checked when training starts, and are not bounds of the settings themselves, so that a
stored run opens whatever its settings are.
"""

from storyray.config.loading import flatten
from storyray.config.settings import Settings, is_operational
from storyray.errors import StoryrayError

LIMITS = {
    "batch_size": 65_536,
    "sampled_tokens": 1_000_000,
    "steps": 1_000_000_000,
    "d_steps": 1000,
    "g_steps": 1000,
    "count": 4096,
    "runners": 4096,
    "threads": 1024,
}
"""The limits, by the last part of a setting's key."""


def check_limits(settings: Settings, has_trained: bool) -> None:
    """Raises for a setting above its limit. A run that has trained keeps what it learned with."""
    for key, value in flatten(settings).items():
        limit = LIMITS.get(key.rpartition(".")[2])
        if limit and (value or 0) > limit and (is_operational(key) or not has_trained):
            raise StoryrayError(f"{key}={value} is too large. The limit is {limit}.")
