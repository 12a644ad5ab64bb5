"""A frozen language model as the judge of quality. Nothing in training may import it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from storyray.errors import StoryrayError
from storyray.models.hardware import Hardware

_CONTEXT_TOKENS, _ENDING_TOKENS = 512, 256
_ENDINGS_AT_ONCE = 16


@dataclass(frozen=True)
class Rating:
    fluency: float
    """The mean log-probability of the ending's tokens, with no context."""
    relevance: float
    """log p(ending | context) - log p(ending)."""


class LanguageJudge:
    def __init__(self, name: str) -> None:
        from storyray.pretrained.loading import CAUSAL, load_model, load_tokenizer

        self.name, self._tokenizer = name, load_tokenizer(name)
        self._model = load_model(name, CAUSAL).to(Hardware.detect().device)
        opening = self._tokenizer.bos_token_id
        self._opening = self._tokenizer.eos_token_id if opening is None else opening
        if self._opening is None or not self._keeps_endings_apart():
            raise StoryrayError(
                f"{name} cannot be the judge, which must be a causal language model that takes "
                "an attention mask and positions, as the Llama and GPT-2 families do."
            )

    def rate(self, context: Sequence[str], endings: Iterable[str]) -> dict[str, Rating]:
        story, texts = self._encode(" ".join(context))[-_CONTEXT_TOKENS:], sorted(set(endings))
        ratings = {}
        for start in range(0, len(texts), _ENDINGS_AT_ONCE):
            part = texts[start : start + _ENDINGS_AT_ONCE]
            # In a story an ending follows a space. Bytes that form no text can leave it empty.
            after = [self._encode(f" {text}")[:_ENDING_TOKENS] for text in part]
            alone = [self._encode(text or " ")[:_ENDING_TOKENS] for text in part]
            totals = self._log_probs(story, after, alone)
            for place, text in enumerate(part):
                given, bare = totals[place], totals[len(part) + place]
                ratings[text] = Rating(bare / len(alone[place]), given - bare)
        return ratings

    def _encode(self, text: str) -> list[int]:
        encoded = self._tokenizer(text, add_special_tokens=False, split_special_tokens=True)
        return list(encoded["input_ids"])

    def _log_probs(
        self, story: list[int], after: Sequence[list[int]], alone: Sequence[list[int]]
    ) -> list[float]:
        """Of each ending in `after` the story, and then of each one `alone`.

        All go in one row behind the story, which is read once, and a mask keeps them apart.
        """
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
        targets = torch.tensor([token for ending in every for token in ending], device=device)
        chosen = logits.log_softmax(1).gather(1, targets[:, None])
        return [float(part.sum()) for part in chosen.split(list(map(len, every)))]

    def _keeps_endings_apart(self) -> bool:
        """A model that ignored the mask or the positions would give wrong figures, and no error."""
        story, ending = self._encode("She lost her cat."), self._encode(" Then it came home.")
        plain = torch.tensor([[self._opening, *ending]], device=self._model.device)
        logits = self._model(input_ids=plain).logits[0, :-1]
        expected = float(logits.log_softmax(1).gather(1, plain[0, 1:, None]).sum())
        try:
            return abs(self._log_probs(story, [ending], [ending])[1] - expected) < 0.01
        except (RuntimeError, TypeError, ValueError):
            return False
