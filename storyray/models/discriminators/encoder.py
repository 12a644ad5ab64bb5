"""A pretrained sentence encoder under the discriminator's story level."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from storyray.data.tokenizer import Tokenizer
from storyray.data.tokens import FIRST_WORD, is_word, join
from storyray.models.discriminators.base import HierarchicalDiscriminator
from storyray.models.huggingface.loading import (
    ENCODER,
    blank_model,
    load_model,
    load_tokenizer,
    max_positions,
    require_embeddings,
    serialize_config,
)
from storyray.models.huggingface.tokenizer import load_pretrained_tokenizer
from storyray.models.randomness import dropout

_MOST_TOKENS = 256  # of a sentence


class EncoderDiscriminator(HierarchicalDiscriminator):
    """A sentence's vector is the mean of its tokens', as sentence encoders are trained to give."""

    def __init__(self, encoder: Any, tokenizer: Tokenizer, dropout: float, tuned: bool) -> None:
        super().__init__()
        self.encoder, self.dropout, self.tuned = encoder.requires_grad_(tuned), dropout, tuned
        # Half of a small encoder, of which a batch touches little. Frozen, it need not travel.
        encoder.get_input_embeddings().requires_grad_(False)
        self._add_story_level(encoder.config.hidden_size)
        self.tokenizer = tokenizer
        marked = tokenizer.backend.encode("a")
        own = [place for place, mark in enumerate(marked.special_tokens_mask) if not mark]
        self._marks = marked.ids[: own[0]], marked.ids[own[-1] + 1 :]
        # RoBERTa's positions begin at 2.
        self._most_tokens = min(_MOST_TOKENS, max_positions(encoder.config) - len(marked.ids) - 2)

    @classmethod
    def new(cls, name: str, dropout: float, tuned: bool) -> "EncoderDiscriminator":
        encoder, theirs = load_model(name, ENCODER), load_tokenizer(name)
        require_embeddings(name, theirs, encoder, *theirs.encode("a"))
        tokenizer = load_pretrained_tokenizer(name)
        return cls(encoder, tokenizer, dropout, tuned)

    @classmethod
    def blank(cls, notes: Mapping[str, Any], tokenizer: Tokenizer) -> "EncoderDiscriminator":
        return cls(
            blank_model(notes["config"], ENCODER), tokenizer, notes["dropout"], notes["tuned"]
        )

    def notes(self) -> dict[str, Any]:
        config = serialize_config(self.encoder)
        return {"encoder": {"config": config, "dropout": self.dropout, "tuned": self.tuned}}

    def pretrained(self) -> list[Tensor]:
        return list(self.encoder.parameters())

    def _read_sentences(self, tokens: Tensor, rng_keys: Tensor | None) -> Tensor:
        before, after = (
            tokens.new_tensor(marks).expand(tokens[..., 0].numel(), -1) + FIRST_WORD
            for marks in self._marks
        )
        words = (tokens * is_word(tokens)).flatten(0, 1)[:, : self._most_tokens]
        texts = join(torch.cat([before, words], dim=1), after)
        real = is_word(texts)
        hidden = self.encoder(
            input_ids=F.relu(texts - FIRST_WORD), attention_mask=real.long()
        ).last_hidden_state
        means = (hidden * real[..., None]).sum(1) / real.sum(1, keepdim=True).clamp(min=1)
        return dropout(
            self.norm(means.unflatten(0, tokens.shape[:2])), self.dropout, rng_keys, site=0
        )
