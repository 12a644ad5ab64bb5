"""A run: one folder with its settings, data, metrics, checkpoints and models."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Self, TypeVar, cast

from storyray.config.formats import format_of
from storyray.config.loading import stored_settings, stored_values
from storyray.config.settings import Settings
from storyray.data.preparation import Stories
from storyray.errors import StoryrayError
from storyray.runs.checkpoints import Checkpoints
from storyray.runs.files import read_json, write_json
from storyray.runs.metrics import Metrics
from storyray.runs.recognition import require_run
from storyray.runs.versions import Versions
from storyray.storage import StoragePath, locate

S = TypeVar("S", bound=Settings)
TrainData = TypeVar("TrainData")
"""The stories in the form that a system trains on."""


def system_of(path: str | StoragePath) -> str:
    require_run(folder := locate(path))
    return str(stored_values(folder / "settings.yaml").get("system", "endings"))


@dataclass(frozen=True)
class Run(ABC, Generic[S, TrainData]):
    """A run folder. Each system has a subclass that adds its data and models."""

    path: StoragePath
    SYSTEM: ClassVar[str]
    SETTINGS: ClassVar[type[Settings]]

    @classmethod
    def at(cls, path: str | StoragePath) -> Self:
        """Returns the run at `path`, which need not exist yet."""
        return cls(locate(path))

    @classmethod
    def open(cls, path: str | StoragePath) -> Self:
        """Returns the run at `path`, having checked that it exists and is of this system."""
        if (found := system_of(path)) != cls.SYSTEM:
            raise StoryrayError(
                f"{locate(path)} is a run of the {found} system, and this needs one of the "
                f"{cls.SYSTEM} system."
            )
        return cls.at(path)

    @abstractmethod
    def prepare(self, stories: Stories, settings: S, source: Self | None) -> tuple[TrainData, S]:
        """Returns the training data, and the settings as fitted to it.

        A new run also stores what it keeps of the stories, or takes that from `source`.
        """

    @abstractmethod
    def held_out(self, split: str) -> list[list[str]]:
        """Returns the `validation` or `test` stories that are scored."""

    @abstractmethod
    def model_file(self, phase: str) -> StoragePath:
        """Returns the file of the model that `phase` produces."""

    @property
    def exists(self) -> bool:
        return (self.path / "run.json").exists()

    @property
    def record(self) -> dict[str, Any]:
        """The format, the versions of code and libraries, and the data's fingerprint."""
        return dict(read_json(self.path / "run.json"))

    @property
    def data_rules(self) -> int:
        """The version of the rules by which its data is read and split."""
        return Versions.of(self.record).data_rules

    @property
    def metric_version(self) -> int:
        """The version of the measure that chooses the model to keep."""
        return Versions.of(self.record).metric_version

    @property
    def reward_digests(self) -> dict[str, str]:
        """The SHA-256 of each reward model that was bundled or in a folder when the run began."""
        return dict(self.record.get("reward_models", {}))

    def require_not_export(self) -> Self:
        if self.record.get("export"):
            raise StoryrayError(
                f"{self.path} is an export, which can only write. Give the run that it came from."
            )
        return self

    @property
    def settings(self) -> S:
        run_format = format_of(self.path / "run.json")
        return cast(S, stored_settings(self.SETTINGS, self.path / "settings.yaml", run_format))

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.path / "checkpoints", list(self.SETTINGS.PHASES))

    @property
    def metrics(self) -> Metrics:
        return Metrics(self.path, list(self.SETTINGS.PHASES))

    @property
    def results(self) -> dict[str, dict[str, float]]:
        """Each finished phase's steps, seconds and metrics on the test stories."""
        return dict(read_json(self.results_file)) if self.results_file.exists() else {}

    @property
    def results_file(self) -> StoragePath:
        return self.path / "results.json"

    @property
    def evaluation_file(self) -> StoragePath:
        return self.path / "evaluation.json"

    def finish(self, phase: str, metrics: Mapping[str, float]) -> None:
        """Records `phase` as finished. Call it only after the phase's models are saved."""
        write_json(self.results_file, self.results | {phase: metrics})

    def unfinished_phases(self, settings: S | None = None, until: str | None = None) -> list[str]:
        """Returns the phases left to train, under `settings` or else the run's own."""
        done, wanted = self.results, settings or self.settings
        *_, last = wanted.PHASES
        if last in done and done[last]["steps"] < getattr(wanted, last).steps:
            del done[last]
        phases = list(wanted.PHASES)
        return [phase for phase in phases[: phases.index(until or last) + 1] if phase not in done]
