"""One stage of a run, loaded to write and to score text."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import torch
from torch import Tensor

from storyray.data.corpus import Corpus, encode_contexts
from storyray.data.sentences import split_text
from storyray.data.tokens import END, PAD, UNKNOWN, is_word, split_sentences
from storyray.endings.run import EndingRun
from storyray.models.beam_search import beam_search
from storyray.models.discriminators.base import HUMAN, human_probability
from storyray.models.hardware import Hardware
from storyray.models.inference import Sampler, Scorer
from storyray.models.policy import Sampling
from storyray.models.randomness import derive_seed

log = logging.getLogger(__name__)

Sentences = Sequence[str]

UNTUNED = "untuned"
"""A pretrained generator as it came. It is no stage of a run, but can be asked for as one."""

ROWS_AT_ONCE = 256
_TRANSFORMER_ROWS = 96  # each holds its context in every layer
_SCORED_AT_ONCE = 64


@dataclass(frozen=True)
class Ending:
    text: str
    score: float | None
    """The discriminator's probability that it is the story's own human ending, and not one of the
    generated or mismatched endings that it was trained against. None before it has been trained."""


@dataclass(frozen=True)
class Completion:
    context: list[str]
    endings: list[Ending]


@dataclass(frozen=True)
class TokenReward:
    """A token of an ending, and the mean score of the completions of the prefix that it closes."""

    text: str
    reward: float


class EndingModel:
    """It works in float32, so that machines agree on its endings."""

    def __init__(self, run: EndingRun, stage: str | None) -> None:
        networks, self._hardware = run.models, Hardware.detect(precision="float32")
        self._untuned, device = stage == UNTUNED, self._hardware.device
        if self._untuned:
            run.require_untuned()
        chosen = networks.choose_stage(None if self._untuned else stage)
        self._settings, self._tokenizer = run.settings, run.tokenizer
        self._length = self._settings.data.ending_length
        policy = networks.load_untuned_policy() if self._untuned else networks.load_policy(chosen)
        self._policy = policy.to(device).requires_grad_(False)
        self._rows = _TRANSFORMER_ROWS if self.is_pretrained else ROWS_AT_ONCE
        self._legible = self._policy.without(UNKNOWN)  # training needs <unk>; readers do not
        policy.generator.prepare_for_inference()
        judged = not self._untuned and networks.discriminator_file(chosen).exists()
        self._discriminator = networks.load_discriminator(chosen).to(device) if judged else None

    @cached_property
    def _sampler(self) -> Sampler:
        return Sampler(self._legible, self._hardware)

    @property
    def is_pretrained(self) -> bool:
        return self._settings.generator.pretrained is not None

    @property
    def has_discriminator(self) -> bool:
        return self._discriminator is not None

    def complete(
        self,
        contexts: Iterable[Sentences],
        count: int = 1,
        beams: int | None = None,
        sampling: Sampling | None = None,
        seed: int = 0,
        scored: bool = True,
    ) -> Iterator[Completion]:
        beams = max(beams or self._settings.decoding.beams, count)
        limit, cut, stories = self._settings.data.max_context_tokens, 0, iter(contexts)
        while batch := list(islice(stories, max(1, self._rows // beams))):
            tokens = self._encode(batch)
            cut += int(((tokens != PAD).sum(1) > limit).sum())
            if sampling is None:
                endings = self._search(tokens, beams)[:, :count]
            else:
                endings = self._sample(tokens, _rng_keys(batch, count, seed), sampling)
            every = self._score(tokens, endings, scored)
            for story, rows, scores in zip(batch, endings.tolist(), every, strict=True):
                written = [
                    Ending(self._text(row), score)
                    for row, score in zip(rows, scores, strict=True)
                    if any(row)
                ]
                yield Completion(list(story), sorted(written, key=lambda e: -(e.score or 0)))
        if cut:
            log.warning(f"{cut} contexts were cut to {limit} tokens (data.max_context_tokens).")

    def write(self, contexts: Iterable[Sentences], sampling: Sampling | None = None) -> list[str]:
        """The ending that `generate` gives each context."""
        completions = self.complete(contexts, sampling=sampling, scored=False)
        return [done.endings[0].text for done in completions]

    @torch.no_grad()
    def log_probs(self, stories: Iterable[Sentences]) -> list[Tensor]:
        """Of each token of each story's last sentence, given the sentences before it.

        An untuned model was never taught to stop after a sentence, and is not charged for END.
        """
        return [
            row[is_word(ending) if self._untuned else ending != PAD].cpu()
            for contexts, endings in self._batches(stories)
            for row, ending in zip(self._policy(contexts, endings), endings, strict=True)
        ]

    @torch.no_grad()
    def human_log_odds(self, stories: Iterable[Sentences]) -> Tensor:
        """The discriminator's, that a person wrote each story's last sentence. [N]."""
        assert self._discriminator is not None
        logits = torch.cat(
            [
                self._discriminator(split_sentences(contexts), endings[:, None, : self._length])
                for contexts, endings in self._batches(stories)
            ]
        )
        return (2 * logits[:, 0, HUMAN] - logits[:, 0].sum(1)).cpu()

    def credit(self, contexts: Sequence[Sentences], rollouts: int) -> list[list[TokenReward]]:
        """An ending for each context, sampled and rewarded as in training."""
        assert self._discriminator is not None
        tokens, sampling = self._encode(contexts), Sampling(self._settings.adversarial.temperature)
        grown = self._sampler.sample(
            tokens, _rng_keys(contexts, 1, 0), rollouts, self._length, sampling
        )
        rewards = Scorer(self._discriminator, self._hardware).rewards(tokens, grown.tokens)
        return [
            [
                TokenReward(piece, reward)
                for token, piece, reward in zip(ids, self._tokenizer.pieces(ids), row, strict=True)
                if piece or token == END
            ]
            for ids, row in zip(grown.endings.tolist(), rewards.tolist(), strict=True)
        ]

    def _text(self, tokens: Sequence[int]) -> str:
        text = self._tokenizer.decode(tokens)
        return next(iter(split_text(text)), "") if self._untuned else text

    def _encode(self, contexts: Sequence[Sentences]) -> Tensor:
        limit = self._settings.data.max_context_tokens
        return encode_contexts(contexts, self._tokenizer, limit).to(self._hardware.device)

    def _batches(self, stories: Iterable[Sentences]) -> Iterator[tuple[Tensor, Tensor]]:
        corpus = Corpus.encode([list(stories)], self._tokenizer)
        limit, device = self._settings.data.max_context_tokens, self._hardware.device
        for contexts, endings in corpus.batches(corpus.endings, _SCORED_AT_ONCE, limit):
            yield contexts.to(device), endings.to(device)

    def _search(self, contexts: Tensor, beams: int) -> Tensor:
        how = self._settings.decoding
        rules = how.length_penalty, how.guidance, how.no_repeat
        best = beam_search(self._legible, contexts, beams, self._length, *rules)
        return best.tokens * best.scores.isfinite()[..., None]

    def _sample(self, contexts: Tensor, rng_keys: Tensor, sampling: Sampling) -> Tensor:
        repeated = contexts.repeat_interleave(len(rng_keys) // len(contexts), dim=0)
        endings = self._sampler.sample(repeated, rng_keys, 0, self._length, sampling).endings
        return endings.long().view(len(contexts), -1, self._length)

    @torch.no_grad()
    def _score(self, contexts: Tensor, endings: Tensor, wanted: bool) -> list[list[float | None]]:
        if self._discriminator is None or not wanted:
            return [[None] * endings.shape[1]] * len(endings)
        return list(
            human_probability(self._discriminator(split_sentences(contexts), endings)).tolist()
        )


def _rng_keys(contexts: Sequence[Sentences], count: int, seed: int) -> Tensor:
    """From the text, so that a context's endings do not depend on its neighbours."""
    return torch.tensor([derive_seed(seed, n, *story) for story in contexts for n in range(count)])
