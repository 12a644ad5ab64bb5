"""A sweep: a recipe, a space of settings to search, a metric and a budget."""

import itertools
import logging
import math
import random
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, get_args

from pydantic import Field, ValidationError, model_validator

from storyray.config import loading
from storyray.config.section import Section
from storyray.errors import StoryrayError
from storyray.storage import StoragePath, locate
from storyray.systems import recipes
from storyray.systems.recipes import AnySettings

SWEEPS = Path(__file__).parent / "sweeps"
MAX_TRIALS = 10_000

METRICS = {
    "endings": {"closeness": "max", "perplexity": "min"},
    "narrative": {"resemblance": "max", "return": "max"},
}
"""Validation figures that can rank trials, the default first."""

log = logging.getLogger(__name__)

_CHECKED_POINTS = 500
_HOLD_OUT = ("system", "data.held_out", "data.max_stories")
_INERT = (
    "resources.",
    "logging.",
    "decoding.beams",
    "decoding.length_penalty",
    "decoding.no_repeat",
)


class Range(Section):
    low: float
    high: float
    log: bool = False

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError("low must be below high, and above 0 when log is true")
        return self


class BudgetSettings(Section):
    trials: int | None = Field(None, ge=1, le=MAX_TRIALS)
    """Trials in all. By default, every point of a grid, or 16."""
    minutes: float | None = Field(None, gt=0)
    """For the trials, after the pre-training that all share. The same command goes on."""


class AshaSettings(Section):
    grace: float = Field(0.5, gt=0, le=1)
    """The share of the last phase that every trial gets. With 1, none is stopped early."""
    reduction: float = Field(2, gt=1)
    """One trial in this many goes on there, and again each time this many times as far on."""


class TrialSettings(Section):
    cpus: int = Field(1, ge=1)
    """Ray CPUs for each trial, and its torch threads."""
    gpus: float | None = Field(None, ge=0, le=1)
    """The share of a GPU for each. By default 1 for the ending generator, if there are any."""


class SweepSettings(Section):
    search: Literal["grid", "random", "optuna"] = "grid"
    """Every combination; independent draws; or Optuna's TPE, which learns from earlier trials."""
    metric: str | None = None
    """closeness or perplexity for endings, resemblance or return for narratives; or reward/NAME."""
    budget: BudgetSettings = BudgetSettings()
    asha: AshaSettings = AshaSettings()
    trial: TrialSettings = TrialSettings()


Space = Mapping[str, list[Any] | Range]


@dataclass(frozen=True)
class Sweep:
    base: AnySettings
    space: Space
    config: SweepSettings

    @property
    def metric(self) -> str:
        return (self.config.metric or next(iter(METRICS[self.base.system]))).removeprefix(
            "validation/"
        )

    @property
    def sign(self) -> int:
        """Times the metric, higher is better."""
        return 1 if self._metrics[self.metric] == "max" else -1

    @property
    def _metrics(self) -> dict[str, str]:
        """A reward of the user's own is the same for every trial, whatever its weight."""
        rewards = self.base.own_rewards.items()
        own = {f"reward/{name}": "min" if each.weight < 0 else "max" for name, each in rewards}
        return METRICS[self.base.system] | own

    @property
    def trials(self) -> int:
        if self.config.search != "grid":
            return self.config.budget.trials or 16
        points = math.prod(map(len, self._corners))
        return min(points, self.config.budget.trials or points)

    def grid_point(self, number: int) -> dict[str, Any]:
        return next(itertools.islice(self._every_corner(), number, None))

    def is_whole(self, key: str) -> bool:
        return int in _kinds(self.base, key)

    def settings(self, values: Mapping[str, Any]) -> AnySettings:
        return loading.replace(self.base, values)

    def swept_by(self, phase: str) -> list[str]:
        """The keys of the space that shape `phase` or one before it."""
        phases = self.base.PHASES

        def first_shaped(key: str) -> int:
            if key in ("seed", "precision"):
                return 0
            shaped = (n for n, prefixes in enumerate(phases.values()) if key.startswith(prefixes))
            return next(shaped, len(phases) - 1)

        return [key for key in self.space if first_shaped(key) <= list(phases).index(phase)]

    def check(self) -> None:
        """Refuses whatever would fail in a trial, or make trials unfit to compare."""
        allowed = self._metrics
        if self.metric not in allowed:
            raise StoryrayError(
                f"metric={self.metric} cannot rank trials. Choose {' or '.join(allowed)}. Each "
                "trial has its own discriminator and reward, and nonsense is diverse."
            )
        for key, options in self.space.items():
            self._check_key(key, options)
        points = math.prod(map(len, self._corners))
        if self.config.search == "grid" and points > MAX_TRIALS:
            raise StoryrayError(f"The grid has {points} points, and the limit is {MAX_TRIALS}.")
        if self.config.search == "grid" and self.trials < points:
            log.warning(f"budget.trials covers the first {self.trials} of {points} grid points.")
        rng = random.Random(0)
        sampled = (
            {key: rng.choice(each) for key, each in zip(self.space, self._corners, strict=True)}
            for _ in range(_CHECKED_POINTS)
        )
        used: set[str] = set()
        for values in self._every_corner() if points <= _CHECKED_POINTS else sampled:
            try:
                unused = self.settings(values).unused
            except StoryrayError as error:
                raise StoryrayError(
                    f"The space includes {format_values(values)}:\n{error}"
                ) from None
            used |= self.space.keys() - unused.keys()
        if idle := [key for key in self.space if key not in used]:
            raise StoryrayError(f"{idle[0]} would change no trial, since {unused[idle[0]]}.")

    def _check_key(self, key: str, options: list[Any] | Range) -> None:
        if key in _HOLD_OUT:
            raise StoryrayError(
                f"{key} cannot be swept: trials must be scored on the same stories."
            )
        if self.metric == "return" and key.startswith(("reward", "story.", "skipgram.")):
            raise StoryrayError(f"{key} changes what a return is worth. Use metric=resemblance.")
        scored = f"rewards.{self.metric.removeprefix('reward/')}."
        if key.startswith(scored) and key != f"{scored}weight":
            raise StoryrayError(f"{key} changes what {self.metric} measures. Use another metric.")
        if key.startswith(_INERT):
            log.warning(f"{key} has no effect on a trial's {self.metric}.")
        if not isinstance(options, Range):
            return
        if self.config.search == "grid":
            raise StoryrayError(f"A grid needs a list for {key}. Or set search=random or optuna.")
        if not {int, float} & set(_kinds(self.base, key)):
            raise StoryrayError(f"{key} is not a number, so it needs a list and not a range.")

    @property
    def _corners(self) -> list[list[Any]]:
        spaces = self.space.values()
        return [[each.low, each.high] if isinstance(each, Range) else each for each in spaces]

    def _every_corner(self) -> Iterator[dict[str, Any]]:
        for point in itertools.product(*self._corners):
            yield dict(zip(self.space, point, strict=True))


def format_values(values: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={format_value(value)}" for key, value in values.items())


def format_value(value: Any) -> str:
    if isinstance(value, bool) or value is None:
        return {True: "true", False: "false", None: "null"}[value]
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def load_sweep(sweep: str | StoragePath, overrides: Iterable[str] = ()) -> Sweep:
    """An override is of the sweep's own settings, or else of its recipe's."""
    path, document = loading.read_document(str(sweep), None, SWEEPS, "sweep")
    source = f"{path}: "
    recipe, folder = document.pop("recipe", None), path.parent
    fixed, space = (document.pop(part, None) or {} for part in ("settings", "space"))
    if not isinstance(fixed, dict) or not isinstance(space, dict):
        raise StoryrayError(f"{source}settings and space must each map settings to values.")
    own = loading.flatten_values(SweepSettings, document, source)
    given: list[loading.Layer] = []
    for key, value in map(loading.parse_override, overrides):
        if key == "recipe":
            recipe, folder = value, locate(".")
        elif key.partition(".")[0] in SweepSettings.model_fields:
            own |= loading.flatten_values(SweepSettings, {key: value})
        else:
            given.append(("", {key: value}))
    if recipe is None or not space:
        raise StoryrayError(f"{source}a sweep needs a recipe and a space. Is this a recipe?")
    base = recipes.merge([*recipes.read_recipe(str(recipe), folder), (source, fixed), *given])

    spaces = loading.flatten_values(
        type(base), space, f"{source}in space: ", systems=recipes.SYSTEMS
    )
    for key in (key for _, each in given for key in loading.flatten_values(type(base), each)):
        if spaces.pop(key, None) is not None:
            log.info(f"{key} is fixed on the command line, so it is not swept.")
    if not spaces:
        raise StoryrayError("Nothing is left to sweep. `train` runs one set of settings.")
    options = {key: _options(key, each, source) for key, each in spaces.items()}
    loaded = Sweep(base, options, loading.build(SweepSettings, own))
    loaded.check()
    return loaded


def _options(key: str, given: Any, source: str) -> list[Any] | Range:
    if isinstance(given, list) and given:
        if any(value in given[:place] for place, value in enumerate(given)):
            raise StoryrayError(f"{source}the list for {key} has a value twice.")
        return given
    try:
        return Range.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        detail = " ".join([*map(str, problem["loc"]), problem["msg"].removeprefix("Value error, ")])
        raise StoryrayError(
            f"{source}{key} needs a list of values, or a range such as "
            f"{{low: 0.001, high: 0.1, log: true}}"
            + (f": {detail}." if isinstance(given, dict) else ".")
        ) from None


def _kinds(settings: AnySettings, key: str) -> tuple[Any, ...]:
    kind = dict(loading.declared_fields(type(settings)))[loading.as_declared(key)].annotation
    return get_args(kind) or (kind,)
