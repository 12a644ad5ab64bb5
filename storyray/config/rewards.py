"""The settings of the rewards that a recipe lists, each under a name that the user chooses."""

import re
from collections.abc import Collection, Mapping
from typing import ClassVar, Literal

from pydantic import Field, field_validator

from storyray.config.section import Section, model_name

DISCRIMINATOR = "discriminator"
BUNDLED_REWARDS = ("quality",)

_FUNCTION = re.compile(r"[^\W\d]\w*(\.\w+)*:[^\W\d]\w*(\.\w+)*")
_NAME = re.compile(r"[^\W\d][\w-]{0,39}")


class Reward(Section):
    SOURCES: ClassVar[tuple[str, ...]] = ("function", "classifier")
    """The settings that say what gives the scores. A reward has exactly one of them."""

    weight: float = 1.0
    """The weight in the sum of rewards. Below 0 it is a penalty, and at 0 it is only logged."""
    function: str | None = None
    """Your function, as `module:name`. It takes a list of texts, and returns a number for each."""
    classifier: str | None = Field(None, min_length=1)
    """A Hugging Face text classifier's name or folder, in place of a function."""
    label: str | None = Field(None, coerce_numbers_to_str=True)
    """The classifier's label whose probability is the score."""
    timeout: float = Field(60, gt=0, le=86_400)
    """Seconds that one call of the function may take."""

    _resolve = field_validator("classifier")(model_name)

    @property
    def source(self) -> str:
        """The name of the function or the model that gives the scores."""
        return next(filter(None, (getattr(self, key) for key in self.SOURCES)), DISCRIMINATOR)

    @field_validator("function")
    @classmethod
    def _names_a_function(cls, value: str | None) -> str | None:
        if value is not None and not _FUNCTION.fullmatch(value):
            example = "my_rewards:brevity for my_rewards.py"
            raise ValueError(f"Write it as module:name, such as {example}")
        return value


class EndingReward(Reward):
    SOURCES = (*Reward.SOURCES, "model")

    model: str | None = Field(None, min_length=1)
    """A folder from `reward fit`, a Hugging Face reward model, or `quality`, the bundled one."""
    reads: Literal["ending", "story"] = "ending"
    """Whether a text is the ending alone, or the whole story. A `model` always reads both."""

    @field_validator("model")
    @classmethod
    def _resolve_unless_bundled(cls, value: str | None) -> str | None:
        return value if value in BUNDLED_REWARDS else model_name(value)


def check_rewards(rewards: Mapping[str, Reward], taken: Collection[str] = ()) -> None:
    """Validates the user's own rewards. `taken` are the names of the system's built-in terms."""
    for name, reward in rewards.items():
        if name in taken or name.endswith(("_high", "_before")) or not _NAME.fullmatch(name):
            raise ValueError(f"'{name}' cannot name a reward. Choose another short word")
        if sum(getattr(reward, key) is not None for key in reward.SOURCES) != 1:
            choices = " or a ".join(reward.SOURCES)
            raise ValueError(f"rewards.{name} needs a {choices}, and only one of them")
        if reward.label is not None and reward.classifier is None:
            raise ValueError(f"rewards.{name} has a label, which only a classifier takes")
