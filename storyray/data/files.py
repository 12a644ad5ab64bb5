"""Lists and opens the files that a path or a URI names, compressed or not."""

import io
import logging
import lzma
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, TextIO, TypeVar

import fsspec

from storyray.data.story import printable
from storyray.errors import StoryrayError
from storyray.storage import open_filesystem, public_name

Item = TypeVar("Item")

log = logging.getLogger(__name__)

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd"}

_HIDDEN = (".", "~$", "__MACOSX", "__pycache__")
_README_OR_LICENCE = re.compile(r"(readme|licen[cs]e)([._-].*)?", re.IGNORECASE)
_OUR_RECORDS = {"run.json", "sweep.json"}
_DAMAGED = (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


@dataclass(frozen=True)
class File:
    filesystem: Any
    path: str
    name: str
    """As the user would write it."""
    folders: tuple[str, ...] = ()
    """The subfolders of DATA that it lies in."""

    @property
    def suffix(self) -> str:
        """That of its contents, so `.csv` for `a.CSV.gz`."""
        return _uncompressed(self.name).suffix.lower()

    @property
    def stem(self) -> str:
        return printable(unicodedata.normalize("NFC", _uncompressed(self.path).stem))

    @contextmanager
    def open(self) -> Iterator[Any]:
        compression = COMPRESSIONS.get(PurePosixPath(self.name).suffix.lower())
        if compression == "zstd":
            with _Zstandard(lambda: self.filesystem.open(self.path, "rb")) as stream:
                yield stream
        else:
            with self.filesystem.open(self.path, "rb", compression=compression) as stream:
                yield stream


class _Zstandard(io.RawIOBase):
    """Python has no reader of Zstandard before 3.14, and Arrow's cannot go back to the start."""

    def __init__(self, open_file: Callable[[], Any]) -> None:
        self._open_file, self._stream = open_file, ExitStack()
        self.seek(0)

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        import pyarrow as pa

        if (offset, whence) == (0, io.SEEK_SET):
            self._stream.close()
            opened = pa.CompressedInputStream(self._open_file(), "zstd")
            self._contents, self._position = self._stream.enter_context(opened), 0
        elif (offset, whence) != (0, io.SEEK_CUR):
            raise io.UnsupportedOperation("only text can be read from a .zst file")
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._position += (count := int(self._contents.readinto(buffer)))
        return count

    def close(self) -> None:
        self._stream.close()
        super().close()


def as_text(stream: Any, encoding: str = "utf-8-sig") -> TextIO:
    # Buffered, or each line of a file in a bucket could be a request.
    return io.TextIOWrapper(io.BufferedReader(stream, 2**22), encoding, errors="surrogateescape")


def read_files(
    data: str, suffixes: tuple[str, ...], read: Callable[[Any, str], Iterator[Item]]
) -> Iterator[tuple[str, Item]]:
    """Applies `read` to a file, or to a folder's files. Yields each item with its file's stem."""
    with opened(data, suffixes, deep=False) as files:
        for file in files:
            with file.open() as stream:
                yield from ((file.stem, item) for item in read(stream, file.name))


@contextmanager
def opened(data: str, suffixes: tuple[str, ...], deep: bool) -> Iterator[list[File]]:
    """Gives the files of `data`, and turns any failure to read them into a `StoryrayError`.

    With `deep`, a folder's subfolders and compressed files count too, and a ZIP file is a folder.
    """
    shown = public_name(data)
    try:
        with ExitStack() as stack:
            filesystem, path = _open_filesystem(data)
            if deep and shown.lower().endswith(".zip") and not filesystem.isdir(path):
                archive = stack.enter_context(filesystem.open(path, "rb"))
                filesystem = fsspec.filesystem("zip", fo=archive, skip_instance_cache=True)
                yield _list(filesystem, "", shown, suffixes, deep)
            elif filesystem.isdir(path):
                yield _list(filesystem, path, shown, suffixes, deep)
            else:
                yield [File(filesystem, path, shown)]
    except FileNotFoundError:
        raise StoryrayError(f"{shown}: there is no such file or folder.") from None
    except Exception as error:  # each driver has errors of its own, which may quote the URI
        if isinstance(error, StoryrayError) or not (isinstance(error, _DAMAGED) or "://" in data):
            raise
        raise StoryrayError(f"{shown}: cannot be read ({_reason(error, data)}).") from None


def _list(
    filesystem: Any, root: str, data: str, suffixes: tuple[str, ...], deep: bool
) -> list[File]:
    readmes, others = list[str](), list[str]()

    def walk(folder: str, folders: tuple[str, ...]) -> Iterator[File]:
        paths = sorted(set(filesystem.ls(folder, detail=False)) - {folder})
        names = [PurePosixPath(path).name for path in paths]
        if folders and _OUR_RECORDS.intersection(names):  # or a run would read its own files
            return
        for path, name in zip(paths, names, strict=True):
            inside = "/".join((*folders, name))
            if name.startswith(_HIDDEN):
                continue
            if _README_OR_LICENCE.fullmatch(name):
                readmes.append(inside)
            elif (_uncompressed(name).name if deep else name).lower().endswith(suffixes):
                yield File(filesystem, path, f"{data.rstrip('/')}/{inside}", folders)
            elif deep and filesystem.isdir(path):
                yield from walk(path, (*folders, name))
            elif not name.lower().endswith((".story", ".gold")):
                others.append(inside)

    if not (files := list(walk(root, ()))):
        raise StoryrayError(f"{data}: the folder has no {', '.join(suffixes)} file.")
    if readmes:
        log.info(f"{data}: passed over {', '.join(readmes[:10])}.")
    if others:
        kinds = "files" if deep else "folders or files"
        log.warning(
            f"{data}: passed over {len(others)} {kinds} of other kinds, such as {others[0]!r}."
        )
    return files


def _uncompressed(name: str) -> PurePosixPath:
    path = PurePosixPath(name)
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path


def _reason(error: Exception, data: str) -> str:
    """Describes a driver's error. Its text may quote the URI, so is shown only if that is safe."""
    words = str(error) if public_name(data) == data else type(error).__name__
    return getattr(error, "strerror", None) or words


def _open_filesystem(data: str) -> tuple[Any, str]:
    if "://" not in data:
        return fsspec.filesystem("file"), data
    try:
        return open_filesystem(data)
    except (ImportError, ValueError) as error:
        raise StoryrayError(f"{public_name(data)}: {_reason(error, data)}") from None
