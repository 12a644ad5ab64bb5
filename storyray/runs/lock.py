"""Lets one process at a time train in a folder. A dead process leaves no lock to clear."""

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
    """Whether `folder` is missing, empty, or left by a start that died before its record."""
    if not folder.exists():
        return True
    names = {file.name for file in folder.glob("*")}
    return folder.is_dir() and (not names or (LOCK in names and names.isdisjoint(_SIGNS_OF_WORK)))


def locked(folder: StoragePath) -> AbstractContextManager[None]:
    return _lease(folder) if isinstance(folder, RemotePath) else _file_lock(folder)


@contextmanager
def _file_lock(folder: Path) -> Iterator[None]:
    """Holds a lock that the operating system frees when its process dies."""
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(folder / LOCK, timeout=0))
        except Timeout:
            raise InUse(folder) from None
        except OSError as error:
            raise StoryrayError(f"Cannot write to {folder}: {error.strerror}.") from None
        yield


@contextmanager
def _lease(folder: RemotePath) -> Iterator[None]:
    """Holds a lease in a bucket, which has no locks.

    The holder keeps rewriting a file as a heartbeat, so a file that stops changing is a dead
    holder's. No two machines' clocks are compared.
    """
    file, owner = folder / LOCK, uuid.uuid4().hex.encode()
    if seen := _read(file):
        for _ in range(_BEATS_MISSED):
            time.sleep(_BEAT_SECONDS)
            if (now := _read(file)) and now != seen:
                raise InUse(folder)
    write_atomically(file, owner)
    time.sleep(_BEAT_SECONDS / 4)  # if two came at once, the later writer wins
    if _read(file) != owner:
        raise InUse(folder)
    done = threading.Event()
    heartbeat = threading.Thread(target=_renew, args=(file, owner, done), daemon=True)
    heartbeat.start()
    try:
        yield
    finally:
        done.set()
        heartbeat.join()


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
