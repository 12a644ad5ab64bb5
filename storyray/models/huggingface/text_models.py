"""Models that only ever read text: a classifier as a reward, and an encoder as a space."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from storyray.data.word_vectors import Vectors
from storyray.errors import StoryrayError
from storyray.models.huggingface.loading import (
    CLASSIFIER,
    ENCODER,
    load_model,
    load_tokenizer,
    max_positions,
    require_embeddings,
)

_READ_AT_ONCE = 128
_MOST_TOKENS = 512


class _Reader:
    def __init__(self, name: str, kind: str, device: torch.device) -> None:
        self.name = name
        self._model, self._tokenizer = load_model(name, kind).to(device), load_tokenizer(name)
        if self._tokenizer.pad_token is None:
            raise StoryrayError(f"{name} cannot read texts in batches: it has no padding token.")
        used = self._tokenizer.pad_token_id, *self._tokenizer.encode("a")
        require_embeddings(name, self._tokenizer, self._model, *used)
        self._tokenizer.padding_side = "right"  # or a text's positions would depend on its batch
        config = self._model.config
        if config.pad_token_id is None:  # by which a decoder finds each text's last token
            config.pad_token_id = self._tokenizer.pad_token_id
        self._reach = min(self._tokenizer.model_max_length, max_positions(config), _MOST_TOKENS)

    def _batches(self, texts: Sequence[str]) -> Iterator[Any]:
        for start in range(0, len(texts), _READ_AT_ONCE):
            yield self._tokenizer(
                list(texts[start : start + _READ_AT_ONCE]),
                padding=True,
                truncation=True,
                max_length=self._reach,
                split_special_tokens=True,
                return_tensors="pt",
            ).to(self._model.device)


class Classifier(_Reader):
    """The probability of `label`. A model with one output, such as a reward model, gives that."""

    def __init__(self, name: str, label: str | None, device: torch.device) -> None:
        super().__init__(name, CLASSIFIER, device)
        self._tokenizer.truncation_side = "left"  # the ending is what is being judged
        labels = self._model.config.id2label
        named = [place for place in labels if str(labels[place]).lower() == str(label).lower()]
        if len(labels) > 1 and not named:
            raise StoryrayError(f"Set its label to one of {name}'s: {', '.join(labels.values())}.")
        self._label = named[0] if len(labels) > 1 else None

    def __call__(self, texts: Sequence[str]) -> list[float]:
        order = sorted(range(len(texts)), key=lambda place: len(texts[place]))  # for less padding
        batches = self._batches([texts[place] for place in order])
        logits = torch.cat([self._model(**batch).logits for batch in batches])
        return list(self._scores(logits).cpu()[torch.tensor(order).argsort()].tolist())

    def _scores(self, logits: Tensor) -> Tensor:
        if self._label is None:
            return logits[:, 0]
        apart = self._model.config.problem_type == "multi_label_classification"
        return (logits.sigmoid() if apart else logits.softmax(1))[:, self._label]


class EncoderSpace(_Reader):
    """The mean of a sentence encoder's token vectors."""

    def __init__(self, name: str, device: torch.device) -> None:
        super().__init__(name, ENCODER, device)

    def embed(self, texts: Sequence[str]) -> Vectors:
        parts = []
        for batch in self._batches(texts):
            real = batch["attention_mask"][..., None]
            parts.append((self._model(**batch).last_hidden_state * real).sum(1) / real.sum(1))
        return torch.cat(parts).cpu().numpy()
