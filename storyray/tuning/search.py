"""Chooses each trial's settings, from its number and the results of earlier trials."""

from collections.abc import Sequence
from typing import Any

import optuna
from optuna import distributions

from storyray.models.randomness import derive_seed
from storyray.tuning.store import Trial
from storyray.tuning.sweep import Range, Sweep

_STARTUP_TRIALS = 5


def suggest(sweep: Sweep, number: int, earlier: Sequence[Trial]) -> dict[str, Any]:
    if sweep.config.search == "grid":
        return sweep.grid_point(number)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    seed = derive_seed(sweep.base.seed, "search", number) % 2**32
    space = {key: _distribution(sweep, key) for key in sweep.space}
    if sweep.config.search == "random":
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
        return dict(study.ask(space).params)
    sampler = optuna.samplers.TPESampler(n_startup_trials=_STARTUP_TRIALS, seed=seed)
    study = optuna.create_study(sampler=sampler, direction="maximize")
    ended = [trial for trial in earlier if trial.status != "unfinished"]
    objectives = {t.number: sweep.sign * t.score.value for t in ended if t.score and t.score.sound}
    for trial in ended if objectives else ():
        # A trial that failed or collapsed ties with the worst.
        value = objectives.get(trial.number, min(objectives.values()))
        study.add_trial(optuna.create_trial(params=trial.values, distributions=space, value=value))
    return dict(study.ask(space).params)


def _distribution(sweep: Sweep, key: str) -> distributions.BaseDistribution:
    if not isinstance(options := sweep.space[key], Range):
        return distributions.CategoricalDistribution(options)
    if sweep.is_integer(key):
        return distributions.IntDistribution(int(options.low), int(options.high), options.log)
    return distributions.FloatDistribution(options.low, options.high, options.log)
