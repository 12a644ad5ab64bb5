"""Inference: loads one stage of a run, to generate endings and to score text."""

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
"""The pretrained base model before any tuning. It can be asked for as if it were a stage."""

ROWS_AT_ONCE = 256
_TRANSFORMER_ROWS = 96  # fewer, since each row has its own KV cache
_SCORING_BATCH_SIZE = 64


@dataclass(frozen=True)
class Ending:
    text: str
    score: float | None
    """The discriminator's probability that this is the story's own human ending, and not a
    generated or mismatched one. It is None if there is no discriminator."""


@dataclass(frozen=True)
class Completion:
    context: list[str]
    endings: list[Ending]


@dataclass(frozen=True)
class TokenReward:
    """A token of an ending, and the mean score of the Monte Carlo rollouts that start after it."""

    text: str
    reward: float


class EndingModel:
    """A stage's generator and discriminator, in float32 so that machines agree on the endings."""

    def __init__(self, run: EndingRun, stage: str | None) -> None:
        store, self._hardware = run.models, Hardware.detect(precision="float32")
        self._untuned, device = stage == UNTUNED, self._hardware.device
        if self._untuned:
            run.require_untuned()
        stored_stage = store.choose_stage(None if self._untuned else stage)
        self._settings, self._tokenizer = run.settings, run.tokenizer
        self._max_length = self._settings.data.ending_length
        policy = store.load_untuned_policy() if self._untuned else store.load_policy(stored_stage)
        self._policy = policy.to(device).requires_grad_(False)
        self._max_rows = _TRANSFORMER_ROWS if self.is_pretrained else ROWS_AT_ONCE
        self._policy_without_unk = self._policy.without(UNKNOWN)  # only training needs <unk>
        policy.generator.prepare_for_inference()
        has_discriminator = not self._untuned and store.discriminator_file(stored_stage).exists()
        self._discriminator = (
            store.load_discriminator(stored_stage).to(device) if has_discriminator else None
        )

    @cached_property
    def _sampler(self) -> Sampler:
        return Sampler(self._policy_without_unk, self._hardware)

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
        """Yields `count` endings for each context, best first: by beam search, or by `sampling`."""
        beams = max(beams or self._settings.decoding.beams, count)
        limit, truncated, stories = self._settings.data.max_context_tokens, 0, iter(contexts)
        while batch := list(islice(stories, max(1, self._max_rows // beams))):
            tokens = self._encode(batch)
            truncated += int(((tokens != PAD).sum(1) > limit).sum())
            if sampling is None:
                endings = self._search(tokens, beams)[:, :count]
            else:
                endings = self._sample(tokens, _rng_keys(batch, count, seed), sampling)
            batch_scores = [[None] * endings.shape[1]] * len(batch)
            if scored and self._discriminator is not None:
                with torch.no_grad():
                    logits = self._discriminator(split_sentences(tokens), endings)
                batch_scores = human_probability(logits).tolist()
            for story, rows, scores in zip(batch, endings.tolist(), batch_scores, strict=True):
                candidates = [
                    Ending(self._decode(row), score)
                    for row, score in zip(rows, scores, strict=True)
                    if any(row)
                ]
                yield Completion(list(story), sorted(candidates, key=lambda e: -(e.score or 0)))
        if truncated:
            log.warning(
                f"{truncated} contexts were cut to {limit} tokens (data.max_context_tokens)."
            )

    def write(self, contexts: Iterable[Sentences], sampling: Sampling | None = None) -> list[str]:
        """Returns one unscored ending for each context, the same that `generate` gives."""
        completions = self.complete(contexts, sampling=sampling, scored=False)
        return [completion.endings[0].text for completion in completions]

    @torch.no_grad()
    def log_probs(self, stories: Iterable[Sentences]) -> list[Tensor]:
        """Returns the token log-probabilities of each story's last sentence, given the rest.

        An untuned model was never taught to stop after a sentence, so its END is left out.
        """
        return [
            row[is_word(ending) if self._untuned else ending != PAD].cpu()
            for contexts, endings in self._batches(stories)
            for row, ending in zip(self._policy(contexts, endings), endings, strict=True)
        ]

    @torch.no_grad()
    def human_log_odds(self, stories: Iterable[Sentences]) -> Tensor:
        """Returns the discriminator's log-odds that each story's last sentence is human, [N]."""
        assert self._discriminator is not None
        logits = torch.cat(
            [
                self._discriminator(split_sentences(contexts), endings[:, None, : self._max_length])
                for contexts, endings in self._batches(stories)
            ]
        )
        return (2 * logits[:, 0, HUMAN] - logits[:, 0].sum(1)).cpu()

    def token_rewards(
        self, contexts: Sequence[Sentences], rollouts: int
    ) -> list[list[TokenReward]]:
        """Samples an ending for each context, and rewards its tokens as training does."""
        assert self._discriminator is not None
        tokens, sampling = self._encode(contexts), Sampling(self._settings.adversarial.temperature)
        sampled = self._sampler.sample(
            tokens, _rng_keys(contexts, 1, 0), rollouts, self._max_length, sampling
        )
        rewards = Scorer(self._discriminator, self._hardware).rewards(tokens, sampled.tokens)
        return [
            [
                TokenReward(piece, reward)
                for token, piece, reward in zip(ids, self._tokenizer.pieces(ids), row, strict=True)
                if piece or token == END
            ]
            for ids, row in zip(sampled.endings.tolist(), rewards.tolist(), strict=True)
        ]

    def _decode(self, tokens: Sequence[int]) -> str:
        text = self._tokenizer.decode(tokens)
        return next(iter(split_text(text)), "") if self._untuned else text

    def _encode(self, contexts: Sequence[Sentences]) -> Tensor:
        limit = self._settings.data.max_context_tokens
        return encode_contexts(contexts, self._tokenizer, limit).to(self._hardware.device)

    def _batches(self, stories: Iterable[Sentences]) -> Iterator[tuple[Tensor, Tensor]]:
        corpus = Corpus.encode([list(stories)], self._tokenizer)
        limit, device = self._settings.data.max_context_tokens, self._hardware.device
        for contexts, endings in corpus.batches(corpus.endings, _SCORING_BATCH_SIZE, limit):
            yield contexts.to(device), endings.to(device)

    def _search(self, contexts: Tensor, beams: int) -> Tensor:
        rules = self._settings.decoding.rules
        best = beam_search(self._policy_without_unk, contexts, beams, self._max_length, *rules)
        return best.tokens * best.scores.isfinite()[..., None]

    def _sample(self, contexts: Tensor, rng_keys: Tensor, sampling: Sampling) -> Tensor:
        repeated = contexts.repeat_interleave(len(rng_keys) // len(contexts), dim=0)
        endings = self._sampler.sample(repeated, rng_keys, 0, self._max_length, sampling).endings
        return endings.long().view(len(contexts), -1, self._max_length)


def _rng_keys(contexts: Sequence[Sentences], count: int, seed: int) -> Tensor:
    """Derives seeds from the text, so that a context's endings do not depend on its batch."""
    return torch.tensor([derive_seed(seed, n, *story) for story in contexts for n in range(count)])
