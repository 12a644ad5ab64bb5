"""A discriminator that does not share the generator's tokens."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from storyray.data.corpus import Corpus
from storyray.data.tokenizer import Tokenizer
from storyray.models.branches import UniqueBranches
from storyray.models.discriminators.base import (
    Discriminator,
    HierarchicalDiscriminator,
    human_probability,
)

_JUDGED_AT_ONCE = 256


class TextDiscriminator(Discriminator):
    """It turns the generator's tokens into text, and that into its own.

    Human endings take the same road, so an odd spelling in tokens cannot give an author away.
    """

    def __init__(
        self, reader: HierarchicalDiscriminator, theirs: Tokenizer, own: Tokenizer
    ) -> None:
        super().__init__()
        self.reader, self._theirs, self._own = reader, theirs, own

    def forward(self, sentences: Tensor, endings: Tensor, rng_keys: Tensor | None = None) -> Tensor:
        logits: Tensor = self.reader(self._respelt(sentences), self._respelt(endings), rng_keys)
        return logits

    @torch.no_grad()
    def score_branches(self, sentences: Tensor, tokens: Tensor, stride: int, merge: bool) -> Tensor:
        """It reads each context once, and each different branch."""
        setup, distinct = (
            self.reader.read_contexts(self._respelt(sentences)),
            UniqueBranches.of(tokens),
        )
        order = distinct.tokens.count_nonzero(1).argsort(stable=True)  # for less padding
        logits = [
            self.reader.classify_endings(
                setup[distinct.rows[part]], self._respelt(distinct.tokens[part, None])
            )
            for part in order.split(_JUDGED_AT_ONCE)
        ]
        return human_probability(torch.cat(logits))[order.argsort(), 0][distinct.inverse]

    def notes(self) -> dict[str, Any]:
        return self.reader.notes() | {"tokenizer": self._own.serialized}

    def stored(self) -> dict[str, Tensor]:
        return self.reader.stored()

    def pretrained(self) -> list[Tensor]:
        return self.reader.pretrained()

    def _respelt(self, tokens: Tensor) -> Tensor:
        """[B, K, T] to [B, K, another T]."""
        texts = [self._theirs.decode(row) for row in tokens.flatten(0, 1).tolist()]
        spelt = Corpus.encode([[texts]], self._own).targets(np.arange(len(texts)))
        return spelt.view(*tokens.shape[:2], -1).to(tokens.device)
