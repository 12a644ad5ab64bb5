"""Phase 2: DDPG learns to build stories. The update itself is in `narrative/ddpg/trainer.py`."""

from collections.abc import Callable
from functools import partial

from storyray.models.randomness import example_keys
from storyray.narrative.corpus import EventCorpus
from storyray.narrative.ddpg.backend import DDPGBackend, MakeEnvs
from storyray.narrative.ddpg.episodes import collect_episodes
from storyray.narrative.environment import OwnRewards, StoryVectorEnv
from storyray.narrative.narrator import Narrator
from storyray.narrative.resemblance import Resemblance
from storyray.narrative.run import NarrativeRun
from storyray.training.best_model import BestModelTracker, Metrics
from storyray.training.data_parallel import DistContext
from storyray.training.meter import Meter
from storyray.training.phase import Phase, Split
from storyray.training.progress import format_sample

_EVAL_STORIES = 256
_SHOWN_EVENTS = 4


class DDPGPhase(Phase):
    """A step is one round: it collects episodes with exploration noise, and learns from replay.

    The actor that is evaluated and saved is the target network. As a Polyak average of recent
    actors it is steadier than the online one.
    """

    def __init__(
        self,
        run: NarrativeRun,
        corpus: EventCorpus,
        dist: DistContext,
        start_backend: Callable[[MakeEnvs], DDPGBackend],
    ) -> None:
        settings, narrator = run.settings, Narrator(run)
        own_rewards = OwnRewards(settings.rewards, narrator.space.sentences)
        make_envs = partial(StoryVectorEnv, narrator.env_spec, settings.reward, own=own_rewards)
        self._run, self._corpus, self._sentences = run, corpus, narrator.space.sentences
        self._backend, self._eval_envs = start_backend(make_envs), make_envs(_EVAL_STORIES)
        self._actor = self._backend.trainer.target.actor
        self._resemblance, self._metric_version = Resemblance(corpus), run.metric_version
        self.steps, self.validate_every = settings.ddpg.steps, settings.ddpg.check_every
        self.meter = Meter(dist)
        self.state = {"student": self._backend.trainer}  # the name that stored checkpoints use
        self.best = BestModelTracker(self._actor, "return", self._find_problems, settings.rewards)

    def step(self, index: int) -> None:
        for name, value in self._backend.train_round().items():
            self.meter.add(name, value)

    def evaluate(self, split: Split) -> dict[str, float]:
        """Runs episodes with no noise, and compares their stories with the held-out ones."""
        seeds = example_keys(_EVAL_STORIES, split).abs().tolist()
        returns = collect_episodes(self._eval_envs, self._actor, seeds, noise=0).totals["return"]
        stories, own_rewards = self._latest_stories(), self._eval_envs.scores
        resemblance = self._resemblance(
            stories, self._corpus.split(split), self._metric_version > 1
        )
        return {
            "return": float(returns.mean()),
            "return_spread": float(returns.std()),
            "events": sum(map(len, stories)) / len(stories),
            "resemblance": resemblance.value,
            "resemblance_high": resemblance.high,
        } | {f"reward/{name}": float(scores.mean()) for name, scores in own_rewards.items()}

    def sample(self) -> str:
        story = self._latest_stories()[0]
        cut = max(1, len(story) - _SHOWN_EVENTS)  # the first event is not the agent's choice
        return format_sample(" ".join(story[:cut]), " ".join(story[cut:]))

    def save(self) -> None:
        self._run.save_actor(self._actor)

    def _find_problems(self, metrics: Metrics, initial: Metrics) -> dict[str, bool]:
        """Equal returns are no problem if they have risen, nor is low resemblance if steered."""
        steered = any(reward.weight for reward in self._run.settings.own_rewards.values())
        floor = initial["resemblance"] if self._metric_version > 1 and not steered else 0
        return {
            "flat": metrics["return_spread"] == 0 and metrics["return"] == initial.get("return"),
            "degenerate": metrics["resemblance_high"] < floor,
        }

    def _latest_stories(self) -> list[list[str]]:
        stories = self._eval_envs.story_state.stories()
        return [[self._sentences[event] for event in story] for story in stories]
