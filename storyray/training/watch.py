"""Held-out figures during a phase, and the choice of the adversarial phase's best model."""

import logging
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from storyray.data.space import WordSpace
from storyray.data.tokenizer import Tokenizer
from storyray.evaluation.similarity import closeness, closeness_v1
from storyray.evaluation.text import distinct
from storyray.models.beam import beam_search
from storyray.models.tokens import UNKNOWN
from storyray.runs.metrics import TROUBLES
from storyray.training.adversarial import Adversarial
from storyray.training.course import Stateful
from storyray.training.learner import within
from storyray.training.phase import Phase, Workbench
from storyray.training.steering import OWN_REWARD

log = logging.getLogger(__name__)

_COLLAPSED = 0.5  # of the distinct-2 that the phase began with
_SATURATED = 0.95
_WRITTEN_AT_ONCE = 256


class Watch:
    """Measures a phase, and changes nothing."""

    def __init__(self, bench: Workbench, phase: Phase) -> None:
        self._bench, self._phase = bench, phase
        self.every = math.ceil(phase.steps / bench.settings.logging.validations)
        self.state: Mapping[str, Stateful] = {}

    def begin(self) -> dict[str, float]:
        """Validation figures before the first step, if there are any."""
        return {}

    def validate(self, done: int) -> dict[str, float]:
        return self._phase.measure(self._bench.splits.validation)

    def consider(self, done: int, figures: Mapping[str, float]) -> None:
        """It has no choice to make."""

    def conclude(self) -> dict[str, float]:
        """Leaves the phase holding the models to save, and gives their test figures."""
        return self._phase.measure(self._bench.splits.test)


class Keeper(Watch):
    """Names what goes wrong in the adversarial phase, and keeps its best sound model.

    Models are ranked by how close their endings come to people's on the validation stories. The
    reward could not say: it depends on a discriminator that moves, and a collapse raises it. A
    later model wins a tie, and anything within its interval is one, or noise would do the choosing.
    But none replaces the MLE model with a lower score than that model's own.

    With rewards of the user's own, those rank them: a steered ending is meant to leave people's.
    """

    _phase: Adversarial

    def __init__(
        self,
        bench: Workbench,
        phase: Adversarial,
        tokenizer: Tokenizer,
        space: WordSpace,
        version: int,
    ) -> None:
        super().__init__(bench, phase)
        self._tokenizer, self._space = tokenizer, space
        self._closeness = closeness_v1 if version == 1 else closeness
        self._settings = bench.settings.adversarial
        self.every, self.state = self._settings.check_every, {"keeper": self}
        self._held: dict[str, Tensor] = {}
        self._named: set[str] = set()

    def begin(self) -> dict[str, float]:
        figures = self._measure()
        self._hold({f"first.{name}": figures[name] for name in figures})
        if rewards := self._bench.settings.own_rewards:
            tested = self._phase.measure(self._bench.splits.test)
            self._hold({f"test.reward/{n}_before": tested[f"reward/{n}"] for n in rewards})
        self._keep(0, figures[OWN_REWARD if OWN_REWARD in figures else "closeness"])
        return figures

    def validate(self, done: int) -> dict[str, float]:
        figures, first = self._measure(), within("first", self._held)
        troubles = {
            "collapsed": figures["distinct_2"] < _COLLAPSED * float(first["distinct_2"]),
            "drifted": figures["perplexity"]
            > self._settings.max_drift * float(first["perplexity"]),
            "saturated": figures["discriminator_accuracy"] >= _SATURATED,
            "flat": not self._phase.rewards_differed(),
        }
        for name, present in troubles.items():
            if present and name not in self._named:
                self._named.add(name)
                log.warning(TROUBLES[name].format(step=done))
        return figures | {name: float(present) for name, present in troubles.items()}

    def consider(self, done: int, figures: Mapping[str, float]) -> None:
        sound = not (figures["collapsed"] or figures["drifted"] or figures["flat"])
        best = float(self._held["closeness"])  # the name that checkpoints hold either measure by
        measure = OWN_REWARD if OWN_REWARD in figures else "closeness"
        floor = float(self._held.get(f"first.{measure}", -math.inf))
        if sound and figures[measure] >= floor and figures[f"{measure}_high"] >= best:
            self._keep(done, max(best, figures[measure]))

    def conclude(self) -> dict[str, float]:
        kept = steps = self._phase.steps
        if self._settings.keep == "best":
            kept = int(self._held["step"])
            self._phase.restore(within("weights", self._held))
            if kept == 0:
                log.warning("No step did better than the MLE model, so that is what is kept.")
            elif kept < steps:
                log.info(f"Keeping the model of step {kept}, the best on the validation stories.")
        before = {name: float(value) for name, value in within("test", self._held).items()}
        return super().conclude() | before | {"kept_step": kept}

    def state_dict(self) -> Mapping[str, Tensor]:
        return self._held

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._held = dict(state)

    def _keep(self, step: int, score: float) -> None:
        self._hold({"step": step, "closeness": score})
        self._held |= {f"weights.{name}": value for name, value in self._phase.snapshot().items()}

    def _hold(self, figures: Mapping[str, float]) -> None:
        self._held |= {name: torch.tensor(x, dtype=torch.float64) for name, x in figures.items()}

    def _measure(self) -> dict[str, float]:
        bench, team = self._bench, self._bench.team
        held_out, written = bench.splits.validation, torch.zeros(3, dtype=torch.float64)
        if team.leads:
            endings = self._write()
            near = self._closeness(self._space, endings, held_out.stories)
            high = max(near.interval or [near.value])
            written += written.new_tensor([distinct(endings, 2).value, near.value, high])
        names, values = ("distinct_2", "closeness", "closeness_high"), team.sum(written).tolist()
        return self._phase.measure(held_out) | dict(zip(names, values, strict=True))

    def _write(self) -> list[str]:
        """Greedily, since beams would cost several times as much."""
        settings, corpus = self._bench.settings, self._bench.splits.validation.corpus
        policy, limits, endings = self._phase.policy.without(UNKNOWN), settings.data, []
        for contexts, _ in corpus.batches(
            corpus.endings, _WRITTEN_AT_ONCE, limits.max_context_tokens
        ):
            found = beam_search(
                policy,
                contexts.to(self._bench.team.device),
                1,
                limits.ending_length,
                guidance=settings.decoding.guidance,
            )
            endings += [self._tokenizer.decode(row) for row in found.tokens[:, 0].tolist()]
        return endings
