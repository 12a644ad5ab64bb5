"""A frozen language model as the judge of quality. Nothing in training may import it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from storyray.errors import StoryrayError
from storyray.models.hardware import Hardware

_CONTEXT_TOKENS, _ENDING_TOKENS = 512, 256
_ENDINGS_AT_ONCE = 16
_WINDOWS = ("sliding_window", "window_size", "attention_chunk_size", "attention_window_size")


@dataclass(frozen=True)
class Rating:
    fluency: float
    """The mean log-probability of the ending's tokens, with no context."""
    relevance: float
    """log p(ending | context) - log p(ending)."""


class LanguageJudge:
    def __init__(self, name: str) -> None:
        from storyray.models.huggingface import loading

        self.name = name
        self._model = loading.load_model(name, loading.CAUSAL).to(Hardware.detect().device)
        self._tokenizer = loading.load_tokenizer(name)
        opening = self._tokenizer.bos_token_id
        self._opening = self._tokenizer.eos_token_id if opening is None else opening
        loading.require_embeddings(name, self._tokenizer, self._model, self._opening)
        if self._opening is None or self._reads_ahead():
            raise StoryrayError(
                f"{name} cannot be the judge, which must be a causal language model, such as "
                "HuggingFaceTB/SmolLM2-135M."
            )
        reach, config = (
            loading.max_positions(self._model.config),
            self._model.config.get_text_config(),
        )
        self._ending_tokens = min(_ENDING_TOKENS, reach // 2)
        self._context_tokens = min(_CONTEXT_TOKENS, reach - self._ending_tokens - 1)
        # Packing would lose a sliding window, or measure it along the row.
        windows = [getattr(config, key, None) or reach for key in _WINDOWS]
        self._longest_row = min(reach, *windows) if self._can_pack() else 0

    def rate(self, context: Sequence[str], endings: Iterable[str]) -> dict[str, Rating]:
        story = self._encode(" ".join(context))[-self._context_tokens :] if any(context) else []
        texts, ratings = sorted(set(endings)), {}
        for start in range(0, len(texts), _ENDINGS_AT_ONCE):
            part = texts[start : start + _ENDINGS_AT_ONCE]
            alone = [self._encode(text)[: self._ending_tokens] for text in part]
            after = [self._encode_after_a_sentence(text)[: self._ending_tokens] for text in part]
            fits = 1 + len(story) + sum(map(len, after + alone)) <= self._longest_row
            totals = (self._packed if fits else self._separate)(story, after, alone)
            for place, text in enumerate(part):
                given, bare = totals[place], totals[len(part) + place]
                ratings[text] = Rating(bare / len(alone[place]), given - bare)
        return ratings

    def _encode(self, text: str) -> list[int]:
        """Never empty, as an ending of bytes that form no text would be."""
        encoded = self._tokenizer(text or " ", add_special_tokens=False, split_special_tokens=True)
        return list(encoded["input_ids"]) or [self._opening]

    def _encode_after_a_sentence(self, text: str) -> list[int]:
        """Some tokenizers put a space before any text, and would double one that it began with."""
        return self._encode(f"It is. {text}")[len(self._encode("It is.")) :] or [self._opening]

    def _separate(
        self, story: list[int], after: Sequence[list[int]], alone: Sequence[list[int]]
    ) -> list[float]:
        """The log-probability of each ending in `after` the story, and then of each one `alone`."""
        totals = []
        for before, endings in (([self._opening, *story], after), ([self._opening], alone)):
            ids = pad_sequence([torch.tensor(before + each) for each in endings], batch_first=True)
            kept = ids.shape[1] - len(before) + 1
            logits = self._model(
                input_ids=ids.to(self._model.device), logits_to_keep=kept, use_cache=False
            ).logits[:, -kept:]
            totals += [_total(row, ending) for row, ending in zip(logits, endings, strict=True)]
        return totals

    def _packed(
        self, story: list[int], after: Sequence[list[int]], alone: Sequence[list[int]]
    ) -> list[float]:
        """As `_separate`, but the story is read once: the endings follow it in one row, and a mask
        keeps them apart."""
        trunk = [self._opening, *story]
        tokens, positions = list(trunk), list(range(len(trunk)))
        predictors, spans = [], []
        for seen, endings in ((len(trunk), after), (1, alone)):
            for ending in endings:
                span = range(len(tokens), len(tokens) + len(ending) - 1)
                predictors += [seen - 1, *span]
                spans.append((seen, span))
                tokens += ending[:-1]
                positions += range(seen, seen + len(span))
        visible = torch.ones(len(tokens), len(tokens), dtype=torch.bool).tril()
        for seen, span in spans:
            visible[span.start : span.stop, seen : span.start] = False
        device, every = self._model.device, [*after, *alone]
        logits = self._model(
            input_ids=torch.tensor([tokens], device=device),
            position_ids=torch.tensor([positions], device=device),
            attention_mask=(~visible * torch.finfo(torch.float32).min)[None, None].to(device),
            logits_to_keep=torch.tensor(predictors, device=device),
            use_cache=False,
        ).logits[0]
        return list(map(_total, logits.split(list(map(len, every))), every))

    def _reads_ahead(self) -> bool:
        ids = torch.tensor([[5, 1, 4, 2], [5, 1, 4, 3]], device=self._model.device)
        first, second = self._model(input_ids=ids, use_cache=False).logits[:, :-1]
        return not torch.allclose(first, second, rtol=1e-5, atol=1e-5)

    def _can_pack(self) -> bool:
        """A model that ignored the mask or the positions would give wrong figures, and no error."""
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


def _total(logits: Tensor, tokens: list[int]) -> float:
    """The log-probability of `tokens`, which the first rows of `logits` predict."""
    return float(logits[: len(tokens)].log_softmax(1)[range(len(tokens)), tokens].sum())
