"""Amazon S3, and servers that speak its protocol. An object's version is its ETag."""

import contextlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import boto3
from botocore import exceptions
from botocore.config import Config

from ..files import FileStat
from .base import ChangedError, ObjectStore, error_for_status, no_bucket, split

TRIES = 10
_BROKEN_BODY = (exceptions.IncompleteReadError, exceptions.ReadTimeoutError, exceptions.ResponseStreamingError)


@contextlib.contextmanager
def _request(path: str) -> Iterator[None]:
    try:
        yield
    except exceptions.ClientError as error:
        code = error.response.get("Error", {}).get("Code")
        if code == "NoSuchBucket":
            raise no_bucket(path) from None
        status = 412 if code == "ConditionalRequestConflict" else error.response["ResponseMetadata"]["HTTPStatusCode"]
        raise error_for_status(path, status, error) from None
    except exceptions.BotoCoreError as error:
        raise error_for_status(path, 401 if isinstance(error, exceptions.NoCredentialsError) else None, error) from None


def _place(path: str) -> dict[str, str]:
    return dict(zip(("Bucket", "Key"), split(path), strict=True))


class S3(ObjectStore):
    def connect(self) -> Any:
        retries = {"mode": "standard", "total_max_attempts": TRIES}
        return boto3.Session().client("s3", config=Config(retries=retries, max_pool_connections=64))

    def stat(self, path: str) -> FileStat | None:
        if not split(path)[1]:
            return None
        with contextlib.suppress(FileNotFoundError), _request(path):
            found = self.client.head_object(**_place(path))
            return FileStat(path, found["ContentLength"], found["ETag"], found["LastModified"].timestamp())
        return None

    def walk(self, folder: str) -> Iterator[FileStat]:
        bucket, key = split(folder)
        with _request(folder):
            for page in self.client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=key and f"{key}/"):
                for found in page.get("Contents", ()):
                    if not found["Key"].endswith("/"):  # Other programs' marker for a folder.
                        path = f"s3://{bucket}/{found['Key']}"
                        yield FileStat(path, found["Size"], found["ETag"], found["LastModified"].timestamp())

    def _get(self, path: str, **options: str) -> tuple[bytes, str]:
        def get() -> tuple[bytes, str]:
            response = self.client.get_object(**_place(path), **options)
            return response["Body"].read(), response["ETag"]

        with _request(path):
            for _ in range(TRIES - 1):
                with contextlib.suppress(*_BROKEN_BODY):  # The client's own retries end with the headers.
                    return get()
            return get()

    def fetch(self, path: str) -> tuple[bytes, str]:
        return self._get(path)

    def fetch_range(self, file: FileStat, start: int, stop: int) -> bytes:
        return self._get(file.path, Range=f"bytes={start}-{stop - 1}", IfMatch=file.version)[0]

    def upload(self, path: str, source: BinaryIO, size: int) -> None:
        with _request(path):
            self.client.upload_fileobj(source, **_place(path))

    def put_if(self, path: str, content: bytes, version: str | None) -> None:
        condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        try:
            with _request(path):
                self.client.put_object(**_place(path), Body=content, **condition)
        except FileNotFoundError:
            raise ChangedError(f"{path} was deleted") from None

    def delete(self, path: str) -> None:
        with _request(path):
            self.client.delete_object(**_place(path))

    def move(self, source: str, target: str) -> None:
        with _request(source):
            self.client.copy(_place(source), **_place(target))
        self.delete(source)
