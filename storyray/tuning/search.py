"""Which settings each trial gets: a function of its number and of the trials before it."""

from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from storyray.models.randomness import derive_seed
from storyray.tuning.store import Trial
from storyray.tuning.sweep import Range, Sweep

_RANDOM_AT_FIRST = 5


def suggest(sweep: Sweep, number: int, earlier: Sequence[Trial]) -> dict[str, Any]:
    if sweep.config.search == "grid":
        return sweep.grid_point(number)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    seed, space = derive_seed(sweep.base.seed, "search", number) % 2**32, _distributions(sweep)
    if sweep.config.search == "random":
        return dict(
            optuna.create_study(sampler=optuna.samplers.RandomSampler(seed)).ask(space).params
        )
    sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_AT_FIRST, seed=seed)
    study = optuna.create_study(sampler=sampler, direction="maximize")
    ended = [trial for trial in earlier if trial.status != "unfinished"]
    objectives = {trial.number: sweep.sign * trial.score.value for trial in ended if trial.score}
    for trial in ended if objectives else ():
        objective = objectives.get(
            trial.number, min(objectives.values())
        )  # a failure is as bad as the worst
        study.add_trial(
            optuna.create_trial(params=trial.values, distributions=space, value=objective)
        )
    return dict(study.ask(space).params)


def _distributions(sweep: Sweep) -> dict[str, BaseDistribution]:
    def one(key: str, options: list[Any] | Range) -> BaseDistribution:
        if not isinstance(options, Range):
            return CategoricalDistribution(options)
        if sweep.is_whole(key):
            return IntDistribution(int(options.low), int(options.high), options.log)
        return FloatDistribution(options.low, options.high, options.log)

    return {key: one(key, options) for key, options in sweep.space.items()}
