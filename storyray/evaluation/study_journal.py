"""Keeps a language model's replies to a study, a line for each, apart from people's sheets."""

import os
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from threading import Lock

from filelock import FileLock, Timeout
from pydantic import TypeAdapter

from storyray.errors import StoryrayError
from storyray.evaluation.study_key import StudyKey
from storyray.runs.files import damaged
from storyray.storage import writing

FOLDER, SUFFIX = "model-ratings", ".jsonl"


@dataclass(frozen=True)
class Reply:
    """What a model said about an item."""

    item: str
    model: str
    answers: dict[str, str]
    """The answer in each column. A bad reply has none."""
    text: str


_REPLY = TypeAdapter(Reply)


def journal_of(study: Path, model: str) -> Path:
    """Returns a model's file. The checksum parts names that differ only in case or punctuation."""
    name = re.sub(r"[^a-z0-9]+", "-", model.lower())[-60:].strip("-")
    return study / FOLDER / f"{name}-{zlib.crc32(model.encode()):08x}{SUFFIX}"


def read_replies(key: StudyKey, *journals: Path) -> list[Reply]:
    """Returns each model's latest reply on each subject."""
    latest, questions, subjects = {}, key.questions, key.subjects
    for journal in journals:
        try:
            lines = journal.read_bytes().split(b"\n")[:-1]  # a kill may have cut the last one short
        except OSError as error:
            raise damaged(journal, error) from None
        for number, line in enumerate(lines, start=1):
            origin = f"{journal}, line {number}"
            try:
                reply = _REPLY.validate_json(line)
                columns = questions[reply.item].columns
                for column, value in reply.answers.items():
                    reply.answers[column] = columns[column].parse(value, origin)
            except (KeyError, ValueError):
                raise StoryrayError(
                    f"{origin} is damaged, or is from another study. Delete the line."
                ) from None
            latest[reply.model, subjects[reply.item]] = reply
    return list(latest.values())


@contextmanager
def appending(journal: Path) -> Iterator[Callable[[Reply], None]]:
    """Yields a function that puts a reply on the disk. One process at a time has a journal."""

    def append(reply: Reply) -> None:
        with turn, writing(journal), journal.open("ab") as file:
            file.write(_REPLY.dump_json(reply) + b"\n")
            file.flush()
            os.fsync(file.fileno())

    turn = Lock()
    with ExitStack() as stack:
        with writing(journal):
            journal.parent.mkdir(exist_ok=True)
            try:
                stack.enter_context(FileLock(journal.with_name(f".{journal.stem}.lock"), timeout=0))
            except Timeout:
                raise StoryrayError(f"Another process is already writing {journal}.") from None
            journal.touch()
            os.truncate(journal, journal.read_bytes().rfind(b"\n") + 1)
        yield append
