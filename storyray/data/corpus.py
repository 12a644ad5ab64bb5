"""Tokenised stories in three flat arrays, which Ray shares between processes without a copy."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from storyray.data.tokenizer import Tokenizer, words_predicted
from storyray.data.tokens import PAD, START

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Corpus:
    """Tokenised stories. An argument named `sentences` holds indices into all their sentences."""

    tokens: NDArray[np.uint16 | np.uint32]
    sentence_starts: Indices  # [sentences + 1], into tokens
    story_starts: Indices  # [stories + 1], into sentences

    @classmethod
    def encode(cls, batches: Iterable[Sequence[Sequence[str]]], tokenizer: Tokenizer) -> "Corpus":
        """Tokenises batches of stories, where a story is a list of sentences."""
        tokens, sentence_sizes, story_sizes = [], [np.zeros(1, int)], [np.zeros(1, int)]
        dtype = np.uint16 if len(tokenizer) <= 2**16 else np.uint32
        for stories in batches:
            sentences = tokenizer.encode(list(chain.from_iterable(stories)))
            tokens.append(np.fromiter(chain.from_iterable(sentences), dtype))
            sentence_sizes.append(np.fromiter(map(len, sentences), int))
            story_sizes.append(np.fromiter(map(len, stories), int))
        starts = (np.concatenate(sizes).cumsum() for sizes in (sentence_sizes, story_sizes))
        return cls(np.concatenate(tokens), *starts)

    def __len__(self) -> int:
        return len(self.story_starts) - 1

    @property
    def endings(self) -> Indices:
        """The index of each story's last sentence."""
        return self.story_starts[1:] - 1

    def lengths(self, sentences: Indices) -> Indices:
        return self.sentence_starts[sentences + 1] - self.sentence_starts[sentences]

    def context_lengths(self, sentences: Indices) -> Indices:
        first = self.story_starts[self._story_of(sentences)]
        return self.sentence_starts[sentences] - self.sentence_starts[first]

    def targets(self, sentences: Indices, limit: int | None = None) -> Tensor:
        """Returns the sentences as [B, T], cut at `limit` tokens as a sampler's endings are."""
        return self._gather(self.sentence_starts[sentences], self.lengths(sentences))[:, :limit]

    def contexts(self, sentences: Indices, limit: int | Indices) -> Tensor:
        """Returns START and the last `limit` tokens before each sentence, as [B, S]."""
        sizes = np.minimum(self.context_lengths(sentences), limit)
        return F.pad(
            self._gather(self.sentence_starts[sentences] - sizes, sizes), (1, 0), value=START
        )

    def batches(self, sentences: Indices, size: int, limit: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields batches of contexts, cut to `limit` tokens, with their whole targets."""
        for start in range(0, len(sentences), size):
            part = sentences[start : start + size]
            yield self.contexts(part, limit), self.targets(part)

    def whole_sentences_before(self, sentences: Indices, limit: int) -> Indices:
        """Returns each context's length when it is cut to the whole sentences within `limit`."""
        earliest = self.sentence_starts[sentences] - self.context_lengths(sentences).clip(max=limit)
        first: Indices = self.sentence_starts[np.searchsorted(self.sentence_starts, earliest)]
        return self.sentence_starts[sentences] - first

    def token_counts(self, vocabulary: int) -> Tensor:
        """Counts each token, as [V]. It works in parts, since `bincount` copies to int64."""
        parts = np.array_split(self.tokens, 1 + len(self.tokens) // 2**22)
        return torch.from_numpy(np.sum([np.bincount(p, minlength=vocabulary) for p in parts], 0))

    def _story_of(self, sentences: Indices) -> Indices:
        return np.searchsorted(self.story_starts, sentences, side="right") - 1

    def _gather(self, starts: Indices, sizes: Indices) -> Tensor:
        offsets = np.arange(sizes.max())
        tokens = self.tokens.take(starts[:, None] + offsets, mode="clip").astype(np.int64)
        return torch.from_numpy(np.where(offsets < sizes[:, None], tokens, PAD))


def encode_contexts(contexts: Sequence[Sequence[str]], tokenizer: Tokenizer, limit: int) -> Tensor:
    """Tokenises contexts that have no ending yet, as [B, S]."""
    corpus = Corpus.encode([[[*context, ""] for context in contexts]], tokenizer)
    return corpus.contexts(corpus.endings, limit)


@dataclass(frozen=True)
class HeldOut:
    """The validation or test stories, as text and as tokens."""

    stories: list[list[str]]
    corpus: Corpus

    @classmethod
    def encode(cls, stories: list[list[str]], tokenizer: Tokenizer) -> "HeldOut":
        return cls(stories, Corpus.encode([stories], tokenizer))

    @property
    def ending_words(self) -> int:
        return sum(words_predicted(story[-1]) for story in self.stories)


@dataclass(frozen=True)
class Splits:
    """A run's stories. Validation is measured during training, and test once for each model."""

    train: Corpus
    validation: HeldOut
    test: HeldOut

    def fitting_ending_length(self, most: int) -> int:
        """Returns the number of tokens, up to `most`, that 99.9% of the training endings fit in."""
        lengths = self.train.lengths(self.train.endings)
        return min(math.ceil(np.quantile(lengths, 0.999)), most)
