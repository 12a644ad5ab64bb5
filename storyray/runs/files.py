"""Reads and writes a run's files. Writes are atomic, and tensors are never pickled."""

import json
import os
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from storyray.data.story import printable
from storyray.errors import StoryrayError, catching_memory_errors, diverged
from storyray.storage import RemotePath, StoragePath, writing

_CRC = "crc32"


def write_atomically(path: StoragePath, content: bytes | str) -> None:
    content = content.encode() if isinstance(content, str) else content
    if isinstance(path, RemotePath):
        with writing(path):
            path.write_bytes(content)
        return
    partial = path.with_name(f".{path.name}.partial")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    except StoryrayError:
        with suppress(OSError):
            partial.unlink()
        raise


@contextmanager
def staged(folder: StoragePath) -> Iterator[tuple[Path, Callable[[], None]]]:
    """Yields a local folder for files that are appended to, and a function that uploads it.

    A bucket's files cannot be appended to, so they are copied whole to `folder`, at each call and
    on leaving. If `folder` is local already, it is yielded itself.
    """
    if isinstance(folder, Path):
        yield folder, lambda: None
        return
    with tempfile.TemporaryDirectory(prefix="storyray-", ignore_cleanup_errors=True) as name:

        def publish() -> None:
            for file in filter(Path.is_file, Path(name).rglob("*")):
                write_atomically(folder / file.relative_to(name).as_posix(), file.read_bytes())

        try:
            yield Path(name), publish
        except BaseException:
            with suppress(StoryrayError):  # the first error is the one to show
                publish()
            raise
        publish()


def copy_file(source: StoragePath, target: StoragePath) -> None:
    write_atomically(target, source.read_bytes())


def write_json(path: StoragePath, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_text(path: StoragePath) -> str:
    try:
        return path.read_bytes().decode()
    except (OSError, UnicodeDecodeError) as error:
        raise damaged(path, error) from None


def read_story_lines(path: StoragePath) -> list[Any]:
    """Reads JSON Lines of stories, dropping any terminal escapes that a stranger's run holds."""
    try:
        records = [json.loads(line) for line in read_text(path).split("\n") if line]
        return [row | {"sentences": list(map(printable, row["sentences"]))} for row in records]
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(path, error) from None


def read_json(path: StoragePath) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise damaged(path, error) from None


def write_tensors(
    path: StoragePath, tensors: Mapping[str, Tensor], notes: Mapping[str, Any]
) -> None:
    # Copied, because on a GPU an LSTM's weights are views of one buffer, which safetensors refuses.
    copies = {
        name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()
    }
    for name, tensor in copies.items():
        if tensor.dim() and not tensor.isfinite().all():  # a scalar may be a best score of -inf
            raise diverged(name)
    write_atomically(path, save(copies, {"storyray": json.dumps({**notes, _CRC: _crc32(copies)})}))


def read_tensors(path: StoragePath) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        content = path.read_bytes()
        tensors = dict(sorted(load(content).items()))
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        notes = json.loads(header["__metadata__"]["storyray"])
    except (KeyError, OSError, SafetensorError, ValueError) as error:
        raise damaged(path, error) from None
    if notes.pop(_CRC, None) not in (None, _crc32(tensors)):
        raise damaged(path, "its checksum does not match")
    return tensors, notes


def _crc32(tensors: Mapping[str, Tensor]) -> int:
    """Computes a checksum. safetensors notices a truncated file, but not changed numbers."""
    crc = 0
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(tensor.numpy().reshape(-1).data, zlib.crc32(name.encode(), crc))
    return crc


@contextmanager
def loading_tensors(path: StoragePath) -> Iterator[tuple[dict[str, Tensor], dict[str, Any]]]:
    """Yields a file's tensors and notes. If no network can be built from them, it is damaged."""
    try:
        with catching_memory_errors():
            yield read_tensors(path)
    except (KeyError, RuntimeError, TypeError) as error:
        raise damaged(path, error) from None


def damaged(path: StoragePath, error: Exception | str) -> StoryrayError:
    return StoryrayError(f"{path} is missing or damaged ({error}).")
