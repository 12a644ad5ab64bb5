"""The base class of a system's settings, and the sections that both systems have."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from storyray.config.data import CorpusSettings, DataSettings
from storyray.config.rewards import Reward
from storyray.config.section import Section


class TimeoutSettings(Section):
    wait_seconds: float = Field(900, gt=0)
    """How long to wait for resources that are busy or still being started."""
    stall_seconds: float = Field(30, gt=0)
    """An actor is restarted if it gives no answer and uses no CPU for this long."""


class LoggingSettings(Section):
    every: int = Field(10, ge=1)
    """The number of steps that one row of metrics averages."""
    validations: int = Field(10, ge=1)
    """How many times validation runs in each pre-training phase."""
    checkpoint_seconds: float = Field(120, ge=0)
    """The time between checkpoints. Each phase also ends with one."""


class Settings(Section):
    """All the settings of one system."""

    PHASES: ClassVar[Mapping[str, tuple[str, ...]]]
    """The phases in order, each with the prefixes of the settings that it is the first to use."""

    if TYPE_CHECKING:  # a subclass declares these fields itself, in the order of its reference page
        resources: TimeoutSettings
        logging: LoggingSettings
        system: str
        data: DataSettings | CorpusSettings

    @property
    def own_rewards(self) -> Mapping[str, Reward]:
        """The rewards that the user has added."""
        raise NotImplementedError


def seconds_to_stall(settings: Settings) -> float:
    """Returns the stall timeout, plus the time that an actor may wait for reward functions."""
    rewards = settings.own_rewards.values()
    return settings.resources.stall_seconds + sum(reward.timeout for reward in rewards)


def is_operational(key: str) -> bool:
    """Whether a setting says how a run is carried out, and not what it learns."""
    return key.startswith(("resources.", "logging.")) or key.endswith(".timeout")
