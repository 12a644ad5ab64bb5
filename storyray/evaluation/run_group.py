"""Decides which runs are seeds or controls of one experiment, and so may be pooled."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

from storyray.config.loading import flatten
from storyray.config.settings import is_operational
from storyray.runs.run import Run

_MAY_DIFFER = ("seed", "adversarial.shuffle_rewards", "precision")


R = TypeVar("R", bound=Run[Any, Any])
E = TypeVar("E", bound=Any)  # an evaluation, which has `conditions`


def setup_of(run: Run[Any, Any]) -> dict[str, Any]:
    """Returns the data and settings that runs must share to be pooled."""
    data = {"their stories": run.record["data"]["sha256"], "their split": run.data_rules}
    return data | {
        key: value
        for key, value in flatten(run.settings).items()
        if not (key in _MAY_DIFFER or is_operational(key))
    }


@dataclass(frozen=True)
class RunGroup(Generic[R, E]):
    """Runs of one set-up, with their evaluations under the same conditions."""

    runs: list[R]
    evaluations: list[E]

    @classmethod
    def group(cls, runs: Sequence[R], evaluations: Sequence[E]) -> list[Self]:
        """Makes one group for each set-up. A copy of a run is not another seed, and counts once."""
        groups: dict[str, dict[tuple[int, str], tuple[R, E]]] = {}
        for run, evaluation in zip(runs, evaluations, strict=True):
            members = groups.setdefault(repr((setup_of(run), evaluation.conditions)), {})
            members.setdefault((run.settings.seed, cls.role(run, evaluation)), (run, evaluation))
        return [
            cls([run for run, _ in pairs], [evaluation for _, evaluation in pairs])
            for pairs in map(dict.values, groups.values())
        ]

    @staticmethod
    def role(run: R, evaluation: E) -> str:
        """Tells apart runs of one seed that are not copies, such as a run and its control."""
        return ""
