"""The two systems that a recipe can train."""

from storyray.config.endings import EndingSettings
from storyray.config.narrative import NarrativeSettings

Settings = EndingSettings | NarrativeSettings

SYSTEMS: dict[str, type[Settings]] = {"endings": EndingSettings, "narrative": NarrativeSettings}
