"""Checks the settings, the machine and the models for `train` and `tune`, before Ray starts.

The data is checked later, when the run folder is opened.
"""

from pathlib import Path

from storyray.config.limits import LIMITS, check_limits
from storyray.distributed.address import starts_private_ray
from storyray.distributed.cluster.preflight import (
    check_buffers_fit,
    check_roles_fit,
    check_trial_fits,
)
from storyray.endings.run import EndingRun
from storyray.endings.settings import EndingSettings
from storyray.narrative.features import load_parser
from storyray.narrative.settings import NarrativeSettings
from storyray.rewards.functions import RewardFunctions
from storyray.rewards.trust import remember_functions
from storyray.storage import StoragePath
from storyray.systems.recipes import AnySettings
from storyray.systems.replacing import is_free
from storyray.tuning.sweep import Sweep

_SIZE_KEYS = rf".*\.({'|'.join(LIMITS)}|rollouts|credit|replay|width|state|max_events)"
_MODEL_KEYS = r".*\.(pretrained|lora_rank|encoder|features|max_\w+_tokens)"
_REWARD_KEYS = r"rewards\..*\.(function|classifier|label|model)"


def check_run(
    settings: AnySettings, out: StoragePath, address: str | None, reuse: str | Path | None = None
) -> None:
    """Raises if a run with `settings` could never train."""
    has_trained = not is_free(out)
    check_limits(settings, has_trained)
    if private := starts_private_ray(address):
        check_roles_fit(settings)
    if private or isinstance(settings, NarrativeSettings):  # its replay buffer is local
        check_buffers_fit(settings)
    _check_rewards(settings)
    if not has_trained:  # a fully tuned run resumes without its base model
        _check_models(settings, reuse)


def check_sweep(
    sweep: Sweep, out: StoragePath, address: str | None, reuse: str | Path | None = None
) -> None:
    """Raises if the shared pre-training, or any trial of `sweep`, could never train."""
    has_trained, private = not is_free(out), starts_private_ray(address)
    for settings in sweep.variants(_SIZE_KEYS):
        check_limits(settings, has_trained)
        if private:
            check_buffers_fit(settings)
    if private:
        check_roles_fit(sweep.base)
        check_trial_fits(sweep.config.trial.cpus, sweep.config.trial.gpus or 0)
    for settings in sweep.variants(_REWARD_KEYS):
        _check_rewards(settings)
    for settings in sweep.variants(_MODEL_KEYS):
        if not has_trained:
            _check_models(settings, reuse)
        if isinstance(settings, NarrativeSettings) and settings.skipgram.features == "dependencies":
            load_parser()


def _check_rewards(settings: AnySettings) -> None:
    RewardFunctions(settings.own_rewards).smoke_test()
    remember_functions(settings.own_rewards)


def _check_models(settings: AnySettings, reuse: str | Path | None) -> None:
    if isinstance(settings, EndingSettings) and (
        settings.generator.pretrained or settings.discriminator.encoder
    ):
        from storyray.endings.model_checks import check_models

        check_models(
            settings, skip=() if reuse is None else EndingRun.open(reuse).models_held_whole
        )
