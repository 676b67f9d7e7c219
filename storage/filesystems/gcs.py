"""Google Cloud Storage. An object's version is its generation."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, BinaryIO

import google.cloud.storage as storage
import requests
from google.api_core.exceptions import GoogleAPIError
from google.auth.exceptions import GoogleAuthError, TransportError
from google.cloud.storage.exceptions import DataCorruption
from google.cloud.storage.retry import DEFAULT_RETRY

from . import buckets
from .files import FileStat
from .object_store import ObjectStore, error_for_status, no_bucket_error, split

# Passed to every call, since by default the client does not retry some unconditional writes.
RETRY = DEFAULT_RETRY.with_delay(initial=0.2, maximum=20).with_timeout(120)
_CHUNK_BYTES = 2**25


@contextlib.contextmanager
def _request(path: str, needs_object: bool = True) -> Iterator[None]:
    """Translate the client's exceptions. Unless the request `needs_object`, a 404 means that the bucket is absent."""
    try:
        yield
    except GoogleAuthError as error:
        unreachable = isinstance(error, TransportError) or error.retryable
        raise error_for_status(path, None if unreachable else 401, error) from None
    except (GoogleAPIError, DataCorruption, requests.RequestException) as error:
        status = getattr(error, "code", None)
        no_bucket = status == 404 and not needs_object
        raise no_bucket_error(path) if no_bucket else error_for_status(path, status, error) from None


def _stat(blob: Any) -> FileStat:
    return FileStat(f"gs://{blob.bucket.name}/{blob.name}", blob.size, str(blob.generation), blob.updated.timestamp())


class GoogleCloudStorage(ObjectStore):
    """The file system of `gs://` URLs."""

    def connect(self, anonymous: bool) -> Any:
        return storage.Client.create_anonymous_client() if anonymous else storage.Client(project=None)

    def library_settings(self, path: str) -> dict[str, str]:
        """Those libraries find Application Default Credentials by themselves."""
        if emulator := os.environ.get("STORAGE_EMULATOR_HOST"):
            return {"google_base_url": emulator, "allow_http": "true", "google_skip_signature": "true"}
        return {"google_skip_signature": "true"} if buckets.bucket_url(path) in buckets.current().anonymous else {}

    def _bucket(self, path: str) -> Any:
        settings = buckets.current()
        payer = settings.billing_project if buckets.bucket_url(path) in settings.requester_pays else None
        return self.client_for(path).bucket(split(path)[0], user_project=payer)

    def _blob(self, path: str, **options: Any) -> Any:
        return self._bucket(path).blob(split(path)[1], **options)

    def stat(self, path: str) -> FileStat | None:
        if not split(path)[1]:
            return None
        with contextlib.suppress(FileNotFoundError), _request(path):
            blob = self._blob(path)
            blob.reload(retry=RETRY)
            return _stat(blob)
        return None

    def starting_with(self, prefix: str) -> Iterator[FileStat]:
        with _request(prefix.removesuffix("/"), needs_object=False):
            for blob in self._bucket(prefix).list_blobs(prefix=split(prefix)[1], retry=RETRY):
                if not blob.name.endswith("/"):  # A folder placeholder, as other tools write.
                    yield _stat(blob)

    def fetch(self, path: str) -> tuple[bytes, str]:
        with _request(path):
            blob = self._blob(path)
            return blob.download_as_bytes(raw_download=True, retry=RETRY), str(blob.generation)

    def fetch_range(self, file: FileStat, start: int, stop: int) -> bytes:
        with _request(file.path):
            blob = self._blob(file.path, generation=int(file.version))
            return bytes(
                blob.download_as_bytes(start=start, end=stop - 1, raw_download=True, checksum=None, retry=RETRY)
            )

    def upload(self, path: str, source: BinaryIO, size: int) -> None:
        with _request(path, needs_object=False):
            self._blob(path, chunk_size=_CHUNK_BYTES).upload_from_file(source, size=size, retry=RETRY)

    def put_if(self, path: str, content: bytes, version: str | None) -> None:
        with _request(path, needs_object=False):
            self._blob(path).upload_from_string(content, if_generation_match=int(version or 0), retry=RETRY)

    def delete(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError), _request(path):
            self._blob(path).delete(retry=RETRY)

    def move(self, source: str, target: str) -> None:
        with _request(source):
            original, copy, token = self._blob(source), self._blob(target), None
            while token := copy.rewrite(original, token=token, retry=RETRY)[0]:
                pass
        self.delete(source)
