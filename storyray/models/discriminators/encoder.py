"""A discriminator that encodes sentences with a pretrained encoder."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from storyray.data.tokenizer import Tokenizer
from storyray.data.tokens import FIRST_WORD, is_word, join
from storyray.models.discriminators.base import HierarchicalDiscriminator
from storyray.models.huggingface import loading
from storyray.models.huggingface.tokenizer import load_pretrained_tokenizer
from storyray.models.randomness import dropout

_MAX_TOKENS = 256  # of a sentence


class EncoderDiscriminator(HierarchicalDiscriminator):
    """Encodes each sentence by mean pooling, for which sentence encoders are trained."""

    def __init__(self, encoder: Any, tokenizer: Tokenizer, dropout: float, tuned: bool) -> None:
        super().__init__()
        self.encoder, self.dropout, self.tuned = encoder.requires_grad_(tuned), dropout, tuned
        # Embeddings are half of a small encoder. Frozen, they need not be sent to the scorers.
        encoder.get_input_embeddings().requires_grad_(False)
        self._add_story_level(encoder.config.hidden_size)
        self.tokenizer = tokenizer
        probe = tokenizer.backend.encode("a")
        words = [index for index, special in enumerate(probe.special_tokens_mask) if not special]
        self._affixes = probe.ids[: words[0]], probe.ids[words[-1] + 1 :]  # such as [CLS], [SEP]
        positions = loading.max_positions(encoder.config) - 2  # RoBERTa's begin at 2
        self._max_tokens = min(_MAX_TOKENS, positions - len(probe.ids))

    @classmethod
    def new(cls, name: str, dropout: float, tuned: bool) -> "EncoderDiscriminator":
        encoder, tokenizer = loading.load_model(name, loading.ENCODER), loading.load_tokenizer(name)
        loading.require_embeddings(name, tokenizer, encoder, *tokenizer.encode("a"))
        return cls(encoder, load_pretrained_tokenizer(name), dropout, tuned)

    @classmethod
    def blank(cls, notes: Mapping[str, Any], tokenizer: Tokenizer) -> "EncoderDiscriminator":
        encoder = loading.blank_model(notes["config"], loading.ENCODER)
        return cls(encoder, tokenizer, notes["dropout"], notes["tuned"])

    def config(self) -> dict[str, Any]:
        config = loading.serialize_config(self.encoder)
        return {"encoder": {"config": config, "dropout": self.dropout, "tuned": self.tuned}}

    def pretrained_parameters(self) -> list[Tensor]:
        return list(self.encoder.parameters())

    def _encode_sentences(self, tokens: Tensor, rng_keys: Tensor | None) -> Tensor:
        before, after = (
            tokens.new_tensor(affix).expand(tokens[..., 0].numel(), -1) + FIRST_WORD
            for affix in self._affixes
        )
        words = (tokens * is_word(tokens)).flatten(0, 1)[:, : self._max_tokens]
        texts = join(torch.cat([before, words], dim=1), after)
        mask = is_word(texts)
        output = self.encoder(input_ids=F.relu(texts - FIRST_WORD), attention_mask=mask.long())
        sums = (output.last_hidden_state * mask[..., None]).sum(1)
        means = (sums / mask.sum(1, keepdim=True).clamp(min=1)).unflatten(0, tokens.shape[:2])
        return dropout(self.norm(means), self.dropout, rng_keys, site=0)
