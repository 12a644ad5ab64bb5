"""Frozen models of plain text: a classifier for rewards, and a sentence encoder for metrics."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from storyray.data.word_vectors import Vectors
from storyray.errors import StoryrayError
from storyray.models.huggingface import loading

_BATCH_SIZE = 128
_MAX_TOKENS = 512


class _TextModel:
    def __init__(self, name: str, kind: str, device: torch.device) -> None:
        self.name = name
        self._model = model = loading.load_model(name, kind).to(device)
        self._tokenizer = tokenizer = loading.load_tokenizer(name)
        if tokenizer.pad_token is None:
            raise StoryrayError(f"{name} cannot read texts in batches: it has no padding token.")
        used = tokenizer.pad_token_id, *tokenizer.encode("a")
        loading.require_embeddings(name, tokenizer, model, *used)
        tokenizer.padding_side = "right"  # or a text's positions would depend on its batch
        if model.config.pad_token_id is None:  # by which a decoder finds each text's last token
            model.config.pad_token_id = tokenizer.pad_token_id
        positions = loading.max_positions(model.config)
        self._max_tokens = min(tokenizer.model_max_length, positions, _MAX_TOKENS)

    def _batches(self, texts: Sequence[str]) -> Iterator[Any]:
        for start in range(0, len(texts), _BATCH_SIZE):
            yield self._tokenizer(
                list(texts[start : start + _BATCH_SIZE]),
                padding=True,
                truncation=True,
                max_length=self._max_tokens,
                split_special_tokens=True,
                return_tensors="pt",
            ).to(self._model.device)


class Classifier(_TextModel):
    """Scores texts by the probability of `label`, or by a reward model's single output."""

    def __init__(self, name: str, label: str | None, device: torch.device) -> None:
        super().__init__(name, loading.CLASSIFIER, device)
        self._tokenizer.truncation_side = "left"  # the ending is what is being scored
        labels = self._model.config.id2label
        matches = [index for index in labels if str(labels[index]).lower() == str(label).lower()]
        if len(labels) > 1 and not matches:
            raise StoryrayError(f"Set its label to one of {name}'s: {', '.join(labels.values())}.")
        self._label = matches[0] if len(labels) > 1 else None

    def __call__(self, texts: Sequence[str]) -> list[float]:
        order = sorted(range(len(texts)), key=lambda index: len(texts[index]))  # for less padding
        batches = self._batches([texts[index] for index in order])
        logits = torch.cat([self._model(**batch).logits for batch in batches])
        return list(self._scores(logits).cpu()[torch.tensor(order).argsort()].tolist())

    def _scores(self, logits: Tensor) -> Tensor:
        if self._label is None:
            return logits[:, 0]
        multi_label = self._model.config.problem_type == "multi_label_classification"
        return (logits.sigmoid() if multi_label else logits.softmax(1))[:, self._label]


class EncoderSpace(_TextModel):
    """Embeds each text as the mean of a sentence encoder's token vectors."""

    def __init__(self, name: str, device: torch.device) -> None:
        super().__init__(name, loading.ENCODER, device)

    def embed(self, texts: Sequence[str]) -> Vectors:
        parts = []
        for batch in self._batches(texts):
            mask = batch["attention_mask"][..., None]
            parts.append((self._model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1))
        return torch.cat(parts).cpu().numpy()
