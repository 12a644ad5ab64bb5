"""Finds the model that a reward's settings name, and tells whether its weights have changed."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from storyray.config.rewards import Reward
from storyray.models.hardware import Hardware
from storyray.rewards.learned import BUNDLED, LearnedReward, is_learned

RewardFunction = Callable[[Sequence[str], Sequence[str]], list[float]]
"""Takes parallel lists of contexts and endings, and returns a score for each pair."""


def load_reward_model(name: str, hardware: Hardware) -> RewardFunction:
    """Loads a bundled reward, a folder from `reward fit`, or a Hugging Face reward model."""
    if name in BUNDLED or is_learned(name):
        return LearnedReward.load(BUNDLED.get(name, name), hardware)
    from storyray.models.huggingface.text_models import RewardModel

    return RewardModel(name, hardware.device)


def model_folders(rewards: Mapping[str, Reward]) -> dict[str, Path]:
    """Returns the folder of each reward whose model is in one of the user's own."""
    paths = {name: Path(each.source) for name, each in rewards.items() if not each.function}
    return {name: path for name, path in paths.items() if path.is_absolute() and path.is_dir()}


def model_digests(rewards: Mapping[str, Reward]) -> dict[str, str]:
    """Returns a SHA-256 of the weights of each reward that is bundled or in a folder."""
    bundled = {
        name: BUNDLED[each.source] for name, each in rewards.items() if each.source in BUNDLED
    }
    return {name: _digest(folder) for name, folder in (bundled | model_folders(rewards)).items()}


def describe_changed_weights(before: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    """Compares two results of `model_digests`. A folder that is absent has not changed."""
    changed = [repr(name) for name in before if now.get(name, before[name]) != before[name]]
    if not changed:
        return None
    return (
        f"was begun with other weights for the reward {' and '.join(changed)}. Put those back to "
        "resume it, or use another --out (with --from to reuse its models)."
    )


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for file in sorted(folder.glob("[!.]*.safetensors")):
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()
