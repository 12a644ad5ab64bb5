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
    """What the discriminator makes of contexts, before it reads any ending."""

    story: Tensor  # [B, H], the sentence level's state
    expected: Tensor  # [B, H], what an ending is compared with
    mentioned: Tensor  # [B, V], the tokens that each context has; V is 0 where nothing is marked

    def __getitem__(self, rows: Tensor) -> "ContextEncoding":
        return ContextEncoding(self.story[rows], self.expected[rows], self.mentioned[rows])


class Discriminator(nn.Module):
    """What training, scorers and evaluation need. Calling it gives class logits [B, K, 2] for K
    `endings` [B, K, T] of each context [B, sentences, words], with dropout under `rng_keys` [B]."""

    static = False
    """Whether `score_branches` can run without merging, in shapes that are known ahead."""

    def score_branches(self, sentences: Tensor, tokens: Tensor, stride: int, merge: bool) -> Tensor:
        """R+ [B, P] for the `tokens` of `Branches`."""
        raise NotImplementedError

    def notes(self) -> dict[str, Any]:
        """All that it is built from, as JSON."""
        raise NotImplementedError

    def stored(self) -> dict[str, Tensor]:
        """Its parameters, frozen or not, under their names in a run."""
        return dict(self.named_parameters())

    def pretrained(self) -> list[Tensor]:
        """The parameters that came trained, and so learn at a rate of their own."""
        return []


class HierarchicalDiscriminator(Discriminator):
    """The story level: a GRU over sentence vectors, and two classes. Subclasses read sentences."""

    def forward(self, sentences: Tensor, endings: Tensor, rng_keys: Tensor | None = None) -> Tensor:
        return self.classify_endings(self.read_contexts(sentences, rng_keys), endings, rng_keys)

    def read_contexts(self, sentences: Tensor, rng_keys: Tensor | None = None) -> ContextEncoding:
        vectors = self._read_sentences(sentences, rng_keys)
        real = is_word(sentences).any(2, keepdim=True)
        story = torch.zeros_like(vectors[:, 0])
        for index in range(sentences.shape[1]):
            story = torch.where(real[:, index], self.story(vectors[:, index], story), story)
        mean = (vectors * real).sum(1) / real.sum(1).clamp(min=1)
        expected = mean + self.expectation(torch.cat([story, mean], dim=1))
        return ContextEncoding(story, expected, real.new_zeros(len(story), 0))

    def classify_endings(
        self, setup: ContextEncoding, endings: Tensor, rng_keys: Tensor | None = None
    ) -> Tensor:
        vectors = self._read_sentences(endings, rng_keys)
        story, expected = (
            part[:, None].expand_as(vectors) for part in (setup.story, setup.expected)
        )
        logits = self._classify(*(part.flatten(0, 1) for part in (story, expected, vectors)))
        return logits.view(*endings.shape[:2], 2)

    def _add_story_level(self, width: int) -> None:
        self.norm = nn.LayerNorm(width)
        self.story = nn.GRUCell(width, width)
        self.expectation = nn.Linear(2 * width, width)
        self.mix = nn.Linear(2 * width, width)
        self.classes = nn.Linear(width, 2)

    def _read_sentences(self, tokens: Tensor, rng_keys: Tensor | None) -> Tensor:
        """[B, K, words] to [B, K, H]."""
        raise NotImplementedError

    def _classify(self, story: Tensor, expected: Tensor, endings: Tensor) -> Tensor:
        # The product compares an ending with its context directly. A recurrent step alone is
        # slow to learn that, and judges little but style.
        whole = torch.cat([self.story(endings, story), expected * endings], dim=1)
        logits: Tensor = self.classes(F.gelu(dense(whole, self.mix.weight, self.mix.bias)))
        return logits


def human_probability(logits: Tensor) -> Tensor:
    """R+({X, Y}): the probability that a person wrote the ending."""
    return logits.float().softmax(-1)[..., HUMAN]
