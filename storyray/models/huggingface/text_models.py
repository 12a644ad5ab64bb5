"""Frozen models of plain text: classifiers and reward models, and a sentence encoder."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import jinja2
import torch
from torch import Tensor

from storyray.data.word_vectors import Vectors
from storyray.errors import StoryrayError
from storyray.models.huggingface import loading

_BATCH_SIZE = 128
_MAX_TOKENS = 512
_TOKENS_AT_ONCE = 8192


def _max_tokens(model: Any, tokenizer: Any) -> int:
    return int(min(tokenizer.model_max_length, loading.max_positions(model.config), _MAX_TOKENS))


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
        self._max_tokens = _max_tokens(model, tokenizer)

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


class RewardModel:
    """Scores endings by a model's single output, in the form that such models are trained on.

    That is a chat, with the context as the user's turn, if the model has a chat template. Otherwise
    it is a pair of texts if the model has a separator token, as BERT does, and else one text.
    """

    def __init__(self, name: str, device: torch.device) -> None:
        if (outputs := loading.load_config(name, loading.CLASSIFIER).num_labels) != 1:
            raise StoryrayError(
                f"A reward model has one output, and {name} has {outputs}. If it is a classifier, "
                "give it as `classifier`, with a `label`."
            )
        self._model = model = loading.load_model(name, loading.CLASSIFIER).to(device)
        self._tokenizer = tokenizer = loading.load_tokenizer(name)
        tokenizer.truncation_side = "left"  # the ending is what is being scored
        self._max_tokens = _max_tokens(model, tokenizer)
        markers = (each.content for each in tokenizer.added_tokens_decoder.values() if each.special)
        self._marker = re.compile(f"(?={'|'.join(map(re.escape, markers)) or '$'}).")
        loading.require_embeddings(name, tokenizer, model, *self._encode("a", "a")["input_ids"])
        if model.config.get_text_config().pad_token_id is None:  # or a decoder refuses batches
            model.config.get_text_config().pad_token_id = -1

    def __call__(self, contexts: Sequence[str], endings: Sequence[str]) -> list[float]:
        # Rows of one length need no padding token, which many reward models lack or share with the
        # end of a turn.
        rows, by_length = list(map(self._encode, contexts, endings)), defaultdict(list)
        for index, row in enumerate(rows):
            by_length[len(row["input_ids"])].append(index)
        scores, device = torch.empty(len(rows)), self._model.device
        for length, indices in by_length.items():
            for batch in torch.tensor(indices).split(max(1, _TOKENS_AT_ONCE // length)):
                inputs = {
                    key: torch.tensor([rows[index][key] for index in batch], device=device)
                    for key in rows[0]
                }
                scores[batch] = self._model(**inputs).logits[:, 0].cpu()
        return scores.tolist()

    def _encode(self, context: str, ending: str) -> Any:
        tokenizer, limit = self._tokenizer, {"truncation": True, "max_length": self._max_tokens}
        if not tokenizer.chat_template:
            texts = [context, ending] if tokenizer.sep_token else [f"{context} {ending}"]
            return tokenizer(*texts, split_special_tokens=True, **limit)
        # The template's own special tokens must be read as such, so a space breaks up a story's.
        turns = [
            {"role": role, "content": self._marker.sub(r"\g<0> ", text)}
            for role, text in (("user", context), ("assistant", ending))
        ]
        try:
            return tokenizer.apply_chat_template(turns, return_dict=True, **limit)
        except (jinja2.TemplateError, ValueError) as error:
            raise StoryrayError(f"Its chat template cannot be used ({error}).") from None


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
