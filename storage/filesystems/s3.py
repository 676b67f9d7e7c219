"""Amazon S3, and servers that speak its protocol. An object's version is its ETag."""

import contextlib
from collections.abc import Iterator
from typing import Any, BinaryIO
from urllib.parse import urlsplit

import boto3
from botocore import UNSIGNED, exceptions
from botocore.config import Config

from ..errors import AccessDeniedError
from . import buckets
from .files import FileStat
from .object_store import ObjectStore, VersionConflictError, error_for_status, no_bucket_error, split

TRIES = 10
_BROKEN_BODY = (exceptions.IncompleteReadError, exceptions.ReadTimeoutError, exceptions.ResponseStreamingError)
_UNREACHABLE = (
    *_BROKEN_BODY,
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.FlexibleChecksumError,
    exceptions.CredentialRetrievalError,
)
# Error codes whose HTTP status is misleading, and the status to treat them as.
_STATUS_BY_CODE = {"ConditionalRequestConflict": 412, "RequestTimeout": 408, "ExpiredToken": 401}


@contextlib.contextmanager
def _request(path: str) -> Iterator[None]:
    """Translate the client's exceptions."""
    try:
        yield
    except exceptions.ClientError as error:
        code = error.response.get("Error", {}).get("Code")
        if code == "NoSuchBucket":
            raise no_bucket_error(path) from None
        status = _STATUS_BY_CODE.get(code) or error.response["ResponseMetadata"]["HTTPStatusCode"]
        raise error_for_status(path, status, error) from None
    except _UNREACHABLE as error:
        raise error_for_status(path, None, error) from None
    except exceptions.BotoCoreError as error:
        raise error_for_status(path, 401 if isinstance(error, exceptions.NoCredentialsError) else 400, error) from None


def _location(path: str) -> dict[str, str]:
    return dict(zip(("Bucket", "Key"), split(path), strict=True))


def _payer(*paths: str) -> dict[str, str]:
    pays = not buckets.current().requester_pays.isdisjoint(map(buckets.bucket_url, paths))
    return {"RequestPayer": "requester"} if pays else {}


class S3(ObjectStore):
    """The file system of `s3://` URLs."""

    def __init__(self) -> None:
        super().__init__()
        self._regions: dict[str, str] = {}

    def connect(self, anonymous: bool) -> Any:
        retries = {"mode": "standard", "total_max_attempts": TRIES}
        signing = {"signature_version": UNSIGNED} if anonymous else {}
        self._session = boto3.Session()
        return self._session.client("s3", config=Config(retries=retries, max_pool_connections=64, **signing))

    def library_settings(self, path: str) -> dict[str, str]:
        """boto3's own findings, since those libraries know nothing of profiles and single sign-on."""
        client = self.client_for(path)
        settings = {"aws_region": self._region(path), "aws_request_payer": "true" if _payer(path) else None}
        if not urlsplit(endpoint := client.meta.endpoint_url).netloc.endswith(".amazonaws.com") or ".vpce." in endpoint:
            settings |= {"aws_endpoint": endpoint, "allow_http": str(endpoint.startswith("http://")).lower()}
        if buckets.bucket_url(path) in buckets.current().anonymous:
            settings["aws_skip_signature"] = "true"
        else:
            with _request(path):
                if (credentials := self._session.get_credentials()) is None:
                    raise exceptions.NoCredentialsError
                key, secret, token = credentials.get_frozen_credentials()[:3]
            settings |= {"aws_access_key_id": key, "aws_secret_access_key": secret, "aws_session_token": token}
        return {name: value for name, value in settings.items() if value}

    def _region(self, path: str) -> str:
        """The bucket's region. boto3 follows a redirect to it, and those libraries do not."""
        if (bucket := split(path)[0]) not in self._regions:
            client = self.client_for(path)
            with _request(path):
                try:
                    response = client.head_bucket(Bucket=bucket)
                except exceptions.ClientError as error:  # A refusal names the region too.
                    response = error.response
            headers = response["ResponseMetadata"]["HTTPHeaders"]
            self._regions[bucket] = headers.get("x-amz-bucket-region") or client.meta.region_name
        return self._regions[bucket]

    @contextlib.contextmanager
    def _reading(self, path: str) -> Iterator[None]:
        """Like `_request`, but lists the key after a 403.

        S3 answers 403 for an absent key unless the caller may list the bucket. Listing the key tells the two apart.
        """
        try:
            with _request(path):
                yield
        except AccessDeniedError:
            bucket, key = split(path)
            with contextlib.suppress(AccessDeniedError), _request(path):
                page = self.client_for(path).list_objects_v2(Bucket=bucket, Prefix=key, MaxKeys=1, **_payer(path))
                if key not in [found["Key"] for found in page.get("Contents", ())]:
                    raise error_for_status(path, 404, None) from None
            raise

    def stat(self, path: str) -> FileStat | None:
        if not split(path)[1]:
            return None
        with contextlib.suppress(FileNotFoundError), self._reading(path):
            found = self.client_for(path).head_object(**_location(path), **_payer(path))
            return FileStat(path, found["ContentLength"], found["ETag"], found["LastModified"].timestamp())
        return None

    def starting_with(self, prefix: str) -> Iterator[FileStat]:
        bucket, key = split(prefix)
        with _request(prefix.removesuffix("/")):
            paginator = self.client_for(prefix).get_paginator("list_objects_v2")
            for page in paginator.paginate(Bucket=bucket, Prefix=key, **_payer(prefix)):
                for found in page.get("Contents", ()):
                    if not found["Key"].endswith("/"):  # A folder placeholder, as other tools write.
                        path = f"s3://{bucket}/{found['Key']}"
                        yield FileStat(path, found["Size"], found["ETag"], found["LastModified"].timestamp())

    def _get(self, path: str, **options: str) -> tuple[bytes, str]:
        def get() -> tuple[bytes, str]:
            response = self.client_for(path).get_object(**_location(path), **_payer(path), **options)
            return response["Body"].read(), response["ETag"]

        with self._reading(path):
            for _ in range(TRIES - 1):
                with contextlib.suppress(*_BROKEN_BODY):  # The client does not retry a failure in the body.
                    return get()
            return get()

    def fetch(self, path: str) -> tuple[bytes, str]:
        return self._get(path)

    def fetch_range(self, file: FileStat, start: int, stop: int) -> bytes:
        return self._get(file.path, Range=f"bytes={start}-{stop - 1}", IfMatch=file.version)[0]

    def upload(self, path: str, source: BinaryIO, size: int) -> None:
        with _request(path):
            self.client_for(path).upload_fileobj(source, **_location(path), ExtraArgs=_payer(path))

    def put_if(self, path: str, content: bytes, version: str | None) -> None:
        condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        try:
            with _request(path):
                self.client_for(path).put_object(**_location(path), **_payer(path), Body=content, **condition)
        except FileNotFoundError:
            raise VersionConflictError(f"{path} was deleted") from None

    def delete(self, path: str) -> None:
        with _request(path):
            self.client_for(path).delete_object(**_location(path), **_payer(path))

    def move(self, source: str, target: str) -> None:
        with self._reading(source):
            self.client_for(target).copy(_location(source), **_location(target), ExtraArgs=_payer(source, target))
        self.delete(source)
