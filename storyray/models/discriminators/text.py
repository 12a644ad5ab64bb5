"""A discriminator that does not share the generator's tokens."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from storyray.data.corpus import Corpus
from storyray.data.tokenizer import Tokenizer
from storyray.models.discriminators import base
from storyray.models.rollouts import UniqueBranches

_BATCH_SIZE = 256


class TextDiscriminator(base.Discriminator):
    """Decodes the generator's tokens to text, and tokenises that again for its `reader`.

    Human endings are treated alike, so an unusual tokenisation cannot reveal a generated one.
    """

    def __init__(
        self, reader: base.HierarchicalDiscriminator, source: Tokenizer, target: Tokenizer
    ) -> None:
        super().__init__()
        self.reader, self._source, self._target = reader, source, target

    def forward(self, sentences: Tensor, endings: Tensor, rng_keys: Tensor | None = None) -> Tensor:
        return self.reader.forward(self._retokenize(sentences), self._retokenize(endings), rng_keys)

    @torch.no_grad()
    def score_branches(self, sentences: Tensor, tokens: Tensor, stride: int, merge: bool) -> Tensor:
        """Encodes each context once, and each distinct branch once."""
        distinct, inverse = sentences.unique_consecutive(dim=0, return_inverse=True)
        context = self.reader.encode_contexts(self._retokenize(distinct))[inverse]
        unique, logits = UniqueBranches.of(tokens), []
        order = unique.tokens.count_nonzero(1).argsort(stable=True)  # for less padding
        for batch in order.split(_BATCH_SIZE):
            endings = self._retokenize(unique.tokens[batch, None])
            logits.append(self.reader.classify_endings(context[unique.rows[batch]], endings))
        return base.human_probability(torch.cat(logits))[order.argsort(), 0][unique.inverse]

    def config(self) -> dict[str, Any]:
        return self.reader.config() | {"tokenizer": self._target.serialized}

    def stored_parameters(self) -> dict[str, Tensor]:
        return self.reader.stored_parameters()

    def pretrained_parameters(self) -> list[Tensor]:
        return self.reader.pretrained_parameters()

    def _retokenize(self, tokens: Tensor) -> Tensor:
        """Converts the generator's tokens [B, K, T] to the reader's, whose T may differ."""
        texts = [self._source.decode(row) for row in tokens.flatten(0, 1).tolist()]
        encoded = Corpus.encode([[texts]], self._target).targets(np.arange(len(texts)))
        return encoded.view(*tokens.shape[:2], -1).to(tokens.device)
