"""Which stories each step sees. Every choice is a function of the seed and the step."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from storyray.config.endings import EndingSettings
from storyray.data.corpus import Corpus, Indices
from storyray.errors import StoryrayError
from storyray.models.randomness import derive_seed, example_keys
from storyray.models.shortlist import Shortlist
from storyray.models.tokens import as_one_text
from storyray.training.team import Team

_POOL = 64  # batches that are sorted by length together


@dataclass(frozen=True)
class Batch:
    """One trainer's share of a step's stories."""

    contexts: Tensor  # [B, S]
    endings: Tensor  # [B, T], as people wrote them
    others: Tensor  # [B, T], human endings of other stories
    keys: Tensor  # [B], each example's random stream


def story_batch(corpus: Corpus, stories: Indices, keys: Tensor, settings: EndingSettings) -> Batch:
    limits = settings.data
    sentences = corpus.story_starts[stories + 1] - 1
    others = (stories + 1 + keys.numpy() % max(len(corpus) - 1, 1)) % len(corpus)
    return Batch(
        corpus.contexts(sentences, limits.max_context_tokens),
        corpus.targets(sentences, limits.ending_length),
        corpus.targets(corpus.story_starts[others + 1] - 1, limits.ending_length),
        keys,
    )


def in_groups(batch: Batch, size: int) -> Batch:
    """Each story `size` times in a row, with a random stream for each copy."""
    rows = torch.arange(len(batch.keys)).repeat_interleave(size)
    keys = batch.keys[:, None] ^ example_keys(size, "group") * (torch.arange(size) > 0)
    return Batch(batch.contexts[rows], batch.endings[rows], batch.others[rows], keys.flatten())


def random_batch(
    corpus: Corpus, size: int, team: Team, settings: EndingSettings, *name: int | str
) -> Batch:
    """This trainer's share of `size` stories, drawn for the update that `name` identifies."""
    rng = np.random.default_rng(derive_seed(settings.seed, *name))
    stories = rng.choice(len(corpus), size, replace=size > len(corpus))
    keys = example_keys(size, settings.seed, *name)
    return story_batch(corpus, team.share(stories), team.share(keys), settings)


@dataclass(frozen=True)
class LikelihoodBatch:
    """One trainer's share of a step of maximum likelihood."""

    contexts: Tensor  # [B, S]
    targets: Tensor  # [B, T]
    keys: Tensor  # [B]
    shortlist: Shortlist | None


class Epochs:
    """Passes over the corpus in batches of like length, so that little of a batch is padding."""

    def __init__(
        self, corpus: Corpus, vocabulary: int, settings: EndingSettings, team: Team
    ) -> None:
        if len(corpus) < team.size:
            raise StoryrayError(
                "There are fewer stories than trainers. Lower resources.trainers.count."
            )
        self._corpus, self._settings, self._team = corpus, settings, team
        self._endings, self._counts = corpus.endings, corpus.token_counts(vocabulary)
        self._size = min(settings.mle.batch_size, len(corpus))
        self.batches = len(corpus) // self._size
        limit = settings.data.max_context_tokens
        targets = corpus.lengths(self._endings).clip(max=settings.data.ending_length)
        if settings.mle.every_sentence:
            self._before = corpus.whole_sentences_before(self._endings, limit)
            targets = targets + self._before
        else:
            self._before = corpus.context_lengths(self._endings).clip(max=limit)
        self.tokens_in_batch = float(targets.mean()) * self._size
        """On average. Dividing every loss by it gives a token the same weight in any batch."""
        self._epoch = -1

    def batch(self, step: int) -> LikelihoodBatch:
        epoch, place = divmod(step, self.batches)
        if epoch != self._epoch:
            self._plan(epoch)
        corpus, settings, chosen = self._corpus, self._settings, self._order[place]
        contexts = corpus.contexts(self._endings[chosen], self._shown[chosen])
        targets = corpus.targets(self._endings[chosen], settings.data.ending_length)
        shortlist = None
        if settings.mle.sampled_tokens is not None:
            shortlist = Shortlist.draw(
                torch.cat([contexts, targets], dim=1).flatten(),
                self._counts,
                settings.mle.sampled_tokens,
                example_keys(1, settings.seed, "shortlist", step),
            )
        if settings.mle.every_sentence:
            contexts, targets = contexts[:, :0], as_one_text(contexts, targets)
        keys = example_keys(len(chosen), settings.seed, "mle", step)
        share = self._team.share
        return LikelihoodBatch(share(contexts), share(targets), share(keys), shortlist)

    def _plan(self, epoch: int) -> None:
        mle, size = self._settings.mle, self._size
        rng = np.random.default_rng(derive_seed(self._settings.seed, "epoch", epoch))
        self._shown = self._before * (rng.random(len(self._before)) >= mle.without_context)
        lengths = self._shown + mle.every_sentence * self._corpus.lengths(self._endings)
        order = rng.permutation(len(lengths))[: self.batches * size]
        order = order[np.lexsort((lengths[order], np.arange(len(order)) // (_POOL * size)))]
        self._order, self._epoch = rng.permutation(order.reshape(self.batches, size)), epoch
