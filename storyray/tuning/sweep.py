"""A sweep: a recipe, a space of settings to search, a metric and a budget."""

import itertools
import logging
import math
import random
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, get_args

from pydantic import Field, ValidationError, model_validator

from storyray.config import loading
from storyray.config.formats import FORMAT, bundled_folder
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
"""The validation metrics that can rank trials, with the default first."""

log = logging.getLogger(__name__)

_CHECKED_POINTS = 500
_HOLD_OUT = re.compile(r"system|data\.(?!max_\w+_tokens).+")
_NO_EFFECT = (
    "resources.",
    "logging.",
    "decoding.beams",
    "decoding.length_penalty",
    "decoding.no_repeat",
)


class Range(Section):
    """An interval to search, uniformly or on a log scale."""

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
    """The number of trials. By default it is every point of a grid, or 16 for other searches."""
    minutes: float | None = Field(None, gt=0)
    """A time limit for the trials, not counting shared pre-training. The same command resumes."""


class AshaSettings(Section):
    grace: float = Field(0.5, gt=0, le=1)
    """The fraction of the last phase that every trial runs. With 1, none is stopped early."""
    reduction: float = Field(2, gt=1)
    """ASHA keeps one trial in this many at each rung. Each rung is this many times further on."""


class TrialSettings(Section):
    cpus: int = Field(1, ge=1)
    """The CPUs for each trial, which is also its number of torch threads."""
    gpus: float | None = Field(None, ge=0, le=1)
    """The fraction of a GPU for each trial. By default 1 for endings, if the cluster has any."""


class SweepSettings(Section):
    search: Literal["grid", "random", "optuna"] = "grid"
    """`grid` tries every combination, `random` samples, and `optuna` learns from trials (TPE)."""
    metric: str | None = None
    """Ranks trials: closeness or perplexity (endings), resemblance or return, or reward/NAME."""
    budget: BudgetSettings = BudgetSettings()
    asha: AshaSettings = AshaSettings()
    trial: TrialSettings = TrialSettings()


Space = Mapping[str, list[Any] | Range]


@dataclass(frozen=True)
class Sweep:
    """A search over `space`, in which each trial is the `base` recipe with some values set."""

    base: AnySettings
    space: Space
    config: SweepSettings
    run_format: int = FORMAT
    """The format whose defaults, recipes and sweeps it was loaded with."""

    @property
    def metric(self) -> str:
        default = next(iter(METRICS[self.base.system]))
        return (self.config.metric or default).removeprefix("validation/")

    @property
    def sign(self) -> int:
        """1 if a higher metric is better, and -1 if a lower one is."""
        return 1 if self._metrics[self.metric] == "max" else -1

    @property
    def _metrics(self) -> dict[str, str]:
        """The direction of each allowed metric. A user's reward counts without its weight."""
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
        return next(itertools.islice(self._points(self._corners), number, None))

    def variants(self, keys: str) -> Iterator[AnySettings]:
        """Yields each combination of the values, or range ends, of the keys that match `keys`."""
        corners = [
            values if re.fullmatch(keys, key) else values[:1]
            for key, values in zip(self.space, self._corners, strict=True)
        ]
        return map(self.settings, self._points(corners))

    def is_integer(self, key: str) -> bool:
        return int in _types_of(self.base, key)

    def settings(self, values: Mapping[str, Any]) -> AnySettings:
        return loading.replace(self.base, values, self.run_format)

    def swept_by(self, phase: str) -> list[str]:
        """Returns the keys of the space that affect `phase` or an earlier phase."""
        phases = self.base.PHASES

        def first_affected(key: str) -> int:
            if key in ("seed", "precision"):
                return 0
            affected = (n for n, prefixes in enumerate(phases.values()) if key.startswith(prefixes))
            return next(affected, len(phases) - 1)

        return [key for key in self.space if first_affected(key) <= list(phases).index(phase)]

    def check(self) -> None:
        """Refuses whatever would fail in a trial, or make trials impossible to compare."""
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
        for values in self._points(self._corners) if points <= _CHECKED_POINTS else sampled:
            try:
                unused = self.settings(values).unused
            except StoryrayError as error:
                raise StoryrayError(
                    f"The space includes {format_values(values)}:\n{error}"
                ) from None
            used |= self.space.keys() - unused.keys()
        if ineffective := [key for key in self.space if key not in used]:
            raise StoryrayError(
                f"{ineffective[0]} would change no trial, since {unused[ineffective[0]]}."
            )

    def _check_key(self, key: str, options: list[Any] | Range) -> None:
        if _HOLD_OUT.fullmatch(key):
            raise StoryrayError(
                f"{key} cannot be swept: trials must be scored on the same stories."
            )
        if self.metric == "return" and key.startswith(("reward", "story.", "skipgram.")):
            raise StoryrayError(f"{key} changes what a return is worth. Use metric=resemblance.")
        scored = f"rewards.{self.metric.removeprefix('reward/')}."
        if key.startswith(scored) and key != f"{scored}weight":
            raise StoryrayError(f"{key} changes what {self.metric} measures. Use another metric.")
        if key.startswith(_NO_EFFECT):
            log.warning(f"{key} has no effect on a trial's {self.metric}.")
        if not isinstance(options, Range):
            return
        if self.config.search == "grid":
            raise StoryrayError(f"A grid needs a list for {key}. Or set search=random or optuna.")
        if not {int, float} & set(_types_of(self.base, key)):
            raise StoryrayError(f"{key} is not a number, so it needs a list and not a range.")

    @property
    def _corners(self) -> list[list[Any]]:
        """For each key, its listed values or the two ends of its range."""
        spaces = self.space.values()
        return [[each.low, each.high] if isinstance(each, Range) else each for each in spaces]

    def _points(self, corners: list[list[Any]]) -> Iterator[dict[str, Any]]:
        for point in itertools.product(*corners):
            yield dict(zip(self.space, point, strict=True))


def format_values(values: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={format_value(value)}" for key, value in values.items())


def format_value(value: Any) -> str:
    if isinstance(value, bool) or value is None:
        return {True: "true", False: "false", None: "null"}[value]
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def load_sweep(
    sweep: str | StoragePath, overrides: Iterable[str] = (), run_format: int = FORMAT
) -> Sweep:
    """Loads and checks a sweep. An override sets the sweep's own setting, or else its recipe's."""
    bundled = bundled_folder(SWEEPS, run_format)
    path, document = loading.read_document(str(sweep), None, bundled, "sweep")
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
    layers = [*recipes.read_recipe(str(recipe), run_format, folder), (source, fixed), *given]
    base = recipes.merge(layers, run_format)

    spaces = loading.flatten_values(
        type(base), space, f"{source}in space: ", systems=recipes.SYSTEMS
    )
    for key in (key for _, each in given for key in loading.flatten_values(type(base), each)):
        if spaces.pop(key, None) is not None:
            log.info(f"{key} is fixed on the command line, so it is not swept.")
    if not spaces:
        raise StoryrayError("Nothing is left to sweep. `train` runs one set of settings.")
    options = {key: _options(key, each, source) for key, each in spaces.items()}
    loaded = Sweep(base, options, loading.build(SweepSettings, own, run_format), run_format)
    loaded.check()
    return loaded


def _options(key: str, given: Any, source: str) -> list[Any] | Range:
    if isinstance(given, list) and given:
        if any(value in given[:index] for index, value in enumerate(given)):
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


def _types_of(settings: AnySettings, key: str) -> tuple[Any, ...]:
    kind = dict(loading.declared_fields(type(settings)))[loading.as_declared(key)].annotation
    return get_args(kind) or (kind,)
