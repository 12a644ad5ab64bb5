"""Paths on a disk, or in a bucket behind a URI."""

import os
import posixpath
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from storyray.errors import StoryrayError

_BUCKET_SCHEMES = ("s3", "gs")
_URI = re.compile(r"([A-Za-z][\w+.-]+://[^/]*)/?(.*)", re.DOTALL)
# A password may hold a slash, as AWS keys do. What follows a colon is one unless it is a port.
_LOGIN = re.compile(r"(?<=://)(?:[^/@\[:]*:(?!\d+/|:)[^@]*@)?(?:[^/?]*@)?")
_QUERY = re.compile(r"\?.*?(?=::\w+://|$)", re.DOTALL)


class Unreachable(StoryrayError):
    """A bucket did not answer, so nothing is known of the files in it."""


def public_name(source: "str | StoragePath") -> str:
    """Returns `source` without the password or signature that a URI may carry."""
    text = str(source)
    return _QUERY.sub("", _LOGIN.sub("", text)) if "://" in text else text


def open_filesystem(uri: str) -> tuple[Any, str]:
    """Returns an fsspec file system and the path in it. Buckets use Arrow's built-in drivers."""
    import fsspec

    match = _URI.fullmatch(uri)
    if match and urlsplit(uri).scheme in _BUCKET_SCHEMES:
        filesystem, bucket = _bucket(match[1])
        return filesystem, f"{bucket}/{match[2]}".rstrip("/")
    filesystem, path = fsspec.url_to_fs(uri)
    return filesystem, path


@cache
def _bucket(uri: str) -> tuple[Any, str]:
    from fsspec.implementations.arrow import ArrowFSWrapper
    from pyarrow.fs import FileSelector, FileSystem

    if urlsplit(uri).scheme == "s3":
        driver, bucket = FileSystem.from_uri(uri)
        return ArrowFSWrapper(driver, skip_instance_cache=True), bucket

    class GoogleStorage(ArrowFSWrapper):  # type: ignore[misc]
        def ls(self, path: str, detail: bool = False) -> list[str]:
            """Lists a folder. The driver omits subfolders, and fails if the folder is missing."""
            below = self.fs.get_file_info(FileSelector(path, allow_not_found=True, recursive=True))
            names = {entry.path.removeprefix(f"{path}/").partition("/")[0] for entry in below}
            return [f"{path}/{name}" for name in sorted(names)]

    options = "retry_limit_seconds=30"  # or it would retry for 15 minutes
    if emulator := os.environ.get("STORAGE_EMULATOR_HOST"):  # which is sent no credentials
        address = urlsplit(emulator if "://" in emulator else f"http://{emulator}")
        options += f"&scheme={address.scheme}&endpoint_override={address.netloc}"
        uri = f"gs://anonymous@{urlsplit(uri).hostname}"
    driver, bucket = FileSystem.from_uri(f"{uri}?{options}")
    return GoogleStorage(driver, skip_instance_cache=True), bucket


@dataclass(frozen=True, order=True)
class RemotePath:
    """The part of the `Path` interface that storyray uses, for a bucket. Writes are atomic."""

    uri: str

    def __str__(self) -> str:
        return self.uri

    def __truediv__(self, name: str) -> "RemotePath":
        return RemotePath(f"{self.uri}/{name}")

    @property
    def name(self) -> str:
        return self.uri.rpartition("/")[2]

    @property
    def parent(self) -> "RemotePath":
        return RemotePath(self.uri.rpartition("/")[0])

    def exists(self) -> bool:
        return self._kind() is not None

    def is_file(self) -> bool:
        return self._kind() == "file"

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def glob(self, pattern: str) -> list["RemotePath"]:
        """Matches the names in this folder, and not in its subfolders."""
        with suppress(FileNotFoundError), self._connect() as (filesystem, path):
            inside = (entry for entry in filesystem.ls(path, detail=False) if entry != path)
            names = (entry.rstrip("/").rpartition("/")[2] for entry in inside)
            return [self / name for name in names if fnmatchcase(name, pattern)]
        return []

    def read_bytes(self) -> bytes:
        with self._connect() as (filesystem, path):
            # On GCS, a seekable file takes two requests, and fails if it is rewritten between them.
            options = {"seekable": False} if filesystem.protocol == "gcs" else {}
            with filesystem.open(path, "rb", **options) as file:
                return bytes(file.read())

    def write_bytes(self, content: bytes) -> None:
        # On another thread, where Ctrl-C cannot reach it: an interrupted upload is committed empty.
        with self._connect() as (filesystem, path), ThreadPoolExecutor(1) as thread:
            thread.submit(filesystem.pipe_file, path, content).result()

    def unlink(self) -> None:
        with suppress(FileNotFoundError), self._connect() as (filesystem, path):
            filesystem.rm_file(path)

    def _kind(self) -> str | None:
        with suppress(FileNotFoundError), self._connect() as (filesystem, path):
            return str(filesystem.info(path)["type"])
        return None

    @contextmanager
    def _connect(self) -> Iterator[tuple[Any, str]]:
        try:
            yield open_filesystem(self.uri)
        except FileNotFoundError:
            raise
        except (ImportError, OSError, ValueError) as error:
            raise Unreachable(
                f"Cannot reach {self}: {str(error).rstrip('.')}. Check the bucket's name, the "
                "network and this machine's credentials."
            ) from None


StoragePath = Path | RemotePath


@contextmanager
def writing(path: StoragePath) -> Iterator[None]:
    """Turns a failure to write, such as a full disk, into a `StoryrayError`."""
    try:
        yield
    except OSError as error:
        raise StoryrayError(f"Cannot write {path}: {error.strerror or error}.") from None


def size_of(file: StoragePath) -> int:
    if isinstance(file, Path):
        return file.stat().st_size
    with file._connect() as (filesystem, path):
        return int(filesystem.size(path))


def locate(path: "str | StoragePath") -> StoragePath:
    """Parses a path or a URI. A path is made absolute, since Ray's workers change directory."""
    if not (match := _URI.fullmatch(text := str(path))):
        return Path(text).expanduser().resolve()
    parts = urlsplit(text)
    if parts.scheme == "file":
        return Path(url2pathname(parts.path)).resolve()
    if public_name(text) != text:
        raise StoryrayError(
            "A run's URI is shown in logs, so it cannot hold credentials or options. Give those "
            "as the provider's tools take them, such as AWS_ENDPOINT_URL and ~/.aws/credentials."
        )
    if parts.scheme in _BUCKET_SCHEMES:  # a recipe may extend ../base.yaml
        text = match[1] + posixpath.normpath(f"/{match[2]}")
    return RemotePath(text.rstrip("/"))
