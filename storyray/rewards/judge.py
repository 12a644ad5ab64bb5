"""A frozen language model as the judge of quality. Nothing in training may import it.

The constants of `coherence` were chosen on model-labelled ratings of endings to training stories.
docs/evaluation.md gives its agreement with other ratings.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from storyray.data.tokenizer import words_of
from storyray.models.hardware import Hardware

_PRIOR_WEIGHT = 0.4  # at 0 the commonest words would win, and at 1 the rarest
_MAX_CREDIT = 1.0  # so that one name from the context cannot carry an ending
_COPIED_NGRAM, _MAX_COPIED_CREDIT = 4, -1.0
_NEW_SHARE, _ECHO_PENALTY = 0.25, 4.0
_CENTRE, _SCALE = -2.0, 2.0  # of a sigmoid, so that a few garbled endings cannot decide a mean


@dataclass(frozen=True)
class Rating:
    coherence: float
    """How well the ending follows from its context and closes it, from 0 to 1."""
    fluency: float
    """The mean log-probability of the ending's tokens, with no context."""
    relevance: float
    """The pointwise mutual information: log p(ending | context) - log p(ending)."""


class LanguageJudge:
    """Rates endings with a pretrained causal language model."""

    def __init__(self, name: str, hardware: Hardware) -> None:
        from storyray.models.huggingface.reader import EndingReader

        self.name, self._reader = name, EndingReader(name, hardware)
        self._line_break = self._reader.encode_ending("\n", after_context=False)[-1]

    def rate(self, context: str, endings: Iterable[str]) -> dict[str, Rating]:
        reader, texts, ratings = self._reader, sorted(set(endings)), {}
        story = reader.encode_context(context)
        rows = [reader.encode_ending(text) for text in texts]
        closed = reader.log_probs(story, [[*row, self._line_break] for row in rows])
        priors = reader.log_probs(
            reader.encode_context(""),
            [reader.encode_ending(text, after_context=False) for text in texts],
        )
        for text, row, log_probs, alone in zip(texts, rows, closed, priors, strict=True):
            given, closing = log_probs[:-1], float(log_probs[-1])
            ratings[text] = Rating(
                coherence(given, alone, closing, _copied(story, row), _new_share(context, text)),
                fluency=float(alone.mean()),
                relevance=float(given.sum() - alone.sum()),
            )
        return ratings


def coherence(
    given: Tensor, alone: Tensor, closing: float, copied: Tensor, new_share: float
) -> float:
    """Credits each token for being likely in its context, beyond being likely anywhere.

    `given` and `alone` are the tokens' log-probabilities with and without the context, and
    `closing` is that of a line break after them. A language model finds a copy very likely, so
    the `copied` tokens are charged for, and so is an ending with too small a `new_share` of words.
    """
    count = min(len(given), len(alone))
    credit = _merge_first(given, count) - _PRIOR_WEIGHT * _merge_first(alone, count)
    credit = credit.clamp(max=torch.where(copied[-count:], _MAX_COPIED_CREDIT, _MAX_CREDIT))
    echo = max(1 - new_share / _NEW_SHARE, 0)
    # A sum would favour short endings, and a mean would let padding dilute a mistake.
    total = (credit.sum() + closing) / math.sqrt(count) - _ECHO_PENALTY * echo
    return float(torch.sigmoid((total - _CENTRE) / _SCALE))


def _merge_first(log_probs: Tensor, count: int) -> Tensor:
    """Adds up the first tokens until `count` are left.

    An ending's first word has a space before it only after a context, so it may be split otherwise.
    """
    merged = len(log_probs) - count + 1
    return torch.cat([log_probs[:merged].sum(0, keepdim=True), log_probs[merged:]])


def _copied(context: Sequence[int], ending: Sequence[int]) -> Tensor:
    """Marks each token of `ending` that completes an n-gram which the story already has."""
    story, first_end = [*context, *ending], dict[tuple[int, ...], int]()
    repeats = [
        first_end.setdefault(tuple(story[max(end - _COPIED_NGRAM, 0) : end]), end) < end
        for end in range(1, len(story) + 1)
    ]
    return torch.tensor(repeats[len(context) :])


def _new_share(context: str, ending: str) -> float:
    """Returns the share of the ending's words that the context lacks, or 0 if it has no words."""
    known, words = set(words_of(context)), [word for word in words_of(ending) if word[0].isalnum()]
    return sum(word not in known for word in words) / max(len(words), 1)
