"""The two systems that a recipe can train."""

from storyray.config.endings import EndingSettings
from storyray.config.narrative import NarrativeSettings

Settings = EndingSettings | NarrativeSettings

SYSTEMS: dict[str, type[Settings]] = {"endings": EndingSettings, "narrative": NarrativeSettings}


def seconds_to_stall(settings: Settings) -> float:
    """An actor that waits for a reward function is idle too, and the function has its own limit."""
    rewards = settings.own_rewards.values()
    return settings.resources.stall_seconds + sum(reward.timeout for reward in rewards)


def is_operational(key: str) -> bool:
    """Whether a setting says how a run is carried out, and not what it learns."""
    return key.startswith(("resources.", "logging.")) or key.endswith(".timeout")
