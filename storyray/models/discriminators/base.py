"""The hierarchical discriminator (Li et al. 2018, section 2.2)."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from storyray.data.tokens import is_word
from storyray.models.hardware import dense

GENERATED, HUMAN = 0, 1


@dataclass(frozen=True)
class ContextEncoding:
    """A discriminator's encoding of contexts, which all their endings share."""

    story: Tensor  # [B, H], the sentence level's state
    expected: Tensor  # [B, H], what an ending is compared with
    mentioned: Tensor  # [B, V], the tokens that each context has; V is 0 where nothing is marked

    def __getitem__(self, rows: Tensor) -> "ContextEncoding":
        return ContextEncoding(self.story[rows], self.expected[rows], self.mentioned[rows])


class Discriminator(nn.Module):
    """Classifies endings as generated or human.

    Called with `sentences` [B, sentences, words] and K `endings` for each [B, K, T], it returns
    class logits [B, K, 2]. `rng_keys` [B] turn dropout on.
    """

    static = False
    """Whether `score_branches` can run without merging, in the static shapes of a CUDA graph."""

    def score_branches(self, sentences: Tensor, tokens: Tensor, stride: int, merge: bool) -> Tensor:
        """Returns the probability [B, P] that each branch of `tokens` [B, P, T] is human."""
        raise NotImplementedError

    def config(self) -> dict[str, Any]:
        """Returns the JSON from which `ModelStore` builds it again."""
        raise NotImplementedError

    def stored_parameters(self) -> dict[str, Tensor]:
        """Returns all its parameters, frozen or not, under the names that a run stores them by."""
        return dict(self.named_parameters())

    def pretrained_parameters(self) -> list[Tensor]:
        """Returns its pretrained parameters, which have their own learning rate."""
        return []


class HierarchicalDiscriminator(Discriminator):
    """A GRU over sentence vectors, and a classifier on top. Subclasses encode the sentences."""

    def forward(self, sentences: Tensor, endings: Tensor, rng_keys: Tensor | None = None) -> Tensor:
        return self.classify_endings(self.encode_contexts(sentences, rng_keys), endings, rng_keys)

    def encode_contexts(self, sentences: Tensor, rng_keys: Tensor | None = None) -> ContextEncoding:
        vectors = self._encode_sentences(sentences, rng_keys)
        mask = is_word(sentences).any(2, keepdim=True)
        story = torch.zeros_like(vectors[:, 0])
        for index in range(sentences.shape[1]):
            story = torch.where(mask[:, index], self.story(vectors[:, index], story), story)
        mean = (vectors * mask).sum(1) / mask.sum(1).clamp(min=1)
        expected = mean + self.expectation(torch.cat([story, mean], dim=1))
        return ContextEncoding(story, expected, mask.new_zeros(len(story), 0))

    def classify_endings(
        self, context: ContextEncoding, endings: Tensor, rng_keys: Tensor | None = None
    ) -> Tensor:
        vectors = self._encode_sentences(endings, rng_keys)
        story, expected = (x[:, None].expand_as(vectors) for x in (context.story, context.expected))
        logits = self._classify(*(part.flatten(0, 1) for part in (story, expected, vectors)))
        return logits.view(*endings.shape[:2], 2)

    def _add_story_level(self, width: int) -> None:
        self.norm = nn.LayerNorm(width)
        self.story = nn.GRUCell(width, width)
        self.expectation = nn.Linear(2 * width, width)
        self.mix = nn.Linear(2 * width, width)
        self.classes = nn.Linear(width, 2)

    def _encode_sentences(self, tokens: Tensor, rng_keys: Tensor | None) -> Tensor:
        """Encodes sentences [B, K, words] as vectors [B, K, H]."""
        raise NotImplementedError

    def _classify(self, story: Tensor, expected: Tensor, endings: Tensor) -> Tensor:
        # The product compares an ending with its context directly. A recurrent step alone is
        # slow to learn that, and sees little but style.
        features = torch.cat([self.story(endings, story), expected * endings], dim=1)
        logits: Tensor = self.classes(F.gelu(dense(features, self.mix.weight, self.mix.bias)))
        return logits


def human_probability(logits: Tensor) -> Tensor:
    """Returns the paper's R+({X, Y}): the probability that a person wrote the ending."""
    return logits.float().softmax(-1)[..., HUMAN]
