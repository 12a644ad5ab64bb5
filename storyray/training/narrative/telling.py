"""Phase 2: DDPG learns to tell stories, and the best of its actors is kept."""

import copy
import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from storyray.data.anthology import Anthology
from storyray.evaluation.narrative.resemblance import Resemblance
from storyray.models.ddpg import Actor
from storyray.models.randomness import example_keys
from storyray.runs.metrics import TROUBLES
from storyray.runs.narrative import NarrativeRun
from storyray.runs.narrator import Narrator
from storyray.training.course import Lesson
from storyray.training.ddpg.backend import DDPGBackend, MakeEnvs
from storyray.training.ddpg.episodes import collect_episodes
from storyray.training.meter import Meter
from storyray.training.narrative.environment import OwnRewards, StoryVectorEnv
from storyray.training.progress import format_sample
from storyray.training.team import Team

log = logging.getLogger(__name__)

_TRIAL_STORIES = 256
_SHOWN_EVENTS = 4


class _Best(nn.Module):
    def __init__(self, actor: Actor) -> None:
        super().__init__()
        self.actor = copy.deepcopy(actor)
        self.step = nn.Buffer(torch.tensor(0))
        self.score = nn.Buffer(torch.tensor(-torch.inf, dtype=torch.float64))
        self.first_resemblance = nn.Buffer(torch.tensor(0, dtype=torch.float64))

    def load_state_dict(self, state: Mapping[str, torch.Tensor], *_: Any, **__: Any) -> Any:
        return super().load_state_dict({"first_resemblance": self.first_resemblance, **state})

    def consider(self, actor: Actor, step: int, score: float) -> None:
        if score >= self.score:
            self.actor.load_state_dict(actor.state_dict())
            self.step.fill_(step)
            self.score.fill_(score)


class Telling(Lesson):
    """The actor on trial is the target network: an average of recent actors, and steadier."""

    def __init__(
        self,
        run: NarrativeRun,
        anthology: Anthology,
        team: Team,
        start: Callable[[MakeEnvs], DDPGBackend],
    ) -> None:
        settings, narrator = run.settings, Narrator(run)
        own = OwnRewards(settings.rewards, narrator.space.sentences)
        make_envs = partial(StoryVectorEnv, narrator.rules, settings.reward, own=own)
        self._run, self._anthology, self._sentences = run, anthology, narrator.space.sentences
        self._backend, self._envs = start(make_envs), make_envs(_TRIAL_STORIES)
        self._actor = self._backend.trainer.target.actor
        self._untrained = copy.deepcopy(self._actor)
        self._best, self._resemblance = _Best(self._actor), Resemblance(anthology)
        self.steps, self.every, self.meter = (
            settings.ddpg.steps,
            settings.ddpg.check_every,
            Meter(team),
        )
        self._guarded, self._named = run.metric_version > 1, set[str]()
        self.state = {"student": self._backend.trainer, "best": self._best}

    def begin(self) -> dict[str, float]:
        self.consider(0, figures := self.validate(0))
        return figures

    def step(self, index: int) -> None:
        for name, value in self._backend.train_round().items():
            self.meter.add(name, value)

    def validate(self, done: int) -> dict[str, float]:
        figures = self._try(self._actor, "validation")
        if not done:
            self._best.first_resemblance.fill_(figures["resemblance"] * self._guarded)
            return figures
        troubles = {
            "flat": figures["return_spread"] == 0,
            "degenerate": figures["resemblance_high"] < float(self._best.first_resemblance),
        }
        for name in [name for name in troubles if troubles[name] and name not in self._named]:
            self._named.add(name)
            log.warning(TROUBLES[name].format(step=done))
        return figures | {name: float(present) for name, present in troubles.items()}

    def consider(self, done: int, figures: Mapping[str, float]) -> None:
        if not (figures.get("flat") or figures.get("degenerate")):
            self._best.consider(self._actor, done, figures["return"])

    def sample(self) -> str:
        story = self._stories()[0]
        cut = max(1, len(story) - _SHOWN_EVENTS)  # the first event is drawn, and is not the agent's
        return format_sample(" ".join(story[:cut]), " ".join(story[cut:]))

    def conclude(self) -> dict[str, float]:
        if (kept := int(self._best.step)) == 0:
            log.warning("No actor earned more than the untrained one, so that is what is kept.")
        first = self._try(self._untrained, "test") if self._envs.scores else {}
        before = {f"reward/{n}_before": first[f"reward/{n}"] for n in self._envs.scores}
        return self._try(self._best.actor, "test") | before | {"kept_step": kept}

    def save(self) -> None:
        self._run.save_actor(self._best.actor)

    def _try(self, actor: Actor, split: str) -> dict[str, float]:
        seeds = example_keys(_TRIAL_STORIES, split).abs().tolist()
        played, stories = collect_episodes(self._envs, actor, seeds, noise=0), self._stories()
        alike = self._resemblance(stories, self._anthology.part(split), self._guarded)
        return {
            "return": played.means["return"],
            "return_spread": float(played.totals["return"].std()),
            "events": sum(map(len, stories)) / len(stories),
            "resemblance": alike.value,
            "resemblance_high": max(alike.interval or [alike.value]),
        } | {f"reward/{name}": float(scores.mean()) for name, scores in self._envs.scores.items()}

    def _stories(self) -> list[list[str]]:
        """Of the latest trial."""
        return [[self._sentences[e] for e in story] for story in self._envs.drafts.stories()]
