"""A learned reward: a small head on the hidden states of a frozen language model."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from storyray.errors import StoryrayError
from storyray.models.hardware import Hardware
from storyray.models.weights import weights_digest
from storyray.rewards.repetition import repetition_features
from storyray.runs.files import loading_tensors, write_tensors

BUNDLED = {"quality": Path(__file__).parent / "quality"}
DEFAULT_BASE = "HuggingFaceTB/SmolLM2-135M"

_FILE = "reward.safetensors"


def is_learned(folder: str | Path) -> bool:
    return (Path(folder) / _FILE).is_file()


class Features:
    """Describes an ending by the model's hidden states at its tokens, and by what it repeats."""

    def __init__(self, base: str, layers: Sequence[int], hardware: Hardware) -> None:
        from storyray.models.huggingface.reader import EndingReader

        self.base, self.layers = base, list(layers)
        self._reader = EndingReader(base, hardware, depth=max(layers))
        self.digest = weights_digest(self._reader.model.parameters()).hex()

    def __call__(self, context: str, endings: Sequence[str]) -> Tensor:
        """Returns one row for each ending."""
        reader, rows = self._reader, []
        # Rated endings close with punctuation, so the head knows nothing of a last token that is a
        # word. A policy would find the words that it happens to overrate there, and stop on them.
        closed = (f"{ending}." if ending[-1:].isalnum() else ending for ending in endings)
        tokens = list(map(reader.encode_ending, closed))
        for states in reader.hidden_states(reader.encode_context(context), tokens, self.layers):
            states = F.rms_norm(states, states.shape[-1:])
            rows.append(torch.cat([states.mean(0), states[-1]]).flatten())
        counts = torch.tensor(repetition_features(context, endings))
        return torch.cat([torch.stack(rows), counts], dim=1)


class LearnedReward:
    """Predicts the rating of an ending, given its context."""

    def __init__(self, features: Features, head: Mapping[str, Tensor]) -> None:
        self.features, self.head = features, head

    @classmethod
    def load(cls, folder: str | Path, hardware: Hardware) -> Self:
        with loading_tensors(Path(folder) / _FILE) as (head, notes):
            base, layers, digest = notes["base"], notes["layers"], notes["digest"]
        features = Features(base, layers, hardware)
        if features.digest != digest:
            raise StoryrayError(
                f"{base} has other weights than when this reward was fitted. Fit it again."
            )
        return cls(features, head)

    def save(self, folder: Path) -> None:
        features = self.features
        notes = {"base": features.base, "layers": features.layers, "digest": features.digest}
        write_tensors(folder / _FILE, self.head, notes | {"format": 1})

    def __call__(self, contexts: Sequence[str], endings: Sequence[str]) -> list[float]:
        scores = torch.empty(len(endings))
        for context, rows in by_context(contexts):
            features = self.features(context, [endings[row] for row in rows])
            scores[rows] = predict(self.head, features)
        return scores.tolist()


def predict(head: Mapping[str, Tensor], features: Tensor) -> Tensor:
    """Applies a head to features [N, F]: a linear term, and a hidden layer where it has one."""
    scores = features @ head["weight"] + head["bias"]
    if "hidden" not in head:
        return scores
    return scores + F.gelu(F.linear(features, head["hidden"], head["hidden_bias"])) @ head["output"]


def by_context(contexts: Sequence[str]) -> Iterator[tuple[str, list[Any]]]:
    """Yields each distinct context with the indices at which it occurs."""
    rows = defaultdict(list)
    for row, context in enumerate(contexts):
        rows[context].append(row)
    yield from rows.items()
