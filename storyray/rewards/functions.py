"""The rewards of a user's own, for either system. Only training may make one of these."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from storyray.config.rewards import Reward
from storyray.errors import StoryrayError
from storyray.rewards.process import FunctionProcess, closing_functions

RewardFunction = Callable[[Sequence[str]], list[float]]

_TRIAL = ["She found her cat at last.", "He never went back there, and nobody ever asked him why."]


class RewardFunctions:
    """Each reward is loaded when it is first asked, so its errors reach whoever asked."""

    def __init__(self, rewards: Mapping[str, Reward], device: torch.device | str = "cpu") -> None:
        self.rewards, self._device = rewards, torch.device(device)
        self._loaded: dict[str, RewardFunction] = {}

    def score(self, name: str, texts: Sequence[str]) -> Tensor:
        """[texts], before the reward's weight."""
        reward = self.rewards[name]
        try:
            if name not in self._loaded:
                self._loaded[name] = self._load(reward)
            scores = torch.tensor(self._loaded[name](texts))
            if not scores.isfinite().all():
                raise StoryrayError("It gave a score that is not finite.")
        except StoryrayError as error:
            self._loaded.pop(name, None)
            source = reward.function or reward.classifier
            raise StoryrayError(f"The reward '{name}' ({source}) failed. {error}") from None
        return scores

    def smoke_test(self) -> None:
        """So that a mistake shows now, and not after hours of pre-training."""
        with closing_functions():
            for name in self.rewards:
                self.score(name, _TRIAL)
                del self._loaded[name]

    def _load(self, reward: Reward) -> RewardFunction:
        if reward.function is not None:
            return FunctionProcess(reward.function, reward.timeout)
        from storyray.models.huggingface.text_models import Classifier

        assert reward.classifier is not None
        return Classifier(reward.classifier, reward.label, self._device)
