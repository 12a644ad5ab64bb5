"""A frozen language model as the judge of quality. Nothing in training may import it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from storyray.errors import StoryrayError
from storyray.models.hardware import Hardware

_CONTEXT_TOKENS, _ENDING_TOKENS = 512, 256
_BATCH_SIZE = 16
_WINDOWS = ("sliding_window", "window_size", "attention_chunk_size", "attention_window_size")


@dataclass(frozen=True)
class Rating:
    fluency: float
    """The mean log-probability of the ending's tokens, with no context."""
    relevance: float
    """The pointwise mutual information: log p(ending | context) - log p(ending)."""


class LanguageJudge:
    """Rates endings for fluency and relevance with a pretrained causal language model."""

    def __init__(self, name: str) -> None:
        from storyray.models.huggingface import loading

        self.name = name
        self._model = loading.load_model(name, loading.CAUSAL).to(Hardware.detect().device)
        self._tokenizer = loading.load_tokenizer(name)
        bos = self._tokenizer.bos_token_id
        self._bos = self._tokenizer.eos_token_id if bos is None else bos
        loading.require_embeddings(name, self._tokenizer, self._model, self._bos)
        if self._bos is None or self._is_bidirectional():
            raise StoryrayError(
                f"{name} cannot be the judge, which must be a causal language model, such as "
                "HuggingFaceTB/SmolLM2-135M."
            )
        limit = loading.max_positions(self._model.config)
        config = self._model.config.get_text_config()
        self._ending_tokens = min(_ENDING_TOKENS, limit // 2)
        self._context_tokens = min(_CONTEXT_TOKENS, limit - self._ending_tokens - 1)
        # A packed row must fit in any sliding window, which the packing mask does not model.
        windows = [getattr(config, key, None) or limit for key in _WINDOWS]
        self._max_packed = min(limit, *windows) if self._can_pack() else 0

    def rate(self, context: Sequence[str], endings: Iterable[str]) -> dict[str, Rating]:
        story = self._encode(" ".join(context))[-self._context_tokens :] if any(context) else []
        texts, ratings = sorted(set(endings)), {}
        for start in range(0, len(texts), _BATCH_SIZE):
            part = texts[start : start + _BATCH_SIZE]
            alone = [self._encode(text)[: self._ending_tokens] for text in part]
            after = [self._encode_after_a_sentence(text)[: self._ending_tokens] for text in part]
            fits = 1 + len(story) + sum(map(len, after + alone)) <= self._max_packed
            totals = (self._packed if fits else self._separate)(story, after, alone)
            for index, text in enumerate(part):
                conditional, unconditional = totals[index], totals[len(part) + index]
                ratings[text] = Rating(
                    unconditional / len(alone[index]), conditional - unconditional
                )
        return ratings

    def _encode(self, text: str) -> list[int]:
        """Returns at least one token, even for an ending whose bytes formed no text."""
        encoded = self._tokenizer(text or " ", add_special_tokens=False, split_special_tokens=True)
        return list(encoded["input_ids"]) or [self._bos]

    def _encode_after_a_sentence(self, text: str) -> list[int]:
        """Encodes `text` in mid-story. A leading space would be doubled by some tokenizers."""
        return self._encode(f"It is. {text}")[len(self._encode("It is.")) :] or [self._bos]

    def _separate(
        self, story: list[int], after: Sequence[list[int]], alone: Sequence[list[int]]
    ) -> list[float]:
        """Returns the log-probability of each ending `after` the story, and then `alone`."""
        totals = []
        for before, endings in (([self._bos, *story], after), ([self._bos], alone)):
            ids = pad_sequence([torch.tensor(before + row) for row in endings], batch_first=True)
            kept = ids.shape[1] - len(before) + 1
            logits = self._model(
                input_ids=ids.to(self._model.device), logits_to_keep=kept, use_cache=False
            ).logits[:, -kept:]
            totals += [_log_prob(row, ending) for row, ending in zip(logits, endings, strict=True)]
        return totals

    def _packed(
        self, story: list[int], after: Sequence[list[int]], alone: Sequence[list[int]]
    ) -> list[float]:
        """Computes what `_separate` does, reading the story only once.

        The endings are packed into one row after it, and an attention mask keeps them apart.
        """
        prefix = [self._bos, *story]
        tokens, positions = list(prefix), list(range(len(prefix)))
        predictors, spans = [], []
        for visible_prefix, endings in ((len(prefix), after), (1, alone)):
            for ending in endings:
                span = range(len(tokens), len(tokens) + len(ending) - 1)
                predictors += [visible_prefix - 1, *span]
                spans.append((visible_prefix, span))
                tokens += ending[:-1]
                positions += range(visible_prefix, visible_prefix + len(span))
        visible = torch.ones(len(tokens), len(tokens), dtype=torch.bool).tril()
        for visible_prefix, span in spans:
            visible[span.start : span.stop, visible_prefix : span.start] = False
        device, every = self._model.device, [*after, *alone]
        logits = self._model(
            input_ids=torch.tensor([tokens], device=device),
            position_ids=torch.tensor([positions], device=device),
            attention_mask=(~visible * torch.finfo(torch.float32).min)[None, None].to(device),
            logits_to_keep=torch.tensor(predictors, device=device),
            use_cache=False,
        ).logits[0]
        return list(map(_log_prob, logits.split(list(map(len, every))), every))

    def _is_bidirectional(self) -> bool:
        ids = torch.tensor([[5, 1, 4, 2], [5, 1, 4, 3]], device=self._model.device)
        first, second = self._model(input_ids=ids, use_cache=False).logits[:, :-1]
        return not torch.allclose(first, second, rtol=1e-5, atol=1e-5)

    def _can_pack(self) -> bool:
        """Tests packing, since a model that ignores the mask or the positions raises no error."""
        story = self._encode("She lost her cat.")
        endings = [
            self._encode(text) for text in ("Then it came home.", "He left.", "It was over.")
        ]
        expected = torch.tensor(self._separate(story, endings, endings))
        try:
            packed = torch.tensor(self._packed(story, endings, endings))
        except (IndexError, RuntimeError, TypeError, ValueError):  # it takes no such mask
            return False
        return torch.allclose(packed, expected, rtol=0, atol=1e-3)


def _log_prob(logits: Tensor, tokens: list[int]) -> float:
    """Returns the log-probability of `tokens`, which the first rows of `logits` predict."""
    return float(logits[: len(tokens)].log_softmax(1)[range(len(tokens)), tokens].sum())
