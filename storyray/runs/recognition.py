"""Tells a run from any other folder, with imports light enough for a host that has only torch."""

from storyray.config.formats import FORMAT
from storyray.errors import StoryrayError
from storyray.runs.files import read_json
from storyray.storage import StoragePath


def require_run(path: StoragePath) -> None:
    if not (path / "run.json").is_file():
        raise StoryrayError(f"{path} is not a run: it has no run.json. Give the --out of `train`.")
    run_format = read_json(path / "run.json").get("format")
    if run_format not in range(1, FORMAT + 1):
        raise StoryrayError(
            f"{path} has format {run_format}, and this storyray reads up to format {FORMAT}. "
            "Upgrade storyray."
        )
