"""The settings of the narrative agent."""

from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from storyray.config.data import CorpusSettings
from storyray.config.rewards import Reward, check_rewards
from storyray.config.section import Section
from storyray.config.settings import LoggingSettings, Settings, TimeoutSettings


class SkipGramSettings(Section):
    features: Literal["words", "dependencies"] = "words"
    """TF-IDF of words, stems and word pairs, or the paper's heads and modifiers, from spaCy."""
    width: int = Field(32, ge=2, le=512)
    """Of an event's meaning."""
    whole_story: bool = True
    """Also learn from whole stories each event's theme and place, and which events differ."""
    dropout: float = Field(0.5, ge=0, lt=1)
    """The share of an event's features that an update does not see."""
    steps: int = Field(1000, ge=1)
    """Updates."""
    batch_size: int = Field(256, ge=2, le=8192)
    """Pairs of neighbours in an update. Each is told apart from the others."""
    learning_rate: float = Field(0.02, gt=0)
    """The peak. It rises over the first 3% of the steps and falls to zero over the last half."""


class StorySettings(Section):
    state: Literal["summary", "events"] = "summary"
    """What the agent sees: a summary of its story, or the paper's concatenated embeddings."""
    expected: Literal["mean", "likeliest"] = "mean"
    """The expected event: the mean of SkipGram's prediction from the last event, or its top."""
    max_events: int = Field(24, ge=2, le=200)
    """A story that the agent has not ended by then ends there."""
    max_similarity: float = Field(0.28, gt=0, le=0.999)
    """No event is told whose meaning has a higher cosine than this with one already told."""
    temperature: float = Field(0.15, ge=0.001, le=100)
    """Of the draw among the events near an action. Near 0 it is among the nearest alone."""
    choices: int = Field(3, ge=1)
    """This many of the nearest events count as equally near, so that no agent tells one story."""


class RewardSettings(Section):
    expected: float = Field(1.0, ge=0)
    """For an event's nearness to the expected one."""
    aim: float = Field(3.0, ge=0)
    """For the action's own nearness to the expected event, whichever event is then drawn."""
    unexpected: float = Field(0.05, ge=0)
    """The penalty for an event that is far from the expected one."""
    order: float = Field(4.0, ge=0)
    """For moving the story on by a stride. Standing still, going back and leaping cost."""
    stride: float = Field(1.15, gt=0)
    """The advance in place that earns all of `order`, in steps of a story of median length."""
    theme: float = Field(3.0, ge=0)
    """For keeping to the theme that the story opened with."""
    repeat: float = Field(0.5, ge=0)
    """The penalty for an event's likeness to one already told."""
    ending: float = Field(0.5, ge=0)
    """For ending where SkipGram expects an end, and the penalty for ending elsewhere."""
    goal: float = Field(30.0, ge=0)
    """For reaching `goal_event`, once in a story."""
    goal_event: str | None = Field(None, min_length=1, max_length=1000)
    """A sentence, from the corpus or not, that the author wants stories to reach."""


class DdpgSettings(Section):
    steps: int = Field(300, ge=1)
    """Rounds of playing episodes and then learning."""
    episodes: int = Field(64, ge=1, le=4096)
    """Stories in a round, over all runners."""
    updates_per_step: float = Field(0.25, gt=0, le=64)
    """Updates for each step of the environment."""
    batch_size: int = Field(128, ge=1, le=65_536)
    """Transitions in an update."""
    replay: int = Field(50_000, ge=1, le=10_000_000)
    """The latest transitions that are kept to learn from."""
    hidden: int = Field(128, ge=1, le=4096)
    """Width of every hidden layer, and of the two vectors whose dot product is the critic."""
    actor_learning_rate: float = Field(3e-4, gt=0)
    """Adam's, for the actor."""
    critic_learning_rate: float = Field(1e-3, gt=0)
    """Adam's, for the critic."""
    discount: float = Field(0.9, ge=0, lt=1)
    """Gamma."""
    tau: float = Field(0.01, gt=0, le=1)
    """How far the target networks move towards the learned ones at each update."""
    noise: float = Field(1.0, ge=0)
    """The standard deviation of exploration at first, where actions run from -1 to 1."""
    final_noise: float = Field(0.15, ge=0)
    """What the noise decays towards."""
    noise_half_life: float = Field(20, gt=0)
    """Rounds in which the noise goes half of the way there."""
    target_noise: float = Field(0.15, ge=0)
    """Added to the action by which a next state is valued, as in TD3. Plain DDPG has none."""
    check_every: int = Field(20, ge=1)
    """Rounds between trials with no noise. The actor with the best return in one is kept."""


class RunnerSettings(TimeoutSettings):
    runners: int = Field(1, ge=0)
    """RLlib's remote env runners. With 0, stories are played in the learner's process."""
    threads: int = Field(1, ge=1)
    """Torch threads for the learner and for each runner. These networks gain little from more."""


class NarrativeSettings(Settings):
    PHASES: ClassVar = {
        "skipgram": ("data.", "skipgram."),
        "ddpg": ("story.", "reward.", "rewards.", "ddpg."),
    }

    system: Literal["narrative"] = "narrative"
    """What the recipe trains."""
    seed: int = Field(0, ge=0)
    """Behind every random choice but the held-out split, which depends on the text alone."""
    data: CorpusSettings = CorpusSettings()
    skipgram: SkipGramSettings = SkipGramSettings()
    story: StorySettings = StorySettings()
    reward: RewardSettings = RewardSettings()
    rewards: dict[str, Reward] = Field({})
    ddpg: DdpgSettings = DdpgSettings()
    resources: RunnerSettings = RunnerSettings()
    logging: LoggingSettings = LoggingSettings()

    @property
    def own_rewards(self) -> dict[str, Reward]:
        return self.rewards

    @property
    def unused(self) -> dict[str, str]:
        """The settings that others leave with no effect, each with the reason."""
        return {} if self.reward.goal_event else {"reward.goal": "reward.goal_event is null"}

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        check_rewards(self.rewards, taken=RewardSettings.model_fields)
        if (self.reward.order or self.reward.theme) and not self.skipgram.whole_story:
            raise ValueError(
                "reward.order and reward.theme need skipgram.whole_story. Set it, or set both to 0"
            )
        if self.ddpg.episodes < self.resources.runners:
            raise ValueError(f"ddpg.episodes must be at least the {self.resources.runners} runners")
        return self
