"""`storyray reward fit`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from storyray.api.study import rated_endings
from storyray.config.section import model_name
from storyray.rewards import fitting
from storyray.rewards.learned import DEFAULT_BASE
from storyray.rewards.rating_files import read_ratings
from storyray.rewards.ratings import RatedEnding
from storyray.runs.output_folder import filling, require_empty_folder


def fit_reward(
    ratings: str | Path | Iterable[str | Path], out: str | Path, *, base: str | None = None
) -> dict[str, Any]:
    """Learns a reward into the new folder `out`, and returns its agreement on held-out stories.

    Each of `ratings` is a study, or a file or folder of records with a `context`, an `ending` and a
    `rating`. `base` is the causal language model that the reward reads stories with.
    """
    folder = require_empty_folder(out)
    sources = [ratings] if isinstance(ratings, str | Path) else ratings
    rated = [rating for source in sources for rating in _read(source)]
    with filling(folder) as partial:  # first, so that an unwritable folder wastes no work
        reward, report = fitting.fit_reward(rated, model_name(base) or DEFAULT_BASE)
        reward.save(partial)
    return report


def _read(source: str | Path) -> Iterable[RatedEnding]:
    is_study = ((path := Path(source).expanduser()) / "key.json").is_file()
    return rated_endings(path) if is_study else read_ratings(str(source))
