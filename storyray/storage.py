"""Where files live: on a disk, or in a bucket behind a URI."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from storyray.errors import StoryrayError

_ARROW_OPTIONS = {"s3": "", "gs": "?retry_limit_seconds=30"}  # or it would retry for 15 minutes
_URI = re.compile(r"([A-Za-z][\w+.-]+://[^/]*)/?(.*)", re.DOTALL)
# A password may hold a slash, as AWS keys do. What follows a colon is one unless it is a port.
_LOGIN = re.compile(r"(?<=://)(?:[^/@\[:]*:(?!\d+/|:)[^@]*@)?(?:[^/?]*@)?")
_QUERY = re.compile(r"\?.*?(?=::\w+://|$)", re.DOTALL)


class Unreachable(StoryrayError):
    """A bucket did not answer, which says nothing of what it holds."""


def public_name(source: "str | Place") -> str:
    """As messages and runs name it: without the password or signature that a URI may carry."""
    text = str(source)
    return _QUERY.sub("", _LOGIN.sub("", text)) if "://" in text else text


def open_filesystem(uri: str) -> tuple[Any, str]:
    """An fsspec file system, and the path in it. Arrow's drivers need no further package."""
    import fsspec

    match = _URI.fullmatch(uri)
    if match and (scheme := urlsplit(uri).scheme) in _ARROW_OPTIONS:
        filesystem, bucket = _bucket(match[1] + _ARROW_OPTIONS[scheme])
        return filesystem, f"{bucket}/{match[2]}".rstrip("/")
    filesystem, path = fsspec.url_to_fs(uri)
    return filesystem, path


@cache
def _bucket(uri: str) -> tuple[Any, str]:
    from fsspec.implementations.arrow import ArrowFSWrapper
    from pyarrow.fs import FileSystem

    driver, bucket = FileSystem.from_uri(uri)
    return ArrowFSWrapper(driver, skip_instance_cache=True), bucket


@dataclass(frozen=True, order=True)
class Remote:
    """The few things that storyray asks of a `Path`, for a bucket. A write is whole or nothing."""

    uri: str

    def __str__(self) -> str:
        return self.uri

    def __truediv__(self, name: str) -> "Remote":
        return Remote(f"{self.uri}/{name}")

    @property
    def name(self) -> str:
        return self.uri.rpartition("/")[2]

    @property
    def parent(self) -> "Remote":
        return Remote(self.uri.rpartition("/")[0])

    def exists(self) -> bool:
        return self._kind() is not None

    def is_file(self) -> bool:
        return self._kind() == "file"

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def glob(self, pattern: str) -> list["Remote"]:
        """Of this folder alone."""
        with suppress(FileNotFoundError), self._reached() as (filesystem, path):
            inside = (each for each in filesystem.ls(path, detail=False) if each != path)
            names = (each.rstrip("/").rpartition("/")[2] for each in inside)
            return [self / name for name in names if fnmatchcase(name, pattern)]
        return []

    def read_bytes(self) -> bytes:
        with self._reached() as (filesystem, path), filesystem.open(path, "rb") as file:
            return bytes(file.read())

    def write_bytes(self, content: bytes) -> None:
        with self._reached() as (filesystem, path):
            filesystem.pipe_file(path, content)

    def unlink(self) -> None:
        with suppress(FileNotFoundError), self._reached() as (filesystem, path):
            filesystem.rm_file(path)

    def _kind(self) -> str | None:
        with suppress(FileNotFoundError), self._reached() as (filesystem, path):
            return str(filesystem.info(path)["type"])
        return None

    @contextmanager
    def _reached(self) -> Iterator[tuple[Any, str]]:
        try:
            yield open_filesystem(self.uri)
        except FileNotFoundError:
            raise
        except (ImportError, OSError, ValueError) as error:
            raise Unreachable(
                f"Cannot reach {self}: {str(error).rstrip('.')}. Check the bucket's name, the "
                "network and this machine's credentials."
            ) from None


Place = Path | Remote


@contextmanager
def writing(path: Place) -> Iterator[None]:
    """A full disk or a missing bucket is the user's to mend."""
    try:
        yield
    except OSError as error:
        raise StoryrayError(f"Cannot write {path}: {error.strerror or error}.") from None


def size_of(file: Place) -> int:
    if isinstance(file, Path):
        return file.stat().st_size
    with file._reached() as (filesystem, path):
        return int(filesystem.size(path))


def locate(path: "str | Place") -> Place:
    """A folder comes back absolute, since Ray's workers change directory."""
    if not _URI.fullmatch(text := str(path)):
        return Path(text).expanduser().resolve()
    parts = urlsplit(text)
    if parts.scheme == "file":
        return Path(url2pathname(parts.path)).resolve()
    if public_name(text) != text:
        raise StoryrayError(
            "A run's URI is shown in logs, so it cannot hold credentials or options. Give those "
            "as the provider's tools take them, such as AWS_ENDPOINT_URL and ~/.aws/credentials."
        )
    return Remote(text.rstrip("/"))
