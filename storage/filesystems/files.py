"""The `FileSystem` interface, its local implementation, and helpers that take any path or URL."""

import contextlib
import errno
import importlib
import os
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import BinaryIO, TypeVar

import pyarrow as pa
import xxhash

from ...quantization.errors import ConfigError
from ..errors import AccessDeniedError, BrokenLinkError

TEMPORARY_NAME = r"\.[0-9a-f]{12}\.tmp"
"""The pattern of the name under which a local file is written before it is renamed."""
LOCK_SUFFIX = ".lock"
_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+)://")
_HADOOP_S3 = re.compile(r"^s3[an]://")
_STORES = {"gs": ("gcs", "GoogleCloudStorage", "gcp"), "s3": ("s3", "S3", "aws")}
"""By URL scheme: the module in this package, its class, and the extra that installs its client."""
_CONCURRENT_REQUESTS = 8

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class FileStat:
    """A file's metadata."""

    path: str
    size: int
    version: str
    """Changes whenever the content does."""
    modified: float
    """Seconds since the epoch."""


class FileSystem(ABC):
    """File operations on absolute paths that use `/`. An absent file raises `FileNotFoundError`.

    Other failures raise `OSError`, or `FeatpackError` if the file is not at fault, as when a store is down.
    """

    @abstractmethod
    def open(self, path: str) -> pa.NativeFile:
        """Open a file for random-access reading."""

    def read(self, path: str) -> bytes:
        """Read a whole file. The bytes are of one version, even if it is being replaced."""
        with self.open(path) as file:
            return bytes(file.read())

    @abstractmethod
    def create(self, path: str) -> contextlib.AbstractContextManager[BinaryIO]:
        """Open a file for writing. It appears atomically, and only if the block ends without an exception."""

    @abstractmethod
    def stat(self, path: str) -> FileStat | None:
        """The file's metadata, or None if the path is a folder or does not exist."""

    @abstractmethod
    def walk(self, folder: str) -> Iterator[FileStat]:
        """Yield every file below a folder, at any depth. An absent folder yields nothing."""

    def starting_with(self, prefix: str) -> Iterator[FileStat]:
        """Every file whose path starts with `prefix`, which may end within a name."""
        return (file for file in self.walk(prefix.rpartition("/")[0]) if file.path.startswith(prefix))

    def library_settings(self, path: str) -> dict[str, str]:
        """The `storage_options` with which deltalake and Lance reach a path as featpack does. They may hold secrets."""
        return {}

    @abstractmethod
    def delete(self, path: str) -> None:
        """Remove a file if it exists."""

    @abstractmethod
    def move(self, source: str, target: str) -> None:
        """Move a file. The target is complete before the source is removed."""

    @abstractmethod
    def swap(self, path: str, expected: bytes | None, content: bytes) -> bool:
        """Compare-and-swap a small file: write `content` only if it still holds `expected` (None: is absent).

        Returns whether it was written. Of several racing writers, one succeeds.
        """


class LocalFileSystem(FileSystem):
    """The local disk. Writes are made atomic by a rename, and `swap` by a lock file."""

    def open(self, path: str) -> pa.NativeFile:
        return pa.OSFile(path)

    @contextlib.contextmanager
    def create(self, path: str) -> Iterator[BinaryIO]:
        target = Path(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary = target.with_name(f".{secrets.token_hex(6)}.tmp")
        try:
            with temporary.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(target)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                error.filename = error.filename or path  # A failed write does not say which disk is full.
            raise
        finally:
            temporary.unlink(missing_ok=True)

    def stat(self, path: str) -> FileStat | None:
        try:
            found = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return None if os.path.isdir(path) else FileStat(path, found.st_size, str(found.st_mtime_ns), found.st_mtime)

    def walk(self, folder: str) -> Iterator[FileStat]:
        def raise_unless_absent(error: OSError) -> None:  # An unreadable folder would otherwise look empty.
            if not isinstance(error, FileNotFoundError | NotADirectoryError):
                raise error

        for parent, _, names in os.walk(folder, onerror=raise_unless_absent, followlinks=True):
            for path in (f"{parent}/{name}" for name in names):
                if found := self.stat(path):
                    yield found
                else:
                    check_link(path)

    def delete(self, path: str) -> None:
        Path(path).unlink(missing_ok=True)

    def move(self, source: str, target: str) -> None:
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        os.replace(source, target)

    def swap(self, path: str, expected: bytes | None, content: bytes) -> bool:
        from filelock import FileLock  # Imported late: it loads asyncio, which readers do not need.

        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock_path(path)):
            if read_if_present(path) != expected:
                return False
            write_bytes(path, content)
        return True


_LOCAL = LocalFileSystem()


def check_link(path: str) -> None:
    """Raise `BrokenLinkError` if a local path, or a folder above it, is a symbolic link to nothing."""
    for link in () if is_remote(path) else (Path(path), *Path(path).parents):
        if os.path.islink(link) and not os.path.exists(link):
            target = os.readlink(link)
            raise BrokenLinkError(f"{link} is a link to {target}, which is absent. Restore it, or remove the link.")


def lock_path(path: str) -> str:
    """The file that `swap` locks on a local disk."""
    return str(Path(path).with_name(f".{Path(path).name}{LOCK_SUFFIX}"))


def is_remote(path: str) -> bool:
    """Whether `path` is a URL."""
    return bool(_URL.match(path))


def absolute(path: str | os.PathLike[str]) -> str:
    """Normalize a user's path or URL to the form that the other functions take."""
    text = _HADOOP_S3.sub("s3://", os.fspath(path).removeprefix("file://"))
    return text.rstrip("/") if is_remote(text) else os.path.abspath(os.path.expanduser(text))


def filesystem(path: str) -> FileSystem:
    """The file system that serves `path`. Raises `ConfigError` for an unsupported URL scheme."""
    url = _URL.match(path)
    if url is None:
        return _LOCAL
    if url[1] not in _STORES:
        raise ConfigError(f"{path}: featpack cannot reach this kind of URL. Use gs://, s3:// or a local path.")
    return object_store(url[1])


def extra_for(path: str) -> str | None:
    """The extra of featpack that installs the client for a path's store."""
    url = _URL.match(path)
    return _STORES[url[1]][2] if url and url[1] in _STORES else None


@cache
def object_store(scheme: str) -> FileSystem:
    """The shared store for a URL scheme. Raises `ConfigError` if its client library is not installed."""
    module, name, extra = _STORES[scheme]
    try:
        store: FileSystem = getattr(importlib.import_module(f".{module}", __package__), name)()
    except ImportError as error:
        raise ConfigError(f"{scheme}:// needs the {extra} extra: pip install 'featpack[{extra}]' ({error}).") from None
    return store


def parallel_map(action: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """Map `action` over `items` in threads, since every request to a store takes tens of milliseconds."""
    with ThreadPoolExecutor(_CONCURRENT_REQUESTS) as pool:
        return list(pool.map(action, items))


def read_bytes(path: str) -> bytes:
    """Read a whole file."""
    return filesystem(path).read(path)


def read_if_present(path: str) -> bytes | None:
    """Read a whole file, or return None if it does not exist."""
    try:
        return read_bytes(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def write_bytes(path: str, content: bytes) -> None:
    """Write a whole file atomically."""
    with filesystem(path).create(path) as file:
        file.write(content)


def checksum(content: bytes) -> str:
    """The XXH3 64-bit hash of `content`, in hex."""
    return xxhash.xxh3_64_hexdigest(content)


def file_checksum(path: str) -> str:
    """The `checksum` of a file, read in chunks."""
    hasher = xxhash.xxh3_64()
    with filesystem(path).open(path) as file:
        while chunk := file.read_buffer(2**23):
            hasher.update(chunk)
    return hasher.hexdigest()


def is_file(path: str) -> bool:
    """Whether `path` is a file. False if access is denied: rights to `folder/*` do not cover the key `folder`."""
    try:
        return filesystem(path).stat(path) is not None
    except AccessDeniedError:
        return False
