"""A sweep's folder. Its JSON record of each trial is all that resuming needs."""

import io
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from pydantic import TypeAdapter

from storyray.config.formats import FORMAT
from storyray.config.loading import fill_in, flatten
from storyray.config.settings import is_operational
from storyray.data.preparation import SavedStories, Stories, load_stories
from storyray.data.sources import Data
from storyray.errors import StoryrayError
from storyray.rewards.models import describe_changed_weights, model_digests
from storyray.runs.files import read_json, read_text, write_atomically, write_json
from storyray.runs.lock import is_vacant, locked
from storyray.runs.run import Run
from storyray.runs.versions import Versions
from storyray.storage import StoragePath
from storyray.systems.opening import describe_changes, new_versions
from storyray.systems.recipes import SYSTEMS
from storyray.systems.replacing import FolderMismatch, clear_folder, is_replaceable
from storyray.tuning.sweep import Range, Sweep, SweepSettings

log = logging.getLogger(__name__)

_UNSOUND = -1e30  # finite, since ASHA interpolates between scores


@dataclass(frozen=True)
class Score:
    """The sweep's metric at a step of the last phase."""

    step: int
    steps: int
    value: float
    margin: float | None
    """Half of its 95% interval over the validation stories."""
    stories: int | None = None
    """How many validation stories there are. Format 1 did not record it."""
    sound: bool = True
    """Whether the model had no problem, such as a collapse, that keeps a run from saving it."""

    def objective(self, sign: int) -> float:
        """Returns the score with higher as better. An unsound model is below every sound one."""
        return sign * self.value if self.sound else _UNSOUND


@dataclass
class Trial:
    """The stored record of one trial."""

    number: int
    values: dict[str, Any]
    status: Literal["unfinished", "finished", "stopped", "reverted", "failed"] = "unfinished"
    """A `reverted` trial finished, but did no better than the model that it began with."""
    curve: list[Score] = field(default_factory=list)
    kept: Score | None = None
    """The score of the model that a finished or reverted trial kept."""
    seconds: float = 0.0
    error: str | None = None
    start: Score | None = None
    """The score of the pre-trained model that it began with. Format 1 did not record it."""

    @property
    def score(self) -> Score | None:
        if self.status in ("reverted", "failed"):
            return self.kept
        return self.kept or (self.curve[-1] if self.curve else None)


@dataclass(frozen=True)
class SweepStore:
    folder: StoragePath

    @property
    def stories(self) -> SavedStories:
        """A copy of the data, since trials run on nodes that may not see the user's files."""
        return SavedStories(self.folder / "data" / "stories.parquet")

    @property
    def versions(self) -> Versions:
        """The versions that the sweep began with, which all its runs share."""
        return Versions.of(read_json(self.folder / "sweep.json"))

    def run_of(self, number: int) -> StoragePath:
        return self.folder / "trials" / f"{number:03d}"

    def trials(self) -> list[Trial]:
        files = (self.folder / "trials").glob("[0-9]*.json")
        trials = (TypeAdapter(Trial).validate_json(read_text(file)) for file in files)
        return sorted(trials, key=lambda trial: trial.number)

    def record(self, trial: Trial) -> None:
        content = TypeAdapter(Trial).dump_json(trial, indent=1)
        write_atomically(self.folder / "trials" / f"{trial.number:03d}.json", content)

    @contextmanager
    def open_for_training(
        self, sweep: Sweep, data: Data, source: Run[Any, Any] | None = None
    ) -> Iterator[None]:
        """Holds the folder for this sweep. One that differs and has trained nothing is replaced."""
        with ExitStack() as stack:
            try:
                self._start(stack, sweep, data, source, replacing=False)
            except FolderMismatch:
                if not is_replaceable(self.folder, source):
                    raise
                self._start(stack, sweep, data, source, replacing=True)
            yield

    def would_replace(self, sweep: Sweep, data: Data, source: Run[Any, Any] | None) -> bool:
        """Whether `open_for_training` would replace the sweep that is in the folder."""
        if not is_replaceable(self.folder, source):
            return False
        earlier = read_json(self.folder / "sweep.json")
        try:
            with self._checked_stories(sweep, data, source, earlier):
                return False
        except FolderMismatch:
            return True

    def _start(
        self,
        stack: ExitStack,
        sweep: Sweep,
        data: Data,
        source: Run[Any, Any] | None,
        replacing: bool,
    ) -> None:
        """Checks or creates the folder, and leaves its lock on `stack`."""
        file = self.folder / "sweep.json"
        earlier = read_json(file) if file.exists() and not replacing else None
        if earlier is None and not (replacing or is_vacant(self.folder)):
            raise FolderMismatch(
                f"{self.folder} is not a sweep and is not empty. Choose another --out."
            )
        with self._checked_stories(sweep, data, source, earlier) as stories:
            log.info(stories.example)
            copy = None if earlier else _as_parquet(stories)
        stack.enter_context(locked(self.folder))
        if replacing:
            clear_folder(self.folder, source)
        if copy is not None:
            write_atomically(self.stories.path, copy)
            write_atomically(self.folder / "data" / ".rayignore", "*\n")
        data_record = {"source": stories.source, "sha256": stories.fingerprint}
        record = earlier or {"format": FORMAT, **asdict(new_versions(source))}
        record.setdefault("reward_models", _reward_digests(sweep))
        write_json(file, record | {"data": data_record, "sweep": _definition(sweep)})

    @contextmanager
    def _checked_stories(
        self,
        sweep: Sweep,
        data: Data,
        source: Run[Any, Any] | None,
        earlier: dict[str, Any] | None,
    ) -> Iterator[Stories]:
        """Loads the stories, and refuses a command that differs from the `earlier` record."""
        if earlier is not None:
            self._require_same(earlier, _definition(sweep))
            before = earlier.get("reward_models", {})
            if problem := describe_changed_weights(before, _reward_digests(sweep)):
                raise FolderMismatch(f"{self.folder} {problem}")
        versions = new_versions(source, None if earlier is None else Versions.of(earlier))
        with load_stories(data, sweep.base.data, versions.data_rules) as stories:
            if earlier is not None and earlier["data"]["sha256"] != stories.fingerprint:
                raise FolderMismatch(
                    f"{self.folder} was swept on other stories, from {earlier['data']['source']}."
                )
            yield stories

    def _require_same(self, earlier: dict[str, Any], now: dict[str, Any]) -> None:
        if earlier["format"] not in range(1, FORMAT + 1):
            raise StoryrayError(f"{self.folder} has format {earlier['format']}. Upgrade storyray.")
        before = earlier["sweep"]
        for cls in (SYSTEMS[before["system"]], SweepSettings):  # add the settings that are newer
            before = flatten(cls()) | fill_in(cls, before, earlier["format"])
        changed = describe_changes(before, now).items()
        if lines := [line for key, line in changed if not _is_free_to_change(key)]:
            raise FolderMismatch(
                "\n".join([f"{self.folder} holds another sweep:", *lines])
                + "\nUse its settings to resume it, or another --out."
            )


def _is_free_to_change(key: str) -> bool:
    return is_operational(key) or key.startswith(("budget.", "trial.", "asha."))


def _reward_digests(sweep: Sweep) -> dict[str, str]:
    """Returns the digests of the reward models that any trial can use, by their folders."""
    variants = sweep.variants(r"rewards\..*\.(classifier|model)")
    return model_digests({r.source: r for each in variants for r in each.own_rewards.values()})


def _definition(sweep: Sweep) -> dict[str, Any]:
    space = [
        [key, options.model_dump() if isinstance(options, Range) else options]
        for key, options in sweep.space.items()
    ]
    return flatten(sweep.base) | flatten(sweep.config) | {"metric": sweep.metric, "space": space}


def _as_parquet(stories: Stories) -> bytes:
    import pyarrow.parquet as pq

    pq.write_table(stories.table.data.table, content := io.BytesIO(), compression="zstd")
    return content.getvalue()
