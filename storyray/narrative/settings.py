"""The settings of the narrative agent."""

from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from storyray.config.data import CorpusSettings
from storyray.config.rewards import Reward, check_rewards
from storyray.config.section import Section
from storyray.config.settings import LoggingSettings, Settings, TimeoutSettings


class SkipGramSettings(Section):
    features: Literal["words", "dependencies"] = "words"
    """SkipGram's input: TF-IDF of words, stems and bigrams, or the paper's spaCy dependencies."""
    width: int = Field(32, ge=2, le=512)
    """The number of dimensions in the embedding of an event's meaning."""
    whole_story: bool = True
    """Also learn each event's theme and place in a story, and push a story's events apart."""
    dropout: float = Field(0.5, ge=0, lt=1)
    """The dropout rate on an event's input terms."""
    steps: int = Field(1000, ge=1)
    """The number of gradient updates."""
    batch_size: int = Field(256, ge=2, le=8192)
    """Pairs of adjacent events in an update. The other pairs are each one's negatives."""
    learning_rate: float = Field(0.02, gt=0)
    """The peak rate. Warm-up takes the first 3% of the steps, and decay to zero the last half."""


class StorySettings(Section):
    state: Literal["summary", "events"] = "summary"
    """The observation: a summary of the story so far, or the paper's concatenated embeddings."""
    expected: Literal["mean", "likeliest"] = "mean"
    """Whether the expected next event is the mean of SkipGram's prediction or its likeliest."""
    max_events: int = Field(24, ge=2, le=200)
    """The most events in a story. An episode terminates at this length."""
    max_similarity: float = Field(0.28, gt=0, le=0.999)
    """An event is masked if its meaning has a higher cosine than this with one in the story."""
    temperature: float = Field(0.15, ge=0.001, le=100)
    """The temperature of sampling an event near an action. Near 0, only the nearest are sampled."""
    choices: int = Field(3, ge=1)
    """This many of the nearest events count as equally near, so that the stories always vary."""


class RewardSettings(Section):
    expected: float = Field(1.0, ge=0)
    """The weight of the cosine between the sampled event and the expected one."""
    aim: float = Field(3.0, ge=0)
    """The weight of the cosine between the action itself and the expected event."""
    unexpected: float = Field(0.05, ge=0)
    """The penalty for an event that is far from the expected one."""
    order: float = Field(4.0, ge=0)
    """The reward for advancing by one stride. Standing still, going back and leaping cost."""
    stride: float = Field(1.15, gt=0)
    """The advance in place that earns all of `order`, in steps of a story of median length."""
    theme: float = Field(3.0, ge=0)
    """The weight of the cosine between an event's theme and the opening event's."""
    repeat: float = Field(0.5, ge=0)
    """The weight of the penalty for an event's highest cosine with one already in the story."""
    ending: float = Field(0.5, ge=0)
    """The reward for ending where SkipGram expects an end, and the penalty for ending elsewhere."""
    goal: float = Field(30.0, ge=0)
    """The reward for reaching `goal_event`, which a story earns once."""
    goal_event: str | None = Field(None, min_length=1, max_length=1000)
    """A sentence, from the corpus or not, that the author wants stories to reach."""


class DdpgSettings(Section):
    steps: int = Field(300, ge=1)
    """The number of rounds. Each collects episodes and then trains from the replay buffer."""
    episodes: int = Field(64, ge=1, le=4096)
    """Episodes (stories) collected in a round, over all runners."""
    updates_per_step: float = Field(0.25, gt=0, le=64)
    """Gradient updates for each environment step (the update-to-data ratio)."""
    batch_size: int = Field(128, ge=1, le=65_536)
    """Transitions in an update."""
    replay: int = Field(50_000, ge=1, le=10_000_000)
    """The capacity of the replay buffer, in transitions."""
    hidden: int = Field(128, ge=1, le=4096)
    """The width of every hidden layer, and of the outputs of the critic's two towers."""
    actor_learning_rate: float = Field(3e-4, gt=0)
    """Adam's learning rate for the actor."""
    critic_learning_rate: float = Field(1e-3, gt=0)
    """Adam's learning rate for the critic."""
    discount: float = Field(0.9, ge=0, lt=1)
    """The discount factor, gamma."""
    tau: float = Field(0.01, gt=0, le=1)
    """The Polyak coefficient: how far each update moves the target networks to the online ones."""
    noise: float = Field(1.0, ge=0)
    """The initial standard deviation of Gaussian exploration noise. Actions run from -1 to 1."""
    final_noise: float = Field(0.15, ge=0)
    """The standard deviation that the exploration noise decays towards."""
    noise_half_life: float = Field(20, gt=0)
    """The half-life of the decay from `noise` to `final_noise`, in rounds."""
    target_noise: float = Field(0.15, ge=0)
    """The standard deviation of TD3's target policy smoothing. Plain DDPG has 0."""
    check_every: int = Field(20, ge=1)
    """Rounds between evaluations with no noise. The actor with the best return is kept."""


class RunnerSettings(TimeoutSettings):
    runners: int = Field(1, ge=0)
    """The number of remote RLlib env runners. With 0, the learner's process collects episodes."""
    threads: int = Field(1, ge=1)
    """Torch threads for the learner and for each runner. These networks gain little from more."""


class NarrativeSettings(Settings):
    PHASES: ClassVar = {
        "skipgram": ("data.", "skipgram."),
        "ddpg": ("story.", "reward.", "rewards.", "ddpg."),
    }

    system: Literal["narrative"] = "narrative"
    """The system that the recipe trains."""
    seed: int = Field(0, ge=0)
    """Seeds every random choice except the held-out split, which depends on the text alone."""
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
        """Maps each setting that has no effect, given the others, to the reason."""
        return {} if self.reward.goal_event else {"reward.goal": "reward.goal_event is null"}

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        check_rewards(self.rewards, taken=RewardSettings.model_fields)
        if (self.reward.order or self.reward.theme) and not self.skipgram.whole_story:
            raise ValueError(
                "reward.order and reward.theme need skipgram.whole_story. Set it, or set both to 0"
            )
        if self.ddpg.episodes < self.resources.runners:
            raise ValueError(f"ddpg.episodes must be at least the {self.resources.runners} runners")
        return self
