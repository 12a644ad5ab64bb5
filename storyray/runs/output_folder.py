"""Fills a new output folder, in such a way that a failure leaves it free for another try."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from storyray.errors import StoryrayError
from storyray.storage import RemotePath, locate, writing

_SCRATCH = ".storyray-partial"


def require_empty_folder(path: str | Path, why: str = "") -> Path:
    """Returns the folder for output that must overwrite nothing. It need not exist yet."""
    folder = locate(path)
    if isinstance(folder, RemotePath):
        raise StoryrayError(f"{folder} is in a bucket. Give a folder on this machine.")
    if folder.is_file() or any(file.name != _SCRATCH for file in folder.glob("*")):
        raise StoryrayError(f"{folder} is not empty{why}. Choose another folder.")
    return folder


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yields a scratch folder, whose contents move into the empty `folder` on success."""
    scratch, existed = folder / _SCRATCH, folder.exists()
    shutil.rmtree(scratch, ignore_errors=True)  # left by a process that was killed
    try:
        with writing(folder):
            scratch.mkdir(parents=True)
            yield scratch
            for file in list(scratch.iterdir()):
                file.rename(folder / file.name)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        if not existed:
            with suppress(OSError):  # it has been filled
                folder.rmdir()
