"""Applies a run's rewards to endings given as text, for `score` and `generate --best-of`."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, tee
from typing import Any

import numpy as np
import torch

from storyray.config.loading import flatten_values, replace
from storyray.config.rewards import DISCRIMINATOR, EndingReward
from storyray.data.corpus import Corpus, encode_contexts
from storyray.data.tokens import split_sentences
from storyray.endings.inference import Completion, Ending, Sentences
from storyray.endings.run import EndingRun
from storyray.errors import StoryrayError
from storyray.models.discriminators.base import human_probability
from storyray.models.hardware import Hardware
from storyray.rewards.functions import RewardFunctions
from storyray.rewards.models import model_digests
from storyray.rewards.trust import trusted_folder

log = logging.getLogger(__name__)

_BATCH_SIZE = 256


@dataclass(frozen=True)
class Score:
    context: str
    ending: str
    discriminator: float | None
    """Its probability that this is the story's own human ending. It is None if the run has no
    discriminator yet, and gives it no weight."""
    rewards: dict[str, float]
    """The score from each of the user's own rewards, before its weight."""
    total: float
    """The weighted sum of all the rewards, the discriminator among them."""
    judge: float | None = None
    """The judge's coherence, if one was asked. It is no reward, and no part of `total`."""


@dataclass(frozen=True)
class ScoredEnding(Ending):
    """An ending that was chosen by its `total`. The added fields are those of `Score`."""

    rewards: dict[str, float]
    total: float


class EndingScorer:
    """A stage's discriminator and the run's other rewards.

    `changes` are the user's changes to the run's `rewards` settings. `only_weighted` leaves out the
    rewards that add nothing to the total.
    """

    def __init__(
        self,
        run: EndingRun,
        stage: str | None,
        trust_functions: bool,
        changes: Mapping[str, Any] = {},
        only_weighted: bool = False,
    ) -> None:
        store, settings = run.models, replace(run.settings, changes)
        chosen = store.choose_stage(stage)
        self._data, self._tokenizer = settings.data, run.tokenizer
        hardware = Hardware.detect(precision="float32")  # so that machines agree on the scores
        self._device = hardware.device
        self._weights = {name: r.weight for name, r in settings.rewards.items() if r.weight}

        own = {name: r for name, r in settings.own_rewards.items() if r.weight or not only_weighted}
        # A function or a model that the user has just named needs neither check.
        given = flatten_values(type(settings), changes)
        from_the_run = {
            name: reward
            for name, reward in own.items()
            if not any(given.get(f"rewards.{name}.{key}") for key in reward.SOURCES)
        }
        _require_the_same_models(run, from_the_run)
        unchecked = [] if trust_functions else [each.function for each in from_the_run.values()]
        folders = {function: trusted_folder(function) for function in unchecked if function}
        self._functions = RewardFunctions(own, hardware, folders)

        self._discriminator = None
        if store.discriminator_file(chosen).exists():
            self._discriminator = store.load_discriminator(chosen).to(self._device)
        elif DISCRIMINATOR in self._weights:
            raise StoryrayError(
                f"{run.path} has no discriminator yet, which is one of its rewards. Let its "
                "`train` command finish that phase."
            )

    def score(self, stories: Iterable[Sentences]) -> Iterator[Score]:
        """Yields the scores of each story's last sentence, in order and a batch at a time."""
        remaining, cut = iter(stories), 0
        while batch := list(islice(remaining, _BATCH_SIZE)):
            contexts, endings = [" ".join(s[:-1]) for s in batch], [s[-1] for s in batch]
            columns = {
                name: self._functions.score(name, contexts, endings).tolist()
                for name in self._functions.rewards
            }
            if self._discriminator is not None:
                columns[DISCRIMINATOR] = self._human_probabilities(batch)
                cut += self._count_too_long(batch)
            for row, texts in enumerate(zip(contexts, endings, strict=True)):
                scores = {name: column[row] for name, column in columns.items()}
                total = sum(weight * scores[name] for name, weight in self._weights.items())
                yield Score(*texts, scores.pop(DISCRIMINATOR, None), scores, total)
        if cut:
            log.warning(
                f"The discriminator saw only a part of {cut} stories, which are beyond "
                "data.max_context_tokens or data.max_ending_tokens."
            )

    def _count_too_long(self, stories: Sequence[Sentences]) -> int:
        corpus, limits = Corpus.encode([stories], self._tokenizer), self._data
        long_context = corpus.context_lengths(corpus.endings) > limits.max_context_tokens
        return int((long_context | (corpus.lengths(corpus.endings) > limits.ending_length)).sum())

    def keep_best(self, completions: Iterable[Completion], count: int) -> Iterator[Completion]:
        """Cuts each completion down to the `count` endings with the highest totals."""
        ahead, behind = tee(completions)
        scores = self.score([*each.context, e.text] for each in ahead for e in each.endings)
        for completion in behind:
            ranked = sorted(islice(scores, len(completion.endings)), key=lambda s: -s.total)
            kept = [ScoredEnding(s.ending, s.discriminator, s.rewards, s.total) for s in ranked]
            yield Completion(completion.context, [*kept[:count]])

    @torch.no_grad()
    def _human_probabilities(self, stories: Sequence[Sentences]) -> list[float]:
        """Reads each context once. Those with equally many endings go through together."""
        assert self._discriminator is not None
        rows_of, by_count = defaultdict(list), defaultdict(list)
        for row, story in enumerate(stories):
            rows_of[tuple(story[:-1])].append(row)
        for context, rows in rows_of.items():
            by_count[len(rows)].append(context)
        corpus = Corpus.encode([[story[-1:] for story in stories]], self._tokenizer)
        probabilities = torch.empty(len(stories))
        for contexts in by_count.values():
            table = np.array([rows_of[context] for context in contexts])  # [B, K]
            tokens = encode_contexts(contexts, self._tokenizer, self._data.max_context_tokens)
            endings = corpus.targets(table.ravel(), self._data.ending_length)
            logits = self._discriminator(
                split_sentences(tokens).to(self._device),
                endings.unflatten(0, table.shape).to(self._device),
            )
            probabilities[torch.from_numpy(table)] = human_probability(logits).cpu()
        return probabilities.tolist()


def _require_the_same_models(run: EndingRun, rewards: Mapping[str, EndingReward]) -> None:
    """Refuses a reward whose folder has gone, or holds other weights than trained the run."""
    recorded = {name: digest for name, digest in run.reward_digests.items() if name in rewards}
    found = model_digests({name: rewards[name] for name in recorded})
    for name, digest in recorded.items():
        if found.get(name) != digest:
            problem = "has other weights now" if name in found else "is not there"
            note = " An export does not hold such folders." if run.record.get("export") else ""
            raise StoryrayError(
                f"{run.path} was trained with the reward '{name}' from the folder "
                f"{rewards[name].source}, which {problem}.{note} Give the right folder's path in "
                "its settings.yaml, or take the reward out of that file."
            )
