"""One process at a time in a folder. A dead process never leaves a lock to clear by hand."""

import _thread
import logging
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from storyray.errors import StoryrayError
from storyray.runs.files import write_atomically
from storyray.storage import RemotePath, StoragePath

log = logging.getLogger(__name__)

LOCK = ".storyray.lock"
_SIGNS_OF_WORK = ("run.json", "checkpoints", "sweep.json", "trials", "shared")
_BEAT_SECONDS, _BEATS_MISSED = 2.0, 4


class InUse(StoryrayError):
    def __init__(self, folder: StoragePath) -> None:
        super().__init__(f"Another process is training in {folder}.")


def is_vacant(folder: StoragePath) -> bool:
    """Missing, empty, or left by a start that died before it wrote its record."""
    if not folder.exists():
        return True
    names = {each.name for each in folder.glob("*")}
    return folder.is_dir() and (not names or (LOCK in names and names.isdisjoint(_SIGNS_OF_WORK)))


def locked(folder: StoragePath) -> AbstractContextManager[None]:
    return _leased(folder) if isinstance(folder, RemotePath) else _held(folder)


@contextmanager
def _held(folder: Path) -> Iterator[None]:
    """The system frees it when its process dies."""
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(folder / LOCK, timeout=0))
        except Timeout:
            raise InUse(folder) from None
        except OSError as error:
            raise StoryrayError(f"Cannot write to {folder}: {error.strerror}.") from None
        yield


@contextmanager
def _leased(folder: RemotePath) -> Iterator[None]:
    """A bucket has no locks, so the holder keeps rewriting a file, and one that stands still is a
    dead holder's. No two machines' clocks are compared."""
    file, owner = folder / LOCK, uuid.uuid4().hex.encode()
    if seen := _read(file):
        for _ in range(_BEATS_MISSED):
            time.sleep(_BEAT_SECONDS)
            if (now := _read(file)) and now != seen:
                raise InUse(folder)
    write_atomically(file, owner)
    time.sleep(_BEAT_SECONDS / 4)  # of two that came at once, the later writer has it
    if _read(file) != owner:
        raise InUse(folder)
    done = threading.Event()
    keeper = threading.Thread(target=_renew, args=(file, owner, done), daemon=True)
    keeper.start()
    try:
        yield
    finally:
        done.set()
        keeper.join()


def _renew(file: RemotePath, owner: bytes, done: threading.Event) -> None:
    while True:
        leaving = done.wait(_BEAT_SECONDS)
        with suppress(StoryrayError):  # an outage is reported by the writes that matter
            if not _read(file).startswith(owner):
                if not leaving:
                    log.warning(f"Another process has taken over {file.parent}, so this one stops.")
                    _thread.interrupt_main()
                return
            write_atomically(file, b"" if leaving else owner + uuid.uuid4().bytes)
        if leaving:
            return


def _read(file: RemotePath) -> bytes:
    with suppress(FileNotFoundError):
        return file.read_bytes()
    return b""
