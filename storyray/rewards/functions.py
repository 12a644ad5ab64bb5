"""The user's own rewards, for either system: functions, classifiers and reward models."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from storyray.config.rewards import EndingReward, Reward
from storyray.errors import StoryrayError
from storyray.models.hardware import Hardware
from storyray.rewards.models import RewardFunction, load_reward_model
from storyray.rewards.process import FunctionProcess, closing_functions

_PROBES = {
    "Mia had lost her cat.": "She found her cat at last.",
    "Tom left the farm.": "He never went back there, and nobody ever asked him why.",
}


class RewardFunctions:
    """Scores endings. Each reward loads on first use, so that its errors reach that caller.

    It runs whatever function `rewards` name. `folders` says where to import a function from, if not
    from the working folder.
    """

    def __init__(
        self,
        rewards: Mapping[str, Reward],
        hardware: Hardware | None = None,
        folders: Mapping[str, Path] = {},
    ) -> None:
        self.rewards, self._folders = rewards, folders
        self._hardware = hardware or Hardware.detect("cpu", "float32")
        self._loaded: dict[str, RewardFunction] = {}

    def score(self, name: str, contexts: Sequence[str], endings: Sequence[str]) -> Tensor:
        """Returns the unweighted score of each ending. A narrative has an empty context."""
        reward = self.rewards[name]
        try:
            if name not in self._loaded:
                self._loaded[name] = self._load(reward)
            scores = torch.tensor(self._loaded[name](contexts, endings))
            if not scores.isfinite().all():
                raise StoryrayError("It gave a score that is not finite.")
        except StoryrayError as error:
            self._loaded.pop(name, None)
            raise StoryrayError(f"The reward '{name}' ({reward.source}) failed. {error}") from None
        return scores

    def smoke_test(self) -> None:
        """Calls each reward once, so that a mistake shows now and not after pre-training."""
        with closing_functions():
            for name in self.rewards:
                self.score(name, list(_PROBES), list(_PROBES.values()))
                del self._loaded[name]

    def _load(self, reward: Reward) -> RewardFunction:
        if isinstance(reward, EndingReward) and reward.model is not None:
            return load_reward_model(reward.model, self._hardware)
        score_texts = self._load_for_texts(reward)
        if isinstance(reward, EndingReward) and reward.reads == "story":
            return lambda *parts: score_texts(list(map(" ".join, zip(*parts, strict=True))))
        return lambda contexts, endings: score_texts(endings)

    def _load_for_texts(self, reward: Reward) -> Callable[[Sequence[str]], list[float]]:
        if reward.function is not None:
            folder = self._folders.get(reward.function)
            return FunctionProcess(reward.function, reward.timeout, folder)
        from storyray.models.huggingface.text_models import Classifier

        assert reward.classifier is not None
        return Classifier(reward.classifier, reward.label, self._hardware.device)
