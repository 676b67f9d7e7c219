"""The base of the S3 and Cloud Storage file systems: reads, uploads and a retryable conditional write."""

import contextlib
import io
import os
import tempfile
from abc import abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import Any, BinaryIO, cast

import pyarrow as pa

from ...quantization.errors import ConfigError
from ..errors import AccessDeniedError, StoreError, StoreUnavailableError
from . import buckets
from .files import FileStat, FileSystem
from .remote_file import RemoteFile

_SPOOLED_BYTES = 2**25
_SWAP_TRIES = 8


class VersionConflictError(OSError):
    """The object is no longer the version that a request was conditional on."""


def split(path: str) -> tuple[str, str]:
    """A URL's bucket and key."""
    bucket, _, key = path.partition("://")[2].partition("/")
    if not bucket:
        raise ConfigError(f"{path} names no bucket.")
    return bucket, key


def error_for_status(path: str, status: int | None, detail: object) -> Exception:
    """The exception for a failed request. `status` is the HTTP status, or None if no complete response came."""
    if status == 404:
        return FileNotFoundError(f"there is no file {path}")
    if status == 412:
        return VersionConflictError(f"{path} changed while it was in use")
    problem = f"{path}: the store failed ({detail})."
    if status in (401, 403):
        return AccessDeniedError(
            f"{problem} Check the credentials and their rights. "
            "A public bucket may need --anonymous, and one that charges its readers --requester-pays."
        )
    if status is None or status in (408, 429) or (status >= 500 and status != 501):
        return StoreUnavailableError(f"{problem} Try again later.")
    return StoreError(f"{problem} Check the URL, the endpoint and whether the bucket needs --requester-pays.")


def no_bucket_error(path: str) -> ConfigError:
    """The exception for a path whose bucket does not exist."""
    return ConfigError(f"{path}: there is no bucket {split(path)[0]!r}.")


class ObjectStore(FileSystem):
    """A file system on an object store. A subclass implements single requests, and retries transient failures."""

    def __init__(self) -> None:
        self._clients: dict[tuple[int, bool], Any] = {}

    @property
    def client(self) -> Any:
        """The authenticated client."""
        return self._client(anonymous=False)

    def client_for(self, path: str) -> Any:
        """The anonymous or the authenticated client, as the settings of the path's bucket say."""
        return self._client(buckets.bucket_url(path) in buckets.current().anonymous)

    def _client(self, anonymous: bool) -> Any:
        key = os.getpid(), anonymous  # After a fork, two processes would otherwise share one connection.
        if key not in self._clients:
            self._clients[key] = self.connect(anonymous)
        return self._clients[key]

    @abstractmethod
    def connect(self, anonymous: bool) -> Any:
        """Create a client of the store's SDK."""

    @abstractmethod
    def starting_with(self, prefix: str) -> Iterator[FileStat]:
        """List by prefix on the server, so that no key outside the prefix is requested."""

    @abstractmethod
    def fetch(self, path: str) -> tuple[bytes, str]:
        """An object's content and version."""

    @abstractmethod
    def fetch_range(self, file: FileStat, start: int, stop: int) -> bytes:
        """A byte range of the version of an object that `file` names."""

    @abstractmethod
    def upload(self, path: str, source: BinaryIO, size: int) -> None:
        """Upload the `size` bytes of a seekable `source` as one object."""

    @abstractmethod
    def put_if(self, path: str, content: bytes, version: str | None) -> None:
        """Write an object if it still has `version` (None: is absent), or else raise `VersionConflictError`."""

    def walk(self, folder: str) -> Iterator[FileStat]:
        return self.starting_with(f"{folder}/")

    def open(self, path: str) -> pa.NativeFile:
        if (found := self.stat(path)) is None:
            raise FileNotFoundError(f"there is no file {path}")
        return RemoteFile.of(found, partial(self.fetch_range, found))

    def read(self, path: str) -> bytes:
        return self.fetch(path)[0]

    @contextlib.contextmanager
    def create(self, path: str) -> Iterator[BinaryIO]:
        # Any part of a spooled file can be sent again, and a failed writer leaves nothing in the bucket.
        with tempfile.SpooledTemporaryFile(_SPOOLED_BYTES) as spool:
            yield cast(BinaryIO, spool)
            size = spool.seek(0, io.SEEK_END)
            spool.seek(0)
            self.upload(path, cast(BinaryIO, spool), size)

    def swap(self, path: str, expected: bytes | None, content: bytes) -> bool:
        current: bytes | None
        version: str | None
        for attempt in range(_SWAP_TRIES):
            try:
                current, version = self.fetch(path)
            except FileNotFoundError:
                current = version = None
            if current != expected:
                # If a write succeeds but its response is lost, the client's retry fails the precondition.
                return attempt > 0 and current == content
            with contextlib.suppress(VersionConflictError):
                self.put_if(path, content, version)
                return True
        raise StoreError(f"{path}: the store keeps refusing a conditional write. It may not support them.")
