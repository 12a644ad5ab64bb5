"""Draws the stories of each step, as a function of the seed and the step alone."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from storyray.data.corpus import Corpus, Indices
from storyray.data.tokens import as_one_text
from storyray.endings.settings import EndingSettings
from storyray.models.randomness import derive_seed, example_keys
from storyray.models.sampled_softmax import SampledVocab
from storyray.training.data_parallel import DistContext

_BUCKET_BATCHES = 64  # batches that are sorted by length together


@dataclass(frozen=True)
class Batch:
    """One rank's shard of a step's stories."""

    contexts: Tensor  # [B, S]
    human_endings: Tensor  # [B, T]
    other_contexts: Tensor  # [B, S], of another story for each
    mismatched: Tensor  # [B, T], those stories' human endings
    rng_keys: Tensor  # [B], each example's random stream


def story_batch(
    corpus: Corpus, stories: Indices, rng_keys: Tensor, settings: EndingSettings
) -> Batch:
    """Gathers `stories` into tensors, and picks a mismatched ending for each by its key."""
    limits, endings = settings.data, corpus.story_starts[stories + 1] - 1
    others = (stories + 1 + rng_keys.numpy() % max(len(corpus) - 1, 1)) % len(corpus)
    mismatched = corpus.story_starts[others + 1] - 1
    return Batch(
        corpus.contexts(endings, limits.max_context_tokens),
        corpus.targets(endings, limits.ending_length),
        corpus.contexts(mismatched, limits.max_context_tokens),
        corpus.targets(mismatched, limits.ending_length),
        rng_keys,
    )


def repeat_in_groups(batch: Batch, size: int) -> Batch:
    """Repeats each story `size` times in a row, and gives each copy its own random stream."""
    rows = torch.arange(len(batch.rng_keys)).repeat_interleave(size)
    rng_keys = batch.rng_keys[:, None] ^ example_keys(size, "group") * (torch.arange(size) > 0)
    stories = batch.contexts, batch.human_endings, batch.other_contexts, batch.mismatched
    contexts, human_endings, other_contexts, mismatched = (part[rows] for part in stories)
    return Batch(contexts, human_endings, other_contexts, mismatched, rng_keys.flatten())


def random_batch(
    corpus: Corpus, size: int, dist: DistContext, settings: EndingSettings, *name: int | str
) -> Batch:
    """Draws `size` stories with `name` as part of the seed, and returns this rank's shard."""
    rng = np.random.default_rng(derive_seed(settings.seed, *name))
    stories = rng.choice(len(corpus), size, replace=size > len(corpus))
    rng_keys = example_keys(size, settings.seed, *name)
    return story_batch(corpus, dist.shard(stories), dist.shard(rng_keys), settings)


@dataclass(frozen=True)
class MleBatch:
    """One rank's shard of an MLE step."""

    contexts: Tensor  # [B, S]
    targets: Tensor  # [B, T]
    rng_keys: Tensor  # [B]
    sampled_vocab: SampledVocab | None


class BucketedBatchSampler:
    """Shuffles each epoch into batches of similar length, so that little of a batch is padding."""

    def __init__(
        self, corpus: Corpus, vocabulary: int, settings: EndingSettings, dist: DistContext
    ) -> None:
        self._corpus, self._settings, self._dist = corpus, settings, dist
        self._endings, self._token_counts = corpus.endings, corpus.token_counts(vocabulary)
        self._size = min(settings.mle.batch_size, len(corpus))
        self.per_epoch = len(corpus) // self._size
        limit = settings.data.max_context_tokens
        targets = corpus.lengths(self._endings).clip(max=settings.data.ending_length)
        if settings.mle.every_sentence:
            self._context_lengths = corpus.whole_sentences_before(self._endings, limit)
            targets = targets + self._context_lengths
        else:
            self._context_lengths = corpus.context_lengths(self._endings).clip(max=limit)
        self.tokens_in_batch = float(targets.mean()) * self._size
        """The mean count. Dividing every loss by it gives a token the same weight in any batch."""
        self._epoch = -1

    def batch(self, step: int) -> MleBatch:
        epoch, index = divmod(step, self.per_epoch)
        if epoch != self._epoch:
            self._shuffle(epoch)
        corpus, settings, rows = self._corpus, self._settings, self._order[index]
        contexts = corpus.contexts(self._endings[rows], self._shown_lengths[rows])
        targets = corpus.targets(self._endings[rows], settings.data.ending_length)
        sampled_vocab = None
        if settings.mle.sampled_tokens is not None:
            sampled_vocab = SampledVocab.draw(
                torch.cat([contexts, targets], dim=1).flatten(),
                self._token_counts,
                settings.mle.sampled_tokens,
                example_keys(1, settings.seed, "shortlist", step),
            )
        if settings.mle.every_sentence:
            contexts, targets = contexts[:, :0], as_one_text(contexts, targets)
        rng_keys = example_keys(len(rows), settings.seed, "mle", step)
        shard = self._dist.shard
        return MleBatch(shard(contexts), shard(targets), shard(rng_keys), sampled_vocab)

    def _shuffle(self, epoch: int) -> None:
        """Orders the epoch's batches, and picks the endings that are learned with no context."""
        mle, size = self._settings.mle, self._size
        rng = np.random.default_rng(derive_seed(self._settings.seed, "epoch", epoch))
        self._shown_lengths = self._context_lengths * (
            rng.random(len(self._context_lengths)) >= mle.without_context
        )
        lengths = self._shown_lengths + mle.every_sentence * self._corpus.lengths(self._endings)
        order = rng.permutation(len(lengths))[: self.per_epoch * size]
        order = order[
            np.lexsort((lengths[order], np.arange(len(order)) // (_BUCKET_BATCHES * size)))
        ]
        self._order, self._epoch = rng.permutation(order.reshape(self.per_epoch, size)), epoch
