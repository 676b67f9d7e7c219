"""The two calls of the Storage Read API, through Google's client, with its exceptions as featpack's."""

import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cache

import grpc
import pyarrow as pa
from google.api_core import exceptions, retry
from google.auth.exceptions import GoogleAuthError, TransportError
from google.cloud.bigquery_storage_v1 import BigQueryReadClient, types
from google.cloud.bigquery_storage_v1.services.big_query_read.transports import BigQueryReadGrpcTransport

from ....quantization.errors import ConfigError, FeatpackError
from ...base.records import encode_schema
from ...errors import AccessDeniedError, StoreError, StoreUnavailableError
from ...filesystems import buckets
from .session import Session
from .table import PinnedTable, time_text

EMULATOR_VARIABLE = "BIGQUERY_STORAGE_EMULATOR_HOST"
# For starting a call. By default the client would try for a day. It resumes a broken stream at its offset by itself.
RETRY = retry.Retry(retry.if_exception_type(exceptions.ServiceUnavailable), initial=0.2, maximum=20, timeout=120)
_MAX_STREAMS = 1000  # BigQuery's own limit.
_TRANSIENT = (exceptions.RetryError, exceptions.ServerError, exceptions.TooManyRequests, exceptions.Aborted)
_RIGHTS = (
    "Reading needs bigquery.tables.getData on the table, and the role BigQuery Read Session User in the project that "
    "pays: the table's, unless --billing-project names another."
)


@cache
def _connect(process: int, emulator: str | None) -> BigQueryReadClient:
    """A client for each process, since a channel does not survive a fork. An emulator gets no credentials."""
    if not emulator:
        return BigQueryReadClient()
    options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
    return BigQueryReadClient(transport=BigQueryReadGrpcTransport(channel=grpc.insecure_channel(emulator, options)))


def _client() -> BigQueryReadClient:
    return _connect(os.getpid(), os.environ.get(EMULATOR_VARIABLE))


def _detail(error: Exception) -> str:
    cause = getattr(error, "cause", None) or error
    return " ".join(str(getattr(cause, "message", cause)).split())[:500].rstrip(".")


@contextmanager
def _request(table: PinnedTable) -> Iterator[None]:
    """Translate the exceptions that mean the same for both calls."""
    try:
        yield
    except (exceptions.GoogleAPIError, GoogleAuthError) as error:
        raise _translated(error, f"{table.path}: BigQuery failed ({_detail(error)}).") from None


def _translated(error: Exception, problem: str) -> FeatpackError:
    if isinstance(error, (*_TRANSIENT, TransportError)):
        return StoreUnavailableError(f"{problem} Try again later.")
    if isinstance(error, GoogleAuthError | exceptions.Unauthorized):
        return AccessDeniedError(
            f"{problem} Log in with `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS."
        )
    return AccessDeniedError(f"{problem} {_RIGHTS}") if isinstance(error, exceptions.Forbidden) else StoreError(problem)


def open_session(table: PinnedTable, columns: Sequence[str], min_streams: int) -> Session:
    """Start a session on some columns or dotted struct fields, or else on all. This reads no rows.

    `min_streams` is a wish: a small table gets fewer, and an empty one none.
    """
    wanted = types.ReadSession(
        table=f"projects/{table.project}/datasets/{table.dataset}/tables/{table.name}",
        data_format=types.DataFormat.ARROW,
        table_modifiers=types.ReadSession.TableModifiers(snapshot_time=table.snapshot),
        read_options=types.ReadSession.TableReadOptions(selected_fields=columns, row_restriction=table.where or ""),
        trace_id="featpack",
    )
    request = types.CreateReadSessionRequest(
        parent=f"projects/{buckets.current().billing_project or table.project}",
        read_session=wanted,
        max_stream_count=_MAX_STREAMS,
        preferred_min_stream_count=min_streams,
    )
    with _request(table):
        try:
            session = types.ReadSession.pb(_client().create_read_session(request, retry=RETRY))
        except exceptions.NotFound as error:
            raise ConfigError(
                f"{table.path}: there was no such table at {table.version} ({_detail(error)}). "
                "Check its name, and any --snapshot."
            ) from None
        except exceptions.BadRequest as error:
            raise ConfigError(
                f"{table.path}: BigQuery refused to read it ({_detail(error)}). It must be a table rather than a view, "
                "--where a SQL condition on its columns, and --snapshot within its time travel window."
            ) from None
    return Session(
        streams=[stream.name for stream in session.streams],
        expires=session.expire_time.ToDatetime(UTC),
        estimated_bytes=session.estimated_total_bytes_scanned,
        arrow_schema=encode_schema(pa.ipc.read_schema(pa.py_buffer(session.arrow_schema.serialized_schema))),
    )


def read_stream(table: PinnedTable, session: Session, stream: str) -> Generator[pa.RecordBatch, None, None]:
    """A stream's rows from its start. Closing the generator cancels the call."""
    with _request(table):
        try:
            with _client().read_rows(stream, retry=RETRY) as responses:
                for response in responses:
                    if response.row_count:  # Others only report progress.
                        content = pa.py_buffer(response.arrow_record_batch.serialized_record_batch)
                        yield pa.ipc.read_record_batch(content, session.schema)
        except exceptions.ClientError as error:
            if "session expired" not in _detail(error) and datetime.now(UTC) < session.expires:
                raise
            raise StoreError(
                f"{table.path}: the read session expired at {time_text(session.expires)}. Another would divide the "
                "rows differently, so the same command starts again from the first row. To finish in time, add "
                "workers, read once with --fit-rows or --fit, or append the table in parts with --where."
            ) from None
